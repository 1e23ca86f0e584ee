"""From a Python call to a program and its operands, tracing once for each signature."""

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
from jaxtorch_prim.api import structure, weights
from jaxtorch_prim.api.body import Body, Code, Signature
from jaxtorch_prim.api.captured_modules import captured_modules
from jaxtorch_prim.api.module_watch import ModuleWatch
from jaxtorch_prim.api.operands import is_array, key_words, operand
from jaxtorch_prim.api.weights import BUFFER, PARAMETER
from jaxtorch_prim.errors import InvalidValueError, UnsupportedCodeError
from jaxtorch_prim.programs.call import Call
from jaxtorch_prim.programs.source import Options, Source

MAX_LEAVES = 100_000
_CACHE_LIMIT = 128
# So many traces that differ in static values alone are a loop variable, not a set of modes.
_CHURN_LIMIT = 16
_NO_KEYWORDS = structure.flatten({}, is_array, ("kwargs",), {})


class Found(NamedTuple):
    program: Call
    body: Body
    operands: list[Any]
    # No transformation is under way, and the operands are JAX's own arrays.
    is_concrete: bool


class _Checked(NamedTuple):
    program: Call
    body: Body
    # Where each operand is among the arrays as they were passed.
    order: list[int]


class Programs:
    """The root programs of one wrapper."""

    def __init__(self, code: Code, options: Options, out_shapes: Any) -> None:
        self._code, self._options, self._out_shapes = code, options, out_shapes
        # Replaced, never changed: keys compare in Python, so other threads run mid-lookup.
        self._cache: dict[Signature, tuple[Call, Body]] = {}
        # The same entries by the types of concrete arrays, which need no second check.
        self._checked: dict[Any, _Checked] = {}
        self._has_warned = False

    def lookup(
        self,
        parameters: Mapping[str, Any],
        buffers: Mapping[str, Any] | None,
        rng: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Found:
        has_key, arguments, skeletons = rng is not None, args, None
        # A call with positional arrays alone, the usual kind, needs no taking apart.
        if has_key or kwargs or not CONCRETE_TYPES.issuperset(map(type, args)):
            skeletons, leaves = self._flatten(rng, args, kwargs)
            arguments = (*leaves.values(),)
        arrays = [*parameters.values(), *(buffers.values() if buffers else ()), *arguments]
        avals = concrete_avals(arrays)
        state_names = None if buffers is None else (*buffers,)
        key = (*parameters,), state_names, has_key, jax.enable_x64.value, avals, skeletons
        known = None if avals is None else self._checked.get(key)
        if known is not None and not known.program.source.watch.change():
            return Found(known.program, known.body, [arrays[i] for i in known.order], True)

        raise_if_jax_is_forbidden()
        if skeletons is None:
            skeletons, leaves = self._flatten(rng, args, kwargs)
        # Sorted as JAX sorts a dict, so that calls inside and outside jit share a program.
        names = _sorted(parameters), None if buffers is None else _sorted(buffers)
        given = [*_paths(parameters, buffers), *leaves]
        positions = {path: position for position, path in enumerate(given)}
        paths = [*_paths(*names), *leaves]
        by_path = {path: arrays[positions[path]] for path in paths}
        entry, operands = self._find(names, has_key, skeletons, by_path)
        if avals is not None:
            kept = self._checked if len(self._checked) < _CACHE_LIMIT else {}
            self._checked = kept | {key: _Checked(*entry, [positions[path] for path in paths])}
        return Found(*entry, operands, avals is not None)

    def _flatten(
        self, rng: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, Any], dict[structure.Path, Any]]:
        leaves: dict[structure.Path, Any] = {}
        if rng is not None:
            leaves["rng",] = key_words(rng, self._options.name)
        skeletons = (
            structure.flatten(args, is_array, ("args",), leaves),
            structure.flatten(kwargs, is_array, ("kwargs",), leaves) if kwargs else _NO_KEYWORDS,
        )
        return skeletons, leaves

    def _find(
        self,
        names: tuple[tuple[str, ...], tuple[str, ...] | None],
        has_key: bool,
        skeletons: tuple[Any, Any],
        leaves: dict[structure.Path, Any],
    ) -> tuple[tuple[Call, Body], list[Any]]:
        name = self._options.name
        if len(leaves) > MAX_LEAVES:
            raise InvalidValueError(
                f"'{name}' got {len(leaves)} arrays, and takes {MAX_LEAVES} at most. Stack them."
            )
        checked = [
            operand(array, lambda path=path: f"'{name}': {structure.show(path)}")
            for path, array in leaves.items()
        ]
        signature = Signature(
            *names,
            has_key,
            jax.enable_x64.value,
            tuple(spec for _, spec in checked),
            tuple(
                i for i, (array, spec) in enumerate(checked) if not spec.shape and _is_weak(array)
            ),
            *skeletons,
        )
        entry = self._cache.get(signature)
        if entry is None or entry[0].source.watch.change():
            entry = self._trace(signature)
            cache = self._cache | {signature: entry}
            if len(cache) > _CACHE_LIMIT:
                del cache[next(iter(cache))]
            self._cache, self._checked = cache, {}
        return entry, [array for array, _ in checked]

    def _trace(self, signature: Signature) -> tuple[Call, Body]:
        self._warn_of_churn(signature)
        module, name = self._code.module, self._options.name
        body = Body(self._code, signature)
        own = []
        if module is not None:
            given = dict(zip(body.weight_names, signature.inputs, strict=False))
            for kind, names in ((PARAMETER, signature.parameter_names), (BUFFER, body.state_names)):
                weights.check_against(module, kind, {n: given[n] for n in names}, name)
            own = [slot for slot in weights.slots(module) if slot.name not in given]
        skeletons = signature.args, signature.kwargs
        statics = [value for part in skeletons for _, value in structure.statics(part, ())]
        within_reach = list(captured_modules([self._code.function, *statics], module))
        errors = []
        for device_type in _likely_device_types([slot.tensor for slot in own]):
            watch = ModuleWatch(within_reach)
            source = Source(self._options, device_type, watch)
            if module is not None and not self._options.has_side_effect:
                watch.add_wrapped(module)
                watch.add_slots((slot.table, slot.attribute, slot.tensor) for slot in own)
            try:
                return Call(source, body, signature.inputs, self._declared(body, signature)), body
            except UnsupportedCodeError as error:
                error.args = (f"'{name}': {error}",)
                raise
            except Exception as error:
                errors.append(error)
        raise errors[0]

    def _declared(self, body: Body, signature: Signature) -> list[Any] | None:
        out_shapes = self._out_shapes
        if out_shapes is None:
            return None
        if callable(out_shapes):
            specs = signature.inputs[body.weight_count + body.has_key :]
            structs = (jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)) for spec in specs)
            args, kwargs = body.arguments(structs)
            out_shapes = out_shapes(*args, **kwargs)
        state = signature.inputs[len(signature.parameter_names) : body.weight_count]
        return [*body.results.declare(out_shapes), *state]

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
            stacklevel=7,
        )


def _sorted(weights: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(sorted(weights, key=str))


def _paths(parameters: Iterable[str], buffers: Iterable[str] | None) -> list[structure.Path]:
    return [*(("params", n) for n in parameters), *(("buffers", n) for n in buffers or ())]


def _is_weak(array: Any) -> bool:
    return bool(jax.typeof(array).weak_type)


def _likely_device_types(own_weights: list[torch.Tensor]) -> list[str]:
    """Where to find shapes, in order. Where the call will run is unknown until it is lowered."""
    for tensor in own_weights:
        if tensor.dim():
            return [tensor.device.type]
    has_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
    return ["cuda", "cpu"] if has_gpu else ["cpu"]
