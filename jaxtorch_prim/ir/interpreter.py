"""The one loop over a graph. Whatever runs, replays or translates a graph is a subclass."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar, cast

import torch

from jaxtorch_prim.ir.graph import Graph, Node, Value, paired
from jaxtorch_prim.ir.trees import map_leaves

T = TypeVar("T")


class Interpreter(Generic[T]):
    """Holds a `T` for each Value. As it stands, it runs the graph on tensors."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.known: dict[Value, T] = {}

    def run(self, inputs: Sequence[T]) -> list[T]:
        for value, item in zip(self.graph.inputs, inputs, strict=True):
            self.define(value, item)
        for value, tensor in self.graph.constants.items():
            self.define(value, self.constant(tensor))
        for node in self.graph.nodes:
            self.run_node(node)
        return [self.output(i, value) for i, value in enumerate(self.graph.outputs)]

    def run_node(self, node: Node) -> None:
        for value, item in paired(node.result, self.call(node)):
            self.define(value, item)

    def call(self, node: Node) -> Any:
        """Returns the node's result, with a `T` for each of its Values."""
        args, kwargs = self.arguments(node)
        return node.op(*args, **kwargs)

    def arguments(self, node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return map_leaves(self.read, (node.args, node.kwargs), Value)

    def constant(self, tensor: torch.Tensor) -> T:
        return cast(T, tensor)

    def define(self, value: Value, item: T) -> None:
        self.known[value] = item

    def read(self, value: Value) -> T:
        return self.known[value]

    def output(self, position: int, value: Value) -> T:
        return self.read(value)
