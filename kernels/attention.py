"""Fused attention whose dropout comes from keys on the device. Importing this imports Triton.

Torch's kernels take their seed from the host, which would have to wait for the key. These use the
same blockwise method, and never store the matrix of scores. Tensors are [batch, heads, length,
width] with any strides. The batch is divided evenly among the keys.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .noise import joined, key_rows, launch, seed_words

_SMALLEST_BLOCK = 16


class Attention(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    # Added to the scores, and of their shape.
    bias: torch.Tensor | None
    scale: float
    dropout: float
    is_causal: bool


@triton.jit
def _places(tensor, head, rows, columns):
    """`tensor` is a pointer and its strides, and `head` a batch index and a head's number."""
    pointer, strides = tensor
    start = pointer + head[0] * strides[0] + head[1] * strides[1]
    return start + rows.to(tl.int64)[:, None] * strides[2] + columns[None, :] * strides[3]


@triton.jit
def _load(tensor, head, rows, height, columns, width):
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return tl.load(_places(tensor, head, rows, columns), inside, 0.0)


@triton.jit
def _store(tensor, head, rows, height, columns, width, values):
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(_places(tensor, head, rows, columns), values, inside)


@triton.jit
def _product(a, b):
    # Three passes of TF32 are as accurate as float32, and are what torch's own kernel uses.
    return tl.dot(a.to(b.dtype), b, input_precision="tf32x3")


@triton.jit
def _scores(q, k, bias, head, rows, length, columns, sources, scale, CAUSAL: tl.constexpr):
    scores = _product(q, tl.trans(k)) * scale
    if bias is not None:
        scores += _load(bias, head, rows, length, columns, sources)
    is_seen = (rows[:, None] < length) & (columns[None, :] < sources)
    if CAUSAL:
        is_seen &= columns[None, :] <= rows[:, None]
    return tl.where(is_seen, scores, -float("inf"))


@triton.jit
def _kept(seed, first_row, rows, first_column, sources, dropout, BLOCK: tl.constexpr):
    """Returns 0 for each weight that is dropped, and the factor for the others."""
    groups = first_column // 4 + tl.arange(0, BLOCK // 4)
    counters = (first_row + rows[:, None]) * tl.cdiv(sources, 4) + groups[None, :]
    x0, x1, x2, x3 = tl.rand4x(seed, counters)
    drawn = tl.interleave(tl.interleave(x0, x1), tl.interleave(x2, x3))
    return tl.where(drawn < dropout, 0.0, 1 / (1 - dropout))


@triton.jit
def _position(blocks, heads, batch_for_each_key, length):
    """Returns this program's block, head and key, and its first row among those of that key."""
    number = (tl.program_id(0) // blocks).to(tl.int64)
    head = number // heads, number % heads
    first_row = number % (batch_for_each_key * heads) * length
    return tl.program_id(0) % blocks, head, head[0] // batch_for_each_key, first_row


@triton.jit(do_not_specialize=["number"])
def attention_forward(
    seeds, keys, key_strides, number, Q, K, V, bias, Out, logsumexp,
    heads, batch_for_each_key, length, sources, width, value_width, scale, dropout,
    WORDS: tl.constexpr, CAUSAL: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(length, BLOCK)
    block, head, key, first_row = _position(blocks, heads, batch_for_each_key, length)
    high, low = seed_words(keys + key * key_strides[0], key_strides[1], number, WORDS)
    if (block == 0) & (first_row == 0):
        tl.store(seeds + 2 * key, high.to(tl.int32, bitcast=True))
        tl.store(seeds + 2 * key + 1, low.to(tl.int32, bitcast=True))
    rows, across = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    q = _load(Q, head, rows, length, across, width)
    largest = tl.full([BLOCK], -float("inf"), tl.float32)
    total, out = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    end = sources
    if CAUSAL:
        end = tl.minimum(sources, (block + 1) * BLOCK)
    for start in range(0, end, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        k = _load(K, head, columns, sources, across, width)
        scores = _scores(q, k, bias, head, rows, length, columns, sources, scale, CAUSAL)
        larger = tl.maximum(largest, tl.max(scores, 1))
        shift = tl.where(larger == -float("inf"), 0.0, larger)
        weights, shrink = tl.exp(scores - shift[:, None]), tl.exp(largest - shift)
        total, largest = total * shrink + tl.sum(weights, 1), larger
        weights *= _kept(joined(high, low), first_row, rows, start, sources, dropout, BLOCK)
        v = _load(V, head, columns, sources, across, value_width)
        out = out * shrink[:, None] + _product(weights, v)
    # A row that is masked out entirely attends to nothing.
    largest, total = tl.where(total == 0, 0.0, largest), tl.where(total == 0, 1.0, total)
    _store(Out, head, rows, length, across, value_width, out / total[:, None])
    # Apart, since a mask of the least float would swallow the logarithm in their sum.
    statistics = logsumexp + 2 * ((head[0] * heads + head[1]) * length + rows)
    tl.store(statistics, largest, rows < length)
    tl.store(statistics + 1, tl.log(total), rows < length)


@triton.jit
def _rows_for_backward(Q, Out, DOut, statistics, head, rows, length, across, width, value_width):
    d_out = _load(DOut, head, rows, length, across, value_width)
    out = _load(Out, head, rows, length, across, value_width)
    return (
        _load(Q, head, rows, length, across, width),
        d_out,
        tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1)[:, None],
        tl.load(statistics + 2 * rows, rows < length, 0.0)[:, None],
        tl.load(statistics + 2 * rows + 1, rows < length, 0.0)[:, None],
    )


@triton.jit
def attention_backward(
    seeds, Q, K, V, bias, Out, logsumexp, DOut, DQ, DK, DV, DBias,
    heads, batch_for_each_key, length, sources, width, value_width, scale, dropout,
    CAUSAL: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Each program has one block of the keys and values, and then one block of the queries."""
    blocks = tl.cdiv(tl.maximum(length, sources), BLOCK)
    block, head, key, first_row = _position(blocks, heads, batch_for_each_key, length)
    seed = joined(tl.load(seeds + 2 * key), tl.load(seeds + 2 * key + 1))
    statistics = logsumexp + 2 * (head[0] * heads + head[1]) * length
    own, across = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH)

    k = _load(K, head, own, sources, across, width)
    v = _load(V, head, own, sources, across, value_width)
    d_k, d_v = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    begin, end = block * 0, sources
    if CAUSAL:
        begin, end = block * BLOCK, tl.minimum(sources, (block + 1) * BLOCK)
    for start in range(begin, tl.where(block * BLOCK < sources, length, 0), BLOCK):
        rows = start + tl.arange(0, BLOCK)
        q, d_out, mean, largest, log_total = _rows_for_backward(
            Q, Out, DOut, statistics, head, rows, length, across, width, value_width
        )
        scores = _scores(q, k, bias, head, rows, length, own, sources, scale, CAUSAL)
        weights = tl.exp(scores - largest - log_total)
        kept = _kept(seed, first_row, rows, block * BLOCK, sources, dropout, BLOCK)
        d_v += _product(tl.trans(weights * kept), d_out)
        d_k += _product(tl.trans(weights * (_product(d_out, tl.trans(v)) * kept - mean)), q)
    _store(DK, head, own, sources, across, width, d_k * scale)
    _store(DV, head, own, sources, across, value_width, d_v)

    q, d_out, mean, largest, log_total = _rows_for_backward(
        Q, Out, DOut, statistics, head, own, length, across, width, value_width
    )
    d_q = tl.zeros([BLOCK, WIDTH], tl.float32)
    if DBias is not None:
        end = sources
    for start in range(0, tl.where(block * BLOCK < length, end, 0), BLOCK):
        columns = start + tl.arange(0, BLOCK)
        k = _load(K, head, columns, sources, across, width)
        v = _load(V, head, columns, sources, across, value_width)
        scores = _scores(q, k, bias, head, own, length, columns, sources, scale, CAUSAL)
        kept = _kept(seed, first_row, own, start, sources, dropout, BLOCK)
        d_scores = tl.exp(scores - largest - log_total)
        d_scores *= _product(d_out, tl.trans(v)) * kept - mean
        d_q += _product(d_scores, k)
        if DBias is not None:
            _store(DBias, head, own, length, columns, sources, d_scores)
    _store(DQ, head, own, length, across, width, d_q * scale)


def forward(
    call: Attention,
    keys: torch.Tensor,
    number: int,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    seeds: torch.Tensor,
) -> None:
    """Fills `out`, and what `backward` needs: two floats for each query, two ints for each key."""
    keys = key_rows(keys)
    arguments = seeds, keys, keys.stride(), number, *_strided(*call[:4], out), logsumexp
    _run(attention_forward, call, call.query.shape[2], arguments, WORDS=keys.shape[1])


def backward(
    call: Attention,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    seeds: torch.Tensor,
    cotangent: torch.Tensor,
    gradients: list[torch.Tensor | None],
) -> None:
    """Fills the gradients of the query, key and value, and the bias's unless that is None."""
    arguments = seeds, *_strided(*call[:4], out), logsumexp, *_strided(cotangent, *gradients)
    _run(attention_backward, call, max(call.query.shape[2], call.key.shape[2]), arguments)


def _strided(*tensors: torch.Tensor | None) -> list[Any]:
    return [None if tensor is None else (tensor, tensor.stride()) for tensor in tensors]


def _run(kernel: Any, call: Attention, rows: int, arguments: tuple[Any, ...], **more: int) -> None:
    batch, heads, length, width = call.query.shape
    sources, value_width = call.value.shape[2:]
    padded = max(16, triton.next_power_of_2(max(width, value_width)))
    sizes = heads, batch // (arguments[0].numel() // 2), length, sources, width, value_width
    arguments = *arguments, *sizes, float(call.scale), float(call.dropout)
    options = {"CAUSAL": call.is_causal, "WIDTH": padded, "num_stages": 2, **more}
    block = min(128, 8192 // padded) // call.query.itemsize
    while True:
        try:
            programs = batch * heads * triton.cdiv(rows, block)
            return launch(kernel, programs, *arguments, BLOCK=block, **options)
        except triton.OutOfResources:
            # This GPU has less shared memory. The dropout mask is the same for any block.
            if block == _SMALLEST_BLOCK:
                raise
            block //= 2
