"""The result of tracing: a graph or the reason for none, and facts about the code. It is frozen."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import torch

from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.spec import Spec

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Facts:
    """Behaviour of the user's code that its graph does not show."""

    # It saves, restores or seeds torch's generator, as activation checkpointing does.
    steers_generator: bool = False
    # It draws random numbers that reach no result, and so needs no key.
    has_idle_draws: bool = False
    # It writes to an argument, so autograd must not hand it a leaf.
    writes_arguments: bool = False
    # It writes operands into a tensor made from literals, so those cannot be computed ahead.
    writes_literals: bool = False
    # The buffers that it writes to in evaluation mode, and was not given as state.
    writes_buffers: frozenset[str] = frozenset()
    # `torch.vmap` fails on it.
    defeats_torch_vmap: bool = False
    # It takes values out of torch: to NumPy, say, or to a C++ extension.
    leaves_torch: bool = False
    # It calls `torch.cond`, or torch's `scan` or `while_loop`.
    has_control_flow_operators: bool = False
    # Why two runs on the same inputs may differ, if they may.
    impurity: str | None = None
    # Only between two attempts: the global generators' states before some thread drew from them.
    generator_states: bytes | None = None

    def __or__(self, other: "Facts") -> "Facts":
        either = {name: own or getattr(other, name) for name, own in vars(self).items()}
        either["writes_buffers"] = self.writes_buffers | other.writes_buffers
        return Facts(**either)


NO_FACTS = Facts()


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A program's graph, or the reason why it has none."""

    graph: Graph | None
    # Ends the sentence "The code does not trace: ...".
    obstacle: str = ""
    # What the code raised on fake tensors, without its traceback.
    cause: BaseException | None = None
    # From the graph or from a trial run. None if there was neither.
    outputs: tuple[Spec, ...] | None = None
    facts: Facts = NO_FACTS
    # The tensors that the code read and was not given.
    captured: tuple[torch.Tensor, ...] = ()
    # The paths of the Python state that the code changed, and that has been put back.
    changed: tuple[str, ...] = ()
    # For a mapped program without a graph: the program for one row has one, and can run in a loop.
    runs_by_rows: bool = False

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


class Discovery(Exception):
    """Raised to start a run again, with a fact that it had to know from the start."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts


def with_discoveries(run: Callable[[Facts], T], facts: Facts) -> T:
    """Calls `run(facts)`, and calls it again with more facts after each `Discovery`."""
    try:
        return run(facts)
    except Discovery as discovery:
        more = facts | discovery.facts
    assert more != facts
    return with_discoveries(run, more)
