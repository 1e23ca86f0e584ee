"""Which operands a node writes to. It may also read other views of the same storages."""

from jaxtorch_prim.programs.graphs.graph import Node, Value
from jaxtorch_prim.programs.graphs.rows import Rows
from jaxtorch_prim.programs.operators import operator, with_leaves
from jaxtorch_prim.programs.randomness import Draw, SeededDraw


class _Position(int):
    pass


def written_positions(node: Node) -> list[int]:
    """Their positions among its operands."""
    if not node.writes:
        return []
    operands = node.operands
    if node.overload is None:
        return [i for i, value in enumerate(operands) if value.storage in node.writes]
    op = node.op
    while isinstance(op, Rows):
        op = op.op
    positions = map(_Position, range(len(operands)))
    args, kwargs = with_leaves((node.args, node.kwargs), positions, Value)
    own_args = args[isinstance(op, (Draw, SeededDraw)) :]
    changed = operator(node.overload).written(own_args, kwargs, _Position)
    return sorted(map(int, [*changed, *(args[:1] if isinstance(op, SeededDraw) else ())]))


def written_values(node: Node) -> list[Value]:
    operands = node.operands
    return list(dict.fromkeys(operands[i] for i in written_positions(node)))


def returned_operand(node: Node, result: Value) -> Value:
    """The written operand that this result is, or was before the node resized it."""
    candidates = [value for value in written_values(node) if value.storage is result.storage]
    return next((value for value in candidates if value.layout == result.layout), candidates[0])


def resized_storages(node: Node) -> set[object]:
    return {
        result.storage
        for result in node.results
        if result.storage in node.writes and returned_operand(node, result).layout != result.layout
    }
