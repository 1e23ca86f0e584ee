"""The parts of JAX that the primitive needs and JAX does not export."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import jax
from jax._src import array, config, core, effects, tree_util
from jax._src.interpreters import ad, batching, mlir, partial_eval
from jax.extend.core import Primitive

from jaxtorch_prim._compat.versions import release

# Gives every operand the union of the operands' varying mesh axes, as JAX's own operators do.
match_varying_axes = core.auto_insert_reshard

CONCRETE_TYPES = {array.ArrayImpl}
_AVAL = operator.attrgetter("aval")


@dataclasses.dataclass(frozen=True)
class _TorchEffect(effects.Effect):
    def __str__(self) -> str:
        return "Torch"


effects.lowerable_effects.add_type(_TorchEffect)
effects.control_flow_allowed_effects.add_type(_TorchEffect)
SIDE_EFFECT = _TorchEffect()


def varying_axes(avals: Iterable[Any]) -> frozenset[Any]:
    return frozenset().union(*(aval.mat.varying for aval in avals))


def without_varying_axes(aval: Any) -> Any:
    return aval.update(manual_axis_type=core.ManualAxisType())


def tracks_varying_axes() -> bool:
    return config._check_vma.value


def result_avals(
    results: Iterable[tuple[tuple[int, ...], Any, jax.NamedSharding]], operands: Sequence[Any]
) -> list[core.ShapedArray]:
    """Types with these shapes, dtypes and shardings, which vary where the operands vary."""
    manual = core.ManualAxisType(varying=varying_axes(operands))
    return [
        core.ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=manual)
        for shape, dtype, sharding in results
    ]


def register_linearization(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(nonzero, *primals, **params) -> (results, nonzero, residuals, linear)`.

    It is the only hook that tells reverse mode from forward mode.
    """

    def adapted(_is_vjp: bool, nonzero: Sequence[bool], *primals: Any, **params: Any) -> Any:
        results, nonzero_out, residuals, linear = rule(nonzero, *primals, **params)
        if release(jax.__version__) < (0, 11):
            return results, nonzero_out, residuals, linear
        # JAX 0.11 added structured residuals, of which there are none here.
        return results, nonzero_out, residuals, None, lambda saved, _, *ts: linear(saved, *ts)

    ad.primitive_linearizations[primitive] = adapted


def forget_rules(primitive: Primitive) -> None:
    """Takes a primitive out of JAX's global tables, which would otherwise grow for ever."""
    tables: list[Any] = [
        ad.primitive_jvps,
        ad.primitive_transposes,
        ad.primitive_linearizations,
        batching.fancy_primitive_batchers,
        partial_eval.dce_rules,
        mlir._lowerings,
        *mlir._platform_specific_lowerings.values(),
    ]
    for table in tables:
        table.pop(primitive, None)


def is_exporting(context: mlir.LoweringRuleContext) -> bool:
    return context.module_context.lowering_parameters.for_export


def device_count(context: mlir.LoweringRuleContext) -> int:
    """How many devices run the computation that is being lowered."""
    axes: Any = context.module_context.axis_context
    return int(axes.mesh.size if hasattr(axes, "mesh") else getattr(axes, "num_devices", 1))


def concrete_avals(arrays: Sequence[Any]) -> tuple[Any, ...] | None:
    """The arrays' types, which hash quickly. None under a transformation, or for other arrays."""
    if core.trace_ctx.trace is core.eval_trace and CONCRETE_TYPES.issuperset(map(type, arrays)):
        return tuple(map(_AVAL, arrays))
    return None


def is_pytree_type(cls: type) -> bool:
    return cls in tree_util._registry


class _RefusingTrace(core.Trace):
    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(self.message)

    stage_value = process_primitive = process_call = refuse
    process_custom_jvp_call = process_custom_vjp_call = refuse


_REFUSING_TRACE = _RefusingTrace(
    "The wrapped torch code called JAX, or another wrapped function. It runs on a thread that "
    "XLA is waiting for, so that could deadlock. Move the JAX call outside the function, or call "
    "the inner torch code directly."
)


@contextlib.contextmanager
def forbid_jax() -> Iterator[None]:
    """Makes every JAX operation on this thread an error."""
    with core.set_current_trace(_REFUSING_TRACE):
        yield


def raise_if_jax_is_forbidden() -> None:
    if core.trace_ctx.trace is _REFUSING_TRACE:
        _REFUSING_TRACE.refuse()
