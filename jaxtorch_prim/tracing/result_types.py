"""Finds what an operator returns, and remembers that by its operands' types.

A fake kernel takes a hundred microseconds or more. But a deep model repeats few distinct calls: a
Llama of 30 layers makes about 6,000 in a gradient step, and 130 of them differ.
"""

import contextlib
import functools
from operator import attrgetter
from typing import Any

import torch

from jaxtorch_prim._compat.torch_fakes import kernel_settings
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.arguments import frozen
from jaxtorch_prim.ir.draws import borrowed_generators
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.sizes import symbols_in
from jaxtorch_prim.ir.trees import leaves, with_leaves
from jaxtorch_prim.tracing import real_kernels
from jaxtorch_prim.tracing.quirks import probing, workspaces
from jaxtorch_prim.tracing.traced_tensors import (
    Outcome,
    TracedTensor,
    infer,
    run_fake_kernel,
    symbols_of_call,
)

MOST_OUTCOMES = 8192
_outcomes: dict[tuple[object, ...], Outcome] = {}
_type_of = attrgetter("tensor_type")


def outcome(
    op: Any, args: Any, kwargs: dict[str, Any], device: torch.device, asks_real_kernel: bool
) -> Outcome:
    """`op` is an operator or a draw, and `device` is what "cuda" means without an index.

    With `asks_real_kernel`, the fake kernel is corrected where it may differ from the real one.
    """
    base = op if isinstance(op, OpOverload) else op.op
    arguments = frozen((*args, kwargs or None), TracedTensor, _type_of)
    # Half of all operators are views, for which no setting picks a kernel.
    settings = None if base.is_view else kernel_settings()
    key = operator(base), type(op), arguments, device, asks_real_kernel, settings
    found = _outcomes.get(key)
    if found is not None:
        return found
    if symbols_of_call(args, kwargs):
        # No real kernel takes a symbol, and no later recording has the same ones.
        return infer(functools.partial(_symbolic_results, op), args, kwargs)
    kernel = functools.partial(_true_results, op, device, asks_real_kernel)
    found = real_kernels.outcome(op, args, kwargs) or infer(kernel, args, kwargs)
    # A custom operator's fake kernel is the user's Python, which may read anything.
    if base.namespace in ("aten", "prims"):
        if len(_outcomes) >= MOST_OUTCOMES:
            _outcomes.clear()
        _outcomes[key] = found
    return found


def _fake_results(op: Any, args: Any, kwargs: dict[str, Any], fake_mode: Any) -> Any:
    if op is torch.ops.aten.native_group_norm_backward.default and _is_plain_norm(args):
        # Torch's fake kernel runs the whole formula, which takes 40 ms. A U-Net has a dozen shapes.
        x, weight, wanted = args[1], args[4], args[-1]
        pairs = zip((x, weight, weight), wanted, strict=True)
        return tuple(like.new_empty(like.shape) if is_wanted else None for like, is_wanted in pairs)
    if isinstance(op, OpOverload):
        return run_fake_kernel(op, args, kwargs, fake_mode)
    return run_fake_kernel(op.op, args[1:], kwargs, fake_mode)


def _is_plain_norm(args: Any) -> bool:
    """Whether it has weights, and operands that are contiguous and of one dtype."""
    tensors = leaves(args, torch.Tensor)
    is_alike = all(t.is_contiguous() and t.dtype == tensors[0].dtype for t in tensors)
    return is_alike and args[4] is not None


def _symbolic_results(op: Any, args: Any, kwargs: dict[str, Any], fake_mode: Any) -> Any:
    """A convolution's fake kernel picks a backend by batch size, which would limit that symbol.

    No stride of a result depends on that size, so the kernel gets a batch of two.
    """
    count = table.BATCHED_OPERANDS.get(op)
    if not count or not symbols_in(args[0].shape[0]):
        return _fake_results(op, args, kwargs, fake_mode)

    def with_batch(size: int, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty_strided((size, *tensor.shape[1:]), tensor.stride())

    small = [with_batch(2, tensor) for tensor in args[:count]]
    result = _fake_results(op, (*small, *args[count:]), kwargs, fake_mode)
    if isinstance(result, torch.Tensor):
        return with_batch(args[0].shape[0], result)
    return None if result[0] is None else with_batch(args[0].shape[0], result[0]), *result[1:]


def _true_results(
    op: Any,
    device: torch.device,
    asks_real_kernel: bool,
    args: Any,
    kwargs: dict[str, Any],
    fake_mode: Any,
) -> Any:
    if results := workspaces.true_results(op, args, kwargs, fake_mode):
        return results
    if probing.lacks_fake(op, args):
        return probing.measured(op, args, kwargs, fake_mode)
    result = _fake_results(op, args, kwargs, fake_mode)
    if not asks_real_kernel:
        return result
    is_draw = not isinstance(op, OpOverload)
    base, own_args = (op.op, args[1:]) if is_draw else (op, args)
    with borrowed_generators(device) if is_draw else contextlib.nullcontext():
        probing.raise_if_rejected(base, own_args, kwargs)
        return _with_true_strides(base, own_args, kwargs, result)


def _with_true_strides(op: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    fakes = leaves(result, torch.Tensor)
    operands = set(map(id, leaves((args, kwargs), torch.Tensor)))
    if not operands.isdisjoint(map(id, fakes)):
        return result  # It works in place.
    strides = probing.true_strides(op, args, kwargs, result)
    if not strides or strides == [fake.stride() for fake in fakes]:
        return result
    if op in table.RESHAPES:
        return result.as_strided(result.shape, strides[0], result.storage_offset())
    made = [t.new_empty_strided(t.shape, s) for t, s in zip(fakes, strides, strict=True)]
    return with_leaves(result, made, torch.Tensor)
