"""Sizes that depend on values, and the numbers that code computes from them.

`nonzero` gives a *symbol* for its number of rows. A `Formula` is any number or condition that
follows from symbols. Sums and products are kept as polynomials, so equal sizes are equal formulas.
SymPy would do that too, at about a hundred times the cost for each operator that is recorded.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "eq", "lt"
# What the functions in a formula's text do to Python's numbers.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "both": lambda a, b: a and b,
    "either": lambda a, b: a or b,
    "is_not": operator.not_,
    "choose": lambda flag, a, b: a if flag else b,
    **{name: getattr(operator, name) for name in _OPERATORS},
}
_CONDITIONS = "eq", "lt", "both", "either", "is_not"
_SYMBOL = re.compile(r"\b[sn]\d+\b")
# A polynomial: the coefficient of each product of factors. The constant's product is empty.
_Terms = dict[tuple["Formula", ...], int]


class Formula:
    """An integer, a float or a condition. Two are equal if their texts are.

    `<` and `>` compare `typical` values, which suits a pass that sorts strides or weighs memory.
    """

    __slots__ = "is_natural", "kind", "symbols", "terms", "text", "typical"

    def __init__(
        self, text: str, kind: type, typical: Any, is_natural: bool, terms: _Terms | None = None
    ) -> None:
        self.text, self.kind = text, kind
        # Its value if the symbols are large, and unrelated to one another.
        self.typical = typical
        # Whether it is known to be at least zero.
        self.is_natural = is_natural
        self.symbols: tuple[str, ...] = tuple(dict.fromkeys(_SYMBOL.findall(text)))
        # None if it is a symbol or a function's result.
        self.terms = terms

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.text == other.text

    def __lt__(self, other: Any) -> bool:
        return self.typical < typical(other)

    def __le__(self, other: Any) -> bool:
        return self.typical <= typical(other)

    def __gt__(self, other: Any) -> bool:
        return self.typical > typical(other)

    def __ge__(self, other: Any) -> bool:
        return self.typical >= typical(other)

    def __add__(self, other: Any) -> Any:
        return applied("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return applied("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        return applied("sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        return applied("sub", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return applied("floordiv", self, other)

    def __neg__(self) -> Any:
        return applied("mul", self, -1)

    def on(self, values: Mapping[str, Any], functions: Mapping[str, Any] = FUNCTIONS) -> Any:
        """Returns its value, given those of its symbols."""
        return eval(_compiled(self.text), dict(functions), values)

    def substituted(self, values: Mapping[str, Any]) -> Any:
        """Returns it with these numbers or formulas in place of some of its symbols."""
        if values.keys().isdisjoint(self.symbols):
            return self
        return self.on(
            {name: symbol_named(name) for name in self.symbols} | dict(values), _SYMBOLIC
        )

    def as_function(self) -> str:
        """Returns Python that takes its `symbols` in order, whatever they are named."""
        names = {name: f"x{i}" for i, name in enumerate(self.symbols)}
        body = _SYMBOL.sub(lambda found: names[found[0]], self.text)
        return f"lambda {', '.join(names.values())}: {body}"


_compiled = functools.lru_cache(maxsize=4096)(lambda text: compile(text, "<size>", "eval"))


def symbol_named(name: str) -> Formula:
    """`s0`, `s1`, ... are sizes, and `n0`, `n1`, ... are integers of either sign."""
    return Formula(name, int, 1009 + 30 * int(name[1:]), name[0] == "s")


def typical(number: Any) -> Any:
    return number.typical if isinstance(number, Formula) else number


def kind_of(number: Any) -> type:
    return number.kind if isinstance(number, Formula) else type(number)


def is_natural(number: Any) -> bool:
    return number.is_natural if isinstance(number, Formula) else number >= 0


def terms_of(number: Any) -> _Terms:
    if isinstance(number, Formula):
        return number.terms or {(number,): 1}
    return {(): int(number)} if number else {}


def applied(name: str, *args: Any) -> Any:
    """Returns one of `FUNCTIONS` of numbers and formulas, as a plain number where that is known."""
    if not any(isinstance(arg, Formula) for arg in args):
        return FUNCTIONS[name](*args)
    kinds = set(map(kind_of, args))
    if name in _CONDITIONS[2:] or name == "choose":
        simpler = _logic(name, *args)
    else:
        simpler = None if float in kinds else _integers(name, *args)
    return _call(name, args, kinds) if simpler is None else simpler


_SYMBOLIC = {name: functools.partial(applied, name) for name in FUNCTIONS}


def _call(name: str, args: tuple[Any, ...], kinds: set[type]) -> Formula:
    kind: type = float if float in kinds or name in ("truediv", "float") else int
    if name in _CONDITIONS:
        kind = bool
    elif name in ("floor", "ceil", "trunc"):
        kind = int
    signs = [*map(is_natural, args)]
    natural = name == "abs" or (any(signs) if name == "max" else all(signs) and name != "sub")
    texts = (f"float('{x}')" if type(x) is float and not math.isfinite(x) else x for x in args)
    text = f"{name}({', '.join(map(str, texts))})"
    return Formula(text, kind, FUNCTIONS[name](*map(typical, args)), natural)


def _logic(name: str, first: Any, *others: Any) -> Any:
    if name == "choose":
        return None if isinstance(first, Formula) else others[not first]
    for one, other in ((first, *others), (*others, first)) if others else ():
        if not isinstance(one, Formula):
            return other if one == (name == "both") else one
    return None


def _integers(name: str, a: Any, b: Any = None) -> Any:
    """Returns None if there is nothing simpler than the call itself."""
    if name in ("add", "sub"):
        return _sum(a, b, 1 if name == "add" else -1)
    if name == "mul":
        return _product(a, b)
    if name in ("floordiv", "mod") and (quotient := _exact_quotient(a, b)) is not None:
        return quotient if name == "floordiv" else 0
    if name in ("floor", "ceil", "trunc") or (name == "abs" and is_natural(a)):
        return a
    if name == "pow" and b in (1, 2, 3):
        return math.prod([a] * b)
    if name in ("min", "max"):
        if is_natural(b - a) or is_natural(a - b):
            return a if is_natural(b - a) == (name == "min") else b
    elif name == "lt" and (is_natural(b - a - 1) or is_natural(a - b)):
        return is_natural(b - a - 1)
    elif name == "eq":
        return _equality(a - b)
    return None


def _equality(difference: Any) -> Any:
    if not isinstance(difference, Formula):
        return difference == 0
    if is_natural(difference - 1) or is_natural(-difference - 1):
        return False
    terms = terms_of(difference)
    divisor = math.gcd(*(count for factors, count in terms.items() if factors))
    if terms.get((), 0) % divisor:
        return False
    # So that `a == b`, `b == a` and `3 * a == 3 * b` are one condition.
    divisor *= 1 if terms[max(terms, key=repr)] > 0 else -1
    reduced = _polynomial({factors: count // divisor for factors, count in terms.items()})
    return _call("eq", (reduced, 0), {int})


def _sum(a: Any, b: Any, sign: int) -> Any:
    terms = dict(terms_of(a))
    for factors, count in terms_of(b).items():
        terms[factors] = terms.get(factors, 0) + sign * count
    return _polynomial(terms)


def _product(a: Any, b: Any) -> Any:
    terms: _Terms = {}
    for these, count in terms_of(a).items():
        for those, other_count in terms_of(b).items():
            factors = tuple(sorted(these + those, key=repr))
            terms[factors] = terms.get(factors, 0) + count * other_count
    return _polynomial(terms)


def _exact_quotient(a: Any, b: Any) -> Any:
    """Divides by long division. Returns None if something is left over."""
    quotient: Any = 0
    divisor = terms_of(b)
    if not divisor:
        return None
    leading = max(divisor, key=_degree)
    while terms := terms_of(a):
        top = max(terms, key=_degree)
        left = list(top)
        for factor in leading:
            if factor not in left:
                return None
            left.remove(factor)
        if terms[top] % divisor[leading]:
            return None
        step = _polynomial({tuple(left): terms[top] // divisor[leading]})
        quotient, a = quotient + step, a - step * b
    return quotient


def _degree(factors: tuple[Formula, ...]) -> tuple[int, list[str]]:
    return len(factors), [factor.text for factor in factors]


def _polynomial(terms: _Terms) -> Any:
    terms = {factors: terms[factors] for factors in sorted(terms, key=_degree) if terms[factors]}
    if not any(terms):
        return terms.get((), 0)
    if len(terms) == 1:
        ((factors, count),) = terms.items()
        if len(factors) == count == 1:
            return factors[0]
    parts, value, natural = [], 0, True
    for factors, count in terms.items():
        parts.append("*".join(map(str, factors if count == 1 and factors else (count, *factors))))
        value += count * math.prod(factor.typical for factor in factors)
        natural &= count > 0 and all(factor.is_natural for factor in factors)
    return Formula(" + ".join(reversed(parts)), int, value, natural, terms)
