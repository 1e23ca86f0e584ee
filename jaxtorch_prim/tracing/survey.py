"""A trial run that lists all that keeps the code from tracing. A trace stops at the first."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.guard.facts import Facts
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves
from jaxtorch_prim.tracing import sites
from jaxtorch_prim.tracing.trial import Trial
from jaxtorch_prim.tracing.value_reads import READS

_EXITS = {"numpy", "__array__", "__dlpack__", "data_ptr", "tolist"}


class Survey(Trial):
    def __init__(self, device: torch.device, facts: Facts) -> None:
        super().__init__(device, facts)
        # The storages whose values a trace does not know.
        self._unknown: set[int] = set()
        # The place, and what happens there or the site of a flag or an integer.
        self._found: dict[tuple[str, Hashable], None] = {}

    def obstacles(self) -> list[str]:
        answers = self.answers
        changing = "reads a flag or an integer that changes within one call, as a loop's test does"
        found = ((place, what) for place, what in self._found if what not in answers)
        lines = (f"{place}: {what if isinstance(what, str) else changing}" for place, what in found)
        return list(dict.fromkeys(lines))

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        tensors = list(tensors)
        super().adopt(tensors)
        self._unknown.update(map(storage_id, tensors))

    @contextlib.contextmanager
    def watching(self, *, mark_draws: bool) -> Iterator[None]:
        with _Exits(self._note_exit), super().watching(mark_draws=mark_draws):
            yield

    def execute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = list(leaves((args, kwargs), torch.Tensor))
        is_unknown = isinstance(op, Draw) or any(map(self._is_unknown, tensors))
        result = super().execute(op, args, kwargs)
        made = list(leaves(result, torch.Tensor))
        if any(tensor.layout != torch.strided for tensor in (*tensors, *made)):
            self._note("uses a sparse tensor")
        elif is_unknown and op in READS:
            self._note(sites.site() if isinstance(result, int) else "reads a float")
        elif is_unknown and self._has_unknown_shape(op, args, kwargs):
            self._note(f"makes a tensor whose shape depends on values ({op})")
        change = self._unknown.update if is_unknown else self._unknown.difference_update
        change(map(storage_id, made))
        return result

    def _is_unknown(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) in self._unknown or isinstance(tensor, nn.Parameter)

    def _has_unknown_shape(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if torch.Tag.dynamic_output_shape not in getattr(op, "tags", ()):
            return False
        if operator(op).name in ("index", "masked_select"):
            masks = (t for t in leaves(args[1], torch.Tensor) if t.dtype.itemsize == 1)
            return any(map(self._is_unknown, masks))
        return operator(op).argument("output_size", args, kwargs) is None

    def _note_exit(self, name: str, tensor: torch.Tensor) -> None:
        if name != "tolist" or self._is_unknown(tensor):
            self._note(f"takes values out of torch ({name})")

    def _note(self, what: Hashable) -> None:
        self._found[sites.place(), what] = None


class _Exits(TorchFunctionMode):
    """Sees the ways out of torch, which are no operators."""

    def __init__(self, note: Callable[[str, torch.Tensor], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _EXITS:
            self._note(name, args[0])
        return func(*args, **(kwargs or {}))
