"""Where a weight's values come from. Nothing is read until a part of it is asked for."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from jaxtorch_prim.errors import InvalidValueError

# One slice for each axis, with a step of 1.
Index = tuple[slice, ...]

# Values that need a cast, or that lie apart in the file, pass through a buffer of this size.
_BLOCK_BYTES = 4 << 20


class Source(Protocol):
    """The values of one tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read_into(self, target: torch.Tensor, index: Index) -> None:
        """Fills a CPU tensor with the part that `index` selects, cast to that tensor's dtype."""


def whole(shape: Sequence[int]) -> Index:
    return (slice(None),) * len(shape)


def read(source: Source) -> torch.Tensor:
    """Returns all the values, in a new row-major tensor."""
    tensor = torch.empty(source.shape, dtype=source.dtype, device="cpu")
    source.read_into(tensor, whole(source.shape))
    return tensor


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of a dense tensor."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclasses.dataclass(frozen=True, slots=True)
class Stored:
    """A tensor in a file. The file is never mapped, so it may be larger than the memory."""

    file: Path
    # The position of the first element, in bytes. The strides count elements.
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> "Stored":
        start = self.start + offset * self.dtype.itemsize
        return Stored(self.file, start, tuple(shape), tuple(strides), self.dtype)

    def read_into(self, target: torch.Tensor, index: Index) -> None:
        firsts = (part.indices(size)[0] for part, size in zip(index, self.shape, strict=True))
        offset = sum(first * stride for first, stride in zip(firsts, self.strides, strict=True))
        if target.numel():
            with open(self.file, "rb", buffering=0) as file:
                self._fill(file, target, offset)

    def _fill(self, file: Any, target: torch.Tensor, offset: int) -> None:
        extents = [(n - 1) * stride for n, stride in zip(target.shape, self.strides, strict=True)]
        span = 1 + sum(extents)
        is_dense = span == target.numel() and target.is_contiguous()
        if is_dense and target.dtype == self.dtype and self._has_layout_of(target):
            self._read_bytes(file, target, offset)
        elif span * self.dtype.itemsize <= _BLOCK_BYTES:
            block = torch.empty(span, dtype=self.dtype, device="cpu")
            self._read_bytes(file, block, offset)
            target.copy_(block.as_strided(target.shape, self.strides))
        else:
            axis = extents.index(max(extents))
            half = target.shape[axis] // 2
            first, second = target.tensor_split([half], axis)
            self._fill(file, first, offset)
            self._fill(file, second, offset + half * self.strides[axis])

    def _has_layout_of(self, target: torch.Tensor) -> bool:
        axes = zip(target.shape, target.stride(), self.strides, strict=True)
        return all(size == 1 or theirs == ours for size, theirs, ours in axes)

    def _read_bytes(self, file: Any, dense: torch.Tensor, offset: int) -> None:
        file.seek(self.start + offset * self.dtype.itemsize)
        flat = dense.as_strided([dense.numel()], [1])
        rest = memoryview(flat.view(torch.uint8).numpy())
        while rest.nbytes:
            if not (count := file.readinto(rest)):
                raise InvalidValueError(f"{self.file} was cut off while it was being read.")
            rest = rest[count:]


@dataclasses.dataclass(frozen=True, eq=False)
class InMemory:
    tensor: torch.Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def read_into(self, target: torch.Tensor, index: Index) -> None:
        target.copy_(self.tensor.detach()[index])


@dataclasses.dataclass(frozen=True, eq=False)
class Cast:
    source: Source
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def read_into(self, target: torch.Tensor, index: Index) -> None:
        if target.dtype == self.dtype:
            self.source.read_into(target, index)
        else:
            rounded = torch.empty_like(target, dtype=self.dtype)
            self.source.read_into(rounded, index)
            target.copy_(rounded)


def cast(source: Source, dtype: torch.dtype) -> Source:
    return source if source.dtype == dtype else Cast(source, dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Joined:
    """The result of `torch.stack` or `torch.cat`. Each part is read straight into its place."""

    parts: Sequence[Source]
    axis: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read_into(self, target: torch.Tensor, index: Index) -> None:
        axis, position = self.axis, 0
        start, stop, _ = index[axis].indices(self.shape[axis])
        before, after = index[:axis], index[axis + 1 :]
        for part in self.parts:
            is_stacked = len(part.shape) < len(self.shape)
            end = position + (1 if is_stacked else part.shape[axis])
            first, last = max(start, position), min(stop, end)
            if first < last and is_stacked:
                part.read_into(target.select(axis, first - start), (*before, *after))
            elif first < last:
                within = slice(first - position, last - position)
                place = target.narrow(axis, first - start, last - first)
                part.read_into(place, (*before, within, *after))
            position = end


def stacked(parts: Sequence[Source]) -> Joined:
    return Joined(parts, 0, (len(parts), *parts[0].shape), parts[0].dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Computed:
    """The result of any other operator. All of it is computed, whichever part is wanted."""

    compute: Callable[[], torch.Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read_into(self, target: torch.Tensor, index: Index) -> None:
        target.copy_(self.compute()[index])
