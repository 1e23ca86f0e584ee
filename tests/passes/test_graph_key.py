import dataclasses

import pytest
import torch

from jaxtorch_prim.ir.graph import Node
from jaxtorch_prim.ir.kinds import Outside, Pure, Require, Rows
from jaxtorch_prim.passes.comparing import graph_key
from support import graph_of

WEIGHT = torch.ones(3, 3)
EQUAL_WEIGHT = WEIGHT.clone()


def recorded(code):
    return graph_of(lambda _, tensors: [code(*tensors)], torch.ones(3, 3))


def with_node(op):
    graph = recorded(torch.sin)
    return dataclasses.replace(graph, nodes=[*graph.nodes, Node(op, (graph.inputs[0],), {}, None)])


PAIRS = {
    "operator": (torch.sin, torch.cos),
    "int and float": (lambda x: x * 1, lambda x: x * 1.0),
    "int and bool": (lambda x: x * 1, lambda x: x * True),
    "sign of zero": (lambda x: x * 0.0, lambda x: x * -0.0),
    "nan": (lambda x: x * torch.nan, lambda x: x * torch.inf),
    "keyword": (lambda x: x.add(x, alpha=2), lambda x: x.add(x, alpha=3)),
    "order of operands": (lambda x: x.sin() - x, lambda x: x - x.sin()),
    "literal": (lambda x: x * torch.tensor([1.0, 2, 3]), lambda x: x * torch.tensor([1.0, 2, 4])),
    "storage": (lambda x: x * WEIGHT, lambda x: x * EQUAL_WEIGHT),
    "view": (lambda x, w=WEIGHT[0]: x * w, lambda x, w=WEIGHT[1]: x * w),
}


@pytest.mark.parametrize("name", PAIRS)
def test_two_recordings_have_one_key_only_if_their_code_does_the_same(name):
    one, other = PAIRS[name]
    found = {graph_key(recorded(one)): "one", graph_key(recorded(other)): "other"}
    assert found[graph_key(recorded(one))] == "one"
    assert found[graph_key(recorded(other))] == "other"


def test_layouts_and_aliasing_count():
    graph = recorded(torch.sin)
    (node,), (result,) = graph.nodes, graph.outputs
    keys = set()
    for change in ({}, {"strides": (1, 3)}, {"offset": 1}, {"storage": graph.inputs[0].storage}):
        value = dataclasses.replace(result, **change)
        nodes = [dataclasses.replace(node, result=value)]
        keys.add(graph_key(dataclasses.replace(graph, nodes=nodes, outputs=[value])))
    assert len(keys) == 4
    assert graph_key(graph) in keys


def test_checks_count_with_their_messages():
    checks = [("a", True), ("b", True), ("a", 1), ("a", True)]
    assert len({graph_key(with_node(Require(*check))) for check in checks}) == 3


@pytest.mark.parametrize(
    "wrap",
    [
        lambda op: op,
        lambda op: Rows(op, 3, ((1,),), (False,)),
        lambda op: Pure(with_node(op).nodes[-1]),
    ],
    ids=["plain", "rows", "pure"],
)
def test_a_jax_function_equals_only_itself(wrap):
    one, other = Outside("f", abs, abs), Outside("f", abs, abs)
    assert graph_key(with_node(wrap(one))) == graph_key(with_node(wrap(one)))
    assert graph_key(with_node(wrap(one))) != graph_key(with_node(wrap(other)))
