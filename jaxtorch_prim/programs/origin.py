"""What all the programs derived from one call of a wrapped function share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.programs.tensor_versions import TensorVersions


class Summary(NamedTuple):
    """How a program runs, for `f.explain`."""

    # A sentence that starts with "Backend: ".
    reason: str
    graph: Graph | None
    # Whether that graph is for one row of a `vmap`, and runs in a loop.
    loops_over_rows: bool = False


class Backend(Protocol):
    """A way to run programs. Code outside `backends/` asks these questions, and never its name."""

    # As in `make_primitive(backend=...)`, and for messages.
    name: str
    # Whether it runs a program's graph where there is one, and not the user's Python.
    runs_graphs: bool
    # Whether code that does not trace is an error.
    needs_graph: bool
    # Whether a call outside every transformation runs the Python at once.
    runs_directly: bool
    # Whether lowering a program again gives the same text, which a cached executable relies on.
    lowers_repeatably: bool
    # Whether it emits plain StableHLO, which XLA can shard as it shards JAX's own code.
    is_inlined: bool
    # The JAX platforms that it lowers for. None stands for all of them.
    platforms: tuple[str | None, ...]

    def lower(self, platform: Any, context: Any, *operands: Any, program: Any) -> Sequence[Any]:
        """The program's lowering rule for one device."""

    def with_fixed_sizes(self, graph: Graph, device_type: str) -> Graph:
        """Returns the form that it runs of a graph. Raises TracingError if it can run none."""

    def summary(self, program: Any) -> Summary: ...

    def explain(self, program: Any) -> str:
        """Says how the program runs and why, for `f.explain`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The options of `make_primitive` that programs and rules read."""

    name: str
    backend: Backend
    vmap_method: str = "auto"
    has_side_effect: bool = False
    sync_default_stream: bool = False
    data_parallel: bool = False


class CallLayout(NamedTuple):
    """Which flat operand is what: parameters, buffers, maybe a key, and then the arguments.

    The results are the code's own, followed by the new values of those buffers.
    """

    parameter_names: tuple[str, ...] = ()
    buffer_names: tuple[str, ...] = ()
    has_key: bool = False

    @property
    def weight_names(self) -> tuple[str, ...]:
        return self.parameter_names + self.buffer_names

    @property
    def weight_count(self) -> int:
        """Also the position of the key, if there is one."""
        return len(self.parameter_names) + len(self.buffer_names)

    @property
    def buffer_inputs(self) -> range:
        return range(len(self.parameter_names), self.weight_count)

    @property
    def first_argument(self) -> int:
        return self.weight_count + self.has_key


class Origin(NamedTuple):
    """The options, layout and tensors that a call shares with the programs derived from it."""

    options: Options
    layout: CallLayout
    # The device type that shapes are inferred on, since abstract evaluation knows of none.
    device_type: str
    # The user's tensors that the programs read in place.
    versions: TensorVersions
