"""A stand-in for a number that the code changes in every call, which notes how the code uses it.

Such a number is harmless only if it decides nothing. Arithmetic gives another stand-in, so that
`self.step += 1` and `elapsed = now - self.last` are no use yet. A comparison is noted, and can be
made to come out the other way. Any other use lets the value escape.
"""

import operator
from collections.abc import Callable, Collection
from typing import Any


class Uses:
    """What some runs of the code have done with their stand-ins."""

    def __init__(self, flipped: Collection[int] = ()) -> None:
        """The comparisons with these numbers, counted from 0, get the opposite answer."""
        self._flipped = flipped
        # The most comparisons that any one run has made, and those of the present run.
        self.comparisons = self._count = 0
        self.has_stand_ins = self.has_escaped = False

    def restart(self) -> None:
        self._count = 0

    def stand_in(self, number: Any) -> "Counter":
        self.has_stand_ins = True
        return Counter(number, self)

    def answer(self, true_answer: bool) -> bool:
        is_flipped = self._count in self._flipped
        self._count += 1
        self.comparisons = max(self.comparisons, self._count)
        return true_answer != is_flipped


class Counter:
    """It is no subclass of `int`, since C code reads the value of one without a call."""

    def __init__(self, value: Any, uses: Uses) -> None:
        self._value, self._uses = value, uses

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __repr__(self) -> str:
        return repr(self._value)

    def __format__(self, specification: str) -> str:
        return format(self._value, specification)

    def __bool__(self) -> bool:
        return self._uses.answer(bool(self._value))


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Counter, *others: Any) -> Any:
        result = function(self._value, *map(_value_of, others))
        if type(result) in (int, float):
            return Counter(result, self._uses)
        self._uses.has_escaped = True
        return result

    return method


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Counter, other: Any) -> Any:
        result = function(self._value, _value_of(other))
        if type(result) is bool:
            return self._uses.answer(result)
        self._uses.has_escaped = True
        return result

    return method


def _escape(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def method(self: Counter) -> Any:
        self._uses.has_escaped = True
        return function(self._value)

    return method


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda ours, theirs: function(theirs, ours)


def _value_of(number: Any) -> Any:
    return number._value if type(number) is Counter else number


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "xor":
    _function = getattr(operator, f"__{_name}__")
    setattr(Counter, f"__{_name}__", _arithmetic(_function))
    setattr(Counter, f"__r{_name}__", _arithmetic(_reflected(_function)))
for _name, _function in ("neg", operator.neg), ("abs", abs), ("round", round):
    setattr(Counter, f"__{_name}__", _arithmetic(_function))
for _name in "lt", "le", "eq", "ne", "gt", "ge":
    setattr(Counter, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name, _function in ("int", int), ("index", operator.index), ("float", float), ("hash", hash):
    setattr(Counter, f"__{_name}__", _escape(_function))
