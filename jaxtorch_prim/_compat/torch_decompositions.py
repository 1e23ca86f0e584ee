"""PyTorch's own definitions of its operators in terms of simpler ones."""

from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload


def definition(op: OpOverload) -> Callable[..., Any] | None:
    """A function with the operator's arguments. Those of `prims` lead back to ATen."""
    from torch._decomp import decomposition_table

    return getattr(op, "impl_aten", None) or decomposition_table.get(op)
