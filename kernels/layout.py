"""Reduces a tensor's shape and strides to the simplest description of the same bytes."""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

# The widest access that one GPU thread can make, and the widest integer Triton has.
VECTOR_BYTES = 16
WORD_BYTES = 8


class Layout(NamedTuple):
    """A source read in row-major order, as integers of `word` bytes. Strides count words."""

    word: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def words(self) -> int:
        return prod(self.sizes)

    @property
    def span(self) -> int:
        """The distance from the first word read to just past the last."""
        return 1 + sum((n - 1) * s for n, s in zip(self.sizes, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        return self.strides == (1,)


def simplify(shape: Sequence[int], strides: Sequence[int], itemsize: int, alignment: int) -> Layout:
    """Merges axes, then picks the widest word that never straddles a gap.

    Kernels move integers only, so any dtype works and every bit pattern survives. `alignment`
    divides both addresses. The tensor must not be empty.
    """
    axes = [(size, stride * itemsize) for size, stride in zip(shape, strides, strict=True)]
    run = itemsize
    outer: list[tuple[int, int]] = []
    for size, stride in reversed(axes):
        if size == 1:
            continue
        if not outer and stride == run:
            run *= size
        elif outer and stride == prod(outer[0]):
            outer[0] = (size * outer[0][0], outer[0][1])
        else:
            outer.insert(0, (size, stride))

    word = gcd(WORD_BYTES, alignment, run, *(stride for _, stride in outer))
    if run > word or not outer:
        outer.append((run // word, word))
    return Layout(word, tuple(n for n, _ in outer), tuple(s // word for _, s in outer))


def vector_lanes(word: int, alignment: int, *extents: int) -> int:
    """How many words one access can take, if every extent must hold whole accesses."""
    return gcd(gcd(VECTOR_BYTES, alignment) // word, *extents)


def in_vectors(layout: Layout, alignment: int) -> tuple[int, Layout]:
    """Groups adjacent words: returns the lanes, and the layout with a vector as its word."""
    word, (*sizes, run), (*strides, step) = layout
    lanes = vector_lanes(word, alignment, run, *strides) if step == 1 else 1
    grouped = Layout(word * lanes, (*sizes, run // lanes), (*(s // lanes for s in strides), step))
    return lanes, grouped
