"""Tensors that note what is done to them, and read no values.

A module's load hooks and a library's conversions are ordinary torch code. Run on these tensors,
that code yields a `Source` for each weight, which can then be read alone, and in parts.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jaxtorch_prim._compat.torch_fakes import new_plain_wrapper
from jaxtorch_prim._compat.torch_operators import schema
from jaxtorch_prim.checkpoints import sources
from jaxtorch_prim.checkpoints.sources import Computed, InMemory, Joined, Source, Stored
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves, map_leaves

aten = torch.ops.aten


@dataclasses.dataclass
class _Storage:
    """What a tensor and its views share. A write replaces `source`, which is laid out row-major."""

    source: Source
    dtype: torch.dtype


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "_Layout":
        return _Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class Deferred(torch.Tensor):
    """Looks like a CPU tensor. Code that asks for its values, as `.item()` does, gets them."""

    _storage: _Storage

    @staticmethod
    def of(source: Source) -> "Deferred":
        layout = _Layout(source.shape, sources.row_major(source.shape), 0)
        return _view(_Storage(source, source.dtype), layout)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        other = value if isinstance(value, Deferred) else Deferred.of(source_of(value))
        torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._storage = other._storage

    def numpy(self, *, force: bool = False) -> Any:
        array = _values(self).numpy()
        array.flags.writeable = False  # A write would be lost.
        return array

    def tolist(self) -> Any:
        return _values(self).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.dtype}{list(self.shape)})"

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch.nn.Parameter.__torch_function__(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if op is aten.detach.default:
            return _view(first._storage, _Layout.of(first))
        if op is aten.copy_.default and _is_whole(first) and first.shape == args[1].shape:
            first._storage.source = source_of(args[1])
            return first
        if operator(op).changes_only_layout:
            raise NotImplementedError(f"{op} changes the shape of a checkpoint's tensor in place")
        if written := operator(op).written(args, kwargs):
            return _write(op, args, kwargs, written)
        return _result(op, args, kwargs)


def source_of(tensor: torch.Tensor) -> Source:
    """Returns the values that a tensor has now, whatever is written to it later."""
    if not isinstance(tensor, Deferred):
        return InMemory(tensor.detach().clone())
    source, layout = sources.cast(tensor._storage.source, tensor.dtype), _Layout.of(tensor)
    if _is_whole(tensor):
        return source
    inner = source.source if isinstance(source, sources.Cast) else source
    if isinstance(inner, Stored) and inner.strides == sources.row_major(inner.shape):
        return sources.cast(inner.view(*layout), tensor.dtype)
    return Computed(lambda: sources.read(source).as_strided(*layout), layout.shape, tensor.dtype)


def assigned_source(tensor: torch.Tensor) -> Source:
    """As `source_of`, but in the dtype of what was last copied into the tensor."""
    return tensor._storage.source if _is_whole(tensor) else source_of(tensor)  # type: ignore[attr-defined]


def _view(storage: _Storage, layout: _Layout) -> Deferred:
    tensor = new_plain_wrapper(Deferred, *layout, storage.dtype)
    tensor._storage = storage
    return tensor


def _is_whole(tensor: torch.Tensor) -> bool:
    if not isinstance(tensor, Deferred):
        return False
    is_dense = tensor.is_contiguous() and not tensor.storage_offset()
    return is_dense and tensor.shape == tensor._storage.source.shape


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return sources.read(source_of(tensor))


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    shape, strides, offset = _Layout.of(tensor)
    size = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    return torch.empty(size, dtype=tensor.dtype, device="meta").as_strided(shape, strides, offset)


@dataclasses.dataclass(frozen=True)
class _Operand:
    source: Source


def _frozen(arguments: Any) -> Any:
    return map_leaves(lambda tensor: _Operand(source_of(tensor)), arguments, torch.Tensor)


def _thawed(arguments: Any) -> Any:
    return map_leaves(lambda operand: sources.read(operand.source), arguments, _Operand)


def _result(op: Any, args: Any, kwargs: Any) -> Any:
    """Returns the result of an operator that writes to nothing."""
    if operator(op).name in ("_to_copy", "clone"):
        return Deferred.of(sources.cast(source_of(args[0]), kwargs.get("dtype") or args[0].dtype))
    types = _result_types(op, args, kwargs)
    if types is None:
        args, kwargs = map_leaves(_values, (args, kwargs), Deferred)
        return op(*args, **kwargs)
    metas = leaves(types, torch.Tensor)
    is_view = schema(op).returns[0].alias_info is not None
    if is_view and all(x.dtype == args[0].dtype and not (x.is_conj() or x.is_neg()) for x in metas):
        return map_leaves(lambda x: _view(args[0]._storage, _Layout.of(x)), types, torch.Tensor)
    if op in (aten.stack.default, aten.cat.default):
        return _joined(args[0], operator(op).argument("dim", args, kwargs), types)
    frozen, positions = _frozen((args, kwargs)), iter(range(len(metas)))

    def compute(position: int) -> torch.Tensor:
        args, kwargs = _thawed(frozen)
        return leaves(op(*args, **kwargs), torch.Tensor)[position]

    def deferred(meta: torch.Tensor) -> Deferred:
        one = functools.partial(compute, next(positions))
        return Deferred.of(Computed(one, tuple(meta.shape), meta.dtype))

    return map_leaves(deferred, types, torch.Tensor)


def _result_types(op: Any, args: Any, kwargs: Any) -> Any:
    """Returns meta tensors, or None for an operator that has to run now, and only once."""
    if operator(op).draws(args, kwargs):
        return None
    args, kwargs = map_leaves(_on_meta, (args, kwargs), torch.Tensor)
    try:
        types = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except (NotImplementedError, RuntimeError):
        # It needs values. If the arguments are wrong, the real kernel says so too.
        return None
    return types if leaves(types, torch.Tensor) else None


def _joined(tensors: Sequence[torch.Tensor], axis: int, meta: torch.Tensor) -> Deferred:
    parts = [sources.cast(source_of(x), meta.dtype) for x in tensors if x.numel()]
    return Deferred.of(Joined(parts, axis % meta.dim(), tuple(meta.shape), meta.dtype))


def _write(op: Any, args: Any, kwargs: Any, written: Sequence[torch.Tensor]) -> Any:
    """Runs an operator in place. The storages that it writes to are in memory from then on."""
    memory = {}
    for tensor in leaves(written, Deferred):
        storage = tensor._storage
        if id(storage) not in memory:
            memory[id(storage)] = storage, sources.read(sources.cast(storage.source, storage.dtype))
    originals = {}

    def real(tensor: Deferred) -> torch.Tensor:
        if id(tensor._storage) not in memory:
            return _values(tensor)
        view = memory[id(tensor._storage)][1].as_strided(*_Layout.of(tensor))
        originals[id(view)] = tensor
        return view

    args, kwargs = map_leaves(real, (args, kwargs), Deferred)
    result = op(*args, **kwargs)
    for storage, values in memory.values():
        storage.source = InMemory(values)
    return map_leaves(lambda tensor: originals.get(id(tensor), tensor), result, torch.Tensor)
