"""Keeps a convolutional network's activations channels-last, from forward to backward.

The CPU's convolutions are fastest that way. A forward program and its backward one each declare
that layout to XLA, so that residuals pass between them as they are.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.backends.replay.placement import placed
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.runtime.plan import Placement

aten = torch.ops.aten

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
# A smaller operand is copied, which lets the handler run the call without Python.
_LEAST_UPDATED_BYTES = 64 << 10


def placement_of(graph: Graph, residuals: Sequence[int]) -> Placement:
    """All results go into XLA's buffers. `residuals` are positions among the inputs."""
    shapes = {
        value.shape
        for node in graph.nodes
        for value in _activations(node)
        if len(value.shape) == 4 and value.device.type == "cpu"
    }
    outputs = range(len(graph.outputs))
    return Placement(
        tuple(outputs),
        layouts={i: _CHANNELS_LAST for i in outputs if graph.outputs[i].shape in shapes},
        operand_layouts={i: _CHANNELS_LAST for i in residuals if graph.inputs[i].shape in shapes},
    )


def with_aliases(placement: Placement, graph: Graph, device_type: str) -> Placement:
    """Adds the large operands that the code updates, such as a cache, which can be donated."""
    aliases = {
        operand: result
        for operand, result in placed(graph, device_type)[1].aliases.items()
        if graph.inputs[operand].span * graph.inputs[operand].dtype.itemsize >= _LEAST_UPDATED_BYTES
        if operand not in placement.operand_layouts and result not in placement.layouts
    }
    return placement._replace(aliases=aliases)


@graph_pass
def in_memory_order(graph: Graph, placement: Placement) -> Graph:
    """The graph on row-major arrays that are the same memory as those that XLA passes.

    Its Values keep their traced strides, so it is fit only for `functionalised`.
    """
    inputs, outputs, before, after = list(graph.inputs), list(graph.outputs), [], []
    for i in placement.operand_layouts:
        value = inputs[i]
        inputs[i] = value.permuted(_CHANNELS_LAST).row_major()
        before.append(Node(aten.permute.default, (inputs[i], _CHANNELS_FIRST), {}, value))
    for i in placement.layouts:
        outputs[i] = graph.outputs[i].permuted(_CHANNELS_LAST)
        after.append(Node(aten.permute.default, (graph.outputs[i], _CHANNELS_LAST), {}, outputs[i]))
    nodes = [*before, *graph.nodes, *after]
    return dataclasses.replace(graph, inputs=inputs, nodes=nodes, outputs=outputs)


def as_laid_out(tensor: torch.Tensor) -> torch.Tensor:
    """The handler takes every buffer for row-major. This is the channels-last one that it is."""
    return tensor.view([tensor.shape[axis] for axis in _CHANNELS_LAST]).permute(_CHANNELS_FIRST)


def with_channels_last(op: OpOverload, args: Any) -> Any:
    """Inductor does this itself only for a forward convolution."""
    if op is not aten.convolution_backward.default or args[0].ndim != 4 or not args[0].is_cpu:
        return args
    return *(x.contiguous(memory_format=torch.channels_last) for x in args[:3]), *args[3:]


def _activations(node: Node) -> Sequence[Value]:
    if node.op is aten.convolution.default:
        return node.args[0], node.result
    return node.args[:2] if node.op is aten.convolution_backward.default else ()
