"""The one functionaliser: it takes the writes out of a graph, for the backends that compile."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import (
    CONJ_VIEW,
    NEG_VIEW,
    PURE_BATCH_NORM,
    RESHAPE_ALIAS,
    OpOverload,
    schema,
)
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value, paired
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.kinds import Pure, Require, returned_operand, targets, written_values
from jaxtorch_prim.ir.layouts import may_overlap, overlaps_itself
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.sizes import same_sizes
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import leaves, with_leaves
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.tracing.recorder import Recorder
from jaxtorch_prim.tracing.recording import record_internal

aten = torch.ops.aten

_LAZY: dict[Any, Callable[..., Any]] = {
    CONJ_VIEW: torch.conj_physical,
    NEG_VIEW: torch.neg,
}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter,
    aten.select.int: aten.select_scatter,
    aten.diagonal.default: aten.diagonal_scatter,
}


@graph_pass
def functionalised(graph: Graph, device_type: str, keeps_whole: Callable[[Node], bool]) -> Graph:
    """Returns a graph of the same function, in which no node writes and no view is lazy.

    `as_strided` is applied only to new, flat tensors, so every other layout is free to change. The
    nodes that `keeps_whole` chooses become `Pure`, and so do those that are no plain ATen call.
    """

    def run(recorder: Recorder, tensors: Tensors) -> Tensors:
        with torch.no_grad():
            return _Functionaliser(graph, recorder, keeps_whole).run(tensors)

    return record_internal(run, [*map(Spec.of, graph.inputs)], device_type)


class _Functionaliser(Interpreter[torch.Tensor]):
    """Knows each storage by the contents of its base, the value that allocated it.

    A write to a view goes back through the views to the base, and makes every view stale.
    """

    def __init__(
        self, graph: Graph, recorder: Recorder, keeps_whole: Callable[[Node], bool]
    ) -> None:
        super().__init__(graph)
        self._recorder, self._keeps_whole = recorder, keeps_whole
        self._bases: dict[object, Value] = {}
        self._contents: dict[object, dict[Value, torch.Tensor]] = {}
        # For each view: the node that made it, and the value that it is a view of.
        self._origins: dict[Value, tuple[Node, Value]] = {}

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        with no_dispatch_modes():
            resolved = tensor.detach().resolve_conj().resolve_neg()
        return self._recorder.as_fake(resolved)

    def define(self, value: Value, item: torch.Tensor) -> None:
        self._bases.setdefault(value.storage, value)
        self._contents.setdefault(value.storage, {})[value] = item

    def run_node(self, node: Node) -> None:
        _refuse_overlap(node)
        self._recorder.location = node.location
        sources = [*written_values(node), *node.operands]
        results, written = self._call(node)
        for value, tensor in written:
            self._write(value, tensor)
        for value, tensor in results:
            if aliases := [source for source in sources if source.storage is value.storage]:
                parent = next((v for v in aliases if _same_elements(value, v)), aliases[0])
                self._origins[value] = node, parent
            if value.storage not in node.writes:
                self.define(value, tensor)

    def _call(self, node: Node) -> tuple[list[tuple[Value, Any]], list[tuple[Value, Any]]]:
        """Returns what its results hold, and what it writes to which values."""
        if node.addresses_by_stride:
            return [(node.result, self._by_stride(node))], []
        if node.op in table.RESIZES:
            return [], [(node.result, self._resized(node.result))]
        args, kwargs = self.arguments(node)
        if isinstance(node.op, Require):
            self._recorder.check(node.op, args[0])
            return [], []
        if isinstance(node.op, OpOverload) and not (node.is_foreign or self._keeps_whole(node)):
            if not node.writes:
                return paired(node.result, _pure(node.op, args, kwargs)), []
            if (done := self._out_of_place(node, args, kwargs)) is not None:
                return done
        made = [self._recorder.blank(v if v.is_dense else v.row_major()) for v in targets(node)]
        operands = leaves((args, kwargs), torch.Tensor)
        self._recorder.emit(Pure(node), operands, {}, lambda: made or None)
        pairs = list(zip(targets(node), made, strict=True))
        written = [(_written_as(node, v), t) for v, t in pairs if v.storage in node.writes]
        return pairs[: len(node.results)], written

    def _out_of_place(self, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
        """As `_call`, by PyTorch's pure form of the operator. None if it has none."""
        info = operator(node.op)
        op = _DECLARED.get(node.op, node.op)
        if op is node.op and not schema(info.op).is_mutable:
            return None
        changed = written_values(node)

        def run(*operands: torch.Tensor) -> Any:
            # A copy for each use of a target, so that a use that only reads sees the old contents.
            uses = [
                (value, tensor.clone() if value in changed else tensor)
                for value, tensor in zip(node.operands, operands, strict=True)
            ]
            own_args, own_kwargs = with_leaves((args, kwargs), (t for _, t in uses), torch.Tensor)
            result = op(*own_args, **own_kwargs)
            written = set(map(id, info.written(own_args, own_kwargs)))
            contents = {value: tensor for value, tensor in uses if id(tensor) in written}
            return [t for _, t in paired(node.result, result)], [contents[v] for v in changed]

        results, contents = torch.func.functionalize(run)(*leaves((args, kwargs), torch.Tensor))
        # An `out=` argument may have been resized.
        resized = {v.storage: v for v in node.results if v.storage in node.writes}
        changed = [
            value if value.shape == tensor.shape else resized[value.storage]
            for value, tensor in zip(changed, contents, strict=True)
        ]
        return list(zip(node.results, results, strict=True)), list(
            zip(changed, contents, strict=True)
        )

    # Views.

    def read(self, value: Value) -> torch.Tensor:
        contents = self._contents[value.storage]
        if value not in contents:
            node, parent = self._origins.get(value, (None, None))
            if node and parent and _same_elements(value, parent) and node.op not in _LAZY:
                contents[value] = self.read(parent)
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
            whole = _scattered(node, value, tensor, parent, lambda: self.read(parent))
            if whole is not None:
                self._write(parent, whole)
                return
        flat = self._as_base(_put(self._flat(value), value, tensor), value)
        self._write(base, _strided(flat, base))

    # Whole storages, for what addresses them by strides.

    def _flat(self, value: Value) -> torch.Tensor:
        """The value's whole storage, with elements as the value reads them."""
        base = self._bases[value.storage]
        if (real := self.graph.constants.get(base)) is not None:
            with no_dispatch_modes():
                size = real.untyped_storage().nbytes() // real.element_size()
                whole = real.as_strided((size,), (1,), 0)
            flat = self.constant(whole)
        elif base.is_dense:
            flat = self.read(base).permute(base.memory_order).reshape(-1)
        else:
            flat = _put(self.read(base).new_zeros(base.span), base, self.read(base))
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
            return _strided(_put(self._flat(source), window, self.read(node.args[1])), source)
        return _strided(self._flat(source), window)

    def _resized(self, value: Value) -> torch.Tensor:
        flat = self._flat(value)
        return _strided(torch.cat([flat, flat.new_zeros(max(value.span - len(flat), 0))]), value)


def reads_what_it_writes(node: Node) -> bool:
    """PyTorch then raises, or its result depends on the order in which it visits the elements."""
    return any(
        other.storage is target.storage
        and not _same_elements(other, target)
        and may_overlap(target, other)
        for target in written_values(node)
        for other in node.operands
    )


def _refuse_overlap(node: Node) -> None:
    if reads_what_it_writes(node):
        raise UnsupportedCodeError(
            f"{node.op} writes to elements that it also reads through another view, as "
            "x[1:] += x[:-1] does, so compiled code would give other numbers than PyTorch. "
            "Clone the view that it reads."
        )


def _written_as(node: Node, target: Value) -> Value:
    """Returns the written operand that this target is, unless the node has resized that."""
    operand = returned_operand(node, target) if target in node.results else target
    return operand if operand.shape == target.shape else target


def _pure(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in table.RESHAPES or op is RESHAPE_ALIAS:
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
    # In a broadcast parent, the write would reach only one of an element's copies.
    if node.writes or not isinstance(node.op, OpOverload) or overlaps_itself(parent.on_meta()):
        return None
    info = operator(node.op)
    if node.op in _SCATTERS:
        return _SCATTERS[node.op](read(), tensor, *node.args[1:], **node.kwargs)
    if view.dtype != parent.dtype:
        return _bits(tensor.reshape(-1), parent.dtype).reshape(parent.shape)
    if node.op in table.RESHAPES or node.op in table.SQUEEZES or node.op is RESHAPE_ALIAS:
        return tensor.reshape(parent.shape)
    if node.op in table.TRANSPOSES:
        return node.op(tensor, *node.args[1:], **node.kwargs)
    if info.name == "permute":
        order = [axis % tensor.ndim for axis in node.args[1]]
        return tensor.permute([order.index(axis) for axis in range(tensor.ndim)])
    if node.op in table.SPLITS:
        axis = info.argument("dim", node.args, node.kwargs)
        if parent.strides[axis]:
            start = (view.offset - parent.offset) // parent.strides[axis]
            part = tensor.unsqueeze(axis % len(parent.shape)) if info.name == "unbind" else tensor
            return aten.slice_scatter(read(), part, axis, start, start + part.shape[axis])
    return None


def _same_elements(view: Value, parent: Value) -> bool:
    these, those = ((*v.shape, *v.strides, v.offset) for v in (view, parent))
    return view.dtype == parent.dtype and same_sizes(these, those)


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
