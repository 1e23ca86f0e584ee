"""Runs a graph on JAX arrays.

A node is translated by a rule if there is one. Otherwise PyTorch's own definition of it is traced,
and translated in turn. A node for which neither works is left to the caller.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import jaxpr_as_fun

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import CONJ_VIEW, NEG_VIEW, OpOverload
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.programs import tracing
from jaxtorch_prim.programs.graphs.graph import Graph, Node, Value
from jaxtorch_prim.programs.graphs.rows import Rows
from jaxtorch_prim.programs.guard import Require
from jaxtorch_prim.programs.operators import leaves, map_leaves, with_leaves
from jaxtorch_prim.programs.randomness import Draw
from jaxtorch_prim.programs.source import Options, Source
from jaxtorch_prim.programs.spec import Spec
from jaxtorch_prim.xla import nodes, rules  # noqa: F401 (importing the rules fills the table)
from jaxtorch_prim.xla.arrays import Array, constant, convert, jax_dtype, struct
from jaxtorch_prim.xla.memory import Memory, contiguous
from jaxtorch_prim.xla.table import Call, NoTranslation, named_arguments, rule_for

aten = torch.ops.aten

_CPU = torch.device("cpu")
_DEFINITIONS = Options("definition", "xla", "auto", False, False)


class Check(NamedTuple):
    """Where `holds` is false, torch would have raised."""

    holds: Array
    message: str


# Computes a node's targets from its operands, given why it has no translation.
Otherwise = Callable[[Node, list[Array], str], Sequence[Array]]


class _Work(NamedTuple):
    node: Node
    # The positions of its results that nothing reads.
    unread: frozenset[int]


class _Translation(NamedTuple):
    # From a node's operands to its targets, followed by a flag for each message.
    function: Callable[..., list[Array]]
    messages: list[str]


class Translator:
    """Lasts for one lowering, since the rules read torch's precision settings."""

    def __init__(self, platforms: Sequence[str]) -> None:
        self._platforms = tuple(platforms)
        # By what a translation depends on, so that the layers of a model share theirs.
        self._known: dict[Hashable, _Translation | str] = {}

    def run(
        self, graph: Graph, inputs: Sequence[Array], checks: list[Check], otherwise: Otherwise
    ) -> list[Array]:
        memory = Memory()
        for value, array in zip(graph.inputs, inputs, strict=True):
            memory.define(value, array)
        addressed = graph.addressed_by_stride
        for value, tensor in graph.constants.items():
            _define_constant(memory, value, tensor, whole=value.storage in addressed)
        read = {v.storage for n in graph.nodes for v in n.operands}
        read.update(value.storage for value in graph.outputs)
        for node in graph.nodes:
            for view, base in nodes.aliases(node):
                conjugate, negate = node.op is CONJ_VIEW, node.op is NEG_VIEW
                memory.alias(view, base, conjugate=conjugate, negate=negate)
            if nodes.is_view(node):
                continue
            unread = frozenset(i for i, v in enumerate(node.results) if v.storage not in read)
            arrays = self._compute(_Work(node, unread), memory, checks, otherwise)
            allocated = node.allocations
            for value, array in zip(nodes.targets(node), arrays, strict=True):
                if value in allocated:
                    memory.define(value, array)
                elif value.storage in node.writes:
                    memory.write(value, array)
        return [memory.read(value) for value in graph.outputs]

    def _compute(
        self, work: _Work, memory: Memory, checks: list[Check], otherwise: Otherwise
    ) -> Sequence[Array]:
        node = work.node
        if node.op in (aten.as_strided_copy.default, aten.as_strided_scatter.default):
            return [_by_strides(node, memory)]
        operands = [memory.read(value) for value in node.operands]
        try:
            return self._apply(work, operands, checks)
        except NoTranslation as reason:
            return otherwise(node, operands, str(reason))

    def _apply(self, work: _Work, operands: Sequence[Array], checks: list[Check]) -> list[Array]:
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
        translation = self._known[key]
        if isinstance(translation, str):
            raise NoTranslation(translation)
        arrays = translation.function(*operands)
        count = len(arrays) - len(translation.messages)
        checks += map(Check, arrays[count:], translation.messages)
        return arrays[:count]

    def _translation(self, work: _Work) -> _Translation:
        checks: list[Check] = []

        def function(*operands: Array) -> list[Array]:
            return [*self._translate(work, operands, checks), *(check.holds for check in checks)]

        jaxpr = jax.make_jaxpr(function)(*map(struct, work.node.operands))
        return _Translation(jaxpr_as_fun(jaxpr), [check.message for check in checks])

    def _translate(
        self, work: _Work, operands: Sequence[Array], checks: list[Check]
    ) -> list[Array]:
        def require(holds: Any, message: str) -> None:
            checks.append(Check(jnp.all(holds), message))

        node = work.node
        targets, op = nodes.targets(node), node.op
        if targets and all(0 in value.shape for value in targets):
            return [_fitted(None, value) for value in targets]
        if isinstance(op, Require):
            require(operands[0], op.message)
            return []
        if isinstance(op, Rows):
            return self._each_row(work._replace(node=nodes.one_row(node, op)), op, operands, checks)
        args, kwargs = with_leaves((node.args, node.kwargs), operands, Value)
        key = None
        if isinstance(op, Draw):
            key = _key(args[0], op.number)
            op, args = op.op, args[1:]
        if not isinstance(op, OpOverload):
            raise NoTranslation("it draws from torch's own generator, which the code has seeded")
        run_torch = functools.partial(self._run_torch, checks)
        if (rule := rule_for(op)) is not None:
            out = struct(targets[0]) if targets else jax.ShapeDtypeStruct((), bool)
            given, layout = named_arguments(op, args, kwargs), nodes.starts_contiguous(node)
            context = layout, work.unread, self._platforms
            result = rule(Call(op, given, out, require, run_torch, key, *context))
        elif key is None and (function := nodes.definition(node, op)) is not None:
            result = run_torch(function, *args, **kwargs)
        else:
            raise NoTranslation(f"{op} has no translation")
        arrays = nodes.matched(node, result)
        return [_fitted(array, value) for array, value in zip(arrays, targets, strict=True)]

    def _each_row(
        self, row: _Work, rows: Rows, operands: Sequence[Array], checks: list[Check]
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
        arrays = list(leaves((args, kwargs), jax.Array))
        results = []

        def run(_: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            arguments = with_leaves((args, kwargs), tensors, jax.Array)
            fake_args, fake_kwargs = map_leaves(lambda _: _CPU, arguments, torch.device)
            with torch.no_grad():
                results.append(function(*fake_args, **fake_kwargs))
            if results[-1] is NotImplemented:
                raise NotImplementedError("PyTorch's definition does not cover them")
            return list(leaves(results[-1], torch.Tensor))

        specs = [Spec.of(array) for array in arrays]
        source = Source(_DEFINITIONS, "cpu")
        try:
            graph = tracing.record(source, "cpu", specs, run, is_users_code=False)
        except UnsupportedCodeError as error:
            raise NoTranslation(f"PyTorch's definition of it is not pure ({error})") from error
        return with_leaves(results[-1], self.run(graph, arrays, checks, _give_up), torch.Tensor)


def _give_up(node: Node, operands: list[Array], reason: str) -> Sequence[Array]:
    """One libtorch kernel for the whole operator is better than some for its parts."""
    raise NoTranslation(reason)


def _key(words: Array, number: int) -> Array:
    key = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
    return functools.reduce(jax.random.fold_in, [*words[2:], number], key)


def _fitted(array: Any, value: Value) -> Array:
    dtype = jax_dtype(value.dtype)
    if array is None or 0 in value.shape:
        return jnp.zeros(value.shape, dtype)
    array = convert(array, dtype)
    if [size for size in array.shape if size != 1] == [size for size in value.shape if size != 1]:
        return array.reshape(value.shape)
    return jnp.broadcast_to(array, value.shape)


def _define_constant(memory: Memory, value: Value, tensor: torch.Tensor, *, whole: bool) -> None:
    """With `whole`, also the rest of its storage, which `as_strided` can reach."""
    with no_dispatch_modes():
        if whole:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            value, tensor = contiguous(value, (size,)), tensor.as_strided((size,), (1,), 0)
        memory.define(value, jnp.asarray(constant(tensor)))


def _by_strides(node: Node, memory: Memory) -> Array:
    """The two operators that count from the start of their operand's storage, and are no views."""
    assert isinstance(node.op, OpOverload)
    given = named_arguments(node.op, node.args, node.kwargs)
    base, offset = given["x"], given["storage_offset"]
    window = dataclasses.replace(
        base,
        shape=tuple(given["size"]),
        strides=tuple(given["stride"]),
        offset=base.offset if offset is None else offset,
    )
    memory.alias(window, base, conjugate=False, negate=False)
    if "src" not in given:
        return memory.read(window)
    scratch = memory.copy()
    scratch.write(window, convert(memory.read(given["src"]), jax_dtype(base.dtype)))
    return scratch.read(base)
