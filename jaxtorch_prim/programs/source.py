"""What all the programs derived from one call of a wrapped function share."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_internals import state_reader
from jaxtorch_prim.programs.errors import Refusal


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


class Watch:
    """Tensors that a program reads but torch owns, and whether they have changed since."""

    def __init__(self) -> None:
        # These are replaced, not updated: another thread may be reading them.
        self._tensors: dict[int, torch.Tensor] = {}
        self._states: tuple[tuple[Callable[[], list[int]], list[int]], ...] = ()
        self._slots: tuple[Sequence[Any], ...] = (), (), ()

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        if new := {id(tensor): tensor for tensor in tensors if id(tensor) not in self._tensors}:
            read = state_reader(list(new.values()))
            self._states += ((read, read()),)
            self._tensors = self._tensors | new

    def add_slots(self, slots: Iterable[tuple[Any, str, torch.Tensor]]) -> None:
        """Also notices when `table[name]` is no longer this tensor."""
        if rows := [*zip(*self._slots, strict=True), *slots]:
            self._slots = tuple(zip(*rows, strict=True))
            self.add(self._slots[2])

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(self._tensors.values())

    def changed(self) -> bool:
        for read, seen in self._states:
            if read() != seen:
                return True
        tables, names, tensors = self._slots
        try:
            return any(map(operator.is_not, map(operator.getitem, tables, names), tensors))
        except (KeyError, AttributeError):  # The second is TorchScript's.
            return True

    def check(self) -> None:
        if self.changed():
            raise Refusal(
                "A weight or captured tensor changed after this call was traced, and the call is "
                "compiled, queued or a pullback. Pass weights that change as arguments, with "
                "f.apply(params, ...), or trace the caller again after jax.clear_caches()."
            )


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
