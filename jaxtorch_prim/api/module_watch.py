"""Changes to modules that no tensor operator shows."""

import contextlib
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from jaxtorch_prim._compat.torch_modules import buffer_table, parameter_table, submodule_table
from jaxtorch_prim.api import weights
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.programs.guard import Guard
from jaxtorch_prim.programs.watch import Watch

_LAYER_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class _Layers(NamedTuple):
    table: Any
    seen: tuple[nn.Module, ...]
    names: tuple[str, ...]
    is_wrapped: bool


class ModuleWatch(Watch):
    """Also notices a changed layer, a filled empty slot, and a replaced tensor attribute."""

    def __init__(self, within_reach: Iterable[nn.Module]) -> None:
        """A module within the code's reach is watched as far as the code has read its weights."""
        super().__init__()
        self._within_reach = [*map(weakref.ref, within_reach)]
        # Both by the id of a table that is held here.
        self._known_parts: dict[int, Any] = {}
        self._known_slots: set[tuple[int, str]] = set()
        self._layers: list[_Layers] = []
        self._sizes: list[tuple[Any, int]] = []
        self._entries: list[tuple[Any, str, torch.Tensor | None]] = []

    def add_wrapped(self, module: nn.Module) -> None:
        for part in module.modules():
            self._add_structure(part, is_wrapped=True)
            # Only here: code that runs on a private copy cannot be what fills or replaces them.
            buffers, state = buffer_table(part), vars(part)
            self._entries += [(buffers, n, None) for n, x in buffers.items() if x is None]
            self._entries += [(state, n, x) for n, x in state.items() if torch.is_tensor(x)]

    def add_captured(self, tensors: Collection[torch.Tensor]) -> None:
        super().add_captured(tensors)
        read = set(map(id, tensors))
        for reference in self._within_reach if read else ():
            if (module := reference()) is not None:
                self._add_what_is_read(module, read)

    def _add_what_is_read(self, module: nn.Module, read: set[int]) -> None:
        slots = list(weights.slots(module))
        tables = {id(slot.table) for slot in slots if id(slot.tensor) in read}
        new = [
            (slot.table, slot.attribute, slot.tensor)
            for slot in slots
            # Batch norm's kernel does not count its writes to the statistics, but this does.
            if id(slot.tensor) in read
            or (slot.attribute == "num_batches_tracked" and id(slot.table) in tables)
            if (id(slot.table), slot.attribute) not in self._known_slots
        ]
        if new:
            self._known_slots.update((id(table), name) for table, name, _ in new)
            self.add_slots(new)
            for part in self._parts_in_use(module, set()):
                self._add_structure(part, is_wrapped=False)

    def _parts_in_use(self, part: nn.Module, seen: set[int]) -> Iterator[nn.Module]:
        if id(part) not in seen and self._may_be_in_use(part):
            seen.add(id(part))
            yield part
            for child in part.children():
                yield from self._parts_in_use(child, seen)

    def _may_be_in_use(self, part: nn.Module) -> bool:
        own = [id(slot.tensor) for slot in weights.slots(part)]
        return not own or not self._tensors.keys().isdisjoint(own)

    def _add_structure(self, part: nn.Module, *, is_wrapped: bool) -> None:
        table, parameters = submodule_table(part), parameter_table(part)
        if id(table) in self._known_parts:
            return
        self._known_parts[id(table)] = table
        if len(table) or isinstance(part, _LAYER_LISTS):
            layers = dict(table.items())
            self._layers.append(_Layers(table, tuple(layers.values()), tuple(layers), is_wrapped))
        if isinstance(part, (nn.ParameterList, nn.ParameterDict)):
            self._sizes.append((part, len(part)))
        self._entries += [(parameters, n, None) for n, x in parameters.items() if x is None]

    def change(self) -> str | None:
        if found := super().change():
            return found
        # Plain loops, since this runs on every call.
        for layers in self._layers:
            if tuple(layers[0].values()) != layers[1] and (found := self._other_layer(layers)):
                return found
        for container, size in self._sizes:
            if len(container) != size:
                return f"A {type(container).__name__} changed its length"
        for table, name, seen in self._entries:
            is_replaced = name not in table or table[name] is not seen
            # An attribute that the code never read, such as a stored activation, may change.
            if is_replaced and (seen is None or id(seen) in self._tensors):
                return f"A module's '{name}' was set"
        return None

    def _other_layer(self, layers: _Layers) -> str | None:
        now = dict(layers.table.items())
        if tuple(now) != layers.names:
            differing = ", ".join(map(repr, sorted(now.keys() ^ layers.names))) or "their order"
            return f"A module's layers changed ({differing})"
        for name, old in zip(layers.names, layers.seen, strict=True):
            matters = layers.is_wrapped or old is None or self._may_be_in_use(old)
            if matters and not _alike(old, now[name]):
                return f"The layer '{name}', a {type(old).__name__}, was replaced"
        return None


def _alike(a: Any, b: Any) -> bool:
    """As are the layers that `self.softmax = nn.Softmax(-1)` makes in each forward pass."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, nn.Module):
        return _alike(vars(a), vars(b))
    if isinstance(a, dict):
        return _alike([*a.items()], [*b.items()])
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_alike, a, b))
    return isinstance(a, (int, float, str, set)) and a == b


@contextlib.contextmanager
def captured_buffers_fixed(guard: Guard, private: nn.Module | None) -> Iterator[None]:
    """Refuses `self.buffer = ...` on a module that is older than the call, and not in `private`."""
    thread = threading.get_ident()

    def check(module: nn.Module, name: str, new: Any) -> None:
        old = buffer_table(module).get(name) if threading.get_ident() == thread else None
        if old is None or old is new or guard.owns(old):
            return
        if private is None or not any(part is module for part in private.modules()):
            raise guard.stop(
                UnsupportedCodeError(
                    f"The torch code assigns to the buffer '{name}' of a {type(module).__name__} "
                    "that it captured. Wrap that module itself and call f.apply_stateful, or set "
                    "has_side_effect=True."
                )
            )

    with register_module_buffer_registration_hook(check):
        yield
