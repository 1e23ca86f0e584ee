"""The rules for nodes with ragged operands or results, by operator."""

from collections.abc import Callable
from typing import Any

from jaxtorch_prim.ir.graph import Node
from jaxtorch_prim.ir.operator_table import Operators
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.passes.ragged.layout import Ragged

# It returns the node's result, or raises `NoRule` before it has written to anything.
Rule = Callable[[Ragged, Node], Any]

_RULES: list[tuple[Operators, Rule]] = []


def rule(*operators: str | Operators) -> Callable[[Rule], Rule]:
    """An operator may have several rules, each for some positions of the ragged axes."""

    def register(function: Rule) -> Rule:
        _RULES.append((Operators(*operators), function))
        return function

    return register


def rules_for(node: Node) -> list[Rule]:
    return [function for operators, function in _RULES if node.op in operators]


def argument(node: Node, name: str) -> Any:
    return operator(node.op).argument(name, node.args, node.kwargs)


def working_axes(node: Node, rank: int) -> list[int]:
    """Returns the axes that its `dim` or `dims` names. With neither, it works along all."""
    named = argument(node, "dim" if "dim" in operator(node.op).positions else "dims")
    axes = [named] if isinstance(named, int) else named or range(rank)
    return [axis % max(rank, 1) for axis in axes]
