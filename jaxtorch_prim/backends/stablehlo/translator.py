"""Runs a graph on JAX arrays.

A node is translated by a rule if there is one. Otherwise PyTorch's own definition of it is traced,
and translated in turn. A node for which neither works is left to the caller. The graph's sizes
may be symbols, which become JAX's symbolic dimensions.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.backends.outside import inlined
from jaxtorch_prim.backends.stablehlo import nodes, rules, strides  # noqa: F401 (importing the rules fills the table)
from jaxtorch_prim.backends.stablehlo.arrays import Array, constant, convert, jax_dtype, struct
from jaxtorch_prim.backends.stablehlo.row_checks import Passes
from jaxtorch_prim.backends.stablehlo.rules import random
from jaxtorch_prim.backends.stablehlo.symbolic import views
from jaxtorch_prim.backends.stablehlo.symbolic.sizes import Sizes
from jaxtorch_prim.backends.stablehlo.table import (
    NoTranslation,
    RuleContext,
    named_arguments,
    rule_for,
)
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.kinds import Pure, Require, Rows, is_outside, targets
from jaxtorch_prim.ir.sizes import symbols_in
from jaxtorch_prim.ir.trees import leaves, map_leaves, with_leaves
from jaxtorch_prim.passes.functionalise import functionalised
from jaxtorch_prim.tracing.recording import record_internal

aten = torch.ops.aten

_CPU = torch.device("cpu")


class Check(NamedTuple):
    """Where `holds` is false, torch would have raised."""

    holds: Array
    message: str


def all_hold(checks: Sequence[Check]) -> Array:
    return functools.reduce(jnp.logical_and, (check.holds for check in checks), jnp.array(True))


# Computes a node's targets from its operands, given why it has no translation.
Otherwise = Callable[[Node, list[Array], str], Sequence[Array]]


class Work(NamedTuple):
    node: Node
    # The positions of its results that nothing reads.
    unread: frozenset[int]


class _Translation(NamedTuple):
    # From a node's operands to its targets, followed by a flag for each message.
    function: Callable[..., list[Array]]
    messages: list[str]


def without_writes(graph: Graph, device_type: str) -> Graph:
    """Returns a graph that `Translator.run` takes. A node that writes is translated whole."""
    is_plain = not any(
        n.writes or n.addresses_by_stride or n.op in table.LAZY_VIEWS for n in graph.nodes
    )
    return graph if is_plain else functionalised(graph, device_type, lambda node: bool(node.writes))


class _Run(Interpreter[Array]):
    """Holds each storage as the array of the value that allocated it. Views are read from that."""

    def __init__(
        self,
        graph: Graph,
        compute: Callable[[Work, list[Array]], Sequence[Array]],
        platforms: tuple[str, ...],
        embed: Callable[[torch.Tensor], Array],
    ) -> None:
        super().__init__(graph)
        self._compute, self._platforms, self._embed = compute, platforms, embed
        # Their views cannot be read by strides, and are computed like other nodes.
        self._symbolic = {value.storage for value in graph.values() if symbols_in(value.layout)}
        self._bases: dict[object, Value] = {}
        self._read = {value.storage for node in graph.nodes for value in node.operands}
        self._read.update(value.storage for value in graph.outputs)
        comparisons = (node for node in graph.nodes if node.op in table.COMPARES_TENSORS)
        self._compared = {value.storage for node in comparisons for value in node.operands}

    def constant(self, tensor: torch.Tensor) -> Array:
        return self._embed(tensor)

    def define(self, value: Value, item: Array) -> None:
        if value.storage in self._compared and value.dtype.is_floating_point:
            item = computed_once(item, self._platforms)
        self._bases[value.storage], self.known[value] = value, item

    def read(self, value: Value) -> Array:
        if value not in self.known:
            base = self._bases[value.storage]
            self.known[value] = strides.view_of(self.known[base], base, value)
        return self.known[value]

    def run_node(self, node: Node) -> None:
        if _is_view(node) and node.results[0].storage not in self._symbolic:
            return
        unread = frozenset(i for i, v in enumerate(node.results) if v.storage not in self._read)
        work = Work(node.op.node if isinstance(node.op, Pure) else node, unread)
        arrays = self._compute(work, [*map(self.read, node.operands)])
        for value, array in zip(node.results, arrays, strict=True):
            if value in node.allocations:
                self.define(value, array)
            elif value.storage in self._symbolic:
                self.known[value] = array


def _is_view(node: Node) -> bool:
    return bool(node.results) and not node.allocations and not node.writes


def embedded(tensor: torch.Tensor) -> Array:
    with no_dispatch_modes():
        return jnp.asarray(constant(tensor))


def give_up(node: Node, operands: list[Array], reason: str) -> Sequence[Array]:
    """An `Otherwise` for a caller that cannot leave a node to libtorch."""
    raise NoTranslation(reason)


class Translator:
    """Lasts for one lowering, since the rules read torch's precision settings."""

    def __init__(
        self,
        platforms: Sequence[str],
        sizes: Sizes | None = None,
        embed: Callable[[torch.Tensor], Array] = embedded,
    ) -> None:
        """`sizes` has the graph's symbols, and `embed` makes a constant's array."""
        self._platforms, self._embed = tuple(platforms), embed
        self._sizes = sizes or Sizes({}, {})
        # By what a translation depends on, so that the layers of a model share theirs.
        self._known: dict[Hashable, _Translation | str] = {}

    def run(
        self, graph: Graph, inputs: Sequence[Array], checks: list[Check], otherwise: Otherwise
    ) -> list[Array]:
        def compute(work: Work, operands: list[Array]) -> Sequence[Array]:
            node, operands = self._sizes.node_to_jax(work.node, operands)
            if is_outside(node.op):
                return inlined(node.op)(*operands)
            if _is_view(node):
                return views.viewed(node, operands[0])
            try:
                return self._apply(Work(node, work.unread), operands, checks)
            except NoTranslation as reason:
                return otherwise(node, operands, str(reason))

        return _Run(graph, compute, self._platforms, self._embed).run(inputs)

    def may_fail(self, node: Node) -> bool:
        """Whether the node's translation checks anything."""
        if _is_view(node) or is_outside(node.op):
            return False
        translation = self._looked_up(Work(node, frozenset()))
        return isinstance(translation, _Translation) and bool(translation.messages)

    def _looked_up(self, work: Work) -> _Translation | str:
        """Returns the node's translation, or why it has none."""
        node, key = work.node, (nodes.signature(work.node), work.unread)
        if key not in self._known:
            # For as long as it is being translated, in case its definition leads back to it.
            self._known[key] = f"{node.op} has no translation"
            try:
                self._known[key] = self._translation(work)
            except NoTranslation as reason:
                self._known[key] = str(reason)
            except UnsupportedCodeError:
                raise
            except Exception as error:
                # Such as a dtype that XLA lacks this operation for. Libtorch has the answer.
                summary = str(error).strip().partition("\n")[0]
                self._known[key] = f"{node.op} does not translate with these arguments ({summary})"
        return self._known[key]

    def _apply(self, work: Work, operands: Sequence[Array], checks: list[Check]) -> list[Array]:
        translation = self._looked_up(work)
        if isinstance(translation, str):
            raise NoTranslation(translation)
        arrays = translation.function(*operands)
        count = len(arrays) - len(translation.messages)
        # Layers share a translation, so its messages cannot say where it is used.
        where = f"\n{work.node.location}" if work.node.location else ""
        checks += map(Check, arrays[count:], [text + where for text in translation.messages])
        return arrays[:count]

    def _translation(self, work: Work) -> _Translation:
        checks: list[Check] = []

        def function(*operands: Array) -> list[Array]:
            return [*self.translate(work, operands, checks), *(check.holds for check in checks)]

        jaxpr = jax.make_jaxpr(function)(*map(struct, work.node.operands))
        return _Translation(jaxpr_as_fun(jaxpr), [check.message for check in checks])

    def translate(self, work: Work, operands: Sequence[Array], checks: list[Check]) -> list[Array]:
        """Returns the node's targets, and adds to `checks`. Raises NoTranslation."""

        def require(holds: Any, message: str) -> None:
            if holds is not True:
                checks.append(Check(jnp.all(holds), message))

        node = work.node
        wanted, op = targets(node), node.op
        if wanted and all(0 in value.shape for value in wanted):
            return [_fitted(None, value) for value in wanted]
        if isinstance(op, Require):
            require(op.holds(operands[0]), op.message)
            return []
        if isinstance(op, Passes):
            own: list[Check] = []
            self._apply(Work(op.node, frozenset()), operands, own)
            return [all_hold(own)]
        if isinstance(op, Rows):
            return self._each_row(work._replace(node=nodes.one_row(node, op)), op, operands, checks)
        args, kwargs = with_leaves((node.args, node.kwargs), operands, Value)
        seed = None
        if isinstance(op, Draw):
            seed = random.seed(args[0], op.number)
            op, args = op.op, args[1:]
        if not isinstance(op, OpOverload):
            raise NoTranslation("it draws from torch's own generator, which the code has seeded")
        run_torch = functools.partial(self._run_torch, checks)
        if (rule := rule_for(op)) is not None:
            out = struct(wanted[0]) if wanted else jax.ShapeDtypeStruct((), bool)
            given, layout = named_arguments(op, args, kwargs), nodes.starts_contiguous(node)
            context = layout, work.unread, self._platforms
            result = rule(RuleContext(op, given, out, require, run_torch, seed, *context))
        elif seed is None and (function := nodes.definition(node, op)) is not None:
            result = run_torch(function, *args, **kwargs)
        else:
            raise NoTranslation(f"{op} has no translation")
        arrays = nodes.matched(node, result)
        for position, (array, value) in enumerate(zip(arrays, wanted, strict=True)):
            if array is None and 0 not in value.shape:
                self.omitted(work, position)
        return [_fitted(array, value) for array, value in zip(arrays, wanted, strict=True)]

    def omitted(self, work: Work, position: int) -> None:
        """A rule has left out this result, which only libtorch's backward kernel would read."""

    def _each_row(
        self, row: Work, rows: Rows, operands: Sequence[Array], checks: list[Check]
    ) -> list[Array]:
        inner: list[Check] = []

        def function(*arrays: Array) -> tuple[list[Array], list[Array]]:
            return self._apply(row, arrays, inner), [check.holds for check in inner]

        mapped = tuple(None if strides is None else 0 for strides in rows.strides)
        arrays, flags = jax.vmap(function, mapped, axis_size=rows.size)(*operands)
        checks += (Check(f.all(), c.message) for f, c in zip(flags, inner, strict=True))
        return arrays

    def _run_torch(
        self, checks: list[Check], function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        arrays = leaves((args, kwargs), jax.Array)
        results = []

        def run(_: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            arguments = self._sizes.to_torch(with_leaves((args, kwargs), tensors, jax.Array))
            fake_args, fake_kwargs = map_leaves(lambda _: _CPU, arguments, torch.device)
            with torch.no_grad():
                results.append(function(*fake_args, **fake_kwargs))
            if results[-1] is NotImplemented:
                raise NotImplementedError("PyTorch's definition does not cover them")
            return leaves(results[-1], torch.Tensor)

        specs = [*map(self._sizes.spec, arrays)]
        try:
            graph = without_writes(record_internal(run, specs, "cpu"), "cpu")
        except UnsupportedCodeError as error:
            raise NoTranslation(f"PyTorch's definition of it is not pure ({error})") from error
        # One libtorch kernel for the whole operator is better than some for its parts.
        return with_leaves(results[-1], self.run(graph, arrays, checks, give_up), torch.Tensor)


def computed_once(x: Array, platforms: tuple[str, ...]) -> Array:
    """Returns `x`, with the same bits for each of its readers.

    XLA repeats a cheap computation for each reader, and may round each copy differently. Then
    `x == x.max()` can be false everywhere, and the gradient of a maximum is lost.
    """
    if platforms != ("cpu",):
        return lax.optimization_barrier(x)
    # On a CPU, jaxlib 0.10 fuses across a barrier, but never across a branch.
    return lax.cond(lax.optimization_barrier(jnp.array(True)), jnp.positive, jnp.negative, x)


def _fitted(array: Any, value: Value) -> Array:
    dtype = jax_dtype(value.dtype)
    if array is None or 0 in value.shape:
        return jnp.zeros(value.shape, dtype)
    array = convert(array, dtype)
    if [size for size in array.shape if size != 1] == [size for size in value.shape if size != 1]:
        return array.reshape(value.shape)
    return jnp.broadcast_to(array, value.shape)
