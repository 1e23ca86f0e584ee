"""Moves weights between a module or checkpoint and JAX, one tensor at a time."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import multihost_utils
from torch import nn

from jaxtorch_prim.checkpoints.files import Checkpoint, Index
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.exchange.operands import check_has_values, host_dtype, host_view
from jaxtorch_prim.modules import weights
from jaxtorch_prim.runtime.handler import wait_for_pending_calls

# For each stacked name, the names in the layers.
Stacks = Mapping[str, Sequence[str]]


def read_weights(
    module: nn.Module, kind: str, stacks: Stacks, path: Any, sharding: Any, trainable: bool = False
) -> dict[str, jax.Array]:
    own = weights.named(module, kind)
    if trainable:
        own = _trainable(own, stacks)
    checkpoint = None if path is None else Checkpoint(path, module, kind, stacks)
    stacked_as = {row: name for name, rows in stacks.items() for row in rows}

    def read_into(target: torch.Tensor, name: str, index: Index) -> None:
        if checkpoint is not None and name in checkpoint:
            checkpoint.read_into(target, name, index)
        else:
            target.copy_(own[name].detach()[index])

    def part(name: str, shape: Sequence[int], dtype: torch.dtype, index: Index) -> np.ndarray:
        ranges = [range(size)[where] for size, where in zip(shape, index, strict=True)]
        target = torch.empty([*map(len, ranges)], dtype=dtype, device="cpu")
        if name in stacks:
            for row, layer in zip(target, ranges[0], strict=True):
                read_into(row, stacks[name][layer], index[1:])
        else:
            read_into(target, name, index)
        return host_view(target, f"The {kind} '{name}'")

    plans = {}
    for row, tensor in own.items():
        if checkpoint is None or row not in checkpoint:
            check_has_values(tensor, f"The {kind} '{row}'")
        if (name := stacked_as.get(row, row)) not in plans:
            shape = (len(stacks[name]), *tensor.shape) if name in stacks else tuple(tensor.shape)
            dtype = jax.dtypes.canonicalize_dtype(host_dtype(tensor, f"The {kind} '{name}'"))
            where = _sharding_of(sharding, name, jax.ShapeDtypeStruct(shape, dtype))
            plans[name] = functools.partial(part, name, shape, tensor.dtype), shape, where
    # The largest go first, while there is most room. Waiting lets each one's host copy go.
    order = sorted(plans, key=lambda name: -math.prod(plans[name][1]))
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        arrays = {name: jax.block_until_ready(_array(*plans[name])) for name in order}
    return {name: arrays[name] for name in plans}


def _trainable(own: dict[str, torch.Tensor], stacks: Stacks) -> dict[str, torch.Tensor]:
    for name, rows in stacks.items():
        if len({own[row].requires_grad for row in rows if row in own}) > 1:
            raise InvalidValueError(
                f"'{name}' is frozen in some layers and not in others, but is one array for all of "
                "them. Take f.params(), and mask its gradient."
            )
    return {name: tensor for name, tensor in own.items() if tensor.requires_grad}


def _array(part: Callable[[Any], np.ndarray], shape: tuple[int, ...], sharding: Any) -> jax.Array:
    if sharding is None:
        # By way of the host, which is what leaves an array committed to no device.
        return jnp.array(part((slice(None),) * len(shape)))
    # On a CPU the first transfer shares NumPy's memory, and only XLA's own can be donated.
    shards = sharding.addressable_devices_indices_map(shape).items()
    arrays = [
        jax.block_until_ready(jax.device_put(jax.device_put(part(i), to), to, may_alias=False))
        for to, i in shards
    ]
    dtype = arrays[0].dtype if arrays else None
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=dtype)


def _sharding_of(rule: Any, name: str, struct: jax.ShapeDtypeStruct) -> Any:
    if rule is None:
        return None
    found = rule(name, struct) if callable(rule) else rule
    if not isinstance(found, jax.sharding.Sharding):
        raise InvalidTypeError(
            f"sharding gives {found!r} for '{name}'. Give a jax.sharding.Sharding, such as "
            "jax.NamedSharding(mesh, spec), or a function from a name and a struct to one."
        )
    try:
        found.shard_shape(struct.shape)
    except (ValueError, IndexError, AssertionError) as error:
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
