"""A private copy of the user's objects, with one call's weights in its module.

`torch.func.functional_call` swaps weights into the module itself, which would show to other
threads, and XLA calls from several at once.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxtorch_prim._compat import torch_modules
from jaxtorch_prim._compat.torch_modes import clean_thread_state, new_leaf
from jaxtorch_prim._compat.torch_tensors import (
    gradient_hooks,
    is_batched,
    mark_as_parameter,
    read_only_alias,
    storage_id,
    unbatched,
)
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.guard.facts import Discovery, Facts
from jaxtorch_prim.guard.operator_guard import OperatorGuard
from jaxtorch_prim.ir.layouts import in_format_of
from jaxtorch_prim.modules import caches, weight_rules, weights
from jaxtorch_prim.modules.absent import stand_ins, values_of
from jaxtorch_prim.modules.snapshot import Snapshot
from jaxtorch_prim.modules.weights import PARAMETER, Slot, is_training
from jaxtorch_prim.objects.copying import Copy
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.pytrees.wrapped_tensors import is_wrapper
from jaxtorch_prim.runtime.device_copies import on_device

Named = dict[str, torch.Tensor]

# A call gets copies of so many bytes of weights. The rest are protected in other ways.
COPIED_BYTES = 1 << 20


class Binding(NamedTuple):
    """What all the runs of one call share, as to its weights."""

    options: Options
    # The buffers that were passed to `apply_stateful`, and that the code may update.
    state_names: frozenset[str]
    # Whether any parameter is given in place of the module's own.
    gives_parameters: bool
    # Whether the given parameters get the gradient hooks of the module's own.
    runs_hooks: bool
    # The weights that a scan has the values of, so that this code may not use them.
    withheld: frozenset[str]
    # The module's own weights on other devices, held so that the next run finds them.
    device_copies: dict[tuple[str, torch.device], torch.Tensor]

    @property
    def writable(self) -> frozenset[str]:
        return frozenset() if self.options.data_parallel else self.state_names


class PrivateCopy:
    """`bind` puts a run's weights in, and `finish` checks what the code did to them."""

    def __init__(self, snapshot: Snapshot, binding: Binding) -> None:
        self.snapshot, self.binding = snapshot, binding
        self.objects = Copy(snapshot.copied, scripted_copies(snapshot.scripted))
        self.module: Any = self.objects.of(snapshot.module)
        self.parts = [*map(self.objects.of, snapshot.parts)]
        for original in snapshot.walk.values(nn.Module):
            if (part := self.objects.of(original)) is not original:
                torch_modules.drop_compilation(part)
        for part, original in zip(self.parts, snapshot.parts, strict=True):
            if part is not original:
                torch_modules.stop_flattening(part)
        if binding.gives_parameters and caches.may_have_caches(snapshot):
            with clean_thread_state():
                caches.clear_caches(snapshot, self.objects)
        if snapshot.scripted:
            self._slots = list(weights.slots(self.module))
        else:
            self._slots = [s._replace(table=self.objects.of(s.table)) for s in snapshot.slots]
        # `Copy.replace` fills the tables that it has copied. These are the others.
        self._other_slots = [
            (slot, slot.table is original.table)
            for slot, original in zip(self._slots, snapshot.slots, strict=True)
            if slot.table is original.table or not isinstance(slot.table, dict)
        ]
        # The tensor that stands for each weight now.
        self.tensors: Named = {name: slot.tensor for name, slot in snapshot.weights.items()}
        self._written: frozenset[str] = frozenset()
        self._values: Named = {}
        self._room = 0

    def bind(self, guard: OperatorGuard, given: Mapping[str, torch.Tensor]) -> None:
        """`given` replaces weights by name. The others keep the module's values."""
        snapshot, binding = self.snapshot, self.binding
        if guard.undo_log is None and (route := snapshot.shared_route(given)):
            raise UnsupportedCodeError(weight_rules.unfollowed_route(route))
        self._written, self._room = guard.facts.writes_buffers, COPIED_BYTES
        own = [slot for name, slot in snapshot.weights.items() if name not in given]
        bound: Named = {**stand_ins(own, binding.withheld, guard)}
        # A part that is shared with the user keeps its own tensors, unless it is given others.
        shared = {slot.name for slot, is_shared in self._other_slots if is_shared}
        for name in snapshot.looked_up.keys() & given.keys():
            raise UnsupportedCodeError(weight_rules.looked_up(name, snapshot.looked_up[name].path))
        shared |= snapshot.looked_up.keys()
        self._values = {}
        for name, slot in snapshot.weights.items():
            if name in shared and name not in given:
                bound[name] = slot.tensor
            elif name not in bound:
                bound[name] = self.prepared(guard, slot, given.get(name))
        weight_rules.restrict(guard, snapshot, bound, {*given, *binding.withheld}, binding.writable)
        self.place(bound)
        self.set_mode()

    def place(self, tensors: Named) -> None:
        """Makes every route to each of these weights lead to its new tensor."""
        self.tensors.update(tensors)
        originals = self.snapshot.weights
        by_id = {id(originals[name].tensor): tensor for name, tensor in self.tensors.items()}
        self.objects.replace(self.snapshot.places, by_id)
        for slot, _ in self._other_slots:
            slot.table[slot.attribute] = self.tensors[slot.name]
        self._storages = {name: _storage(tensor) for name, tensor in self.tensors.items()}

    def set_mode(self) -> None:
        if self.module is not None:
            weights.set_mode(self.module, self.snapshot.mode)

    def prepared(
        self, guard: OperatorGuard, slot: Slot, given: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns the tensor that the code gets for a weight, and has the guard protect it."""
        original, options = slot.tensor, self.binding.options
        if given is None:
            tensor = self.own_values(guard, slot)
        elif original.dtype == torch.int64 and given.dtype == torch.int32:
            tensor = given.long()
        else:
            # The format of a convolution's weight decides its kernel and its result's layout.
            tensor = in_format_of(original, given)
        if slot.name in self.binding.writable or slot.name in self._written:
            return tensor.clone()
        if options.has_side_effect:
            return tensor
        tensor = self._isolated(guard, slot.name, tensor, is_given=given is not None)
        return self.like_original(guard, slot, tensor)

    def own_values(self, guard: OperatorGuard, slot: Slot) -> torch.Tensor:
        """Returns the module's own weight, on the call's device and outside autograd."""
        tensor, device = slot.tensor, guard.device
        if tensor.is_meta:
            return values_of(tensor).to(device, copy=True)
        if tensor.device.type != device.type and tensor.dim():
            raise UnsupportedCodeError(weight_rules.on_other_device(slot, device))
        if self.binding.options.has_side_effect:
            return tensor
        if tensor.is_inference():
            return tensor.detach().to(device if tensor.dim() else tensor.device, copy=True)
        if tensor.device.type == device.type and device.index not in (None, tensor.device.index):
            tensor = self.binding.device_copies[slot.name, device] = on_device(tensor, device)
        return tensor.detach()

    def _isolated(
        self, guard: OperatorGuard, name: str, tensor: torch.Tensor, *, is_given: bool
    ) -> torch.Tensor:
        """Keeps a write that goes around torch's operators, as through NumPy, from the original."""
        is_callers = is_given and guard.borrows_inputs
        if guard.shields_memory and not is_wrapper(tensor):
            size = tensor.numel() * tensor.element_size()
            if size > self._room and (alias := read_only_alias(tensor)) is not None:
                return alias
            self._room -= min(size, self._room)
        if guard.compares_weights and not is_given:
            tensor = tensor.to(guard.device if tensor.dim() else tensor.device, copy=True)
        elif is_callers:
            tensor = tensor.clone()
        if guard.compares_weights and not is_wrapper(tensor):
            self._values[name] = tensor.detach().clone()
        return tensor

    def like_original(self, guard: OperatorGuard, slot: Slot, tensor: torch.Tensor) -> torch.Tensor:
        """Gives a tensor the flags, hooks and attributes of a weight, and protects it."""
        original, is_parallel = slot.tensor, self.binding.options.data_parallel
        if slot.kind == PARAMETER:
            if not tensor.requires_grad and not is_batched(tensor):
                # As in the module, for code that calls autograd or picks kernels by the flag.
                tensor = new_leaf(tensor, original.requires_grad)
            elif self.binding.runs_hooks and (hooks := gradient_hooks(original)):
                tensor = tensor.view_as(tensor)
                for hook in hooks:
                    tensor.register_hook(self.objects.of(hook))
            mark_as_parameter(tensor)
            attributes = self.objects.of(vars(original)).items()
            vars(tensor).update((k, v) for k, v in attributes if k not in vars(tensor))
        error = partial(weight_rules.writes_to, slot, is_parallel)
        # Only runs ahead of time pay for a reference cycle through the guard.
        if guard.undo_log and slot.kind != PARAMETER and not is_parallel:
            error = partial(self._write_error, slot)
        guard.protect(tensor, error)
        return tensor

    def _write_error(self, slot: Slot) -> Exception:
        if not self._may_be_scratch(slot.name):
            return weight_rules.writes_to(slot, is_parallel=False)
        return Discovery(Facts(writes_buffers=frozenset([slot.name])))

    def _may_be_scratch(self, name: str) -> bool:
        """Whether the check of Python state gets to decide that a buffer holds no state.

        A layer in training updates its persistent buffers for later use, as batch norm does.
        """
        path, _, attribute = name.rpartition(".")
        owner = self.module.get_submodule(path)
        return not (is_training(owner) and torch_modules.is_persistent(owner, attribute))

    def show_writes_as_assignments(self) -> None:
        """Makes each buffer that the code writes to a new object, which a watch can see."""
        for slot in self._slots:
            if slot.name in self._written:
                tensor = self.tensors[slot.name]
                slot.table[slot.attribute] = tensor.view_as(tensor)

    def finish(self, scratch: Collection[str] | None) -> tuple[Named, Named]:
        """Returns the `scratch` buffers that the code has assigned, and the new state.

        None stands for all buffers. Any other change to a weight is an error.
        """
        assigned: Named = {}
        state: Named = {}
        options, state_names = self.binding.options, self.binding.state_names
        for slot in self._slots:
            name, now = slot.name, _held_in(slot)
            if name in self.binding.writable:
                self._take_new_value(slot, now, state)
                continue
            is_same = now is not None and _storage(now) == self._storages[name]
            is_changed = not is_same or name in self._written
            may_change = slot.kind != PARAMETER and name not in state_names
            may_change = may_change and (scratch is None or name in scratch)
            if now is not None and is_changed and may_change and self._may_be_scratch(name):
                assigned[name] = now
            elif not options.has_side_effect and (not is_same or self._has_other_values(name)):
                raise weight_rules.writes_to(slot, options.data_parallel)
            elif name in state_names:
                state[name] = self.tensors[name]
        return assigned, state

    def _take_new_value(self, slot: Slot, now: torch.Tensor | None, state: Named) -> None:
        tensor = self.tensors[slot.name]
        if now is None or now.shape != tensor.shape:
            raise UnsupportedCodeError(
                f"The buffer '{slot.name}' changes shape or is removed, and JAX state cannot. "
                "Allocate it at its full size and write into it."
            )
        if state.setdefault(slot.name, now) is not now:
            raise UnsupportedCodeError(
                f"The buffer '{slot.name}' is registered twice, so it is one array in JAX, but the "
                "code gives the two different values. Register a clone of it."
            )
        # The result carries this change, so the module must not show it as another.
        slot.table[slot.attribute] = tensor

    def _has_other_values(self, name: str) -> bool:
        before, now = self._values.get(name), self.tensors[name]
        if before is None or now.layout != torch.strided:
            return False
        return bool(((before != now) & (before == before)).any())


def scripted_copies(parts: Collection[nn.Module]) -> dict[int, nn.Module]:
    """Returns a copy of each TorchScript module, by the original's id. Parents come first."""
    copies: dict[int, nn.Module] = {}
    for part in parts:
        if id(part) not in copies:
            made = torch_modules.copy_scripted(part)
            copies.update(zip(map(id, part.modules()), made.modules(), strict=False))
    return copies


def _held_in(slot: Slot) -> torch.Tensor | None:
    # TorchScript's tables have no get().
    return slot.table[slot.attribute] if slot.attribute in slot.table else None  # noqa: SIM401


def _storage(tensor: torch.Tensor) -> int:
    return storage_id(unbatched(tensor))
