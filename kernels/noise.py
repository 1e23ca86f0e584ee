"""Random numbers from keys that stay on the device. Importing this imports Triton.

`keys` has a JAX key's words on its last axis. Its other axes are the leading axes of the tensors,
and each of those rows gets the numbers that it would get alone.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from .loading import LoadedKernel

_BLOCK = 256
# Each of a block's counters gives four numbers.
_NUMBERS_PER_BLOCK = 4 * _BLOCK
_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_SIGNATURE = {
    **dict.fromkeys(("keys", "row_stride", "word_stride", "source", "out", "mask", "count"), "i64"),
    **dict.fromkeys(("blocks", "number"), "i32"),
    **dict.fromkeys(("a", "b"), "fp32"),
    **dict.fromkeys(("KIND", "DTYPE", "WORDS", "BLOCK"), "constexpr"),
}


@triton.jit
def _pointer(address, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr):
    """Triton only emits wide accesses where it is told of the alignment."""
    aligned = address.to(tl.int64) & -ALIGNMENT
    return tl.multiple_of(aligned.to(tl.pointer_type(DTYPE)), ALIGNMENT)


@triton.jit
def _joined(high, low):
    high, low = high.to(tl.uint32, bitcast=True), low.to(tl.uint32, bitcast=True)
    return (high.to(tl.uint64) << 32) | low.to(tl.uint64)


@triton.jit
def _seed(key, step, number, WORDS: tl.constexpr):
    """Mixes a key's two or four words with the draw's number."""
    number = number.to(tl.uint32)
    third, fourth = number * 0, number * 0
    if WORDS == 4:
        third = tl.load(key + 2 * step).to(tl.uint32, bitcast=True)
        fourth = tl.load(key + 3 * step).to(tl.uint32, bitcast=True)
    first = _joined(tl.load(key), tl.load(key + step))
    high, low, _, _ = tl.philox(first, number, third, fourth, number * 0)
    return _joined(high, low)


@triton.jit
def _draw_block(
    seed, row, block, source, out, mask, count, a, b,
    KIND: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """`ALIGNMENT` divides the three addresses and `count`."""
    counters = block * BLOCK + tl.arange(0, BLOCK)
    if KIND == "normal":
        x0, x1, x2, x3 = tl.randn4x(seed, counters)
    else:
        x0, x1, x2, x3 = tl.rand4x(seed, counters)
    drawn = tl.interleave(tl.interleave(x0, x1), tl.interleave(x2, x3))
    count = count.to(tl.int64) // ALIGNMENT * ALIGNMENT
    within = block * 4 * BLOCK + tl.arange(0, 4 * BLOCK)
    places, inside = row * count + within, within < count
    if KIND == "normal":
        values = (a + b * drawn).to(DTYPE)
    elif KIND == "uniform":
        values = (a + (b - a) * drawn).to(DTYPE)
        # Rounding must not reach the open end.
        ends = drawn * 0
        values = tl.where(values == (ends + b).to(DTYPE), (ends + a).to(DTYPE), values)
    elif KIND == "bernoulli":
        values = (drawn < a).to(tl.float32).to(DTYPE)
    else:
        is_kept = drawn < a
        tl.store(_pointer(mask, tl.int8, ALIGNMENT) + places, is_kept.to(tl.int8), inside)
        given = tl.load(_pointer(source, DTYPE, ALIGNMENT) + places, inside)
        # A product, so that a dropped NaN stays one, as it does in PyTorch.
        values = (given * is_kept.to(tl.float32) * b).to(DTYPE)
    tl.store(_pointer(out, DTYPE, ALIGNMENT) + places, values, inside)


@triton.jit
def draw_noise(
    keys, row_stride, word_stride, source, out, mask, count, blocks, number, a, b,
    KIND: tl.constexpr, DTYPE: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) // blocks).to(tl.int64)
    block = (tl.program_id(0) % blocks).to(tl.int64)
    seed = _seed(_pointer(keys, tl.int32, 4) + row * row_stride, word_stride, number, WORDS)
    # Both cases are in one kernel, so that no later call has to compile another.
    if (source.to(tl.int64) | out.to(tl.int64) | mask.to(tl.int64) | count) & 15 == 0:
        _draw_block(seed, row, block, source, out, mask, count, a, b, KIND, DTYPE, BLOCK, 16)
    else:
        _draw_block(seed, row, block, source, out, mask, count, a, b, KIND, DTYPE, BLOCK, 1)


def constants(kind: str, dtype: torch.dtype, words: int) -> dict[str, Any]:
    return {"KIND": kind, "DTYPE": _DTYPES[dtype], "WORDS": words, "BLOCK": _BLOCK}


def compile_kernel(kind: str, dtype: torch.dtype, words: int, target: Any = None) -> Any:
    """Compiles for `target`, by default the current device."""
    source = ASTSource(draw_noise, _SIGNATURE, constants(kind, dtype, words))
    return triton.compile(source, target, {"enable_fp_fusion": True})


class Noise:
    """The kernel for one distribution, dtype and length of key. Making one compiles it.

    The kinds are "uniform" in [a, b), "normal" with mean a and deviation b, "bernoulli" with
    probability a, and "dropout", which keeps an element with probability a and multiplies it by b.
    """

    def __init__(self, kind: str, dtype: torch.dtype, words: int) -> None:
        self._variant = kind, dtype, words
        self._launchers: dict[int, Callable[..., None]] = {}
        self._load(torch.cuda.current_device())

    def _load(self, device: int) -> Callable[..., None]:
        kernel = LoadedKernel(compile_kernel(*self._variant), device)
        return self._launchers.setdefault(device, kernel.launch)

    def draw(
        self,
        keys: torch.Tensor,
        number: int,
        a: float,
        b: float,
        out: torch.Tensor,
        source: int = 0,
        mask: int = 0,
    ) -> None:
        """Fills `out`, on the current device and stream. Dropout takes two more addresses.

        All three tensors are contiguous.
        """
        count = out.numel()
        if not count:
            return
        if keys.ndim == 1:
            rows, strides = 1, (0, *keys.stride())
        else:
            keys = keys.view(torch.int32).reshape(-1, keys.shape[-1])
            rows, strides = len(keys), keys.stride()
        count //= rows
        blocks = -(-count // _NUMBERS_PER_BLOCK)
        device = out.get_device()
        launch = self._launchers.get(device) or self._load(device)
        addresses = source, out.data_ptr(), mask
        launch(rows * blocks, keys.data_ptr(), *strides, *addresses, count, blocks, number, a, b)
