"""Changes to modules that no tensor operator shows."""

import contextlib
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from jaxtorch_prim._compat.torch_modules import buffer_table, parameter_table, submodule_table
from jaxtorch_prim.api import weights
from jaxtorch_prim.programs.errors import Refusal
from jaxtorch_prim.programs.guard import Guard
from jaxtorch_prim.programs.watch import Watch

_LAYER_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class ModuleWatch(Watch):
    """Also notices a changed layer, a filled empty slot, and a replaced tensor attribute."""

    def __init__(self, within_reach: Iterable[nn.Module]) -> None:
        """A module within the code's reach is watched once the code has read a weight of it."""
        super().__init__()
        self._unread = list({id(module): module for module in within_reach}.values())
        self._layers: list[tuple[Any, tuple[nn.Module, ...]]] = []
        self._sizes: list[tuple[Any, int]] = []
        self._entries: list[tuple[Any, str, torch.Tensor | None]] = []

    def add_wrapped(self, module: nn.Module) -> None:
        for part in module.modules():
            self._add_structure(part)
            for table in (parameter_table(part), buffer_table(part)):
                self._entries += [(table, n, None) for n, x in table.items() if x is None]
            state = vars(part)
            self._entries += [(state, n, x) for n, x in state.items() if torch.is_tensor(x)]

    def add_captured(self, tensors: Collection[torch.Tensor]) -> None:
        super().add_captured(tensors)
        read = set(map(id, tensors))
        for module in self._unread:
            if slots := [slot for slot in weights.slots(module) if id(slot.tensor) in read]:
                self._unread = [other for other in self._unread if other is not module]
                self.add_slots((slot.table, slot.attribute, slot.tensor) for slot in slots)
                for part in module.modules():
                    self._add_structure(part)

    def _add_structure(self, part: nn.Module) -> None:
        table = submodule_table(part)
        if len(table) or isinstance(part, _LAYER_LISTS):
            self._layers.append((table, tuple(table.values())))
        if isinstance(part, (nn.ParameterList, nn.ParameterDict)):
            self._sizes.append((part, len(part)))

    def changed(self) -> bool:
        if super().changed():
            return True
        # Plain loops, since this runs on every call.
        for table, layers in self._layers:
            if tuple(table.values()) != layers:
                return True
        for container, size in self._sizes:
            if len(container) != size:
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
