"""Lets a recording go on where the code reads values, which fake tensors do not have.

A value that comes from constants is computed. For a flag or a count that depends on the operands,
the recording takes the answer that a trial run got, and the graph checks it.
"""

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
from jaxtorch_prim.tracing import sites
from jaxtorch_prim.tracing.known_values import KnownValues
from jaxtorch_prim.tracing.trace import Assumptions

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
    assumptions: Assumptions
    constants: dict[Value, torch.Tensor]
    nodes: list[Node]

    def value(self, tensor: torch.Tensor) -> Value: ...

    def fake_of(self, constant: Value) -> torch.Tensor: ...

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None: ...

    def execute(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def assume(self, op: Assume, tensor: torch.Tensor) -> None: ...


class ValueReads:
    def __init__(self) -> None:
        self.known = KnownValues()
        self._pinned: set[Value] = set()

    def answer(self, recorder: Recording, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Returns the result of a call that fake tensors have refused, or `UNANSWERED`."""
        self.known.catch_up(recorder.constants, recorder.nodes)
        if all(recorder.value(t) in self.known for t in leaves((args, kwargs), torch.Tensor)):
            return self._computed(recorder, op, args, kwargs)
        if op is aten.masked_select.default and args[0].ndim:
            shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
            source, mask = (recorder.execute(aten.expand.default, (t, shape), {}) for t in args)
            return self.answer(recorder, aten.index.Tensor, (source, [mask]), {})
        if op is aten.index.Tensor:
            return self._indexed(recorder, *args)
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

    def _indexed(self, recorder: Recording, source: torch.Tensor, indices: Any) -> Any:
        """Replaces masks that are constants by the positions that they select."""
        replaced = []
        for index in indices:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                replaced.append(index)
                continue
            covered = source.shape[len(replaced) :][: index.ndim]
            if not index.ndim or index.shape != covered or recorder.value(index) not in self.known:
                return UNANSWERED
            found = self._computed(recorder, aten.nonzero.default, (index,), {})
            replaced += recorder.execute(aten.unbind.int, (found, 1), {})
        return recorder.execute(aten.index.Tensor, (source, replaced), {})


_BROKEN = (
    "The graph holds only if {}, and in this call that is false. backend='auto' runs the Python "
    "for such a call, and gives PyTorch's own result or error."
)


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
    recorder.assume(Assume(_BROKEN.format(claim), True, claim), same)


def _assumed(recorder: Recording, op: OpOverload, args: Any, kwargs: Any) -> Any:
    if op is aten.equal.default and args[0].shape != args[1].shape:
        return False
    answer = recorder.assumptions.answers.get(sites.site())
    if answer is None:
        return UNANSWERED
    tensor = args[0]
    if op is not READ_SCALAR:
        compare = aten.eq.Tensor if op is aten.equal.default else aten.isclose.default
        tensor = recorder.execute(aten.all.default, (recorder.execute(compare, args, kwargs),), {})
    is_flag = tensor.dtype == torch.bool
    if tensor.is_floating_point() or tensor.is_complex() or is_flag != isinstance(answer, bool):
        return UNANSWERED
    claim = f"the {'condition' if is_flag else 'integer'} at {sites.place()} is {answer}"
    recorder.assume(Assume(_BROKEN.format(claim), answer, claim), tensor)
    return answer
