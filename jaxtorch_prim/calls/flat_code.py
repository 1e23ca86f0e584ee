"""The user's function or module, at one signature, as a function of flat tensors."""

import functools
from collections.abc import Callable, Iterable, Sequence
from inspect import getattr_static
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from jaxtorch_prim._compat.jax_internals import forbid_jax
from jaxtorch_prim._compat.torch_modules import allow_idle_conversions
from jaxtorch_prim.calls.advice import for_guessed_result
from jaxtorch_prim.calls.arguments import ArgumentCopies
from jaxtorch_prim.calls.control_flow import staged_control_flow
from jaxtorch_prim.calls.examples import Examples
from jaxtorch_prim.calls.gradient_hooks import HookedParameters
from jaxtorch_prim.calls.results import ResultLayout
from jaxtorch_prim.calls.signatures import Signature
from jaxtorch_prim.calls.weak_types import weakly_typed
from jaxtorch_prim.calls.wrapped_code import WrappedCode, run_code
from jaxtorch_prim.errors import TracingError, UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.guard.unwatched import Unwatched
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.pool import Pool
from jaxtorch_prim.modules.private_copy import Binding, Named, PrivateCopy
from jaxtorch_prim.modules.side_effects import SideEffects, write_back
from jaxtorch_prim.modules.snapshot import Snapshot
from jaxtorch_prim.modules.weights import BUFFER, PARAMETER
from jaxtorch_prim.objects.watch import Change, Watch
from jaxtorch_prim.programs.call import Call, UnseenChange
from jaxtorch_prim.programs.origin import Options
from jaxtorch_prim.pytrees.skeleton import show, unflatten, with_statics
from jaxtorch_prim.tracing.locator import note_layer
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.trial import Example


class Rehearsal(NamedTuple):
    """What a run ahead of time returned, and what it left behind."""

    results: list[torch.Tensor]
    copy: PrivateCopy
    # The buffers that it assigned to, and was not given.
    assigned: Named
    changes: list[Change]


class FlatCode:
    """Rebuilds the arguments and module from tensors, runs the code, and flattens its result."""

    def __init__(
        self,
        code: WrappedCode,
        signature: Signature,
        options: Options,
        snapshot: Snapshot,
        examples: Examples | None,
        check_on_values: Callable[..., None],
    ) -> None:
        """`check_on_values` is for a change that a real run is the first to make."""
        self._check_on_values = check_on_values
        # For direct calls, the program of the trace that they have asked.
        self.traced_as: Call | None = None
        self._code, self._signature, self._options = code, signature, options
        self.snapshot, self._examples = snapshot, examples
        self.layout = layout = signature.layout
        self._names, self._first_argument = layout.weight_names, layout.first_argument
        given = dict(zip(self._names, signature.inputs, strict=False))
        for kind, names in (PARAMETER, layout.parameter_names), (BUFFER, layout.buffer_names):
            if code.module is not None:
                values = {name: given[name] for name in names}
                # `f.apply` takes a whole state dict. The code may only read those buffers.
                is_mixed = not layout.buffer_names
                weights.check_against(code.module, kind, values, options.name, or_buffers=is_mixed)
        has_examples = examples is not None and examples.were_given
        advice = functools.partial(for_guessed_result, options.name, signature, has_examples)
        self.results = ResultLayout(signature.x64, advice)
        # The buffers that the code sets afresh in each call, and that so hold no state.
        self.scratch_buffers: frozenset[str] = frozenset()
        self.side_effects = SideEffects(snapshot, gives_weights=bool(given))
        state_names = frozenset(layout.buffer_names)
        runs_hooks = isinstance(code.function, HookedParameters)
        self._binding = Binding(
            options, state_names, bool(layout.parameter_names), runs_hooks, code.withheld, {}
        )
        key = layout, *given.values()
        if key not in snapshot.pools:
            snapshot.pools[key] = Pool(snapshot, self._binding)
        self._pool = snapshot.pools[key]
        widens = code.widen_ints and not signature.x64
        arguments = enumerate(signature.inputs[self._first_argument :])
        self._to_widen = [i for i, spec in arguments if widens and spec.dtype == "int32"]
        self._numbers = [i for i in signature.weak if i >= len(self._names)]
        self._has_only_arrays = signature.has_only_arrays
        self._has_static_objects = bool(signature.static_objects())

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

    def examples(self) -> list[Example]:
        return self._examples() if self._examples else []

    def has_example_arguments(self) -> bool:
        return self._examples is not None and self._examples.has_arguments()

    def advice_on_trial(self) -> str:
        return self._examples.advice(self._options.name) if self._examples else ""

    def advice_on_result(self) -> str:
        return self.results.advice()

    def captured_tensors(self) -> Tensors:
        return self.snapshot.captured_tensors()

    def declare(self, out_shapes: Any) -> list[Spec] | None:
        """Fixes the result's structure by `out_shapes`, and returns all the outputs' types."""
        if out_shapes is None:
            return None
        inputs = self._signature.inputs
        if callable(out_shapes):
            specs = inputs[self._first_argument :]
            structs = (jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)) for spec in specs)
            args, kwargs = self._arguments(structs, None)
            out_shapes = out_shapes(*args, **kwargs)
        return [*self.results.declare(out_shapes), *(inputs[i] for i in self.layout.buffer_inputs)]

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        if guard.undo_log is not None:
            return self.rehearse(guard, tensors).results
        return self.run(guard, tensors, self.results)

    def run(self, guard: OperatorGuard, tensors: Tensors, results: ResultLayout) -> Tensors:
        """Runs the code for a call that the user has made."""
        given = self._begin(guard, tensors)
        if guard.is_direct and runs_as_it_is(self._code, self._has_static_objects):
            return self._outputs(guard, None, tensors, results)
        if self._options.has_side_effect:
            return self._run_with_side_effects(guard, given, tensors)
        shared = self.side_effects.begin(guard.is_direct)
        if isinstance(guard, Unwatched):
            loan = self._pool.lend(guard, given)
            copy, outputs = loan.copy, self._outputs(guard, loan.copy, tensors, results)
            state, changes = loan.finish(self.scratch_buffers)
        else:
            copy = PrivateCopy(self.snapshot, self._binding)
            copy.bind(guard, given)
            watch = Watch(copy.objects.nodes())
            outputs = self._outputs(guard, copy, tensors, results)
            state, changes = copy.finish(self.scratch_buffers)[1], watch.changes()
        if changes and (paths := self.side_effects.unseen(changes, guard.is_direct)):
            values = [tensor.detach().clone() for tensor in tensors]
            raise UnseenChange(functools.partial(self._check_unseen, paths, values), self.traced_as)
        kept = self.side_effects.end(shared, copy.objects, changes, guard.is_direct)
        if kept and isinstance(guard, Unwatched) and kept == changes:
            loan.keep(kept)
        return outputs + self._new_buffers(state, given, guard) if state else outputs

    def _check_unseen(self, paths: frozenset[str], values: Tensors, program: Call) -> None:
        effects = self.side_effects
        effects.suspect |= paths
        self._check_on_values(program, self, values, paths)
        effects.harmless, effects.suspect = effects.harmless | paths, effects.suspect - paths

    def beside(self, other: "FlatCode") -> tuple["FlatCode", "FlatCode"]:
        """Returns this code and another of the same module, on one snapshot and in this mode."""
        earlier = other._signature.static_objects().items()
        statics = self._signature.static_objects() | {f"earlier {key}": x for key, x in earlier}
        both = self._code.function, other._code.function
        snapshot = Snapshot(both, self._code.module, self._code.mode, statics)
        first, second = (
            FlatCode(x._code, x._signature, x._options, snapshot, None, x._check_on_values)
            for x in (self, other)
        )
        return first, second

    def _run_with_side_effects(
        self, guard: OperatorGuard, given: Named, tensors: Tensors
    ) -> Tensors:
        """The code sees the user's objects as they are now, and all its changes stay."""
        module = self._code.module
        if module is None or (not given and self._code.mode == weights.training_flags(module)):
            return self._outputs(guard, None, tensors, self.results)
        self.snapshot = self.snapshot.refreshed()
        copy = PrivateCopy(self.snapshot, self._binding)
        copy.bind(guard, given)
        watch = Watch(copy.objects.nodes())
        outputs = self._outputs(guard, copy, tensors, self.results)
        state = copy.finish(())[1]
        write_back(copy.objects, watch.changes())
        return outputs + self._new_buffers(state, given, guard)

    def rehearse(
        self, guard: OperatorGuard, tensors: Tensors, after: Rehearsal | None = None
    ) -> Rehearsal:
        """Runs the code ahead of time. With `after`, it starts from what that run has left."""
        log, given = guard.undo_log, self._begin(guard, tensors)
        assert log is not None
        if not log.is_ahead:
            self.side_effects.begin(is_direct=False)
        log.cover(self.snapshot.walk, self.snapshot.shared)
        copy = after.copy if after else PrivateCopy(self.snapshot, self._binding)
        copy.binding = self._binding
        copy.bind(guard, given)
        if after:
            copy.place({n: tensor for n, tensor in after.assigned.items() if n not in given})
        if isinstance(guard, Recorder) and copy.module is not None:
            allow_idle_conversions(copy.module)
            guard.locator.root = copy.module
        shared = (node.read_again(node.value) for node in self.snapshot.shared)
        watch = Watch([*copy.objects.nodes(), *shared])
        copy.show_writes_as_assignments()
        try:
            # For a JAX function inside: a derivative may be traced later, in another mode.
            x64 = jax.enable_x64(self._signature.x64)
            with forbid_jax(), x64, staged_control_flow(guard, self._options):
                results = self._outputs(guard, copy, tensors, self.results)
            # The check of Python state goes on to decide which assignments are harmless.
            assigned, state = copy.finish(None)
        finally:
            changes = watch.changes()
            log.changes += changes
            paths = {change.path for change in changes}
            if log.is_ahead:
                self.side_effects.harmless |= paths
        unchecked = paths - self.side_effects.harmless | paths & self.side_effects.suspect
        if unchecked and not log.is_ahead:
            raise guard.stop(TracingError(f"it changes {min(unchecked)} on this path alone"))
        results += self._new_buffers(state, given, guard)
        return Rehearsal(results, copy, assigned, changes)

    def _begin(self, guard: OperatorGuard, tensors: Tensors) -> Named:
        """Returns the weights that the call gives."""
        guard.begin_call(tensors[len(self._names)] if self.layout.has_key else None)
        return dict(zip(self._names, tensors, strict=False))

    def _outputs(
        self,
        guard: OperatorGuard,
        copy: PrivateCopy | None,
        tensors: Tensors,
        results: ResultLayout,
    ) -> list[torch.Tensor]:
        """Runs the copy's code, or without a copy the user's own."""
        arrays = list(tensors[self._first_argument :])
        guard.has_widened_ints = bool(self._to_widen)
        for i in self._to_widen:
            arrays[i] = arrays[i].long()
        args, kwargs = self._arguments(arrays, copy)
        function, module = self._code.function, self._code.module
        if copy is not None:
            function, module = copy.objects.of(function), copy.module
        arguments = None
        if not self._has_only_arrays and (guard.is_direct or guard.undo_log):
            statics = self._signature.static_objects().values()
            arguments = ArgumentCopies(
                args, kwargs, map(copy.objects.of, statics) if copy else statics
            )
        try:
            if self._numbers:
                with weakly_typed([tensors[i] for i in self._numbers], tensors):
                    result = run_code(function, module, args, kwargs)
            else:
                result = run_code(function, module, args, kwargs)
        except Exception as error:
            note_layer(error, module)
            raise
        if arguments is not None:
            arguments.check(result)
        return results.flatten(result, guard, copy.objects if copy else None)

    def _arguments(self, leaves: Iterable[Any], copy: PrivateCopy | None) -> tuple[Any, Any]:
        if self._has_only_arrays:
            return tuple(leaves), {}
        skeletons: Sequence[Any] = self._signature.args, self._signature.kwargs
        if copy is not None and self._has_static_objects:
            skeletons = [with_statics(skeleton, copy.objects.of) for skeleton in skeletons]
        remaining = iter(leaves)
        return unflatten(skeletons[0], remaining), unflatten(skeletons[1], remaining)

    def _new_buffers(self, state: Named, given: Named, guard: OperatorGuard) -> list[torch.Tensor]:
        names = self.layout.buffer_names
        narrow = (self.results.narrowed(state[n], f"The buffer '{n}'", guard) for n in names)
        return [_widened(t, given[n].dtype, n) for n, t in zip(names, narrow, strict=True)]


def runs_as_it_is(code: WrappedCode, has_static_objects: bool) -> bool:
    """Whether a direct call needs no copy: there are no weights to put in, or arguments to keep."""
    return code.module is None and not has_static_objects


def _widened(buffer: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Returns it in the dtype that it came in with, since a loop's state keeps its type."""
    if buffer.dtype != dtype and torch.promote_types(buffer.dtype, dtype) != dtype:
        raise UnsupportedCodeError(
            f"The buffer '{name}' goes from {dtype} to {buffer.dtype}, and JAX state cannot. "
            f"Register and pass it as {buffer.dtype}, or cast its new value in the torch code."
        )
    return buffer.to(dtype)
