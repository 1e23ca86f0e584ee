"""Takes a call with symbolic shapes through the usual checks, at example sizes."""

from typing import Any

import jax.numpy as jnp

from jaxtorch_prim.backends.stablehlo.symbolic import sizes
from jaxtorch_prim.backends.stablehlo.symbolic.call import call_symbolically, fixed_sizes_only
from jaxtorch_prim.calls.arguments import flatten
from jaxtorch_prim.calls.python_state import Traced
from jaxtorch_prim.calls.signatures import CallParser
from jaxtorch_prim.calls.traced import TracedCalls
from jaxtorch_prim.pytrees.skeleton import unflatten


def call_at_any_size(
    parser: CallParser,
    calls: TracedCalls,
    params: Any,
    buffers: Any,
    rng: Any,
    args: Any,
    kwargs: Any,
) -> tuple[Traced, list[Any]]:
    """Returns the call at example sizes, and the outputs at the symbolic ones."""
    leaves: dict[Any, Any] = {}
    skeleton = flatten((dict(params), dict(buffers), args, kwargs), "args", leaves, False)
    values = sizes.examples(sizes.variables(size for x in leaves.values() for size in x.shape))
    examples = [
        jnp.zeros([sizes.substituted(size, values) for size in x.shape], x.dtype)
        if sizes.variables(x.shape)
        else x
        for x in leaves.values()
    ]
    params, buffers, args, kwargs = unflatten(skeleton, iter(examples))
    call = parser.parse(params, buffers, rng, args, kwargs)
    found = calls.lookup(call)
    if not found.program.is_traced or found.program.origin.options.has_side_effect:
        raise fixed_sizes_only(found.program)  # Its code must not run ahead of time.
    pairs = zip(examples, leaves.values(), strict=True)
    originals = {id(example): x for example, x in pairs if example is not x}
    operands = [jnp.asarray(originals.get(id(x), x)) for x in call.operands]
    return found, call_symbolically(found.program, found.code, operands)
