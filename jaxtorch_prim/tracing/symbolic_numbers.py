"""What torch and the user's code hold in place of a size that only a run will know.

Torch's C++ computes with a `torch.SymInt` by calling methods of its node, so `SizeNode` sees every
use. Arithmetic gives a new formula. Whatever needs a plain number or a branch asks the recording,
which then checks that answer in each call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from jaxtorch_prim.ir.formulas import Formula, applied, kind_of, typical
from jaxtorch_prim.ir.sizes import contiguous_strides


class Questions(Protocol):
    """What a node asks of its recording."""

    has_shown_symbols: bool

    def known(self, number: Any) -> Any:
        """Returns it as a plain number if the graph's checks settle it, or else as a formula."""

    def decide(self, number: Any) -> Any:
        """Returns a plain number for it, which the graph checks."""

    def expect(self, condition: Any) -> bool:
        """Has the graph check a condition that torch would raise an error for."""


class SizeNode:
    """The interface of torch's `SymNode`, for a formula or a plain number."""

    __slots__ = "number", "questions"
    hint = constant = expr = None

    def __init__(self, questions: Questions, number: Any) -> None:
        self.questions, self.number = questions, number

    def __repr__(self) -> str:
        return repr(self.number)

    str = _graph_repr = __repr__

    def _wrap(self, number: Any) -> "SizeNode":
        return SizeNode(self.questions, number)

    wrap_int = wrap_float = wrap_bool = _wrap

    def clone(self) -> "SizeNode":
        return self

    def is_int(self) -> bool:
        return kind_of(self.number) is int

    def is_float(self) -> bool:
        return kind_of(self.number) is float

    def is_bool(self) -> bool:
        return kind_of(self.number) is bool

    def is_symbolic(self) -> bool:
        return isinstance(self.number, Formula)

    def is_constant(self) -> bool:
        return not self.is_symbolic()

    has_hint = is_constant

    def is_nested_int(self) -> bool:
        return False

    def nested_int(self) -> None:
        return None

    def maybe_as_int(self) -> int | None:
        return None if self.is_symbolic() else self.number

    def _decide(self, *place: Any) -> Any:
        return self.questions.decide(self.number)

    guard_int = guard_float = guard_bool = guard_size_oblivious = int_ = bool_ = _decide

    def expect_true(self, *place: Any) -> bool:
        return self.questions.expect(self.number)

    # Torch asks these before a shortcut, and its other way is right for every size.

    def guard_or_false(self, *place: Any) -> bool:
        return self.questions.known(self.number) is True

    statically_known_true = guard_or_false

    def guard_or_true(self, *place: Any) -> bool:
        return self.questions.known(self.number) is not False

    def _has_order(self, shape: Sequence[Any], strides: Sequence[Any], order: Any) -> "SizeNode":
        sizes, steps = ([typical(x[axis].number) for axis in order] for x in (shape, strides))
        axes = zip(sizes, steps, contiguous_strides(sizes), strict=True)
        return self._wrap(all(size == 1 or step == wanted for size, step, wanted in axes))

    def is_contiguous(self, shape: Sequence[Any], strides: Sequence[Any]) -> "SizeNode":
        return self._has_order(shape, strides, range(len(shape)))

    def _is_channels_last(self, shape: Sequence[Any], strides: Sequence[Any]) -> "SizeNode":
        return self._has_order(shape, strides, [0, *range(2, len(shape)), 1])

    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = _is_channels_last
    is_channels_last_strides_2d = is_channels_last_strides_3d = _is_channels_last

    def is_non_overlapping_and_dense(self, shape: Any, strides: Any) -> "SizeNode":
        order = sorted(range(len(shape)), key=lambda axis: -typical(strides[axis].number))
        return self._has_order(shape, strides, order)


def _named(name: str) -> Callable[..., Any]:
    return lambda *numbers: applied(name, *numbers)


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": _named("eq"),
    "ne": lambda a, b: applied("is_not", applied("eq", a, b)),
    "lt": _named("lt"),
    "gt": lambda a, b: applied("lt", b, a),
    "le": lambda a, b: applied("is_not", applied("lt", b, a)),
    "ge": lambda a, b: applied("is_not", applied("lt", a, b)),
}
_ARITHMETIC = {n: _named(n) for n in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")}
_UNARY = {name: _named(name) for name in ("abs", "floor", "ceil", "trunc")} | {
    "neg": lambda a: applied("mul", a, -1),
    "pos": lambda a: a,
}
_NODE_METHODS = {
    "sym_min": "min",
    "sym_max": "max",
    "sym_float": "float",
    "sym_not": "is_not",
    "sym_ite": "choose",
    "sym_and": "both",
    "sym_or": "either",
    "and_": "both",
    "or_": "either",
    "int_truediv": "truediv",
    "float_truediv": "truediv",
    "int_floordiv": "floordiv",
    "float_pow": "pow",
    "pow_by_natural": "pow",
}


def _node_method(function: Callable[..., Any]) -> Callable[..., SizeNode]:
    return lambda *nodes: nodes[0].wrap_int(function(*(node.number for node in nodes)))


for _name, _function in (_COMPARISONS | _ARITHMETIC | _UNARY).items():
    setattr(SizeNode, _name, _node_method(_function))
for _name, _target in _NODE_METHODS.items():
    setattr(SizeNode, _name, _node_method(_named(_target)))


class _LikePython:
    """Behaves as the plain number would, for `isinstance`, `hash` and `str` too.

    Torch's own classes do not, so code could take another branch for them than in PyTorch.
    """

    node: SizeNode

    def _plain(self) -> Any:
        return self.node.questions.decide(self.node.number)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self._plain())

    def __int__(self) -> int:
        return int(self._plain())

    def __float__(self) -> float:
        return float(self._plain())

    def __round__(self, digits: Any = None) -> Any:
        return round(self._plain(), digits)

    def __repr__(self) -> str:
        return repr(self._plain())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self._plain(), dtype)

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)


class Integer(_LikePython, torch.SymInt):  # type: ignore[misc]
    __class__ = property(lambda _: int)


class Real(_LikePython, torch.SymFloat):  # type: ignore[misc]
    __class__ = property(lambda _: float)


def _operator(name: str, is_reflected: bool) -> Callable[..., Any]:
    function = (_COMPARISONS | _ARITHMETIC | _UNARY)[name]

    def method(self: _LikePython, *others: Any) -> Any:
        questions = self.node.questions
        numbers = [self.node.number, *map(formula_of, others)]
        if not all(type(x) in (Formula, int, float, bool) for x in numbers):
            return NotImplemented
        if name == "pow" and not _is_plain_power(*numbers[:: -1 if is_reflected else 1]):
            numbers = [*map(questions.decide, numbers)]
        if name in ("truediv", "floordiv", "mod"):
            # Python raises for zero, and the code may catch that.
            divisor = numbers[0 if is_reflected else 1]
            questions.expect(_COMPARISONS["ne"](divisor, 0))
        result = function(*numbers[:: -1 if is_reflected else 1])
        return questions.decide(result) if name in _COMPARISONS else symbolic(questions, result)

    return method


def _is_plain_power(base: Any, exponent: Any) -> bool:
    """Whether its result's type is known. An integer to a negative power is a float, for one."""
    if isinstance(exponent, Formula) or not math.isfinite(exponent):
        return False
    return base.is_natural if type(exponent) is float else exponent >= 0


for _name in (*_COMPARISONS, *_ARITHMETIC, *_UNARY):
    setattr(_LikePython, f"__{_name}__", _operator(_name, is_reflected=False))
for _name in _ARITHMETIC:
    setattr(_LikePython, f"__r{_name}__", _operator(_name, is_reflected=True))


def _on_plain_numbers(name: str) -> Callable[..., Any]:
    return lambda *numbers: getattr(numbers[0]._plain(), name)(*map(as_plain_number, numbers[1:]))


for _name in ("and", "or", "xor", "lshift", "rshift", "divmod"):
    for _method in f"__{_name}__", f"__r{_name}__":
        setattr(_LikePython, _method, _on_plain_numbers(_method))
for _method in "__invert__", "bit_length", "is_integer":
    setattr(_LikePython, _method, _on_plain_numbers(_method))


def symbolic(questions: Questions, number: Any) -> Any:
    """Returns what code may hold for an integer or a float, which may be a formula."""
    if not isinstance(number, Formula):
        return number
    questions.has_shown_symbols = True
    kind: Any = Integer if number.kind is int else Real
    return kind(SizeNode(questions, number))


def for_torch(questions: Questions, size: Formula) -> torch.SymInt:
    node: Any = SizeNode(questions, size)
    return torch.SymInt(node)


def formula_of(item: Any) -> Any:
    """The inverse of `symbolic`, for torch's own classes too. Other items stay as they are."""
    node = getattr(item, "node", None)
    return node.number if type(node) is SizeNode else item


def as_plain_number(item: Any) -> Any:
    """Returns the number that it stands for, if it is symbolic. The graph then checks that."""
    node = item.node if isinstance(item, _LikePython) else None
    return item if node is None else node.questions.decide(node.number)
