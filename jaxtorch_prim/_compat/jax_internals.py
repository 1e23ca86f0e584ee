"""What the primitive needs of JAX's types, traces and lowering contexts."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxtorch_prim._compat.lookup import optional, require_attributes, required
from jaxtorch_prim.errors import UnsupportedCodeError

# Types.

# Gives every operand the union of the operands' varying mesh axes, as JAX's own operators do.
match_varying_axes = required("jax._src.core:auto_insert_reshard")
require_attributes(jax.config, "check_vma")
require_attributes(jax.core.ShapedArray, "manual_axis_type")


def varying_axes(avals: Iterable[Any]) -> frozenset[Any]:
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def without_varying_axes(aval: Any) -> Any:
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType())


def tracks_varying_axes() -> bool:
    return jax.config.check_vma  # type: ignore[attr-defined, unused-ignore]


def result_avals(
    results: Iterable[tuple[tuple[int, ...], Any, jax.NamedSharding]], operands: Sequence[Any]
) -> list[jax.core.ShapedArray]:
    """Returns types with these shapes, dtypes and shardings, which vary where the operands vary."""
    manual = jax.sharding.ManualAxisType(varying=varying_axes(operands))
    return [
        jax.core.ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=manual)
        for shape, dtype, sharding in results
    ]


@dataclasses.dataclass(frozen=True)
class _TorchEffect(core.Effect):
    def __str__(self) -> str:
        return "Torch"


mlir.lowerable_effects.add_type(_TorchEffect)
required("jax._src.effects:control_flow_allowed_effects.add_type")(_TorchEffect)
SIDE_EFFECT = _TorchEffect()

# Lowering contexts.

require_attributes(mlir.ModuleContext, "lowering_parameters", "axis_context")
require_attributes(mlir.LoweringParameters, "for_export")


def is_exporting(context: mlir.LoweringRuleContext) -> bool:
    return context.module_context.lowering_parameters.for_export


def device_count(context: mlir.LoweringRuleContext) -> int:
    """Returns how many devices run the computation that is being lowered."""
    axes: Any = context.module_context.axis_context
    return int(axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else axes.num_devices)


# Traces.

# The types of arrays that hold values. If it is empty, every call takes the general path.
CONCRETE_TYPES = set(filter(None, [optional("jax._src.array:ArrayImpl")]))
_AVAL = operator.attrgetter("aval")
_under_vmap = optional("jax.extend.core:unsafe_am_i_under_a_vmap_DO_NOT_USE")
_trace_state = required("jax.extend.core:get_opaque_trace_state")
with jax.core.eval_context():
    _UNTRANSFORMED = _trace_state()


def concrete_avals(arrays: Sequence[Any]) -> tuple[Any, ...] | None:
    """Returns the arrays' types, which hash quickly. None under a transformation, or for others."""
    if _trace_state() == _UNTRANSFORMED and CONCRETE_TYPES.issuperset(map(type, arrays)):
        return tuple(map(_AVAL, arrays))
    return None


def is_transforming() -> bool:
    """Whether JAX is tracing, even if no operand of the present call is a tracer."""
    return bool(_trace_state() != _UNTRANSFORMED)


def is_under_vmap() -> bool:
    """It only decides a warning, so it is false where JAX does not say."""
    return bool(_under_vmap and _under_vmap())


class CallsJax(UnsupportedCodeError):
    """The torch code has called JAX while it was running."""


class _RefusingTrace(jax.core.Trace):
    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CallsJax(
            "The wrapped torch code called JAX, or another wrapped function. It runs on a thread "
            "that XLA is waiting for, so that could deadlock. Move the JAX call outside the "
            "function and pass its result as an argument, or call the inner torch code directly. "
            "make_torch_function works inside code that traces, on any backend but 'eager': "
            "f.explain says why it does not trace."
        )

    stage_value = process_primitive = process_call = refuse
    process_custom_jvp_call = process_custom_vjp_call = refuse


_REFUSING_TRACE = _RefusingTrace()


def forbid_jax() -> contextlib.AbstractContextManager[None]:
    """Makes every JAX operation on this thread an error."""
    return core.set_current_trace(_REFUSING_TRACE)


with forbid_jax():
    _FORBIDDEN = _trace_state()


def raise_if_jax_is_forbidden() -> None:
    if _trace_state() == _FORBIDDEN:
        _REFUSING_TRACE.refuse()
