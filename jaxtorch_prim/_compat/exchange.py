"""The private names that exchanging arrays needs."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
import torch

from jaxtorch_prim._compat.lookup import optional, require_attributes, required, works

F = TypeVar("F", bound=Callable[..., Any])

require_attributes(torch.Tensor, "__dlpack_c_exchange_api__")
# True inside the vmap that predates `torch.vmap`, which ignores a Function's own rule.
is_legacy_batched = required("torch._C._functorch:is_legacy_batchedtensor")
_dispatch_mode = required("torch._C:_get_dispatch_mode")
_FX_MODE = required("torch._C:_TorchDispatchModeKey.PROXY")
_mode_stack = required("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
_TORCH_PYTREE_NODES = required("torch.utils._pytree:SUPPORTED_NODES")
_ArrayImpl = optional("jax._src.array:ArrayImpl")
_array_to_capsule = optional("jax._src.lib:_jax.buffer_to_dlpack_managed_tensor")
_put = optional("jax._src.lib:_jax.batched_device_put")
_aval = functools.lru_cache(maxsize=256)(jax.core.ShapedArray)
_capsule_to_array = optional("jax._src.lib:_jax.dlpack_managed_tensor_to_buffer")


def torch_pytree_node(kind: type) -> Any:
    """Returns the `flatten_fn` and `unflatten_fn` that torch has for this class, or None."""
    return _TORCH_PYTREE_NODES.get(kind)


def import_host_capsule(capsule: Any) -> jax.Array:
    """Shares a dense, aligned CPU tensor with JAX."""
    if _imports_directly():
        return _import_directly(capsule)
    return jax.dlpack.from_dlpack(_HostCapsule(capsule), copy=False)


def _import_directly(capsule: Any) -> jax.Array:
    """`jax.dlpack.from_dlpack` takes several times as long."""
    return _capsule_to_array(capsule, jax.local_devices(backend="cpu")[0], None, False)


def export_host_capsule(array: jax.Array) -> Any:
    """Waits for a CPU array, and shares its memory. `__dlpack__` takes three times as long."""
    return _array_to_capsule(array) if _array_to_capsule else array.__dlpack__()


def host_putter(device: Any, is_committed: bool) -> Callable[[np.ndarray], jax.Array]:
    """Returns a function that copies a NumPy array to one of JAX's CPU devices at once."""

    def put_publicly(array: np.ndarray) -> jax.Array:
        with jax.default_device(device):
            return jax.device_put(array.copy(), device if is_committed else None)

    def quick_putter() -> Callable[[np.ndarray], jax.Array] | None:
        """`jax.device_put` takes ten times as long."""
        sharding, devices = put_publicly(np.zeros((), np.int8)).sharding, [device]
        options = {"committed": is_committed, "force_copy": True, "enable_x64": True}

        def put(array: np.ndarray) -> jax.Array:
            return _put(_aval(array.shape, array.dtype), sharding, [array], devices, **options)

        source = np.arange(1024, dtype=np.int32)
        result = put(source)
        source[:] = 0
        return put if result.tolist()[1:3] == [1, 2] else None

    return works("quick copies to JAX", quick_putter) or put_publicly


def uncommitted(array: jax.Array) -> jax.Array:
    """Returns an array on the default device as one that JAX is free to move to another."""
    if _can_rewrap():
        return _rewrapped(array)
    return jax.device_put(np.asarray(array))


def _rewrapped(array: jax.Array) -> jax.Array:
    return _ArrayImpl(array.aval, array.sharding, [array], committed=False, _skip_checks=True)


@functools.cache
def _can_rewrap() -> bool:
    def probe() -> bool:
        array = _rewrapped(jax.device_put(np.int32([1, 2]), jax.local_devices()[0]))
        return not array.committed and array.tolist() == [1, 2]

    return bool(works("uncommitted results", probe))


@functools.cache
def _imports_directly() -> bool:
    def probe() -> bool:
        tensor = torch.arange(3, dtype=torch.int32, device="cpu")
        return np.array_equal(_import_directly(torch.to_dlpack(tensor)), [0, 1, 2])

    return bool(works("direct DLPack import", probe))


class _HostCapsule:
    """Calls pinned memory the CPU's too. JAX would ask its CUDA backend, which may be absent."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def dispatch_modes() -> list[Any]:
    return _mode_stack()


def fx_is_tracing() -> bool:
    return _dispatch_mode(_FX_MODE) is not None


def hidden_from_dynamo(fn: F) -> F:
    """`torch.compiler.disable`, without the seconds that importing Dynamo takes."""
    disabled = None

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if "torch._dynamo" not in sys.modules:
            return fn(*args, **kwargs)
        disabled = disabled or torch.compiler.disable(fn)
        return disabled(*args, **kwargs)

    return cast(F, wrapper)
