"""What all the programs derived from one call of a wrapped function share."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from jaxtorch_prim._compat.torch_internals import storage_id, version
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
        self._states: dict[int, tuple[torch.Tensor, int, int]] = {}
        self._slots: list[tuple[Any, str, torch.Tensor]] = []

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        # Replaced, not updated: another thread may be reading it.
        states = {id(t): (t, version(t), storage_id(t)) for t in tensors}
        self._states = states | self._states

    def add_slots(self, slots: Iterable[tuple[Any, str, torch.Tensor]]) -> None:
        """Also notices when `table[name]` is no longer this tensor."""
        self._slots += slots
        self.add(tensor for _, _, tensor in self._slots)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _, _ in self._states.values()]

    def changed(self) -> bool:
        for tensor, count, storage in self._states.values():
            if version(tensor) != count or storage_id(tensor) != storage:
                return True
        return any(name not in table or table[name] is not t for table, name, t in self._slots)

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
    # It takes values out of torch: to NumPy, say, or to a C++ extension.
    is_opaque: bool = False
    # Why two runs on the same inputs may differ, if they may.
    impurity: str | None = None
