"""A custom call that Python replaces with per-device code once XLA knows its shardings.

`jax.experimental.custom_partitioning` does the same, but names its callbacks by their address. The
HLO then differs from process to process, and misses the persistent cache.

It only buys speed. Where `can_partition` is false, XLA gathers a call's operands instead.
"""

import functools
import hashlib
import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxtorch_prim._compat.lookup import optional, required, works

TARGET_NAME = "jaxtorch_prim_call_per_shard"
# The axis of all devices, for collectives in per-device code.
DEVICES = "devices"

constrain_to_type = required("jax._src.interpreters.mlir:lower_with_sharding_in_types")

HloSharding: TypeAlias = Any
_hlo_sharding = optional("jax._src.lib:xla_client.HloSharding")
_REPLICATED = optional("jax._src.lib:xla_client.OpSharding.Type.REPLICATED")
_register_partitioner = optional("jax._src.lib:xla_client.register_custom_call_partitioner")
_register_with_plugins = optional("jax._src.xla_bridge:register_plugin_callbacks")
_check_vma = optional("jax._src.config:_check_vma")
_with_axes = optional("jax._src.core:extend_axis_env_nd")
_rule_to_mlir = optional("jax._src.custom_partitioning_sharding_rule:sdy_sharding_rule_to_mlir")
_config: Any = jax.config


class Module(NamedTuple):
    bytecode: bytes
    # Of its text, which has no source locations.
    digest: bytes
    keepalive: Any


class Partitioner(Protocol):
    """Shardings are those of the operands, followed by those of the results. None is unknown."""

    def choose(self, proposed: Sequence[HloSharding]) -> list[HloSharding]: ...

    def lower(self, proposed: Sequence[HloSharding]) -> Module: ...


_partitioners: weakref.WeakValueDictionary[bytes, Partitioner] = weakref.WeakValueDictionary()


def partitioned_devices(context: mlir.LoweringRuleContext) -> tuple[int, bool]:
    """How many devices XLA spreads this code over, and whether it is inside `shard_map`."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.ShardingContext):
        return axes.num_devices, False
    return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes), True


def may_skip_compilation() -> bool:
    """Whether this process may be handed an executable, and so never be asked to partition."""
    has_cache = _config.jax_enable_compilation_cache and _config.jax_compilation_cache_dir
    return bool(has_cache or _config.jax_share_binary_between_hosts)


@functools.cache
def can_partition() -> bool:
    """Whether this version of JAX takes the callbacks. It registers them, if so."""

    def probe() -> bool:
        grid = np.arange(2).reshape(2, 1)
        lower_per_device(lambda x: jax.lax.psum(x, DEVICES), [np.zeros(2)], "cpu", 2)
        with mlir.make_ir_context(), ir.Location.unknown():
            vector = ir.RankedTensorType.get([2], ir.F32Type.get())
            _rule([["rows"], ["rows"]], [vector], [vector])
        _register()
        return np.array_equal(tiles(from_tiles(grid), 1), grid)  # type: ignore[arg-type]

    return bool(works("partitioning callbacks", probe))


def tiles(sharding: HloSharding, rank: int) -> np.ndarray | None:
    """Device numbers by tile, and then by replica. None unless it is tiled."""
    if sharding is None or not sharding.is_tiled():
        return None
    shape = sharding.tile_assignment_dimensions()[:rank]
    return np.reshape(sharding.tile_assignment_devices(), (*shape, -1))


def from_tiles(devices: np.ndarray) -> HloSharding:
    numbers = np.ascontiguousarray(devices, np.int64)
    return _hlo_sharding.subgroup_with_device_ordering(numbers, [_REPLICATED])


def lower_per_device(
    function: Callable[..., Any], operands: Sequence[Any], platform: str, count: int
) -> Module:
    """For these shapes and dtypes, whatever the thread and the settings of the compiling code."""
    mesh = jax.sharding.AbstractMesh((count,), (DEVICES,))
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.enable_x64(True),
        jax.disable_jit(False),
        _check_vma(False),
        _with_axes([(DEVICES, count)]),
    ):
        structs = [jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype)) for x in operands]
        jaxpr = jax.make_jaxpr(function)(*structs)
        # JAX 0.11 added this argument.
        takes_results = "out_avals" in inspect.signature(mlir.lower_jaxpr_to_module).parameters
        result = mlir.lower_jaxpr_to_module(
            "per_device",
            jaxpr,
            num_const_args=0,
            in_avals=jaxpr.in_avals,
            ordered_effects=[],
            platforms=[platform],
            backend=None,
            axis_context=mlir.SPMDAxisContext(mesh, frozenset([DEVICES])),  # type: ignore[arg-type]
            donated_args=[False] * len(operands),
            lowering_parameters=mlir.LoweringParameters(hoist_constants_as_args=False),
            **({"out_avals": jaxpr.out_avals} if takes_results else {}),
        )
    digest = hashlib.blake2b(str(result.module).encode()).digest()
    return Module(mlir.module_to_bytecode(result.module), digest, result.keepalive)


def emit(
    context: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    partitioner: Partitioner,
    key: str,
    factors: Sequence[Sequence[str | None]],
    has_side_effect: bool,
) -> Sequence[Any]:
    """`factors` names the dimensions that are sharded alike, in each operand and result."""
    context.module_context.add_keepalive(_partitioners.setdefault(key.encode(), partitioner))
    types = [mlir.aval_to_ir_type(context.module_context, aval) for aval in context.avals_out]
    call = stablehlo.CustomCallOp(
        types,
        operands,
        call_target_name=ir.StringAttr.get(TARGET_NAME),
        backend_config=ir.StringAttr.get(key),
        has_side_effect=ir.BoolAttr.get(has_side_effect),
        api_version=mlir.i32_attr(2),
    )
    if operands and types:
        call.attributes["sdy.sharding_rule"] = _rule(factors, [x.type for x in operands], types)
    return call.results


def _rule(factors: Sequence[Sequence[str | None]], operands: list[Any], results: list[Any]) -> Any:
    named = [
        ArrayMapping(*(name or f"whole_{i}_{dim}" for dim, name in enumerate(names)))
        for i, names in enumerate(factors)
    ]
    rule = SdyShardingRule(tuple(named[: len(operands)]), tuple(named[len(operands) :]))
    return _rule_to_mlir(rule, operands, results)


def _register() -> None:
    register = functools.partial(
        _register_partitioner,
        TARGET_NAME,
        lambda sharding, shape, key: sharding,
        _partition,
        _infer,
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    _register_with_plugins(register)


def _partition(
    shapes: Any, operands: list[HloSharding], shape: Any, result: HloSharding, key: bytes
) -> tuple[bytes, list[HloSharding], HloSharding]:
    results = result.tuple_elements() if shape.is_tuple() else [result]
    proposed = [*operands, *results[: _result_count(shape)]]
    chosen = _partitioners[key].choose(proposed)
    module = _partitioners[key].lower(proposed)
    return module.bytecode, chosen[: len(operands)], _packed(shape, chosen[len(operands) :])


def _infer(shapes: Any, operands: list[HloSharding], shape: Any, key: bytes) -> HloSharding:
    """Only GSPMD asks. Shardy reads the rule."""
    chosen = _partitioners[key].choose([*operands, *[None] * _result_count(shape)])
    return _packed(shape, chosen[len(operands) :])


def _result_count(shape: Any) -> int:
    return len(shape.tuple_shapes()) if shape.is_tuple() else 1


def _packed(shape: Any, results: list[HloSharding]) -> HloSharding:
    return _hlo_sharding.tuple_sharding(shape, results) if shape.is_tuple() else results[0]
