"""New tensors, copies and assertions. The traced result gives each its shape and dtype."""

from typing import Any

import jax.numpy as jnp

from jaxtorch_prim.backends.stablehlo.arrays import Array, is_inexact
from jaxtorch_prim.backends.stablehlo.table import RuleContext, rules


def _arange(call: RuleContext, end: Any, start: Any = 0, step: Any = 1) -> Array:
    is_whole = not is_inexact(call.out) or all(isinstance(n, int) for n in (start, step))
    if is_whole and not isinstance(start, Array) and not isinstance(step, Array):
        return int(start) + int(step) * jnp.arange(call.out.size, dtype=jnp.int64)
    return start + step * jnp.arange(call.out.size, dtype=jnp.int64 if is_whole else jnp.float64)


rules(
    {
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided": lambda **_: 0,
        "zeros zeros_like new_zeros zero zero_ _efficientzerotensor": lambda **_: 0,
        "_new_zeros_with_same_feature_meta": lambda **_: 0,
        "ones ones_like new_ones": lambda **_: 1,
        "full full_like new_full": lambda fill_value, **_: fill_value,
        "fill fill_": lambda x, value: value,
        "scalar_tensor": lambda s: s,
        "arange": _arange,
        "clone _to_copy lift_fresh_copy prims::convert_element_type": (
            lambda x=None, a=None: a if x is None else x
        ),
        "copy copy_": lambda call, x, src: jnp.broadcast_to(src, call.out.shape),
        "_assert_async": lambda call, x, assert_msg="An assertion failed.": call.require(
            x != 0, assert_msg
        ),
        # The trace has already made this one.
        "_assert_tensor_metadata": lambda **_: None,
    },
    widens=False,
)
