"""A graph in the form that the compiler's process takes and the cache is keyed by."""

import dataclasses
import operator
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.backends.inductor.checks import is_compiled_wrongly
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph, Node, Value
from jaxtorch_prim.ir.kinds import Function, Pure
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.ir.verify import graph_pass
from jaxtorch_prim.passes.functionalise import functionalised


@dataclasses.dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device_type: str

    @classmethod
    def of(cls, value: Value) -> "Layout":
        return cls(value.shape, value.strides, value.dtype, value.device.type)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(
            self.shape, self.strides, dtype=self.dtype, device=self.device_type
        )


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for one of the tensors that a call-out is given."""

    number: int


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands for a `Pure` node, which the compiler's process could not run, by its number."""

    number: int

    def __call__(self, *operands: torch.Tensor) -> Any:
        return torch.ops.jaxtorch_prim.opaque(self.number, list(operands))


class Recipe(NamedTuple):
    """A graph without writes. Its constants have become inputs, so no weight is compiled in."""

    device_type: str
    graph: Graph
    # Each operand that a result is written over, and that result. The library returns it empty.
    updates: tuple[tuple[int, int], ...] = ()

    def __repr__(self) -> str:
        layouts = [*map(Layout.of, self.graph.values())]
        return f"{self.device_type} {self.graph} {layouts} {self.updates}"


class Prepared(NamedTuple):
    recipe: Recipe
    constants: list[torch.Tensor]
    # What each Opaque runs.
    opaques: list[Pure]


@graph_pass
def prepare(graph: Graph, device_type: str) -> Prepared:
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.operands)}

    def keeps_whole(node: Node) -> bool:
        # Inductor would take a workspace's size from the fake kernel.
        results = node.results if node.op in table.HAS_WORKSPACE else []
        kept = (value for value in results if value.span and not value.dtype.is_floating_point)
        return is_compiled_wrongly(node) or not read.isdisjoint(kept)

    graph = functionalised(graph, device_type, keeps_whole=keeps_whole)
    opaques: list[Pure] = []

    def portable(node: Node) -> Node:
        if isinstance(node.op, Pure):
            opaques.append(node.op)
            return dataclasses.replace(node, op=Function(Opaque(len(opaques) - 1)))
        # A library runs on any device of its type.
        arguments = node.args, node.kwargs
        args, kwargs = map_leaves(lambda d: torch.device(d.type), arguments, torch.device)
        return dataclasses.replace(node, args=args, kwargs=kwargs)

    plain = Graph(
        [*graph.inputs, *graph.constants], {}, [*map(portable, graph.nodes)], graph.outputs
    )
    return Prepared(Recipe(device_type, plain), list(graph.constants.values()), opaques)


def operator_named(name: str) -> OpOverload:
    return operator.attrgetter(name)(torch.ops)


class RecipePickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        return (operator_named, (str(item),)) if isinstance(item, OpOverload) else NotImplemented


class CallOut(NamedTuple):
    """A call that compiled code leaves to Python. Slots number the tensors that it is given."""

    # An operator's name, or the number of an Opaque.
    op: str | int
    args: Sequence[Any]
    kwargs: dict[str, Any]
    # None for a result that the compiled code does not take.
    results: list[Layout | None]


class Manifest(NamedTuple):
    """What is needed to run a compiled library, beyond its recipe."""

    has_checks: bool
    call_outs: list[CallOut]
