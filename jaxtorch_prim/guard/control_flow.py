"""Runs `torch.cond`, and torch's `scan` and `while_loop`, as the plain Python that they stand for.

Their own derivatives need Dynamo, which stays out of code that a dispatch mode is watching.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _cond(predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(goes_on: Any, body: Any, state: Sequence[Any], fixed: Sequence[Any]) -> Any:
    while goes_on(*state, *fixed):
        state = body(*state, *fixed)
    return tuple(state)


def _scan(step: Any, state: Sequence[Any], inputs: Sequence[Any], fixed: Sequence[Any]) -> Any:
    outputs = []
    for row in zip(*inputs, strict=True):
        results = step(*state, *row, *fixed)
        state = results[: len(state)]
        outputs.append(results[len(state) :])
    return [*state, *(torch.stack(column) for column in zip(*outputs, strict=True))]


_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
}


def in_python(op: Any) -> Callable[..., Any] | None:
    """Returns the Python for one of these operators, or None for anything else."""
    is_higher_order = getattr(op, "namespace", None) == "higher_order"
    return _IN_PYTHON.get(op.name()) if is_higher_order else None


class PythonControlFlow(TorchFunctionMode):
    """A function mode turns off torch.nn's fused paths, so only code that needs this gets it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (run := in_python(func)) is None:
            return func(*args, **(kwargs or {}))
        # Again, for the operators inside this one.
        with self:
            return run(*args)
