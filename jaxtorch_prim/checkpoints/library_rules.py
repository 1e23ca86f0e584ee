"""Which of a checkpoint's tensors `from_pretrained` would put into each weight of a model."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat import hugging_face
from jaxtorch_prim.checkpoints import adapters
from jaxtorch_prim.checkpoints.deferred import Deferred, source_of
from jaxtorch_prim.checkpoints.files import Contents
from jaxtorch_prim.checkpoints.sources import Source, cast
from jaxtorch_prim.checkpoints.torch_rules import Match, by_name
from jaxtorch_prim.errors import InvalidValueError
from jaxtorch_prim.modules import weights


def library_model(module: nn.Module) -> Any:
    """Returns the transformers or diffusers model that a module is, or adapts. Otherwise None."""
    is_adapter = hasattr(type(module), "get_base_model") and hasattr(module, "peft_config")
    model = module.get_base_model() if is_adapter else module  # type: ignore[operator]
    is_known = hugging_face.is_transformers_model(model) or hugging_face.is_diffusers_model(model)
    return model if is_known else None


def file_names(model: Any) -> tuple[str | None, Sequence[str]]:
    """Returns the main file that the model's configuration names, and any others."""
    config = getattr(model, "config", None)
    return getattr(config, "transformers_weights", None), getattr(type(config), "extra_files", ())


def as_library_loads(module: nn.Module, model: Any, contents: Contents) -> Match:
    places = weights.places(module)
    prefix = next(f"{path}." if path else "" for path, x in module.named_modules() if x is model)
    has_adapter = bool(adapters.configs(model))
    if hugging_face.is_transformers_model(model) and contents.add_adapter() and not has_adapter:
        raise InvalidValueError(
            f"{contents.path} has an adapter beside the model's weights, which from_pretrained "
            "would apply, and the module has none. Add it with peft.get_peft_model. For the base "
            "model alone, pass its file of weights or its index."
        )
    # The module's names, by the name that the model has for them when it has no adapter.
    names: dict[str, list[str]] = {}
    for name, place in places.items():
        if place.is_saved:
            inner = name.removeprefix(prefix)
            for key in {inner, adapters.name_in_base(inner) if has_adapter else inner}:
                names.setdefault(key, []).append(name)
    of_adapter = {x: contents.tensors[x] for x in adapters.saved_by_peft(model, contents.tensors)}
    tensors: dict[str, Source] = {}
    for key, source in contents.tensors.items():
        if key not in of_adapter:
            is_wrapped = has_adapter and key not in names
            tensors[key.removeprefix(adapters.PREFIX) if is_wrapped else key] = source
    if hugging_face.is_transformers_model(model):
        expected = {inner: places[outer[0]].tensor for inner, outer in names.items()}
        tensors = _converted(model, expected, tensors)
    else:
        state: dict[str, torch.Tensor] = {key: Deferred.of(x) for key, x in tensors.items()}
        hugging_face.rename_for_diffusers(model, state)
        tensors = {key: source_of(tensor) for key, tensor in state.items()}
    # A name that is the module's own comes last, and so wins.
    keys = sorted(tensors, key=lambda key: prefix + key in places)
    found = {name: tensors[key] for key in keys for name in names.get(key, ())}
    if any(key in names and prefix + key not in places for key in keys):
        adapters.check_base_is_unchanged(model)
    adapted = adapters.as_peft_loads(module, model, of_adapter) if of_adapter else Match({}, [], [])
    found |= adapted.found
    optional = [*hugging_face.ignored_keys(model, "missing"), r"(^|\.)num_batches_tracked$"]
    missing = by_name(places, found).missing
    missing = [name for name in missing if not _matches(optional, name.removeprefix(prefix))]
    obsolete = hugging_face.ignored_keys(model, "unexpected")
    # Older checkpoints hold buffers that are now computed, and not always in the same layer.
    ends = {".".join(name.split(".")[-2:]) for name, x in places.items() if not x.is_saved}
    obsolete += (rf"(^|\.){re.escape(end)}$" for end in ends)
    unexpected = [key for key in tensors if key not in names and not _matches(obsolete, key)]
    return Match(found, missing, [*unexpected, *adapted.unexpected], frozenset(unexpected))


def _matches(patterns: Sequence[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _converted(
    model: Any, expected: Mapping[str, torch.Tensor], tensors: Mapping[str, Source]
) -> dict[str, Source]:
    """Returns the tensors under the model's names, merged and split as its rules say."""
    rules = hugging_face.Conversions(model, expected)
    found: dict[str, Source] = {}
    groups: dict[str, dict[str, str]] = {}
    for key in rules.in_order(tensors):
        name, pattern = rules.target(key)
        if name not in expected:
            found[key] = tensors[key]
        elif pattern is None:
            found.setdefault(name, tensors[key])
        else:
            groups.setdefault(name, {})[key] = pattern
    for name, inputs in groups.items():

        def tensor_of(key: str, dtype: torch.dtype = expected[name].dtype) -> torch.Tensor:
            # The library casts first. A quantised tensor keeps its dtype, so that it is refused.
            source = tensors[key]
            is_plain = source.dtype.is_floating_point and source.dtype.itemsize > 1
            return Deferred.of(cast(source, dtype) if is_plain else source)

        made = rules.convert(name, inputs, tensor_of)
        found |= {target: source_of(tensor) for target, tensor in made.items()}
    return found
