"""Python state through which a model and its scanned layers would talk, beside their arguments.

The two are traced apart, so neither sees what the other has stored.
"""

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modules import forward_pre_hooks
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.frontend.absent import Absent
from jaxtorch_prim.frontend.layer_lists import joined
from jaxtorch_prim.interop.objects import reachable
from jaxtorch_prim.snapshot.holders import Attributes, holders
from jaxtorch_prim.snapshot.undo import UndoLog
from jaxtorch_prim.snapshot.walker import last_name, names_in_use

_TORCHS_OWN = frozenset(vars(nn.Module()))


def plain_attributes(part: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(part).items() if name not in _TORCHS_OWN}


def _roots(layer: nn.Module) -> dict[str, Any]:
    """What the layer's code can reach. Its own hooks, and forward hooks, run with the model's."""
    roots: dict[str, Any] = {}
    for path, part in layer.named_modules():
        roots[joined(path, "class")] = type(part)
        for name, value in plain_attributes(part).items():
            # Such a method would lead back to the part, and so to its hooks.
            is_own_method = type(value) is types.MethodType and value.__self__ is part
            roots[joined(path, name)] = value.__func__ if is_own_method else value
        if part is not layer:
            roots[joined(path, "pre_hooks")] = forward_pre_hooks(part)
    return roots


class LayerState:
    """Refuses a model that changes what its layers read."""

    def __init__(self, layers: Sequence[nn.Module], path: str) -> None:
        self._path, self._roots, self._log = path, _roots(layers[0]), UndoLog()
        self._log.cover(self._roots)
        self._own = [
            [(Attributes(name, vars(part)), dict(vars(part))) for name, part in x.named_modules()]
            for x in layers
        ]

    def check(self, position: int) -> None:
        """Call it where the model calls that layer."""
        changes = [c for holder, seen in self._own[position] for c in holder.changes_since(seen)]
        # This takes longer, and tracing must hardly grow with depth.
        if position in (0, len(self._own) - 1):
            changes += self._log.changes()
        # The flag is passed on, and the rest are the stubs and what they leave.
        changes = [c for c in changes if c.key not in ("training", "forward")]
        paths = [change.path for change in changes if not isinstance(change.new, Absent)]
        names = {"pre_hooks", *names_in_use(self._roots, in_torch=True)} if paths else ()
        for path in paths:
            if last_name(path) in names:
                raise UnsupportedCodeError(
                    f"The model changes '{path}' for the layers of '{self._path}', which a scan "
                    "would not see. Pass it to them as an argument, or leave scan_layers out."
                )


@contextlib.contextmanager
def refusing_stores(layers: Sequence[nn.Module], path: str) -> Iterator[None]:
    """Refuses a first layer that stores a tensor anywhere but in itself."""
    log = UndoLog()
    log.cover(_roots(layers[0]))
    yield
    for change in log.changes():
        is_stored = {*tensor_ids(change.new)} - {*tensor_ids(change.old)}
        if is_stored and id(change.holder.target) not in _first_layers_own(layers):
            raise UnsupportedCodeError(
                f"The layers of '{path}' store a tensor in '{change.path}', which a scan cannot "
                "pass on. Have them return it, or leave scan_layers out."
            )


def tensor_ids(value: Any) -> list[int]:
    # The search is bounded, and a list grows at its end.
    found = reachable(value[::-1] if type(value) in (list, tuple) else value)
    return [id(x) for x in found if isinstance(x, torch.Tensor)]


def _first_layers_own(layers: Sequence[nn.Module]) -> set[int]:
    first, last = (
        {id(holder.target) for holder in holders(_roots(layer), follows_code=False)}
        for layer in (layers[0], layers[-1])
    )
    return first - last | {id(vars(part)) for part in layers[0].modules()}
