"""Tensors with a layout and no memory: torch's `FakeTensor`, and a subclass that is quick to make.

A `FakeTensor` wraps a meta tensor, and asks Python for its device several times in each operator.
The subclass is a plain wrapper, as `DTensor` is, so C++ answers those questions itself.
"""

import contextlib
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.lookup import require_attributes, required
from jaxtorch_prim._compat.torch_tensors import FakeTensor, holds_own_memory

_FakeTensorMode = required("torch._subclasses.fake_tensor:FakeTensorMode")
require_attributes(_FakeTensorMode, "_allow_unsafe_data_ptr_access", "shape_env")
require_attributes(_FakeTensorMode, "allow_fallback_kernels")
NoFakeKernel = required("torch._subclasses.fake_tensor:UnsupportedOperatorException")
require_attributes(FakeTensor, "fake_device")
_make_wrapper = required("torch:Tensor._make_wrapper_subclass")
_forbid_data_pointer = required("torch._C:_set_throw_on_mutable_data_ptr")
_set_storage = required("torch:_functionalize_unsafe_set")
_set_conj, _set_neg = required("torch._C:_set_conj"), required("torch._C:_set_neg")
_without_python_dispatch = required("torch._C:_DisableTorchDispatch")
_without_subclass_functions = required("torch._C:DisableTorchFunctionSubclass")
_use_meta_kernels = required("torch._C:_set_meta_in_tls_dispatch_include")
_ZERO_KEYS = required("torch._C:DispatchKeySet")(required("torch._C:DispatchKey.ZeroTensor"))


class _ThreadState(threading.local):
    mode: Any = None


_thread = _ThreadState()


def _own_mode() -> Any:
    """Returns this thread's mode. A new one takes a millisecond, and none is safe to share."""
    if _thread.mode is None:
        _thread.mode = _FakeTensorMode()
        # Otherwise a raw kernel launch would get a null pointer, and vanish from the graph.
        _thread.mode._allow_unsafe_data_ptr_access = False
        # That cache would keep the GPU that "cuda" meant the first time.
        _thread.mode.cache_enabled = False
    return _thread.mode


@contextlib.contextmanager
def fake_mode_for(symbols: Sequence[Any]) -> Iterator[Any]:
    """Yields a fake mode, not yet entered, that can compute with these symbolic sizes."""
    mode = _own_mode()
    outer, mode.shape_env = mode.shape_env, symbols[0].node.shape_env if symbols else None
    try:
        yield mode
    finally:
        mode.shape_env = outer


@contextlib.contextmanager
def without_real_kernels(mode: Any) -> Iterator[None]:
    """Has the mode raise `NoFakeKernel` where it would run an operator's real kernel on zeros."""
    allowed, mode.allow_fallback_kernels = mode.allow_fallback_kernels, False
    try:
        yield
    finally:
        mode.allow_fallback_kernels = allowed


def fake_device(tensor: torch.Tensor) -> torch.device:
    """Returns the device that a tensor claims to be on. Inside a fake kernel, `device` is meta."""
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


def new_fake(mode: Any, like: Any) -> torch.Tensor:
    """Returns one of torch's own fake tensors, of this `TensorType` and with a new storage."""
    with _without_python_dispatch():
        size = like.storage_bytes // like.dtype.itemsize
        whole = torch.empty(size, dtype=like.dtype, device="meta")
        view = whole.as_strided(like.shape, like.strides, like.offset)
        fake = FakeTensor(mode, view, like.device)
    _set_conj(fake, like.is_conj)
    _set_neg(fake, like.is_neg)
    return fake


class WrapperFake(FakeTensor):
    """It is a `FakeTensor` to libraries, which then skip the checks that would read its values."""

    __slots__ = ()
    constant = real_tensor = pytype = dispatch_keys = None
    fake_device = torch.Tensor.device
    fake_mode = property(lambda _: _own_mode())


# `FakeTensor` overrides these to hide its meta tensor, which this class does not have.
for _name in vars(FakeTensor).keys() - {"tolist"}:
    if not _name.startswith("__") and hasattr(torch.Tensor, _name):
        setattr(WrapperFake, _name, getattr(torch.Tensor, _name))


def new_wrapper(cls: type[WrapperFake], like: Any, base: torch.Tensor | None) -> Any:
    """Returns a tensor of this `TensorType`, in `base`'s storage or else in a new one."""
    if base is not None and base.is_inference() != torch.is_inference_mode_enabled():
        # A view has a version counter only if its base has one.
        with torch.inference_mode(base.is_inference()):
            return new_wrapper(cls, like, base)
    tensor = _make_wrapper(
        cls,
        like.shape,
        like.strides,
        like.offset,
        dtype=like.dtype,
        device=like.device,
        storage_size=like.storage_bytes,
        _extra_dispatch_keys=_ZERO_KEYS if like.is_zero else None,
    )
    if base is None:
        _forbid_data_pointer(tensor)
    else:
        _set_storage(tensor, base)
    if like.is_conj or like.is_neg:
        _set_conj(tensor, like.is_conj)
        _set_neg(tensor, like.is_neg)
    return tensor


def has_null_storage(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor has been given a wrapper's storage."""
    if holds_own_memory(tensor):
        try:
            tensor.untyped_storage().data_ptr()
        except RuntimeError:
            return not tensor._is_zerotensor()
    return False


def set_layout(tensor: WrapperFake, like: Any) -> None:
    """Gives a tensor this `TensorType`'s shape, strides and offset, and grows its storage."""
    arguments = tensor.untyped_storage(), like.offset, like.shape, like.strides
    _use_meta_kernels(True)  # They allocate nothing.
    try:
        with _without_python_dispatch(), _without_subclass_functions():
            torch.ops.aten.set_.source_Storage_storage_offset(tensor, *arguments)
    finally:
        _use_meta_kernels(False)


def function_interceptor(base: type, handler: Callable[..., Any]) -> type:
    """Returns a subclass whose torch functions go to `handler(function, args, kwargs)`.

    A function mode would do that for all tensors, and so turn off torch.nn's fused paths.
    """

    def hook(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1:  # A subclass of the user's has its own say.
            return NotImplemented
        with _without_subclass_functions():
            return handler(function, args, kwargs or {})

    return type(base.__name__, (base,), {"__slots__": (), "__torch_function__": classmethod(hook)})


_BACKEND_SWITCHES = """_get_mkldnn_enabled _get_nnpack_enabled _get_cudnn_enabled
    _get_cudnn_benchmark _get_cudnn_deterministic _get_deterministic_algorithms
    _get_flash_sdp_enabled _get_mem_efficient_sdp_enabled _get_math_sdp_enabled
    _get_cudnn_sdp_enabled _get_linalg_preferred_backend"""
_SETTINGS = [
    torch.get_default_dtype,
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_num_threads,
    *(required(f"torch._C:{name}") for name in _BACKEND_SWITCHES.split()),
]


def kernel_settings() -> Hashable:
    """Returns the settings that choose a kernel, or its results' dtypes and strides."""
    return tuple(map(operator.call, _SETTINGS))


def new_plain_wrapper(cls: type, shape: Any, strides: Any, offset: int, dtype: torch.dtype) -> Any:
    """Returns a CPU tensor of a subclass that has no memory, and whose data C++ cannot read."""
    tensor = _make_wrapper(cls, shape, strides, offset, dtype=dtype, device="cpu")
    _forbid_data_pointer(tensor)
    return tensor
