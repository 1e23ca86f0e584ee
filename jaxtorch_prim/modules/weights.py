"""A module's parameters and buffers, by torch's names."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxtorch_prim._compat.jax_internals import CONCRETE_TYPES
from jaxtorch_prim._compat.torch_modules import buffer_table, is_persistent, parameter_table
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.exchange.operands import is_array
from jaxtorch_prim.pytrees.wrapped_tensors import is_wrapper

PARAMETER, BUFFER = "parameter", "buffer"

# For each name that `scan_layers=` stacks, the names in the layers.
Stacks = Mapping[str, Sequence[str]]


class Slot(NamedTuple):
    """One place where a module holds a tensor. A tied weight has several, under one name."""

    kind: str
    name: str
    table: Any
    attribute: str
    tensor: torch.Tensor


class Place(NamedTuple):
    """One name of a weight, as a state dict has it."""

    tensor: torch.Tensor
    # False for a buffer that is not persistent.
    is_saved: bool
    # All the names of the same tensor.
    aliases: list[str]


def is_training(module: nn.Module) -> bool:
    """A frozen TorchScript module has lost its flag."""
    return getattr(module, "training", False)


def training_flags(module: nn.Module) -> dict[str, bool]:
    return {name: is_training(part) for name, part in module.named_modules()}


def set_mode(module: nn.Module, mode: dict[str, bool] | bool) -> None:
    """`mode` has each submodule's `training`, or is the argument for `train`."""
    if isinstance(mode, bool):
        module.train(mode)
        return
    for name, part in module.named_modules():
        if name in mode and is_training(part) != mode[name]:
            part.training = mode[name]


def slots(module: nn.Module) -> Iterator[Slot]:
    names: dict[int, str] = {}
    for kind, table_of in ((PARAMETER, parameter_table), (BUFFER, buffer_table)):
        for prefix, owner in module.named_modules():
            table = table_of(owner)
            for attribute, tensor in table.items():
                if tensor is not None:
                    name = names.setdefault(id(tensor), f"{prefix}.{attribute}".removeprefix("."))
                    yield Slot(kind, name, table, attribute, tensor)


def places(module: nn.Module) -> dict[str, Place]:
    """Lists a tied weight under each of its names. No hook can rename them, as in `state_dict`."""
    found: dict[str, Place] = {}
    aliases: dict[int, list[str]] = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (*parameter_table(owner).items(), *buffer_table(owner).items()):
            if tensor is not None:
                name = f"{prefix}.{attribute}" if prefix else attribute
                names = aliases.setdefault(id(tensor), [])
                names.append(name)
                found[name] = Place(tensor, is_persistent(owner, attribute), names)
    return found


def named(module: nn.Module, kind: str) -> dict[str, torch.Tensor]:
    """The weights that can be arrays. A tensor subclass stays in its module, frozen."""
    found = {s.name: s.tensor for s in slots(module) if s.kind == kind and not is_wrapper(s.tensor)}
    for name, tensor in found.items():
        if nn.parameter.is_lazy(tensor):
            raise InvalidValueError(
                f"The {kind} '{name}' has no values yet. Call a lazy module once in torch before "
                "wrapping it."
            )
    return found


def named_with_stacks(module: nn.Module, kind: str, stacks: Stacks) -> dict[str, torch.Tensor]:
    """As `named`, and with a meta tensor under each stacked name."""
    own = named(module, kind)
    for name, rows in stacks.items():
        if (row := own.get(rows[0])) is not None:
            own[name] = torch.empty(len(rows), *row.shape, dtype=row.dtype, device="meta")
    return own


def check_mapping(values: Any, kind: str, function: str) -> None:
    if type(values) is dict and CONCRETE_TYPES.issuperset(map(type, values.values())):
        return
    if not isinstance(values, Mapping):
        source = "f.params()" if kind == PARAMETER else "f.buffers()"
        found = f"a {type(values).__name__}."
        if is_array(values):
            without = "f(x)" if kind == PARAMETER else "f.apply(params, x)"
            found = f"an array. To use the module's own {kind}s, call {without}."
        raise InvalidTypeError(
            f"'{function}' takes its {kind}s as a dict from names to arrays, like {source}, and "
            f"got {found}"
        )
    # One value stands for each type, since this runs on every call.
    samples = dict(zip(map(type, values.values()), values.items(), strict=True))
    for name, value in samples.values():
        if isinstance(value, Mapping):
            raise InvalidTypeError(
                f"'{function}': the {kind} {name!r} is a {type(value).__name__}, not an array. "
                "The dict is flat, with torch's dotted names. Pass the inner dict, or flatten it."
            )
        if not is_array(value):
            raise InvalidTypeError(
                f"'{function}': the {kind} {name!r} is a {type(value).__name__}, not an array. "
                "The dict is flat, and a name that is left out keeps the module's value."
            )


def check_against(
    module: nn.Module,
    kind: str,
    values: Mapping[str, Any],
    function: str,
    stacks: Stacks | None = None,
    *,
    or_buffers: bool = False,
) -> None:
    """`values` are anything with a shape and a dtype. `stacks` has the rows of stacked names."""
    own = named_with_stacks(module, kind, stacks or {})
    if or_buffers and not values.keys() <= own.keys():
        own |= named(module, BUFFER)
    for name, value in values.items():
        if name not in own:
            advice = _advice_on_name(module, kind, name, own)
            raise InvalidValueError(f"'{function}' has no {kind} named {name!r}. {advice}")
        tensor = own[name]
        if tuple(value.shape) != tuple(tensor.shape):
            raise InvalidValueError(
                f"'{function}': the {kind} {name!r} has shape {tuple(value.shape)}, but the "
                f"module's has shape {tuple(tensor.shape)}."
                + _advice_on_shape(tuple(value.shape), tuple(tensor.shape))
            )
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        is_complex = "complex" in str(value.dtype)
        if (is_complex or "float" in str(value.dtype), is_complex) != (
            is_inexact,
            tensor.is_complex(),
        ):
            raise InvalidTypeError(
                f"'{function}': the {kind} {name!r} has dtype {value.dtype}, but the module's has "
                f"{tensor.dtype}. Convert it with .astype()."
            )


def _advice_on_name(module: nn.Module, kind: str, name: str, own: Iterable[str]) -> str:
    if (place := places(module).get(name)) is not None:
        slot = next(slot for slot in slots(module) if slot.tensor is place.tensor)
        if is_wrapper(slot.tensor):
            return "It is a tensor subclass, which stays in the module. Leave it out."
        if slot.kind != kind:
            return (
                f"It is a {slot.kind}. f.apply_stateful takes the parameters and then the buffers, "
                "as f.params() and f.buffers() give them."
            )
        return f"It is tied to {slot.name!r}. Pass it under that name alone."
    close = difflib.get_close_matches(str(name), own, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}The names are those of f.params() and f.buffers()."


def _advice_on_shape(found: tuple[int, ...], own: tuple[int, ...]) -> str:
    if len(found) > len(own) and found[len(found) - len(own) :] == own:
        return " To map over weights, use jax.vmap."
    if len(found) > 1 and sorted(found) == sorted(own):
        return " Transpose it: torch orders a weight's axes as (out, in, ...)."
    return " Wrap a module that is built with those sizes."
