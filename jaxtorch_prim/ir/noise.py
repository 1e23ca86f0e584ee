"""Random numbers for many keys at once, on the host.

The generator is SplitMix64, which is counter-based: the i-th word of a draw is a hash of the draw's
seed and i. So a batch of keys takes a few NumPy calls in all, each key gets the numbers that it
would get alone, and XLA can compute the same ones.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

# What the counter advances by for each word: 2**64 over the golden ratio.
STEP = 0x9E37_79B9_7F4A_7C15

_MASK = 2**64 - 1
_HASH = 30, 0xBF58_476D_1CE4_E5B9, 27, 0x94D0_49BB_1331_11EB, 31
# NumPy takes a 0-d array more quickly than a Python number.
_HASH_ARRAYS = tuple(np.array(number, np.uint64) for number in _HASH)
# So many words are made at a time, to stay in the processor's cache.
_BLOCK = 1 << 14
_COUNTERS = np.arange(1, _BLOCK + 1, dtype=np.uint64) * np.uint64(STEP)


def scrambled(words: Any) -> Any:
    """Hashes each word of a uint64 array: in place for NumPy, and into a new array for JAX."""
    first, factor, second, other_factor, third = _HASH_ARRAYS
    words ^= words >> first
    words *= factor
    words ^= words >> second
    words *= other_factor
    words ^= words >> third
    return words


def _scrambled_int(word: int) -> int:
    """As `scrambled`, which takes ten times as long for one word."""
    first, factor, second, other_factor, third = _HASH
    word = (word ^ word >> first) * factor & _MASK
    word = (word ^ word >> second) * other_factor & _MASK
    return word ^ word >> third


@functools.lru_cache(maxsize=4096)
def salt(number: int) -> int:
    """What a call's n-th draw hashes the key with. It keeps nearby keys' draws unrelated."""
    return _scrambled_int((number + 1) * STEP & _MASK)


def _seeds(keys: torch.Tensor, number: int) -> np.ndarray:
    """Returns a column with a seed for each key. Each pair of a key's words is hashed in turn."""
    if keys.ndim == 1:
        seed, words = salt(number), iter(keys.tolist())
        for low, high in itertools.zip_longest(words, words, fillvalue=0):
            seed = _scrambled_int(seed ^ (low & 0xFFFF_FFFF) ^ (high & 0xFFFF_FFFF) << 32)
        return np.array(seed, np.uint64, ndmin=2)
    rows = keys.numpy(force=True).reshape(-1, keys.shape[-1])
    if rows.shape[1] % 2:
        rows = np.pad(rows, [(0, 0), (0, 1)])
    seeds = np.array(salt(number), np.uint64)
    for pairs in np.ascontiguousarray(rows).view(np.uint64).T:
        seeds = scrambled(pairs ^ seeds)
    return seeds[:, None]


class Grid:
    """Turns random bits into evenly spaced floats, in (0, 1) or, if signed, in (-1, 1).

    They are the odd multiples of 2**-24, or of 2**-53 for float64. So none is 0 or 1, which a
    logarithm or `erfinv` would take to infinity.
    """

    def __init__(self, width: int, *, is_signed: bool) -> None:
        digits = 53 if width == 64 else 24
        self.width = width
        self.integers = np.dtype(f"{'int' if is_signed else 'uint'}{width}")
        self.shift = np.array(width - digits - is_signed, self.integers)
        self.one = np.array(1, self.integers)
        self.spacing = np.array(2.0**-digits, f"float{width}")

    def __call__(self, bits: Any) -> Any:
        """Takes a NumPy array, which it overwrites, or a JAX array."""
        odd = bits.view(self.integers)
        odd >>= self.shift
        odd |= self.one
        floats = odd.astype(self.spacing.dtype)
        floats *= self.spacing
        return floats


# By their width in bits.
UNIT = {width: Grid(width, is_signed=False) for width in (32, 64)}
SIGNED_UNIT = {width: Grid(width, is_signed=True) for width in (32, 64)}


def drawn(
    keys: torch.Tensor,
    number: int,
    shape: Sequence[int],
    width: int,
    convert: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Returns `convert` of a draw's bits, with the keys' leading axes and then this shape.

    `keys` has a JAX key's words on its last axis, and `number` counts the call's draws. `convert`
    maps each unsigned integer of 32 or 64 bits to a number. A word holds two of the former, the
    low half first.
    """
    seeds, count, per_word = _seeds(keys, number), math.prod(shape), 64 // width
    words = -(-count // per_word)

    def block(starts: np.ndarray, size: int) -> np.ndarray:
        bits = scrambled(starts + _COUNTERS[:size])
        return convert(bits if width == 64 else bits.view(np.uint32))

    if len(seeds) * words <= _BLOCK:
        values = block(seeds, words)
    else:
        values = np.empty((len(seeds), words * per_word), block(seeds[:1], 1).dtype)
        rows = max(1, _BLOCK // words)
        for row, word in itertools.product(range(0, len(seeds), rows), range(0, words, _BLOCK)):
            starts = seeds[row : row + rows] + np.uint64(word * STEP & _MASK)
            place = slice(row, row + rows), slice(word * per_word, (word + _BLOCK) * per_word)
            values[place] = block(starts, min(_BLOCK, words - word))
    return values[:, :count].reshape((*keys.shape[:-1], *shape))
