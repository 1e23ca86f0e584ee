"""The loading rules of transformers and diffusers, which neither library documents.

Neither is imported until a module of its own is met.
"""

import copy
import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn


def is_transformers_model(module: object) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(library, "PreTrainedModel", ()))


def is_diffusers_model(module: object) -> bool:
    library = sys.modules.get("diffusers.models.modeling_utils")
    return isinstance(module, getattr(library, "ModelMixin", ()))


def ignored_keys(model: nn.Module, which: str) -> list[str]:
    """Returns patterns for the names that may be `"missing"`, or may be `"unexpected"`."""
    lists = (getattr(part, f"_keys_to_ignore_on_load_{which}", None) for part in model.modules())
    return [pattern for patterns in lists for pattern in patterns or ()]


def initialise(model: Any, part: nn.Module) -> None:
    """Gives a part of a transformers model the values that it has when no checkpoint holds it."""
    model._init_weights(part)


def rename_for_diffusers(model: Any, state: dict[str, torch.Tensor]) -> None:
    model._fix_state_dict_keys_on_load(state)


class Conversions:
    """How transformers turns a checkpoint's tensors into a model's weights."""

    def __init__(self, model: Any, expected: Mapping[str, torch.Tensor]) -> None:
        try:
            self._library: Any = importlib.import_module("transformers.core_model_loading")
            mappings = importlib.import_module("transformers.conversion_mapping")
        except ModuleNotFoundError as error:
            raise ImportError(
                "Reading a checkpoint for a transformers model needs version 5 of that library. "
                "Run `pip install --upgrade transformers`."
            ) from error
        self._model, self._expected = model, expected
        rules = mappings.get_model_conversion_mapping(model)
        self._renamings = [x for x in rules if isinstance(x, self._library.WeightRenaming)]
        self._converters = [x for x in rules if isinstance(x, self._library.WeightConverter)]

    def in_order(self, keys: Iterable[str]) -> list[str]:
        """Some renamings depend on the keys before, and experts are stacked in this order."""
        return sorted(keys, key=self._library.dot_natural_key)

    def target(self, key: str) -> tuple[str, str | None]:
        """Returns the model's name for a key, and the pattern of the converter that it needs."""
        rename, context = self._library.rename_source_key, self._model.base_model_prefix
        name, pattern = rename(key, self._renamings, self._converters, context, self._expected)
        if name not in self._expected and key in self._expected:
            return rename(key, [], [], context, self._expected)
        return name, pattern

    def convert(
        self, name: str, inputs: Mapping[str, str], tensor_of: Callable[[str], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """`inputs` has the pattern of each key whose target is `name`. Returns some weights."""
        first = next(iter(inputs.values()))
        rule = next(x for x in reversed(self._converters) if first in x.source_patterns)
        rule = copy.deepcopy(rule)
        for key, pattern in inputs.items():
            rule.add_tensor(name, key, pattern, tensor_of(key))
        made = rule.convert(name, model=self._model, config=self._model.config)
        return {n: value[0] if isinstance(value, list) else value for n, value in made.items()}
