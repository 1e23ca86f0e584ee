"""The dtypes that JAX and torch both have. Each has the same name in both."""

from jaxtorch_prim.errors import InvalidTypeError

SHARED_DTYPES = frozenset(
    {
        "bool",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        "bfloat16",
        "float16",
        "float32",
        "float64",
        "complex64",
        "complex128",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
    }
)


def shared_dtype_name(dtype: object, where: str) -> str:
    """The name of a JAX, NumPy or torch dtype, or an error if the other side lacks it."""
    name = str(dtype).removeprefix("torch.")
    if name.startswith("key<"):
        raise InvalidTypeError(
            f"{where} is a JAX random key, which torch has no dtype for. To seed the torch code's "
            "random numbers, pass one key as rng=. For its bits, use jax.random.key_data."
        )
    if name not in SHARED_DTYPES:
        raise InvalidTypeError(
            f"{where} has dtype {name}, which JAX and torch cannot exchange. "
            f"Convert it to one of: {', '.join(sorted(SHARED_DTYPES))}."
        )
    return name
