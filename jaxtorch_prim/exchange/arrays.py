"""Shares arrays between JAX and torch through DLPack."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import torch

from jaxtorch_prim import _native as native
from jaxtorch_prim._compat.exchange import (
    fx_is_tracing,
    hidden_from_dynamo,
    import_host_capsule,
    is_legacy_batched,
)
from jaxtorch_prim._compat.torch_tensors import holds_own_memory, is_zero_tensor
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError, SetupError
from jaxtorch_prim.exchange import lifetimes
from jaxtorch_prim.exchange.dtypes import shared_dtype_name
from jaxtorch_prim.exchange.narrowing import jax_dtype_name, narrow_tensor
from jaxtorch_prim.kernels.copy import copy_into
from jaxtorch_prim.pytrees.structure import as_pytree, is_tensor_or_array

# What XLA requires of a buffer's address, in bytes. Torch's allocators give at least this.
_ALIGNMENT = {"cpu": 64, "cuda": 16}


@hidden_from_dynamo
def to_torch(tree: Any, *, copy: bool | None = None) -> Any:
    """Replaces each JAX array in a pytree with a torch tensor on the same device.

    ```python
    assert to_torch({"x": jnp.ones(3)})["x"].sum() == 3
    ```

    Args:
        tree: Any pytree. Leaves that are not JAX arrays are returned as they are.
        copy: `None` and `False` share memory, which a JAX array always can. Writing to a shared
            tensor changes the array, so pass `True` for tensors that torch will modify.

    Raises:
        InvalidTypeError: An array is a tracer, a random key, or of a dtype that torch lacks.
        InvalidValueError: An array is on several devices.
    """
    _check_copy(copy)
    leaves, names, structure = _flatten(tree)
    positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
    tensors = arrays_to_torch(
        [leaves[i] for i in positions],
        [names[i] for i in positions],
        copy,
        may_be_donated=bool(copy),
    )
    return structure.unflatten(replaced(leaves, positions, tensors))


@hidden_from_dynamo
def to_jax(tree: Any, *, copy: bool | None = None) -> Any:
    """Replaces each torch tensor in a pytree with a JAX array on the same device.

    ```python
    assert to_jax(torch.arange(3)).dtype == jnp.int32
    ```

    Args:
        tree: Any pytree, or objects that hold tensors, whose classes become JAX pytrees. Leaves
            that are not tensors are returned as they are.
        copy: `None` shares memory where it can, `False` always shares, and `True` copies. Pass
            `True` for tensors that torch will modify afterwards.

    Raises:
        InvalidTypeError: A tensor is sparse or nested, is inside `torch.vmap` or `torch.func`, or
            is a 64-bit float while x64 is off.
        InvalidValueError: `copy` is `False`, and a tensor cannot be shared.
        IntegerOverflowError: x64 is off, and a value does not fit in 32 bits.
    """
    _check_copy(copy)
    leaves, names, structure = _flatten(tree)
    positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    arrays = tensors_to_jax([leaves[i] for i in positions], [names[i] for i in positions], copy)
    return structure.unflatten(replaced(leaves, positions, arrays))


def replaced(values: Sequence[Any], positions: Iterable[int], new: Iterable[Any]) -> list[Any]:
    """A copy of `values` with `new` at `positions`."""
    result = list(values)
    for position, value in zip(positions, new, strict=True):
        result[position] = value
    return result


def _check_copy(copy: object) -> None:
    if copy is not None and not isinstance(copy, bool):
        raise InvalidTypeError(f"copy must be None, False or True, and got {copy!r}.")


def _flatten(tree: Any) -> tuple[list[Any], list[str], Any]:
    if not is_tensor_or_array(tree):
        tree = as_pytree(tree, is_tensor_or_array)
    pairs, structure = jax.tree.flatten_with_path(tree)
    names = [f"tree{jax.tree_util.keystr(path)}" if path else "The argument" for path, _ in pairs]
    return [leaf for _, leaf in pairs], names, structure


def arrays_to_torch(
    arrays: Sequence[jax.Array],
    names: Sequence[str],
    copy: bool | None,
    may_be_donated: bool = False,
) -> list[torch.Tensor]:
    """`to_torch` on a flat list. `names` are for error messages."""
    lifetimes.release_finished()
    tensors = [
        _share_with_torch(*named, may_be_donated) for named in zip(arrays, names, strict=True)
    ]
    return _dense_copies(tensors) if copy else tensors


def _share_with_torch(array: jax.Array, where: str, may_be_donated: bool) -> torch.Tensor:
    if isinstance(array, jax.core.Tracer):
        raise InvalidTypeError(
            f"{where} is a JAX tracer, which has no memory to share. Call to_torch outside jit, "
            "grad and vmap, or wrap the torch code with make_primitive to run it inside them."
        )
    if array.is_deleted():
        raise InvalidValueError(
            f"{where} has been deleted or donated. Convert it before that happens."
        )
    shared_dtype_name(array.dtype, where)
    if (devices := array.sharding.num_devices) > 1:
        raise InvalidValueError(
            f"{where} is sharded or replicated over {devices} devices, and a tensor lives on one. "
            "Gather it with `jax.device_put(x, jax.devices()[0])`, or convert each "
            "`shard.data` in `x.addressable_shards`."
        )
    if array.sharding.memory_kind == "pinned_host":
        # Without a stream to order, JAX waits until the values are there.
        return torch.from_dlpack(native.guard_deleter(array.__dlpack__()))
    if may_be_donated and next(iter(array.devices())).platform == "gpu":
        # A loan lasts until a later exchange, and until then XLA would refuse to donate the array.
        with jax.ensure_compile_time_eval():
            array = jax.device_put(array, may_alias=False)
    # On CUDA this makes torch's current stream wait for the array. On CPU it blocks.
    tensor = torch.from_dlpack(array)
    if not tensor.is_cuda:
        return tensor
    stream = torch.cuda.current_stream(tensor.device)
    return lifetimes.lend(tensor, lifetimes.fences_on_torch_stream(stream))


def tensors_to_jax(
    tensors: Sequence[torch.Tensor], names: Sequence[str], copy: bool | None
) -> list[jax.Array]:
    """`to_jax` on a flat list. `names` are for error messages."""
    lifetimes.release_finished()
    ready = []
    to_copy = []
    for position, (tensor, where) in enumerate(zip(tensors, names, strict=True)):
        _check_tensor(tensor, where)
        tensor = tensor.detach()
        dtype = jax_dtype_name(tensor.dtype, where)
        narrows = getattr(torch, dtype) != tensor.dtype
        obstacle = f"JAX needs it as {dtype} while x64 is off" if narrows else _obstacle(tensor)
        if obstacle and copy is False:
            raise InvalidValueError(
                f"{where} cannot be shared with JAX, because {obstacle}. "
                "Pass copy=None to copy where needed."
            )
        if narrows:
            tensor = narrow_tensor(tensor, dtype, where)
        elif obstacle or copy:
            to_copy.append(position)
        ready.append(tensor)
    # Torch makes the copies. JAX would make them later, after torch may have written again.
    copies = _dense_copies([ready[position] for position in to_copy])
    return [_share_with_jax(tensor) for tensor in replaced(ready, to_copy, copies)]


def _check_tensor(tensor: torch.Tensor, where: str) -> None:
    """Raises unless the tensor has values in memory that JAX can reach."""
    check_layout(tensor, where)
    if is_legacy_batched(tensor):
        raise InvalidTypeError(
            "JAX cannot run under `vectorize=True` or `is_grads_batched=True`. "
            "Use torch.func.jacrev or torch.vmap instead."
        )
    if fx_is_tracing():
        raise InvalidTypeError(
            f"{where} is being traced by make_fx or torch.export, which would record JAX's result "
            "as a constant. Call JAX outside the traced code."
        )
    if not holds_own_memory(tensor):
        raise InvalidTypeError(
            f"{where} has no memory of its own: it is a fake tensor, a wrapper subclass, or inside "
            "a torch transform. Pass a plain tensor. To run JAX code inside torch.vmap or "
            "torch.func, use make_torch_function."
        )
    if tensor.device.type not in _ALIGNMENT:
        raise InvalidValueError(
            f"{where} is on {tensor.device}. Move it to the CPU or a CUDA device."
        )


def check_layout(tensor: torch.Tensor, where: str) -> None:
    if tensor.is_nested:
        raise InvalidTypeError(f"{where} is a nested tensor. Pad it with `.to_padded_tensor(0)`.")
    if tensor.layout != torch.strided:
        raise InvalidTypeError(
            f"{where} has layout {tensor.layout}. Convert it with `.to_dense()`."
        )


def _obstacle(tensor: torch.Tensor) -> str | None:
    """Why JAX cannot use the tensor's memory as it is."""
    if tensor.numel() == 0:
        return None
    if tensor.is_conj() or tensor.is_neg():
        return "it is a lazily conjugated or negated view"
    if is_zero_tensor(tensor):
        return "it is a ZeroTensor, which has no memory"
    if not (tensor.is_contiguous() or _is_dense_permutation(tensor)):
        return f"its strides {tensor.stride()} leave gaps or repeat elements"
    if tensor.data_ptr() % (alignment := _ALIGNMENT[tensor.device.type]):
        return f"its address is not a multiple of {alignment} bytes"
    return None


def _is_dense_permutation(tensor: torch.Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _dense_copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    copies = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in tensors]
    by_device = defaultdict(list)
    for position, tensor in enumerate(tensors):
        by_device[tensor.device].append(position)
    for positions in by_device.values():
        copy_into([tensors[i] for i in positions], [copies[i] for i in positions])
    return copies


def _share_with_jax(tensor: torch.Tensor) -> jax.Array:
    if tensor.numel() == 0:
        # An empty view can carry any address, strides and bits.
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if not tensor.is_cuda:
        return import_host_capsule(native.guard_deleter(torch.utils.dlpack.to_dlpack(tensor)))
    index = tensor.get_device()
    try:
        fences = lifetimes.fences_on_jax_device("cuda", index)
    except RuntimeError as error:
        raise SetupError(
            f"A tensor is on {tensor.device}, and JAX has no CUDA backend. Install JAX with CUDA "
            "support, or move the tensor with `.cpu()`."
        ) from error
    # Torch exports only from the current device, and has JAX wait for its current stream.
    with torch.cuda.device(index):
        return jax.dlpack.from_dlpack(_Guarded(lifetimes.lend(tensor, fences)), copy=False)


class _Guarded:
    """A tensor's DLPack protocol, with a deleter that XLA's threads may call while Python exits."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack_device__(self) -> tuple[Any, int]:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, stream: Any = None, **_: Any) -> Any:
        return native.guard_deleter(self._tensor.__dlpack__(stream=stream))
