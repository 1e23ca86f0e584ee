"""Changes to modules that no tensor operator shows."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from jaxtorch_prim._compat.torch_modules import buffer_table, parameter_table, submodule_table
from jaxtorch_prim.programs.errors import Refusal
from jaxtorch_prim.programs.guard import Guard
from jaxtorch_prim.programs.source import Watch


class ModuleWatch(Watch):
    """Also notices a changed layer, a filled empty slot, and a replaced tensor attribute."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        tables = (submodule_table(part) for part in module.modules())
        self._layers = [(table, tuple(table.values())) for table in tables if len(table)]
        self._entries: list[tuple[Any, str, torch.Tensor | None]] = []
        for part in module.modules():
            for table in (parameter_table(part), buffer_table(part)):
                self._entries += [(table, n, None) for n, x in table.items() if x is None]
            state = vars(part)
            self._entries += [(state, n, x) for n, x in state.items() if torch.is_tensor(x)]

    def changed(self) -> bool:
        if super().changed():
            return True
        # Plain loops, since this runs on every call.
        for table, layers in self._layers:
            if tuple(table.values()) != layers:
                return True
        for table, name, seen in self._entries:
            is_replaced = name not in table or table[name] is not seen
            # An attribute that the code never read, such as a stored activation, may change.
            if is_replaced and (seen is None or any(tensor is seen for tensor in self.tensors)):
                return True
        return False


@contextlib.contextmanager
def captured_buffers_fixed(guard: Guard, private: nn.Module | None) -> Iterator[None]:
    """Refuses `self.buffer = ...` on a module that is older than the call, and not in `private`."""
    thread = threading.get_ident()

    def check(module: nn.Module, name: str, _: Any) -> None:
        old = buffer_table(module).get(name) if threading.get_ident() == thread else None
        if old is None or guard.owns(old):
            return
        if private is None or not any(part is module for part in private.modules()):
            raise guard.stop(
                Refusal(
                    f"The torch code assigns to the buffer '{name}' of a {type(module).__name__} "
                    "that it captured. Wrap that module itself and call f.apply_stateful, or set "
                    "has_side_effect=True."
                )
            )

    with register_module_buffer_registration_hook(check):
        yield
