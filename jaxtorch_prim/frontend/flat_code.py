"""The user's function or module, at one signature, as a function of flat tensors."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from inspect import getattr_static
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxtorch_prim._compat.jax_internals import forbid_jax
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.frontend import structure
from jaxtorch_prim.frontend.bound_module import BoundModule
from jaxtorch_prim.frontend.captured_buffers import captured_buffers_fixed
from jaxtorch_prim.frontend.replica import replicate
from jaxtorch_prim.frontend.results import ResultLayout
from jaxtorch_prim.frontend.weak_types import weakly_typed
from jaxtorch_prim.frontend.weights import is_training, slots
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.programs.origin import CallLayout, Options
from jaxtorch_prim.snapshot.walker import names_in_use
from jaxtorch_prim.tracing.guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.recorder import Recorder


@dataclasses.dataclass(frozen=True)
class WrappedCode:
    """What was given to `make_primitive`."""

    # With a module: the name of its method, or a function that takes it before the arguments.
    function: Callable[..., Any] | str
    module: nn.Module | None
    widen_ints: bool
    # Each submodule's `training` at wrapping, or the argument for `module.train`.
    mode: dict[str, bool] | bool

    def run(self, module: nn.Module | None, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(self.function, str):
            return getattr(module, self.function)(*args, **kwargs)
        return self.function(*args if module is None else (module, *args), **kwargs)


class Signature(NamedTuple):
    """Everything about a call that one trace depends on."""

    layout: CallLayout
    x64: bool
    default_dtype: torch.dtype
    inputs: tuple[Spec, ...]
    # The inputs that stand for Python numbers.
    weak: tuple[int, ...]
    args: Any
    kwargs: Any


def training_flags(module: nn.Module) -> dict[str, bool]:
    return {name: is_training(part) for name, part in module.named_modules()}


class FlatCode:
    """Rebuilds the arguments and module from tensors, runs the code, and flattens its result."""

    def __init__(self, code: WrappedCode, signature: Signature, options: Options) -> None:
        self._code, self._signature, self._options = code, signature, options
        self.layout = signature.layout
        # The module's own weights on other devices, held so that the next call finds them.
        self._device_copies: dict[tuple[str, torch.device], torch.Tensor] = {}
        self.results = ResultLayout(signature.x64)
        # Derivatives are traced later, and must see the attributes that the call saw.
        self._template = None if code.module is None else replicate(code.module, {})
        # What leads to the user's objects, beside the module.
        self.roots: dict[str, Any] = {"function": code.function}
        for skeleton, root in ((signature.args, "args"), (signature.kwargs, "kwargs")):
            self.roots |= {structure.show(p): x for p, x in structure.statics(skeleton, (root,))}
        # The buffers that the code sets afresh in each call, and that so hold no state.
        self.scratch_buffers: frozenset[str] = frozenset()

    def describe_output(self, position: int) -> str:
        paths = self.results.paths or []
        if position < len(paths):
            return structure.show(paths[position])
        return f"the buffer '{self.layout.buffer_names[position - len(paths)]}'"

    def fingerprint(self) -> str:
        module = self._code.module
        function = self._code.function if module is None else getattr_static(module, "forward")
        bytecode = getattr(getattr(function, "__code__", None), "co_code", b"")
        return f"{getattr(function, '__qualname__', type(function).__name__)} {bytecode.hex()}"

    def mentions(self, name: str, *, in_torch: bool = False) -> bool:
        """Whether a function within the code's reach uses this attribute or global."""
        return name in names_in_use({"module": self._code.module, **self.roots}, in_torch)

    def arguments(self, leaves: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        remaining = iter(leaves)
        args = structure.unflatten(self._signature.args, remaining)
        return args, structure.unflatten(self._signature.kwargs, remaining)

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        return self.run(guard, tensors).results

    def run(self, guard: OperatorGuard, tensors: Tensors, after: "Run | None" = None) -> "Run":
        """With `after`, it starts from the module as that run left it, and not from the user's."""
        code, count = self._code, self.layout.weight_count
        guard.begin_call(tensors[count] if self.layout.has_key else None)
        arrays = tensors[self.layout.first_argument :]
        if code.widen_ints and not self._signature.x64:
            arrays = [t.long() if t.dtype == torch.int32 else t for t in arrays]
        args, kwargs = self.arguments(arrays)
        numbers = [tensors[i] for i in self._signature.weak if i >= count]
        with forbid_jax():
            if code.module is None:
                with self._watched(guard, None), weakly_typed(numbers, tensors):
                    result = code.run(None, args, kwargs)
                return Run(self.results.flatten(result, guard), None, {})
            is_declared = self._options.has_side_effect
            if is_declared and not count and code.mode == training_flags(code.module):
                result = code.run(code.module, args, kwargs)
                return Run(self.results.flatten(result, guard), None, {})
            given = dict(zip(self.layout.weight_names, tensors, strict=False))
            module = self._template if isinstance(guard, Recorder) else code.module
            assert module is not None
            bound = BoundModule(
                module if after is None else _left_by(after, module, given),
                given,
                frozenset(self.layout.buffer_names),
                guard,
                self._options,
                self._device_copies,
            )
            _set_mode(bound.module, code.mode)
            with self._watched(guard, bound.module), weakly_typed(numbers, tensors):
                bound.show_writes_as_assignments()
                result = code.run(bound.module, args, kwargs)
            results = self.results.flatten(result, guard)
        # Ahead of time, `python_state` goes on to decide which assignments are harmless.
        assigned = bound.assigned_buffers(None if guard.undo_log else self.scratch_buffers)
        state = bound.new_state(assigned)
        for name in self.layout.buffer_names:
            narrow = self.results.narrowed(state[name], f"The buffer '{name}'", guard)
            results.append(_widened(narrow, given[name].dtype, name))
        return Run(results, bound.module, assigned, self.layout.weight_names)

    def _watched(self, guard: OperatorGuard, private: nn.Module | None) -> Any:
        if guard.undo_log is None:
            return contextlib.nullcontext()
        guard.undo_log.cover({"module": private, **self.roots})
        # That hook is process-wide, and only runs ahead of time go one at a time.
        return captured_buffers_fixed(guard, private)


class Run(NamedTuple):
    results: list[torch.Tensor]
    # The call's private copy of the module, and the buffers that it assigned to and was not given.
    module: nn.Module | None
    assigned: dict[str, torch.Tensor]
    given: Collection[str] = ()


def _left_by(run: Run, original: nn.Module, given: Collection[str]) -> nn.Module:
    """Returns the run's module. Weights that were passed to that run alone do not stay in it."""
    assert run.module is not None
    passing = set(run.given).difference(given)
    own = {slot.name: slot.tensor for slot in slots(original) if slot.name in passing}
    restored = {id(slot.tensor): own[slot.name] for slot in slots(run.module) if slot.name in own}
    return replicate(run.module, restored) if restored else run.module


def _widened(buffer: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Returns it in the dtype that it came in with, since a loop's state keeps its type."""
    if buffer.dtype != dtype and torch.promote_types(buffer.dtype, dtype) != dtype:
        raise UnsupportedCodeError(
            f"The buffer '{name}' goes from {dtype} to {buffer.dtype}, and JAX state cannot. "
            f"Register and pass it as {buffer.dtype}, or cast its new value in the torch code."
        )
    return buffer.to(dtype)


def _set_mode(module: nn.Module, mode: dict[str, bool] | bool) -> None:
    if isinstance(mode, bool):
        module.train(mode)
        return
    for name, part in module.named_modules():
        if name in mode and is_training(part) != mode[name]:
            part.training = mode[name]
