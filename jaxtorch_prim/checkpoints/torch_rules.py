"""Which of a checkpoint's tensors `load_state_dict` would put into each weight of a module."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modules import customises_loading
from jaxtorch_prim._compat.torch_tensors import mark_as_parameter
from jaxtorch_prim.checkpoints.deferred import Deferred, assigned_source
from jaxtorch_prim.checkpoints.files import Contents
from jaxtorch_prim.checkpoints.scratch import scratch_copy
from jaxtorch_prim.checkpoints.sources import Computed, InMemory, Source
from jaxtorch_prim.errors import InvalidValueError
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import values_of
from jaxtorch_prim.pytrees.wrapped_tensors import is_wrapper


class Match(NamedTuple):
    """The outcome of a set of loading rules. A tied weight counts under each of its names."""

    found: dict[str, Source]
    # The module's names that the checkpoint should have had.
    missing: list[str]
    # The checkpoint's names that have no place in the module.
    unexpected: list[str]
    # Those of `unexpected` that the rules do not count as an error.
    tolerated: frozenset[str] = frozenset()


def by_name(places: Mapping[str, weights.Place], tensors: Mapping[str, Source]) -> Match:
    found = {name: source for name, source in tensors.items() if name in places}
    missing = [name for name, place in places.items() if place.is_saved and name not in found]
    return Match(found, missing, [name for name in tensors if name not in places])


def as_torch_loads(module: nn.Module, contents: Contents) -> Match:
    places = weights.places(module)
    if not any(map(customises_loading, module.modules())):
        match = by_name(places, contents.tensors)
        return match._replace(unexpected=[*match.unexpected, *contents.objects])
    # A tensor subclass stays as it is, and `load_state_dict` has no place for an unsaved buffer.
    apart = {n for n, place in places.items() if is_wrapper(place.tensor) or not place.is_saved}
    state = {n: Deferred.of(source) for n, source in contents.tensors.items() if n not in apart}
    own = {id(place.tensor): _own_values(name, place.tensor) for name, place in places.items()}
    copy = scratch_copy(module, lambda tensor: _stand_in(tensor, own[id(tensor)]))
    report = _load(copy, contents.as_state_dict(state))
    after = {name: assigned_source(x.tensor) for name, x in weights.places(copy).items()}
    found = {name: contents.tensors[name] for name in apart if name in contents.tensors}
    for name, place in places.items():
        if after.get(name, own[id(place.tensor)]) is not own[id(place.tensor)]:
            found.setdefault(name, after[name])
    # Torch lets the last of a tied weight's values win. Keeping each lets them be compared.
    for name in found:
        if name in contents.tensors and found[name] in _tied_values(name, places, contents):
            found[name] = contents.tensors[name]
    if report is None:
        return Match(found, by_name(places, found).missing, [])
    missing = [name for name in report.missing_keys if name not in found]
    return Match(found, missing, list(report.unexpected_keys))


def _tied_values(name: str, places: Mapping[str, weights.Place], contents: Contents) -> list[Any]:
    return [contents.tensors.get(alias) for alias in places[name].aliases if alias != name]


def _own_values(name: str, tensor: torch.Tensor) -> Source:
    def refuse() -> torch.Tensor:
        raise InvalidValueError(
            f"The module's code for loading needs the present values of '{name}', which is on the "
            "meta device. Build the layer that owns it on a real device."
        )

    if values_of(tensor).is_meta:
        return Computed(refuse, tuple(tensor.shape), tensor.dtype)
    return InMemory(values_of(tensor))


def _stand_in(tensor: torch.Tensor, source: Source) -> torch.Tensor:
    made = Deferred.of(source)
    if isinstance(tensor, nn.Parameter):
        mark_as_parameter(made)
    return made


def _load(copy: nn.Module, state: dict[str, Any]) -> Any:
    """Returns torch's lists of names, unless the module's own `load_state_dict` drops them."""
    takes = inspect.signature(copy.load_state_dict).parameters.values()
    takes_strict = any(x.name == "strict" or x.kind == x.VAR_KEYWORD for x in takes)
    with torch.no_grad():
        report = copy.load_state_dict(state, **({"strict": False} if takes_strict else {}))
    return report if hasattr(report, "missing_keys") else None
