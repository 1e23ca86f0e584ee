"""The private names that exchanging arrays needs."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import torch
from jax._src import config
from jax._src.lib import _jax

F = TypeVar("F", bound=Callable[..., Any])


def import_host_capsule(capsule: Any) -> jax.Array:
    """Shares a dense, aligned CPU tensor with JAX, whatever its width.

    `jax.dlpack.from_dlpack` takes several times as long, and sends pinned memory to the CUDA
    backend, which may not be installed.
    """
    device = jax.local_devices(backend="cpu")[0]
    return _jax.dlpack_managed_tensor_to_buffer(capsule, device, None, False)


def jit_is_disabled() -> bool:
    return config.disable_jit.value


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Autograd's stand-in for zeros, which has strides but no memory."""
    return tensor._is_zerotensor()


def holds_own_memory(tensor: torch.Tensor) -> bool:
    """False for fake tensors, wrapper subclasses, and tensors inside `torch.func` transforms."""
    return (
        not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and torch._C._has_storage(tensor)
    )


def is_legacy_batched(tensor: torch.Tensor) -> bool:
    """True inside the vmap that predates `torch.vmap`, which ignores a Function's own rule."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def fx_is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def hidden_from_dynamo(fn: F) -> F:
    """`torch.compiler.disable`, without the seconds that importing Dynamo takes."""
    disabled = torch._disable_dynamo(fn)

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else fn)(*args, **kwargs)

    return cast(F, wrapper)
