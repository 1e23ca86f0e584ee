"""A node that has no translation, as a program of its own that libtorch runs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxtorch_prim.primitive.lowering import PLATFORMS, lowering_rule
from jaxtorch_prim.programs.graphs.graph import Graph, Node, Value
from jaxtorch_prim.programs.graphs.rows import restrided
from jaxtorch_prim.programs.graphs.writes import written_positions
from jaxtorch_prim.programs.guard import Guard
from jaxtorch_prim.programs.operators import map_leaves, with_leaves
from jaxtorch_prim.programs.program import Child, Program, Tensors
from jaxtorch_prim.programs.source import Source
from jaxtorch_prim.programs.spec import Spec
from jaxtorch_prim.xla import nodes
from jaxtorch_prim.xla.arrays import Array
from jaxtorch_prim.xla.memory import contiguous

_FLAG = Spec((), "bool")


@dataclasses.dataclass(frozen=True)
class _Alone:
    """Runs a node on copies of what it writes to. Returns its targets, or True if it has none."""

    node: Node
    # The device type that the node was traced for, which stands for the one that it runs on.
    traced_for: str

    @property
    def op(self) -> Callable[..., Any]:
        return self.node.op

    @functools.cached_property
    def _written(self) -> tuple[list[int], list[int]]:
        return written_positions(self.node), nodes.written_aside(self.node)

    def __call__(self, device: torch.device, *tensors: torch.Tensor) -> list[torch.Tensor]:
        node, (written, aside) = self.node, self._written

        def place(traced: torch.device) -> torch.device:
            return device if traced.type == self.traced_for else traced

        operands = []
        for i, (tensor, value) in enumerate(zip(tensors, node.operands, strict=True)):
            tensor = tensor.to(place(value.device), copy=i in written)
            # Some kernels trust the layout that the traced code arranged for them.
            operands.append(tensor if 0 in value.strides else restrided(tensor, value.strides))
        arguments = with_leaves((node.args, node.kwargs), operands, Value)
        args, kwargs = map_leaves(place, arguments, torch.device)
        results = nodes.paired(node.result, node.op(*args, **kwargs))
        results += [operands[i] for i in aside]
        return results or [torch.ones((), dtype=torch.bool)]

    def __str__(self) -> str:
        return str(self.node.op)


class NodeProgram(Child):
    def __init__(self, parent: Program, node: Node) -> None:
        outputs = [*map(Spec.of, nodes.targets(node))] or [_FLAG]
        label = f"{parent.label}/{node.op}"
        super().__init__(parent, label, [*map(Spec.of, node.operands)], outputs)
        # It reads no weight but through its operands, so has none to watch.
        options = dataclasses.replace(parent.source.options, data_parallel=False)
        self.source = Source(options, parent.source.device_type)
        self._run = _Alone(node, parent.source.device_type)

    def __call__(self, guard: Guard, tensors: Tensors) -> Tensors:
        return self._run(guard.device, *tensors)

    def _build_graph(self, device_type: str) -> Graph:
        device = torch.device(device_type)

        def new(spec: Spec) -> Value:
            blank = Value((), (), 0, getattr(torch, spec.dtype), device, object())
            return contiguous(blank, spec.shape)

        inputs, outputs = [*map(new, self.inputs)], [*map(new, self.outputs)]
        return Graph(inputs, {}, [Node(self._run, (device, *inputs), {}, outputs)], outputs)


def _result_types(*_: Any, program: Program) -> list[Any]:
    return [jax.core.ShapedArray(spec.shape, jnp.dtype(spec.dtype)) for spec in program.outputs]


# Bound only while lowering, so no transformation ever sees it.
_libtorch = Primitive("libtorch")
_libtorch.multiple_results = True
_libtorch.def_abstract_eval(_result_types)
for _platform in PLATFORMS:
    mlir.register_lowering(_libtorch, functools.partial(lowering_rule, _platform), _platform)


def call_libtorch(parent: Program, node: Node, operands: Sequence[Array]) -> list[Array]:
    """The node's targets. For a node that has none, a flag that is true once it has run."""
    return _libtorch.bind(*operands, program=NodeProgram(parent, node))
