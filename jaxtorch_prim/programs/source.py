"""What all the programs derived from one call of a wrapped function share."""

import dataclasses

from jaxtorch_prim.programs.watch import Watch


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The options of `make_primitive` that programs and rules read."""

    name: str
    backend: str
    vmap_method: str
    has_side_effect: bool
    sync_default_stream: bool
    data_parallel: bool = False

    @property
    def needs_graph(self) -> bool:
        """Whether code that does not trace is an error."""
        return self.backend not in ("auto", "eager")


@dataclasses.dataclass(eq=False)
class Source:
    """The options, the watched tensors, and what tracing and running found out about the code."""

    options: Options
    # The device type that shapes are inferred on, since abstract evaluation knows of none.
    device_type: str
    watch: Watch = dataclasses.field(default_factory=Watch)
    # It saves, restores or seeds torch's generator, as activation checkpointing does.
    steers_generator: bool = False
    # It draws random numbers that reach no result, and so needs no key.
    has_idle_draws: bool = False
    # It writes to an argument, so autograd must not hand it a leaf.
    writes_arguments: bool = False
    # It writes operands into a tensor made from constants, so those cannot be folded.
    writes_constants: bool = False
    # It reads the value of a 0-d integer tensor, perhaps only to index with it.
    reads_positions: bool = False
    # It takes values out of torch: to NumPy, say, or to a C++ extension.
    is_opaque: bool = False
    # Why two runs on the same inputs may differ, if they may.
    impurity: str | None = None
