"""Runs a graph with symbolic sizes on JAX arrays, by the usual rules. A view is an operation."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.backends.stablehlo.arrays import (
    Array,
    constant,
    convert,
    first_position,
    is_at_least,
    jax_dtype,
)
from jaxtorch_prim.backends.stablehlo.symbolic.recorder import record_symbolically
from jaxtorch_prim.backends.stablehlo.symbolic.sizes import Dim, Sizes
from jaxtorch_prim.backends.stablehlo.table import NoTranslation
from jaxtorch_prim.backends.stablehlo.translator import Check, Translator, Work, computed_once
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.kinds import Function, returned_operand, targets
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.ir.trees import leaves, with_leaves
from jaxtorch_prim.tracing.trace import NO_FACTS

View = Callable[[Array], Array]

_RESHAPES = {"view", "reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh"}


class SymbolicTranslator(Translator):
    def __init__(self, platforms: Sequence[str], sizes: Sizes, constants: dict[Any, Array]) -> None:
        """Translators that share `constants` embed each weight once."""
        super().__init__(platforms)
        self._sizes, self._constants = sizes, constants

    def run_symbolic(
        self, graph: Graph, inputs: Sequence[Array], checks: list[Check]
    ) -> list[Array]:
        def compute(node: Node, operands: list[Array]) -> list[Array]:
            return self._apply(Work(node, frozenset()), operands, checks)

        return _Run(pruned(graph, graph.outputs), compute, self._constants, self._platforms).run(
            inputs
        )

    def _run_torch(
        self, checks: list[Check], function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        arrays, results = leaves((args, kwargs), jax.Array), []

        def for_torch(item: Any) -> Any:
            is_sequence = isinstance(item, (list, tuple))
            return type(item)(map(for_torch, item)) if is_sequence else self._sizes.to_torch(item)

        def run(_: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            own_args, own_kwargs = with_leaves((args, kwargs), tensors, jax.Array)
            with torch.no_grad():
                results.append(
                    function(
                        *for_torch(own_args), **{n: for_torch(x) for n, x in own_kwargs.items()}
                    )
                )
            if results[-1] is NotImplemented:
                raise NotImplementedError("PyTorch's definition does not cover them")
            return leaves(results[-1], torch.Tensor)

        graph = record_symbolically(run, arrays, self._sizes, NO_FACTS)
        return with_leaves(results[-1], self.run_symbolic(graph, arrays, checks), torch.Tensor)


class _Run(Interpreter[Array]):
    """Holds each storage as one array, and each value as the function that views it."""

    def __init__(self, graph: Graph, compute: Any, constants: Any, platforms: Any) -> None:
        super().__init__(graph)
        self._compute, self._constants, self._platforms = compute, constants, platforms
        self._contents: dict[object, Array] = {}
        self._views: dict[Value, View | None] = {}
        comparisons = (node for node in graph.nodes if node.op in table.COMPARES_TENSORS)
        self._compared = {value.storage for node in comparisons for value in node.operands}

    def constant(self, tensor: torch.Tensor) -> Array:
        key = (
            storage_id(tensor),
            tensor.shape,
            tensor.stride(),
            tensor.storage_offset(),
            tensor.dtype,
        )
        if key not in self._constants:
            with no_dispatch_modes(), jax.ensure_compile_time_eval():
                # With the tensor, so that no other gets its address.
                self._constants[key] = jnp.asarray(constant(tensor)), tensor
        return self._constants[key][0]

    def define(self, value: Value, item: Array) -> None:
        if value.storage in self._compared and value.dtype.is_floating_point:
            item = computed_once(item, self._platforms)
        self._contents[value.storage], self._views[value] = item, None

    def read(self, value: Value) -> Array:
        view, contents = self._views[value], self._contents[value.storage]
        return view(contents) if view else contents

    def run_node(self, node: Node) -> None:
        if isinstance(node.op, Function):
            self.define(node.result, convert(node.op(), jax_dtype(node.result.dtype)))
        elif node.results and not node.allocations and not node.writes:
            parent = self._views[node.args[0]]
            for value, view in zip(node.results, _views(node), strict=True):
                self._views[value] = _composed(parent, view)
        elif node.op in table.RESHAPES:
            self.define(node.result, self.read(node.args[0]).reshape(node.result.shape))
        else:
            arrays = self._compute(node, [*map(self.read, node.operands)])
            for value, array in zip(targets(node), arrays, strict=True):
                if value.storage in node.writes:
                    self._views.setdefault(value, self._views[returned_operand(node, value)])
                    self._write(value, array)
                else:
                    self.define(value, array)

    def _write(self, value: Value, array: Array) -> None:
        if view := self._views[value]:
            whole = self._contents[value.storage]
            places = view(jnp.arange(math.prod(whole.shape)).reshape(whole.shape))
            array = whole.reshape(-1).at[places].set(array).reshape(whole.shape)
        self._contents[value.storage] = array


def _composed(first: View | None, second: View) -> View:
    return (lambda x: second(first(x))) if first else second


def _views(node: Node) -> list[View]:
    """Returns the function that gives each result from the first operand."""
    name, source, results = node.name.strip("_"), node.args[0], node.results
    shape = results[0].shape

    def given(argument: str) -> Any:
        return operator(node.op).argument(argument, node.args, node.kwargs)

    if name in _RESHAPES and results[0].dtype == source.dtype:
        return [lambda x: x.reshape(shape)]
    if name == "expand":
        return [lambda x: jnp.broadcast_to(x, shape)]
    if name == "t":
        return [jnp.transpose]
    if name == "transpose":
        return [lambda x: x.swapaxes(given("dim0"), given("dim1")) if x.ndim else x]
    if name == "permute":
        return [lambda x: x.transpose(given("dims"))]
    if name == "diagonal":
        return [lambda x: x.diagonal(given("offset"), given("dim1"), given("dim2"))]
    if name not in ("slice", "select", "unbind", "split", "split_with_sizes"):
        raise NoTranslation(f"{node.op} has no translation for symbolic sizes")
    axis = given("dim") % len(source.shape)
    size = source.shape[axis]
    if name in ("slice", "select"):
        start = given("start" if name == "slice" else "index")
        start = 0 if start is None else first_position(start, size)
        count = shape[axis] if name == "slice" else 1
        return [_part(axis, start, count, given("step") or 1, shape)]
    counts = [1 if name == "unbind" else value.shape[axis] for value in results]
    starts = itertools.accumulate(counts, initial=0)
    return [_part(axis, s, n, 1, v.shape) for s, n, v in zip(starts, counts, results, strict=False)]


def _part(axis: int, start: Dim, count: Dim, step: int, shape: Any) -> View:
    def view(x: Array) -> Array:
        end = start + (count - 1) * step + 1
        if step == 1 and is_at_least(x.shape[axis], end) and is_at_least(count, 0):
            return lax.slice_in_dim(x, start, end, axis=axis).reshape(shape)
        # JAX cannot tell that it is within bounds. The recording's conditions say so.
        return x.take(jnp.arange(count) * step + jnp.asarray(start), axis, mode="clip").reshape(
            shape
        )

    return view
