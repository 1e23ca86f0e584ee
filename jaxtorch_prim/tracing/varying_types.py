"""Finds what an operator returns when some sizes are formulas.

The fake kernel runs on plain numbers: each symbol becomes a prime that divides no other size in
the call. Each size of a result is then matched with a formula. Where the operator is not known to
keep sizes as they are, the graph checks the match in every call.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from jaxtorch_prim._compat.torch_tensors import DATA_DEPENDENT_ERRORS
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.formulas import Formula, applied, is_natural, terms_of
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.sizes import span
from jaxtorch_prim.ir.trees import leaves, map_leaves
from jaxtorch_prim.tracing.traced_tensors import (
    Outcome,
    Result,
    TensorType,
    TracedTensor,
    new_traced,
)

aten = torch.ops.aten

_LEAST_PRIME, _LARGEST_INDEX = 101, 1 << 20
_TAKE_POSITIONS = aten.topk.default, aten.kthvalue.default, aten.select.int, aten.slice.Tensor


class Inferred(NamedTuple):
    outcome: Outcome
    # Pairs of sizes that the operator needs to be equal.
    equalities: list[tuple[Any, Any]]
    # Whether the results' shapes are right for every value of the symbols.
    is_exact: bool


def plain_arguments(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Spells out the -1 of a view."""
    if op not in table.RESHAPES or -1 not in args[1]:
        return args
    others = math.prod(size for size in args[1] if size != -1)
    missing = applied("floordiv", math.prod(args[0].tensor_type.shape), others)
    return args[0], [missing if size == -1 else size for size in args[1]]


def inferred(
    op: Any,
    call: tuple[Any, dict[str, Any]],
    outcome_of: Callable[[Any, dict[str, Any]], Outcome],
    new_symbol: Callable[[], Formula],
) -> Inferred:
    """`call` has formulas for arguments, and `outcome_of` takes one with plain numbers."""
    types = [tensor.tensor_type for tensor in leaves(call, TracedTensor)]
    sizes = [*(size for like in types for size in like.shape), *leaves(call, (Formula, int))]  # type: ignore[arg-type]
    sizes = [size for size in dict.fromkeys([*sizes, *_special_sizes(op, *call)]) if _is_size(size)]
    errors = []
    for is_faithful, equalities in _attempts(types, sizes):
        points = _points(op, call, sizes, equalities, is_faithful)
        probes = (_Probe(call, point, outcome_of) for point in points)
        try:
            first = next(probes)
        except (*DATA_DEPENDENT_ERRORS, TracingError):
            raise
        except Exception as error:
            errors.append(error)
            continue
        if leaves(first.outcome.result, (int, float)):  # type: ignore[arg-type]
            raise TracingError(
                f"{op} gives a number that follows from a size that depends on values"
            )
        decoder = _Decoder(first, probes, types, sizes, new_symbol, _keeps_sizes(op))
        given = _given_shape(op, *call)
        outcome = decoder.outcome(given)
        is_exact = given is not None or (decoder.is_plain and _keeps_sizes(op))
        return Inferred(outcome, equalities, is_exact)
    raise errors[0]


def _is_size(item: Any) -> bool:
    return item.kind is int if isinstance(item, Formula) else type(item) is int and item >= 0


def _keeps_sizes(op: Any) -> bool:
    return op in table.KEEPS_SIZES or torch.Tag.pointwise in op.tags


def _special_sizes(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the sizes that the operator computes from those that it is given."""
    if op is aten.cat.default:
        axis = operator(op).argument("dim", args, kwargs)
        shapes = [tensor.tensor_type.shape for tensor in args[0]]
        return [sum(shape[axis] for shape in shapes if shape != (0,))]
    return []


def _given_shape(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """Returns the result's shape, if the arguments say it."""
    if op in table.RESHAPES or op in (aten.slice_backward.default, aten.select_backward.default):
        return tuple(args[1])
    if op is not aten.slice.Tensor:
        return None
    names = "dim", "start", "end", "step"
    axis, *bounds = (operator(op).argument(name, args, kwargs) for name in names)
    shape = list(args[0].tensor_type.shape)
    shape[axis] = slice_bounds(shape[axis], *bounds)[1]
    return tuple(shape)


def slice_bounds(size: Any, start: Any, end: Any, step: Any) -> tuple[Any, Any]:
    """Returns where a slice of an axis starts, and its length."""

    def clamped(place: Any) -> Any:
        if not isinstance(place, Formula) and place >= 2**62:
            return size
        if is_natural(place):
            return applied("min", place, size)
        from_end = applied("max", place + size, 0)
        return applied("choose", applied("lt", place, 0), from_end, applied("min", place, size))

    first, last = clamped(start or 0), size if end is None else clamped(end)
    return first, applied("floordiv", applied("max", last - first, 0) + step - 1, step)


def _attempts(types: list[TensorType], sizes: list[Any]) -> Iterator[tuple[bool, list[Any]]]:
    """Yields whether `min` and its like keep their meaning, and which sizes to take as equal.

    At first each is a symbol of its own, since its value could coincide with another size.
    """
    yield from ((False, []), (True, []))
    # Two masks often select equally many elements.
    varying = [size for size in sizes if isinstance(size, Formula)]
    counts = [math.prod(like.shape) for like in types]
    others = [size for size in dict.fromkeys([*varying, *sizes, *counts]) if size not in (0, 1)]
    yield from ((False, [(a, b)]) for a in varying[::-1] for b in others if a != b)
    if len(varying) > 2:
        yield False, [(size, varying[0]) for size in varying[1:]]


def _points(
    op: Any, call: Any, sizes: list[Any], equalities: list[tuple[Any, Any]], is_faithful: bool
) -> Iterator[dict[str, int]]:
    """Yields values for the call's symbols, under which its different sizes differ."""
    layouts = [tensor.tensor_type.sizes for tensor in leaves(call, TracedTensor)]
    formulas = leaves((call, layouts), Formula)
    names = [name for formula in formulas for name in formula.symbols]
    if not is_faithful:
        integers = (formula for formula in formulas if formula.kind is int)
        names += (factor.text for x in integers for factors in terms_of(x) for factor in factors)
    fixed = [size for size in (*leaves(layouts, int), *sizes) if type(size) is int and size]
    indices = leaves(call, int) if op in _TAKE_POSITIONS else ()
    least = max([_LEAST_PRIME, *(abs(i) + 2 for i in indices if abs(i) < _LARGEST_INDEX)])
    primes = (n for n in itertools.count(least) if _is_prime(n) and all(x % n for x in fixed))
    # For code such as `view(-1, 3)`, which takes a size to be a multiple.
    scale = math.lcm(*(d for size in sizes for d in _divisors(size))) if is_faithful else 1
    for turn in itertools.count():
        for _ in range(8):
            # Wider gaps each time, so that a difference of two symbols changes too.
            spaced = itertools.islice(primes, 0, None, 1 + 7 * turn)
            point = {name: next(spaced) * scale for name in dict.fromkeys(names)}
            for a, b in equalities:
                _solve(point, a - b)
            if len({_at(size, point) for size in sizes}) + len(equalities) >= len(sizes):
                break
        yield point


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _divisors(size: Any) -> list[int]:
    calls = (f.text for factors in terms_of(size) for f in factors if f.text.startswith("floordiv"))
    return [int(last) for text in calls if (last := text[:-1].rpartition(" ")[2]).isdigit()]


def _solve(point: dict[str, int], difference: Any) -> None:
    """Moves one factor, so that the difference is zero."""
    for name in (factor.text for factors in terms_of(difference) for factor in factors):
        at_zero, at_one = (_at(difference, point | {name: value}) for value in (0, 1))
        value = -at_zero // (at_one - at_zero) if at_one != at_zero else 0
        if value > 0 and _at(difference, point | {name: value}) == 0:
            point[name] = value
            return


def _at(number: Any, point: dict[str, int]) -> Any:
    """`point` has a value for each symbol, and may have one for a function's result too."""
    if not isinstance(number, Formula):
        return number
    if number.terms is None:
        return point[number.text] if number.text in point else number.on(point)
    terms = number.terms.items()
    return sum(count * math.prod(_at(x, point) for x in factors) for factors, count in terms)


class _Probe:
    """The call's outcome for one value of each symbol."""

    def __init__(
        self, call: Any, point: dict[str, int], outcome_of: Callable[..., Outcome]
    ) -> None:
        self.point = point

        def plain(item: Any) -> Any:
            if isinstance(item, Formula):
                return self.at(item)
            like = item.tensor_type
            shape, strides = (tuple(map(self.at, sizes)) for sizes in (like.shape, like.strides))
            offset = self.at(like.offset)
            size = span(shape, strides, offset) * like.dtype.itemsize
            return new_traced(like.laid_out(shape, strides, offset, size))

        self.outcome = outcome_of(*map_leaves(plain, call, (Formula, TracedTensor)))  # type: ignore[arg-type]
        self.results: list[Result] = leaves(self.outcome.result, Result)

    def at(self, size: Any) -> Any:
        return _at(size, self.point)


class _Decoder:
    """Turns a probe's plain sizes back into formulas."""

    def __init__(
        self,
        probe: _Probe,
        others: Iterator[_Probe],
        types: list[TensorType],
        sizes: list[Any],
        new_symbol: Callable[[], Formula],
        keeps_sizes: bool,
    ) -> None:
        self._keeps_sizes = keeps_sizes
        self._probe, self._others, self._new_symbol = probe, others, new_symbol
        self._second: _Probe | None = None
        self._types, self._sizes = list(types), sizes
        self._by_value = {probe.at(size): size for size in reversed(sizes)}
        # Whether each size was found among the call's own, and only once.
        self.is_plain = len(self._by_value) == len(sizes)
        # The new symbols, by their values in the first probe.
        self._found: dict[int, Formula] = {}
        self._count = 0

    def outcome(self, shape: tuple[Any, ...] | None) -> Outcome:
        self._given_shape = shape
        if self._probe.outcome.new_layouts:
            raise TracingError("it resizes a tensor whose size depends on values")
        return Outcome(map_leaves(self._result, self._probe.outcome.result, Result), {})

    def _result(self, result: Result) -> Result:
        position, self._count = self._count, self._count + 1
        if (like := result.tensor_type) is None:
            return result
        shape = self._given_shape or tuple(self._size(position, i) for i in range(len(like.shape)))
        if result.source is None:
            strides = _dense_strides(shape, like)
            offset, size = 0, math.prod(shape) * like.dtype.itemsize
        else:
            source = self._types[result.source]
            strides, offset = self._view(shape, like, source)
            size = source.storage_bytes
        self._types.append(like.laid_out(shape, strides, offset, size))
        return Result(self._types[-1], result.source)

    def _size(self, position: int, axis: int) -> Any:
        def found(probe: _Probe) -> int:
            like = probe.results[position].tensor_type
            assert like is not None
            return like.shape[axis]

        value = found(self._probe)
        if self._keeps_sizes and (value in self._by_value or value == 1):
            return self._by_value.get(value, value)
        if value in self._found:
            return self._found[value]
        self._second = second = self._second or next(self._others)
        if found(second) == value:
            return value
        self.is_plain = False
        at, varying = self._probe.at, [size for size in self._sizes if isinstance(size, Formula)]
        pairs = list(itertools.product(varying, repeat=2))
        guesses = [*varying, *(a * b for a, b in pairs)]
        guesses += (size * (value // at(size)) for size in varying if at(size))
        guesses += (size + (value - at(size)) for size in (*varying, *(a + b for a, b in pairs)))
        for size in guesses:
            if (at(size), second.at(size)) == (value, found(second)):
                return size
        self._found[value] = symbol = self._new_symbol()
        self._probe.point[symbol.text] = value
        return symbol

    def _view(self, shape: Any, like: TensorType, source: TensorType) -> tuple[Any, Any]:
        """Each stride is a multiple of one of the source's, or of the extent of another axis."""
        at = self._probe.at
        known = [
            *source.strides,
            *(a * b for a, b in zip(source.strides, source.shape, strict=True)),
        ]
        strides = list(like.strides)
        for axis in sorted(range(len(shape)), key=like.strides.__getitem__):
            strides[axis] = self._multiple(like.strides[axis], known)
            known.append(strides[axis] * shape[axis])
        steps = [stride * size for stride in source.strides for size in (1, *self._sizes)]
        moved = self._multiple(like.offset - at(source.offset), steps)
        return tuple(strides), source.offset + moved

    def _multiple(self, value: int, sizes: list[Any]) -> Any:
        """Returns the value as a multiple of the largest of these formulas that divides it."""
        at = self._probe.at
        fitting = [s for s in sizes if isinstance(s, Formula) and at(s) and not value % at(s)]
        if not fitting or value in sizes:
            return value
        largest = max(fitting, key=at)
        return largest * (value // at(largest))


def _dense_strides(shape: Any, like: TensorType) -> tuple[Any, ...]:
    """Returns the strides of a new tensor, whose axes lie in the same order as those of `like`."""
    order = sorted(range(len(shape)), key=lambda i: (like.strides[i], like.shape[i] != 1, -i))
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis], step = step, step * (shape[axis] or 1)
    return tuple(strides)
