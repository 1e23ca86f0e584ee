"""Takes a Python call apart, into its arrays and a signature that describes the rest."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import torch

from jaxtorch_prim._compat.jax_internals import (
    CONCRETE_TYPES,
    concrete_avals,
    is_transforming,
    raise_if_jax_is_forbidden,
)
from jaxtorch_prim.calls.arguments import flatten
from jaxtorch_prim.errors import InvalidValueError
from jaxtorch_prim.exchange.operands import key_words, operand
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.objects.kinds import kind_of
from jaxtorch_prim.programs.origin import CallLayout, Options
from jaxtorch_prim.pytrees.skeleton import Path, Skeleton, show, static_nodes

MAX_LEAVES = 100_000
# How many signatures a wrapper remembers.
MOST_SIGNATURES = 128

_NO_KEYWORDS = flatten({}, "kwargs", {}, False)


class Signature(NamedTuple):
    """Everything about a call but the values of its arrays."""

    layout: CallLayout
    x64: bool
    default_dtype: torch.dtype
    inputs: tuple[Spec, ...]
    # The inputs that stand for Python numbers.
    weak: tuple[int, ...]
    args: Skeleton
    kwargs: Skeleton

    @property
    def has_only_arrays(self) -> bool:
        """Whether the arguments are all positional arrays, which need no putting together."""
        assert self.args and self.kwargs
        return not self.kwargs.children and not any(self.args.children)  # type: ignore[union-attr]

    def static_objects(self) -> dict[str, Any]:
        """Returns the arguments, and parts of them, that are no arrays and may hold state."""
        if self.has_only_arrays:
            return {}
        found = (*static_nodes(self.args, ("args",)), *static_nodes(self.kwargs, ("kwargs",)))
        return {show(path): static.value for path, static in found if kind_of(static.value)}


class Invocation(NamedTuple):
    """One call of a wrapper, taken apart."""

    signature: Signature
    # In the order of the signature's layout.
    operands: list[Any]
    paths: list[Path]
    # No transformation is under way, so the operands have values.
    is_direct: bool


class _Known(NamedTuple):
    signature: Signature
    paths: list[Path]
    # Where each operand is among the arrays as they were passed.
    order: list[int]


class CallParser:
    """It remembers the types of JAX's own arrays that have passed its checks."""

    def __init__(self, options: Options) -> None:
        self._name, self._has_side_effect = options.name, options.has_side_effect
        self._known: dict[Any, _Known] = {}

    def parse(
        self,
        parameters: Mapping[str, Any],
        buffers: Mapping[str, Any],
        rng: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Invocation:
        has_key, arguments, skeletons = rng is not None, args, None
        # A call with positional arrays alone, the usual kind, needs no taking apart.
        if has_key or kwargs or not CONCRETE_TYPES.issuperset(map(type, args)):
            skeletons, leaves = self._flatten(rng, args, kwargs)
            arguments = (*leaves.values(),)
        arrays = [*parameters.values(), *buffers.values(), *arguments]
        avals = concrete_avals(arrays)
        settings = jax.enable_x64.value, torch.get_default_dtype()
        key = (*parameters,), (*buffers,), has_key, settings, avals, skeletons
        if avals is not None and (known := self._known.get(key)):
            signature = known.signature
            if skeletons is not None:  # They are equal, but may hold other objects.
                signature = signature._replace(args=skeletons[0], kwargs=skeletons[1])
            return Invocation(signature, [arrays[i] for i in known.order], known.paths, True)

        raise_if_jax_is_forbidden()
        if skeletons is None:
            skeletons, leaves = self._flatten(rng, args, kwargs)
        # Sorted as JAX sorts a dict, so that calls inside and outside jit share a program.
        layout = CallLayout(_sorted(parameters), _sorted(buffers), has_key)
        given = [*_paths(parameters, buffers), *leaves]
        positions = {path: position for position, path in enumerate(given)}
        paths = [*_paths(layout.parameter_names, layout.buffer_names), *leaves]
        order = [positions[path] for path in paths]
        operands, specs = self._checked([arrays[i] for i in order], paths)
        weak = tuple(i for i, spec in enumerate(specs) if not spec.shape and _is_weak(operands[i]))
        signature = Signature(layout, *settings, specs, weak, *skeletons)
        if avals is not None:
            self._known = with_entry(self._known, key, _Known(signature, paths, order))
        has_tracers = any(isinstance(array, jax.core.Tracer) for array in operands)
        return Invocation(signature, operands, paths, not (has_tracers or is_transforming()))

    def _flatten(
        self, rng: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Skeleton, Skeleton], dict[Path, Any]]:
        leaves: dict[Path, Any] = {}
        if rng is not None:
            leaves["rng",] = key_words(rng, self._name)
        positional = flatten(args, "args", leaves, self._has_side_effect)
        named = flatten(kwargs, "kwargs", leaves, self._has_side_effect) if kwargs else _NO_KEYWORDS
        return (positional, named), leaves

    def _checked(self, arrays: list[Any], paths: list[Path]) -> tuple[list[Any], tuple[Spec, ...]]:
        if len(arrays) > MAX_LEAVES:
            raise InvalidValueError(
                f"'{self._name}' got {len(arrays)} arrays, and takes {MAX_LEAVES} at most. "
                "Stack them."
            )
        checked = [
            operand(array, lambda path=path: f"'{self._name}': {show(path)}")
            for path, array in zip(paths, arrays, strict=True)
        ]
        return [array for array, _ in checked], tuple(spec for _, spec in checked)


def with_entry(cache: dict[Any, Any], key: Any, value: Any) -> dict[Any, Any]:
    """Returns a cache with this entry, and without its oldest if it is full.

    The old cache is left as it is: keys compare in Python, so other threads run during a lookup.
    """
    cache = cache | {key: value}
    if len(cache) > MOST_SIGNATURES:
        del cache[next(iter(cache))]
    return cache


def _sorted(weights: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(sorted(weights, key=str))


def _paths(parameters: Iterable[str], buffers: Iterable[str]) -> list[Path]:
    return [*(("params", n) for n in parameters), *(("buffers", n) for n in buffers)]


def _is_weak(array: Any) -> bool:
    return bool(jax.typeof(array).weak_type)
