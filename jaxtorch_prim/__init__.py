"""Unedited PyTorch code as a first-class JAX primitive."""

from jaxtorch_prim import _compat as _compat  # First: it checks the versions.
from jaxtorch_prim.api.make_primitive import make_primitive
from jaxtorch_prim.api.wrapper import TorchPrimitive
from jaxtorch_prim.interop.exchange import to_jax, to_torch
from jaxtorch_prim.interop.torch_function import make_torch_function
from jaxtorch_prim.runtime.profiling import profile_operators

__version__ = "0.1.0"
__all__ = [
    "TorchPrimitive",
    "make_primitive",
    "make_torch_function",
    "profile_operators",
    "to_jax",
    "to_torch",
]
