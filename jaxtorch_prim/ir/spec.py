"""Shapes and dtypes, in a form that needs neither JAX nor torch to read."""

from typing import Any, NamedTuple


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, array: Any) -> "Spec":
        return cls(tuple(array.shape), str(array.dtype).removeprefix("torch."))

    @property
    def is_inexact(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    def stacked(self, size: int) -> "Spec":
        return Spec((size, *self.shape), self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
