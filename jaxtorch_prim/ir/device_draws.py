"""The random operators that run on a GPU with no wait for the host to read their key.

Torch's kernels take a seed from the host. These take the key where it is, in Triton kernels. A key
with leading axes draws for all of those rows in one launch.

The functions that only ask about a call take a graph's Values as well as tensors.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.kernels.toolchain import can_draw_on, load

Memory = Sequence[torch.Tensor | None]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_WIDEST_HEAD = 128
# Past this length, the speed of torch's flash and cuDNN kernels should outweigh one wait.
_LONGEST_FOR_FLASH = 1024


class _Call:
    """One call of an operator, whose arguments are read by name."""

    def __init__(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs

    def __getitem__(self, name: str) -> Any:
        return operator(self.op).argument(name, self.args, self.kwargs)


def handles(op: OpOverload, key: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    call = _Call(op, args, kwargs)
    if op in table.ATTENTION_BACKWARD:
        return operator(op).draws(args, kwargs)
    if key is None or op not in table.DRAWN_ON_DEVICE or not can_draw_on(key.device):
        return False
    like = args[0] if hasattr(args[0], "dtype") else None
    if getattr(like, "is_nested", False):
        return False
    device = torch.device(call["device"] or (like.device if like is not None else "cpu"))
    dtype = call["dtype"] or (torch.get_default_dtype() if like is None else like.dtype)
    return device.type == key.device.type and dtype in _FLOATS and _is_valid(call)


def _is_valid(call: _Call) -> bool:
    """Torch's own kernel takes the other calls, and raises where it should."""
    if call.op in table.FUSED_ATTENTION:
        query, key, value = (tensor.shape[-3:] for tensor in call.args[:3])
        return (
            0 not in (*call.args[0].shape, *key, *value)
            and query[0] == key[0] == value[0]
            and max(query[2], value[2]) <= _WIDEST_HEAD
            and (query[1] == key[1] or not call["is_causal"])
            and (key[1] <= _LONGEST_FOR_FLASH or call.op in table.SEEDS_ON_HOST)
            and call["dropout_p"] < 1
            and not call["return_debug_mask"]
        )
    kind, a, b = _distribution(call)
    if not (math.isfinite(a) and math.isfinite(b)):
        return False
    return a <= b if kind == "uniform" else b >= 0 if kind == "normal" else 0 <= a <= 1


def _distribution(call: _Call) -> tuple[str, float, float]:
    kind = table.DRAWN_ON_DEVICE.get(call.op)
    first, second = {"uniform": ("from", "to"), "normal": ("mean", "std")}.get(kind, ("p", ""))
    return kind, call[first] or 0, 1 if call[second] is None else call[second]


def draw(
    op: OpOverload, number: int, key: Any, args: Any, kwargs: dict[str, Any], out: Memory
) -> Any:
    """Runs a call that it `handles`. `out` may give memory for results, in their own layouts."""
    call = _Call(op, args, kwargs)
    # A backward pass needs only its forward pass's seed, and may have no key.
    if key is not None and isinstance(args[0], torch.Tensor):
        key = key.to(args[0].device)
    if op in table.ATTENTION:
        results = attention_results(op, args, kwargs, out)
        _attend(call, key, number, results)
        return results
    kind, a, b = _distribution(call)
    given = dict(enumerate(out))

    def memory(position: int, shape: Sequence[int], dtype: torch.dtype | None) -> torch.Tensor:
        tensor = given.get(position)
        if tensor is not None and tensor.is_contiguous():
            return tensor
        return torch.empty(shape, dtype=dtype, device=key.device)

    def delivered(position: int, drawn: torch.Tensor) -> torch.Tensor:
        tensor = given.get(position)
        return drawn if tensor is None or tensor is drawn else tensor.copy_(drawn)

    source = args[0]
    if kind == "dropout":
        pair = memory(0, source.shape, source.dtype), memory(1, source.shape, torch.bool)
        load("noise").dropout(key, number, source.contiguous(), a, *pair)
        return tuple(map(delivered, (0, 1), pair))
    if operator(op).written(args, kwargs):
        given[0] = source
    if isinstance(source, torch.Tensor):
        drawn = memory(0, source.shape, call["dtype"] or source.dtype)
    else:
        drawn = memory(0, (*key.shape[:-1], *source), call["dtype"])
    load("noise").fill(kind, key, number, drawn, a, b)
    return delivered(0, drawn)


def attention_results(op: OpOverload, args: Any, kwargs: dict[str, Any], out: Memory = ()) -> Any:
    """Returns an attention operator's results, not yet filled in. It works on fake tensors too."""
    call, given = _Call(op, args, kwargs), dict(enumerate(out))
    query, key, value = call["query"], call["key"], call["value"]

    def memory(position: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        found = given.get(position)
        return query.new_empty(shape, dtype=dtype) if found is None else found

    def by_token(position: int, shape: Sequence[int]) -> torch.Tensor:
        """With a token's heads side by side, as models read them."""
        if (found := given.get(position)) is not None:
            return found
        return query.new_empty((*shape[:-3], shape[-2], shape[-3], shape[-1])).transpose(-2, -3)

    if op in table.ATTENTION_BACKWARD:
        gradients = [by_token(i, t.shape) for i, t in enumerate((query, key, value))]
        if (wanted := call["grad_input_mask"]) is None:
            return tuple(gradients)
        scores = (*query.shape[:-1], key.shape[-2])
        return *gradients, memory(3, scores, call["attn_bias"].dtype) if wanted[3] else None
    result = by_token(0, (*query.shape[:-1], value.shape[-1]))
    logsumexp = memory(1, (*query.shape[:-1], 2), torch.float32)
    # No kernel of torch's has a seed of this dtype, which tells the backward pass whose it is.
    if op in table.SEEDS_ON_HOST:
        return result, logsumexp, memory(2, (*query.shape[:-4], 2), torch.int32), None
    seeds = memory(6, (*query.shape[:-4], 2), torch.int32)
    return result, logsumexp, None, None, query.shape[-2], key.shape[-2], seeds, None, None


def _attend(call: _Call, keys: torch.Tensor, number: int, results: Any) -> None:
    kernels, query, bias = load("attention"), call["query"], call["attn_bias"]

    def folded(tensor: torch.Tensor | None) -> Any:
        return None if tensor is None else tensor.flatten(0, -4)

    if bias is not None:
        rows = query.shape[:-4]
        own = bias.shape[len(rows) :]
        bias = bias.reshape(*rows, *(1,) * (4 - len(own)), *own)
        bias = bias.expand(*query.shape[:-1], call["key"].shape[-2])
    attention = kernels.Attention(
        *map(folded, (query, call["key"], call["value"], bias)),
        query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"],
        call["dropout_p"],
        bool(call["is_causal"]),
    )
    if call.op in table.ATTENTION_BACKWARD:
        saved = (
            folded(call["out"]),
            call["logsumexp"].contiguous(),
            call["philox_seed"].contiguous(),
        )
        gradients = [*map(folded, results), None][:4]
        kernels.backward(attention, *saved, folded(call.args[0]), gradients)
    else:
        seeds = results[2 if call.op in table.SEEDS_ON_HOST else 6]
        kernels.forward(attention, keys, number, folded(results[0]), results[1], seeds)
