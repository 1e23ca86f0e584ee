"""Writes a graph as straight-line Python that calls libtorch's kernels."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch

from jaxtorch_prim._compat.jax_internals import forbid_jax
from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim._compat.torch_tensors import can_revoke_storage, revoke_if_shared
from jaxtorch_prim.backends.replay.bindings import fastest
from jaxtorch_prim.guard.operator_guard import Tensors
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.arguments import frozen
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Graph, Node, Number, Value
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.kinds import BrokenAssumption, Evaluate, Function, Measure
from jaxtorch_prim.ir.layouts import in_memory_order, restrided
from jaxtorch_prim.ir.locations import Location, note_location
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.runtime.device_copies import on_device

aten = torch.ops.aten

_shape_and_dtype = operator.attrgetter("__class__", "shape", "dtype")
_KEPT_TENSOR = (
    "This tensor was an input of a custom operator under jaxtorch_prim, and XLA has taken its "
    "memory back. Clone a tensor to keep it past the call."
)


def build(graph: Graph, device: torch.device) -> Callable[..., Tensors]:
    has_foreign = any(node.is_foreign for node in graph.nodes)
    run = _Writer(_with_linears(graph), device, copy_inputs_out=has_foreign).function()
    return _with_foreign_code(run) if has_foreign else run


@graph_pass
def _with_linears(graph: Graph) -> Graph:
    """`linear` transposes an operand and calls `addmm`, in one call from Python instead of two."""
    inputs = set(graph.inputs)
    weights = {
        node.result: node.args[0]
        for node in graph.nodes
        if node.op is aten.t.default and node.args[0] in inputs
    }

    def joined(node: Node) -> Node:
        if node.op not in (aten.addmm.default, aten.addmm.out) or node.kwargs.keys() - {"out"}:
            return node
        bias, x, transposed = node.args
        if transposed not in weights or len(bias.shape) != 1:
            return node
        linear = Function(torch.nn.functional.linear)
        return dataclasses.replace(node, op=linear, args=(x, weights[transposed], bias))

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


class _Writer(Interpreter[str]):
    """Holds a variable's name for each value, and adds a line of Python for each node."""

    def __init__(self, graph: Graph, device: torch.device, *, copy_inputs_out: bool) -> None:
        super().__init__(graph)
        self._device = device
        self._counter = itertools.count()
        self._globals: dict[str, Any] = {"restrided": restrided, "in_memory_order": in_memory_order}
        # The global that holds what to call, by operator and arguments. Layers share theirs.
        self._callees: dict[Hashable, str] = {}
        self._written = graph.written
        # A real kernel may choose other strides than its fake did. Mostly that is harmless.
        self._exact_layout = graph.addressed_by_stride | {
            value.storage
            for node in graph.nodes
            for value in node.operands
            if node.is_foreign or (node.op in table.RESHAPES and value.storage in self._written)
        }
        borrowed = [*graph.constants, *(graph.inputs if copy_inputs_out else ())]
        self._borrowed = {value.storage for value in borrowed}
        self._has_lazy_values = graph.has_lazy_values
        # A view of a weight, such as its transpose, sees later writes as the weight does. So it is
        # taken once, outside the function.
        fixed, each_call = set(graph.constants), []
        for node in graph.nodes:
            if getattr(node.op, "is_view", False) and fixed.issuperset(node.operands):
                fixed.update(node.results)
            else:
                each_call.append(node)
        self._dead_after = _lifetimes(each_call, {*graph.outputs, *graph.inputs, *fixed})
        self._once: list[str] = []
        self._body: list[str] = []
        # One for each line of the body.
        self._locations: list[Location | None] = []

    def function(self) -> Callable[..., Tensors]:
        parameters = [*map(self._target, self.graph.inputs)]
        outputs = "".join(f"{output}, " for output in self.run(parameters))
        head = [*self._once, f"def graph({', '.join(parameters)}):"]
        # A `try` costs nothing until something is raised.
        body = "\n        ".join(["    try:", *self._body, f"return ({outputs})"])
        by_line = [*[None] * (len(head) + 2), *self._locations, None]
        note = self._global(functools.partial(_note_failed_line, by_line))
        handler = f"    except Exception as error:\n        {note}(error)\n        raise"
        text = "\n".join([*head, body, handler])
        exec(compile(text, "<traced graph>", "exec"), self._globals)
        # Taken out of its own globals, so that it is in no reference cycle.
        return self._globals.pop("graph")

    def constant(self, tensor: torch.Tensor) -> str:
        is_local = tensor.device.type == self._device.type
        return self._global(on_device(tensor, self._device) if is_local else tensor)

    def run_node(self, node: Node) -> None:
        dead = self._dead_after.get(node)
        lines = self._lines(node, dead or [])
        if dead is None:
            self._once += lines
        else:
            self._body += lines
            self._locations += [node.location] * len(lines)

    def _lines(self, node: Node, dead: list[Value]) -> list[str]:
        arguments = [*map(self._literal, node.args)]
        arguments += [f"{name}={self._literal(item)}" for name, item in node.kwargs.items()]
        if node.op in table.RESHAPES and node.args[0].storage not in self._written:
            call = f"{arguments[0]}.reshape({arguments[1]})"
        elif isinstance(node.op, Measure):
            call = f"{arguments[0]}.shape[{node.op.axis}]"
        elif node.op is aten.view_as_real.default and node.args[0].storage not in self._written:
            # Unlike its fake, a kernel may return a lazy conjugate, as `linalg.solve` does.
            call = f"{self._global(torch.view_as_real)}({arguments[0]}.resolve_conj())"
        else:
            call = f"{self._callee(node)}({', '.join(arguments)})"
        if isinstance(node.result, Value) and dead and dead[0] is not node.result:
            # Taking a dead operand's variable frees that operand too, and spares a `del`.
            self.known[node.result], dead = self.known[dead[0]], dead[1:]
        lines = [f"{self._target(node.result)} = {call}" if node.results else call]
        for value in node.allocations:
            name = self.known[value]
            if value.storage in self._exact_layout and value.is_varying:
                lines.append(f"{name} = in_memory_order({name}, {value.memory_order})")
            elif value.storage in self._exact_layout and not isinstance(value, Number):
                lines.append(f"{name} = restrided({name}, {value.strides})")
        if dead:
            lines.append(f"del {', '.join(self.known[value] for value in dead)}")
        return lines

    def _callee(self, node: Node) -> str:
        if not isinstance(node.op, OpOverload):
            return self._global(_callable(node))
        key = id(node.op), frozen((*node.args, node.kwargs or None), Value, _shape_and_dtype)
        if key not in self._callees:
            self._callees[key] = self._global(_callable(node))
        return self._callees[key]

    def output(self, position: int, value: Value) -> str:
        # DLPack drops lazy conjugation and negation.
        is_lazy = self._has_lazy_values and not isinstance(value, Number)
        resolved = ".resolve_conj().resolve_neg()" if is_lazy else ""
        return self.known[value] + (".clone()" if value.storage in self._borrowed else resolved)

    def _target(self, result: Any) -> str:
        if isinstance(result, Value):
            return self.known.setdefault(result, f"v{next(self._counter)}")
        if isinstance(result, (list, tuple)) and result:
            return f"({''.join(f'{self._target(item)}, ' for item in result)})"
        return "_"

    def _literal(self, item: Any) -> str:
        if isinstance(item, Value):
            return self.known[item]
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


def _note_failed_line(by_line: list[Location | None], error: Exception) -> None:
    """A broken assumption names its own line, and mostly only leads to another graph."""
    if error.__traceback__ is not None and not isinstance(error, BrokenAssumption):
        note_location(error, by_line[error.__traceback__.tb_lineno])


def _lifetimes(nodes: list[Node], needed: set[Value]) -> dict[Node, list[Value]]:
    """Maps each node to the intermediates that nothing needs after it."""
    lifetimes = {}
    for node in reversed(nodes):
        dead = [v for v in dict.fromkeys([*node.operands, *node.results]) if v not in needed]
        needed.update(dead)
        lifetimes[node] = dead
    return lifetimes


def _callable(node: Node) -> Callable[..., Any]:
    if isinstance(node.op, Function):
        return node.op.call
    if isinstance(node.op, Evaluate):
        return node.op.function
    if isinstance(node.op, Draw):
        return node.op.on_device(*node.args, **node.kwargs) or node.op
    call = fastest(node.op, node) if isinstance(node.op, OpOverload) else node.op
    return torch.enable_grad()(call) if node.overload in table.NEEDS_GRAD_MODE else call
