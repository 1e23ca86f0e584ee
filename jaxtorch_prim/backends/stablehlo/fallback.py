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

from jaxtorch_prim.backends.replay.backend import GRAPH
from jaxtorch_prim.backends.stablehlo.arrays import Array
from jaxtorch_prim.guard.operator_guard import OperatorGuard, Tensors
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import Function, Pure, targets
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.programs.program import Child, Program
from jaxtorch_prim.programs.tensor_versions import TensorVersions
from jaxtorch_prim.runtime.custom_call import PLATFORMS
from jaxtorch_prim.tracing.trace import Trace

Rule = Callable[..., Sequence[Any]]

_FLAG = Spec((), "bool")


class NodeProgram(Child):
    """Computes one node's targets, or True if it has none."""

    def __init__(self, parent: Program, node: Node) -> None:
        outputs = [*map(Spec.of, targets(node))] or [_FLAG]
        label = f"{parent.label}/{node.op}"
        super().__init__(parent, label, [*map(Spec.of, node.operands)], outputs)
        # It reads no weight but through its operands, so has none to watch.
        options = dataclasses.replace(parent.origin.options, data_parallel=False)
        self.origin = parent.origin._replace(options=options, versions=TensorVersions())
        self._run = Function(functools.partial(_run_alone, node, self.origin.device_type), node.op)

    def __call__(self, guard: OperatorGuard, tensors: Tensors) -> Tensors:
        return self._run(guard.device, *tensors)

    def _make_trace(self, device_type: str) -> Trace:
        device = torch.device(device_type)

        def new(spec: Spec) -> Value:
            return Value((), (), 0, getattr(torch, spec.dtype), device, None).row_major(spec.shape)

        inputs, outputs = [*map(new, self.inputs)], [*map(new, self.outputs)]
        return Trace(Graph(inputs, {}, [Node(self._run, (device, *inputs), {}, outputs)], outputs))


def _run_alone(
    node: Node, traced_for: str, device: torch.device, *tensors: torch.Tensor
) -> Tensors:
    def place(traced: torch.device) -> torch.device:
        return device if traced.type == traced_for else traced

    args, kwargs = map_leaves(place, (node.args, node.kwargs), torch.device)
    operands = [t.to(place(value.device)) for t, value in zip(tensors, node.operands, strict=True)]
    results = Pure(dataclasses.replace(node, args=args, kwargs=kwargs))(*operands)
    return results or [torch.ones((), dtype=torch.bool)]


def _result_types(*_: Any, program: Program, rule: Rule) -> list[Any]:
    return [jax.core.ShapedArray(spec.shape, jnp.dtype(spec.dtype)) for spec in program.outputs]


def _lower(platform: str, context: Any, *operands: Any, program: Program, rule: Rule) -> Any:
    return rule(platform, context, *operands, program=program)


# Bound only while lowering, so no transformation ever sees it.
_libtorch = Primitive("libtorch")
_libtorch.multiple_results = True
_libtorch.def_abstract_eval(_result_types)
for _platform in PLATFORMS:
    mlir.register_lowering(_libtorch, functools.partial(_lower, _platform), _platform)


def call_lowered(rule: Rule, program: Program, operands: Sequence[Array]) -> list[Array]:
    """Calls a program from JAX code that is being lowered. `rule` is like a backend's `lower`."""
    return _libtorch.bind(*operands, program=program, rule=rule)


def call_libtorch(parent: Program, node: Node, operands: Sequence[Array]) -> list[Array]:
    """The node's targets. For a node that has none, a flag that is true once it has run."""
    return call_lowered(GRAPH.lower, NodeProgram(parent, node), operands)
