"""Random numbers from keys that stay on the device. Importing this imports Triton.

`keys` has a JAX key's words on its last axis. Its other axes are the leading axes of the tensors,
and each of those rows gets the numbers that it would get alone.
"""

import threading
from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK = 256
_launching = threading.Lock()


def launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    """Enqueues on the current stream of the first argument's device."""
    # Triton compiles and loads a kernel without a lock.
    with _launching, torch.cuda.device_of(args[0]):
        kernel[programs,](*args, enable_fp_fusion=True, **options)


def key_rows(keys: torch.Tensor) -> torch.Tensor:
    return keys.view(torch.int32).reshape(-1, keys.shape[-1])


@triton.jit
def joined(high, low):
    high, low = high.to(tl.uint32, bitcast=True), low.to(tl.uint32, bitcast=True)
    return (high.to(tl.uint64) << 32) | low.to(tl.uint64)


@triton.jit
def seed_words(key, step, number, WORDS: tl.constexpr):
    """Mixes a key's two or four words with the draw's number."""
    number = number.to(tl.uint32)
    third, fourth = number * 0, number * 0
    if WORDS == 4:
        third = tl.load(key + 2 * step).to(tl.uint32, bitcast=True)
        fourth = tl.load(key + 3 * step).to(tl.uint32, bitcast=True)
    first = joined(tl.load(key), tl.load(key + step))
    high, low, _, _ = tl.philox(first, number, third, fourth, number * 0)
    return high, low


@triton.jit(do_not_specialize=["number"])
def draw_noise(
    keys, key_strides, number, source, out, mask, count, a, b,
    KIND: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(count, 4 * BLOCK)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    high, low = seed_words(keys + row * key_strides[0], key_strides[1], number, WORDS)
    # Each counter gives four numbers.
    counters = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if KIND == "normal":
        x0, x1, x2, x3 = tl.randn4x(joined(high, low), counters)
    else:
        x0, x1, x2, x3 = tl.rand4x(joined(high, low), counters)
    drawn = tl.interleave(tl.interleave(x0, x1), tl.interleave(x2, x3))
    within = block.to(tl.int64) * 4 * BLOCK + tl.arange(0, 4 * BLOCK)
    places, inside = row * count + within, within < count
    dtype = out.dtype.element_ty
    if KIND == "normal":
        values = (a + b * drawn).to(dtype)
    elif KIND == "uniform":
        values = (a + (b - a) * drawn).to(dtype)
        # Rounding must not reach the open end.
        ends = drawn * 0
        values = tl.where(values == (ends + b).to(dtype), (ends + a).to(dtype), values)
    elif KIND == "bernoulli":
        values = (drawn < a).to(tl.float32).to(dtype)
    else:
        is_kept = drawn < a
        tl.store(mask + places, is_kept, inside)
        # A product, so that a dropped NaN stays one, as it does in PyTorch.
        values = (tl.load(source + places, inside) * is_kept.to(tl.float32) * b).to(dtype)
    tl.store(out + places, values, inside)


def fill(kind: str, keys: torch.Tensor, number: int, out: torch.Tensor, a: float, b: float) -> None:
    """Fills a contiguous tensor: uniform in [a, b), normal(a, b), or bernoulli(a)."""
    _draw(kind, keys, number, out, out, out, a, b)


def dropout(
    keys: torch.Tensor,
    number: int,
    source: torch.Tensor,
    p: float,
    out: torch.Tensor,
    mask: torch.Tensor,
) -> None:
    """As `native_dropout`, on contiguous tensors."""
    _draw("dropout", keys, number, source, out, mask, 1 - p, 0 if p == 1 else 1 / (1 - p))


def _draw(
    kind: str,
    keys: torch.Tensor,
    number: int,
    source: torch.Tensor,
    out: torch.Tensor,
    mask: torch.Tensor,
    a: float,
    b: float,
) -> None:
    if not out.numel():
        return
    keys = key_rows(keys)
    count = out.numel() // len(keys)
    programs = len(keys) * triton.cdiv(count, 4 * _BLOCK)
    arguments = keys, keys.stride(), number, source, out, mask, count, float(a), float(b)
    launch(draw_noise, programs, *arguments, KIND=kind, WORDS=keys.shape[1], BLOCK=_BLOCK)
