"""A graph as plain data, which the compiler's process takes and the cache is keyed by."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.backends.functional import Opaque, functional_graph
from jaxtorch_prim.backends.inductor.checks import is_compiled_wrongly
from jaxtorch_prim.programs.graphs.graph import Graph
from jaxtorch_prim.programs.guard import Require
from jaxtorch_prim.programs.operators import leaves

# The steps that are no operator of torch's.
ITEM, REQUIRE, OPAQUE = "item", "require", "opaque"


@dataclasses.dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device_type: str

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(
            self.shape, self.strides, dtype=self.dtype, device=self.device_type
        )


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a value: the inputs are numbered first, and then the result of each step."""

    number: int


class Step(NamedTuple):
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Recipe(NamedTuple):
    """Its inputs are the graph's and then the constants, so no weight's value is compiled in."""

    device_type: str
    inputs: list[Layout]
    steps: list[Step]
    outputs: list[Slot]


class Prepared(NamedTuple):
    recipe: Recipe
    constants: list[torch.Tensor]
    # What the OPAQUE steps run, by number.
    opaques: list[Opaque]


def prepare(graph: Graph, device_type: str) -> Prepared:
    module = functional_graph(graph, torch.device(device_type), keeps_opaque=is_compiled_wrongly)
    by_kind: dict[str, list[fx.Node]] = {"placeholder": [], "get_attr": [], "call_function": []}
    *nodes, output = module.graph.nodes
    for node in nodes:
        by_kind[node.op].append(node)
    operands, attributes, calls = by_kind.values()
    slots = {node: Slot(i) for i, node in enumerate([*operands, *attributes, *calls])}
    opaques: list[Opaque] = []

    def step(node: fx.Node) -> Step:
        args, kwargs = _plain((node.args, node.kwargs), slots)
        if node.target is operator.getitem:
            return Step(ITEM, args, {})
        if not isinstance(node.target, Opaque):
            return Step(str(node.target), args, kwargs)
        if isinstance(node.target.node.op, Require):
            return Step(REQUIRE, args, {})
        opaques.append(node.target)
        results = [*map(Layout.of, node.meta["val"])]
        return Step(OPAQUE, (len(opaques) - 1, list(args), results), {})

    inputs = [Layout.of(node.meta["val"]) for node in (*operands, *attributes)]
    outputs = [slots[node] for node in leaves(output.args, fx.Node)]
    recipe = Recipe(device_type, inputs, [*map(step, calls)], outputs)
    return Prepared(recipe, [getattr(module, str(node.target)) for node in attributes], opaques)


def operator_named(name: str) -> OpOverload:
    return operator.attrgetter(name)(torch.ops)


def _plain(item: Any, slots: dict[fx.Node, Slot]) -> Any:
    """Without FX's own containers, and with no device index."""
    if isinstance(item, fx.Node):
        return slots[item]
    if isinstance(item, dict):
        return {name: _plain(value, slots) for name, value in item.items()}
    if isinstance(item, (list, tuple)):
        return (list if isinstance(item, list) else tuple)(_plain(part, slots) for part in item)
    return torch.device(item.type) if isinstance(item, torch.device) else item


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
