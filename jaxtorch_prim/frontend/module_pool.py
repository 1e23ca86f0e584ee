"""Private copies of a module that serve one eager call after another.

Copying a module's structure costs more than a small call. So a copy is kept, gets each call's
weights, and is put back as it was if the call has changed it.
"""

import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modules import refresh_cached_weights
from jaxtorch_prim._compat.torch_tensors import (
    autograd_state,
    copy_all,
    gradient_hooks,
    mark_as_parameter,
    state_reader,
    storage_id,
    unbatched,
    write_count,
)
from jaxtorch_prim.frontend.bound_module import BoundModule, Named
from jaxtorch_prim.frontend.replica import Replicator, set_mode
from jaxtorch_prim.frontend.weights import PARAMETER, Slot
from jaxtorch_prim.ir.layouts import in_format_of
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.snapshot.contents import Contents
from jaxtorch_prim.snapshot.walker import walk
from jaxtorch_prim.tracing.unwatched import Unwatched

# A copy of the module has its own memory for so many bytes of weights, and fills it for each call.
RESIDENT_BYTES = 1 << 20
# A gradient through a long `scan` borrows a copy for each step. They then wait for the next one.
_MOST_IDLE_BYTES = 256 << 20
_MODULE_BYTES = 8 << 10
_ADDRESS = torch.Tensor.data_ptr


class ModulePool:
    def __init__(
        self, make: Callable[[Unwatched, Named], "LentModule"], roots: Mapping[str, Any]
    ) -> None:
        """`roots` lead to the user's other objects."""
        self._make, self._roots = make, roots
        self._idle: dict[Hashable, list[LentModule]] = {}
        # The module as it was when a search last found no way to a weight that has been replaced.
        self._searched: Contents | None = None

    def lend(self, guard: Unwatched, given: Named) -> BoundModule:
        idle = self._idle.setdefault((guard.device, guard.borrows_inputs, guard.differentiated), [])
        try:
            old = idle.pop()
        except IndexError:
            old = None
        is_current = old is not None and not old.users_contents.have_changed()
        if old is not None and is_current and old.reaches_original:
            idle.append(old)
            raise guard.give_up()
        if old is not None and is_current and old.references() <= old.first_references:
            old.begin(guard, given)
            guard.loan = old
            return old
        lent = self._make(guard, given)
        lent.home = idle
        if self._searched is None or self._searched.have_changed():
            # Some branch might read a weight that was replaced, which only a guard can see.
            lent.reaches_original = self._reaches_forbidden(lent.module, guard)
            self._searched = None if lent.reaches_original else lent.users_contents
        lent.first_references = lent.references()
        if lent.reaches_original:
            lent.give_back()
            raise guard.give_up()
        guard.loan = lent
        return lent

    def _reaches_forbidden(self, module: nn.Module, guard: Unwatched) -> bool:
        found = (value for _, value in walk({"module": module, **self._roots}))
        return any(torch.is_tensor(value) and guard.forbids(value) for value in found)


class LentModule(BoundModule):
    """Each weight is resident, placed or shared.

    A resident one is the copy's own tensor, whose values are refreshed. A placed one is a new
    tensor in each call. A shared one is a large weight of the user's module, and is only checked.
    """

    _guard: Unwatched
    reaches_original = _is_changed = False
    first_references = 0

    def __init__(
        self,
        module: nn.Module,
        mode: dict[str, bool] | bool,
        state_names: Collection[str],
        options: Options,
        withheld: Collection[str],
        derived: Iterable[torch.Tensor],
        guard: Unwatched,
        given: Named,
    ) -> None:
        self.home: list[LentModule] = []
        self._room = RESIDENT_BYTES
        # By name. A source is None where each call gives it.
        self._resident: Named = {}
        self._sources: dict[str, torch.Tensor | None] = {}
        self._shared: list[torch.Tensor] = []
        self._placed: Named = {}
        self._originals: dict[str, Slot] = {}
        self.leaves: Named = {}
        super().__init__(module, given, state_names, guard, options, {}, withheld, derived)
        modules = self._replicator.modules
        # A module's own `train` may compute something from the weights, so it runs in each call.
        has_own_train = any(
            getattr(m.train, "__func__", None) is not nn.Module.train for m in modules
        )
        self._mode = mode if isinstance(mode, bool) and has_own_train else None
        if self._mode is None:
            set_mode(self.module, mode)
        self._kept = kept = [*self._resident.values(), *self._shared]
        self._targets = [tensor.detach() for tensor in self._resident.values()]
        self._lasting = [*modules, *self._resident.values()]
        self.size = RESIDENT_BYTES - self._room + _MODULE_BYTES * len(modules)
        self.storages = set(map(storage_id, kept))
        self._read_shared = state_reader(self._shared) if self._shared else None
        self._autograd = [*map(autograd_state, kept)]
        self._tensors = [*self._resident.values()]
        names = {id(tensor): name for name, tensor in self._placed.items()}
        containers = [x for x in self._replicator.containers if not isinstance(x, set)]
        self._places = [
            (container, key, names[id(item)])
            for container in containers
            for key, item in (
                container.items() if isinstance(container, dict) else enumerate(container)
            )
            if id(item) in names
        ]
        self._is_reusable = not self._replicator.has_torchscript and (
            self._replicator.pinned.isdisjoint(names)
        )
        self._recurrent = [part for part in modules if isinstance(part, nn.RNNBase) and names]
        self._modules, self._classes = modules, [*map(type, modules)]
        self.users_contents = Contents(self._replicator.sources)
        placed = self._placed
        self._place(dict.fromkeys(placed))
        self._contents = Contents([*self._replicator.containers, *map(vars, kept)])
        del self._replicator
        self._empty_slots()
        self._start(placed, given)

    def _replicate(self, module: nn.Module, replicator: Replicator) -> nn.Module:
        self._replicator = replicator
        return replicator.run(module)

    def _bind(self, slot: Slot, given: torch.Tensor | None) -> torch.Tensor:
        source = slot.tensor if given is None else given
        is_ours = given is None or self._guard.borrows_inputs
        size = source.numel() * source.element_size() if _is_plain(source) else RESIDENT_BYTES + 1
        is_leaf = slot.name in self._guard.differentiated
        is_fixed = slot.name not in self._writable and not (is_leaf and gradient_hooks(slot.tensor))
        if is_ours and is_fixed and size <= self._room:
            self._room -= size
            values = self._own(slot) if given is None else in_format_of(slot.tensor, given)
            copy = values.detach().clone()
            if is_leaf:
                self.leaves[slot.name] = copy.requires_grad_()
            self._sources[slot.name] = source.detach() if given is None else None
            tensor = self._resident[slot.name] = super()._bind(slot, copy)
        elif given is None:
            tensor = super()._bind(slot, None)
            self._shared.append(tensor)
        else:
            self._originals[slot.name] = slot
            tensor = self._placed[slot.name] = self._private(slot, given)
        return tensor

    def _private(self, slot: Slot, given: torch.Tensor) -> torch.Tensor:
        given = in_format_of(slot.tensor, given)
        if slot.name in self._guard.differentiated:
            given = self.leaves[slot.name] = given.clone().requires_grad_()
        elif self._guard.borrows_inputs and slot.name not in self._writable:
            given = given.clone()
        is_bare = slot.kind == PARAMETER and not (vars(slot.tensor) or gradient_hooks(slot.tensor))
        if is_bare and given.requires_grad:
            mark_as_parameter(given)
            return given
        return super()._bind(slot, given)

    def references(self) -> int:
        """Grows if code keeps a part of this copy, as a cache that is keyed by a layer does."""
        parts = self._lasting
        return sum(map(sys.getrefcount, parts)) + sum(map(weakref.getweakrefcount, parts))

    def begin(self, guard: Unwatched, given: Named) -> None:
        """Takes another call's weights."""
        self._guard = guard
        if self._targets:
            sources = [given[n] if own is None else own for n, own in self._sources.items()]
            copy_all(self._targets, sources)
        self._start(
            {n: self._private(slot, given[n]) for n, slot in self._originals.items()}, given
        )

    def _start(self, placed: Named, given: Named) -> None:
        # Pairs of a copy and its source.
        self._compared: list[tuple[torch.Tensor, torch.Tensor]] = []
        if self._guard.facts.may_write_unseen:
            for name, tensor in (
                dict(zip(self._resident, self._targets, strict=True)) | placed
            ).items():
                source = given.get(name, self._sources.get(name))
                if source is not None and source is not tensor and name not in self._writable:
                    self._compared.append((tensor, source))
        if placed:
            self._place(placed)
            self._contents.accept_values()
            fixed = [unbatched(t) for name, t in placed.items() if name not in self._writable]
            self._tensors = [*self._resident.values(), *fixed]
        self._before = self._read_weights()
        if self._mode is not None:
            set_mode(self.module, self._mode)

    def _place(self, tensors: Mapping[str, Any]) -> None:
        self._placed = dict(tensors)
        for container, key, name in self._places:
            container[key] = tensors[name]
        for part in self._recurrent:
            refresh_cached_weights(part)

    def _read_weights(self) -> list[int]:
        """An address cannot come back in one call: a target or an operand keeps the old memory."""
        state = [*map(write_count, self._tensors), *map(_ADDRESS, self._tensors)]
        return state + self._read_shared() if self._read_shared else state

    def finish(self, scratch: Collection[str] | None) -> tuple[Named, Named]:
        if self._read_weights() != self._before or (self._compared and self._has_other_values()):
            raise self._guard.give_up()
        self._compared = []
        self._is_changed = self._contents.have_changed()
        if not self._is_changed and not self._state_names:
            return {}, {}
        self._fill_slots(self._placed)
        try:
            return super().finish(scratch)
        finally:
            self._empty_slots()

    def _has_other_values(self) -> bool:
        return not all(torch.equal(tensor, source.to(tensor)) for tensor, source in self._compared)

    def _fill_slots(self, tensors: Named) -> None:
        self._slots = [s._replace(tensor=tensors.get(s.name, s.tensor)) for s in self._slots]
        self._note_storages()

    def _empty_slots(self) -> None:
        """So that an idle copy keeps no call's weights alive."""
        self._fill_slots({name: slot.tensor for name, slot in self._originals.items()})

    def give_back(self) -> None:
        """Returns it to the pool, unless the call has changed what cannot be put back."""
        # A backward pass may have run since `finish`.
        is_differentiated = bool(self._guard.tracked or self.leaves)
        is_changed = self._is_changed or (is_differentiated and self._contents.have_changed())
        del self._guard
        self._compared = []
        if not self._is_reusable or [*map(autograd_state, self._kept)] != self._autograd:
            return
        if is_changed:
            if [*map(type, self._modules)] != self._classes:
                return
            self._contents.restore()
        if self._placed:
            self._place(dict.fromkeys(self._placed))
            self._tensors = [*self._resident.values()]
            self.leaves = {n: leaf for n, leaf in self.leaves.items() if n in self._resident}
        if is_changed or self._placed:
            self._contents.accept_values()
        if len(self.home) * self.size < _MOST_IDLE_BYTES:
            self.home.append(self)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (torch.Tensor, nn.Parameter) and is_dense and tensor.is_contiguous()
