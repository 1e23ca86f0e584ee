"""Lets code that captured a tensor on one GPU run on another, as its graph would."""

from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import leaves, map_leaves


def on_one_gpu(op: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    """Returns the arguments with copies where they are on several GPUs, and otherwise None."""
    gpus = {tensor.device for tensor in leaves((args, kwargs), torch.Tensor) if tensor.is_cuda}
    if len(gpus) < 2 or not isinstance(op, OpOverload) or op is torch.ops.aten.copy_.default:
        return None
    written = operator(op).written(args, kwargs)
    target = written[0].device if written else device

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        stays = not tensor.is_cuda or any(tensor is other for other in written)
        return tensor if stays else tensor.to(target)

    return map_leaves(moved, (args, kwargs), torch.Tensor)
