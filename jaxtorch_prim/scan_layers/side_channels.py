"""Python state through which a model and its scanned layers would talk, beside their arguments.

The two are traced apart, so neither sees what the other has stored.
"""

import contextlib
import re
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modules import forward_pre_hooks
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.objects.kinds import is_opaque
from jaxtorch_prim.objects.parts import MISSING
from jaxtorch_prim.objects.walk import Walk, reachable
from jaxtorch_prim.objects.watch import Watch
from jaxtorch_prim.scan_layers.layer_lists import joined

_TORCHS_OWN = frozenset(vars(nn.Module()))


def plain_attributes(part: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(part).items() if name not in _TORCHS_OWN}


def code_roots(layer: nn.Module) -> dict[str, Any]:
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

    def __init__(self, layers: Sequence[nn.Module], path: str, traced: Collection[int]) -> None:
        """`traced` has the positions of the layers whose code the scans run."""
        roots = {
            joined(str(position or ""), name): value
            for position in sorted(traced)
            for name, value in code_roots(layers[position]).items()
        }
        self._path, self._walk, self._thorough = path, Walk(roots), {*traced, len(layers) - 1}
        self._watch = Watch(self._walk.nodes.values())
        self._own = [[(n, part, dict(vars(part))) for n, part in x.named_modules()] for x in layers]
        # Torch's own layers read these, in code that the walk does not follow.
        parts = (part for position in traced for part in layers[position].modules())
        self._attributes = {name for part in parts for name in _torchs_attributes(part)}

    def check(self, position: int, left: Collection[int]) -> None:
        """Call it where the model calls that layer. `left` has the ids of what the stubs set."""
        changes = [
            (joined(prefix, name), name, vars(part).get(name, MISSING))
            for prefix, part, seen in self._own[position]
            for name in seen | vars(part)
            if seen.get(name, MISSING) is not vars(part).get(name, MISSING)
        ]
        # This takes longer, and tracing must hardly grow with depth.
        if position in self._thorough:
            changes += ((c.path, _last_name(c.path), c.new) for c in self._watch.changes())
        # The flag is passed on, and the other is a stub.
        names = {"pre_hooks", *self._walk.names, *self._attributes} - {"training", "forward"}
        paths = [path for path, name, new in changes if name in names and id(new) not in left]
        for path in paths:
            raise UnsupportedCodeError(
                f"The model changes '{path}' for the layers of '{self._path}', which a scan "
                "would not see. Pass it to them as an argument, or leave scan_layers out."
            )


def _torchs_attributes(part: nn.Module) -> list[str]:
    is_torchs = any(is_opaque(cls.__module__) for cls in type(part).__mro__[:-2])
    return list(plain_attributes(part)) if is_torchs else []


def _last_name(path: str) -> str:
    """Returns the attribute or variable that a path ends in, without its subscripts."""
    return re.sub(r"\[.*?\]", "", path).rpartition(".")[2]


@contextlib.contextmanager
def refusing_stores(layers: Sequence[nn.Module], position: int, path: str) -> Iterator[None]:
    """Refuses a layer that stores a tensor anywhere but in itself."""
    watch = Watch(Walk(code_roots(layers[position])).nodes.values())
    yield
    for change in watch.changes():
        is_stored = {*tensor_ids(change.new)} - {*tensor_ids(change.old)}
        if is_stored and id(change.node.value) not in _own_objects(layers, position):
            raise UnsupportedCodeError(
                f"The layers of '{path}' store a tensor in '{change.path}', which a scan cannot "
                "pass on. Have them return it, or leave scan_layers out."
            )


def watch_arguments(arguments: Any) -> Watch:
    """Takes a call's arguments and its keywords."""
    roots = dict(zip(("args", "kwargs"), arguments, strict=True))
    nodes = Walk(roots, follows_code=False).nodes.values()
    for node in nodes:
        node.names = None  # The walk has met no code, so any attribute may matter.
    return Watch(nodes)


def tensor_ids(value: Any) -> list[int]:
    # The search is bounded, and a list grows at its end.
    found = reachable(value[::-1] if type(value) in (list, tuple) else value)
    return [id(x) for x in found if isinstance(x, torch.Tensor)]


def _own_objects(layers: Sequence[nn.Module], position: int) -> set[int]:
    pair = layers[position], layers[position - 1]
    own, others = (set(Walk(code_roots(layer), follows_code=False).nodes) for layer in pair)
    return own - others | {id(vars(part)) for part in layers[position].modules()}
