"""A custom call that Python replaces with per-device code once XLA knows its shardings.

`jax.experimental.custom_partitioning` does the same, but names its callbacks by their address. The
HLO then differs from process to process, and misses the persistent cache.
"""

import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import config, core, sharding_impls, xla_bridge
from jax._src import custom_partitioning_sharding_rule as rules
from jax._src.interpreters import mlir
from jax._src.lib import xla_client

from jaxtorch_prim._compat.versions import release

TARGET_NAME = "jaxtorch_prim_call_per_shard"
# The axis of all devices, for collectives in per-device code.
DEVICES = "devices"

HloSharding: TypeAlias = xla_client.HloSharding
constrain_to_type = mlir.lower_with_sharding_in_types


class Module(NamedTuple):
    bytecode: bytes
    # Of its text, which has no source locations.
    digest: bytes
    keepalive: Any


class Partitioner(Protocol):
    """Shardings are those of the operands, followed by those of the results."""

    def choose(self, proposed: Sequence[HloSharding | None]) -> list[HloSharding]: ...

    def lower(self, proposed: Sequence[HloSharding | None]) -> Module: ...


_partitioners: weakref.WeakValueDictionary[bytes, Partitioner] = weakref.WeakValueDictionary()


def partitioned_devices(context: mlir.LoweringRuleContext) -> tuple[int, bool]:
    """How many devices XLA spreads this code over, and whether it is inside `shard_map`."""
    axes = context.module_context.axis_context
    if isinstance(axes, sharding_impls.ShardingContext):
        return axes.num_devices, False
    return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes), True


def may_skip_compilation() -> bool:
    """Whether this process may be handed an executable, and so never be asked to partition."""
    has_cache = config.enable_compilation_cache.value and config.compilation_cache_dir.value
    return bool(has_cache or config.share_binary_between_hosts.value)


def tiles(sharding: HloSharding | None, rank: int) -> np.ndarray | None:
    """Device numbers by tile, and then by replica. None unless it is tiled."""
    if sharding is None or not sharding.is_tiled():
        return None
    shape = sharding.tile_assignment_dimensions()[:rank]
    return np.reshape(sharding.tile_assignment_devices(), (*shape, -1))


def from_tiles(devices: np.ndarray) -> HloSharding:
    return HloSharding.subgroup_with_device_ordering(
        np.ascontiguousarray(devices, np.int64), [xla_client.OpSharding.Type.REPLICATED]
    )


def lower_per_device(
    function: Callable[..., Any], operands: Sequence[Any], platform: str, count: int
) -> Module:
    """For these shapes and dtypes, whatever the thread and the settings of the compiling code."""
    mesh = jax.sharding.AbstractMesh((count,), (DEVICES,))
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.enable_x64(True),
        jax.disable_jit(False),
        config._check_vma(False),
        core.extend_axis_env_nd([(DEVICES, count)]),
    ):
        structs = [jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype)) for x in operands]
        jaxpr = jax.make_jaxpr(function)(*structs)
        result = mlir.lower_jaxpr_to_module(
            "per_device",
            jaxpr,
            num_const_args=0,
            in_avals=jaxpr.in_avals,
            ordered_effects=[],
            platforms=[platform],
            backend=None,
            axis_context=sharding_impls.SPMDAxisContext(mesh, frozenset([DEVICES])),  # type: ignore[arg-type]
            donated_args=[False] * len(operands),
            lowering_parameters=mlir.LoweringParameters(hoist_constants_as_args=False),
            **({} if release(jax.__version__) < (0, 11) else {"out_avals": jaxpr.out_avals}),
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
    _register()
    context.module_context.add_keepalive(_partitioners.setdefault(key.encode(), partitioner))
    types = [mlir.aval_to_ir_type(context.module_context, aval) for aval in context.avals_out]
    call = mlir.custom_call(
        TARGET_NAME,
        result_types=types,
        operands=operands,
        backend_config=key,
        has_side_effect=has_side_effect,
    )
    if config.use_shardy_partitioner.value and operands and types:
        call.attributes["sdy.sharding_rule"] = _rule(factors, [x.type for x in operands], types)
    return call.results


def _rule(factors: Sequence[Sequence[str | None]], operands: list[Any], results: list[Any]) -> Any:
    named = [
        rules.ArrayMapping(*(name or f"whole_{i}_{dim}" for dim, name in enumerate(names)))
        for i, names in enumerate(factors)
    ]
    rule = rules.SdyShardingRule(tuple(named[: len(operands)]), tuple(named[len(operands) :]))
    return rules.sdy_sharding_rule_to_mlir(rule, operands, results)


@functools.cache
def _register() -> None:
    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        TARGET_NAME,
        lambda sharding, shape, key: sharding,
        _partition,
        _infer,
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    xla_bridge.register_plugin_callbacks(register)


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
    return HloSharding.tuple_sharding(shape, results) if shape.is_tuple() else results[0]
