"""From a Python call to a program and its operands, tracing once for each signature."""

import collections
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from jaxtorch_prim._compat.jax_internals import (
    CONCRETE_TYPES,
    concrete_avals,
    raise_if_jax_is_forbidden,
)
from jaxtorch_prim.errors import InvalidValueError, UnsupportedCodeError
from jaxtorch_prim.frontend import weights
from jaxtorch_prim.frontend.arguments import flatten
from jaxtorch_prim.frontend.examples import Examples
from jaxtorch_prim.frontend.flat_code import FlatCode, Signature, WrappedCode
from jaxtorch_prim.frontend.operands import key_words, operand
from jaxtorch_prim.frontend.python_state import Traced, check_python_state
from jaxtorch_prim.frontend.weights import BUFFER, PARAMETER
from jaxtorch_prim.interop.skeleton import Path, show
from jaxtorch_prim.interop.structure import is_jax_array, register_objects
from jaxtorch_prim.passes.comparing import same_function
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.programs.origin import CallLayout, Options, Origin
from jaxtorch_prim.snapshot.snapshot import Snapshot
from jaxtorch_prim.snapshot.walker import last_name
from jaxtorch_prim.tracing import global_generators
from jaxtorch_prim.tracing.trace import Facts

MAX_LEAVES = 100_000
_CACHE_LIMIT = 128
# So many traces that differ in static values alone are a loop variable, not a set of modes.
_CHURN_LIMIT = 16
# After so many changes to a global or a closure, code that reads values just runs eagerly.
_MOST_STATE_CHANGES = 3
_NO_KEYWORDS = flatten({}, "kwargs", {}, False)


class Found(NamedTuple):
    """A traced call, and the operands to bind it to."""

    program: Call
    code: FlatCode
    operands: list[Any]
    # No transformation is under way, and the operands are JAX's own arrays.
    is_concrete: bool


class _Checked(NamedTuple):
    program: Call
    code: FlatCode
    # Where each operand is among the arrays as they were passed.
    order: list[int]


class CallCache:
    """The calls that one wrapper has traced."""

    def __init__(
        self, code: WrappedCode, options: Options, out_shapes: Any, example_args: Any
    ) -> None:
        self._example_arrays: dict[Path, Any] = {}
        if example_args is not None:
            flatten(tuple(example_args), "args", self._example_arrays, options.has_side_effect)
        self._code, self._options, self._out_shapes = code, options, out_shapes
        # Replaced, never changed: keys compare in Python, so other threads run mid-lookup.
        self._cache: dict[Signature, Traced] = {}
        # The same entries by the types of concrete arrays, which need no second check.
        self._checked: dict[Any, _Checked] = {}
        # The attributes that the code does not read, and how often each other has forced a trace.
        self._unread: set[str] = set()
        self._retraces: collections.Counter[str] = collections.Counter()
        self._state_changes = 0
        self._has_warned = False

    def lookup(
        self,
        parameters: Mapping[str, Any],
        buffers: Mapping[str, Any],
        rng: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Found:
        has_key, arguments, skeletons = rng is not None, args, None
        # A call with positional arrays alone, the usual kind, needs no taking apart.
        if has_key or kwargs or not CONCRETE_TYPES.issuperset(map(type, args)):
            skeletons, leaves = self._flatten(rng, args, kwargs)
            arguments = (*leaves.values(),)
        arrays = [*parameters.values(), *buffers.values(), *arguments]
        avals = concrete_avals(arrays)
        settings = jax.enable_x64.value, torch.get_default_dtype()
        key = (*parameters,), (*buffers,), has_key, settings, avals, skeletons
        known = None if avals is None else self._checked.get(key)
        if known is not None and not known.program.origin.snapshot.is_outdated():
            return Found(known.program, known.code, [arrays[i] for i in known.order], True)

        raise_if_jax_is_forbidden()
        if skeletons is None:
            skeletons, leaves = self._flatten(rng, args, kwargs)
        # Sorted as JAX sorts a dict, so that calls inside and outside jit share a program.
        layout = CallLayout(_sorted(parameters), _sorted(buffers), has_key)
        given = [*_paths(parameters, buffers), *leaves]
        positions = {path: position for position, path in enumerate(given)}
        paths = [*_paths(layout.parameter_names, layout.buffer_names), *leaves]
        by_path = {path: arrays[positions[path]] for path in paths}
        try:
            entry, operands = self._find(layout, skeletons, by_path)
        except UnsupportedCodeError:
            # The trace may have shown that an empty object is one that the code fills and returns.
            if self._flatten(rng, args, kwargs)[0] == skeletons:
                raise
            return self.lookup(parameters, buffers, rng, args, kwargs)
        register_objects((args, [*kwargs.values()]), is_jax_array)
        if avals is not None:
            kept = self._checked if len(self._checked) < _CACHE_LIMIT else {}
            self._checked = kept | {key: _Checked(*entry, [positions[path] for path in paths])}
        return Found(*entry, operands, avals is not None)

    def forget(self, program: Call) -> None:
        """Has the next call with this program's signature trace again."""
        kept = {signature: x for signature, x in self._cache.items() if x.program is not program}
        self._cache, self._checked = kept, {}

    def _flatten(
        self, rng: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, Any], dict[Path, Any]]:
        leaves: dict[Path, Any] = {}
        if rng is not None:
            leaves["rng",] = key_words(rng, self._options.name)
        skeletons = (
            flatten(args, "args", leaves, self._options.has_side_effect),
            flatten(kwargs, "kwargs", leaves, self._options.has_side_effect)
            if kwargs
            else _NO_KEYWORDS,
        )
        return skeletons, leaves

    def _find(
        self,
        layout: CallLayout,
        skeletons: tuple[Any, Any],
        leaves: dict[Path, Any],
    ) -> tuple[Traced, list[Any]]:
        name = self._options.name
        if len(leaves) > MAX_LEAVES:
            raise InvalidValueError(
                f"'{name}' got {len(leaves)} arrays, and takes {MAX_LEAVES} at most. Stack them."
            )
        checked = [
            operand(array, lambda path=path: f"'{name}': {show(path)}")
            for path, array in leaves.items()
        ]
        signature = Signature(
            layout,
            jax.enable_x64.value,
            torch.get_default_dtype(),
            tuple(spec for _, spec in checked),
            tuple(
                i for i, (array, spec) in enumerate(checked) if not spec.shape and _is_weak(array)
            ),
            *skeletons,
        )
        entry = self._cache.get(signature)
        if entry is None or entry[0].origin.snapshot.is_outdated():
            arrays = dict(zip(leaves, (array for array, _ in checked), strict=True))
            examples = Examples(
                self._code.module, layout, signature.inputs, arrays, self._example_arrays
            )
            try:
                new = self._trace(signature, examples)
            finally:
                examples.forget_arrays()
            if entry is not None:
                self._note_retrace(entry, new)
            entry = new
            cache = self._cache | {signature: entry}
            if len(cache) > _CACHE_LIMIT:
                del cache[next(iter(cache))]
            self._cache, self._checked = cache, {}
        return entry, [array for array, _ in checked]

    def _note_retrace(self, old: Traced, new: Traced) -> None:
        """Follows a new trace after a change. An attribute that is never read causes only one."""
        if (path := old.program.origin.snapshot.changed_attribute()) is None:
            self._state_changes += old.program.origin.snapshot.changed_state() is not None
            return
        if not new.code.mentions(last_name(path), in_torch=True) and _same_graph(old, new):
            self._unread.add(path)
            new.program.origin.snapshot.ignore([path])
        self._retraces[path] += 1
        if self._retraces[path] == _CHURN_LIMIT:
            warnings.warn(
                f"'{self._options.name}' keeps being traced and compiled again, because {path} "
                "keeps changing. Pass it as an array argument, or keep it outside the module.",
                stacklevel=7,
            )

    def _trace(self, signature: Signature, examples: Examples) -> Traced:
        self._warn_of_churn(signature)
        module, name, layout = self._code.module, self._options.name, signature.layout
        flat = FlatCode(self._code, signature, self._options, examples)
        given = dict(zip(layout.weight_names, signature.inputs, strict=False))
        slots = [] if module is None else list(weights.slots(module))
        if module is not None:
            for kind, names in ((PARAMETER, layout.parameter_names), (BUFFER, layout.buffer_names)):
                weights.check_against(module, kind, {n: given[n] for n in names}, name)
        replaced = [slot.tensor for slot in slots if slot.name in given]
        # Code with side effects is free to change its module.
        watched = None if self._options.has_side_effect else module
        errors, known = [], Facts(assumes_nothing=self._state_changes >= _MOST_STATE_CHANGES)
        for device_type in _likely_device_types([s.tensor for s in slots if s.name not in given]):
            snapshot = Snapshot(watched, replaced, flat.roots)
            snapshot.ignore(self._unread)
            origin = Origin(self._options, layout, device_type, snapshot)
            try:
                call = Call(origin, flat, signature.inputs, self._declared(flat, signature), known)
                traced = self._with_state_checked(Traced(call, flat))
                if call.has_fallback_for_assumptions():
                    snapshot.watch_all_state({"module": watched, **flat.roots})
                return traced
            except UnsupportedCodeError as error:
                error.args = (f"'{name}': {error}",)
                raise
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def _with_state_checked(self, new: Traced) -> Traced:
        if not _has_run_ahead(new):
            return new
        trace = new.program.trace()
        is_keyed = trace.facts.impurity in (None, global_generators.IMPURITY)
        if new.code.layout.has_key and not is_keyed:
            raise UnsupportedCodeError(
                f"It was given rng=, but {trace.facts.impurity}, which no key controls. Draw with "
                "torch's random functions, or pass the numbers as an argument."
            )
        known = [t for t in self._cache.values() if _has_run_ahead(t)]
        changing = [t for t in known if t.program.trace().changed]
        pairs = [(new, earlier) for earlier in changing[-1:]]
        if trace.changed:
            pairs = [(new, new), *pairs, *((later, new) for later in known[-1:])]
        for call, earlier in pairs:
            others = (t for t in (call, earlier) if t is not new)
            if not any(t.program.origin.snapshot.is_outdated() for t in others):
                call.code.scratch_buffers |= check_python_state(call, earlier)
        return new

    def _declared(self, flat: FlatCode, signature: Signature) -> list[Any] | None:
        out_shapes = self._out_shapes
        if out_shapes is None:
            return None
        if callable(out_shapes):
            specs = signature.inputs[signature.layout.first_argument :]
            structs = (jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)) for spec in specs)
            args, kwargs = flat.arguments(structs)
            out_shapes = out_shapes(*args, **kwargs)
        state = [signature.inputs[i] for i in signature.layout.buffer_inputs]
        return [*flat.results.declare(out_shapes), *state]

    def _warn_of_churn(self, signature: Signature) -> None:
        known = list(self._cache)
        alike = sum(other.inputs == signature.inputs for other in known)
        if self._has_warned or (alike < _CHURN_LIMIT and len(known) < _CACHE_LIMIT):
            return
        self._has_warned = True
        warnings.warn(
            f"'{self._options.name}' keeps being traced and compiled again, because its signature "
            "keeps changing. Pass a Python number that varies as an array, with jnp.asarray, and "
            "pad arrays to a few fixed shapes.",
            stacklevel=8,
        )


def _same_graph(a: Traced, b: Traced) -> bool:
    """True too where neither has a graph, and each call reads the attributes afresh."""
    old, new = (t.program.trace().graph if t.program.is_traced else None for t in (a, b))
    return same_function(old, new, in_every_output=True) if old and new else old is new


def _has_run_ahead(traced: Traced) -> bool:
    """With `out_shapes=`, code that does not trace is never run to its end before a call."""
    trace = traced.program.trace() if traced.program.is_traced else None
    return trace is not None and (trace.outputs is not None or trace.facts.impurity is not None)


def _sorted(weights: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(sorted(weights, key=str))


def _paths(parameters: Iterable[str], buffers: Iterable[str]) -> list[Path]:
    return [*(("params", n) for n in parameters), *(("buffers", n) for n in buffers)]


def _is_weak(array: Any) -> bool:
    return bool(jax.typeof(array).weak_type)


def _likely_device_types(own_weights: list[torch.Tensor]) -> list[str]:
    """Returns the device types to try for shapes. Where a call runs is unknown until lowering."""
    for tensor in own_weights:
        if tensor.dim() and not tensor.is_meta:
            return [tensor.device.type]
    has_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
    return ["cuda", "cpu"] if has_gpu else ["cpu"]
