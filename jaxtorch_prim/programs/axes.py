"""The axes along which a program can be cut into shards that run apart."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtorch_prim.ir.spec import Spec

Dims = tuple[int | None, ...]


class Axis(NamedTuple):
    """Rows that do not affect one another: a batch, or what `vmap` maps."""

    size: int
    # The dimension that holds the rows in each input and output. None where there are no rows.
    inputs: Dims
    outputs: Dims
    # The outputs that are sums over the rows. Others without rows are the same in every shard.
    summed: tuple[int, ...] = ()

    def with_leading_dim(self, inputs: Sequence[int], outputs: Sequence[int]) -> "Axis":
        """Returns the axis as it is once these inputs and outputs gain a leading dimension."""
        return self._replace(
            inputs=_shifted(self.inputs, inputs), outputs=_shifted(self.outputs, outputs)
        )

    def pulled_back(self, kept: Sequence[int], of: Sequence[int], wrt: Sequence[int]) -> "Axis":
        """Returns the axis of a VJP, from the `kept` inputs and cotangents of `of` to `wrt`."""
        inputs = (*(self.inputs[i] for i in kept), *(self.outputs[i] for i in of))
        outputs = tuple(self.inputs[i] for i in wrt)
        summed = tuple(i for i, dim in enumerate(outputs) if dim is None)
        return Axis(self.size, inputs, outputs, summed)

    def selected(self, keep: Sequence[int]) -> "Axis":
        """Returns the axis of a program that has only these outputs."""
        summed = set(self.summed)
        return self._replace(
            outputs=tuple(self.outputs[i] for i in keep),
            summed=tuple(n for n, i in enumerate(keep) if i in summed),
        )


def _shifted(dims: Dims, among: Sequence[int]) -> Dims:
    moved = set(among)
    return tuple(None if dim is None else dim + (i in moved) for i, dim in enumerate(dims))


def resized(specs: Sequence[Spec], dims: Dims, size: int) -> list[Spec]:
    return [
        s if dim is None else Spec((*s.shape[:dim], size, *s.shape[dim + 1 :]), s.dtype)
        for s, dim in zip(specs, dims, strict=True)
    ]
