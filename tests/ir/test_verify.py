"""The verifier finds each kind of malformed graph, and runs after every pass in the tests."""

from dataclasses import replace

import pytest
import torch

from jaxtorch_prim.ir.pruning import pruned
from jaxtorch_prim.ir.verify import MalformedGraph, verify
from support import graph_of


def with_first(graph, **changes):
    return replace(graph, nodes=[replace(graph.nodes[0], **changes), *graph.nodes[1:]])


FAULTS = {
    "listed twice": lambda g: replace(g, inputs=g.inputs * 2),
    "no known kind": lambda g: with_first(g, op=torch.sin),
    "reads an undefined value": lambda g: replace(g, nodes=g.nodes[::-1]),
    "defines a value again": lambda g: replace(g, nodes=g.nodes * 2),
    "writes to an input": lambda g: with_first(g, writes=frozenset([g.inputs[0].storage])),
    "what it is not given": lambda g: with_first(g, writes=frozenset([object()])),
    "an output is undefined": lambda g: replace(g, nodes=g.nodes[:1]),
}


@pytest.fixture
def graph():
    return graph_of(lambda _, tensors: [tensors[0].sin().cos()], torch.ones(2))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(graph, fault):
    verify(graph)
    with pytest.raises(MalformedGraph, match=fault):
        verify(FAULTS[fault](graph))


def test_the_result_of_a_pass_is_verified(graph):
    with pytest.raises(MalformedGraph):
        pruned(FAULTS["no known kind"](graph), graph.outputs)
