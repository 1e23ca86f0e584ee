"""Flattens what the torch code returns, and holds it to the structure that JAX was promised."""

from collections.abc import Iterator
from typing import Any

import jax
import torch

from jaxtorch_prim.errors import InvalidTypeError, UnsupportedCodeError
from jaxtorch_prim.frontend import structure
from jaxtorch_prim.frontend.structure import Branch, Path, StaticValue, show
from jaxtorch_prim.interop.dtypes import shared_dtype_name
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.tracing.guard import OperatorGuard

_ROOT: Path = ("result",)
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_NARROWER = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}


class ResultLayout:
    """The structure of a call's result, from `out_shapes` or else from the first run."""

    def __init__(self, x64: bool) -> None:
        self._x64 = x64
        self.skeleton: Branch | StaticValue | None = None
        self.paths: list[Path] | None = None

    def declare(self, out_shapes: Any) -> list[Spec]:
        structs: dict[Path, Any] = {}
        skeleton = structure.flatten(out_shapes, _has_shape_and_dtype, _ROOT, structs)
        for path, value in structure.statics(skeleton, _ROOT):
            raise InvalidTypeError(
                f"out_shapes has a {type(value).__name__} at {show(path)}. Give a "
                "jax.ShapeDtypeStruct for each result, or () for no result."
            )
        self._learn(skeleton, structs)
        return [
            Spec(tuple(s.shape), shared_dtype_name(jax.dtypes.canonicalize_dtype(s.dtype), show(p)))
            for p, s in structs.items()
        ]

    def _learn(self, skeleton: Branch | StaticValue | None, leaves: dict[Path, Any]) -> None:
        structure.register_with_jax(skeleton)
        self.skeleton, self.paths = skeleton, list(leaves)

    def flatten(self, result: Any, guard: OperatorGuard) -> list[torch.Tensor]:
        tensors: dict[Path, Any] = {}
        skeleton = structure.flatten(result, _is_tensor_or_opaque, _ROOT, tensors)
        for path, value in tensors.items():
            if dtype := _NUMBERS.get(type(value)):
                tensors[path] = torch.tensor(value, dtype=dtype, device=guard.device)
        for path, value in [*tensors.items(), *structure.statics(skeleton, _ROOT)]:
            _check_is_tensor(path, value)
        if self.paths is None:
            self._learn(skeleton, tensors)
        assert self.paths is not None
        if differing := tensors.keys() ^ self.paths:
            path = next(path for path in (*self.paths, *tensors) if path in differing)
            raise UnsupportedCodeError(
                f"{show(path)} is {'unexpected' if path in tensors else 'missing'}. JAX needs a "
                "result whose structure does not depend on values: return the same one from every "
                "branch, or correct out_shapes."
            )
        return [self.narrowed(tensors[path], show(path), guard) for path in self.paths]

    def narrowed(self, tensor: torch.Tensor, where: str, guard: OperatorGuard) -> torch.Tensor:
        """In a dtype that JAX has in this mode."""
        if self._x64 or tensor.dtype not in _NARROWER:
            return tensor
        narrow = tensor.to(_NARROWER[tensor.dtype])
        if not (tensor.is_floating_point() or tensor.is_complex()):
            guard.require(
                narrow.to(tensor.dtype) == tensor,
                f"{where} holds integers that overflow {Spec.of(narrow).dtype}. Call "
                "jax.config.update('jax_enable_x64', True).",
            )
        return narrow

    def unflatten(self, arrays: Iterator[Any]) -> Any:
        return structure.unflatten(self.skeleton, arrays)


def _has_shape_and_dtype(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _is_tensor_or_opaque(value: Any) -> bool:
    return value is not None and not structure.is_container(value)


def _check_is_tensor(path: Path, value: Any) -> None:
    kind = type(value).__name__
    if not isinstance(value, torch.Tensor):
        hint = ", or pass use_cache=False" if "Cache" in kind else ""
        raise UnsupportedCodeError(
            f"{show(path)} is a {kind}, which JAX cannot carry. Return tensors in its place, with "
            f"method=lambda module, *args: ... if the code is a module's{hint}."
        )
    if value.layout != torch.strided or value.is_nested:
        raise UnsupportedCodeError(
            f"{show(path)} is a sparse or nested tensor, which JAX cannot carry. Return "
            ".to_dense() or .to_padded_tensor() of it."
        )
    try:
        shared_dtype_name(value.dtype, show(path))
    except TypeError as error:
        raise UnsupportedCodeError(str(error)) from None
