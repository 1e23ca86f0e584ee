"""Recognises `one_hot`, which drops its range check on fake tensors.

No dispatch mode sees it whole. It arrives as `labels[..., None] == arange(classes)`, which differs
from the user's own comparison only in that one Python instruction runs all of it.
"""

import sys
from typing import Any

import torch

from jaxtorch_prim._compat.torch_operators import OpOverload
from jaxtorch_prim._compat.torch_tensors import backward_id

aten = torch.ops.aten

_STEPS = (aten.arange.default, aten.unsqueeze.default, aten.eq.Tensor)


class OneHotSpotter:
    def __init__(self) -> None:
        self._done = 0
        self._began_at: tuple[Any, int] | None = None

    def classes_compared(self, op: OpOverload, args: Any) -> int | None:
        """The number of classes, if this is the comparison inside `one_hot`."""
        if op is _STEPS[0] and backward_id() < 0:
            self._done, self._began_at = 1, _instruction()
            return None
        if not self._done:
            return None
        goes_on = op is _STEPS[self._done] and _instruction() == self._began_at
        self._done = (self._done + 1) % len(_STEPS) if goes_on else 0
        if not self._done:
            self._began_at = None
        is_whole = goes_on and op is _STEPS[-1] and args[0].dtype == torch.int64
        return args[1].numel() if is_whole else None


def _instruction() -> tuple[Any, int] | None:
    """The frame and the instruction that called into torch's dispatcher."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    caller = frame and frame.f_back
    return caller and (caller, caller.f_lasti)


def check_classes(recorder: Any, labels: torch.Tensor, count: int) -> None:
    def run(op: OpOverload, *args: Any) -> torch.Tensor:
        return recorder.execute(op, args, {})

    bounds = run(aten.ge.Scalar, labels, 0), run(aten.lt.Scalar, labels, count)
    message = f"one_hot got a class value outside 0 to {count - 1}. Clamp or mask the labels."
    recorder.require(run(aten.logical_and.default, *bounds), message)
