"""Watches every operator that the user's code runs, whether on real tensors or to record them."""

import collections
import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from jaxtorch_prim._compat.torch_modes import DispatchMode, call_from_mode
from jaxtorch_prim._compat.torch_operators import CUDNN_RNN, READ_SCALAR, OpOverload
from jaxtorch_prim._compat.torch_tensors import (
    FakeTensor,
    backward_id,
    holds_own_memory,
    is_engine_frame,
    storage_id,
    unbatched,
)
from jaxtorch_prim.errors import DerivativeError, UnsupportedCodeError
from jaxtorch_prim.guard import control_flow, global_generators, recurrent
from jaxtorch_prim.guard.devices import on_one_gpu
from jaxtorch_prim.guard.draws import DrawCounter, missing_key
from jaxtorch_prim.guard.facts import Discovery, Facts
from jaxtorch_prim.guard.interrupts import deliver_interrupts
from jaxtorch_prim.guard.undo import UndoLog
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import Draw, draw_device
from jaxtorch_prim.ir.kinds import Require
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves

_DEVICE_QUERY = torch.ops.prim.device.default
_BATCH_NORM_BACKWARD = torch.ops.aten.native_batch_norm_backward.default
_LIFT_FRESH = torch.ops.aten.lift_fresh.default

Tensors = Sequence[torch.Tensor]

CAPTURED_WRITE = (
    "The torch code writes to a tensor that it captured, such as a buffer of a module in a "
    "closure. Wrap that module itself and call f.apply_stateful, pass the tensor as an argument "
    "and return its new value, or set has_side_effect=True. If the code has just imported it, "
    "through DLPack or from a NumPy scalar, clone it first."
)
_KEPT_FAKE = (
    "The torch code uses a tensor that it kept, in a global or a helper object, while it was being "
    "traced, and that has no values. Keep such caches on the module itself, or clear the cache and "
    "pass backend='eager' with out_shapes=, which skips tracing."
)
_ON_META = (
    "The torch code needs a tensor on the meta device that is no weight of the wrapped module, so "
    "it cannot be given. Make that tensor on a real device, or register it as a buffer."
)
_EMPTY_STATE = (
    "A quantisation observer has never run, and would resize its buffers, which JAX state cannot "
    "do. Call the module once in torch before wrapping it."
)
_SCALES_BY_INT64 = (
    "The torch code divides by the largest int64, which it has most likely taken from the dtype of "
    "an argument. That was int32, and torch got it as int64. Pass widen_ints=False."
)
REENTRANT_CHECKPOINT = (
    "Reentrant checkpointing hides the weights inside it from differentiation. Pass "
    "use_reentrant=False to torch.utils.checkpoint."
)
HOOK = "a hook"


@dataclasses.dataclass
class BackwardReport:
    """What the backward passes of a run did, beyond PyTorch's own formulas."""

    # A custom Function or a hook ran operators, or a formula for sparse tensors did. Autograd may
    # not be able to follow those.
    needs_check: bool = False
    # Floating-point values came into one from outside torch.
    imported_values: bool = False
    # Memory from outside torch that one was the first to use. Its values may be new, or constants.
    borrowed: set[torch.UntypedStorage] = dataclasses.field(default_factory=set)
    # One ran without building a graph.
    cut_graph: bool = False
    # The largest rounding error among the dtypes that they used.
    epsilon: float = 0.0
    # One ran batch norm's CPU kernel, which misreads some layouts. Forward mode does not need it.
    has_batch_norm: bool = False
    # The size of the largest gradient, which a batch of directions multiplies.
    largest_bytes: int = 0
    # Of the tapes that were differentiated or used several times: the names of their custom
    # Functions, and `HOOK` if they had any.
    python_parts: frozenset[str] = frozenset()

    def lasting(self, other: "BackwardReport") -> "BackwardReport":
        """Returns what this report and another say of the code, and not of one run."""
        return BackwardReport(
            needs_check=self.needs_check or other.needs_check,
            epsilon=max(self.epsilon, other.epsilon),
            has_batch_norm=self.has_batch_norm or other.has_batch_norm,
            largest_bytes=max(self.largest_bytes, other.largest_bytes),
            python_parts=self.python_parts | other.python_parts,
        )


@functools.cache
def _epsilon(dtype: torch.dtype) -> float:
    """Returns 0 for a dtype that does not round."""
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def _is_int64_limit(value: Any) -> bool:
    return type(value) in (int, float) and abs(float(value)) == 2.0**63


@functools.lru_cache(maxsize=64)
def _has_wrapper_subclass(types: tuple[type, ...]) -> bool:
    return any(hasattr(kind, "__tensor_flatten__") for kind in types)


class _ListReads(TorchFunctionMode):
    """Sees `.tolist()`, which reads a tensor's memory without an operator."""

    def __init__(self, guard: "OperatorGuard") -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.tolist and torch.is_grad_enabled():
            self._guard.has_read_number |= args[0].requires_grad
        return func(*args, **(kwargs or {}))


class OperatorGuard(DispatchMode):
    """Refuses writes that would outlast the call, and ties random draws to the call's key."""

    def __init__(self, device: torch.device, facts: Facts, has_side_effect: bool = False) -> None:
        super().__init__()
        self.device, self.facts = device, facts
        self._has_side_effect = has_side_effect
        # What the user's call returned, the first time that this run made it.
        self.call_results: Tensors | None = None
        self.draws = DrawCounter()
        self.backward = BackwardReport()
        # Whether the key also seeds NumPy's and Python's generators, which the caller has borrowed.
        self.seeds_global_generators = False
        # Only a run ahead of time has one.
        self.undo_log: UndoLog | None = None
        # Whether the program's `copied_inputs` are still the caller's memory.
        self.borrows_inputs = False
        # Whether this is a call outside every transformation, which runs on the user's thread.
        self.is_direct = False
        # Whether the code got int64 tensors for int32 arrays.
        self.has_widened_ints = False
        # Whether the weights are compared afterwards, to find writes that go around the operators.
        self.compares_weights = False
        # Tensors that are older than this run, by id.
        self.captured: dict[int, torch.Tensor] = {}
        # The generators that the code passed to operators, with their states at first sight.
        self.generators: dict[torch.Generator, torch.Tensor] = {}
        # Storages of the tensors that derivatives are being taken for.
        self.tracked: set[int] = set()
        # By storage, how many operators have written to it.
        self.writes: dict[int, int] = collections.defaultdict(int)
        # The ways in which the code has left autograd's graph, with a value that was on it.
        self.has_read_number = self.has_used_no_grad = False
        # Whether the code has registered a hook. See `note_hooks`.
        self.has_hooks = False
        self._hook_count = RemovableHandle.next_id
        self._key: torch.Tensor | None = None
        self._own: set[int] = {0}
        self._read_only: dict[int, Callable[[], Exception]] = {}
        self._forbidden: dict[int, str] = {}
        self._outer_backward = backward_id()
        self._stop: Exception | None = None

    @functools.cached_property
    def _seen(self) -> weakref.WeakSet[torch.UntypedStorage]:
        """Only for code that leaves torch. Weak, since a new storage may get an old address."""
        return weakref.WeakSet()

    @property
    def shields_memory(self) -> bool:
        """Whether large weights are handed over read-only, which spares a copy of them."""
        return self.is_direct and not self.facts.takes_addresses

    # What programs tell the guard.

    def begin_call(self, key: torch.Tensor | None) -> None:
        self._key, self._hook_count = key, RemovableHandle.next_id
        self.draws.restart()
        self.backward.cut_graph = False
        if self._key is not None and self.seeds_global_generators:
            global_generators.seed(self._key.tolist())
        self._read_only.clear()
        self._forbidden.clear()

    def note_hooks(self) -> None:
        """Follows a forward pass. A tape does not show its hooks, but torch numbers them all.

        Another thread's hook counts too, which only leads to a check that was not needed.
        """
        self.has_hooks |= RemovableHandle.next_id != self._hook_count

    def note_python_in_backward(self, functions: set[str]) -> None:
        """Takes the names of a tape's custom Functions, before more than one plain pass over it."""
        self.backward.python_parts |= functions | ({HOOK} if self.has_hooks else set())

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Declares tensors private to this run."""
        self._own.update(map(storage_id, tensors))

    def owns(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) in self._own

    def protect(self, tensor: torch.Tensor, error: Callable[[], Exception]) -> None:
        """Makes a write to this tensor's memory an error."""
        self._read_only[storage_id(unbatched(tensor))] = error

    def forbid(self, tensor: torch.Tensor, message: str) -> None:
        """Makes any use of this tensor's memory an error."""
        self._forbidden[storage_id(tensor)] = message

    @contextlib.contextmanager
    def forbidding(self, tensor: torch.Tensor, message: str) -> Iterator[None]:
        """As `forbid`, for a while, and even if the memory is this run's own."""
        storage = storage_id(tensor)
        own = self._own & {storage}
        self._own -= own
        self.forbid(tensor, message)
        try:
            yield
        finally:
            self._forbidden.pop(storage, None)
            self._own |= own

    def forbids(self, tensor: torch.Tensor) -> bool:
        return storage_id(tensor) in self._forbidden

    def require(self, holds: torch.Tensor, message: str) -> None:
        """Makes the call fail unless every element of `holds` is true."""
        Require(message)(unbatched(holds))

    def stop(self, error: Exception) -> Exception:
        """Returns `error` to be raised, and has the run end with it even if the code catches it."""
        self._stop = self._stop or error
        return error

    def discover(self, **facts: Any) -> Exception:
        """Returns the error to raise so that the run starts again, with these facts known."""
        return self.stop(Discovery(Facts(**facts)))

    def discover_instead(self, **facts: Any) -> Exception:
        """As `discover`, for facts that may avoid the error that was to end the run."""
        self._stop = None
        return self.discover(**facts)

    @contextlib.contextmanager
    def watching(self, *, mark_draws: bool) -> Iterator[None]:
        marking = self.draws.marking(self.device) if mark_draws else contextlib.nullcontext()
        needs_mode = self.facts.has_control_flow_operators
        functions = control_flow.PythonControlFlow() if needs_mode else contextlib.nullcontext()
        layers = recurrent.PlainCudnn() if self.facts.has_cudnn_layers else contextlib.nullcontext()
        lists = _ListReads(self) if self.facts.has_lost_gradient else contextlib.nullcontext()
        try:
            with marking, functions, layers, lists, self:
                yield
        except Exception as error:
            if self._stop is None or self._stop is error:
                raise
        finally:
            stop, self._stop = self._stop, None
        if stop is not None:
            raise stop

    # What a recorder does differently.

    def execute(self, op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.device.type == "cuda" and (moved := on_one_gpu(op, args, kwargs, self.device)):
            args, kwargs = moved
            self.facts |= Facts(needs_watching=True)
        return call_from_mode(op, args, kwargs)

    def draw_without_key(self, op: OpOverload) -> None:
        if not self.facts.has_idle_draws:
            raise self.stop(missing_key(op))

    def draw_from_own_seed(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self.generators.setdefault(generator, generator.get_state())
        return call_from_mode(op, args, kwargs)

    # Every operator comes through here.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is _DEVICE_QUERY:
            return op(*args)
        if op is READ_SCALAR and not isinstance(args[0], torch.Tensor):
            return args[0]  # TorchScript has wrapped a number, and torch has unwrapped it for us.
        deliver_interrupts()
        if not isinstance(op, OpOverload):
            if control_flow.in_python(op) and not self._is_prepared_for_control_flow():
                raise self.discover(has_control_flow_operators=True)
            return self.execute(op, args, kwargs)
        if _has_wrapper_subclass(types):
            return NotImplemented  # The subclass's own operators on its inner tensors come here.
        if recurrent.starts_cudnn_layer(op, args) and not self._is_prepared_for_cudnn():
            raise self.discover(has_cudnn_layers=True)
        if self.has_widened_ints and op in table.TRUE_DIVISIONS and _is_int64_limit(args[1]):
            raise self.stop(UnsupportedCodeError(_SCALES_BY_INT64))
        info = operator(op)
        tensors = leaves((*args, kwargs), torch.Tensor)
        storages = [*map(storage_id, tensors)]
        if op is _LIFT_FRESH:
            self._own.update(storages)
        if not self._own.issuperset(storages):
            for tensor, storage in zip(tensors, storages, strict=True):
                if storage not in self._own:
                    self._capture(tensor, storage)
        for tensor in info.written(args, kwargs):
            self._check_write(op, tensor)
        in_backward = backward_id() != self._outer_backward
        if self.facts.leaves_torch:
            self._note_borrowed(tensors, in_backward)
        if in_backward:
            self._note_backward(op, tensors)
        elif self.tracked and (op is READ_SCALAR or not torch.is_grad_enabled()):
            self._note_leaving_autograd(tensors, storages)
        if info.draws(args, kwargs):
            result = self._draw(op, args, kwargs, in_backward)
        else:
            result = self.execute(op, args, kwargs)
        for tensor in leaves(result, torch.Tensor):
            if (storage := storage_id(tensor)) not in storages:
                self._own.add(storage)
                if in_backward and not isinstance(tensor, FakeTensor):
                    size = tensor.numel() * tensor.element_size()
                    self.backward.largest_bytes = max(self.backward.largest_bytes, size)
                # The allocator may have reused the address of a storage that has died.
                self._read_only.pop(storage, None)
        return result

    def _is_prepared_for_control_flow(self) -> bool:
        # Code with side effects cannot start again, and has no derivative to need it for.
        return self.facts.has_control_flow_operators or self._has_side_effect

    def _is_prepared_for_cudnn(self) -> bool:
        return self.facts.has_cudnn_layers or self._has_side_effect

    def _capture(self, tensor: torch.Tensor, storage: int) -> None:
        if storage in self._forbidden:
            raise self.stop(UnsupportedCodeError(self._forbidden[storage]))
        if isinstance(tensor, FakeTensor):
            raise self.stop(UnsupportedCodeError(_KEPT_FAKE))
        if tensor.is_meta:
            raise self.stop(UnsupportedCodeError(_ON_META))
        self.captured[id(tensor)] = tensor

    def _check_write(self, op: OpOverload, tensor: torch.Tensor) -> None:
        storage = storage_id(tensor)
        self.writes[storage] += 1
        if self._has_side_effect or not storage:
            return
        if storage in self._read_only:
            raise self.stop(self._read_only[storage]())
        if storage not in self._own:
            raise self.stop(UnsupportedCodeError(CAPTURED_WRITE))
        if op in table.GROWS_EMPTY_STATE and not tensor.numel():
            raise self.stop(UnsupportedCodeError(_EMPTY_STATE))

    def _note_borrowed(self, tensors: Tensors, in_backward: bool) -> None:
        """Imports by DLPack or a raw pointer run no operator, but torch cannot resize them."""
        for tensor in filter(holds_own_memory, tensors):
            storage = tensor.untyped_storage()
            is_new = storage not in self._seen and not tensor.requires_grad
            self._seen.add(storage)
            is_inexact = tensor.is_floating_point() or tensor.is_complex()
            if in_backward and is_new and is_inexact and not storage.resizable():
                self.backward.borrowed.add(storage)

    def _note_backward(self, op: OpOverload, tensors: Sequence[torch.Tensor]) -> None:
        report = self.backward
        report.needs_check |= not is_engine_frame(sys._getframe(2))
        report.has_batch_norm |= op is _BATCH_NORM_BACKWARD and self.device.type == "cpu"
        report.cut_graph |= not torch.is_grad_enabled()
        for tensor in tensors:
            report.needs_check |= tensor.layout != torch.strided
            if epsilon := _epsilon(tensor.dtype):
                report.epsilon = max(report.epsilon, epsilon)
                report.imported_values |= op is _LIFT_FRESH

    def _note_leaving_autograd(self, tensors: Tensors, storages: list[int]) -> None:
        is_on_graph = any(tensor.requires_grad for tensor in tensors)
        if torch.is_grad_enabled():
            self.has_read_number |= is_on_graph
            return
        self.has_used_no_grad |= is_on_graph
        if not self.tracked.isdisjoint(storages):
            self._check_not_checkpointed()

    def _check_not_checkpointed(self) -> None:
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            if frame.f_code is CheckpointFunction.forward.__code__:
                raise self.stop(DerivativeError(REENTRANT_CHECKPOINT))

    def _draw(self, op: OpOverload, args: Any, kwargs: dict[str, Any], in_backward: bool) -> Any:
        if op is CUDNN_RNN:
            raise self.stop(
                UnsupportedCodeError(
                    "cuDNN keeps the dropout state of a recurrent layer to itself, so rng= cannot "
                    "control it. Set torch.backends.cudnn.enabled = False, or use f.eval()."
                )
            )
        if op.namespace != "aten":
            self.facts |= Facts(needs_watching=True)
        # A draw in a backward pass most likely expects the forward pass's numbers again. One with
        # no key may follow a seed of the code's own. Only markers can tell.
        has_generator = operator(op).argument("generator", args, kwargs) is not None
        is_keyless = self._key is None and not (has_generator or self.facts.has_idle_draws)
        if (in_backward or is_keyless) and not self.draws.marked and not self._has_side_effect:
            raise self.discover(steers_generator=True)
        # Only the call's own GPU has a marked generator.
        device = self.device if draw_device(args, kwargs).type == "cuda" else torch.device("cpu")
        number = None if has_generator else self.draws.next(device)
        if number is None:
            return self.draw_from_own_seed(op, args, kwargs)
        if self._key is None:
            self.draw_without_key(op)
        return self.execute(Draw(op, number), (self._key, *args), kwargs)
