"""The parts of torch's dispatcher, tensors and autograd that torch does not export."""

import contextlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload as OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.utils import _python_dispatch

_C: Any = torch._C

# Operators.


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def kernel(op: OpOverload) -> Callable[..., Any]:
    """The operator without its Python wrapper, which costs as much as a small kernel."""
    return op._op


def bindings(name: str) -> list[Callable[..., Any]]:
    """The generated Python functions and methods of this name."""
    owners = (_C._VariableFunctions, _C._nn, _C.TensorBase)
    return [found for owner in owners if callable(found := getattr(owner, name, None))]


def decomposition(op: OpOverload) -> Callable[..., Any]:
    """PyTorch's own definition of an operator in terms of simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table[op]


def has_batching_rule(op: OpOverload) -> bool:
    keys = ("FuncTorchBatched", "FuncTorchBatchedDecomposition")
    return any(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


# Tensors.


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, while they live. 0 if there is no single storage."""
    return _C._storage_id(tensor) if _C._has_storage(tensor) else 0


def state_reader(tensors: Sequence[torch.Tensor]) -> Callable[[], list[int]]:
    """Reads numbers that change when a tensor is written to or gets another storage.

    It runs on every call, so no Python runs for each tensor.
    """
    # Tensors made in inference mode count no writes.
    counted = [tensor for tensor in tensors if not tensor.is_inference()]
    stored = [tensor for tensor in tensors if _C._has_storage(tensor)]
    count, storage = operator.attrgetter("_version"), _C._storage_id
    return lambda: [*map(count, counted), *map(storage, stored)]


def is_view(tensor: torch.Tensor) -> bool:
    """As autograd sees it."""
    return tensor._is_view()


def is_batched(tensor: torch.Tensor) -> bool:
    return _C._functorch.is_batchedtensor(tensor)


def new_leaf(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """An alias with this flag, even inside `torch.vmap`, which forbids setting it."""
    if not _transforms_active():
        return tensor.detach().requires_grad_(requires_grad)
    with temporarily_clear_interpreter_stack():
        return new_leaf(tensor, requires_grad)


def unbatched(tensor: torch.Tensor) -> torch.Tensor:
    """All rows of a tensor that `torch.vmap` shows one row of."""
    while is_batched(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true."""
    vars(tensor)["_is_param"] = True


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def can_revoke_storage() -> bool:
    # Torch 2.11 lacks the first, and the second is in CUDA builds only.
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_") or hasattr(
        _C, "_set_storage_data_ptr_access_error_msg"
    )


def _lone_handle_references() -> int:
    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage)


_LONE_HANDLE = _lone_handle_references()


def revoke_if_shared(tensor: torch.Tensor, message: str) -> None:
    """Cuts a tensor's storage off from borrowed memory, if any other tensor holds it.

    Those tensors keep their values, or raise `message` when read, by the version of torch.
    """
    storage = tensor.untyped_storage()
    # One count is the tensor's, and one is this handle's.
    # The code may also have kept the handle itself, which torch hands out only once.
    if _C._storage_Use_Count(storage._cdata) <= 2 and sys.getrefcount(storage) <= _LONE_HANDLE:
        return
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(storage.clone())
    else:
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


# Fake tensors.

DATA_DEPENDENT_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


def new_fake_mode() -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode()
    # Otherwise a raw kernel launch would get a null pointer, and vanish from the graph.
    mode._allow_unsafe_data_ptr_access = False
    return mode


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """Keeps torch from logging failures that the caller reports or recovers from."""
    was_disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        yield
    finally:
        fake_tensor.log.disabled = was_disabled


def with_lazy_bits_of(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    _C._set_conj(tensor, model.is_conj())
    _C._set_neg(tensor, model.is_neg())
    return tensor


# Modes and thread-local state.


def intercept_functions(tensor: torch.Tensor, handler: Callable[..., Any]) -> None:
    """Sends each torch function that gets this tensor to `handler(function, args, kwargs)`.

    A function mode would do that for all tensors, and so turn off torch.nn's fused paths.
    """

    def hook(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1:  # A subclass of the user's has its own say.
            return NotImplemented
        with _C.DisableTorchFunctionSubclass():
            return handler(function, args, kwargs or {})

    vars(tensor)["__torch_function__"] = hook


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that is safe on many threads: the base class also sets process-wide flags."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping costs microseconds an operator, and Dynamo stays out under a mode anyway.
        return False

    def __enter__(self) -> Any:
        _C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _C._pop_torch_dispatch_stack(None)


class Observer(DispatchMode):
    """A mode that changes no result, and so stays on in `clean_thread_state`."""


_LAZY_KEYS = (
    _C.DispatchKeySet(_C.DispatchKey.Conjugate)
    .add(_C.DispatchKey.Negative)
    .add(_C.DispatchKey.ZeroTensor)
)


def call_from_mode(op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator for real, from inside a dispatch mode.

    Torch turns lazy conjugation off in there, so kernels that use `.mH` inside would be wrong.
    """
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    with _C._ForceDispatchKeyGuard(included, excluded - _LAZY_KEYS):
        return op(*args, **kwargs)


no_dispatch_modes = _python_dispatch._disable_current_modes

_autocast_enabled = _C._is_any_autocast_enabled
_dispatch_modes = _C._len_torch_dispatch_stack
_function_modes = _C._len_torch_function_stack
_transforms_active = _C._are_functorch_transforms_active
# Each tells whether this thread is inside something that changes what an ATen operator does.
AMBIENT_PROBES = _autocast_enabled, _dispatch_modes, _function_modes, _transforms_active


def has_ambient_state() -> bool:
    return any(map(operator.call, AMBIENT_PROBES))


@contextlib.contextmanager
def clean_thread_state() -> Iterator[None]:
    """Gives torch a new thread's state, except that autograd stays on this thread."""
    with contextlib.ExitStack() as stack:
        if _transforms_active():
            stack.enter_context(temporarily_clear_interpreter_stack())
        if _dispatch_modes():
            for mode in stack.enter_context(no_dispatch_modes())[::-1]:
                if isinstance(mode, Observer):
                    stack.enter_context(mode)
        while _function_modes():
            stack.callback(_C._push_on_torch_function_stack, _C._pop_torch_function_stack())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
            _C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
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


# Autograd.


def backward_id() -> int:
    """Identifies the backward pass that this thread is in. -1 outside of any."""
    return _C._current_graph_task_id()


def is_engine_frame(frame: Any) -> bool:
    """Whether this is the Python frame that entered autograd's C++ engine."""
    return frame.f_code is torch.autograd.graph._engine_run_backward.__code__


def is_custom_node(node: Any) -> bool:
    """Whether an autograd node is a user's Function, written in Python or in C++."""
    return isinstance(node, _C._FunctionBase) or "CppNode" in node.name()


def saved_by(node: Any, name: str, default: Any = None) -> Any:
    """An argument that a built-in autograd node saved in the forward pass."""
    return getattr(node, f"_saved_{name}", default)
