"""A JAX function inside wrapped torch code, which becomes one node of that code's graph."""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import torch
from jax.extend.core import jaxpr_as_fun

from jaxtorch_prim._compat.exchange import dispatch_modes
from jaxtorch_prim._compat.jax_internals import raise_if_jax_is_forbidden
from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.exchange.arrays import arrays_to_torch, tensors_to_jax
from jaxtorch_prim.exchange.dtypes import shared_dtype_name
from jaxtorch_prim.exchange.narrowing import jax_dtype_name
from jaxtorch_prim.jax_in_torch.flat_function import FlatFunction

_ADDRESS = re.compile(r"0x[0-9a-f]+|id=\d+")


def run_ahead_of_time() -> Any:
    """Returns the recorder or the trial run that this thread is in, or None."""
    return next((mode for mode in dispatch_modes() if hasattr(mode, "call_jax")), None)


def jax_allowed() -> contextlib.AbstractContextManager[None]:
    """Wrapped code may use JAX ahead of time, but not on a thread that XLA is waiting for."""
    if run_ahead_of_time() is not None:
        return _outside_the_run()
    raise_if_jax_is_forbidden()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _outside_the_run() -> Iterator[None]:
    with jax.core.eval_context(), clean_thread_state():
        yield


def call_within(
    run: Any, function: FlatFunction, constants: Sequence[Any], tensors: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    operands = [_narrowed(run, tensor) for tensor in tensors]
    structs = [jax.ShapeDtypeStruct(t.shape, shared_dtype_name(t.dtype, "")) for t in operands]
    x64 = jax.enable_x64.value
    with _outside_the_run():
        jaxpr = jax.make_jaxpr(lambda *arrays: function.plain(constants, arrays))(*structs)
        results = [
            torch.empty(aval.shape, dtype=getattr(torch, str(aval.dtype)), device="meta")
            for aval in jaxpr.out_avals
        ]
    if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
        raise UnsupportedCodeError(
            "A JAX function inside the torch code closes over a tracer. Pass that array to the "
            "wrapped function as an argument, and on to the JAX function as a tensor."
        )

    def on_arrays(*arrays: Any) -> Any:
        with jax.enable_x64(x64):
            return jaxpr_as_fun(jaxpr)(*arrays)

    def on_tensors(*given: torch.Tensor) -> list[torch.Tensor]:
        with _outside_the_run(), jax.enable_x64(x64):
            arrays = on_arrays(*tensors_to_jax(given, ["An operand"] * len(given), copy=True))
            return arrays_to_torch(
                [*map(jax.numpy.asarray, arrays)], ["A result"] * len(arrays), True
            )

    name = hashlib.blake2b(_ADDRESS.sub("", str(jaxpr)).encode(), digest_size=4).hexdigest()
    return tuple(run.call_jax((name, on_arrays, on_tensors), operands, results))


def _narrowed(run: Any, tensor: torch.Tensor) -> torch.Tensor:
    dtype = getattr(torch, jax_dtype_name(tensor.dtype, "An operand"))
    if dtype == tensor.dtype:
        # An operator, so that the run sees this use of the tensor.
        return tensor.detach().resolve_conj().resolve_neg()
    narrow = tensor.to(dtype)
    run.require(
        narrow.to(tensor.dtype) == tensor,
        f"A JAX function got an integer that does not fit in {dtype}. Call "
        "jax.config.update('jax_enable_x64', True).",
    )
    return narrow
