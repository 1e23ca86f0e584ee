"""Unedited PyTorch code as a first-class JAX primitive."""

import importlib.util

from jaxtorch_prim import _compat as _compat  # First: it checks the versions.

if importlib.util.find_spec("jaxtorch_prim._native") is None:
    raise ImportError(
        "jaxtorch_prim's native handler is not built. Run `pip install .` or `make build` in the "
        "checkout. If it is installed, leave the checkout's folder, whose sources hide it."
    )

from jaxtorch_prim import errors
from jaxtorch_prim.api import stored_names as _stored_names  # noqa: F401
from jaxtorch_prim.api.make_primitive import make_primitive
from jaxtorch_prim.api.wrapper import TorchPrimitive
from jaxtorch_prim.exchange.arrays import to_jax, to_torch
from jaxtorch_prim.jax_in_torch.torch_function import make_torch_function
from jaxtorch_prim.jax_in_torch.torch_module import make_torch_module
from jaxtorch_prim.runtime.profiling import profile_operators

__version__ = "0.1.0"
__all__ = [
    "TorchPrimitive",
    "errors",
    "make_primitive",
    "make_torch_function",
    "make_torch_module",
    "profile_operators",
    "to_jax",
    "to_torch",
]
