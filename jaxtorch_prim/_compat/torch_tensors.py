"""The parts of torch's tensors, fake tensors and autograd that torch does not export."""

import contextlib
import functools
import logging
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from jaxtorch_prim._compat.lookup import optional, require_attributes, required

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
else:
    FakeTensor = required("torch._subclasses.fake_tensor:FakeTensor")

# Tensors.

require_attributes(torch.Tensor, "_version", "_is_view", "_backward_hooks", "_is_zerotensor")
require_attributes(torch.UntypedStorage, "_cdata")
_has_storage = required("torch._C:_has_storage")
_storage_id = required("torch._C:_storage_id")
_storage_use_count = required("torch._C:_storage_Use_Count")
copy_all = required("torch:_foreach_copy_")
is_batched = required("torch._C._functorch:is_batchedtensor")
# Torch 2.11 lacks the first, and the second is in CUDA builds only. One is enough. With neither,
# code that could keep a tensor gets a copy.
_swap_memory = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
_poison_memory = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
# The library, and the linker's names for its `c10::alloc_cpu(size_t)` and `c10::free_cpu(void*)`.
# A name spells out the arguments, so a function that changes them is not found.
HOST_ALLOCATOR = "libc10.so", "_ZN3c109alloc_cpuEm", "_ZN3c108free_cpuEPv"
# Torch's extension module. It links the rest of torch, whose files' names differ between systems.
TORCH_EXTENSION = required("torch._C:__file__")


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, while they live. 0 if there is no single storage."""
    return _storage_id(tensor) if _has_storage(tensor) else 0


def state_reader(tensors: Sequence[torch.Tensor]) -> Callable[[], list[int]]:
    """Reads numbers that change when a tensor is written to or gets another storage.

    It runs on every call, so no Python runs for each tensor.
    """
    # Tensors made in inference mode count no writes.
    counted = [tensor for tensor in tensors if not tensor.is_inference()]
    stored = [tensor for tensor in tensors if _has_storage(tensor)]
    return lambda: [*map(write_count, counted), *map(_storage_id, stored)]


# What code can change about a leaf, apart from its memory.
autograd_state = operator.attrgetter("requires_grad", "grad", "_backward_hooks")


write_count: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def is_view(tensor: torch.Tensor) -> bool:
    """As autograd sees it."""
    return tensor._is_view()


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is autograd's stand-in for zeros, which has strides but no memory."""
    return tensor._is_zerotensor()


def holds_own_memory(tensor: torch.Tensor) -> bool:
    """False for fake tensors, wrapper subclasses, and tensors inside `torch.func` transforms."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and torch.func.debug_unwrap(tensor, recurse=False) is tensor
        and _has_storage(tensor)
    )


def unbatched(tensor: torch.Tensor) -> torch.Tensor:
    """All rows of a tensor that `torch.vmap` shows one row of."""
    while is_batched(tensor):
        tensor = torch.func.debug_unwrap(tensor, recurse=False)
    return tensor


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a sparse tensor's values. `values()` refuses one that is not coalesced."""
    with _without_python_dispatch():
        return tensor.detach()._values() if tensor.is_sparse else tensor.detach().values()


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true."""
    vars(tensor)["_is_param"] = True


# The dict that holds a tensor's gradient hooks, or None if it has never had one.
gradient_hook_table: Callable[[torch.Tensor], Any] = operator.attrgetter("_backward_hooks")


class _CountedData(torch.Tensor):
    __torch_function__ = required("torch._C:_disabled_torch_function_impl")

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        made = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(made).update(vars(self))
        return made


def with_counted_data(tensor: torch.Tensor) -> torch.Tensor:
    """Makes `tensor.data.add_()` increase a plain tensor's version counter, which it would not."""
    if type(tensor) is torch.Tensor:
        tensor.__class__ = _CountedData
    return tensor


_without_python_dispatch = required("torch._C:_DisableTorchDispatch")
_refuse_mutable_address = optional("torch._C:_set_throw_on_mutable_data_ptr")


def read_only_alias(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns a tensor on the same memory, which raises for any attempt to get write access.

    That covers kernels, `.numpy()` and `.data_ptr()`. None if torch cannot make one of this tensor.
    """
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_lazy = tensor.is_conj() or tensor.is_neg()
    if not _refuse_mutable_address or not is_dense or is_lazy or type(tensor) is not torch.Tensor:
        return None
    with _without_python_dispatch():
        alias = torch.from_dlpack(torch.to_dlpack(tensor.detach()))
    _refuse_mutable_address(alias)
    return alias


def is_refused_address(error: BaseException) -> bool:
    """Whether code has asked for write access to a `read_only_alias`. Torch has no class for it."""
    return "Cannot access data pointer" in str(error)


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def can_revoke_storage() -> bool:
    return bool(_swap_memory or _poison_memory)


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
    if _storage_use_count(storage._cdata) <= 2 and sys.getrefcount(storage) <= _LONE_HANDLE:
        return
    if _swap_memory:
        _swap_memory(storage, storage.clone())
    elif _poison_memory:
        _poison_memory(storage._cdata, message)


def abandon_capture(device: int, pool: tuple[int, int]) -> None:
    """Tells the allocator that a CUDA graph's capture is over, which a failed one may not."""
    with contextlib.suppress(RuntimeError):
        required("torch._C:_cuda_endAllocateToPool")(device, pool)


# Fake tensors.

DATA_DEPENDENT_ERRORS = (
    required("torch._subclasses.fake_tensor:DataDependentOutputException"),
    required("torch._subclasses.fake_tensor:DynamicOutputShapeException"),
)
_fake_log = logging.getLogger(FakeTensor.__module__)


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """Keeps torch from logging failures that the caller reports or recovers from."""
    was_disabled, _fake_log.disabled = _fake_log.disabled, True
    try:
        yield
    finally:
        _fake_log.disabled = was_disabled


# Autograd.

# Identifies the backward pass that this thread is in. -1 outside of any.
backward_id: Callable[[], int] = required("torch._C:_current_graph_task_id")
require_attributes(required("torch._C._autograd:SavedTensor"), "data")
_ENGINE_ENTRY = required("torch.autograd.graph:_engine_run_backward").__code__
# Each thread numbers the nodes that it adds to autograd's graph.
next_autograd_number: Callable[[], int] = required("torch._C._autograd:_get_sequence_nr")
_running_autograd_node = required("torch._C:_current_autograd_node")
require_attributes(torch.autograd.graph.Node, "_sequence_nr")


def running_autograd_number() -> int:
    """Returns the number of the node whose backward this thread is running, or -2 if none."""
    node = _running_autograd_node()
    return -2 if node is None else node._sequence_nr()


def is_engine_frame(frame: Any) -> bool:
    """Whether this is the Python frame that entered autograd's C++ engine."""
    return frame.f_code is _ENGINE_ENTRY


def is_custom_node(node: Any) -> bool:
    """Whether an autograd node is a user's Function, written in Python or in C++."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()


def is_generic_node(node: Any) -> bool:
    """Whether an autograd node has the class that torch gives to all that lack one of their own."""
    return type(node).__name__ == "CppFunction"


def function_of(node: Any) -> Any:
    """The class of the Python Function that made an autograd node, or None."""
    return getattr(node, "_forward_cls", None)


_has_forward_mode = required("torch._C:_is_fwd_grad_enabled")


def is_inside_custom_function() -> bool:
    """Its `forward` runs with both of autograd's modes off, and `no_grad` turns off only one."""
    return not (_has_forward_mode() or torch.is_inference_mode_enabled())


def saved_by(node: Any, name: str, default: Any = None) -> Any:
    """An argument that a built-in autograd node saved in the forward pass."""
    return getattr(node, f"_saved_{name}", default)


def saved_tensors(node: Any) -> Iterator[torch.Tensor]:
    """Yields the tensors that an autograd node keeps, and runs no hook to unpack them."""
    found = [*getattr(node, "__dict__", {}).values()]
    kind: type = type(node)
    for name in _saved_names(kind):
        with contextlib.suppress(RuntimeError):  # A backward pass has freed them.
            saved = getattr(node, name)
            found += (item.data for item in (saved if isinstance(saved, tuple) else (saved,)))
    return (item for item in found if isinstance(item, torch.Tensor))


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_write_to_leaf(error: Exception) -> bool:
    """Whether autograd refused to change a leaf in place. Torch has no class for that error."""
    return "leaf Variable that requires grad" in str(error)
