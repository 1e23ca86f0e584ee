"""The result of tracing: a graph or the reason for none, and facts about the code. It is frozen."""

import dataclasses
import types
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import torch

from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.guard.facts import NO_FACTS, Facts
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.spec import Spec


class Assumptions(NamedTuple):
    """What a recording may take for granted, where the code reads values."""

    # A call that its graph fails on can run the Python instead.
    has_fallback: bool = False
    # Whether a size that depends on values becomes a symbol. Otherwise it is an obstacle.
    has_symbols: bool = False
    # The flags and integers that a real run read, in order for each site, and the values of the
    # symbols that conditions have asked for. The graph checks each answer that it uses.
    answers: Mapping[Hashable, tuple[int, ...]] = types.MappingProxyType({})


NO_ASSUMPTIONS = Assumptions()


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A program's graph, or the reason why it has none."""

    graph: Graph | None
    # Ends the sentence "The code does not trace: ...".
    obstacle: str = ""
    # What the code raised on fake tensors, without its traceback.
    cause: BaseException | None = None
    # Where it raised that, as `sites.origin_of` gives it. None if it had asked for a value.
    failed_at: Hashable = None
    # From the graph or from a trial run. None if there was neither.
    outputs: tuple[Spec, ...] | None = None
    facts: Facts = NO_FACTS
    assumptions: Assumptions = NO_ASSUMPTIONS
    # Its graph checks an assumption, or raises an error that the code would catch.
    is_provisional: bool = False
    # The Python has held a symbol in place of a number.
    shows_symbols: bool = False
    # The tensors that the code read and was not given.
    captured: tuple[torch.Tensor, ...] = ()
    # The paths of the Python state that the code changed, and that has been put back.
    changed: tuple[str, ...] = ()
    # Equal for two recordings of one graph if they use `detach` and `no_grad` in the same places.
    gradient_stops: Hashable = None
    # What stopped it was a flag or an integer, for which a trial run may have an answer.
    wants_answers: bool = False
    # For a mapped program without a graph: the program for one row has one, and can run in a loop.
    runs_by_rows: bool = False

    @property
    def may_fall_back(self) -> bool:
        """Whether some calls run the Python although there is a graph."""
        return self.assumptions.has_fallback and self.is_provisional

    def require_graph(self) -> Graph:
        if self.graph is None:
            raise TracingError(self.obstacle) from self.cause
        return self.graph

    def rewritten(self, rewrite: Callable[[Graph], Graph]) -> "Trace":
        """Returns the trace with `rewrite` applied to its graph, if it has one."""
        if self.graph is None:
            return self
        graph = rewrite(self.graph)
        return dataclasses.replace(self, graph=graph, outputs=(*map(Spec.of, graph.outputs),))
