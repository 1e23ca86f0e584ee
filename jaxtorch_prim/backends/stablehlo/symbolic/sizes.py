"""Converts between JAX's symbolic dimensions and torch's, which are SymPy expressions."""

import bisect
import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jaxtorch_prim._compat.torch_symbolic import SymbolicFakes, expression
from jaxtorch_prim.backends.stablehlo.arrays import Array, is_at_least
from jaxtorch_prim.errors import TracingError

# A Python int, or one of JAX's dimension expressions.
Dim = Any

_VARIABLE = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")
_LARGEST_BOUND = 2**31


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *items: functools.reduce(function, items)


# By the names of SymPy's and torch's classes.
_ON_DIMS: dict[str, Callable[..., Any]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _folded(operator.pow)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _folded(operator.floordiv)),
    **dict.fromkeys(("Mod", "PythonMod"), _folded(operator.mod)),
    "Max": _folded(jax.core.max_dim),
    "Min": _folded(jax.core.min_dim),
    "Identity": lambda x: x,
}
_IN_TEXT = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": jax.core.max_dim,
    "min": jax.core.min_dim,
}
_ON_ARRAYS = _ON_DIMS | {
    "Max": _folded(jnp.maximum),
    "Min": _folded(jnp.minimum),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    "ToFloat": lambda x: x * 1.0,
    "OpaqueUnaryFn_sqrt": jnp.sqrt,
    "TruncToInt": lambda x: x.astype(int),
    "FloorToInt": lambda x: jnp.floor(x).astype(int),
    "CeilToInt": lambda x: jnp.ceil(x).astype(int),
    "Equality": jnp.equal,
    "Unequality": jnp.not_equal,
    "LessThan": jnp.less_equal,
    "StrictLessThan": jnp.less,
    "GreaterThan": jnp.greater_equal,
    "StrictGreaterThan": jnp.greater,
    "And": _folded(jnp.logical_and),
    "Or": _folded(jnp.logical_or),
    "Not": jnp.logical_not,
    "BooleanTrue": lambda: True,
    "BooleanFalse": lambda: False,
}


def variables(dims: Iterable[Dim]) -> dict[str, Dim]:
    return {
        name: jax.export.symbolic_shape(name, scope=dim.scope)[0]
        for dim in dims
        if jax.export.is_symbolic_dim(dim)
        for name in _VARIABLE.findall(str(dim))
    }


def substituted(dim: Dim, values: Mapping[str, int]) -> Dim:
    """JAX shows a dimension's parts only as text, which is close to Python's."""
    if not jax.export.is_symbolic_dim(dim):
        return dim
    known = variables([dim]) | dict(values)
    text = _VARIABLE.sub(lambda name: f"known[{name[0]!r}]", str(dim)).replace("^", "**")
    return eval(text, {"__builtins__": {}, "known": known, **_IN_TEXT})


def bounds(variable: Dim) -> range:
    """The values that JAX's constraints leave it."""

    def first(is_past: Callable[[int], bool]) -> int:
        return bisect.bisect_left(range(_LARGEST_BOUND), True, key=is_past)

    least = first(lambda n: not is_at_least(variable, n + 1))
    return range(least, first(lambda n: is_at_least(n, variable)) + 1)


def examples(known: Mapping[str, Dim]) -> dict[str, int]:
    """Returns a value for each variable, within its bounds and unlike a model's own sizes."""
    ranges = ((name, bounds(known[name])) for name in sorted(known))
    return {name: values[: 7 + 4 * i][-1] for i, (name, values) in enumerate(ranges)}


class Sizes:
    """The symbols of one run, in which some variables have `fixed` values."""

    def __init__(self, values: dict[str, int], fixed: dict[str, int]) -> None:
        self.fakes, self.fixed, self._values = SymbolicFakes(), fixed, values | fixed
        self._symbols: dict[Dim, torch.SymInt] = {}
        self._dims: dict[Any, Dim] = {}

    def resolved(self, shape: Iterable[Dim]) -> tuple[Dim, ...]:
        return tuple(substituted(dim, self.fixed) for dim in shape)

    def to_torch(self, dim: Dim) -> Any:
        if not jax.export.is_symbolic_dim(dim):
            return dim
        if dim not in self._symbols:
            if (example := substituted(dim, self._values)) < 2:
                raise TracingError(f"the size {dim} is never more than 1")
            size = self._symbols[dim] = self.fakes.new_size(example)
            self._dims[expression(size)] = dim
        return self._symbols[dim]

    def broken_condition(self, name: str, value: int) -> str | None:
        """Returns what the run took for granted, and is false with this value for one variable."""
        values = self._values | {name: value}
        numbers = {symbol: substituted(dim, values) for symbol, dim in self._dims.items()}
        names = {str(symbol): str(dim) for symbol, dim in self._dims.items()}
        broken = (str(x) for x in self.fakes.conditions() if not x.subs(numbers))
        return next((_VARIABLE.sub(lambda x: names.get(x[0], x[0]), text) for text in broken), None)

    def to_jax(self, size: Any) -> Dim:
        if not isinstance(size, torch.SymInt):
            return size
        dim = self._evaluated(expression(size), _ON_DIMS, lambda dim: dim)
        if jax.export.is_symbolic_dim(dim):
            self._symbols.setdefault(dim, size)
        return dim

    def array(self, formula: Any) -> Array:
        """Computes a SymPy expression when the call runs."""
        return jnp.asarray(self._evaluated(formula, _ON_ARRAYS, jnp.asarray))

    def check_free(self) -> None:
        """Raises if the code has made a symbol equal to a number, or to another symbol."""
        for condition in self.fakes.conditions():
            if type(condition).__name__ == "Equality" and any(x.is_Symbol for x in condition.args):
                a, b = (self._evaluated(x, _ON_DIMS, lambda dim: dim) for x in condition.args)
                if a != b:
                    raise TracingError(
                        f"it works only where {a} is {b}, as it does after int() of a size or a "
                        "loop over one"
                    )

    def _evaluated(self, formula: Any, table: dict[str, Any], leaf: Callable[[Dim], Any]) -> Any:
        if formula.is_Symbol:
            return leaf(self._dims[formula])
        if formula.is_Number:
            return int(formula) if formula.is_Integer else float(formula)
        if (function := table.get(type(formula).__name__)) is None:
            raise TracingError(f"JAX has no form of the size {formula}")
        return function(*(self._evaluated(part, table, leaf) for part in formula.args))
