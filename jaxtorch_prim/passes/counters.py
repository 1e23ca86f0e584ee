"""Updates integer counters, such as batch norm's, in 32 bits and with one check for all of them.

With x64 off, a counter is widened, added to, narrowed and compared. That is five kernels for each
counter, and on a GPU a wait for the comparison.
"""

import collections
import dataclasses
from typing import NamedTuple

import torch

from jaxtorch_prim._compat.torch_operators import ASSERT_ON_DEVICE
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import Function, Require
from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.ir.verify import graph_pass

aten = torch.ops.aten

_LARGEST = 2**31 - 1
_ON_DEVICE = "An int32 counter has overflowed. Call jax.config.update('jax_enable_x64', True)."


class Counter(NamedTuple):
    """`narrowing` gives `old + step`, and `check` raises if that has overflowed."""

    old: Value
    step: int
    narrowing: Node
    check: Node


def counters(graph: Graph) -> list[Counter]:
    makers = {value: node for node in graph.nodes for value in node.results}
    writers = collections.Counter(storage for node in graph.nodes for storage in node.writes)
    inputs = set(graph.inputs)

    def source(value: Value, dtype: torch.dtype) -> Value | None:
        """The value of this dtype that it is a copy of."""
        node = makers.get(value)
        is_copy = node is not None and node.op in table.COPIES and node.args[0].dtype == dtype
        return node.args[0] if node and is_copy and node.args[0].device == value.device else None

    def counter(check: Node) -> Counter | None:
        equal = makers.get(check.args[0])
        if equal is None or equal.op is not aten.eq.Tensor or len(equal.operands) != 2:
            return None
        widened, total = equal.args
        narrow, addition = source(widened, torch.int32), makers.get(total)
        if narrow is None or source(narrow, torch.int64) is not total or addition is None:
            return None
        is_sum = addition.op in (aten.add_.Tensor, aten.add.Tensor) and not addition.kwargs
        start, step = addition.args if is_sum else (total, 0)
        chain = [start]
        while copied := source(chain[-1], torch.int64):
            chain.append(copied)
        old = source(chain[-1], torch.int32)
        storages = {value.storage for value in (*chain, total, narrow, widened) if value}
        is_alone = sum(writers[storage] for storage in storages) == (
            is_sum and len(addition.writes)
        )
        if old is None or old not in inputs or not is_alone or not old.span:
            return None
        is_step = type(step) is int and 0 <= step <= _LARGEST
        return Counter(old, step, makers[narrow], check) if is_step else None

    found = (counter(node) for node in graph.nodes if isinstance(node.op, Require))
    return [counter for counter in found if counter]


@graph_pass
def with_plain_counters(graph: Graph) -> Graph:
    """On a GPU the check is an assertion in a kernel, as torch's own checks of indices are."""
    if not (found := counters(graph)):
        return graph
    checks = {counter.check for counter in found}
    sums = {
        c.narrowing: Node(aten.add.Tensor, (c.old, c.step), {}, c.narrowing.result) for c in found
    }
    nodes = [sums.get(node, node) for node in graph.nodes if node not in checks]
    graph = pruned(dataclasses.replace(graph, nodes=nodes), graph.outputs)
    # A backward pass repeats the checks, but computes no counter.
    kept, groups = set(graph.nodes), collections.defaultdict(list)
    for counter in (
        counter for counter in found if counter.step and sums[counter.narrowing] in kept
    ):
        groups[counter.old.shape, counter.old.device, counter.step].append(counter)
    for (*_, step), group in groups.items():
        args = [c.old for c in group], _LARGEST - step, [str(c.check.op.message) for c in group]  # type: ignore[attr-defined]
        graph.nodes.insert(0, Node(Function(require_at_most), args, {}, None))
    return graph


def require_at_most(counts: list[torch.Tensor], limit: int, messages: list[str]) -> None:
    fits = torch.stack(counts).max() <= limit
    if fits.is_cuda:
        ASSERT_ON_DEVICE(fits, _ON_DEVICE)
    elif not fits:
        pairs = zip(counts, messages, strict=True)
        raise UnsupportedCodeError(next(text for count, text in pairs if count.max() > limit))
