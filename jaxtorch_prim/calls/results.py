"""Flattens what the torch code returns, and holds it to the structure that JAX was promised."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch

from jaxtorch_prim.errors import InvalidTypeError, UnsupportedCodeError
from jaxtorch_prim.exchange.dtypes import shared_dtype_name
from jaxtorch_prim.guard.operator_guard import OperatorGuard
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.objects.copying import Copy
from jaxtorch_prim.objects.instances import contents
from jaxtorch_prim.objects.kinds import kind_of
from jaxtorch_prim.objects.walk import Walk
from jaxtorch_prim.programs.call import VARYING_RESULT
from jaxtorch_prim.pytrees import structure
from jaxtorch_prim.pytrees.containers import OBJECT_BUILDS
from jaxtorch_prim.pytrees.skeleton import (
    Branch,
    Path,
    Skeleton,
    StaticPart,
    StaticValue,
    show,
    static_nodes,
    unflatten,
    with_statics,
)
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.symbolic_numbers import as_plain_number

_ROOT: Path = ("result",)
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_NARROWER = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}
# The usual dtypes, which JAX has in either mode.
_KEPT = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.bool})


class ResultLayout:
    """The structure of a call's result, from `out_shapes` or else from the first run."""

    def __init__(self, x64: bool, advice: Callable[[], str]) -> None:
        """`advice` says what to do about a result that differs from the first."""
        self._x64, self.advice = x64, advice
        self.skeleton: Skeleton = None
        self._attributes: dict[Path, StaticValue] = {}
        self.paths: list[Path] | None = None

    def declare(self, out_shapes: Any) -> list[Spec]:
        structs: dict[Path, Any] = {}
        skeleton = structure.flatten(out_shapes, _SHAPE_RULES, _ROOT, structs)
        for path, static in _statics(skeleton, _ROOT, in_objects=False):
            raise InvalidTypeError(
                f"out_shapes has a {type(static.value).__name__} at {show(path)}. Give a "
                "jax.ShapeDtypeStruct for each result, or () for no result."
            )
        self._learn(skeleton, structs)
        self.advice = lambda: "Correct out_shapes=, or pad or mask the result to what that says."
        return [
            Spec(tuple(s.shape), shared_dtype_name(jax.dtypes.canonicalize_dtype(s.dtype), show(p)))
            for p, s in structs.items()
        ]

    def _learn(self, skeleton: Skeleton, leaves: dict[Path, Any]) -> None:
        skeleton = structure.register_result(skeleton)
        self._attributes = dict(_statics(skeleton, _ROOT, in_objects=True))
        self.skeleton, self.paths = skeleton, list(leaves)

    def flatten(self, result: Any, guard: OperatorGuard, copy: Copy | None) -> list[torch.Tensor]:
        """`copy` has the objects that the code ran on, whose originals the user gets back."""
        is_plain = type(result) is torch.Tensor and result.dtype in _KEPT and not result.is_nested
        if is_plain and self.paths in (None, [_ROOT]) and result.layout == torch.strided:
            self.paths = self.paths or [_ROOT]
            return [result]
        tensors: dict[Path, Any] = {}
        skeleton = structure.flatten(result, _RULES, _ROOT, tensors)
        if copy and any(kind_of(static.value) for _, static in static_nodes(skeleton, _ROOT)):
            originals = copy.originals()
            skeleton = with_statics(skeleton, lambda value: originals.get(id(value), value))
        if isinstance(guard, Recorder) and guard.sizes.sites:
            guard.fix_shapes([*filter(_is_tensor, tensors.values())])
            skeleton = with_statics(skeleton, as_plain_number)
        for path, value in tensors.items():
            if dtype := _NUMBERS.get(value.__class__):
                make = torch.tensor if type(value) in _NUMBERS else torch.scalar_tensor
                tensors[path] = make(value, dtype=dtype, device=guard.device)
        loose = ((path, x.value) for path, x in _statics(skeleton, _ROOT, in_objects=False))
        for path, value in [*tensors.items(), *loose]:
            _check_is_tensor(path, value)
        attributes = dict(_statics(skeleton, _ROOT, in_objects=True))
        if self.paths is None:
            for path, static in attributes.items():
                _check_hides_no_tensor(path, static.value, guard)
            self._learn(skeleton, tensors)
        assert self.paths is not None
        if differing := tensors.keys() ^ self.paths:
            path = next(path for path in (*self.paths, *tensors) if path in differing)
            raise UnsupportedCodeError(
                f"{show(path)} is {'unexpected' if path in tensors else 'missing'}. JAX needs "
                f"{VARYING_RESULT}. {self.advice()}"
            )
        if attributes or self._attributes:
            self._check_same(attributes)
        return [self.narrowed(tensors[path], show(path), guard) for path in self.paths]

    def _check_same(self, attributes: dict[Path, StaticValue]) -> None:
        for path in self._attributes | attributes:
            old, new = self._attributes.get(path), attributes.get(path)
            if old != new and not (old and new and _are_told_apart_by_identity(old, new)):
                raise UnsupportedCodeError(
                    f"{show(path)} is {new!r}, and was {old!r} when the call was traced. It is no "
                    "tensor, so JAX needs it to be the same for all values. Make it a tensor."
                )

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
        return unflatten(self.skeleton, arrays)


def _has_shape_and_dtype(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


_RULES = structure.Rules(lambda x: _is_tensor(x) or x.__class__ in _NUMBERS, _is_tensor, _is_tensor)
_SHAPE_RULES = structure.Rules(_has_shape_and_dtype)


def _statics(node: Skeleton, path: Path, in_objects: bool) -> Iterator[tuple[Path, StaticValue]]:
    """Yields those that are inside objects, which can carry them, or else the others."""
    if isinstance(node, StaticValue) and node.value is not None and not in_objects:
        yield path, node
    elif isinstance(node, Branch):
        is_object = node.build is None or node.build in OBJECT_BUILDS
        if not is_object:
            for key, child in zip(node.keys, node.children, strict=True):
                yield from _statics(child, (*path, key), in_objects)
        elif in_objects:
            yield from static_nodes(node, path)


def _are_told_apart_by_identity(old: StaticValue, new: StaticValue) -> bool:
    """Each run makes its own closures and markers, and they stand for the same thing."""
    kind = type(old.value)
    if kind is not type(new.value) or isinstance(old.value, type):
        return False
    if isinstance(old, StaticPart):
        return not contents(old.value)
    return callable(old.value) and getattr(old.value, "__code__", None) is getattr(
        new.value, "__code__", None
    )


def _check_hides_no_tensor(path: Path, value: Any, guard: OperatorGuard) -> None:
    if kind_of(value) is None:
        return
    for node in Walk({show(path): value}, follows_code=False).nodes.values():
        if _is_tensor(node.value) and guard.owns(node.value):
            inner = node.path
            raise UnsupportedCodeError(
                f"{show(path)} is a {type(value).__name__} that keeps the tensor '{inner}' where "
                "JAX cannot reach it. Return the tensors that you need in its place, with "
                "method=lambda module, *args: ... if the code is a module's."
            )


def _check_is_tensor(path: Path, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise UnsupportedCodeError(
            f"{show(path)} is a {type(value).__name__}, which JAX cannot carry. Return tensors in "
            "its place, with method=lambda module, *args: ... if the code is a module's."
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
