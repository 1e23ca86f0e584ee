"""A translator whose results differ from libtorch's in rounding alone.

Where `backend="xla"` documents a difference, this leaves the operator to libtorch, or adds a check
that sends the whole call there. And it computes every residual, since the backward program may run
in libtorch although the forward one does not.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import torch

from jaxtorch_prim.backends.stablehlo.arrays import Array
from jaxtorch_prim.backends.stablehlo.table import NoTranslation
from jaxtorch_prim.backends.stablehlo.translator import Check, Translator, Work
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.graph import Graph, Node, Value, is_literal
from jaxtorch_prim.ir.kinds import targets
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves, map_leaves

# From here on, rounding a logarithm changes the weight that PyTorch derives from it by 0.1%.
_LARGE_LOGSUMEXP = 2**14


class FaithfulTranslator(Translator):
    def __init__(
        self,
        platform: str,
        embed: Callable[[torch.Tensor], Array],
        prefers_libtorch: Callable[[Node], bool],
    ) -> None:
        super().__init__([platform], embed=embed)
        self._prefers_libtorch = prefers_libtorch

    def translate(self, work: Work, operands: Sequence[Array], checks: list[Check]) -> list[Array]:
        node = work.node
        if node.overload in table.DIFFERS_IN_XLA or self._prefers_libtorch(node):
            raise NoTranslation("libtorch's kernel is wanted")
        if _reads_order_of_ties(work):
            raise NoTranslation("libtorch orders ties in its own way")
        if isinstance(node.op, Draw) and not _draws_alike(node, node.op):
            raise NoTranslation("XLA would draw other numbers")
        if node.op in table.CASTS:
            checks += _cast_checks(node, operands)
        if node.op in table.CPU_ATTENTION and node.op in table.ATTENTION_BACKWARD:
            checks += _attention_checks(node, operands)
        results = super().translate(work, operands, checks)
        if node.overload in table.LINEAR_ALGEBRA:
            # For a bad matrix XLA gives NaN, where libtorch raises or gives a partial result.
            checks += finiteness_checks(results)
        return results

    def omitted(self, work: Work, position: int) -> None:
        if position not in work.unread:
            raise NoTranslation("libtorch's backward kernel would read a result that XLA lacks")


def _reads_order_of_ties(work: Work) -> bool:
    node = work.node
    return node.name == "sort" and not node.kwargs.get("stable") and 1 not in work.unread


def has_pole(graph: Graph) -> bool:
    """Whether XLA may give an infinity or a NaN where libtorch gives a number.

    XLA flushes denormal numbers to zero and rearranges arithmetic. That is rounding, until a
    logarithm, a root or a division meets the result.
    """
    return any(node.overload in table.POLES and not _is_harmless(node) for node in graph.nodes)


def _is_harmless(node: Node) -> bool:
    """A division by a number, or a whole power."""
    last = node.args[-1]
    if node.name.removesuffix("_") == "pow":
        return isinstance(last, (int, float)) and last >= 0 and last % 1 == 0
    return node.name.removesuffix("_") == "div" and not isinstance(last, Value)


def finiteness_checks(arrays: Sequence[Array]) -> list[Check]:
    floats = (array for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact))
    return [Check(jnp.isfinite(array).all(), "A result is not finite.") for array in floats]


def _draws_alike(node: Node, draw: Draw) -> bool:
    """XLA's rules follow the CPU's samplers, which decline some calls. So this asks the sampler."""
    if any(value.device.type != "cpu" for value in targets(node)):
        return False

    def ones(value: Value) -> torch.Tensor:
        return torch.ones(value.shape, dtype=value.dtype, device="cpu")

    (key, *args), kwargs = map_leaves(ones, (node.args, node.kwargs), Value)
    return draw.for_each_key(key, args, kwargs) is not None


def _cast_checks(node: Node, operands: Sequence[Array]) -> list[Check]:
    """XLA saturates a float that an integer cannot hold, and each processor has its own answer."""
    source, dtype = operands[-1], targets(node)[0].dtype
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    if not is_integer or not jnp.issubdtype(source.dtype, jnp.floating):
        return []
    limit = 2.0 ** (63 if dtype.itemsize == 8 else 31)
    return [Check((jnp.abs(source.astype(jnp.float64)) < limit).all(), "A cast overflows.")]


def _attention_checks(node: Node, operands: Sequence[Array]) -> list[Check]:
    """PyTorch's gradient of a row that is wholly masked with a huge number is its own."""
    assert node.overload is not None
    info, arrays = operator(node.overload), dict(zip(node.operands, operands, strict=True))
    mask, cotangent, logsumexp = (
        arrays.get(info.argument(name, node.args, node.kwargs))
        for name in ("attn_mask", "grad_out", "logsumexp")
    )
    if mask is None or cotangent is None or logsumexp is None:
        return []
    is_sound = (jnp.abs(logsumexp) < _LARGE_LOGSUMEXP)[..., None] | (cotangent == 0)
    return [Check(is_sound.all(), "A row of attention is wholly masked.")]


def has_denormal(graph: Graph) -> bool:
    """Whether the code has a number such as 1e-45 in it, which XLA would take for zero."""
    for node in graph.nodes:
        for number in leaves((node.args, node.kwargs), float):
            values: list[Value] = [*node.operands, *node.results]
            if number and any(abs(number) < _least_normal(value.dtype) for value in values):
                return True
    literals = (t for t in graph.constants.values() if is_literal(t) and t.is_floating_point())
    return any(((t != 0) & (t.double().abs() < _least_normal(t.dtype))).any() for t in literals)


def _least_normal(dtype: torch.dtype) -> float:
    """Narrower floats are computed in float32."""
    if not dtype.is_floating_point:
        return 0
    return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).tiny
