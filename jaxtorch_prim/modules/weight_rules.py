"""What the code may not do with a module's weights, and the errors that say so."""

import collections
from collections.abc import Collection, Iterator, Mapping
from functools import partial

import torch

from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.autograd.pullback import autograd_nodes
from jaxtorch_prim.errors import BufferUpdateError, UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import OperatorGuard
from jaxtorch_prim.ir.layouts import overlap
from jaxtorch_prim.modules.snapshot import Snapshot
from jaxtorch_prim.modules.weights import PARAMETER, Slot


def restrict(
    guard: OperatorGuard,
    snapshot: Snapshot,
    bound: Mapping[str, torch.Tensor],
    replaced: Collection[str],
    writable: Collection[str],
) -> None:
    """Has the guard refuse whatever would ignore a weight that the call replaces or updates."""
    originals, written = snapshot.weights, guard.facts.writes_buffers
    for name, other in _overlapping(originals, written):
        raise UnsupportedCodeError(_shares_memory(name, other))
    for name, other in _overlapping(originals, writable):
        guard.protect(bound[name], partial(UnsupportedCodeError, _shares_memory(name, other)))
    for name in written:
        guard.forbid(originals[name].tensor, _reaches_original(name))
    if not replaced:
        return
    trained = [name for name in replaced if storage_id(bound[name]) in guard.tracked]
    for name, other in _overlapping(originals, trained):
        if originals[name].kind == originals[other].kind == PARAMETER:
            raise UnsupportedCodeError(_tied_by_memory(name, other))
    kept = {storage_id(slot.tensor) for name, slot in originals.items() if name not in replaced}
    for name in replaced:
        if storage_id(originals[name].tensor) not in kept:
            guard.forbid(originals[name].tensor, _reaches_original(name))
    names = {id(originals[name].tensor): name for name in replaced}
    for tensor in snapshot.captured_tensors():
        if tensor.grad_fn is not None and storage_id(tensor) not in kept:
            sources = (id(getattr(node, "variable", None)) for node in autograd_nodes([tensor]))
            if source := next((names[source] for source in sources if source in names), None):
                guard.forbid(tensor, _computed_earlier(source))


def _overlapping(slots: Mapping[str, Slot], names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields each of these weights that shares elements with another, and that other."""
    by_storage: dict[int, list[Slot]] = collections.defaultdict(list)
    for slot in slots.values() if names else ():
        by_storage[storage_id(slot.tensor)].append(slot)
    by_storage.pop(0, None)
    for name in names:
        tensor = slots[name].tensor
        for other in by_storage[storage_id(tensor)]:
            if other.name != name and overlap(tensor, other.tensor):
                yield name, other.name


def writes_to(slot: Slot, is_parallel: bool) -> Exception:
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
        "...) with that buffer, which returns its new value."
    )


def on_other_device(slot: Slot, device: torch.device) -> str:
    return (
        f"The {slot.kind} '{slot.name}' is on {slot.tensor.device}, but the call runs on {device}. "
        f"Move the module with module.to('{device.type}'), or the arrays with jax.device_put."
    )


def unfollowed_route(route: str) -> str:
    return (
        f"The torch code reaches the module through '{route}', which belongs to a class or to "
        "another Python module. This call runs the Python on a copy of the module, with other "
        "weights or in another mode, and that route would still lead to the original. Reach the "
        "module through self, an argument or a closure."
    )


def looked_up(name: str, table: str) -> str:
    return (
        f"'{table}' has the weight '{name}', or its id(), as a key. It belongs to a class or to "
        "another Python module, so the value that was passed for that weight would not be found "
        "in it. Keep that table on the module, or key it by the weight's name."
    )


def _shares_memory(name: str, other: str) -> str:
    return (
        f"The torch code writes to the buffer '{name}', which shares memory with '{other}'. In JAX "
        "they are two arrays. Register one buffer, and take views of it inside forward."
    )


def _tied_by_memory(name: str, other: str) -> str:
    return (
        f"The parameters '{name}' and '{other}' share memory, but in JAX they are two arrays, "
        "which would train apart. Register one Parameter under both names, or keep one and take "
        "its view inside forward."
    )


def _computed_earlier(name: str) -> str:
    return (
        f"The torch code reads a tensor that was computed earlier from the module's own '{name}' "
        "and kept on the module, so it would ignore the value that was passed for it. Clear that "
        "cache, or detach the tensor if it is meant to be a constant."
    )


def _reaches_original(name: str) -> str:
    return (
        f"The torch code reaches the module's own '{name}' through a stored view, a class or "
        "another Python module, so it would ignore the value that was passed for it. Reach it "
        "through self, or through the module that method= is given, and take views inside forward."
    )
