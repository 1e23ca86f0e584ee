"""One call's private copy of a module, with that call's weights in it."""

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modes import new_leaf
from jaxtorch_prim._compat.torch_tensors import (
    gradient_hooks,
    is_batched,
    mark_as_parameter,
    storage_id,
    unbatched,
)
from jaxtorch_prim.autograd.pullback import autograd_nodes
from jaxtorch_prim.errors import BufferUpdateError, UnsupportedCodeError
from jaxtorch_prim.frontend import weights
from jaxtorch_prim.frontend.absent import stand_ins
from jaxtorch_prim.frontend.replica import Replicator
from jaxtorch_prim.frontend.weights import PARAMETER, Slot, is_training
from jaxtorch_prim.interop.wrapped_tensors import is_wrapper
from jaxtorch_prim.ir.layouts import in_format_of, overlap
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.runtime.device_copies import on_device
from jaxtorch_prim.tracing.guard import OperatorGuard
from jaxtorch_prim.tracing.trace import Discovery, Facts
from jaxtorch_prim.tracing.trial import Trial

Named = dict[str, torch.Tensor]


class BoundModule:
    def __init__(
        self,
        module: nn.Module,
        given: Mapping[str, torch.Tensor],
        state_names: Collection[str],
        guard: OperatorGuard,
        options: Options,
        device_copies: dict[tuple[str, torch.device], torch.Tensor],
        withheld: Collection[str],
        derived: Iterable[torch.Tensor],
    ) -> None:
        """`given` replaces weights by name. The buffers in `state_names` may be updated.

        `derived` are the tensors within reach that autograd knows to come from others.
        """
        self._guard, self._state_names, self._device_copies = guard, state_names, device_copies
        self._is_pure = not options.has_side_effect
        self._is_parallel = options.data_parallel
        self._writable = () if self._is_parallel else state_names
        originals = {slot.name: slot for slot in weights.slots(module)}
        for name, other in _overlapping(originals, guard.facts.writes_buffers):
            raise UnsupportedCodeError(_shares_memory(name, other))
        absent = stand_ins([s for n, s in originals.items() if n not in given], withheld, guard)
        bound = {n: self._bind(s, given.get(n)) for n, s in originals.items() if n not in absent}
        plain = {name: tensor for name, tensor in bound.items() if not is_wrapper(tensor)}
        bound |= absent
        for name, other in _overlapping(originals, self._writable):
            guard.protect(bound[name], partial(UnsupportedCodeError, _shares_memory(name, other)))
        for name in guard.facts.writes_buffers:
            guard.forbid(originals[name].tensor, _reaches_original(name))
        taken = {*given, *withheld}
        kept = {storage_id(s.tensor) for n, s in originals.items() if n not in taken}
        for name in taken:
            if storage_id(originals[name].tensor) not in kept:
                guard.forbid(originals[name].tensor, _reaches_original(name))
        replaced = {id(originals[name].tensor): name for name in taken}

        def forbid_if_stale(tensor: torch.Tensor) -> None:
            origins = (id(getattr(node, "variable", None)) for node in autograd_nodes([tensor]))
            name = next((replaced[origin] for origin in origins if origin in replaced), None)
            if name is not None and storage_id(tensor) not in kept:
                guard.forbid(tensor, _computed_earlier(name))

        for tensor in derived if taken else ():
            forbid_if_stale(tensor)
        tensors = {id(slot.tensor): bound[name] for name, slot in originals.items()}
        self.module = self._replicate(module, Replicator(tensors, forbid_if_stale))
        self._slots = list(weights.slots(self.module))
        self._note_storages()
        # Only a trial can afford to look for writes that go around torch's operators.
        is_trial = isinstance(guard, Trial)
        self._snapshots = {n: t.detach().clone() for n, t in plain.items()} if is_trial else {}

    def _note_storages(self) -> None:
        self._storages = [_storage(slot.tensor) for slot in self._slots]

    def _replicate(self, module: nn.Module, replicator: Replicator) -> nn.Module:
        return replicator.run(module)

    def _bind(self, slot: Slot, given: torch.Tensor | None) -> torch.Tensor:
        original, guard = slot.tensor, self._guard
        if given is None:
            tensor = self._own(slot)
        elif original.dtype == torch.int64 and given.dtype == torch.int32:
            tensor = given.long()
        else:
            # The format of a convolution's weight decides its kernel and its result's layout.
            tensor = in_format_of(original, given)
        if slot.name in self._writable or slot.name in guard.facts.writes_buffers:
            return tensor.clone()
        if not self._is_pure:
            return tensor
        if slot.kind == PARAMETER:
            if not tensor.requires_grad and not is_batched(tensor):
                # As in the module, for code that calls autograd or picks kernels by the flag.
                tensor = new_leaf(tensor, original.requires_grad)
            elif hooks := gradient_hooks(original):
                tensor = tensor.view_as(tensor)
                for hook in hooks:
                    tensor.register_hook(hook)
            mark_as_parameter(tensor)
            vars(tensor).update((k, v) for k, v in vars(original).items() if k not in vars(tensor))
        # Only runs ahead of time pay for a reference cycle through the guard.
        may_be_scratch = guard.undo_log and slot.kind != PARAMETER and not self._is_parallel
        plain = partial(_writes_to, slot, self._is_parallel)
        guard.protect(tensor, partial(self._write_error, slot) if may_be_scratch else plain)
        return tensor

    def _write_error(self, slot: Slot) -> Exception:
        if self._is_training(slot.name):
            return _writes_to(slot, is_parallel=False)
        # It may be scratch space, which the check of Python state will decide.
        return Discovery(Facts(writes_buffers=frozenset([slot.name])))

    def _is_training(self, name: str) -> bool:
        return is_training(self.module.get_submodule(name.rpartition(".")[0]))

    def show_writes_as_assignments(self) -> None:
        """Makes each buffer that the code writes to a new object, which an undo log can see."""
        for slot in self._slots:
            if slot.name in self._guard.facts.writes_buffers:
                slot.table[slot.attribute] = slot.tensor.view_as(slot.tensor)

    def _own(self, slot: Slot) -> torch.Tensor:
        tensor, device = slot.tensor, self._guard.device
        if tensor.device.type != device.type and tensor.dim():
            raise UnsupportedCodeError(
                f"The {slot.kind} '{slot.name}' is on {tensor.device}, but the call runs on "
                f"{device}. Move the module with module.to('{device.type}'), or the arrays with "
                "jax.device_put."
            )
        if not self._is_pure:
            return tensor
        if isinstance(self._guard, Trial) or tensor.is_inference():
            return tensor.detach().to(device if tensor.dim() else tensor.device, copy=True)
        if tensor.device.type == device.type and device.index not in (None, tensor.device.index):
            tensor = self._device_copies[slot.name, device] = on_device(tensor, device)
        return tensor.detach()

    def finish(self, scratch: Collection[str] | None) -> tuple[Named, Named]:
        """Returns the `scratch` buffers that the code has assigned, and the new state.

        None stands for all buffers. Any other change to a weight is an error.
        """
        assigned = self._assigned_buffers(scratch)
        return assigned, self._new_state(assigned)

    def _assigned_buffers(self, among: Collection[str] | None) -> dict[str, torch.Tensor]:
        """Returns the new values of buffers that are no state, in layers that are not training."""
        found = {}
        for slot, storage in zip(self._slots, self._storages, strict=True):
            name, now = slot.name, _held_in(slot)
            if slot.kind == PARAMETER or name in self._state_names or now is None:
                continue
            is_new = _storage(now) != storage or name in self._guard.facts.writes_buffers
            if is_new and (among is None or name in among) and not self._is_training(name):
                found[name] = now
        return found

    def _new_state(self, assigned: Collection[str]) -> dict[str, torch.Tensor]:
        """Returns the buffers that may change, after checking that only `assigned` others have."""
        state: dict[str, torch.Tensor] = {}
        for slot, storage in zip(self._slots, self._storages, strict=True):
            now = _held_in(slot)
            if slot.name in assigned:
                continue
            if slot.name in self._writable:
                if now is None or now.shape != slot.tensor.shape:
                    raise UnsupportedCodeError(
                        f"The buffer '{slot.name}' changes shape or is removed, and JAX state "
                        "cannot. Allocate it at its full size and write into it."
                    )
                if state.setdefault(slot.name, now) is not now:
                    raise UnsupportedCodeError(
                        f"The buffer '{slot.name}' is registered twice, so it is one array in JAX, "
                        "but the code gives the two different values. Register a clone of it."
                    )
                # The result carries this change, so the module must not show it as another.
                slot.table[slot.attribute] = slot.tensor
            elif self._is_pure and (now is None or _storage(now) != storage or self._differs(slot)):
                raise _writes_to(slot, self._is_parallel)
            elif slot.name in self._state_names:
                state[slot.name] = slot.tensor
        return state

    def _differs(self, slot: Slot) -> bool:
        before, now = self._snapshots.get(slot.name), slot.tensor
        if before is None or now.layout != torch.strided:
            return False
        return bool(((before != now) & (before == before)).any())


def _held_in(slot: Slot) -> torch.Tensor | None:
    # TorchScript's tables have no get().
    return slot.table[slot.attribute] if slot.attribute in slot.table else None  # noqa: SIM401


def _storage(tensor: torch.Tensor) -> int:
    return storage_id(unbatched(tensor))


def _overlapping(slots: Mapping[str, Slot], names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each of these weights that shares elements with another, and that other."""
    by_storage: dict[int, list[Slot]] = collections.defaultdict(list)
    for slot in slots.values() if names else ():
        by_storage[_storage(slot.tensor)].append(slot)
    by_storage.pop(0, None)
    for name in names:
        tensor = slots[name].tensor
        for other in by_storage[_storage(tensor)]:
            if other.name != name and overlap(tensor, other.tensor):
                yield name, other.name


def _shares_memory(name: str, other: str) -> str:
    return (
        f"The torch code writes to the buffer '{name}', which shares memory with '{other}'. In JAX "
        "they are two arrays. Register one buffer, and take views of it inside forward."
    )


def _computed_earlier(name: str) -> str:
    return (
        f"The torch code reads a tensor that was computed earlier from the module's own '{name}' "
        "and kept on the module, so it would ignore the value that was passed for it. Clear that "
        "cache, or detach the tensor if it is meant to be a constant."
    )


def _writes_to(slot: Slot, is_parallel: bool) -> Exception:
    if slot.kind == PARAMETER:
        return UnsupportedCodeError(
            f"The torch code writes to the parameter '{slot.name}', as Embedding(max_norm=...) "
            "does. Apply the change to the params dict in JAX, or set has_side_effect=True."
        )
    if is_parallel:
        return UnsupportedCodeError(
            f"The torch code updates the buffer '{slot.name}', and with data_parallel=True each "
            "shard would give it another value. Use f.eval(), or drop the option and call "
            "f.apply_stateful inside jax.shard_map, with jax.lax.pmean on the new buffers."
        )
    return BufferUpdateError(
        f"The torch code updates the buffer '{slot.name}'. Call f.apply_stateful(params, buffers, "
        "...) with that buffer, which returns its new value, or use f.eval()."
    )


def _reaches_original(name: str) -> str:
    return (
        f"The torch code reaches the module's own '{name}' through a closure, a global, a helper "
        "object or a stored view, so it would ignore the value that was passed for it. Reach it "
        "through self, or through the module that method= is given, and take views inside forward."
    )
