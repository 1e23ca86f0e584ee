"""Finds the stretch of a list that one scan can run: some layers in a pattern that repeats."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.pytrees.skeleton import Branch, Path, Skeleton, StaticValue, static_nodes
from jaxtorch_prim.scan_layers.layer_lists import Difference, are_too_varied
from jaxtorch_prim.scan_layers.one_layer import argument_name


class Origin(NamedTuple):
    """Where a tensor that a layer gets comes from."""

    # True for a result of the layer before. Any other tensor is *fixed*: the model's code made it.
    is_result: bool
    # Its place among that layer's results, or among the segment's fixed tensors.
    number: int


class Signature(NamedTuple):
    """How the model calls one layer. Numbers count from the start of its segment."""

    # Equal for calls whose arguments differ only in their tensors.
    form: int
    origins: tuple[Origin, ...]
    dtypes: tuple[torch.dtype, ...]
    # The device types that autocast is on for, with their dtypes.
    autocast: tuple[tuple[str, torch.dtype], ...]
    # Whether grad mode is not what it was for the segment's first layer.
    changes_grad_mode: bool
    # Each part's `training`, which the model may have set just before the call.
    flags: tuple[bool, ...]


class Label(NamedTuple):
    """Layers with equal labels can run the same trace."""

    group: int
    # For each attribute that the code reads, a number that stands for its value.
    attributes: tuple[int, ...]
    signature: Signature


class Form(NamedTuple):
    skeleton: Skeleton
    paths: tuple[Path, ...]


def longest_segment(labels: Sequence[Label], longest_period: int) -> tuple[int, int]:
    """Returns the period and the number of repeats that cover the most layers from the first on."""
    # A scan passes gradients from each of its layers to the next.
    ends = (i for i, label in enumerate(labels) if label.signature.changes_grad_mode)
    count, best = next(ends, len(labels)), (1, 1)
    for period in range(1, min(longest_period, count // 2) + 1):
        if _starts(labels[0], labels[period]):
            length = _repeating_length(labels[:count], period)
            if length >= 2 * period and length // period * period > best[0] * best[1]:
                best = period, length // period
    return best


def _repeating_length(labels: Sequence[Label], period: int) -> int:
    for position in range(period + 1, len(labels)):
        if labels[position] != labels[position - period]:
            return position
    return len(labels)


def _starts(first: Label, later: Label) -> bool:
    """Whether they are equal, except where the later layer gets results and the first cannot."""
    origins = later.signature.origins
    if first._replace(signature=first.signature._replace(origins=origins)) != later:
        return False
    pairs = zip(first.signature.origins, origins, strict=True)
    return all(theirs.is_result or ours == theirs for ours, theirs in pairs)


def check_variety(
    labels: Sequence[Label],
    forms: Sequence[Form],
    read: Sequence[Difference],
    path: str,
    positions: range,
) -> None:
    """Raises if hardly any two layers are alike, and names what tells the most of them apart."""
    later = set(labels[1:])
    distinct = len(later) + (not any(_starts(labels[0], label) for label in later))
    if not are_too_varied(distinct, positions.stop):
        return
    traits = [_traits(label, forms[label.signature.form], read) for label in labels]
    names = dict.fromkeys(name for found in traits for name in found)
    trait = max(names, key=lambda name: len({found.get(name) for found in traits}))
    if isinstance(trait, Difference):
        advice = "Make it equal, keep it in a buffer, or leave scan_layers out."
        if any(_has_cache(form.skeleton) for form in forms):
            advice += " If it is read only for the cache that the layers get, pass use_cache=False."
        raise UnsupportedCodeError(f"{trait.message}, and that code reads it. {advice}")
    values = [found.get(trait) for found in traits]
    others = [i for i, value in enumerate(values) if value != values[0]]
    odd = next((i for i in others if not getattr(values[i], "is_result", False)), others[0])
    if isinstance(trait, str):
        raise not_alike(path, f"it changes {trait} at layer {positions[odd]}")
    raise not_alike(
        path,
        f"{argument_name(trait)} of layer {positions[odd]} is neither what layer {positions[0]} "
        "got nor what the layer before it returned",
    )


def _has_cache(arguments: Skeleton) -> bool:
    """Whether an object in them is of a class such as `DynamicCache`, be it still empty or not."""
    if isinstance(arguments, StaticValue):
        return "Cache" in type(arguments.value).__name__
    if not isinstance(arguments, Branch):
        return False
    is_cache = "Cache" in getattr(arguments.kind, "__name__", "")
    return is_cache or any(map(_has_cache, arguments.children))


def _traits(label: Label, form: Form, read: Sequence[Difference]) -> Mapping[Any, Any]:
    signature = label.signature
    return {
        **dict(zip(read, label.attributes, strict=True)),
        **dict(static_nodes(form.skeleton, ("",))),
        **dict(zip(form.paths, signature.origins, strict=True)),
        "no_grad or autocast": (signature.autocast, signature.changes_grad_mode),
        "the train/eval mode": signature.flags,
        "the types of the arguments": (signature.form, signature.dtypes),
    }


def not_alike(path: str, fault: str) -> UnsupportedCodeError:
    return UnsupportedCodeError(
        f"scan_layers needs the code to call the layers of '{path}' in order, and alike, "
        f"but {fault}. Move any work between the layers into them, or leave scan_layers out."
    )
