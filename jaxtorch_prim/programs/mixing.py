"""Finds code that mixes rows although its results' shapes do not show it.

The same code is traced for a whole batch and for one shard. A dimension whose size differs between
the two holds rows, wherever the code has moved it, and no operator may work along it.
"""

from collections.abc import Iterable

from jaxtorch_prim.programs.graphs.graph import Graph, Node
from jaxtorch_prim.programs.operators import operator

# They work along `dim`, or along every dimension without one. Sorting, indexing and tests such as
# `any` are left out: code that routes rows to experts uses them, and keeps its rows apart.
_ALONG_DIM = {
    *("sum", "nansum", "mean", "prod", "logsumexp", "linalg_vector_norm", "norm"),
    *("var", "std", "var_mean", "std_mean", "median", "max", "min", "amax", "amin"),
    *("_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp"),
}
# For others: which argument, and which of its dimensions.
_ALONG_FIXED = {
    "mm": (0, -1),
    "bmm": (0, -1),
    "mv": (0, -1),
    "addmm": (1, -1),
    "baddbmm": (1, -1),
    "mkldnn_rnn_layer": (0, 0),
}


def mixing_operator(whole: Graph, shard: Graph, batched: Iterable[int]) -> Node | None:
    """A node that works along the rows of these inputs on their way to a result, if one shows."""
    ours, theirs = ([node for node in g.nodes if _extents(node)] for g in (whole, shard))
    if [node.op for node in ours] != [node.op for node in theirs]:
        return None
    suspects = {a for a, b in zip(ours, theirs, strict=True) if _extents(a) != _extents(b)}
    # For values and written storages that depend on rows: the node that mixed them, if any has.
    origins: dict[object, Node | None] = dict.fromkeys(whole.inputs[i] for i in batched)

    def inherited(values: Iterable[object]) -> list[Node | None]:
        return [origins[key] for key in values if key in origins]

    for node in whole.nodes:
        found = inherited([*node.operands, *(value.storage for value in node.operands)])
        if found and not _name(node).endswith("_like") and not _name(node).startswith("new_"):
            origin = next(filter(None, found), node if node in suspects else None)
            origins.update(dict.fromkeys([*node.results, *node.writes], origin))
    outputs = [*whole.outputs, *(value.storage for value in whole.outputs)]
    return next(filter(None, inherited(outputs)), None)


def _name(node: Node) -> str:
    return "" if node.overload is None else operator(node.overload).name


def _extents(node: Node) -> tuple[int, ...]:
    """The sizes of the dimensions that it works along."""
    if node.overload is None or node.op is not node.overload or node.is_foreign:
        return ()
    info = operator(node.overload)
    if info.name in _ALONG_FIXED:
        position, dim = _ALONG_FIXED[info.name]
        return (node.args[position].shape[dim],)
    if info.name.startswith("_scaled_dot_product") and "backward" not in info.name:
        return (info.argument("key", node.args, node.kwargs).shape[-2],)
    if "batch_norm" in info.name and info.argument("training", node.args, node.kwargs):
        return node.args[0].shape[:1]
    if info.name not in _ALONG_DIM or len(node.operands) != 1:
        return ()
    shape, dims = node.args[0].shape, info.argument("dim", node.args, node.kwargs)
    dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
    return tuple(shape[dim] for dim in dims) if shape else ()
