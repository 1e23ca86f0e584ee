"""The common random operators, computed from `noise` for one key or a batch of keys.

A key's leading axes are also the leading axes of every tensor. A sampler declines a call that it
does not cover, such as one with a bad parameter, and torch's own kernel then draws or raises.
`backends/stablehlo/rules/random.py` has the same formulas, so that a key gives the same numbers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from jaxtorch_prim._compat.torch_operators import ASSERT_ON_DEVICE, OpOverload
from jaxtorch_prim.ir import noise
from jaxtorch_prim.ir.operator_table import DRAWN_ON_DEVICE, Operators
from jaxtorch_prim.ir.operators import operator

# An integer is the remainder of 64 random bits, which a wider range would make uneven.
WIDEST_RANGE = 2**48

_FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter
# For a GPU the numbers are made on the host and copied. For a larger row, torch's kernel is faster.
_MOST_FOR_A_GPU = 4096
# A permutation comes from sorting. For a longer one, torch's shuffle is faster.
_MOST_SORTED = 512
_CPU = torch.device("cpu")


class _Declined(Exception):
    """Torch's kernel must take this call."""


class _Call:
    """One call of a random operator, and what its result is like."""

    def __init__(
        self, op: OpOverload, number: int, keys: torch.Tensor, args: Any, kwargs: Any
    ) -> None:
        self._info, self._args, self._kwargs = operator(op), args, kwargs
        self._keys, self._number = keys, number
        self.leading = keys.ndim - 1
        tensors = [item for item in args if isinstance(item, torch.Tensor)]
        for tensor in tensors:
            is_dense = tensor.layout == torch.strided and not tensor.is_nested
            _require(is_dense and type(tensor) in _PLAIN_TENSORS)
        self.like = like = tensors[0] if tensors else None
        if like is None:
            size = self.argument("size")
            self.shape: Sequence[int] = (self.argument("n"),) if size is None else size
            is_integer = self._info.name in ("randint", "randperm")
            default = torch.int64 if is_integer else torch.get_default_dtype()
            self.dtype, self.device = kwargs.get("dtype") or default, kwargs.get("device") or _CPU
            _require(min(self.shape, default=0) >= 0)
        else:
            self.shape = like.shape[self.leading :]
            self.dtype = kwargs.get("dtype") or like.dtype
            self.device = kwargs.get("device") or like.device
        self._is_on_host = self.device.type == "cpu"
        # Where Triton cannot make such a draw, torch's one fused kernel takes its place.
        is_for_gpu = self.device.type == "cuda" and op not in DRAWN_ON_DEVICE
        _require(self._is_on_host or is_for_gpu)
        _require(kwargs.get("layout") in (None, torch.strided) and not kwargs.get("pin_memory"))
        # Such an overload draws into its last argument, which it may resize.
        _require("out" not in kwargs and "out0" not in kwargs)
        self.width = 64 if self.dtype == torch.float64 else 32

    def argument(self, name: str, default: Any = None) -> Any:
        found = self._info.argument(name, self._args, self._kwargs)
        return default if found is None else found

    def numbers(self, width: int, convert: Callable[[np.ndarray], np.ndarray]) -> torch.Tensor:
        """Returns `convert` of the random bits for each element, on the result's device."""
        _require(self._is_on_host or math.prod(self.shape) <= _MOST_FOR_A_GPU)
        values = torch.from_numpy(noise.drawn(self._keys, self._number, self.shape, width, convert))
        return values if self._is_on_host else values.to(self.device, non_blocking=True)

    def aligned(self, parameter: torch.Tensor) -> torch.Tensor:
        """Returns the parameter with as many axes as the result, so that its rows broadcast."""
        missing = self.leading + len(self.shape) - parameter.ndim
        _require(missing >= 0 and parameter.device == self.like.device)  # type: ignore[union-attr]
        if missing:
            parameter = parameter[(slice(None),) * self.leading + (None,) * missing]
        sizes = zip(parameter.shape[self.leading :], self.shape, strict=True)
        _require(parameter.dtype in _FLOATS and all(own in (1, size) for own, size in sizes))
        return parameter

    def result(self, values: torch.Tensor) -> torch.Tensor:
        """Copies the values, since torch could not resize memory that is NumPy's."""
        if self._info.name.endswith("_"):
            return self._args[0].copy_(values)
        return values.to(self.dtype, copy=True, memory_format=torch.contiguous_format)


def _require(holds: bool) -> None:
    if not holds:
        raise _Declined


def _require_within(values: torch.Tensor, low: float, high: float, what: str) -> None:
    """On a GPU it fails as torch's kernels do, so that the host need not wait for the values."""
    if not values.numel():
        return
    least, greatest = torch.aminmax(values)
    if values.is_cpu:
        _require(low <= least.item() and greatest.item() <= high)
    else:
        ASSERT_ON_DEVICE((least >= low) & (greatest <= high), f"{what} is out of range.")


def _uniform(call: _Call) -> torch.Tensor:
    low, high = call.argument("from", 0), call.argument("to", 1)
    _require(call.dtype in _FLOATS)
    values = call.numbers(call.width, noise.UNIT[call.width])
    if (low, high) == (0, 1) and values.dtype == call.dtype:
        return call.result(values)
    largest = torch.finfo(call.dtype).max
    _require(-largest <= low <= high <= largest and high - low <= largest)
    values = values.mul_(high - low).add_(low).to(call.dtype)
    # Rounding must not reach the open end.
    return call.result(values.masked_fill_(values == high, low))


def _scaled_normal(call: _Call, mean: Any, std: Any) -> torch.Tensor:
    _require(call.dtype in _FLOATS and (isinstance(std, torch.Tensor) or 0 <= std < 1e30))

    def convert(bits: np.ndarray) -> np.ndarray:
        values = noise.SIGNED_UNIT[call.width](bits)
        torch.from_numpy(values).erfinv_()
        values *= math.sqrt(2) * (1 if isinstance(std, torch.Tensor) else std)
        return values

    values = call.numbers(call.width, convert)
    if isinstance(std, torch.Tensor):
        values.mul_(std)
    return values.add_(mean) if isinstance(mean, torch.Tensor) or mean else values


def _normal(call: _Call) -> torch.Tensor:
    mean, std = call.argument("mean", 0), call.argument("std", 1)
    if isinstance(mean, torch.Tensor) and isinstance(std, torch.Tensor):
        if mean.shape != std.shape:
            shapes = mean.shape[call.leading :], std.shape[call.leading :]
            pairs = [*zip(*map(reversed, shapes), strict=False)]
            _require(all(a == b or 1 in (a, b) for a, b in pairs))
            call.shape = np.broadcast_shapes(*shapes)
        _require(mean.dtype == std.dtype)
        mean, std = call.aligned(mean), call.aligned(std)
    if isinstance(std, torch.Tensor):
        _require(std.dtype in _FLOATS)
        _require_within(std, 0, math.inf, "A standard deviation")
    return call.result(_scaled_normal(call, mean, std))


def _log_normal(call: _Call) -> torch.Tensor:
    _require(call.argument("std") > 0)
    return call.result(_scaled_normal(call, call.argument("mean"), call.argument("std")).exp_())


def _coins(call: _Call, p: float) -> torch.Tensor:
    """Returns 1 with probability `p`, and else 0. Torch converts uint8 faster than bool."""
    _require(0 <= p <= 1)
    limit = round(p * 2**32)
    return call.numbers(32, lambda bits: (bits < limit).view(np.uint8))


def _bernoulli(call: _Call) -> torch.Tensor:
    p = call.argument("p", call.like)
    _require(call.dtype in _FLOATS or call.dtype in _INTEGERS or call.dtype == torch.bool)
    if not isinstance(p, torch.Tensor):
        return call.result(_coins(call, p))
    p = call.aligned(p)
    _require_within(p, 0, 1, "A probability")
    if p.dtype == torch.float64:
        return call.result(call.numbers(64, noise.UNIT[64]) < p)
    return call.result(call.numbers(32, noise.UNIT[32]) < p.float())


def _dropout(call: _Call) -> tuple[torch.Tensor, torch.Tensor]:
    p = call.argument("p")
    _require(call.dtype in _FLOATS)
    kept = _coins(call, 1 - p)
    # A product, so that a dropped NaN stays one, as it does in PyTorch.
    result = call.result(kept).mul_(call.argument("input")).mul_(0 if p == 1 else 1 / (1 - p))
    return result, kept.to(torch.bool, memory_format=torch.contiguous_format)


def _unit_exponential(call: _Call) -> torch.Tensor:
    return call.numbers(call.width, lambda bits: -np.log(noise.UNIT[call.width](bits)))


def _exponential(call: _Call) -> torch.Tensor:
    rate = call.argument("lambd")
    _require(call.dtype in _FLOATS and rate > 0)
    values = _unit_exponential(call)
    return call.result(values if rate == 1 else values.div_(rate))


def _cauchy(call: _Call) -> torch.Tensor:
    median, sigma = call.argument("median"), call.argument("sigma")
    _require(call.dtype in _FLOATS and sigma > 0)
    angles = call.numbers(call.width, noise.SIGNED_UNIT[call.width]).mul_(math.pi / 2)
    return call.result(angles.tan_().mul_(sigma).add_(median))


def _geometric(call: _Call) -> torch.Tensor:
    p = call.argument("p")
    _require((call.dtype in _FLOATS or call.dtype in _INTEGERS) and 0 < p < 1)
    return call.result(_unit_exponential(call).div_(-math.log1p(-p)).ceil_())


@functools.cache
def _exact_integers(dtype: torch.dtype) -> range:
    if dtype in _FLOATS:
        largest = round(2 / torch.finfo(dtype).eps)
        return range(-largest, largest + 1)
    if dtype in _INTEGERS:
        return range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    return range(2 if dtype == torch.bool else 0)


def _randint(call: _Call) -> torch.Tensor:
    low = call.argument("low", call.argument("from", 0))
    high = call.argument("high", call.argument("to"))
    exact = _exact_integers(call.dtype)
    _require(isinstance(high, int) and exact.start <= low < high <= exact.stop)
    _require(high - low <= WIDEST_RANGE)
    span = np.uint64(high - low)

    def convert(bits: np.ndarray) -> np.ndarray:
        bits -= bits // span * span  # NumPy vectorises `//`, but not `%`.
        return bits.view(np.int64) + low

    return call.result(call.numbers(64, convert))


def _randperm(call: _Call) -> torch.Tensor:
    _require(call.shape[0] <= min(_MOST_SORTED, _exact_integers(call.dtype).stop))
    ranks = call.numbers(64, lambda bits: bits.view(np.int64))
    return call.result(ranks.argsort(dim=-1, stable=True))


def _multinomial(call: _Call) -> torch.Tensor:
    weights, count = call.argument("self"), call.argument("num_samples")
    _require(call.dtype in _FLOATS and len(call.shape) in (1, 2) and count > 0)
    classes, call.dtype = call.shape[-1], torch.int64
    is_independent = call.argument("replacement") or count == 1
    _require(0 < classes <= 2**24 and (is_independent or count <= classes))
    _require_within(weights, 0, torch.finfo(weights.dtype).max, "A weight of multinomial")
    totals = weights.cumsum(-1, dtype=torch.float64)
    _require_within(totals[..., -1], 1e-300, 1e300, "The sum of multinomial's weights")
    if not is_independent:
        # The classes whose exponential clocks ring first.
        return (weights / _unit_exponential(call)).topk(count).indices
    call.shape = (*call.shape[:-1], count)
    points = call.numbers(64, noise.UNIT[64]).mul_(totals[..., -1:])
    return torch.searchsorted(totals.contiguous(), points.contiguous())


_SAMPLERS = Operators(
    values={
        "rand rand_like uniform uniform_": _uniform,
        "randn randn_like normal normal_ normal_functional": _normal,
        "log_normal log_normal_": _log_normal,
        "bernoulli bernoulli_": _bernoulli,
        "native_dropout": _dropout,
        "exponential exponential_": _exponential,
        "cauchy cauchy_": _cauchy,
        "geometric geometric_": _geometric,
        "randint randint_like random random_": _randint,
        "randperm": _randperm,
        "multinomial": _multinomial,
    }
)


def covers(op: OpOverload) -> bool:
    """Whether some calls of this operator have a sampler."""
    return op in _SAMPLERS


def sample(op: OpOverload, number: int, keys: torch.Tensor, args: Any, kwargs: Any) -> Any:
    """Returns the operator's results for the n-th draw of each key, or None to decline.

    New results are contiguous. A call that is declined has written nothing.
    """
    if (sampler := _SAMPLERS.get(op)) is None:
        return None
    try:
        return sampler(_Call(op, number, keys, args, kwargs))
    except _Declined:
        return None
