"""Gives a graph with masks a form of fixed size, for the backends that compile.

`x[mask]` keeps a place for every element of `x`, and the code computes on all of them. The places
that are not selected may hold anything, NaN included. So they are masked wherever a value leaves
that axis, and they fail no check. The graph has been differentiated already, so nothing leaks
into a derivative either.
"""

import math
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.formulas import symbol_named, terms_of
from jaxtorch_prim.ir.graph import Graph, Node, Number, Value
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.kinds import (
    AssumeShape,
    Evaluate,
    Measure,
    Require,
    returned_operand,
    written_values,
)
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.passes.comparing import Recipes
from jaxtorch_prim.passes.ragged import arranging, nodes
from jaxtorch_prim.passes.ragged.layout import NoRule, Ragged, need
from jaxtorch_prim.passes.ragged.losses import with_plain_losses
from jaxtorch_prim.passes.ragged.table import argument, rules_for, working_axes
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.recording import record_internal

aten = torch.ops.aten

_NOT_EMPTY = Require("The largest or smallest of no elements was asked for.")


@graph_pass
def padded(graph: Graph, device_type: str, *, only_masks: bool) -> Graph:
    """Raises TracingError if the code depends on the selected elements' order or positions.

    A list of neighbours is padded to all pairs, unless `only_masks` is set.
    """
    graph = with_plain_losses(graph)
    recipes = Recipes().numbered(graph).nodes

    def run(recorder: Recorder, tensors: Tensors) -> Tensors:
        with torch.no_grad():
            return _Padder(graph, recipes, recorder, only_masks).run(tensors)

    return record_internal(run, [*map(Spec.of, graph.inputs)], device_type)


class _Places:
    """Stands in for `Segments`. A rule that asks for more than the axis's length does not apply."""

    def __init__(self, total: int) -> None:
        self.total = total

    def __getattr__(self, name: str) -> Any:
        raise NoRule


class _Padding(Ragged):
    def __init__(self, padder: "_Padder", recorder: Recorder, symbols: set[str]) -> None:
        super().__init__(padder, recorder, symbols)
        # For each symbol, which places are selected. Equal masks share a tensor.
        self.flags: dict[Any, torch.Tensor] = {}

    def segments(self, size: Any) -> Any:
        return _Places(len(self.flags_for(size)))

    def flags_for(self, size: Any) -> torch.Tensor:
        """A multiple of a symbol comes from flattening, so each place has become several."""
        if size not in self.flags:
            (factors, count), *others = terms_of(size).items()
            need(not others and len(factors) == 1 and factors[0] in self.flags and count > 0)
            self.flags[size] = self.flags[factors[0]][:, None].expand(-1, count).reshape(-1)
        return self.flags[size]


class _Padder(Interpreter[torch.Tensor]):
    size = 1

    def __init__(
        self, graph: Graph, recipes: dict[Node, int], recorder: Recorder, only_masks: bool
    ) -> None:
        """`recipes` has one number for the nodes that compute the same."""
        super().__init__(graph)
        self._recorder, self._only_masks, self._written = recorder, only_masks, graph.written
        symbols = {name for value in graph.values() for name in value.symbols}
        self._padding = _Padding(self, recorder, symbols)
        self._producers = {value: node for node in graph.nodes for value in node.results}
        self._recipes = recipes
        self._by_recipe: dict[int, torch.Tensor] = {}

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._recorder.as_fake(tensor)

    # What the rules for ragged rows use.

    def is_batched(self, value: Value) -> bool:
        return value.is_varying

    def rows(self, value: Value) -> torch.Tensor:
        raise NoRule

    def producer(self, value: Value) -> Node | None:
        return None if value.storage in self._written else self._producers.get(value)

    def read(self, value: Value) -> torch.Tensor:
        if isinstance(value, Number):
            return self._padding.for_each_row(value.formula)
        return self.known[value]

    # One node.

    def call(self, node: Node) -> Any:
        self._recorder.location = node.location
        if isinstance(node.op, (Measure, Evaluate, AssumeShape)):
            return map_leaves(lambda _: None, node.result, Value)
        if not self._padding.touches(node):
            return self._as_it_is(node)
        try:
            return self._padded(node)
        except NoRule:
            raise TracingError(f"{node.op} has no form of fixed size here") from None

    def _as_it_is(self, node: Node) -> Any:
        args, kwargs = self.arguments(node)
        if node.op in table.RESHAPES and node.args[0].storage not in self._written:
            return args[0].reshape(args[1])
        if isinstance(node.op, OpOverload) and node.op not in table.SELECTIONS:
            return node.op(*args, **kwargs)

        def result(value: Value) -> torch.Tensor:
            if value.storage in node.writes:
                return self.read(returned_operand(node, value))
            return self._recorder.blank(value)

        written = [*map(self.read, written_values(node))]
        return self._recorder.emit(
            node.op, args, kwargs, lambda: map_leaves(result, node.result, Value), written
        )

    def _padded(self, node: Node) -> Any:
        if node.op is aten.nonzero.default:
            return self._positions(node)
        need(node.op not in table.SELECTIONS and not isinstance(node.result, Number))
        varying = [value for value in (*node.operands, *node.results) if value.is_varying]
        # Two masks may select equally many elements, at different places.
        masks = {id(self._padding.flags.get(symbol_named(n))) for v in varying for n in v.symbols}
        need(len(masks) < 2)
        if isinstance(node.op, Require):
            holds = node.op.holds(self.read(node.args[0]))
            holds = self._masked(node.args[0], True, holds) if varying else holds
            return self._recorder.check(Require(node.op.message), holds)
        need(isinstance(node.op, OpOverload) and node.op not in table.RAISES_FOR_VALUES)
        if (columns := self._whole_mask(node)) is not None:
            return self._by_mask(node, columns)
        if node.results and not node.results[0].is_varying and varying:
            return self._leaving(node)
        return self._staying(node)

    def _flags(self, value: Value) -> torch.Tensor:
        return self._padding.flags_for(value.shape[self._padding.only_axis(value)])

    def _masked(self, value: Value, fill: Any, tensor: torch.Tensor | None = None) -> torch.Tensor:
        """Returns it with `fill` in the places that are not selected."""
        after = len(value.shape) - 1 - (self._padding.axis(value) or 0)
        tensor = self.read(value) if tensor is None else tensor
        return tensor.masked_fill(~self._flags(value)[(..., *[None] * after)], fill)

    def _positions(self, node: Node) -> torch.Tensor:
        mask, size = node.args[0], node.result.shape[0]
        need(not mask.is_varying and mask.shape and math.prod(mask.shape))
        flags = self._by_recipe.setdefault(self._recipes[node], self.read(mask).reshape(-1) != 0)
        self._padding.flags[size], self._padding.values[size.text] = flags, flags.sum()
        axes = [torch.arange(length, device=mask.device) for length in mask.shape]
        return torch.stack([grid.reshape(-1) for grid in torch.meshgrid(axes, indexing="ij")], 1)

    # Masks.

    def _whole_mask(self, node: Node) -> range | None:
        """Returns the axes that it indexes, if it takes each of them by one mask's positions."""
        if node.name not in ("index", "index_put", "index_put_") or node.args[0].is_varying:
            return None
        axes = [axis for axis, index in enumerate(node.args[1]) if index is not None]
        columns = [self._column(node.args[1][axis]) for axis in axes]
        mask = columns[0][0]
        if mask is None or columns != [(mask, i) for i in range(len(mask.shape))]:
            return None
        covered = range(axes[0], axes[-1] + 1)
        return covered if node.args[0].shape[axes[0] : axes[-1] + 1] == mask.shape else None

    def _column(self, index: Value) -> tuple[Value | None, int]:
        """Returns the mask whose positions these are, and along which of its axes."""
        node = self.producer(index)
        found = node and node.operands and self.producer(node.operands[0])
        if node and found and found.name == "nonzero" and len(index.shape) == 1:
            if node.name == "select":
                return found.args[0], node.args[2]
            return found.args[0], node.results.index(index)
        return None, 0

    def _by_mask(self, node: Node, axes: range) -> torch.Tensor:
        source = self.read(node.args[0])
        flat = source.flatten(axes[0], axes[-1])
        if node.name == "index":
            return flat.clone()
        flags = self._flags(node.args[1][axes[0]])[(..., *[None] * (flat.ndim - axes[0] - 1))]
        values = self._padding.aligned(node.args[2], flat.ndim, axes[0], None)
        values = flat + values if argument(node, "accumulate") else values
        result = torch.where(flags, values, flat).reshape(source.shape)
        return source.copy_(result) if node.writes else result

    # Other operators.

    def _with_safe_operands(self, node: Node) -> dict[Value, torch.Tensor]:
        """Returns the operands that a place which is not selected could make it raise for."""
        if node.op in table.TAKES_INDICES:
            need(not self._only_masks or node.name in ("gather", "scatter_add", "scatter_add_"))
            indices = [v for v in node.operands[1:] if v.is_varying and v.dtype in _INDICES]
            return {index: self._masked(index, 0) for index in indices}
        divisor = node.args[1] if node.op in table.DIVISIONS else None
        if isinstance(divisor, Value) and divisor.is_varying and divisor.dtype in _INDICES:
            return {divisor: self._masked(divisor, 1)}
        return {}

    def _staying(self, node: Node) -> Any:
        """Each place of its result comes from that place of its operands."""
        safe = self._with_safe_operands(node)
        real = {value: self.known[value] for value in safe}
        self.known |= safe
        try:
            for rule in [arranging.elementwise] if nodes.is_elementwise(node) else rules_for(node):
                try:
                    return rule(self._padding, node)
                except NoRule:
                    continue
        finally:
            self.known |= real
        raise NoRule

    def _leaving(self, node: Node) -> Any:
        """It combines the places, so those that are not selected must add nothing."""
        first, name = node.args[0], node.name.removesuffix("_")
        need(not any(isinstance(value, Number) for value in node.operands))
        if name in ("max", "min", "amax", "amin") and isinstance(node.result, Value):
            self._recorder.check(_NOT_EMPTY, self._flags(first).any())
            fill = _extreme(first.dtype, is_least="max" in name)
        elif name in ("all", "_is_all_true", "prod", "logsumexp"):
            fill = -math.inf if name == "logsumexp" else 1
        else:
            is_norm = name == "linalg_vector_norm" and argument(node, "ord") in (1, 2)
            need(
                is_norm
                or node.op in table.ADDS_UP
                or (name == "index_put" and argument(node, "accumulate"))
            )
            fill = 0
        if node.op in table.TAKES_INDICES:
            # A value that is broadcast along that axis would be added for every place.
            need(not self._only_masks and node.operands[-1].is_varying and not first.is_varying)

        def masked(value: Value) -> torch.Tensor:
            return self._masked(value, fill) if value.is_varying else self.read(value)

        args, kwargs = map_leaves(masked, (node.args, node.kwargs), Value)
        if name != "mean":
            return node.op(*args, **kwargs)
        axes = working_axes(node, len(first.shape))
        wide = torch.float32 if arranging.is_narrow(node.result.dtype) else node.result.dtype
        total = args[0].sum(axes, keepdim=bool(argument(node, "keepdim")), dtype=wide)
        count = math.prod(first.shape[axis] for axis in axes)
        return (total / self._padding.for_each_row(count)).to(node.result.dtype)


_INDICES = torch.int64, torch.int32


def _extreme(dtype: torch.dtype, *, is_least: bool) -> Any:
    if dtype == torch.bool:
        return not is_least
    if dtype.is_floating_point:
        return -math.inf if is_least else math.inf
    return torch.iinfo(dtype).min if is_least else torch.iinfo(dtype).max
