"""Keeps Python numbers weakly typed after `jax.jit` has made them 0-d arrays.

Torch already lets a tensor with axes decide the dtype. This covers 0-d tensors, such as a loss.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "rdiv", "pow", "rpow", "where"})


def weakly_typed(numbers: Sequence[torch.Tensor], operands: Sequence[torch.Tensor]) -> Any:
    """A context in which `numbers`, and what is computed from them alone, yield to other dtypes."""
    widest = max((t.element_size() for t in numbers if t.is_floating_point()), default=0)
    if widest and any(t.is_floating_point() and t.element_size() < widest for t in operands):
        return _WeakScalars(numbers)
    return contextlib.nullcontext()


class _WeakScalars(TorchFunctionMode):
    def __init__(self, numbers: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._weak = {id(tensor): tensor for tensor in numbers}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name != "neg" and name not in _ARITHMETIC:
            return result
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        strong = [t.dtype for t in tensors if id(t) not in self._weak]
        if len(strong) == len(tensors) or not isinstance(result, torch.Tensor):
            return result
        if not strong:
            self._weak[id(result)] = result
            return result
        dtype = functools.reduce(torch.promote_types, strong)
        return (
            result.to(dtype) if dtype.is_floating_point and result.is_floating_point() else result
        )
