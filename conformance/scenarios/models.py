"""Small modules that are put together from features of research code, as the text of a file."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple


class Feature(NamedTuple):
    # Lines of `__init__`, and lines of `forward` that take `y` and assign it.
    set_up: str
    forward: str
    # What a script does to the `model` to give this feature another `value`.
    change: str = ""
    has_graph: bool = True
    # Whether a compiled caller that runs Python may refuse to go on after a change.
    is_shared: bool = False


FEATURES = {
    "attribute": Feature("self.scale = 1.5", "y = y * self.scale", "model.scale = value"),
    "helper": Feature(
        "self.helper = Helper(self.second)", "y = self.helper(y)", "model.helper.gain = value"
    ),
    "closure": Feature(
        "self.shifted, self.set_shift = closure(self.first)",
        "y = self.shifted(y)",
        "model.set_shift(value)",
    ),
    "table": Feature(
        "self.table = {'gain': [0.5]}; self.look_up = self.table.get",
        "y = y * self.look_up('gain')[0]",
        "model.table['gain'][0] = value",
    ),
    "array": Feature(
        "self.array = np.ones(3, np.float32)",
        "y = y * y.new_tensor(self.array)",
        "model.array[1] = value",
    ),
    "hook": Feature(
        "",
        "y = self.second(y)",
        "model.second.register_forward_hook(lambda _, args, y, value=value: y + value)",
    ),
    "temporary hook": Feature(
        "self.layers = [self.first]",
        "with self.layers[0].register_forward_hook(lambda _, args, out: out * x):\n"
        "    y = self.first(y)",
    ),
    "detach": Feature(
        "self.detaches = False",
        "y = y + (y.detach() if self.detaches else y).sin()",
        "model.detaches = not model.detaches",
    ),
    "global": Feature("", "y = y * SETTINGS.gain", "SETTINGS.gain = value", is_shared=True),
    "class attribute": Feature("", "y = y + Model.offset", "Model.offset = value", is_shared=True),
    "cache": Feature(
        "self.cache = {}",
        "if len(y) not in self.cache:\n"
        "    self.cache[len(y)] = torch.arange(len(y), device=y.device).cos()\n"
        "y = y + self.cache[len(y)]",
    ),
    "kept activation": Feature(
        "self.kept = types.SimpleNamespace(); self.readers = [self.kept]",
        "self.kept.hidden = y.sin()\ny = y + self.readers[0].hidden",
    ),
    "counter": Feature("self.calls = 0", "self.calls += 1"),
    "log": Feature("self.log = []", "self.log.append(len(y))"),
    "shared weight": Feature(
        "self.tied = nn.Linear(3, 3); self.tied.weight = self.first.weight", "y = self.tied(y)"
    ),
    "buffer": Feature("self.register_buffer('mean', torch.full((3,), 0.25))", "y = y - self.mean"),
    "branch": Feature("", "y = y * 2 if x[0] > 0 else y.cos()", has_graph=False),
    "mask": Feature("", "y = y + y[x > 0].sum()", has_graph=False),
}

_FILE = """
import types

import numpy as np
import torch
from torch import nn

SETTINGS = types.SimpleNamespace(gain=0.75)


class Helper:
    def __init__(self, layer):
        self.layer, self.gain = layer, 0.5

    def __call__(self, y):
        return self.layer(y) * self.gain


def closure(layer):
    shift = 0.25

    def set_shift(value):
        nonlocal shift
        shift = value

    return lambda y: layer(y + shift), set_shift


class Model(nn.Module):
    offset = 0.125

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
{set_up}

    def forward(self, x):
        y = self.first(x).tanh()
{forward}
        return self.second(y).sin().sum()
"""


def source(names: Sequence[str]) -> str:
    """Returns a file that defines `Model`, whose `forward` takes three numbers and returns one."""
    features = [FEATURES[name] for name in names]
    set_up = "\n".join(feature.set_up for feature in features)
    forward = "\n".join(feature.forward for feature in features)
    return _FILE.format(
        set_up=textwrap.indent(set_up, " " * 8), forward=textwrap.indent(forward, " " * 8)
    )
