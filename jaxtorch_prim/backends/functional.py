"""A graph as a pure FX graph: nothing is written in place, and no value depends on strides."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from jaxtorch_prim._compat.torch_modes import clean_thread_state, no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import (
    CONJ_VIEW,
    NEG_VIEW,
    PURE_BATCH_NORM,
    RESHAPE_ALIAS,
    UNSAFE_VIEW,
    OpOverload,
    schema,
)
from jaxtorch_prim._compat.torch_tensors import quiet_fake_tensors
from jaxtorch_prim.backends.fx_tracer import Decompositions, Tracer
from jaxtorch_prim.programs.graphs.graph import Graph, Node, Value, paired
from jaxtorch_prim.programs.graphs.probing import lacks_fake
from jaxtorch_prim.programs.graphs.rows import restrided
from jaxtorch_prim.programs.graphs.writes import written_values
from jaxtorch_prim.programs.operators import leaves, map_leaves, operator, with_leaves

aten = torch.ops.aten

_RESHAPES = (aten.view.default, UNSAFE_VIEW, RESHAPE_ALIAS)
_LAZY: dict[Any, Callable[..., Any]] = {
    CONJ_VIEW: torch.conj_physical,
    NEG_VIEW: torch.neg,
}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter,
    aten.select.int: aten.select_scatter,
    aten.diagonal.default: aten.diagonal_scatter,
}


def functional_graph(
    graph: Graph,
    device: torch.device,
    decompositions: Decompositions | None = None,
    *,
    keeps_opaque: Callable[[Node], bool] = lambda _: False,
) -> fx.GraphModule:
    """A module that takes the graph's inputs and returns a tuple of its outputs.

    Its nodes call ATen operators, `operator.getitem` and `Opaque`s, and hold fake results in
    `meta["val"]`. Those without a result are checks. The graph's constants are its attributes,
    uncopied. Every `view` is a `reshape`, and `as_strided` is applied only to new, flat tensors.
    `keeps_opaque` chooses further nodes to become `Opaque`s.
    """
    tracer = Tracer(device, decompositions or {})
    with clean_thread_state(), quiet_fake_tensors(), torch.no_grad():
        with tracer:
            outputs = _Replay(graph, tracer, keeps_opaque).outputs()
        return tracer.finish(outputs)


class Opaque:
    """A node that is no plain ATen call, as a pure function of its operands.

    That is a random draw, a row loop, a `Require` or a custom operator. It returns a tuple: the
    node's results but for those that it wrote to, then the new contents of its written operands.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.__name__ = "opaque"
        self.results = [value for value in node.results if value.storage not in node.writes]
        self.written = written_values(node)
        self.outputs = [*self.results, *self.written]

    def __call__(self, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        node, given = self.node, {}
        for value, tensor in zip(node.operands, operands, strict=True):
            # Some kernels trust the layout that the traced code arranged for them.
            laid_out = restrided(tensor, value.strides) if value.is_dense else tensor
            is_borrowed = laid_out is tensor and value in self.written
            given[value] = tensor.clone() if is_borrowed else laid_out
        args, kwargs = map_leaves(given.__getitem__, (node.args, node.kwargs), Value)
        results = dict(paired(node.result, node.op(*args, **kwargs)))
        return (*(results[v] for v in self.results), *(given[v] for v in self.written))

    def __repr__(self) -> str:
        return str(self.node.op)


class _Replay:
    """Knows each storage by the contents of its base, the value that allocated it.

    A write to a view goes back through the views to the base, and makes every view stale.
    """

    def __init__(self, graph: Graph, tracer: Tracer, keeps_opaque: Callable[[Node], bool]) -> None:
        self._graph, self._tracer, self._keeps_opaque = graph, tracer, keeps_opaque
        self._bases: dict[object, Value] = {}
        self._contents: dict[object, dict[Value, torch.Tensor]] = {}
        # For each view: the node that made it, and the value that it is a view of.
        self._origins: dict[Value, tuple[Node, Value]] = {}

    def outputs(self) -> list[torch.Tensor]:
        for value in self._graph.inputs:
            self._set(value, self._tracer.placeholder(value))
        for value, tensor in self._graph.constants.items():
            self._set(value, self._tracer.constant(tensor))
        for node in self._graph.nodes:
            self._replay(node)
        return [self._read(value) for value in self._graph.outputs]

    def _set(self, value: Value, tensor: torch.Tensor) -> None:
        self._bases.setdefault(value.storage, value)
        self._contents.setdefault(value.storage, {})[value] = tensor

    def _replay(self, node: Node) -> None:
        sources = [*written_values(node), *node.operands]
        results, written = self._call(node)
        for value, tensor in written:
            self._write(value, tensor)
        for value, tensor in results:
            if aliases := [source for source in sources if source.storage is value.storage]:
                parent = next((v for v in aliases if _same_elements(value, v)), aliases[0])
                self._origins[value] = node, parent
            if value.storage not in node.writes:
                self._set(value, tensor)

    def _call(self, node: Node) -> tuple[list[tuple[Value, Any]], list[tuple[Value, Any]]]:
        """What its results hold, and what it writes to which values."""
        if node.addresses_by_stride:
            return [(node.result, self._by_stride(node))], []
        if node.op in (aten.resize_.default, aten.resize_as_.default):
            return [], [(node.result, self._resized(node.result))]
        operands = [self._read(value) for value in node.operands]
        args, kwargs = with_leaves((node.args, node.kwargs), operands, Value)
        args, kwargs = map_leaves(self._tracer.local, (args, kwargs), torch.device)
        is_plain = not (node.is_foreign or lacks_fake(node.op, args) or self._keeps_opaque(node))
        if isinstance(node.op, OpOverload) and is_plain:
            if not node.writes:
                return paired(node.result, _pure(node.op, args, kwargs)), []
            if (done := self._out_of_place(node, args, kwargs)) is not None:
                return done
        opaque = Opaque(node)
        blanks = tuple(map(self._tracer.blank, opaque.outputs))
        pairs = list(
            zip(opaque.outputs, self._tracer.emit(opaque, operands, {}, blanks), strict=True)
        )
        in_place = [(value, None) for value in node.results if value.storage in node.writes]
        return pairs[: len(opaque.results)] + in_place, pairs[len(opaque.results) :]

    def _out_of_place(self, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
        """None if PyTorch has no pure form of the operator."""
        info = operator(node.op)
        op = _DECLARED.get(node.op, node.op)
        if op is node.op and not schema(info.op).is_mutable:
            return None
        targets = written_values(node)

        def run(*operands: torch.Tensor) -> Any:
            # A copy for each use of a target, so that a use that only reads sees the old contents.
            uses = [
                (value, tensor.clone() if value in targets else tensor)
                for value, tensor in zip(node.operands, operands, strict=True)
            ]
            own_args, own_kwargs = with_leaves((args, kwargs), (t for _, t in uses), torch.Tensor)
            result = op(*own_args, **own_kwargs)
            written = set(map(id, info.written(own_args, own_kwargs)))
            contents = {value: tensor for value, tensor in uses if id(tensor) in written}
            return [t for _, t in paired(node.result, result)], [contents[v] for v in targets]

        results, contents = torch.func.functionalize(run)(*leaves((args, kwargs), torch.Tensor))
        # An `out=` argument may have been resized.
        resized = {v.storage: v for v in node.results if v.storage in node.writes}
        targets = [
            value if value.shape == tensor.shape else resized[value.storage]
            for value, tensor in zip(targets, contents, strict=True)
        ]
        return list(zip(node.results, results, strict=True)), list(
            zip(targets, contents, strict=True)
        )

    # Views.

    def _read(self, value: Value) -> torch.Tensor:
        contents = self._contents[value.storage]
        if value not in contents:
            node, parent = self._origins.get(value, (None, None))
            if node and parent and _same_elements(value, parent) and node.op not in _LAZY:
                contents[value] = self._read(parent)
            elif node is not None and not node.writes and isinstance(node.op, OpOverload):
                contents.update(self._call(node)[0])
            else:
                contents[value] = _strided(self._flat(value), value)
        return contents[value]

    def _write(self, value: Value, tensor: torch.Tensor) -> None:
        base = self._bases[value.storage]
        tensor = tensor.to(value.dtype)
        if value is base or (value not in self._origins and value.span > base.span):
            self._bases[value.storage] = value
            self._contents[value.storage] = {value: tensor}
            return
        if value in self._origins:
            node, parent = self._origins[value]
            whole = _scattered(node, value, tensor, parent, lambda: self._read(parent))
            if whole is not None:
                self._write(parent, whole)
                return
        flat = self._as_base(_put(self._flat(value), value, tensor), value)
        self._write(base, _strided(flat, base))

    # Whole storages, for what addresses them by strides.

    def _flat(self, value: Value) -> torch.Tensor:
        """The value's whole storage, with elements as the value reads them."""
        base = self._bases[value.storage]
        if (real := self._graph.constants.get(base)) is not None:
            with no_dispatch_modes():
                size = real.untyped_storage().nbytes() // real.element_size()
                whole = real.as_strided((size,), (1,), 0)
            flat = self._tracer.constant(whole)
        elif base.is_dense:
            flat = self._read(base).permute(base.memory_order).reshape(-1)
        else:
            flat = _put(self._read(base).new_zeros(base.span), base, self._read(base))
        for node in reversed(self._reinterpretations(value)):
            flat = _LAZY[node.op](flat) if node.op in _LAZY else _bits(flat, node.result.dtype)
        return flat

    def _as_base(self, flat: torch.Tensor, value: Value) -> torch.Tensor:
        for node in self._reinterpretations(value):
            flat = _LAZY[node.op](flat) if node.op in _LAZY else _bits(flat, node.args[0].dtype)
        return flat

    def _reinterpretations(self, value: Value) -> list[Node]:
        """The nodes from this view back to its base that change what elements mean."""
        nodes = []
        while value in self._origins and value is not self._bases[value.storage]:
            node, parent = self._origins[value]
            if node.op in _LAZY or parent.dtype != value.dtype:
                nodes.append(node)
            value = parent
        return nodes

    def _by_stride(self, node: Node) -> torch.Tensor:
        info, source = operator(node.op), node.args[0]
        shape, strides, offset = (
            info.argument(name, node.args, node.kwargs)
            for name in ("size", "stride", "storage_offset")
        )
        offset = source.offset if offset is None else offset
        window = dataclasses.replace(source, shape=shape, strides=strides, offset=offset)
        if info.name == "as_strided_scatter":
            return _strided(_put(self._flat(source), window, self._read(node.args[1])), source)
        return _strided(self._flat(source), window)

    def _resized(self, value: Value) -> torch.Tensor:
        flat = self._flat(value)
        return _strided(torch.cat([flat, flat.new_zeros(max(value.span - len(flat), 0))]), value)


def _pure(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in _RESHAPES:
        return args[0].reshape(args[1])
    if op is aten.view.dtype:
        return _dense(args[0]).view(args[1])
    if op is aten.view_as_complex.default:
        return op(_dense(args[0]))
    return _LAZY.get(op, op)(*args, **kwargs)


def _scattered(
    node: Node, view: Value, tensor: torch.Tensor, parent: Value, read: Callable[[], torch.Tensor]
) -> torch.Tensor | None:
    """The parent's contents once its view holds `tensor`. None if only strides can tell."""
    if node.op in _LAZY:
        return _LAZY[node.op](tensor)
    if _same_elements(view, parent):
        return tensor
    if node.writes or not isinstance(node.op, OpOverload):
        return None
    info = operator(node.op)
    if node.op in _SCATTERS:
        return _SCATTERS[node.op](read(), tensor, *node.args[1:], **node.kwargs)
    if view.dtype != parent.dtype:
        return _bits(tensor.reshape(-1), parent.dtype).reshape(parent.shape)
    if node.op in _RESHAPES or info.name in ("squeeze", "unsqueeze"):
        return tensor.reshape(parent.shape)
    if info.name in ("t", "transpose"):
        return node.op(tensor, *node.args[1:], **node.kwargs)
    if info.name == "permute":
        order = [axis % tensor.ndim for axis in node.args[1]]
        return tensor.permute([order.index(axis) for axis in range(tensor.ndim)])
    if info.name == "unbind" or "split" in info.name:
        axis = info.argument("dim", node.args, node.kwargs)
        if parent.strides[axis]:
            start = (view.offset - parent.offset) // parent.strides[axis]
            part = tensor.unsqueeze(axis % len(parent.shape)) if info.name == "unbind" else tensor
            return aten.slice_scatter(read(), part, axis, start, start + part.shape[axis])
    return None


def _same_elements(view: Value, parent: Value) -> bool:
    return all(
        getattr(view, name) == getattr(parent, name)
        for name in ("shape", "strides", "offset", "dtype")
    )


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _bits(flat: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if flat.is_complex():
        flat = torch.view_as_real(_dense(flat)).reshape(-1)
    if dtype.is_complex:
        return torch.view_as_complex(_dense(_bits(flat, dtype.to_real()).reshape(-1, 2)))
    return flat if flat.dtype == dtype else _dense(flat).view(dtype)


def _strided(flat: torch.Tensor, value: Value) -> torch.Tensor:
    return _dense(flat[value.offset :]).as_strided(value.shape, value.strides)


def _put(flat: torch.Tensor, value: Value, tensor: torch.Tensor) -> torch.Tensor:
    places = torch.full((), value.offset, dtype=torch.int64, device=flat.device)
    for size, stride in zip(value.shape, value.strides, strict=True):
        places = places.unsqueeze(-1) + torch.arange(size, device=flat.device) * stride
    return flat.index_put((places.reshape(-1),), tensor.reshape(-1))


def _cudnn_batch_norm(*args: Any) -> Sequence[torch.Tensor]:
    results = PURE_BATCH_NORM(*args)
    return *results, results[0].new_empty(0, dtype=torch.uint8)


# Operators whose schemas hide their writes, and the same with those declared.
_DECLARED: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: PURE_BATCH_NORM,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
}
