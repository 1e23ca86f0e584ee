"""A call whose shapes are symbolic, for `jax.export`.

Torch treats a size of 1 apart from all others, so the code is recorded again for each set of
variables that may be 1. The artefact picks the recording when it runs, and checks whatever else
that one took for granted.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxtorch_prim._compat.jax_lowering import lower_with_x64
from jaxtorch_prim._compat.torch_symbolic import symbolic_dispatch
from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.autograd.pullback import tracked
from jaxtorch_prim.backends.stablehlo.arrays import Array, jax_dtype
from jaxtorch_prim.backends.stablehlo.backend import plain_settings, spoilt
from jaxtorch_prim.backends.stablehlo.symbolic import sizes as dims
from jaxtorch_prim.backends.stablehlo.table import NoTranslation
from jaxtorch_prim.backends.stablehlo.translator import (
    Check,
    Translator,
    embedded,
    give_up,
    without_writes,
)
from jaxtorch_prim.errors import InvalidTypeError, LoweringError, TracingError, UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.programs.derivatives import Vjp
from jaxtorch_prim.programs.program import Program, pick
from jaxtorch_prim.tracing.recording import Run, record

_MOST_RECORDINGS = 32
# A recording is tried against these sizes. A small one that it does not cover gets its own.
_SMALL, _LARGE = (1, 2, 3), (*range(4, 20), *(2**n + 1 for n in range(5, 25)))


def call_symbolically(program: Program, code: Run, operands: Sequence[Array]) -> list[Array]:
    """`program` is the same call at example sizes, and `code` runs it at any."""
    wrt = tuple(i for i, spec in enumerate(program.inputs) if spec.is_inexact)
    of = tuple(i for i, spec in enumerate(program.outputs) if spec.is_inexact)

    @jax.custom_vjp
    def call(*arrays: Array) -> list[Array]:
        return _AnySize(program, code, arrays).bind(arrays)

    def forward(*given: Any) -> tuple[list[Array], Any]:
        arrays = [primal.value for primal in given]
        return call(*arrays), (arrays, {i: None for i in wrt if given[i].perturbed})

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        arrays, wanted = saved[0], tuple(saved[1])
        used = tuple(i for i in of if isinstance(cotangents[i], jax.Array))
        program.check_differentiable()
        vjp = program.derive(Vjp, wanted, used)

        def run(guard: OperatorGuard, tensors: Tensors) -> Tensors:
            primals = tracked(guard, tensors[: len(arrays)], wanted)
            outputs, vectors = pick(code(guard, primals), used), tensors[len(arrays) :]
            return vjp.from_forward(guard, pick(primals, wanted), outputs, vectors, False)

        given = [*arrays, *pick(cotangents, used)]
        found = dict(zip(wanted, _AnySize(program, run, given).bind(given), strict=True))
        return tuple(found.get(i) for i in range(len(arrays)))

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(*operands)


class _AnySize:
    def __init__(self, program: Program, run: Run, inputs: Sequence[Any]) -> None:
        self._program, self._code = program, run
        self._inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
        self._variables = dims.variables(size for x in inputs for size in x.shape)
        self._examples = dims.examples(self._variables)
        try:
            usual, graph = self._record({})
        except UnsupportedCodeError:
            raise
        except Exception as error:
            raise self._refusal(error) from error
        self.outputs = _structs(usual, graph)
        # Any backend can tell its results' shapes, which is all that `jax.eval_shape` asks.
        self._recordings: list[Any] = []
        if program.origin.options.backend.is_inlined:
            self._record_all_cases(usual, graph)

    def _record_all_cases(self, usual: dims.Sizes, graph: Graph) -> None:
        # PyTorch's definitions of operators add conditions of their own.
        with plain_settings(), jax.enable_x64(True):
            jax.eval_shape(lambda x: self._run(("cpu",), embedded, x, usual, graph), self._inputs)
        # For each variable, the values that get a recording of their own.
        self._special = {name: self._special_values(usual, name) for name in self._variables}
        cases = list(itertools.product(*([None, *values] for values in self._special.values())))
        if len(cases) > _MOST_RECORDINGS:
            raise self._refusal("too many of them may be 1. Add constraints such as 'n >= 2'")
        self._recordings.append((usual, graph))
        for case in cases[1:]:
            fixed = {name: n for name, n in zip(self._special, case, strict=True) if n}
            try:
                self._recordings.append(self._record(fixed))
            except Exception as error:
                self._warn(f"for {fixed}, where it raises {error!r}")
                self._recordings.append((None, None))

    def _record(self, fixed: dict[str, int]) -> tuple[dims.Sizes, Graph]:
        sizes = dims.Sizes(self._examples, fixed)
        specs = [sizes.spec(x.update(shape=sizes.resolved(x.shape))) for x in self._inputs]
        with symbolic_dispatch():
            graph = record(
                self._code, specs, "cpu", self._program.facts(), self._program.assumptions()
            ).require_graph()
            if self._program.origin.options.backend.is_inlined:
                graph = without_writes(graph, "cpu")
        sizes.check_free()
        shapes = [y.shape for y in _structs(sizes, graph)]
        if fixed and shapes != [sizes.resolved(y.shape) for y in self.outputs]:
            raise TracingError("its results have other shapes")
        return sizes, graph

    def _special_values(self, usual: dims.Sizes, name: str) -> list[int]:
        allowed = dims.bounds(self._variables[name])
        for value in (n for n in _LARGE if n in allowed):
            if condition := usual.broken_condition(name, value):
                self._warn(f"unless {condition}. State that in symbolic_shape's constraints")
                break
        return [n for n in _SMALL if n in allowed and (n == 1 or usual.broken_condition(name, n))]

    def _warn(self, when: str) -> None:
        warnings.warn(f"The export of '{self._program.label}' gives NaN {when}.", stacklevel=2)

    def _refusal(self, reason: object) -> TracingError:
        return TracingError(
            f"'{self._program.label}' cannot take symbolic shapes: {reason}. Export it with "
            "concrete shapes."
        )

    def bind(self, arrays: Sequence[Array]) -> list[Array]:
        return _any_size.bind(*arrays, call=self)

    def lowered(self, platforms: Sequence[str], *arrays: Array) -> list[Array]:
        if not self._recordings:
            raise fixed_sizes_only(self._program)
        self._program.origin.versions.check()
        embed = _SharedConstants()
        branches: list[Callable[[], Any]] = [
            functools.partial(self._run, platforms, embed, arrays, *recording)
            for recording in self._recordings
        ]
        case: Any = 0
        for name, values in self._special.items():
            size = jnp.asarray(self._variables[name])
            case = case * (len(values) + 1) + sum(i * (size == n) for i, n in enumerate(values, 1))
        return lax.switch(case, branches)

    def _run(
        self, platforms: Any, embed: Any, arrays: Any, sizes: dims.Sizes, graph: Any
    ) -> list[Array]:
        if graph is None:
            return [jnp.broadcast_to(spoilt(y), y.shape) for y in self.outputs]
        shapes = [sizes.resolved(x.shape) for x in arrays]
        inputs = [*map(_resized, arrays, shapes)]
        checks: list[Check] = []
        try:
            with symbolic_dispatch():
                results = Translator(platforms, sizes, embed).run(graph, inputs, checks, give_up)
        except NoTranslation as reason:
            raise LoweringError(str(self._refusal(reason))) from None
        flags = [*(check.holds for check in checks), *map(sizes.array, sizes.symbols.conditions())]
        # Torch takes each symbol to be at least 2.
        symbols = {size for x in inputs for size in x.shape if jax.export.is_symbolic_dim(size)}
        flags += (jnp.asarray(size) >= 2 for size in sorted(symbols, key=str))
        passed = functools.reduce(jnp.logical_and, flags, jnp.array(True))
        pairs = zip(results, self.outputs, strict=True)
        return [_resized(jnp.where(passed, y, spoilt(y)), like.shape) for y, like in pairs]


def fixed_sizes_only(program: Program) -> InvalidTypeError:
    return InvalidTypeError(
        f"'{program.label}' has an argument with a symbolic shape, but this backend compiles for "
        "fixed sizes. Export with concrete shapes, or with backend='xla'."
    )


def _structs(sizes: dims.Sizes, graph: Graph) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct([*map(sizes.to_jax, y.shape)], jax_dtype(y.dtype))
        for y in graph.outputs
    ]


class _SharedConstants:
    """Embeds each weight once, although every recording has it."""

    def __init__(self) -> None:
        # With the tensor, so that no other gets its address.
        self._known: dict[Hashable, tuple[torch.Tensor, Array]] = {}

    def __call__(self, tensor: torch.Tensor) -> Array:
        layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        key = storage_id(tensor), layout, tensor.is_conj(), tensor.is_neg()
        if key not in self._known:
            with jax.ensure_compile_time_eval():
                self._known[key] = tensor, embedded(tensor)
        return self._known[key][1]


def _resized(x: Array, shape: Sequence[Any]) -> Array:
    """The two shapes are equal whenever this runs, but JAX needs the same expressions."""
    widths = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    return x if x.shape == shape else lax.pad(x, spoilt(x), widths)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, call: _AnySize) -> Any:
    platforms = context.platforms or context.module_context.platforms
    with plain_settings():
        return lower_with_x64(functools.partial(call.lowered, platforms), context, operands)


_any_size = Primitive("torch_any_size")
_any_size.multiple_results = True
_any_size.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(y.shape, y.dtype) for y in call.outputs]
)
mlir.register_lowering(_any_size, _lower)
