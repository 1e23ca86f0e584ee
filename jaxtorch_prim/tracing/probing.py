"""Asks the real kernel for a result's layout, where torch's fake one refuses valid arguments."""

from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_operators import GROUPED_MM, OpOverload
from jaxtorch_prim.ir.trees import map_leaves

aten = torch.ops.aten


def lacks_fake(op: object, args: Any) -> bool:
    """Only for operators that are safe on zeros, and whose one result's shape ignores values."""
    # Mixture-of-experts layers call it in any precision.
    return op is GROUPED_MM and args[0].dtype != torch.bfloat16


def probed(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """The result on stand-ins for these fake tensors. Its values mean nothing."""

    def stand_in(fake: torch.Tensor) -> torch.Tensor:
        real = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
        # With offsets of zero, the kernel touches none of the large operands' pages.
        return real if real.is_floating_point() else real.zero_()

    with no_dispatch_modes():
        args, kwargs = map_leaves(stand_in, (args, kwargs), torch.Tensor)
        return op(*args, **kwargs)
