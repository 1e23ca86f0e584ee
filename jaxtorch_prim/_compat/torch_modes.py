"""Torch's dispatch modes, and the thread-local state that changes what an operator does."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from jaxtorch_prim._compat.lookup import optional, required
from jaxtorch_prim._compat.torch_tensors import FakeTensor

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = required("torch.utils._python_dispatch:TorchDispatchMode")

_without_transforms = required("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
_without_subclass_functions = required("torch._C:DisableTorchFunctionSubclass")
_push_dispatch_mode = required("torch._C:_push_on_torch_dispatch_stack")
_pop_dispatch_mode = required("torch._C:_pop_torch_dispatch_stack")
_push_function_mode = required("torch._C:_push_on_torch_function_stack")
_pop_function_mode = required("torch._C:_pop_torch_function_stack")
_included_keys = required("torch._C:_dispatch_tls_local_include_set")
_excluded_keys = required("torch._C:_dispatch_tls_local_exclude_set")
_with_keys = required("torch._C:_ForceDispatchKeyGuard")
_saved_tensor_hooks = required("torch._C._autograd:_top_saved_tensors_default_hooks")
_push_saved_tensor_hooks = required("torch._C._autograd:_push_saved_tensors_default_hooks")
_pop_saved_tensor_hooks = required("torch._C._autograd:_pop_saved_tensors_default_hooks")


def function_interceptor(handler: Callable[..., Any]) -> type[FakeTensor]:
    """Returns a class for fake tensors, whose torch functions go to `handler(func, args, kwargs)`.

    A function mode would do that for all tensors, and so turn off torch.nn's fused paths.
    """

    def hook(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1:  # A subclass of the user's has its own say.
            return NotImplemented
        with _without_subclass_functions():
            return handler(function, args, kwargs or {})

    return type("FakeTensor", (FakeTensor,), {"__torch_function__": classmethod(hook)})


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that is safe on many threads: the base class also sets process-wide flags."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping costs microseconds an operator, and Dynamo stays out under a mode anyway.
        return False

    def __enter__(self) -> Any:
        _push_dispatch_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_dispatch_mode(None)


class Observer(DispatchMode):
    """A mode that changes no result, and so stays on in `clean_thread_state`."""


_LAZY_KEYS = (
    required("torch._C:DispatchKeySet")(required("torch._C:DispatchKey.Conjugate"))
    .add(required("torch._C:DispatchKey.Negative"))
    .add(required("torch._C:DispatchKey.ZeroTensor"))
)


def call_from_mode(op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator for real, from inside a dispatch mode.

    Torch turns lazy conjugation off in there, so kernels that use `.mH` inside would be wrong.
    """
    with _with_keys(_included_keys(), _excluded_keys() - _LAZY_KEYS):
        return op(*args, **kwargs)


no_dispatch_modes = required("torch.utils._python_dispatch:_disable_current_modes")

_autocast_enabled = optional("torch._C:_is_any_autocast_enabled") or (
    lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
)
_dispatch_modes = required("torch._C:_len_torch_dispatch_stack")
_function_modes = required("torch._C:_len_torch_function_stack")
_transforms_active = required("torch._C:_are_functorch_transforms_active")
# Each tells whether this thread is inside something that changes what an ATen operator does.
AMBIENT_PROBES = (
    _autocast_enabled,
    _dispatch_modes,
    _function_modes,
    _transforms_active,
    torch.is_inference_mode_enabled,
)


@contextlib.contextmanager
def clean_thread_state() -> Iterator[None]:
    """Gives torch a new thread's state, except that autograd stays on this thread."""
    with contextlib.ExitStack() as stack:
        if _transforms_active():
            stack.enter_context(_without_transforms())
        if _dispatch_modes():
            for mode in stack.enter_context(no_dispatch_modes())[::-1]:
                if isinstance(mode, Observer):
                    stack.enter_context(mode)
        while _function_modes():
            stack.callback(_push_function_mode, _pop_function_mode())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        while hooks := _saved_tensor_hooks(True):
            _pop_saved_tensor_hooks()
            stack.callback(_push_saved_tensor_hooks, *hooks)
        for device_type, default in (("cpu", torch.bfloat16), ("cuda", torch.float16)):
            dtype = torch.get_autocast_dtype(device_type)
            stack.callback(torch.set_autocast_dtype, device_type, dtype)
            torch.set_autocast_dtype(device_type, default)
            was_enabled = torch.is_autocast_enabled(device_type)
            stack.callback(torch.set_autocast_enabled, device_type, was_enabled)
            torch.set_autocast_enabled(device_type, False)
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


class _Uncompiled:
    """Runs `torch.compile`d code as plain Python, while any thread is inside.

    Dynamo would do so anyway under a dispatch mode, but would then never compile that code again.
    Its stance is process-wide, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stance = contextlib.ExitStack()
        self._is_set = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._is_set and "torch._dynamo" in sys.modules:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
                self._is_set = True
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._is_set = False
                self._stance.close()


uncompiled = _Uncompiled()


def new_leaf(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Returns an alias with this flag, even inside `torch.vmap`, which forbids setting it."""
    if not _transforms_active():
        return tensor.detach().requires_grad_(requires_grad)
    with _without_transforms():
        return new_leaf(tensor, requires_grad)
