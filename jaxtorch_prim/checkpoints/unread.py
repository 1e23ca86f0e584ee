"""Warns if a call has a checkpoint's parameters, and the module's buffers in place of its own."""

from collections.abc import Container, Mapping

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.checkpoints.matching import warn
from jaxtorch_prim.checkpoints.sources import Source, cast, read
from jaxtorch_prim.modules import weights


class UnreadBuffers:
    """Waits for the first call, since a correct program may read the buffers after `f.params`."""

    def __init__(self) -> None:
        # One buffer that the checkpoint has other values for, with those values.
        self._example: tuple[str, torch.Tensor] | None = None
        self._were_read = False

    def note(self, module: nn.Module, kind: str, found: Mapping[str, Source]) -> None:
        """Takes all that a checkpoint has for the module, when one kind of weight is read."""
        if kind == weights.BUFFER:
            self._were_read = True
            return
        self._example = None
        with clean_thread_state():
            for name, own in weights.named(module, weights.BUFFER).items():
                if name in found and not own.is_meta:  # Using a meta buffer is an error.
                    values = read(cast(found[name], own.dtype))
                    if _differ(own, values):
                        self._example = name, values
                        return

    def check(
        self, module: nn.Module, given: Mapping[str, object], params: Container[str] = ()
    ) -> None:
        """`given` has the buffers that a call passes. `params` may hold some too."""
        example, self._example = self._example, None
        if example is None or ((given or example[0] in params) and self._were_read):
            return
        name, values = example
        own = weights.named(module, weights.BUFFER).get(name)
        if own is not None and not own.is_meta and _differ(own, values):
            warn(
                f"The checkpoint that f.params read has other values for the buffer '{name}' than "
                "the module has, and this call does not get them. Pass f.buffers(checkpoint=...) "
                "to f.apply_stateful, or to f.load."
            )


def _differ(own: torch.Tensor, values: torch.Tensor) -> bool:
    with clean_thread_state():
        own = own.detach().cpu().to_dense()
        return own.shape != values.shape or not ((own == values) | (values != values)).all()
