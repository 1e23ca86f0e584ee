"""Replays a graph with a leading batch axis, one node at a time.

A node that torch cannot vectorise loops over the rows alone, and the rest stay vectorised. The
result is again a plain graph, so `torch.vmap` costs nothing at run time.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload, has_batching_rule
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.formulas import Formula
from jaxtorch_prim.ir.graph import Graph, Node, Number, Value, paired
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.kinds import (
    Assume,
    AssumeShape,
    Evaluate,
    Measure,
    Require,
    Rows,
    returned_operand,
    written_positions,
    written_values,
)
from jaxtorch_prim.ir.layouts import in_memory_order
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import map_leaves, with_leaves
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.passes import batch_rules
from jaxtorch_prim.passes.dependence import (
    dependent_storages,
    dependent_symbols,
    with_sized_views_apart,
)
from jaxtorch_prim.passes.functionalise import reads_what_it_writes
from jaxtorch_prim.passes.ragged import nodes as ragged_nodes
from jaxtorch_prim.passes.ragged import reducing
from jaxtorch_prim.passes.ragged.copied_views import CopiedViews
from jaxtorch_prim.passes.ragged.layout import Ragged
from jaxtorch_prim.passes.ragged.losses import with_plain_losses
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.recording import record_internal
from jaxtorch_prim.tracing.trace import Assumptions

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
    if size == 1:
        return _with_one_row(graph, batched, {*summed, *common})
    is_varying = graph.is_varying
    graph = with_sized_views_apart(with_plain_losses(graph)) if is_varying else graph

    def run(recorder: Recorder, tensors: Tensors) -> Tensors:
        with torch.no_grad():
            return _Vectoriser(graph, recorder, batched, size, summed, common).run(tensors)

    return record_internal(run, inputs, device_type, Assumptions(has_symbols=is_varying))


def _with_one_row(graph: Graph, batched: Sequence[int], unstacked: set[int]) -> Graph:
    """Only adds an axis to inputs and outputs. `jax.hessian` maps over one cotangent, for one."""

    def stacked(value: Value) -> Value:
        strides = math.prod(value.shape[:1]) * math.prod(value.strides[:1]), *value.strides
        return dataclasses.replace(value, shape=(1, *value.shape), strides=strides)

    inputs, outputs, before, after = list(graph.inputs), list(graph.outputs), [], []
    for i in batched:
        inputs[i] = stacked(graph.inputs[i])
        before.append(Node(aten.select.int, (inputs[i], 0, 0), {}, graph.inputs[i]))
    for i in sorted(set(range(len(outputs))) - unstacked):
        outputs[i] = stacked(graph.outputs[i])
        after.append(Node(aten.unsqueeze.default, (graph.outputs[i], 0), {}, outputs[i]))
    return Graph(inputs, graph.constants, [*before, *graph.nodes, *after], outputs)


def torch_vmap_is_right(graph: Graph, batched: Iterable[int]) -> bool:
    """Whether the code that this graph came from can be left to `torch.vmap`."""
    dependent = dependent_storages(graph, batched)
    # A batch changes strides, and with them whether `contiguous` hands a write a view or a copy.
    return (
        not graph.is_varying
        and dependent.isdisjoint(graph.written)
        and not any(
            batch_rules.torch_rule_is_wrong(node, lambda value: value.storage in dependent)
            for node in graph.nodes
            if any(value.storage in dependent for value in node.operands)
        )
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
        self._ragged = Ragged(self, recorder, dependent_symbols(graph, self._batched))
        self._copied_views = CopiedViews(self._ragged, self.known) if graph.is_varying else None

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._recorder.as_fake(tensor)

    def output(self, position: int, value: Value) -> torch.Tensor:
        if position in self._summed:
            return self.total(value)
        return self.read(value) if position in self._common else self.rows(value)

    # What batch rules use.

    def is_batched(self, value: Value) -> bool:
        if isinstance(value, Number):
            return self._ragged.is_ragged(value.formula)
        return value.storage in self._batched

    def rows(self, value: Value) -> torch.Tensor:
        return (
            self.read(value)
            if self.is_batched(value)
            else self.read(value).expand(self.size, *self.shape(value))
        )

    def shape(self, value: Value) -> list[Any]:
        return self._ragged.shape(value)

    def producer(self, value: Value) -> Node | None:
        return None if value.storage in self._written else self._producers.get(value)

    def read(self, value: Value) -> Any:
        if not isinstance(value, Number):
            return self.known[value]
        number = value.formula
        is_ragged = self._ragged.is_ragged(number)
        return self._ragged.for_each_row(number) if is_ragged else self._ragged.common(number)

    def total(self, value: Value) -> torch.Tensor:
        if not self.is_batched(value):
            return self.read(value) * self.size
        node = self._producers.get(value)
        # The operands are read again here, at the end, so they must still hold what they did.
        if node and self._is_final(node, value):
            if self._ragged.touches(node):
                total = reducing.summed(self._ragged, node, value)
            else:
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
        self._recorder.location = node.location
        self._run_alone(node)
        if self._copied_views:
            self._copied_views.follow(node, self._run_alone)

    def _run_alone(self, node: Node) -> None:
        if isinstance(node.result, Number):
            return self._note_symbol(node, node.result.formula)
        if isinstance(node.op, AssumeShape):
            return self._assume_shape(node.args[0])
        has_rows = any(map(self.is_batched, node.operands)) and node.op not in table.SHAPE_ONLY
        if has_rows and node.writes and reads_what_it_writes(node):
            raise TracingError(
                f"torch would not see the overlap of {node.op}'s operands in a batch"
            )
        if self._ragged.touches(node) and not isinstance(node.op, Require):
            return self._run_ragged(node)
        result = self._vectorised(node) if has_rows else self._as_it_is(node)
        allocated = set(node.allocations)
        for value, tensor in paired(node.result, result):
            if value.is_varying and not has_rows:
                self._ragged.note_shared(value.shape, tensor.tensor_type.shape)
            if self.is_batched(value):
                if has_rows and not self._has_rows_of(tensor, value):
                    raise TracingError(f"{node.op} has a result whose rows have another shape")
                if value in allocated and (value.storage in self._laid_out or not has_rows):
                    tensor = self._in_traced_layout(tensor, value)
            self.define(value, tensor)

    def _has_rows_of(self, tensor: Any, value: Value) -> bool:
        """Two formulas may differ and yet be equal in every call."""
        found, wanted = tensor.tensor_type.shape, (self.size, *value.shape)
        pairs = zip(found, wanted, strict=False)
        return len(found) == len(wanted) and all(a == b or type(b) is Formula for a, b in pairs)

    def _note_symbol(self, node: Node, symbol: Formula) -> None:
        """Other numbers are computed from the symbols, when they are read."""
        if isinstance(node.op, (Evaluate, Measure)):
            return
        source, ragged = self.read(node.args[0]), self._ragged
        if ragged.is_ragged(symbol):
            ragged.values[symbol.text] = source.reshape(self.size).to(torch.int64, copy=True)
        else:
            new = self._recorder.sizes.new_symbol(is_size=symbol.is_natural)
            self._recorder.sizes.define(new, node.op, self._recorder.value(source))
            ragged.shared[symbol.text] = new

    def _assume_shape(self, value: Value) -> None:
        has_rows = self.is_batched(value) and not self._ragged.axes(value)
        self._recorder.assume_shape(self.read(value), [self.size] * has_rows + self.shape(value))

    def _run_ragged(self, node: Node) -> None:
        pairs = paired(node.result, ragged_nodes.vectorised(self._ragged, node))
        for value, tensor in pairs:
            # Only a later write could tell a view from a copy.
            if self._last_write.get(value.storage, -1) > self._order[node]:
                if value in node.allocations:
                    is_stacked = not self._ragged.axes(value)
                    tensor = self._in_traced_layout(tensor, value) if is_stacked else tensor
                    tensor = tensor.clone() if self._is_alias(tensor, node.operands) else tensor
                elif self._copied_views and not self._is_alias(tensor, node.operands):
                    self._copied_views.note_copy(value)
            self.define(value, tensor)

    def _is_alias(self, tensor: torch.Tensor, values: Sequence[Value]) -> bool:
        storage = self._recorder.value(tensor).storage
        tensors = (self.read(value) for value in values if not isinstance(value, Number))
        return any(self._recorder.value(other).storage is storage for other in tensors)

    def _in_traced_layout(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        if value.is_varying:
            order = [0, *(axis + 1 for axis in value.memory_order)]
            return in_memory_order(tensor.expand(self.size, *self.shape(value)), order)
        shape, strides = (self.size, *value.shape), (value.span, *value.strides)
        if value.offset:
            raise TracingError("a new tensor starts inside its storage")
        if (tensor.shape, tensor.stride(), tensor.storage_offset()) == (shape, strides, 0):
            return tensor
        return tensor.new_empty_strided(shape, strides).copy_(tensor)

    def _as_it_is(self, node: Node) -> Any:
        if isinstance(node.op, Assume) and isinstance(number := node.args[0], Number):
            formula = number.formula.substituted(self._ragged.shared)
            return self._recorder.sizes.assume(node.op, formula)

        def one_row(value: Value) -> torch.Tensor:
            if not self.is_batched(value):
                return self.read(value)
            return self.read(value).new_empty_strided(value.shape, value.strides)

        args, kwargs = map_leaves(one_row, (node.args, node.kwargs), Value)
        # A selection may have been given a plain size, which its own kernel would not have.
        is_fixed = node.op in table.SELECTIONS and not node.results[0].is_varying
        if isinstance(node.op, OpOverload) and not is_fixed:
            return self._view_safely(node)(*args, **kwargs)
        return self._emit(node, node.op, args, kwargs, self._blank)

    def _blank(self, value: Value, *leading: int) -> torch.Tensor:
        if leading or value.is_varying:
            for name in sorted(set(value.symbols) - self._ragged.shared.keys()):
                self._ragged.shared[name] = self._recorder.sizes.new_symbol()
            shape = self._recorder.sizes.as_formulas(self.shape(value))
            value = value.row_major((*leading, *shape))
        return self._recorder.blank(value)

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
        # Most of those rules read plain sizes.
        is_plain = not any(value.is_varying for value in (*node.operands, *node.results))
        own_rules = batch_rules.batched if is_plain else batch_rules.for_any_sizes
        if (result := own_rules(self, node)) is not None:
            return result
        if not is_plain and ragged_nodes.is_elementwise(node):
            return ragged_nodes.vectorised(self._ragged, node)
        has_rule = isinstance(node.op, OpOverload) and has_batching_rule(node.op)
        is_wrong = node.addresses_by_stride or batch_rules.torch_rule_is_wrong(
            node, self.is_batched
        )
        if has_rule and not is_wrong:
            if node.op is aten.embedding_dense_backward.default:
                self._check_embedding_indices(*node.args[1:3])
            recorded = len(self._recorder.nodes)
            try:
                return self._with_torch_rule(node)
            except (RuntimeError, ValueError, IndexError, AssertionError):
                self._recorder.rewind(recorded)
        return self._row_by_row(node)

    def _check_embedding_indices(self, indices: Value, count: int) -> None:
        """Torch's rule joins the rows' tables, so a bad index would reach another row's gradient.

        The forward pass would raise, but may not be needed. A GPU would have to wait for this.
        """
        if self.is_batched(indices) and indices.device.type == "cpu":
            found = self.read(indices)
            message = f"An index is out of range for an embedding of {count} rows."
            self._recorder.check(Require(message), (found >= 0) & (found < count))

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
            if tensor.dtype != value.dtype or not self._has_rows_of(tensor, value):
                raise ValueError("the batching rule disagrees with the operator")
        self._check_aliasing(node, results)
        return with_leaves(node.result, results, Value)

    def _check_aliasing(self, node: Node, results: Sequence[torch.Tensor]) -> None:
        """Wherever writes make it matter, a rule must alias just what the operator does."""
        storage = lambda tensor: self._recorder.value(tensor).storage  # noqa: E731
        for value, tensor in zip(node.results, results, strict=True):
            for operand in (v for v in node.operands if not isinstance(v, Number)):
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
        tensors = [(i, v) for i, v in enumerate(node.operands) if not isinstance(v, Number)]
        # A row with a stride of 0 is left in the layout that it has.
        layouts = ((0,) if Formula in map(type, v.strides) else v.strides for _, v in tensors)
        strides = (
            s if self.is_batched(v) else None for s, (_, v) in zip(layouts, tensors, strict=True)
        )
        written = written_positions(node)
        loop = Rows(node.op, self.size, tuple(strides), tuple(i in written for i, _ in tensors))
        return self._emit(node, loop, args, kwargs, lambda value: self._blank(value, self.size))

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
