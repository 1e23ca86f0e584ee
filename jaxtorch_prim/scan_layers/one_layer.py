"""The body of a scan over layers: one layer's code, on the weights of any that is like it."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.objects.instances import Bundle
from jaxtorch_prim.pytrees import structure
from jaxtorch_prim.pytrees.skeleton import Path, Skeleton, StaticValue, show, unflatten
from jaxtorch_prim.scan_layers.attribute_reads import refusing_reads
from jaxtorch_prim.scan_layers.handovers import version
from jaxtorch_prim.scan_layers.inner_values import Hooked, noting_calls
from jaxtorch_prim.scan_layers.layer_lists import Difference, layers_at
from jaxtorch_prim.scan_layers.side_channels import (
    plain_attributes,
    refusing_stores,
    tensor_ids,
    watch_arguments,
)
from jaxtorch_prim.tracing.locator import for_any_layer

_RULES = structure.Rules(structure.is_tensor_or_array)


def taken_apart(tree: Any) -> tuple[Skeleton, dict[Path, Any]]:
    leaves: dict[Path, Any] = {}
    return structure.flatten(tree, _RULES, ("",), leaves), leaves


def boxed(value: Any) -> StaticValue:
    """Takes a value through a call whole, where a tuple would be taken apart."""
    return StaticValue(value, ("",))


def dtypes_of(leaves: Mapping[Path, torch.Tensor]) -> tuple[torch.dtype, ...]:
    """With x64 off, JAX forgets whether an integer had 32 or 64 bits."""
    return tuple(tensor.dtype for tensor in leaves.values())


def in_dtypes(tensors: Iterable[torch.Tensor], dtypes: Iterable[torch.dtype]) -> list[torch.Tensor]:
    converted = []
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        if tensor.dtype != dtype and (dtype.is_floating_point or dtype.is_complex):
            raise UnsupportedCodeError(
                f"The scanned layers take or return {dtype}, which JAX would round. Call "
                "jax.config.update('jax_enable_x64', True)."
            )
        converted.append(tensor.to(dtype))
    return converted


class LayerCall(NamedTuple):
    """How the model calls its layers, without the tensors."""

    path: str
    # The layer whose code runs.
    position: int
    arguments: Skeleton
    dtypes: tuple[torch.dtype, ...]
    # The tensors that have gained a leading axis of size 1, which says that all shards share them.
    shared: tuple[int, ...]
    # The device types that autocast is on for, with their dtypes.
    autocast: tuple[tuple[str, torch.dtype], ...]
    # The attributes whose values may be right for this layer alone.
    differences: tuple[Difference, ...]
    # Each part's `training`, which the model may have set just before the call.
    flags: tuple[bool, ...]
    # The parts that have hooks, if the model needs the layer's inner values. Otherwise None.
    hooked: tuple[Hooked, ...] | None


def run_layer(module: nn.Module, call_box: StaticValue, *given: torch.Tensor) -> tuple[Any, Any]:
    """Returns a report and the result. The layer's own hooks have run with the model's code."""
    call: LayerCall = call_box.value
    layers = layers_at(module, call.path)
    layer = layers[call.position]
    tensors = in_dtypes((t[0] if i in call.shared else t for i, t in enumerate(given)), call.dtypes)
    args, kwargs = arguments = unflatten(call.arguments, iter(tensors))
    writes, before = [*map(version, tensors)], _attributes(layer)
    watch = watch_arguments(arguments)
    with contextlib.ExitStack() as stack:
        for part, flag in zip(layer.modules(), call.flags, strict=True):
            stack.callback(vars(part).update, training=part.training)
            part.training = flag
        for device_type, dtype in call.autocast:
            stack.enter_context(torch.autocast(device_type, dtype))
        stack.enter_context(refusing_stores(layers, call.position, call.path))
        seen = stack.enter_context(noting_calls(layer, call.hooked or ()))
        stack.enter_context(refusing_reads(layer, call.differences))
        stack.enter_context(for_any_layer(module, layer))
        result = layer.forward(*args, **kwargs)
        taken_apart((result, seen))  # To return a sealed number is to use it, and this does.
    if [*map(id, taken_apart(arguments)[1].values())] != [*map(id, tensors)]:
        raise UnsupportedCodeError(
            f"The layers of '{call.path}' store tensors in one of their arguments, which a scan "
            "cannot pass on. If that is a cache, pass use_cache=False. Otherwise return them."
        )
    for change in watch.restore():
        raise UnsupportedCodeError(
            f"The layers of '{call.path}' change {change.path}, which a scan cannot pass on. Have "
            "them return its new value as a tensor, or leave scan_layers out."
        )
    kept = tuple(key for key, ids in _attributes(layer).items() if before.get(key) != ids)
    inner = None
    if call.hooked is not None:
        inner = [vars(layer.get_submodule(part))[name] for part, name in kept], seen
    report = Bundle(
        dtypes=dtypes_of(taken_apart((result, inner))[1]),
        written=tuple(i for i, t in enumerate(tensors) if version(t) != writes[i]),
        kept=kept,
    )
    return report, Bundle(values=(result, inner))


def _attributes(layer: nn.Module) -> dict[tuple[str, str], list[int]]:
    """The tensors in each plain attribute, by id."""
    found = {
        (path, name): tensor_ids(value)
        for path, part in layer.named_modules()
        for name, value in plain_attributes(part).items()
    }
    return {key: ids for key, ids in found.items() if ids}


def argument_name(path: Path) -> str:
    return show((("args", "kwargs")[bool(path[1])], *path[2:]))
