"""Records the operators whose results have as many rows as their operands' values say."""

from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir.graph import Node, Value
from jaxtorch_prim.ir.kinds import Assume
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves, map_leaves
from jaxtorch_prim.tracing import sites


def recorded(recorder: Any, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns the call's result. Its new size is a symbol, unless the code needs a plain number."""
    source = recorder.value(args[0])
    axis = (operator(op).argument("dim", args, kwargs) or 0) % max(len(source.shape), 1)
    is_fixed = sites.site() in recorder.facts.fixed_sizes
    if is_fixed:
        values = map_leaves(recorder.value, (args, kwargs), torch.Tensor)
        node_args, node_kwargs = recorder.sizes.as_numbers(values)
        count = recorder.answers.size(sites.site(), Node(op, node_args, node_kwargs, None), axis)
        if count is None:
            message = f"it needs a size that depends on values as a number, at {sites.place()}"
            raise recorder.cannot_answer(TracingError(message))
        if op is torch.ops.aten.nonzero.default:
            # In a batch, this tells which rows have that size.
            claim = f"the size that is made at {sites.place()} is {count}"
            found = recorder.execute(torch.ops.aten.count_nonzero.default, args, {})
            recorder.check(Assume.that(claim, count), found)
    else:
        count = recorder.sizes.new_symbol()
    values = _results(op, args, kwargs, source, axis, count)
    result = recorder.emit(op, args, kwargs, lambda: map_leaves(recorder.blank, values, Value))
    if is_fixed:
        first = leaves(result, torch.Tensor)[0]
        recorder.assume_shape(first, first.tensor_type.shape)
    return result


def _results(op: OpOverload, args: Any, kwargs: Any, source: Value, axis: int, count: Any) -> Any:
    def new(shape: Any, dtype: torch.dtype = torch.int64) -> Value:
        return Value((), (), 0, dtype, source.device, None).row_major(shape)

    def argument(name: str) -> Any:
        return operator(op).argument(name, args, kwargs)

    name = operator(op).name
    if name == "nonzero":
        return new((len(source.shape), count)).permuted((1, 0))
    if name == "repeat_interleave":
        return new((count,), source.dtype)
    if name == "bincount":
        weights = argument("weights")
        if weights is None:
            return new((count,))
        return new((count,), torch.float32 if weights.dtype == torch.float32 else torch.float64)
    shape: tuple[Any, ...]
    if argument("dim") is None:
        shape, whole = (count,), source.shape
    else:
        shape = (*source.shape[:axis], count, *source.shape[axis + 1 :])
        whole = source.shape[axis : axis + 1]
    inverse = new(whole if argument("return_inverse") else (0,))
    counts = new((count if argument("return_counts") else 0,))
    return (new(shape, source.dtype), inverse, counts)[: 2 if name == "_unique" else 3]
