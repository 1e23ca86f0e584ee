"""Replays a graph with a leading batch axis, one node at a time.

A node that torch cannot vectorise loops over the rows alone, and the rest stay vectorised. The
result is again a plain graph, so `torch.vmap` costs nothing at run time.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload, has_batching_rule
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value, paired
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.kinds import (
    Require,
    Rows,
    returned_operand,
    written_positions,
    written_values,
)
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import map_leaves, with_leaves
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.passes import batch_rules
from jaxtorch_prim.passes.functionalise import reads_what_it_writes
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.recording import record_internal

aten = torch.ops.aten


@graph_pass
def vectorised(
    graph: Graph,
    device_type: str,
    inputs: Sequence[Spec],
    batched: Sequence[int],
    size: int,
    summed: Sequence[int],
    common: Sequence[int],
) -> Graph:
    """Returns the graph for `size` rows of the `batched` inputs, or raises TracingError.

    Its outputs are stacked, except for those that are `summed` over the rows or `common` to them.
    """

    def run(recorder: Recorder, tensors: Tensors) -> Tensors:
        with torch.no_grad():
            return _Vectoriser(graph, recorder, batched, size, summed, common).run(tensors)

    return record_internal(run, inputs, device_type)


def dependent_storages(graph: Graph, inputs: Iterable[int]) -> set[object]:
    """The storages whose contents depend, at some time, on these inputs."""
    dependent = {graph.inputs[i].storage for i in inputs}
    count = -1
    # A late write makes a storage dependent for the nodes that read it earlier, too.
    while count != len(dependent):
        count = len(dependent)
        for node in graph.nodes:
            reads = any(value.storage in dependent for value in node.operands)
            if reads and node.op not in table.SHAPE_ONLY:
                dependent.update(node.writes, (value.storage for value in node.results))
    return dependent


def torch_vmap_is_right(graph: Graph, batched: Iterable[int]) -> bool:
    """Whether the code that this graph came from can be left to `torch.vmap`."""
    dependent = dependent_storages(graph, batched)
    # A batch changes strides, and with them whether `contiguous` hands a write a view or a copy.
    return dependent.isdisjoint(graph.written) and not any(
        batch_rules.torch_rule_is_wrong(node, lambda value: value.storage in dependent)
        for node in graph.nodes
        if any(value.storage in dependent for value in node.operands)
    )


class _Vectoriser(Interpreter[torch.Tensor]):
    def __init__(
        self,
        graph: Graph,
        recorder: Recorder,
        batched: Sequence[int],
        size: int,
        summed: Sequence[int],
        common: Sequence[int],
    ) -> None:
        super().__init__(graph)
        self._recorder, self.size = recorder, size
        self._summed, self._common = set(summed), set(common)
        self._batched = dependent_storages(graph, batched)
        self._written = graph.written
        # Rows of these keep their traced layout, so that views of them alias as they did.
        self._laid_out = self._written | graph.addressed_by_stride
        self._producers = {value: node for node in graph.nodes for value in node.results}
        self._order = {node: i for i, node in enumerate(graph.nodes)}
        self._last_write = {s: i for node, i in self._order.items() for s in node.writes}

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._recorder.as_fake(tensor)

    def output(self, position: int, value: Value) -> torch.Tensor:
        if position in self._summed:
            return self.total(value)
        return self.read(value) if position in self._common else self.rows(value)

    # What batch rules use.

    def is_batched(self, value: Value) -> bool:
        return value.storage in self._batched

    def rows(self, value: Value) -> torch.Tensor:
        return (
            self.read(value)
            if self.is_batched(value)
            else self.read(value).expand(self.size, *value.shape)
        )

    def total(self, value: Value) -> torch.Tensor:
        if not self.is_batched(value):
            return self.read(value) * self.size
        node = self._producers.get(value)
        # The operands are read again here, at the end, so they must still hold what they did.
        if node and self._is_final(node, value):
            total = batch_rules.summed(self, node, value)
            if total is not None:
                return total
        return self.read(value).sum(0)

    def _is_final(self, node: Node, value: Value) -> bool:
        """Whether nothing writes to this result or to the node's operands after the node."""
        touched = (value, *node.operands)
        return all(self._last_write.get(v.storage, -1) < self._order[node] for v in touched)

    # One node.

    def run_node(self, node: Node) -> None:
        has_rows = any(map(self.is_batched, node.operands)) and node.op not in table.SHAPE_ONLY
        if has_rows and node.writes and reads_what_it_writes(node):
            raise TracingError(
                f"torch would not see the overlap of {node.op}'s operands in a batch"
            )
        result = self._vectorised(node) if has_rows else self._as_it_is(node)
        allocated = set(node.allocations)
        for value, tensor in paired(node.result, result):
            if self.is_batched(value):
                if has_rows and tensor.shape != (self.size, *value.shape):
                    raise TracingError(f"{node.op} has a result whose rows have another shape")
                if value in allocated and value.storage in self._laid_out:
                    tensor = self._in_traced_layout(tensor, value)
            self.define(value, tensor)

    def _in_traced_layout(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        shape, strides = (self.size, *value.shape), (value.span, *value.strides)
        if value.offset:
            raise TracingError("a new tensor starts inside its storage")
        if (tensor.shape, tensor.stride(), tensor.storage_offset()) == (shape, strides, 0):
            return tensor
        return tensor.new_empty_strided(shape, strides).copy_(tensor)

    def _as_it_is(self, node: Node) -> Any:
        def one_row(value: Value) -> torch.Tensor:
            if not self.is_batched(value):
                return self.read(value)
            return self.read(value).new_empty_strided(value.shape, value.strides)

        args, kwargs = map_leaves(one_row, (node.args, node.kwargs), Value)
        if isinstance(node.op, OpOverload):
            return self._view_safely(node)(*args, **kwargs)
        return self._emit(node, node.op, args, kwargs, self._recorder.blank)

    def _view_safely(self, node: Node) -> Callable[..., Any]:
        """Batching changes strides, so a view that nothing writes through may have to copy."""
        is_view = node.op in table.RESHAPES
        return (
            aten.reshape.default
            if is_view and node.args[0].storage not in self._written
            else node.op
        )

    def _vectorised(self, node: Node) -> Any:
        if isinstance(node.op, Require):
            return self._recorder.check(node.op, self.read(node.args[0]))
        if (result := batch_rules.batched(self, node)) is not None:
            return result
        has_rule = isinstance(node.op, OpOverload) and has_batching_rule(node.op)
        is_wrong = node.addresses_by_stride or batch_rules.torch_rule_is_wrong(
            node, self.is_batched
        )
        if has_rule and not is_wrong:
            recorded = len(self._recorder.nodes)
            try:
                return self._with_torch_rule(node)
            except (RuntimeError, ValueError, IndexError, AssertionError):
                del self._recorder.nodes[recorded:]
        return self._row_by_row(node)

    def _with_torch_rule(self, node: Node) -> Any:
        mapped = [value for value in node.operands if self.is_batched(value)]

        def one_row(*rows: torch.Tensor) -> list[torch.Tensor]:
            given = dict(zip(mapped, rows, strict=True))
            args, kwargs = map_leaves(
                lambda v: given.get(v, self.read(v)), (node.args, node.kwargs), Value
            )
            result = self._view_safely(node)(*args, **kwargs)
            return [tensor for _, tensor in paired(node.result, result)]

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            results = torch.vmap(one_row)(*map(self.read, mapped))
        for value, tensor in zip(node.results, results, strict=True):
            if (tensor.shape[1:], tensor.dtype) != (value.shape, value.dtype):
                raise ValueError("the batching rule disagrees with the operator")
        self._check_aliasing(node, results)
        return with_leaves(node.result, results, Value)

    def _check_aliasing(self, node: Node, results: Sequence[torch.Tensor]) -> None:
        """Wherever writes make it matter, a rule must alias just what the operator does."""
        storage = lambda tensor: self._recorder.value(tensor).storage  # noqa: E731
        for value, tensor in zip(node.results, results, strict=True):
            for operand in node.operands:
                matters = not self._laid_out.isdisjoint((value.storage, operand.storage))
                aliased = storage(tensor) is storage(self.read(operand))
                if matters and aliased != (value.storage is operand.storage):
                    raise ValueError("the batching rule aliases differently")

    def _row_by_row(self, node: Node) -> Any:
        if node.addresses_by_stride:
            raise TracingError(f"{node.op} counts from the start of a row's storage")
        allocated = node.allocations
        for value in node.results:
            is_view = value not in allocated and value.storage not in node.writes
            if is_view and value.storage in self._laid_out:
                raise TracingError(f"{node.op} has no batching rule, and is written through")
        args, kwargs = self.arguments(node)
        strides = tuple(v.strides if self.is_batched(v) else None for v in node.operands)
        written = written_positions(node)
        loop = Rows(node.op, self.size, strides, tuple(i in written for i in range(len(strides))))

        def stacked(value: Value) -> torch.Tensor:
            return self._recorder.blank(value.row_major((self.size, *value.shape)))

        return self._emit(node, loop, args, kwargs, stacked)

    def _emit(
        self, node: Node, op: Any, args: Any, kwargs: Any, allocate: Callable[[Value], torch.Tensor]
    ) -> Any:
        """Records a call that fake tensors cannot make, with results like the node's."""
        written = [self.read(value) for value in written_values(node)]

        def result(value: Value) -> torch.Tensor:
            if value.storage in node.writes:
                return self.read(returned_operand(node, value))
            return allocate(value)

        def compute() -> Any:
            return map_leaves(result, node.result, Value)

        return self._recorder.emit(op, args, kwargs, compute, written)
