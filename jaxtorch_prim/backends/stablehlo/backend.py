"""`backend="xla"`, and what becomes of a check that fails at run time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax

from jaxtorch_prim._compat.jax_internals import is_exporting
from jaxtorch_prim._compat.jax_lowering import lower_with_x64
from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.backends.stablehlo import row_checks
from jaxtorch_prim.backends.stablehlo.arrays import Array, convert, extremes, is_inexact, opmath
from jaxtorch_prim.backends.stablehlo.fallback import call_libtorch
from jaxtorch_prim.backends.stablehlo.seeded import with_draws_as_constants
from jaxtorch_prim.backends.stablehlo.translator import Check, Translator, all_hold, without_writes
from jaxtorch_prim.errors import LoweringError, TracingError
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import Require, targets
from jaxtorch_prim.passes.ragged.padding import padded
from jaxtorch_prim.passes.whole_rows import with_whole_rows
from jaxtorch_prim.programs.origin import Summary
from jaxtorch_prim.programs.program import Program, pick
from jaxtorch_prim.programs.vmap import Vmap, innermost
from jaxtorch_prim.runtime.custom_call import PLATFORMS
from jaxtorch_prim.tracing.trace import Trace


class StableHloBackend:
    """Inlines a graph into JAX's own program, so that it needs no libtorch when it runs."""

    name = "xla"
    runs_graphs = needs_graph = is_inlined = True
    runs_directly = False
    # A node that is left to libtorch gets a new key at each lowering.
    lowers_repeatably = False
    platforms: tuple[str | None, ...] = (None,)

    def lower(self, platform: None, context: Any, *operands: Any, program: Program) -> Any:
        platforms = context.platforms or context.module_context.platforms
        without_libtorch = [name for name in platforms if name not in PLATFORMS]
        without_libtorch += ["jax.export"] if is_exporting(context) else []
        # The weights become constants now, and must be the ones that the call was traced with.
        program.origin.versions.check()

        def function(*arrays: Array) -> list[Array]:
            inliner = _Inliner(program, platforms, can_raise=not without_libtorch)
            results = inliner.checked(arrays)
            if inliner.left and without_libtorch:
                raise LoweringError(
                    f"'{program.label}' cannot be lowered for {', '.join(without_libtorch)}, where "
                    f"there is no libtorch to run these nodes:\n{_listed(inliner.left)}\nRewrite "
                    "the code without them, or compute that part in JAX."
                )
            return results

        # A graph has int64 and float64 inside, whatever its operands and results are.
        with plain_settings():
            return lower_with_x64(function, context, operands)

    def with_fixed_sizes(self, graph: Graph, device_type: str) -> Graph:
        return padded(graph, device_type, only_masks=False) if graph.is_varying else graph

    def summary(self, program: Program) -> Summary:
        trace = program.trace()
        graph = innermost(program).trace().graph if trace.runs_by_rows else trace.graph
        return Summary(
            "Backend: xla, because backend='xla' was asked for.", graph, trace.runs_by_rows
        )

    def explain(self, program: Program) -> str:
        inliner = _Inliner(program, [program.origin.device_type], can_raise=True)
        with plain_settings(), jax.enable_x64(True):
            structs = [jax.ShapeDtypeStruct(s.shape, jnp.dtype(s.dtype)) for s in program.inputs]
            jax.make_jaxpr(lambda *arrays: inliner.checked(arrays))(*structs)
        return (
            f"Backend: xla, because backend='xla' was asked for.\n\nCustom calls into libtorch:\n"
            f"{_listed(inliner.left) or '    None.'}\n\nATen graph:\n{program.trace().graph}"
        )


def _listed(left: Sequence[str]) -> str:
    return "\n".join(f"    {line}" for line in dict.fromkeys(left))


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """Keeps the caller's settings from the rules."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        clean_thread_state(),
    ):
        yield


class _Outcome(NamedTuple):
    results: list[Array]
    # Whether each row passes its checks. It has an axis for each `vmap`, from the outermost.
    rows: Array


class _Inliner:
    def __init__(self, program: Program, platforms: Sequence[str], *, can_raise: bool) -> None:
        self._program, self._can_raise = program, can_raise
        self._translator = Translator(platforms)
        self.left: list[str] = []

    def checked(self, arrays: Sequence[Array]) -> list[Array]:
        """XLA cannot raise, so a check that fails spoils every result of its row."""
        checks: list[Check] = []
        results, rows = self._run(self._program, arrays, checks)
        if not checks:
            return results
        if self._can_raise and not self._shows_failure(results):
            # A spoilt flag or count would pass for a real one, and could keep a loop going.
            passed = lax.cond(all_hold(checks), lambda: True, lambda: self._raise(checks))
            # In place of the rows' own flags, or XLA could tell the outcome and drop the error.
            rows = jnp.broadcast_to(passed, rows.shape)
        return [
            jnp.where(row_checks.for_output(self._program, i, rows), result, spoilt(result))
            for i, result in enumerate(results)
        ]

    def _shows_failure(self, results: Sequence[Array]) -> bool:
        """Whether there is a result that holds a NaN, and the caller sees none that cannot."""
        residuals = self._program.unbatched_residuals(batched=())
        exact = {i for i, result in enumerate(results) if result.size and not is_inexact(result)}
        return exact.issubset(residuals) and any(is_inexact(y) and y.size for y in results)

    def _raise(self, checks: Sequence[Check]) -> Array:
        flag = Value((), (), 0, torch.bool, torch.device("cpu"), object())
        raised = []
        for message in dict.fromkeys(check.message for check in checks):
            holds = jnp.stack([check.holds for check in checks if check.message == message]).all()
            node = Node(Require(message), (flag,), {}, None)
            raised += call_libtorch(self._program, node, [holds])
            self.left.append(f"require: only to raise, since a result cannot hold a NaN. {message}")
        return jnp.stack(raised).all()

    def _run(self, program: Program, arrays: Sequence[Array], checks: list[Check]) -> _Outcome:
        """Adds to `checks`, which is empty at first."""

        def otherwise(node: Node, operands: list[Array], reason: str) -> Sequence[Array]:
            self.left.append(f"{node.op}: {reason}")
            results = call_libtorch(program, node, operands)
            if targets(node):
                return results
            # It raises by itself, but XLA would drop a call whose result nothing reads.
            checks.append(Check(results[0], f"{node.op} failed."))
            return []

        # The one graph serves every platform, so that backward finds what forward saved.
        trace = program.trace()
        if trace.runs_by_rows:
            assert isinstance(program, Vmap)
            return self._loop(program, arrays, checks)
        if trace.graph is None:
            raise program.cannot_trace(trace)
        try:
            graph = program.origin.options.backend.with_fixed_sizes(
                trace.graph, program.origin.device_type
            )
        except TracingError as error:
            obstacle = f"a shape depends on values, and {error}"
            raise program.cannot_trace(Trace(None, obstacle)) from None
        may_fail = self._translator.may_fail
        is_flagged = isinstance(program, Vmap) and any(map(may_fail, graph.nodes))
        if is_flagged:
            assert isinstance(program, Vmap)
            graph = row_checks.flagged_graph(program, may_fail)
        graph = with_draws_as_constants(with_whole_rows(graph))
        graph = without_writes(graph, program.origin.device_type)
        results = self._translator.run(graph, arrays, checks, otherwise)
        sizes = [level.size for level in program.levels()] if isinstance(program, Vmap) else []
        rows = results.pop() if is_flagged else jnp.ones(sizes, bool)
        # A failure that no row accounts for spoils them all.
        return _Outcome(results, rows & (all_hold(checks) | ~rows.all()))

    def _loop(self, program: Vmap, arrays: Sequence[Array], checks: list[Check]) -> _Outcome:
        inner: list[Check] = []
        dtypes = [jnp.dtype(spec.dtype) for spec in program.outputs]
        carried = program.summed + program.common

        def step(totals: dict[int, Array], rows: Sequence[Array]) -> Any:
            given = dict(zip(program.batched, rows, strict=True))
            operands = [given.get(*i) for i in enumerate(arrays)]
            results, passed = self._run(program.parent, operands, inner)
            new = {i: results[i].astype(totals[i].dtype) for i in carried}
            new |= {i: totals[i] + new[i] for i in program.summed}
            stacked = {i: results[i] for i in program.stacked}
            return new, (stacked, passed, [check.holds for check in inner])

        zeros = {i: jnp.zeros(program.outputs[i].shape, opmath(dtypes[i])) for i in carried}
        totals, (stacked, passed, flags) = lax.scan(
            step, zeros, pick(arrays, program.batched), program.size
        )
        checks += (Check(f.all(), c.message) for f, c in zip(flags, inner, strict=True))
        results = [(totals | stacked)[i].astype(dtype) for i, dtype in enumerate(dtypes)]
        return _Outcome(results, passed)


def spoilt(like: Any) -> Array:
    if is_inexact(like):
        return convert(complex("nan+nanj"), like.dtype)
    least, greatest = extremes(like.dtype)
    return convert(greatest if like.dtype.kind == "u" else least, like.dtype)
