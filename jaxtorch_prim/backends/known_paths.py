"""The paths through the code that calls have recorded, and which one to try next."""

import dataclasses
from collections.abc import Collection, Hashable

from jaxtorch_prim.programs.program import Program
from jaxtorch_prim.programs.vmap import innermost
from jaxtorch_prim.tracing.trace import Trace

# For one program: how many paths get a graph, how many of those may never have been taken again,
# and how many recordings may fail.
MOST_PATHS, _MOST_UNUSED, _MOST_FAILURES = 16, 3, 2
_MOST_ROUTES = 1024
# Why a call has left a path: that path, the assumption that broke, and the value that was found.
Turn = tuple[Trace, str, Hashable]


@dataclasses.dataclass
class Paths:
    """The traces of a program for one row. All its mapped forms and devices share them."""

    # The one that last served most of a call comes first. The list is replaced, and never changed.
    traces: list[Trace] = dataclasses.field(default_factory=list)
    # Where the last call that took a turn ended up. None stands for the Python.
    routes: dict[Turn | None, Trace | None] = dataclasses.field(default_factory=dict)
    unused: set[Trace] = dataclasses.field(default_factory=set)
    failures: int = 0

    @property
    def may_grow(self) -> bool:
        is_worth_it = len(self.unused) < _MOST_UNUSED and self.failures < _MOST_FAILURES
        return is_worth_it and len(self.traces) < MOST_PATHS

    def put_first(self, trace: Trace) -> None:
        if not self.traces or self.traces[0] is not trace:
            self.traces = [trace, *(other for other in self.traces if other is not trace)]

    def next_to_try(self, turn: Turn | None, tried: Collection[Trace]) -> Trace | None:
        if turn is not None and turn in self.routes:
            if (route := self.routes[turn]) is None and not self.may_grow:
                return None
            if route is not None and route not in tried:
                return route
        return next((trace for trace in self.traces if trace not in tried), None)

    def note_route(self, turn: Turn | None, trace: Trace | None) -> None:
        if len(self.routes) >= _MOST_ROUTES:
            self.routes = {}
        self.routes[turn] = trace


def paths_of(program: Program, device_type: str) -> Paths:
    return innermost(program).paths.setdefault(device_type, Paths())
