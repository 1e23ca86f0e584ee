"""The result of tracing: a graph or the reason for none, and facts about the code. It is frozen."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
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
    # Only a guard that sees every operator can run it safely.
    needs_watching: bool = False
    # It calls cuDNN's recurrent layers.
    has_cudnn_layers: bool = False
    # It names `.data`, through which a write moves no counter.
    may_write_unseen: bool = False
    # Autograd's graph has a custom Function, or misses an input, so it needs a close look.
    has_unusual_tape: bool = False
    # A call that its graph fails on can run the Python instead.
    has_fallback: bool = False
    # The Python state around it keeps changing, so a graph with assumptions would not last.
    assumes_nothing: bool = False
    # By site, the flags and integers that a trial run read, and that a recording may assume.
    answers: Mapping[Hashable, int] | None = None
    # Its graph checks an assumption, or raises an error that the code would catch.
    is_provisional: bool = False
    # Why two runs on the same inputs may differ, if they may.
    impurity: str | None = None
    # Only between two attempts: the global generators' states before some thread drew from them.
    generator_states: bytes | None = None
    # Only between two attempts: the memory from outside torch that a backward pass has used.
    borrowed: frozenset[torch.UntypedStorage] = frozenset()

    @property
    def may_fall_back(self) -> bool:
        """Whether some calls run the Python although there is a graph."""
        return self.has_fallback and self.is_provisional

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
    # What stopped it was a flag or an integer, for which a trial run may have an answer.
    wants_answers: bool = False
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
