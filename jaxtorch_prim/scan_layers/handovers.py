"""The tensors that a model hands to its layers.

A layer gets its own copy of each, in another run. A write or a gradient hook reaches only one side.
"""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modes import active_dispatch_modes
from jaxtorch_prim._compat.torch_tensors import gradient_hooks, storage_id, write_count
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import OperatorGuard
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import Absent
from jaxtorch_prim.objects.walk import reachable


def _guards() -> list[OperatorGuard]:
    """Empty in a later eager run, whose code an earlier run has watched."""
    return [mode for mode in active_dispatch_modes() if isinstance(mode, OperatorGuard)]


def version(tensor: torch.Tensor) -> tuple[int, ...]:
    """Changes with every write. Torch's own count leaves out those through `.data`."""
    storage = storage_id(tensor)
    return write_count(tensor), storage, *(guard.writes[storage] for guard in _guards())


def refuse_hook(*_: Any) -> NoReturn:
    raise UnsupportedCodeError(
        "The model registers a gradient hook on a tensor that a scanned layer takes or passes on, "
        "and a scan would not run it as torch does. Register it inside the layer's forward, or "
        "leave scan_layers out."
    )


class Handovers:
    """Refuses a model that depends on sharing a tensor with its layers."""

    def __init__(self, module: nn.Module, undo: contextlib.ExitStack) -> None:
        """`undo` is closed when the model's code has run."""
        self._module, self._undo = module, undo
        self._given: list[torch.Tensor] = []
        # By storage, the error for memory that lacks a layer's write.
        self._stale: dict[int, str] = {}

    def add(self, tensors: Collection[torch.Tensor]) -> None:
        """Takes a layer's arguments."""
        self._given += tensors
        self._refuse_stale(tensors)

    def overwrite(self, path: str, written: Mapping[int, str], tensors: list[torch.Tensor]) -> None:
        """`written` has the names of the arguments that the layer writes to, by position."""
        for number, name in written.items():
            tensor = tensors[number]
            if isinstance(tensor, Absent) or not (storage := storage_id(tensor)):
                continue
            message = self._stale[storage] = (
                f"{name} of the layers of '{path}' is written to in place, and the model uses it "
                "elsewhere, where a scan would lose that write. Have the layer return a new "
                "tensor, as with inplace=False, or leave scan_layers out."
            )
            self._refuse_stale(tensors[:number] + tensors[number + 1 :])
            self._refuse_stale(slot.tensor for slot in weights.slots(self._module))
            for guard in _guards():
                self._undo.enter_context(guard.forbidding(tensor, message))

    def check(self, result: Any) -> None:
        """Takes what the run returns."""
        if any(map(gradient_hooks, self._given)):
            refuse_hook()
        if self._stale:
            self._refuse_stale(x for x in reachable(result) if isinstance(x, torch.Tensor))

    def _refuse_stale(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if message := self._stale.get(storage_id(tensor)):
                raise UnsupportedCodeError(message)
