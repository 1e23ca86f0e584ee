"""Which parts of a call's arguments are operands, and what the code may do to the others."""

import dataclasses
import warnings
from collections.abc import Container, Iterable
from typing import Any

import jax
import torch

from jaxtorch_prim._compat.torch_tensors import write_count
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.exchange.dtypes import SHARED_DTYPES
from jaxtorch_prim.exchange.operands import is_array
from jaxtorch_prim.objects.parts import ITEMS, MISSING
from jaxtorch_prim.objects.walk import Walk
from jaxtorch_prim.objects.watch import Change, Watch
from jaxtorch_prim.pytrees import structure
from jaxtorch_prim.pytrees.skeleton import Path, Skeleton, show

_SHARED = {getattr(torch, name) for name in SHARED_DTYPES if hasattr(torch, name)}
_WIDE = torch.float64, torch.complex128
_SCALARS = bool, int, float, str, type(None)


def _is_held_operand(value: Any) -> bool:
    """A tensor that JAX cannot take stays in its object as a constant."""
    if not isinstance(value, torch.Tensor):
        return isinstance(value, jax.Array)
    fits = value.dtype in _SHARED and (value.dtype not in _WIDE or jax.enable_x64.value)
    return fits and value.layout == torch.strided and not (value.is_nested or value.is_meta)


_RULES = structure.Rules(is_array, _is_held_operand)
# Code with side effects may change the user's own objects, so it gets those and not copies.
_SIDE_EFFECT_RULES = structure.Rules(is_array, structure.is_jax_array, opens_empty_objects=False)


def flatten(tree: Any, root: str, leaves: dict[Path, Any], has_side_effect: bool) -> Skeleton:
    rules = _SIDE_EFFECT_RULES if has_side_effect else _RULES
    return structure.flatten(tree, rules, (root,), leaves)


class ArgumentCopies:
    """The code gets its own copy of each object. This notices changes that are lost with it."""

    def __init__(self, args: Any, kwargs: Any, statics: Iterable[Any]) -> None:
        """The `statics` among the arguments are the user's own objects, and no copies."""
        own = set(map(id, statics))
        found = structure.outermost_objects(args, ("args",))
        found |= structure.outermost_objects(kwargs, ("kwargs",))
        self._copies = [
            _ArgumentCopy(show(path), x) for path, x in found.items() if id(x) not in own
        ]

    def check(self, result: Any) -> None:
        returned = Walk({"result": result}, follows_code=False).nodes if self._copies else {}
        for copy in self._copies:
            if id(copy.value) not in returned:
                copy.check(returned)


class _ArgumentCopy:
    def __init__(self, path: str, value: Any) -> None:
        self.path, self.value = path, value
        self._watch = Watch(Walk({path: value}, follows_code=False).nodes.values())
        leaves: dict[Path, Any] = {}
        structure.flatten(value, _RULES, (path,), leaves)
        tensors = ((show(p), t) for p, t in leaves.items() if isinstance(t, torch.Tensor))
        self._writes = [(p, t, write_count(t)) for p, t in tensors if not t.is_inference()]

    def check(self, returned: Container[int]) -> None:
        # A new attribute is something that the object has worked out, and can again.
        changes = [change for change in self._watch.changes() if change.old is not MISSING]
        lost: list[tuple[str, Any]] = []
        lost += [(c.path, c.new) for c in changes if isinstance(c.new, torch.Tensor)]
        lost += ((path, t) for path, t, count in self._writes if write_count(t) != count)
        for change in filter(_is_python_state, changes):
            if not dataclasses.is_dataclass(self.value):
                raise UnsupportedCodeError(self._message(change.path))
            lost.append((change.path, change))
        for path, value in lost:
            if id(value) not in returned and (path[-1] == "]" or path.rpartition(".")[2][0] != "_"):
                warnings.warn(self._message(path), stacklevel=2)
                return

    def _message(self, path: str) -> str:
        return (
            f"The torch code changes '{path}' in its own copy of {self.path}, and does not return "
            "that copy, so the change is lost. Return the object and go on with the result. If the "
            "change does not matter, hand the code a copy.deepcopy of it."
        )


def _is_python_state(change: Change) -> bool:
    if change.key is ITEMS:
        return isinstance(change.node.value, list) and len(change.new) != len(change.old)
    return isinstance(change.old, _SCALARS) and isinstance(change.new, _SCALARS)
