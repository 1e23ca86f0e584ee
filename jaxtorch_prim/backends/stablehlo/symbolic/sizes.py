"""Converts between JAX's symbolic dimensions and torch's, which are SymPy expressions."""

import bisect
import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jaxtorch_prim._compat.torch_operators import schema
from jaxtorch_prim._compat.torch_symbolic import Symbols, expression
from jaxtorch_prim.backends.stablehlo.arrays import Array, convert, is_at_least, jax_dtype
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Node, Value
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import map_leaves

# A Python int, or one of JAX's dimension expressions.
Dim = Any

_VARIABLE = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")
_LARGEST_BOUND = 2**31
_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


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
    """The symbols of one recording, in which some variables have `fixed` values.

    `values` has an example for each variable. With none, every conversion changes nothing.
    """

    def __init__(self, values: dict[str, int], fixed: dict[str, int]) -> None:
        self.fixed, self._values = fixed, values | fixed
        self._symbols: dict[Dim, torch.SymInt] = {}
        self._dims: dict[Any, Dim] = {}

    @functools.cached_property
    def symbols(self) -> Symbols:
        return Symbols()

    def resolved(self, shape: Iterable[Dim]) -> tuple[Dim, ...]:
        return tuple(substituted(dim, self.fixed) for dim in shape)

    def spec(self, array: Any) -> Spec:
        """Returns an array's shape and dtype, for the recorder."""
        return Spec(self.to_torch(array.shape), Spec.of(array).dtype)

    def to_torch(self, item: Any) -> Any:
        """Returns an operator's arguments, with a symbol for each of JAX's dimensions."""
        if isinstance(item, (list, tuple)):
            return type(item)(map(self.to_torch, item))
        if isinstance(item, dict):
            return {name: self.to_torch(part) for name, part in item.items()}
        if not jax.export.is_symbolic_dim(item):
            return item
        if item not in self._symbols:
            if (example := substituted(item, self._values)) < 2:
                raise TracingError(f"the size {item} is never more than 1")
            size = self._symbols[item] = self.symbols.new_size(example)
            self._dims[expression(size)] = item
        return self._symbols[item]

    def node_to_jax(self, node: Node, operands: Sequence[Array]) -> tuple[Node, list[Array]]:
        """Returns the node with JAX's dimensions as its shapes, and the arrays that it then takes.

        A symbol that stands for a number, as in `x / len(x)`, becomes one more operand.
        """
        if not self._dims:
            return node, list(operands)
        values = {
            value: dataclasses.replace(value, shape=tuple(map(self.to_jax, value.shape)))
            for value in (*node.operands, *node.results)
        }
        arrays = {values[v]: array for v, array in zip(node.operands, operands, strict=True)}
        declared = schema(node.overload).arguments if node.overload else []
        names = ["key"] * isinstance(node.op, Draw) + [argument.name for argument in declared]
        takes_sizes = {a.name for a in declared if "int" in str(a.type).lower()}

        def converted(name: str, item: Any) -> Any:
            if type(item) not in _DTYPES or name in takes_sizes:
                return map_leaves(self.to_jax, item, torch.SymInt)
            number = Value((), (), 0, _DTYPES[type(item)], torch.device("cpu"), object())
            arrays[number] = convert(self.array(expression(item)), jax_dtype(number.dtype))
            return number

        node = node.renamed(values)
        if declared:
            args = tuple(map(converted, names, node.args))
            kwargs = {name: converted(name, item) for name, item in node.kwargs.items()}
            node = dataclasses.replace(node, args=args, kwargs=kwargs)
        return node, [arrays[value] for value in node.operands]

    def broken_condition(self, name: str, value: int) -> str | None:
        """Returns what the run took for granted, and is false with this value for one variable."""
        values = self._values | {name: value}
        numbers = {symbol: substituted(dim, values) for symbol, dim in self._dims.items()}
        names = {str(symbol): str(dim) for symbol, dim in self._dims.items()}
        broken = (str(x) for x in self.symbols.conditions() if not x.subs(numbers))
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
        for condition in self.symbols.conditions():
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
