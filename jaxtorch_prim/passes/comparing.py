"""Compares two graphs that were recorded from the same code at different times."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim._compat.torch_tensors import storage_id
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.arguments import frozen
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Graph, Node, Value, contents_digest, is_literal
from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.ir.kinds import Assume, Outside, Pure, is_outside
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.pruning import needed
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.passes.dependence import dependent_storages


def graph_key(graph: Graph) -> Hashable:
    """Returns a key that is equal exactly for graphs of which either can run in the other's place.

    They have the same nodes, arguments, checks, layouts and aliasing. Literals count by their
    contents, and other constants by their storage and view, since those are read at each call.
    A JAX function equals only itself, because it may close over arrays.
    """
    return _Key(graph, jax_functions_by_name=False)


class _Key:
    """A graph as nested tuples. It keeps its hash, and the constants whose addresses it holds."""

    def __init__(self, graph: Graph, *, jax_functions_by_name: bool) -> None:
        self._kept = [tensor for tensor in graph.constants.values() if not is_literal(tensor)]
        self._parts = _Describer(jax_functions_by_name).graph(graph)
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._hash == other._hash and self._parts == other._parts


class _Describer:
    """Numbers Values and storages in the order that it meets them, so that no identity remains."""

    def __init__(self, jax_functions_by_name: bool) -> None:
        self._jax_functions_by_name = jax_functions_by_name
        self._values: dict[Value, int] = {}
        self._storages: dict[object, int] = {}

    def graph(self, graph: Graph) -> Hashable:
        inputs = tuple(map(self._value, graph.inputs))
        constants = []
        for value, tensor in graph.constants.items():
            constants.append((self._value(value), _constant_digest(tensor)))
        nodes = tuple(map(self._node, graph.nodes))
        return inputs, tuple(constants), nodes, tuple(map(self._value, graph.outputs))

    def _node(self, node: Node) -> Hashable:
        call = frozen((*node.args, node.kwargs or None, node.result), Value, self._value)
        op = node.op if isinstance(node.op, OpOverload) else self._op(node.op)
        return op, call, node.writes and frozenset(map(self._storage, node.writes))

    def _value(self, value: Value) -> Hashable:
        number = self._values.get(value)
        if number is not None:
            return number
        self._values[value] = len(self._values)
        return value.layout, self._storage(value.storage)

    def _storage(self, storage: object) -> int:
        return self._storages.setdefault(storage, len(self._storages))

    def _op(self, op: Any) -> Hashable:
        if isinstance(op, Outside):
            return (Outside, op.name) if self._jax_functions_by_name else op
        if isinstance(op, Pure):
            return Pure, _Describer(self._jax_functions_by_name)._node(op.node)
        if not dataclasses.is_dataclass(op):
            return op
        # By its fields, since `Require(message, 1) == Require(message, True)`.
        fields = dict(vars(op))
        inner = fields.pop("op", None)
        kind: Any = type(op)
        return kind, self._op(inner), frozen(fields, Value, self._value)


def _recorded_alike(then: Graph, now: Graph) -> bool:
    """Like equal keys, but each recording of the same code wraps its JAX functions anew."""
    return _Key(then, jax_functions_by_name=True) == _Key(now, jax_functions_by_name=True)


def counterparts(then: Graph, now: Graph) -> dict[Value, Value]:
    """Maps each Value of one graph to the other's. Empty unless the graphs are exactly alike."""
    is_alike = then is now or _recorded_alike(then, now)
    return dict(zip(then.values(), now.values(), strict=True)) if is_alike else {}


def also_computed_by(graph: Graph, other: Graph) -> dict[Value, Value]:
    """Maps the graph's values that `other` computes in the same way to `other`'s own.

    The two start with the same inputs. Later writes to a value's memory are not compared.
    """
    recipes = Recipes()
    theirs = {number: value for value, number in reversed(recipes.numbered(other).values.items())}
    own = recipes.numbered(graph).values
    return {value: theirs[number] for value, number in own.items() if number in theirs}


class Numbered(NamedTuple):
    values: dict[Value, int]
    nodes: dict[Node, int]


class Recipes:
    """Gives one number to the values, or nodes, that graphs get from their inputs in one way."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def _number(self, recipe: object) -> int:
        return self._numbers.setdefault(repr(recipe), len(self._numbers))

    def numbered(self, graph: Graph) -> Numbered:
        number, steps = self._number, {}
        found = {value: number((i, value.shape)) for i, value in enumerate(graph.inputs)}
        found |= {value: number(_constant_digest(t)) for value, t in graph.constants.items()}
        last_writes: dict[object, int] = {}
        for node in graph.nodes:
            call = node.args, node.kwargs
            given = map_leaves(lambda v: (found[v], last_writes.get(v.storage)), call, Value)
            # Each recording has its own names for symbols.
            made = map_leaves(lambda v: v.is_varying or v.layout, node.result, Value)
            # A JAX function's name says nothing of the arrays that it closes over.
            name = id(node.op) if is_outside(node.op) else str(node.op)
            steps[node] = step = number((name, given, made))
            found.update((value, number((step, i))) for i, value in enumerate(node.results))
            for i, value in enumerate(node.operands):
                if value.storage in node.writes:
                    last_writes[value.storage] = number((step, "writes", i))
        return Numbered(found, steps)


def _constant_digest(tensor: torch.Tensor) -> Any:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    identity = contents_digest(tensor) if is_literal(tensor) else storage_id(tensor)
    return identity, layout, tensor.is_conj(), tensor.is_neg()


def same_function(then: Graph, now: Graph, *, in_every_output: bool = False) -> bool:
    """Whether they do the same to their inputs, with constants that are equal.

    How they come by the constants may differ, since one may find them in a cache. `now` may have
    further inputs. Outputs without a derivative count only `in_every_output`.
    """
    then = dataclasses.replace(then, inputs=[*then.inputs, *now.inputs[len(then.inputs) :]])
    if _recorded_alike(then, now):
        return True
    (steps, fixed), (new_steps, new_fixed) = (_split(g, in_every_output) for g in (then, now))
    if steps != new_steps:
        return False
    with clean_thread_state(), torch.no_grad():
        return all(map(same_tensor, _evaluate(then, fixed), _evaluate(now, new_fixed)))


def _split(graph: Graph, in_every_output: bool) -> tuple[list[str], list[Value]]:
    """Returns the steps from the inputs to the results, as text, and the constants they read."""
    varying = dependent_storages(graph, range(len(graph.inputs)))
    results = [
        value
        if in_every_output or (value.storage in varying and Spec.of(value).is_inexact)
        else None
        for value in graph.outputs
    ]
    assumptions = [node for node in graph.nodes if isinstance(node.op, Assume)]
    results += (node.args[0] for node in assumptions if node.args[0].storage in varying)
    names = {value: f"v{i}" for i, value in enumerate(graph.inputs)}
    steps, fixed = [], []

    def name(value: Value) -> str:
        if value.storage in varying:
            return names.setdefault(value, f"v{len(names)}")
        fixed.append(value)
        return str(Spec.of(value))

    for node in _leading_to(graph, [value for value in results if value]):
        if not varying.isdisjoint([*node.writes, *(value.storage for value in node.results)]):
            call = map_leaves(name, _without_bookkeeping(node), Value)
            steps.append(f"{node.op}{call}")
    return [*steps, repr(map_leaves(name, results, Value))], fixed


def _without_bookkeeping(node: Node) -> tuple[Any, ...]:
    """Returns its arguments and result, less what only a backward pass needs.

    Some kernels save that only if an operand requires a gradient, and their value is the same.
    """
    switch = table.SAVES_ON_REQUEST.get(node.overload)
    if switch is None:
        return node.args, node.kwargs, node.result
    flag, value_count = switch
    args = list(node.args)
    # A draw takes its key first.
    del args[operator(node.overload).positions[flag] + isinstance(node.op, Draw)]
    return args, node.kwargs, node.result[:value_count]


def _leading_to(graph: Graph, values: Sequence[Value]) -> list[Node]:
    return needed([node for node in graph.nodes if not node.is_check], values)


def _evaluate(graph: Graph, values: Sequence[Value]) -> list[torch.Tensor]:
    """Computes these values, which depend on no input."""
    varying = dependent_storages(graph, range(len(graph.inputs)))
    nodes = [node for node in graph.nodes if varying.isdisjoint(v.storage for v in node.results)]
    nodes = _leading_to(dataclasses.replace(graph, nodes=nodes), values)
    return _Evaluator(Graph([], graph.constants, nodes, list(values))).run([])


class _Evaluator(Interpreter[torch.Tensor]):
    """Drops each value after its last use, since they may be computed from large weights."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        operands = (value for node in graph.nodes for value in node.operands)
        self._reads = collections.Counter([*graph.outputs, *operands])

    def read(self, value: Value) -> torch.Tensor:
        if value not in self.known:  # Only its shape is read.
            return torch.empty(value.shape, dtype=value.dtype, device=value.device)
        self._reads[value] -= 1
        return self.known[value] if self._reads[value] else self.known.pop(value)


def same_tensor(a: torch.Tensor, b: torch.Tensor, rtol: float = 1e-5) -> bool:
    """Whether they agree as nearly as two runs of a kernel that adds in any order."""
    if Spec.of(a) != Spec.of(b) or _constant_digest(a) == _constant_digest(b):
        return Spec.of(a) == Spec.of(b)
    if not Spec.of(a).is_inexact:
        return torch.equal(a, b.to(a.device))
    rtol = max(rtol, torch.finfo(a.dtype).eps)
    a, b = (t.to(a.device, torch.complex128 if t.is_complex() else torch.float64) for t in (a, b))
    typical = a.abs().nan_to_num(0, 0, 0).median().nan_to_num(0).item()
    return torch.allclose(a, b, rtol, rtol * min(typical, 1), equal_nan=True)
