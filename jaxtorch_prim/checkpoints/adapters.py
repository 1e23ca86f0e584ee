"""How a checkpoint's tensors reach a model that has a PEFT adapter."""

import importlib
import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from jaxtorch_prim.checkpoints.sources import Source
from jaxtorch_prim.checkpoints.torch_rules import Match, run_loader
from jaxtorch_prim.errors import InvalidValueError

# What PEFT's wrapper puts before each name.
PREFIX = "base_model.model."
# LoRA's named initialisations that leave the base alone. Others, such as PiSSA, subtract from it.
_KEEP_THE_BASE = "gaussian", "eva", "orthogonal", "mica", "nora"


def configs(model: Any) -> Mapping[str, Any]:
    """Returns the configuration of each of a model's adapters, by name."""
    return getattr(model, "peft_config", None) or {}


def name_in_base(name: str) -> str:
    """PEFT moves a layer that it adapts, or copies to train, one level down."""
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", name)


def saved_by_peft(model: Any, keys: Collection[str]) -> list[str]:
    """Returns the keys of an adapter's own file. Unlike a state dict's, they name no adapter."""
    found = [key for key in keys if key.startswith(PREFIX)] if configs(model) else []
    if not found or any(word in configs(model) for key in found for word in key.split(".")[-3:]):
        return []
    # Weights that the layers share, such as VeRA's, lie one level above the model.
    return [key for key in keys if key.startswith("base_model.")]


def as_peft_loads(module: nn.Module, model: Any, tensors: Mapping[str, Source]) -> Match:
    # With several adapters, nothing says which of them the file is for.
    adapter = next(iter(configs(model))) if len(configs(model)) == 1 else "default"
    load = importlib.import_module("peft").set_peft_model_state_dict
    if module is model:
        tensors = {key.removeprefix(PREFIX): source for key, source in tensors.items()}
    return run_loader(module, tensors, lambda copy, state: load(copy, state, adapter))


def check_base_is_unchanged(model: Any) -> None:
    for name, config in configs(model).items():
        how = getattr(config, "init_lora_weights", True)
        if isinstance(how, str) and how.lower() not in _KEEP_THE_BASE:
            raise InvalidValueError(
                f"The adapter '{name}' has init_lora_weights={how!r}, which changes the base "
                "model's weights, and this checkpoint would overwrite them. Load the base with "
                "from_pretrained before you add the adapter, and pass no checkpoint for it."
            )
