"""The graph backend: a recorded graph as straight-line Python that calls libtorch's kernels."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from jaxtorch_prim._compat.jax_internals import forbid_jax
from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim._compat.torch_operators import UNSAFE_VIEW, OpOverload
from jaxtorch_prim._compat.torch_tensors import can_revoke_storage, revoke_if_shared
from jaxtorch_prim.backends.bindings import fastest
from jaxtorch_prim.programs.device_copies import on_device
from jaxtorch_prim.programs.graphs.graph import Graph, Node, Value
from jaxtorch_prim.programs.graphs.rows import restrided
from jaxtorch_prim.programs.program import Tensors

aten = torch.ops.aten

_VIEWS = (aten.view.default, UNSAFE_VIEW)
_KEPT_TENSOR = (
    "This tensor was an input of a custom operator under jaxtorch_prim, and XLA has taken its "
    "memory back. Clone a tensor to keep it past the call."
)


def build(graph: Graph, device: torch.device) -> Callable[..., Tensors]:
    has_foreign = any(node.is_foreign for node in graph.nodes)
    run = _Writer(_with_linears(graph), device, copy_inputs_out=has_foreign).function()
    return _with_foreign_code(run) if has_foreign else run


def _with_linears(graph: Graph) -> Graph:
    """`linear` transposes an operand and calls `addmm`, in one call from Python instead of two."""
    inputs = set(graph.inputs)
    weights = {
        node.result: node.args[0]
        for node in graph.nodes
        if node.op is aten.t.default and node.args[0] in inputs
    }

    def joined(node: Node) -> Node:
        if node.op is not aten.addmm.default or node.kwargs or node.args[2] not in weights:
            return node
        bias, x, transposed = node.args
        if len(bias.shape) != 1:
            return node
        return Node(torch.nn.functional.linear, (x, weights[transposed], bias), {}, node.result)

    nodes = [*map(joined, graph.nodes)]
    read = {*graph.outputs, *(value for node in nodes for value in node.operands)}
    needed = [node for node in nodes if node.op is not aten.t.default or node.result in read]
    return dataclasses.replace(graph, nodes=needed)


def _with_foreign_code(run: Callable[..., Tensors]) -> Callable[..., Tensors]:
    """A custom operator may call JAX, or keep a tensor whose memory is XLA's."""
    can_revoke = can_revoke_storage()

    def guarded(*operands: torch.Tensor) -> Tensors:
        aliases = [operand.detach() if can_revoke else operand.clone() for operand in operands]
        try:
            with clean_thread_state(), torch.no_grad(), forbid_jax():
                return run(*aliases)
        finally:
            del aliases
            for operand in operands if can_revoke else ():
                revoke_if_shared(operand, _KEPT_TENSOR)

    return guarded


class _Writer:
    def __init__(self, graph: Graph, device: torch.device, *, copy_inputs_out: bool) -> None:
        self._graph, self._device = graph, device
        self._counter = itertools.count()
        self._names: dict[Value, str] = {}
        self._globals: dict[str, Any] = {"restrided": restrided}
        self._written = graph.written
        # A real kernel may choose other strides than its fake did. Mostly that is harmless.
        self._exact_layout = graph.addressed_by_stride | {
            value.storage
            for node in graph.nodes
            for value in node.operands
            if node.is_foreign or (node.op in _VIEWS and value.storage in self._written)
        }
        borrowed = [*graph.constants, *(graph.inputs if copy_inputs_out else ())]
        self._borrowed = {value.storage for value in borrowed}

    def function(self) -> Callable[..., Tensors]:
        graph = self._graph
        for value, tensor in graph.constants.items():
            is_local = tensor.device.type == self._device.type
            self._names[value] = self._global(
                on_device(tensor, self._device) if is_local else tensor
            )
        parameters = ", ".join(map(self._target, graph.inputs))
        fixed, once, each_call = set(graph.constants), [], []
        for node in graph.nodes:
            # A view of a weight, such as its transpose, sees later writes as the weight does.
            if getattr(node.op, "is_view", False) and fixed.issuperset(node.operands):
                fixed.update(node.results)
                once += self._lines(node, [])
            else:
                each_call.append(node)
        lifetimes = _lifetimes(each_call, {*graph.outputs, *graph.inputs, *fixed})
        lines = [line for node, dead in lifetimes for line in self._lines(node, dead)]
        has_lazy_bits = graph.has_lazy_values
        outputs = "".join(f"{self._output(value, has_lazy_bits)}, " for value in graph.outputs)
        text = "\n    ".join([f"def graph({parameters}):", *lines, f"return ({outputs})"])
        exec(compile("\n".join([*once, text]), "<traced graph>", "exec"), self._globals)
        # Taken out of its own globals, so that it is in no reference cycle.
        return self._globals.pop("graph")

    def _lines(self, node: Node, dead: list[Value]) -> list[str]:
        arguments = [*map(self._literal, node.args)]
        arguments += [f"{name}={self._literal(item)}" for name, item in node.kwargs.items()]
        if node.op in _VIEWS and node.args[0].storage not in self._written:
            call = f"{arguments[0]}.reshape({arguments[1]})"
        elif node.op is aten.view_as_real.default and node.args[0].storage not in self._written:
            # Unlike its fake, a kernel may return a lazy conjugate, as `linalg.solve` does.
            call = f"{self._global(torch.view_as_real)}({arguments[0]}.resolve_conj())"
        else:
            call = f"{self._global(_callable(node))}({', '.join(arguments)})"
        lines = [f"{self._target(node.result)} = {call}" if node.results else call]
        for value in node.allocations:
            if value.storage in self._exact_layout:
                name = self._names[value]
                lines.append(f"{name} = restrided({name}, {value.strides})")
        if dead:
            lines.append(f"del {', '.join(self._names[value] for value in dead)}")
        return lines

    def _output(self, value: Value, has_lazy_bits: bool) -> str:
        # DLPack drops lazy conjugation and negation.
        resolved = ".resolve_conj().resolve_neg()" if has_lazy_bits else ""
        return self._names[value] + (".clone()" if value.storage in self._borrowed else resolved)

    def _target(self, result: Any) -> str:
        if isinstance(result, Value):
            return self._names.setdefault(result, f"v{next(self._counter)}")
        if isinstance(result, (list, tuple)) and result:
            return f"({''.join(f'{self._target(item)}, ' for item in result)})"
        return "_"

    def _literal(self, item: Any) -> str:
        if isinstance(item, Value):
            return self._names[item]
        if isinstance(item, (list, tuple)):
            return f"[{', '.join(map(self._literal, item))}]"
        is_finite = type(item) is float and math.isfinite(item)
        if item is None or type(item) in (bool, int, str) or is_finite:
            return repr(item)
        # A graph is traced for a type of device, and runs on any one of them.
        is_local = isinstance(item, torch.device) and item.type == self._device.type
        return self._global(self._device if is_local else item)

    def _global(self, item: Any) -> str:
        name = f"g{next(self._counter)}"
        self._globals[name] = item
        return name


def _lifetimes(nodes: list[Node], needed: set[Value]) -> list[tuple[Node, list[Value]]]:
    """Each node, with the intermediates that nothing needs after it."""
    lifetimes = []
    for node in reversed(nodes):
        dead = [v for v in dict.fromkeys([*node.operands, *node.results]) if v not in needed]
        needed.update(dead)
        lifetimes.append((node, dead))
    return lifetimes[::-1]


def _callable(node: Node) -> Callable[..., Any]:
    call = fastest(node.op, node) if isinstance(node.op, OpOverload) else node.op
    if node.overload is not aten.mkldnn_rnn_layer.default:
        return call

    def with_workspace(*args: Any) -> Any:
        # The kernel returns what its backward needs only in grad mode.
        with torch.enable_grad():
            return call(*args)

    return with_workspace
