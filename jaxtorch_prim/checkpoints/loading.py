"""Moves weights between a module or checkpoint and JAX, one tensor at a time."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import multihost_utils
from torch import nn

from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.checkpoints.matching import find_weights
from jaxtorch_prim.checkpoints.sources import Index, InMemory, Source, cast, stacked, whole
from jaxtorch_prim.checkpoints.unread import UnreadBuffers
from jaxtorch_prim.checkpoints.unsaved import compute_unsaved
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.exchange.operands import check_has_values, host_dtype, host_view
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import values_of
from jaxtorch_prim.modules.weights import Stacks
from jaxtorch_prim.runtime.handler import wait_for_pending_calls


class Reading(NamedTuple):
    """The options of `f.params` that say where values come from, and where they go."""

    checkpoint: Any = None
    sharding: Any = None
    strict: bool = True


def read_weights(
    module: nn.Module,
    kind: str,
    stacks: Stacks,
    reading: Reading,
    unread: UnreadBuffers,
    trainable: bool = False,
) -> dict[str, jax.Array]:
    own = weights.named(module, kind)
    if trainable:
        own = trainable_weights(own, stacks)
    found = in_checkpoint(module, [*own], stacks, reading)
    if reading.checkpoint is not None:
        unread.note(module, kind, found)
    return to_arrays(locate(module, [*own], stacks, found), reading.sharding)


def in_checkpoint(
    module: nn.Module, names: Sequence[str], stacks: Stacks, reading: Reading
) -> dict[str, Source]:
    """Returns all that the checkpoint has for a module. It must have the weights in `names`."""
    compute_unsaved(module)
    if reading.checkpoint is None:
        return {}
    return find_weights(reading.checkpoint, module, dict.fromkeys(names), stacks, reading.strict)


def locate(
    module: nn.Module, names: Sequence[str], stacks: Stacks, saved: Mapping[str, Source]
) -> dict[str, Source]:
    """Takes the module's own names, and returns where the values are, under the stacked names."""
    slots, found = {slot.name: slot for slot in weights.slots(module)}, dict(saved)
    for name in names:
        tensor, where = slots[name].tensor, f"The {slots[name].kind} '{name}'"
        if name not in found:
            check_has_values(values_of(tensor), where)
            found[name] = InMemory(values_of(tensor))
        host_dtype(tensor, where)
        found[name] = cast(found[name], tensor.dtype)
    return {
        name: stacked([found[row] for row in stacks[name]]) if name in stacks else found[name]
        for name in stacked_names(names, stacks)
    }


def stacked_names(names: Iterable[str], stacks: Stacks) -> list[str]:
    stacked_as = {row: name for name, rows in stacks.items() for row in rows}
    return [*dict.fromkeys(stacked_as.get(name, name) for name in names)]


def to_arrays(
    sources: Mapping[str, Source], sharding: Any, may_replicate: Collection[str] = ()
) -> dict[str, jax.Array]:
    """The weights in `may_replicate` go whole to each device, if their sharding does not fit."""
    places = {n: _sharding_of(sharding, n, x, n in may_replicate) for n, x in sources.items()}
    # The largest go first, while there is most room.
    order = sorted(sources, key=lambda name: -math.prod(sources[name].shape))
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"), clean_thread_state():
        arrays = {name: _array(sources[name], places[name], f"'{name}'") for name in order}
    return {name: arrays[name] for name in sources}


def trainable_weights(own: dict[str, torch.Tensor], stacks: Stacks) -> dict[str, torch.Tensor]:
    for name, rows in stacks.items():
        if len({own[row].requires_grad for row in rows if row in own}) > 1:
            raise InvalidValueError(
                f"'{name}' is frozen in some layers and not in others, but is one array for all of "
                "them. Take all of it, and mask its gradient."
            )
    return {name: tensor for name, tensor in own.items() if tensor.requires_grad}


def _array(source: Source, sharding: Any, where: str) -> jax.Array:
    """Waits for each transfer, so that its copy on the host can go before the next is read."""

    def part(index: Index) -> np.ndarray:
        shape = [len(range(size)[x]) for size, x in zip(source.shape, index, strict=True)]
        target = torch.empty(shape, dtype=source.dtype, device="cpu")
        source.read_into(target, index)
        return host_view(target, where)

    if sharding is None:
        # By way of the host, which is what leaves an array committed to no device.
        return jnp.array(part(whole(source.shape))).block_until_ready()
    # On a CPU the first transfer shares NumPy's memory, and only XLA's own can be donated.
    shards = sharding.addressable_devices_indices_map(source.shape).items()
    arrays = [
        jax.device_put(jax.device_put(part(i), to), to, may_alias=False).block_until_ready()
        for to, i in shards
    ]
    dtype = _struct(source).dtype
    return jax.make_array_from_single_device_arrays(source.shape, sharding, arrays, dtype=dtype)


def _struct(source: Source) -> jax.ShapeDtypeStruct:
    dtype = jnp.dtype(str(source.dtype).removeprefix("torch."))
    return jax.ShapeDtypeStruct(source.shape, jax.dtypes.canonicalize_dtype(dtype))


def _sharding_of(rule: Any, name: str, source: Source, may_replicate: bool) -> Any:
    if rule is None:
        return None
    struct = _struct(source)
    found = rule(name, struct) if callable(rule) else rule
    if not isinstance(found, jax.sharding.Sharding):
        raise InvalidTypeError(
            f"sharding gives {found!r} for '{name}'. Give a jax.sharding.Sharding, such as "
            "jax.NamedSharding(mesh, spec), or a function from a name and a struct to one."
        )
    try:
        found.shard_shape(struct.shape)
    except (ValueError, IndexError, AssertionError) as error:
        if may_replicate and isinstance(found, jax.NamedSharding):
            return jax.NamedSharding(found.mesh, jax.P())
        raise InvalidValueError(
            f"'{name}' has shape {struct.shape}, which its sharding does not fit ({error}). Pass "
            "sharding=lambda name, struct: ... to choose one for each weight."
        ) from error
    return found


def write_weights(
    module: nn.Module, stacks: Stacks, given: Mapping[str, Mapping[str, Any]], function: str
) -> None:
    """`given` has the values of each kind. It writes all of them, or none."""
    updates = []
    for kind, values in given.items():
        weights.check_mapping(values, kind, function)
        weights.check_against(module, kind, values, function, stacks)
        own = weights.named(module, kind)
        for name, value in values.items():
            tensor = as_tensor(value, f"The {kind} {name!r}")
            rows = zip(stacks[name], tensor, strict=True) if name in stacks else [(name, tensor)]
            updates += [(own[row], part) for row, part in rows]
    wait_for_pending_calls()
    made, written = {}, {id(tensor) for tensor, _ in updates}
    with torch.no_grad():
        while updates:
            tensor, value = updates.pop(0)
            if tensor.is_meta:
                made[id(tensor)] = _in_place_of(tensor, value)
            else:
                tensor.copy_(value)
    for slot in list(weights.slots(module)):
        if id(slot.tensor) in made:
            slot.table[slot.attribute] = made[id(slot.tensor)]
        elif made and values_of(slot.tensor) is not slot.tensor:
            slot.table[slot.attribute] = _in_place_of(slot.tensor, values_of(slot.tensor))
    # Changes no value, but runs the hooks in which a module clears what it has cached. It counts as
    # a write, so it leaves out the other weights, which compiled callers may still be reading.
    state = module.state_dict(keep_vars=True)
    for name in [name for name, value in state.items() if id(value) not in written]:
        del state[name]
    module.load_state_dict(state, strict=False)


def _in_place_of(meta: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty_like(meta, device="cpu").copy_(value)
    return nn.Parameter(tensor, meta.requires_grad) if isinstance(meta, nn.Parameter) else tensor


def as_tensor(array: Any, where: str) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if isinstance(array, jax.core.Tracer):
        raise InvalidTypeError(
            f"{where} is a tracer. Call f.load outside jax.jit, jax.grad and jax.vmap."
        )
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        array = multihost_utils.process_allgather(array, tiled=True)
    host = np.array(array, order="C")
    dtype = getattr(torch, host.dtype.name)
    if not host.size:
        return torch.empty(host.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(host.reshape(-1).view(np.uint8)).view(dtype).reshape(host.shape)
