"""What to tell a user whose result has another shape or structure than JAX was promised."""

import jax

from jaxtorch_prim.calls.signatures import Signature
from jaxtorch_prim.pytrees.skeleton import unflatten

_FIXED_TEXT = (
    "generate stops when every text has ended. Pass min_new_tokens equal to max_new_tokens, or pad "
    "its result: method=lambda model, ids: torch.nn.functional.pad(y := model.generate(ids, ...), "
    "(0, length - y.shape[1]), value=pad_token_id)."
)


def for_guessed_result(name: str, signature: Signature, has_examples: bool) -> str:
    """For a call without `out_shapes`, whose result was learnt from a trial run."""
    if name.endswith(".generate"):
        return _FIXED_TEXT
    advice = "Pad or mask it to a fixed size, and return the same structure from every branch."
    if has_examples:
        advice += " If it has one size, give that as out_shapes=."
    else:
        advice += (
            " If it has one size, give example_args=, for positional arguments of this call's "
            "shapes, or its true shape as out_shapes=."
        )
    if settings := _possible_settings(signature):
        advice += (
            f" If {' or '.join(settings)} is a Python number or flag that jit has made an array, "
            "keep it static: close over it, or use static_argnames."
        )
    return advice


def _possible_settings(signature: Signature) -> list[str]:
    """Names the arguments that may have been a Python `int` or `bool` outside `jit`."""
    first = signature.layout.first_argument
    structs = (
        jax.ShapeDtypeStruct(spec.shape, spec.dtype, weak_type=i in signature.weak)
        for i, spec in enumerate(signature.inputs[first:], first)
    )
    args, kwargs = unflatten(signature.args, structs), unflatten(signature.kwargs, structs)
    given = {f"args[{i}]": value for i, value in enumerate(args)} | kwargs
    return [
        name
        for name, x in given.items()
        if isinstance(x, jax.ShapeDtypeStruct)
        and not x.shape
        and (x.dtype == bool or (x.weak_type and x.dtype.kind == "i"))
    ]
