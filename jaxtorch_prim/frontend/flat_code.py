"""The user's function or module, at one signature, as a function of flat tensors."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from functools import partial
from inspect import getattr_static
from typing import Any, NamedTuple

import jax
import torch
from torch import nn

from jaxtorch_prim._compat.jax_internals import forbid_jax
from jaxtorch_prim._compat.torch_modules import allow_idle_conversions
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.frontend.arguments import ArgumentCopies
from jaxtorch_prim.frontend.bound_module import BoundModule, Named
from jaxtorch_prim.frontend.captured_buffers import captured_buffers_fixed
from jaxtorch_prim.frontend.control_flow import staged_control_flow
from jaxtorch_prim.frontend.examples import Examples
from jaxtorch_prim.frontend.module_pool import LentModule, ModulePool
from jaxtorch_prim.frontend.replica import replicate, set_mode
from jaxtorch_prim.frontend.results import ResultLayout
from jaxtorch_prim.frontend.weak_types import weakly_typed
from jaxtorch_prim.frontend.weights import is_training, slots
from jaxtorch_prim.interop.skeleton import show, static_nodes, unflatten
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.programs.origin import CallLayout, Options
from jaxtorch_prim.snapshot.walker import names_in_use, walk
from jaxtorch_prim.tracing.guard import OperatorGuard, Tensors
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.trial import Example
from jaxtorch_prim.tracing.unwatched import Unwatched


@dataclasses.dataclass(frozen=True)
class WrappedCode:
    """What was given to `make_primitive`."""

    # With a module: the name of its method, or a function that takes it before the arguments.
    function: Callable[..., Any] | str
    module: nn.Module | None
    widen_ints: bool
    # Each submodule's `training` at wrapping, or the argument for `module.train`.
    mode: dict[str, bool] | bool
    scan_layers: tuple[str, ...] = ()
    # The weights that a scan has the values of, so that this code may not use them.
    withheld: frozenset[str] = frozenset()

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

    def __init__(
        self, code: WrappedCode, signature: Signature, options: Options, examples: Examples
    ) -> None:
        self._code, self._signature, self._options = code, signature, options
        self._examples = examples
        self.layout = signature.layout
        # The module's own weights on other devices, held so that the next call finds them.
        self._device_copies: dict[tuple[str, torch.device], torch.Tensor] = {}
        self.results = ResultLayout(signature.x64)
        # Derivatives are traced later, and must see the attributes that the call saw.
        self._template = None if code.module is None else replicate(code.module, {})
        # What leads to the user's objects, beside the module.
        self.roots: dict[str, Any] = {"function": code.function}
        for skeleton, root in ((signature.args, "args"), (signature.kwargs, "kwargs")):
            self.roots |= {show(p): x.value for p, x in static_nodes(skeleton, (root,))}
        # The buffers that the code sets afresh in each call, and that so hold no state.
        self.scratch_buffers: frozenset[str] = frozenset()
        self._state_names = frozenset(self.layout.buffer_names)
        captured = self.captured_tensors() if self.layout.weight_count else ()
        self._derived = [tensor for tensor in captured if tensor.grad_fn is not None]
        self._pool = None
        if code.module is not None:
            settings = code.mode, self._state_names, options, code.withheld, self._derived
            self._pool = ModulePool(partial(LentModule, code.module, *settings), self.roots)
        self._names, self._first_argument = self.layout.weight_names, self.layout.first_argument
        widens = code.widen_ints and not signature.x64
        arguments = enumerate(signature.inputs[self._first_argument :])
        self._to_widen = [i for i, spec in arguments if widens and spec.dtype == "int32"]
        self._numbers = [i for i in signature.weak if i >= len(self._names)]
        self._takes_only_tensors = not signature.kwargs.children and not any(
            child is not None for child in signature.args.children
        )

    def describe_output(self, position: int) -> str:
        paths = self.results.paths or []
        if position < len(paths):
            return show(paths[position])
        return f"the buffer '{self.layout.buffer_names[position - len(paths)]}'"

    def fingerprint(self) -> str:
        module = self._code.module
        function = self._code.function if module is None else getattr_static(module, "forward")
        bytecode = getattr(getattr(function, "__code__", None), "co_code", b"")
        return f"{getattr(function, '__qualname__', type(function).__name__)} {bytecode.hex()}"

    def mentions(self, name: str, *, in_torch: bool = False) -> bool:
        """Whether a function within the code's reach uses this attribute or global."""
        return name in names_in_use({"module": self._code.module, **self.roots}, in_torch)

    def examples(self) -> list[Example]:
        return self._examples()

    def has_example_arguments(self) -> bool:
        return self._examples.has_arguments()

    def captured_tensors(self) -> Tensors:
        """Returns the tensors within the code's reach, apart from the module's weights."""
        module = self._code.module
        weights = set() if module is None else {id(slot.tensor) for slot in slots(module)}
        found = (value for _, value in walk({"module": module, **self.roots}))
        return [x for x in found if isinstance(x, torch.Tensor) and id(x) not in weights]

    def arguments(self, leaves: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._takes_only_tensors:
            return tuple(leaves), {}
        remaining = iter(leaves)
        args = unflatten(self._signature.args, remaining)
        return args, unflatten(self._signature.kwargs, remaining)

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        if not isinstance(guard, Unwatched):
            return self.run(guard, tensors).results
        # What `run` does for a call at run time. Every step here counts in a small call.
        args, kwargs = self._begin(guard, tensors)
        given = dict(zip(self._names, tensors, strict=False))
        bound = None if self._pool is None else self._pool.lend(guard, given)
        module = None if bound is None else bound.module
        if self._numbers:
            with weakly_typed([tensors[i] for i in self._numbers], tensors):
                result = self._code.run(module, args, kwargs)
        else:
            result = self._code.run(module, args, kwargs)
        results = self.results.flatten(result, guard)
        if bound is not None and (state := bound.finish(self.scratch_buffers)[1]):
            results += self._new_buffers(state, given, guard)
        return results

    def _begin(self, guard: OperatorGuard, tensors: Tensors) -> tuple[Any, dict[str, Any]]:
        """Returns the code's arguments."""
        guard.begin_call(tensors[len(self._names)] if self.layout.has_key else None)
        arrays = list(tensors[self._first_argument :])
        for i in self._to_widen:
            arrays[i] = arrays[i].long()
        return self.arguments(arrays)

    def _new_buffers(self, state: Named, given: Named, guard: OperatorGuard) -> list[torch.Tensor]:
        names = self.layout.buffer_names
        narrow = (self.results.narrowed(state[n], f"The buffer '{n}'", guard) for n in names)
        return [_widened(t, given[n].dtype, n) for n, t in zip(names, narrow, strict=True)]

    def run(self, guard: OperatorGuard, tensors: Tensors, after: "Run | None" = None) -> "Run":
        """With `after`, it starts from the module as that run left it, and not from the user's."""
        code, count = self._code, self.layout.weight_count
        args, kwargs = self._begin(guard, tensors)
        numbers = [tensors[i] for i in self._numbers]
        with forbid_jax():
            if code.module is None:
                with self._watched(guard, None), weakly_typed(numbers, tensors):
                    result = self._run_code(guard, None, args, kwargs)
                return Run(self.results.flatten(result, guard), None, {})
            is_declared = self._options.has_side_effect
            if is_declared and not count and code.mode == training_flags(code.module):
                result = code.run(code.module, args, kwargs)
                return Run(self.results.flatten(result, guard), None, {})
            given = dict(zip(self.layout.weight_names, tensors, strict=False))
            bound = self._bound_module(guard, given, after)
            with self._watched(guard, bound.module), weakly_typed(numbers, tensors):
                bound.show_writes_as_assignments()
                result = self._run_code(guard, bound.module, args, kwargs)
            results = self.results.flatten(result, guard)
        # Ahead of time, `python_state` goes on to decide which assignments are harmless.
        assigned, state = bound.finish(None if guard.undo_log else self.scratch_buffers)
        results += self._new_buffers(state, given, guard)
        return Run(results, bound.module, assigned, self.layout.weight_names)

    def _run_code(self, guard: OperatorGuard, module: Any, args: Any, kwargs: Any) -> Any:
        if guard.undo_log is None:
            return self._code.run(module, args, kwargs)
        copies = ArgumentCopies(args, kwargs, self.roots.values())
        # For a JAX function inside: a derivative may be traced later, in another mode.
        with jax.enable_x64(self._signature.x64), staged_control_flow(guard, self._options):
            result = self._code.run(module, args, kwargs)
        copies.check(result)
        return result

    def _bound_module(self, guard: OperatorGuard, given: Named, after: "Run | None") -> BoundModule:
        module = self._template if isinstance(guard, Recorder) else self._code.module
        assert module is not None
        withheld = self._code.withheld
        rest = given, self._state_names, guard, self._options, self._device_copies, withheld
        bound = BoundModule(
            module if after is None else _left_by(after, module, given), *rest, self._derived
        )
        set_mode(bound.module, self._code.mode)
        if isinstance(guard, Recorder):
            allow_idle_conversions(bound.module)
        return bound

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
