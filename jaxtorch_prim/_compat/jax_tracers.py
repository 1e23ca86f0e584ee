"""Which transformation a tracer belongs to, and how to compute there from further inside."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax.extend import core

from jaxtorch_prim._compat.lookup import require_attributes, required

require_attributes(jax.core.Tracer, "_trace")
_StagedTracer = required("jax._src.interpreters.partial_eval:DynamicJaxprTracer")


def is_visible(array: Any, at: jax.core.Tracer) -> bool:
    """Whether the array is known to exist where that tracer does, and not only further inside."""
    if not isinstance(array, jax.core.Tracer):
        return True
    trace = at._trace
    while trace is not None and trace is not array._trace:
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def beside(tracer: jax.core.Tracer, arrays: Iterable[Any]) -> AbstractContextManager[Any]:
    """Leaves any inner transformations for the tracer's own, if these arrays all exist there."""
    is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if is_manual or not all(is_visible(array, tracer) for array in arrays):
        return nullcontext()
    return core.set_current_trace(tracer._trace)


def reference(result: jax.core.Tracer) -> Callable[[], Any]:
    """Returns a reference to a tracer that does not keep its operands alive.

    A staged tracer holds its operands, and is held in turn by the equations that use it. Any other
    holds only values of outer transformations, and nothing else holds it.
    """
    return weakref.ref(result) if isinstance(result, _StagedTracer) else lambda: result
