"""The pure form of a graph computes what PyTorch does, whatever the code writes through."""

import pytest
import torch
from torch import nn

from jaxtorch_prim._compat.torch_operators import OpOverload, schema
from jaxtorch_prim.backends.replay import codegen
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.ir.kinds import Pure, Require
from jaxtorch_prim.passes.functionalise import functionalised
from support import graph_of
from write_cases import WRITES

CPU = torch.device("cpu")


def pure_form(graph):
    return functionalised(graph, "cpu", lambda node: False)


@pytest.mark.parametrize("name", WRITES)
def test_writes_reach_every_view(name):
    def code(x):
        y = x * 2
        before = y[1:].t()
        return WRITES[name](y), y, before

    x = torch.randn(4, 6)
    pure = pure_form(graph_of(lambda _, tensors: code(*tensors), x))
    module = codegen.build(pure, CPU)
    for node in pure.nodes:
        assert not node.writes
        assert not (isinstance(node.op, OpOverload) and schema(node.op).is_mutable)
    kept = x.clone()
    torch.testing.assert_close(module(x), code(x))
    # The same values in another layout give the same results.
    torch.testing.assert_close(module(x.t().contiguous().t()), code(x))
    assert torch.equal(x, kept)


def test_draws_and_checks_stay_whole():
    def run(guard, tensors):
        key, x = tensors
        guard.begin_call(key)
        guard.require(x > 0, "must be positive")
        return [nn.functional.dropout(x, 0.5)]

    operands = torch.tensor([1, 2]), torch.rand(64) + 1
    graph = graph_of(run, *operands)
    pure = pure_form(graph)
    module = codegen.build(pure, CPU)
    assert sum(isinstance(node.op, (Pure, Require)) for node in pure.nodes) == 2
    assert torch.equal(module(*operands)[0], codegen.build(graph, CPU)(*operands)[0])
    with pytest.raises(UnsupportedCodeError, match="must be positive"):
        module(operands[0], -operands[1])
