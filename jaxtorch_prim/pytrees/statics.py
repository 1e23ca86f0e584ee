"""What JAX keeps of an object beside its leaves, and how that reads in JAX's errors."""

from typing import NamedTuple

from jaxtorch_prim.pytrees.skeleton import Path, Skeleton, show, static_nodes

_MOST_SHOWN = 2
_ADVICE = "a loop can carry only tensors that change, so make that a tensor, or loop in Python"
_SLIDING_WINDOW = (
    "a sliding-window layer counts in a Python number, which a loop cannot carry, so pass "
    "Cache([StaticLayer(length) for _ in range(layers)]), from transformers.cache_utils"
)


class _Parts(NamedTuple):
    skeleton: Skeleton
    leaf_paths: frozenset[Path]


class Statics(_Parts):
    """JAX prints two of these just after it has found them unequal, as in a loop's carry.

    A model's cache has dozens of attributes, so each then shows only those that differed.
    """

    _differing: tuple[Path, ...] = ()
    _is_second = False

    def __ne__(self, other: object) -> bool:
        is_different = not self == other
        if is_different and isinstance(other, Statics):
            ours, theirs = (dict(static_nodes(x.skeleton, ("",))) for x in (self, other))
            paths = tuple(path for path in ours if path in theirs and ours[path] != theirs[path])
            self._differing = other._differing = paths if ours.keys() == theirs.keys() else ()
            self._is_second, other._is_second = False, True
        return is_different

    def __repr__(self) -> str:
        values = dict(static_nodes(self.skeleton, ("",)))
        paths = self._differing[:_MOST_SHOWN] or values
        text = ", ".join(f"{show(path)[1:]}={values[path]!r}" for path in paths)
        if self._differing:
            text += ", ..."
        if self._differing and self._is_second:
            is_sliding = str(self._differing[0][-1]).startswith("cumulative_length")
            return f"<{text}> ({_SLIDING_WINDOW if is_sliding else _ADVICE})"
        return f"<{text}>"
