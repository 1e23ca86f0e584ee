"""Lets graphs take part in a gradient whose forward pass may run eagerly."""

import dataclasses

import torch

from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import Assume
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.verify import graph_pass

# A mark of the process, and a tape's number. Zeros say that the forward pass ran as a graph.
TICKET = Spec((2,), "int32")

_IS_BLANK = Assume("The forward pass ran eagerly.", 0, "the forward pass ran as a graph")


@graph_pass
def with_blank_ticket(graph: Graph) -> Graph:
    ticket = _ticket(graph)
    options = {"dtype": ticket.dtype, "device": ticket.device}
    node = Node(torch.ops.aten.zeros.default, (list(ticket.shape),), options, ticket)
    return dataclasses.replace(graph, nodes=[*graph.nodes, node], outputs=[*graph.outputs, ticket])


@graph_pass
def checking_ticket(graph: Graph, position: int) -> Graph:
    """Adds the ticket as an input, and first of all checks that it is blank."""
    ticket = _ticket(graph)
    inputs = [*graph.inputs[:position], ticket, *graph.inputs[position:]]
    nodes = [Node(_IS_BLANK, (ticket,), {}, None), *graph.nodes]
    return dataclasses.replace(graph, inputs=inputs, nodes=nodes)


def _ticket(graph: Graph) -> Value:
    device = graph.inputs[0].device
    return Value(TICKET.shape, (1,), 0, getattr(torch, TICKET.dtype), device, object())
