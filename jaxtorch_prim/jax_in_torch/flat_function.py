"""A JAX function over a flat list of arrays, closed under torch's derivatives and batching."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxtorch_prim.exchange.arrays import replaced

Arrays = Sequence[jax.Array]
Positions = tuple[int, ...]


class FlatFunction:
    """Wraps `fn(constants, arrays) -> arrays`. Torch sees the arrays, and never the constants.

    Each derived function is built once and is a FlatFunction too, so derivatives nest to any
    depth and every level keeps its own compiled code.
    """

    def __init__(self, fn: Callable[[Arrays, Arrays], Arrays]) -> None:
        self.plain = fn
        self._derived: dict[Hashable, FlatFunction] = {}
        self.run = jax.jit(fn)

        def linearize(wrt: Positions, constants: Arrays, arrays: Arrays) -> tuple[Arrays, Any]:
            return jax.linearize(_restricted(fn, wrt, constants, arrays), _take(arrays, wrt))

        # Also returns the derivative in `arrays[wrt]`, as a pytree of residuals.
        self.linearize = jax.jit(linearize, static_argnums=0)

        def transpose(
            linear: Any,
            specs: tuple[Any, ...],
            wanted: Positions,
            used: Positions,
            cotangents: Arrays,
        ) -> Arrays:
            # Leaving unused results out, instead of giving them zeros, avoids 0 * inf.
            pullback = jax.linear_transpose(lambda t: _take(linear(t), used), list(specs))
            return _conjugated(_take(pullback(_conjugated(cotangents))[0], wanted))

        # The `wanted` gradients, from that derivative and the cotangents of `results[used]`.
        self.transpose = jax.jit(transpose, static_argnums=(1, 2, 3))

    def vjp(self, wrt: Positions, used: Positions) -> "FlatFunction":
        """(arrays, cotangents of `results[used]`) to the gradients of `arrays[wrt]`."""
        fn = self.plain

        def vjp(constants: Arrays, operands: Arrays) -> Arrays:
            arrays, cotangents = operands[: -len(used)], operands[-len(used) :]
            restricted = _restricted(fn, wrt, constants, arrays)
            _, pullback = jax.vjp(lambda x: _take(restricted(x), used), _take(arrays, wrt))
            return _conjugated(pullback(_conjugated(cotangents))[0])

        return self._derive(("vjp", wrt, used), vjp)

    def jvp(self, wrt: Positions, used: Positions) -> "FlatFunction":
        """(arrays, tangents of `arrays[wrt]`) to the tangents of `results[used]`."""
        fn = self.plain

        def jvp(constants: Arrays, operands: Arrays) -> Arrays:
            arrays, tangents = operands[: -len(wrt)], operands[-len(wrt) :]
            restricted = _restricted(fn, wrt, constants, arrays)
            return _take(jax.jvp(restricted, [_take(arrays, wrt)], [list(tangents)])[1], used)

        return self._derive(("jvp", wrt, used), jvp)

    def vmap(self, axes: tuple[int | None, ...]) -> "FlatFunction":
        """Every result is batched along axis 0."""
        fn = self.plain

        def vmap(constants: Arrays, arrays: Arrays) -> Arrays:
            return jax.vmap(fn, in_axes=(None, list(axes)))(constants, list(arrays))

        return self._derive(("vmap", axes), vmap)

    def _derive(self, key: Hashable, fn: Callable[[Arrays, Arrays], Arrays]) -> "FlatFunction":
        return self._derived.get(key) or self._derived.setdefault(key, FlatFunction(fn))


def _restricted(
    fn: Callable[[Arrays, Arrays], Arrays], wrt: Positions, constants: Arrays, arrays: Arrays
) -> Callable[[Arrays], Arrays]:
    return lambda varied: fn(constants, replaced(arrays, wrt, varied))


def _take(values: Arrays, positions: Positions) -> list[jax.Array]:
    return [values[position] for position in positions]


def _conjugated(values: Arrays) -> list[jax.Array]:
    """Torch's complex cotangents and gradients are the conjugates of JAX's."""
    return [jnp.conj(value) if jnp.iscomplexobj(value) else value for value in values]
