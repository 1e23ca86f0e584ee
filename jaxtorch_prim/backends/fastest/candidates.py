"""The ways to run a program's graph. Each is a lowering rule."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from jaxtorch_prim._compat.jax_lowering import lower_with_x64
from jaxtorch_prim.backends.fallback import with_fallback
from jaxtorch_prim.backends.fastest.faithful import has_denormal
from jaxtorch_prim.backends.fastest.inlining import inlined
from jaxtorch_prim.backends.fastest.onednn import ONEDNN, suits_onednn
from jaxtorch_prim.backends.fastest.subject import Subject
from jaxtorch_prim.backends.inductor.backend import compiled_plan
from jaxtorch_prim.backends.inductor.compiler import has_compiler
from jaxtorch_prim.backends.replay.backend import DEFAULT
from jaxtorch_prim.backends.stablehlo.backend import plain_settings
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Node
from jaxtorch_prim.passes.workload import is_small, is_small_node
from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.runtime.custom_call import emit_custom_call

# XLA cannot be interrupted, so the budget must cover its compilation, and a few slow calls.
_XLA_SECONDS_PER_NODE, _XLA_CALLS = 0.005, 30
# Inductor takes tens of seconds. It must have this much of a call to gain, in time and as a share.
_LEAST_GAIN_SECONDS, _LEAST_GAIN_SHARE = 100e-6, 0.1


@dataclasses.dataclass(frozen=True)
class Standing:
    """What is known when a candidate's turn comes."""

    # Of the budget.
    seconds_left: float
    # For one call of the default, and of the quickest candidate so far.
    default_seconds: float
    best_seconds: float
    # The share of the default's call that is spent in kernels that compiled code would call too.
    library_share: float


class Candidate(Protocol):
    @property
    def name(self) -> str: ...

    # Seconds that it saves inside the caller's program, which timing it alone cannot show.
    head_start: ClassVar[float]

    def objection(self, subject: Subject, standing: Standing) -> str | None:
        """Returns why it is not worth compiling, or None."""

    def lower(
        self, subject: Subject, platform: str, context: Any, *operands: Any, program: Program
    ) -> Sequence[Any]: ...


class Replay:
    name = "graph"
    head_start: ClassVar[float] = 0

    def objection(self, subject: Subject, standing: Standing) -> str | None:
        return None

    def lower(
        self, subject: Subject, platform: str, context: Any, *operands: Any, program: Program
    ) -> Sequence[Any]:
        return DEFAULT.lower(platform, context, *operands, program=program)


class OneDnn:
    name = "graph with oneDNN"
    head_start: ClassVar[float] = 0

    def objection(self, subject: Subject, standing: Standing) -> str | None:
        if any(map(suits_onednn, subject.replayed.nodes)):
            return None
        return "no product of a few rows suits it"

    def lower(
        self, subject: Subject, platform: str, context: Any, *operands: Any, program: Program
    ) -> Sequence[Any]:
        return ONEDNN.lower(platform, context, *operands, program=program)


@dataclasses.dataclass(frozen=True)
class Xla:
    name: str
    # The kernels that it leaves to libtorch where they are large. XLA fuses the code around them.
    kernels: table.Operators | None = None
    # Those that the candidate before it has left there.
    before: table.Operators | None = None
    # XLA fuses it with the caller's code, drops the residuals that it can, and wakes its threads
    # once for the whole step.
    head_start: ClassVar[float] = 40e-6

    def prefers_libtorch(self, node: Node) -> bool:
        return _is_large_among(self.kernels, node)

    def objection(self, subject: Subject, standing: Standing) -> str | None:
        graph = subject.trace.require_graph()
        added = (n for n in graph.nodes if not _is_large_among(self.before, n))
        if self.kernels is not None and not any(map(self.prefers_libtorch, added)):
            return "there is no such large kernel"
        if has_denormal(graph):
            return "the code has a denormal number, which XLA takes for zero"
        estimate = len(graph.nodes) * _XLA_SECONDS_PER_NODE + _XLA_CALLS * standing.default_seconds
        return "it might overrun the budget" if estimate > standing.seconds_left else None

    def lower(
        self, subject: Subject, platform: str, context: Any, *operands: Any, program: Program
    ) -> Sequence[Any]:
        function = functools.partial(inlined, program, subject, platform, self.prefers_libtorch)
        with plain_settings():
            return lower_with_x64(function, context, operands)


def _is_large_among(kernels: table.Operators | None, node: Node) -> bool:
    return kernels is not None and node.overload in kernels and not is_small_node(node)


class Inductor:
    name = "inductor"
    head_start: ClassVar[float] = 0

    def objection(self, subject: Subject, standing: Standing) -> str | None:
        gain = standing.best_seconds * (1 - standing.library_share)
        # On small tensors, what compiling saves is each operator's overhead, and XLA has done so.
        is_fused = standing.best_seconds < standing.default_seconds
        is_done = is_fused and is_small(subject.trace.require_graph())
        if is_done or gain < max(_LEAST_GAIN_SECONDS, _LEAST_GAIN_SHARE * standing.best_seconds):
            return "there is little to gain"
        if not has_compiler():
            return "there is no C++ compiler"
        return "the budget is spent" if standing.seconds_left <= 0 else None

    def lower(
        self, subject: Subject, platform: str, context: Any, *operands: Any, program: Program
    ) -> Sequence[Any]:
        plan = compiled_plan(program, subject.trace, platform, for_one_row=False)
        if subject.trace.may_fall_back:
            plan = with_fallback(program, plan, DEFAULT.plan_graph)
        return emit_custom_call(context, operands, program, platform, plan)


_HEAVY = table.Operators(table.SLIDING_WINDOWS, table.LINEAR_ALGEBRA, table.RECURRENT_LAYERS)
_HEAVY_OR_PRODUCT = table.Operators(_HEAVY, table.MATRIX_PRODUCTS, table.ATTENTION)


def is_xla(name: str) -> bool:
    """Whether the candidate of this name runs on XLA's threads. The others run on libtorch's."""
    return any(c.name == name and isinstance(c, Xla) for c in CANDIDATES)


REPLAY = Replay()
# In the order that they are tried, which is from the cheapest to compile.
CANDIDATES: list[Candidate] = [
    REPLAY,
    OneDnn(),
    Xla("xla"),
    Xla("xla around heavy kernels", _HEAVY),
    Xla("xla around products", _HEAVY_OR_PRODUCT, _HEAVY),
    Inductor(),
]
