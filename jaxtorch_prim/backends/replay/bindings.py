"""Finds the quickest way to call an operator from Python.

`torch.addmm` has a generated argument parser, and costs half as much as the same call through
`torch.ops`. But a binding may choose another overload, so each one is tried before it is used.
"""

from collections.abc import Callable
from typing import Any

import torch

from jaxtorch_prim._compat.torch_modes import DispatchMode, clean_thread_state
from jaxtorch_prim._compat.torch_operators import OpOverload, bindings, kernel
from jaxtorch_prim.ir.formulas import typical
from jaxtorch_prim.ir.graph import Node, Number, Value
from jaxtorch_prim.ir.operators import operator
from jaxtorch_prim.ir.trees import map_leaves


class _Reached(Exception):
    pass


class _Spy(DispatchMode):
    """Stops a call at the first operator that it reaches."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(op, map_leaves(id, (args, kwargs or {}), torch.Tensor))


def fastest(op: OpOverload, node: Node) -> Callable[..., Any]:
    general = kernel(op)
    if op.namespace != "aten":
        return general
    with clean_thread_state():
        args, kwargs = map_leaves(_stand_in, (node.args, node.kwargs), Value)
        wanted = _first_call(general, args, kwargs)
        for binding in bindings(operator(op).name):
            if wanted is not None and _first_call(binding, args, kwargs) == wanted:
                return binding
    return general


def _stand_in(value: Value) -> Any:
    if isinstance(value, Number):
        return value.formula.typical
    shape = [max(typical(size), 0) for size in value.shape]
    return torch.empty(shape, dtype=value.dtype, device="meta")


def _first_call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str | None:
    try:
        with _Spy():
            function(*args, **kwargs)
    except _Reached as reached:
        # As text, in which 1, 1.0 and True differ.
        return repr(reached.args)
    except (TypeError, RuntimeError, ValueError, IndexError):  # It takes other arguments.
        pass
    return None
