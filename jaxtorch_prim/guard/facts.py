"""What runs of the user's code have shown of it, and how a run starts again to act on that."""

import contextvars
import dataclasses
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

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
    # It traces only if all that does not depend on its inputs is computed for real.
    folds_constants: bool = False
    # Where it then makes tensors that it writes inputs into, which have to be fake after all.
    written_literals: frozenset[Hashable] = frozenset()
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
    # It asks for the address of a large weight, as NumPy and raw kernels do.
    takes_addresses: bool = False
    # Autograd's graph has a custom Function, or misses an input, so it needs a close look.
    has_unusual_tape: bool = False
    # A backward pass changes what its forward pass saved, so each direction needs a tape.
    has_single_use_tape: bool = False
    # A Function's backward cannot be differentiated, and it has a `jvp` of its own.
    uses_own_jvp: bool = False
    # No result has a gradient, so a run must look for the ways out of torch that are no operators.
    has_lost_gradient: bool = False
    # The places where it makes a size that depends on values, and then needs it as a plain number.
    fixed_sizes: frozenset[Hashable] = frozenset()
    # Why two runs on the same inputs may differ, if they may.
    impurity: str | None = None

    def __or__(self, other: "Facts") -> "Facts":
        either = {name: own or getattr(other, name) for name, own in vars(self).items()}
        either["writes_buffers"] = self.writes_buffers | other.writes_buffers
        either["fixed_sizes"] = self.fixed_sizes | other.fixed_sizes
        either["written_literals"] = self.written_literals | other.written_literals
        return Facts(**either)


NO_FACTS = Facts()


class Discovery(Exception):
    """Raised to start a run again, with a fact that it had to know from the start."""

    def __init__(
        self, facts: Facts, storages: frozenset[torch.UntypedStorage] = frozenset()
    ) -> None:
        """The next attempt can ask for the `storages`, to see whether it meets the same ones."""
        self.facts, self.storages = facts, storages


_storages = contextvars.ContextVar("storages", default=frozenset[torch.UntypedStorage]())


def storages_of_earlier_attempts() -> frozenset[torch.UntypedStorage]:
    return _storages.get()


def with_discoveries(run: Callable[[Facts], T], facts: Facts) -> T:
    """Calls `run(facts)`, and calls it again with more facts after each `Discovery`."""
    try:
        return run(facts)
    except Discovery as discovery:
        more, storages = facts | discovery.facts, discovery.storages
    assert more != facts or storages
    token = _storages.set(_storages.get() | storages)
    try:
        return with_discoveries(run, more)
    finally:
        _storages.reset(token)
