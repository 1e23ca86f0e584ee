"""Whether two elements can have one address."""

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """True too for some rare layouts that interleave their axes."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """For two tensors of one storage."""
    origin = np.zeros(1, np.uint8)

    def addresses(tensor: torch.Tensor) -> np.ndarray:
        """One for each of its bytes. NumPy only computes with them, and reads none."""
        width = tensor.element_size()
        steps = (*(stride * width for stride in tensor.stride()), 1)
        start = as_strided(origin, (2,), (int(tensor.storage_offset()) * width,))[1:]
        return as_strided(start, (*tensor.shape, width), steps)

    return bool(np.shares_memory(addresses(a), addresses(b)))
