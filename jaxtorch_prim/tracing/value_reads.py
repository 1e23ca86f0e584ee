"""Lets a recording go on where the code reads values, which fake tensors do not have.

A value that comes from constants is computed. A size or an integer that depends on the operands
becomes a symbol. For a flag, the recording takes a real run's answer, and the graph checks it.
"""

import itertools
from collections.abc import Iterable
from typing import Any, Protocol

import torch

from jaxtorch_prim._compat.torch_modes import call_from_mode, no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import READ_SCALAR, OpOverload
from jaxtorch_prim.guard.facts import Facts
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Node, Value
from jaxtorch_prim.ir.kinds import Assume
from jaxtorch_prim.ir.trees import leaves, map_leaves
from jaxtorch_prim.tracing import selections, sites
from jaxtorch_prim.tracing.answers import Answers
from jaxtorch_prim.tracing.known_values import KnownValues
from jaxtorch_prim.tracing.masks import Masks
from jaxtorch_prim.tracing.quirks import subscripts
from jaxtorch_prim.tracing.symbolic_numbers import for_torch
from jaxtorch_prim.tracing.varying_sizes import VaryingSizes

aten = torch.ops.aten

# The operators that give Python a number or a flag.
READS = READ_SCALAR, aten.equal.default, aten.allclose.default
# Past so many operators, tracing a loop takes longer than many eager calls lose.
MOST_NODES = 5_000
UNANSWERED: Any = object()


def may_be_caught(op: OpOverload) -> bool:
    """Whether it raises for some values, in a place where the code may catch that."""
    if op in table.RAISES_FOR_VALUES:
        return sites.is_inside_try()
    # These are in every model, and libraries put a `try` around whole models.
    return op in table.RAISES_FOR_BAD_INPUT and sites.is_inside_try(depth=1)


class Recording(Protocol):
    """What this needs of the recorder."""

    facts: Facts
    answers: Answers
    sizes: VaryingSizes
    constants: dict[Value, torch.Tensor]
    nodes: list[Node]

    def value(self, tensor: torch.Tensor) -> Value: ...

    def fake_of(self, constant: Value) -> torch.Tensor: ...

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None: ...

    def execute(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def check(self, op: Assume, tensor: torch.Tensor) -> None: ...


class ValueReads:
    def __init__(self) -> None:
        self.known = KnownValues()
        self._pinned: set[Value] = set()
        self.masks = Masks()

    def answer(self, recorder: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Returns the result of a call that fake tensors have refused, or `UNANSWERED`."""
        self.known.catch_up(recorder.constants, recorder.nodes)
        if all(recorder.value(t) in self.known for t in leaves((args, kwargs), torch.Tensor)):
            return self._computed(recorder, op, args, kwargs)
        if op is aten.masked_select.default and args[0].ndim:
            source, mask = _broadcast(recorder, *args)
            return self.answer(recorder, aten.index.Tensor, (source, [mask]), {})
        if op is aten.index.Tensor:
            indices = self.masks.replaced(recorder, *args)
            return UNANSWERED if indices is None else recorder.execute(op, (args[0], indices), {})
        assumptions = recorder.answers.assumptions
        if assumptions.has_symbols and op in table.SELECTIONS:
            return selections.recorded(recorder, op, args, kwargs)
        is_integer = op is READ_SCALAR and subscripts.holds_integers(args[0])
        may_vary = is_integer and assumptions.has_symbols and assumptions.has_fallback
        if may_vary and sites.site() not in recorder.facts.fixed_sizes:
            symbol = recorder.sizes.new_symbol(is_size=False)
            recorder.sizes.define(symbol, op, recorder.value(args[0]))
            return for_torch(recorder.sizes, symbol)
        return _assumed(recorder, op, args, kwargs) if op in READS else UNANSWERED

    def _computed(self, recorder: Recording, op: OpOverload, args: Any, kwargs: Any) -> Any:
        values = map_leaves(recorder.value, (args, kwargs), torch.Tensor)
        sources = {source for v in leaves(values, Value) for source in self.known.sources(v)}
        # In the order of the recording, so that each process gives the same graph.
        for source in (v for v in list(recorder.constants) if v in sources - self._pinned):
            self._pin(recorder, source)
        with no_dispatch_modes(), torch.no_grad():
            result = call_from_mode(op, *map_leaves(self.known.__getitem__, values, Value))
        recorder.adopt(leaves(result, torch.Tensor))
        if not recorder.facts.writes_literals:
            return result
        copy = aten.clone.default
        return map_leaves(lambda t: recorder.execute(copy, (t,), {}), result, torch.Tensor)

    def _pin(self, recorder: Recording, source: Value) -> None:
        """Has the graph check a captured tensor, since nothing counts a write through `.data`."""
        self._pinned.add(source)
        with no_dispatch_modes():
            seen = self.known[source].clone()
        recorder.adopt([seen])
        pin(recorder, recorder.fake_of(source), seen)


def _broadcast(recorder: Recording, *tensors: Any) -> list[torch.Tensor]:
    shapes = (tensor.tensor_type.shape[::-1] for tensor in tensors)
    axes = itertools.zip_longest(*shapes, fillvalue=1)
    shape = tuple(second if first == 1 else first for first, second in axes)[::-1]
    return [
        t if t.tensor_type.shape == shape else recorder.execute(aten.expand.default, (t, shape), {})
        for t in tensors
    ]


def pin(recorder: Recording, captured: torch.Tensor, seen: torch.Tensor) -> None:
    """Has the graph check that a captured tensor still equals this literal."""
    with no_dispatch_modes():
        has_nan = bool(seen.isnan().any())
    pair = captured, seen
    if has_nan:
        same = recorder.execute(aten.isclose.default, (*pair, 0.0, 0.0, True), {})
    else:
        same = recorder.execute(aten.eq.Tensor, pair, {})
    claim = f"the captured tensor that is read at {sites.place()} keeps its values"
    recorder.check(Assume.that(claim), same)


def _assumed(recorder: Recording, op: OpOverload, args: Any, kwargs: Any) -> Any:
    if op is aten.equal.default and args[0].shape != args[1].shape:
        return False
    tensor = args[0]
    if op is not READ_SCALAR:
        compare = aten.eq.Tensor if op is aten.equal.default else aten.isclose.default
        tensor = recorder.execute(aten.all.default, (recorder.execute(compare, args, kwargs),), {})
    if tensor.is_floating_point() or tensor.is_complex():
        return UNANSWERED
    answer = recorder.answers.read(sites.site(), recorder.value(tensor))
    is_flag = tensor.dtype == torch.bool
    if answer is None or is_flag != isinstance(answer, bool):
        return UNANSWERED
    claim = f"the {'condition' if is_flag else 'integer'} at {sites.place()} is {answer}"
    recorder.check(Assume.that(claim, answer), tensor)
    return answer
