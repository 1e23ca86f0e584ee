"""A state dict lists a tied weight under each of its names. A call takes it once."""

import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from jaxtorch_prim.errors import DerivativeError, InvalidValueError
from jaxtorch_prim.exchange.operands import operand
from jaxtorch_prim.modules import weights


def other_names(module: nn.Module) -> dict[str, str]:
    """Maps each further name of a tied weight to the one that `f.params()` has."""
    own = {id(slot.tensor): slot.name for slot in weights.slots(module)}
    try:
        places = weights.places(module)
    except RecursionError:  # A module that holds its own parent has no state dict.
        return {}
    found = {name: own.get(id(place.tensor), name) for name, place in places.items()}
    return {name: first for name, first in found.items() if name != first}


def with_each_weight_once(
    module: nn.Module, values: Mapping[str, Any], *, can_raise: bool
) -> dict[str, Any]:
    """Checks that a weight's names agree. Without `can_raise`, a compiled call gives NaN if not."""
    once = dict(values)
    for name, first in other_names(module).items():
        if name not in once:
            continue
        other = once.pop(name)
        kept = once.setdefault(first, other)
        if not _is_same_memory(kept, other):
            once[first] = _checked(kept, other, (first, name), can_raise)
    return once


def _is_same_memory(a: Any, b: Any) -> bool:
    return a is b or (
        isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.is_set_to(b)
    )


def _checked(kept: Any, other: Any, names: tuple[str, str], can_raise: bool) -> Any:
    kept, other = (
        operand(kept, lambda: repr(names[0]))[0],
        operand(other, lambda: repr(names[1]))[0],
    )
    require = functools.partial(_require_equal, names)
    if kept.shape != other.shape:
        require(False)
    are_equal = jnp.array_equal(kept, _without_derivative(names, other), equal_nan=True)
    if not isinstance(are_equal, jax.core.Tracer):
        require(are_equal)
        return kept
    is_inexact = jnp.issubdtype(kept.dtype, jnp.inexact)
    if can_raise or not is_inexact:
        flag = jax.ShapeDtypeStruct((), bool)
        are_equal = jax.pure_callback(require, flag, are_equal, vmap_method="expand_dims")
    # XLA would drop a check that no result depends on.
    return jnp.where(are_equal, kept, jnp.full((), jnp.nan if is_inexact else 0, kept.dtype))


def _require_equal(names: tuple[str, str], are_equal: Any) -> Any:
    if not np.all(are_equal):
        raise InvalidValueError(
            f"{names[0]!r} and {names[1]!r} are one tied weight in the module, but were given "
            f"different values. Pass only {names[0]!r}, as f.params() does."
        )
    return are_equal


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(names: tuple[str, str], array: Any) -> Any:
    return array


@_without_derivative.defjvp
def _refuse_derivative(names: tuple[str, str], *_: Any) -> NoReturn:
    raise DerivativeError(
        f"{names[0]!r} and {names[1]!r} are one tied weight in the module, and an optimiser would "
        f"move the two apart. Differentiate a dict with only {names[0]!r}, such as f.params()."
    )
