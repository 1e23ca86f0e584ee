"""Moves a direct call's arrays to torch, and its results back to where JAX would have put them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from jaxtorch_prim._compat.exchange import export_host_capsule, host_putter, uncommitted
from jaxtorch_prim.exchange.arrays import arrays_to_torch, tensors_to_jax
from jaxtorch_prim.exchange.operands import copy_to_host

_CPU = torch.device("cpu")


class OneDevice(NamedTuple):
    """The device that a call runs on."""

    jax_device: Any
    device: torch.device
    # Whether an operand is committed to it, as the results then are.
    is_committed: bool
    # Whether JAX has only the CPU, where the operands that are not committed must then be.
    is_all_cpu: bool
    # None on a GPU.
    put_on_cpu: Callable[[np.ndarray], jax.Array] | None

    @staticmethod
    def of(operands: Sequence[Any]) -> "OneDevice | None":
        """Returns None for a call that is sharded, or that JAX has to look after in another way."""
        config: Any = jax.config
        is_debugging = config.jax_debug_nans or config.jax_debug_infs
        if is_debugging or not jax.sharding.get_abstract_mesh().empty:
            return None
        committed = {x.sharding for x in operands if getattr(x, "committed", False)}
        if not committed:
            return _default(config.jax_default_device)
        return _committed_to(committed.pop()) if len(committed) == 1 else None

    def tensors(self, operands: Sequence[Any]) -> list[torch.Tensor]:
        """Shares the arrays' memory."""
        arrays = [x if hasattr(x, "committed") else self._put(x) for x in operands]
        if self.is_all_cpu and not any(array.is_deleted() for array in arrays):
            return [torch.from_dlpack(export_host_capsule(array)) for array in arrays]
        tensors = arrays_to_torch(arrays, ["An operand"] * len(arrays), None)
        return [t if t.device == self.device else t.to(self.device) for t in tensors]

    def _put(self, array: Any) -> jax.Array:
        return jax.device_put(array, self.jax_device)

    def arrays(self, results: Sequence[torch.Tensor]) -> list[jax.Array]:
        """Copies the tensors, since the code may have kept them."""
        if self.put_on_cpu:
            return [self.put_on_cpu(_as_numpy(tensor)) for tensor in results]
        moved = [tensor.to(self.device) for tensor in results]
        arrays = tensors_to_jax(moved, ["A result"] * len(moved), copy=True)
        return arrays if self.is_committed else [*map(uncommitted, arrays)]


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # As for bfloat16, a read-only weight or another device.
        return copy_to_host(tensor, "A result")


@functools.lru_cache(maxsize=256)
def _committed_to(sharding: Any) -> OneDevice | None:
    device, *others = sharding.device_set
    is_plain = sharding.memory_kind in (None, device.default_memory().kind)
    if others or isinstance(sharding, jax.NamedSharding) or not is_plain:
        return None
    return _on(device, is_committed=True)


@functools.lru_cache(maxsize=256)
def _default(setting: Any) -> OneDevice | None:
    if setting is None or isinstance(setting, str):
        setting = jax.local_devices(backend=setting)[0]
    return _on(setting, is_committed=False)


def _on(device: Any, *, is_committed: bool) -> OneDevice | None:
    if device.platform == "cpu":
        return OneDevice(
            device,
            _CPU,
            is_committed,
            jax.default_backend() == "cpu",
            host_putter(device, is_committed),
        )
    if device.platform == "gpu" and torch.cuda.is_available():
        return OneDevice(
            device, torch.device("cuda", device.local_hardware_id), is_committed, False, None
        )
    return None
