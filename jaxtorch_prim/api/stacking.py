"""Several modules that run the same code, and differ only in their weights."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.frontend import weights

_PLAIN = (bool, int, float, complex, str, type(None))


class Stack(tuple[nn.Module, ...]):
    """The first module's code stands for all, so whatever else tells them apart is an error."""

    def __new__(cls, modules: Iterable[nn.Module]) -> "Stack":
        self = super().__new__(cls, modules if isinstance(modules, Iterable) else ())
        if not self or not all(isinstance(module, nn.Module) for module in self):
            raise InvalidTypeError(
                "TorchModule.stack needs a non-empty sequence of nn.Module instances."
            )
        first = _settings(self[0])
        tensors = {id(slot.tensor) for slot in weights.slots(self[0])}
        for position, module in enumerate(self[1:], 1):
            _check_same(first, _settings(module), position)
            slots = list(weights.slots(module))
            for slot in slots:
                if id(slot.tensor) in tensors and slot.kind == weights.PARAMETER:
                    raise InvalidValueError(
                        f"Module {position} shares '{slot.name}' with an earlier one, and a stack "
                        "would untie them. Wrap the modules together, as one TorchModule."
                    )
            tensors.update(id(slot.tensor) for slot in slots)
        return self


def _settings(module: nn.Module) -> dict[str, Any]:
    """What can be compared of a module, besides its weights' values."""
    found: dict[str, Any] = {}
    for prefix, part in module.named_modules():
        found[f"{prefix}.type"] = type(part)
        for name, value in vars(part).items():
            if _is_plain(value) or isinstance(value, torch.Tensor):
                found[f"{prefix}.{name}"] = value
            elif callable(value):
                found[f"{prefix}.{name}"] = _described(value)
    for slot in weights.slots(module):
        tensor = slot.tensor
        found[slot.name] = slot.kind, tuple(tensor.shape), tensor.dtype, tensor.requires_grad
    return found


def _described(function: Any) -> Any:
    if not isinstance(function, functools.partial):
        return getattr(function, "__qualname__", type(function))
    bound = dict(enumerate(function.args)) | function.keywords
    return _described(function.func), {key: x for key, x in bound.items() if _is_plain(x)}


def _is_plain(value: Any) -> bool:
    # Not an OrderedDict: torch keeps its hooks in those, under numbers that are never equal.
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if isinstance(value, (tuple, list, set, frozenset)):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)


def _check_same(first: dict[str, Any], other: dict[str, Any], position: int) -> None:
    for name in first | other:
        a, b = first.get(name, "absent"), other.get(name, "absent")
        if not same_value(a, b):
            raise InvalidValueError(
                f"Stacked modules all run the first one's code, but '{name.lstrip('.')}' is {a} in "
                f"module 0 and {b} in module {position}. Make it equal, keep it in a buffer, or "
                "wrap each module on its own."
            )


def same_value(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return torch.equal(a, b.to(a.device))
    return type(a) is type(b) and a == b
