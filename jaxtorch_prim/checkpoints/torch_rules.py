"""Which of a checkpoint's tensors `load_state_dict` would put into each weight of a module."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modules import MODULE_TABLES, customises_loading
from jaxtorch_prim._compat.torch_tensors import mark_as_parameter
from jaxtorch_prim.checkpoints.deferred import Deferred, assigned_source, source_of
from jaxtorch_prim.checkpoints.files import Contents
from jaxtorch_prim.checkpoints.scratch import scratch_copy
from jaxtorch_prim.checkpoints.sources import Computed, InMemory, Source, read
from jaxtorch_prim.errors import InvalidValueError
from jaxtorch_prim.ir.trees import map_leaves
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import values_of
from jaxtorch_prim.objects.comparing import first_difference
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

    def load(copy: nn.Module, state: dict[str, Any]) -> Any:
        before = {path: dict(vars(part)) for path, part in copy.named_modules()}
        report = _load(copy, contents.as_state_dict(state))
        if lost := _changed_beside_weights(module, copy, before):
            raise InvalidValueError(
                f"Loading {contents.path} would change {lost}, which is no weight, and checkpoint= "
                "never changes the module. Give the module that value first, as its "
                "load_state_dict does."
            )
        return report

    return run_loader(module, contents.tensors, load)


def run_loader(
    module: nn.Module,
    tensors: Mapping[str, Source],
    load: Callable[[nn.Module, dict[str, Any]], Any],
) -> Match:
    """Runs `load(copy, state_dict)` with no values read, and sees what each weight was given."""
    places = weights.places(module)
    # A tensor subclass stays as it is, and `load_state_dict` has no place for an unsaved buffer.
    apart = {n for n, place in places.items() if is_wrapper(place.tensor) or not place.is_saved}
    state = {n: Deferred.of(source) for n, source in tensors.items() if n not in apart}
    own = {id(place.tensor): _own_values(name, place.tensor) for name, place in places.items()}
    copy = scratch_copy(module, lambda tensor: _stand_in(tensor, own[id(tensor)]))
    report = load(copy, state)
    after = {name: assigned_source(x.tensor) for name, x in weights.places(copy).items()}
    found = {name: tensors[name] for name in apart if name in tensors}
    for name, place in places.items():
        if after.get(name, own[id(place.tensor)]) is not own[id(place.tensor)]:
            found.setdefault(name, after[name])
    # Torch lets the last of a tied weight's values win. Keeping each lets them be compared.
    for name in found:
        tied = [tensors.get(alias) for alias in places[name].aliases if alias != name]
        if name in tensors and found[name] in tied:
            found[name] = tensors[name]
    if report is None:
        return Match(found, by_name(places, found).missing, [])
    missing = [name for name in report.missing_keys if name not in found]
    return Match(found, missing, list(report.unexpected_keys))


def _changed_beside_weights(
    module: nn.Module, copy: nn.Module, before: Mapping[str, Mapping[str, Any]]
) -> str | None:
    """Names extra state or an attribute that loading has changed, in the copy alone."""
    originals = dict(module.named_modules())
    for path, part in copy.named_modules():
        if path not in originals:
            continue
        where = f"'{path}'" if path else "the module"
        has_extra = type(part).get_extra_state is not nn.Module.get_extra_state
        if has_extra and _differ(originals[path].get_extra_state(), part.get_extra_state()):
            return f"the extra state of {where}"
        for name, value in vars(part).items():
            old = before[path].get(name)
            # Hooks often empty a cache, which takes nothing from the checkpoint.
            is_emptied = value is None or (isinstance(value, (dict, list)) and not value)
            is_set = value is not old and name not in MODULE_TABLES and not is_emptied
            if is_set and _differ(old, value):
                return f"the attribute '{name}' of {where}"
    return None


def _differ(first: Any, second: Any) -> bool:
    def plain(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Deferred):
            return read(source_of(tensor))
        return tensor if tensor.is_meta else tensor.detach().cpu()

    return first_difference(*map_leaves(plain, (first, second), torch.Tensor)) is not None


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
