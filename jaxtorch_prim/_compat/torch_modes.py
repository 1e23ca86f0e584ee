"""Torch's dispatch modes, and the thread-local state that changes what an operator does."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from jaxtorch_prim._compat.lookup import optional, required

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = required("torch.utils._python_dispatch:TorchDispatchMode")

_without_transforms = required("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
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


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that is safe on many threads: the base class also sets process-wide flags."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        """The base class only prepares to set those flags."""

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
active_dispatch_modes = required("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")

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


_set_grad_enabled = required("torch._C:_set_grad_enabled")
_is_multithreading = required("torch._C:_is_multithreading_enabled")
_set_multithreading = required("torch._C:_set_multithreading_enabled")
_NO_AUTOCAST = False, torch.bfloat16, False, torch.float16


class clean_thread_state:
    """Gives torch a new thread's state, except that autograd stays on this thread."""

    __slots__ = "_ambient", "_autocast", "_flags"

    def __enter__(self) -> None:
        is_inside = (
            _transforms_active()
            or _dispatch_modes()
            or _function_modes()
            or torch.is_inference_mode_enabled()
            or _saved_tensor_hooks(True)
        )
        self._ambient = _leave_ambient_modes() if is_inside else None
        self._autocast = _exchange_autocast(_NO_AUTOCAST)
        self._flags = torch.is_grad_enabled(), _is_multithreading()
        _set_grad_enabled(True)
        _set_multithreading(False)

    def __exit__(self, *exception: object) -> None:
        _set_grad_enabled(self._flags[0])
        _set_multithreading(self._flags[1])
        _exchange_autocast(self._autocast)
        if self._ambient is not None:
            self._ambient.close()


def _exchange_autocast(new: tuple[Any, ...]) -> tuple[Any, ...]:
    is_on, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    old = is_on("cpu"), dtype("cpu"), is_on("cuda"), dtype("cuda")
    if old != new:
        for device_type, (enabled, precision) in (("cpu", new[:2]), ("cuda", new[2:])):
            torch.set_autocast_enabled(device_type, enabled)
            torch.set_autocast_dtype(device_type, precision)
    return old


def _leave_ambient_modes() -> contextlib.ExitStack:
    """Returns the stack that puts them back when it is closed."""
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
        return stack.pop_all()


class _Uncompiled:
    """Runs `torch.compile`d code as plain Python, while any thread is inside.

    Dynamo would do so anyway under a dispatch mode, but would then never compile that code again.
    Its stance is process-wide, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stance: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if self._stance is None and "torch._dynamo" in sys.modules:
                self._stance = torch.compiler.set_stance("force_eager")
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._stance is not None:
                stance, self._stance = self._stance, None
                stance.__exit__(None, None, None)


uncompiled = _Uncompiled()


_set_vmap_warnings = optional("torch._C._functorch:_set_vmap_fallback_warning_enabled")


class _QuietVmap:
    """Keeps `torch.vmap` from asking the user to report each operator that it loops over.

    The switch is process-wide, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *exception: object) -> None:
        self._count(-1)

    def _count(self, step: int) -> None:
        with self._lock:
            self._users += step
            if _set_vmap_warnings:
                _set_vmap_warnings(not self._users)


quiet_vmap = _QuietVmap()


def new_leaf(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Returns an alias with this flag, even inside `torch.vmap`, which forbids setting it."""
    if not _transforms_active():
        return tensor.detach().requires_grad_(requires_grad)
    with _without_transforms():
        return new_leaf(tensor, requires_grad)


def has_dispatch_modes() -> bool:
    return _dispatch_modes() > 0
