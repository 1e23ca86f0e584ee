"""Records a call that has formulas among its sizes or arguments."""

import dataclasses
import functools
from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.arguments import frozen
from jaxtorch_prim.ir.formulas import Formula, applied
from jaxtorch_prim.ir.graph import Node
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.sizes import SYMBOLS
from jaxtorch_prim.ir.trees import leaves
from jaxtorch_prim.tracing import result_types, varying_types
from jaxtorch_prim.tracing.masks import Masks, is_mask
from jaxtorch_prim.tracing.traced_tensors import Outcome, TracedTensor
from jaxtorch_prim.tracing.varying_sizes import VaryingSizes

aten = torch.ops.aten

_MAY_VARY: Any = TracedTensor, Formula, *SYMBOLS
_FILLED = {"zeros": 0, "ones": 1, "empty": 0}


def is_varying(args: Any, kwargs: dict[str, Any]) -> bool:
    items = leaves((args, kwargs), _MAY_VARY)
    return any(not isinstance(x, TracedTensor) or x.tensor_type.has_formulas for x in items)


def simplified(recorder: Any, masks: Masks, op: Any, args: Any, kwargs: Any) -> Any:
    """Records the call as other operators, if they show its sizes better. Otherwise None."""
    if not isinstance(op, OpOverload):
        return None
    name = operator(op).name
    if op in table.ASKS_FOR_SIZES:
        # TorchScript asks so, and takes only plain numbers.
        like = recorder.as_fake(args[0]).tensor_type
        shape, strides = ([*map(recorder.sizes.decide, x)] for x in (like.shape, like.strides))
        with no_dispatch_modes():
            return op(torch.empty_strided(shape, strides, device="meta"), *args[1:], **kwargs)
    if op is aten.is_same_size.default:
        return args[0].shape == args[1].shape
    if op in table.SHAPE_ONLY and kwargs.get("layout") in (None, torch.strided):
        return _filled(recorder, op, args, kwargs)
    if op in table.INDEX_PUTS and any(map(is_mask, args[1])):
        source, *indices = (t if t is None else recorder.as_fake(t) for t in (args[0], *args[1]))
        if (positions := masks.replaced(recorder, source, indices)) is not None:
            return recorder.execute(op, (args[0], positions, *args[2:]), kwargs)
    if op is aten.masked_scatter.default and args[2].ndim == 1 and args[0].ndim == args[1].ndim:
        # As the derivative of `masked_select` calls it, with one element for each position.
        mask = recorder.as_fake(args[1])
        if recorder.value(recorder.as_fake(args[0])).shape == recorder.value(mask).shape:
            positions = masks.replaced(recorder, mask, [mask])
            if positions and positions[0].tensor_type.shape == args[2].tensor_type.shape:
                return recorder.execute(aten.index_put.default, (args[0], positions, args[2]), {})
    if op in table.BY_STRIDES or operator(op).changes_only_layout:
        if op not in table.IDENTITIES:
            raise recorder.stop(TracingError(f"it calls {op} where sizes depend on values"))
    elif name == "squeeze":
        _assume_not_one(recorder.sizes, args[0].tensor_type.shape, *args[1:])
    elif op in table.SPLITS and (name == "unbind" or not isinstance(args[1], list)):
        # Their number of results follows from the size.
        recorder.sizes.decide(args[0].tensor_type.shape[operator(op).argument("dim", args, kwargs)])
    return None


def _filled(recorder: Any, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes `zeros_like` and its kin from sizes alone, so that they depend on nothing else."""
    like, info = recorder.value(recorder.as_fake(args[0])), operator(op)
    shape, order = info.argument("size", args, kwargs), None
    if shape is None:
        shape = like.shape
        if kwargs.get("memory_format") in (None, torch.preserve_format) and 0 not in like.strides:
            order = like.memory_order
    elif (strides := info.argument("stride", args, kwargs)) is not None:
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    options = {name: kwargs.get(name) or getattr(like, name) for name in ("dtype", "device")}
    kind = next((word for word in info.name.split("_") if word in _FILLED), None)
    fill = _FILLED[kind] if kind else info.argument("fill_value", args, kwargs)
    order = list(order or range(len(shape)))
    sizes = [shape[axis] for axis in order]
    value = dataclasses.replace(like, **options).row_major(sizes)
    made = recorder.emit(aten.full.default, (sizes, fill), options, lambda: recorder.blank(value))
    if order == sorted(order):
        return made
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return recorder.execute(aten.permute.default, (made, inverse), {})


def _assume_not_one(sizes: VaryingSizes, shape: Any, axes: Any = None) -> None:
    """`squeeze` gives another rank where a size is 1."""
    axes = range(len(shape)) if axes is None else leaves(axes, int)
    for size in (shape[axis] for axis in axes if shape and isinstance(shape[axis], Formula)):
        if sizes.decide(applied("eq", size, 1)):
            sizes.decide(size)


def assume_copies_are_needed(sizes: VaryingSizes, nodes: list[Node]) -> None:
    """For a size of 1, `contiguous` and `reshape` give a view where they otherwise copy.

    That shows only if the code goes on to write to one of the two.
    """
    written: set[object] = set()
    for node in nodes[::-1]:
        written.update(node.writes)
        if node.op is not aten.clone.default or not node.args[0].is_varying:
            continue
        source, layout = node.args[0], node.kwargs.get("memory_format")
        is_asked_for = (
            layout in (None, torch.preserve_format) or source.layout == node.result.layout
        )
        if not is_asked_for and not written.isdisjoint((source.storage, node.result.storage)):
            for size in leaves(source.shape, Formula):
                sizes.expect(applied("is_not", applied("eq", size, 1)))


class Outcomes:
    """Remembers each distinct call of one recording, as `result_types` does for plain sizes."""

    def __init__(self, sizes: VaryingSizes, device: torch.device) -> None:
        self._sizes, self._device = sizes, device
        self._known: dict[Hashable, varying_types.Inferred] = {}

    def outcome(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Outcome, bool]:
        """Returns the arguments to record, their outcome, and whether its shapes need no check."""
        args = varying_types.plain_arguments(op, args)
        key = op, frozen((*args, kwargs), TracedTensor, attrgetter("tensor_type"))
        if (found := self._known.get(key)) is None:
            count = len(self._sizes.sites)
            plain = functools.partial(
                result_types.outcome, op, device=self._device, asks_real_kernel=False
            )
            base = op if isinstance(op, OpOverload) else op.op
            found = varying_types.inferred(base, (args, kwargs), plain, self._sizes.new_symbol)
            if len(self._sizes.sites) == count:
                self._known[key] = found
        for pair in found.equalities:
            self._sizes.expect(applied("eq", *pair))
        return args, found.outcome, found.is_exact
