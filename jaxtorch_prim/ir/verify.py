"""Checks that a graph is well formed. `JAXTORCH_PRIM_VERIFY=1` does so after every pass."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.ir.kinds import KINDS
from jaxtorch_prim.ir.trees import leaves

F = TypeVar("F", bound=Callable[..., Any])


def graph_pass(function: F) -> F:
    """Marks a function that returns a graph, alone or in a tuple."""
    if os.environ.get("JAXTORCH_PRIM_VERIFY") != "1":
        return function

    @functools.wraps(function)
    def verified(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        for graph in leaves(result, Graph):
            verify(graph)
        return result

    return cast(F, verified)


class MalformedGraph(BaseException):
    """A pass has a bug. It is no `Exception`, so that no fallback hides it."""


def verify(graph: Graph) -> None:
    def require(holds: bool, fault: object) -> None:
        if not holds:
            raise MalformedGraph(fault)

    defined = {*graph.inputs, *graph.constants}
    require(len(defined) == len(graph.inputs) + len(graph.constants), "an input is listed twice")
    for value, tensor in graph.constants.items():
        require((value.shape, value.dtype) == (tensor.shape, tensor.dtype), "a constant differs")
    borrowed = {value.storage for value in defined}
    for node in graph.nodes:
        require(isinstance(node.op, KINDS), f"{node.op} is of no known kind")
        require(defined.issuperset(node.operands), f"{node.op} reads an undefined value")
        require(defined.isdisjoint(node.results), f"{node.op} defines a value again")
        require(borrowed.isdisjoint(node.writes), f"{node.op} writes to an input or a constant")
        storages = {value.storage for value in node.operands}
        require(node.writes <= storages, f"{node.op} writes to what it is not given")
        defined.update(node.results)
    require(defined.issuperset(graph.outputs), "an output is undefined")
