"""Several modules that run the same code, and differ only in their weights."""

import types
from collections.abc import Iterable

from torch import nn

from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.alike import Outline
from jaxtorch_prim.objects.comparing import first_difference


class Stack(tuple[nn.Module, ...]):
    """The first module's code stands for all, so whatever else tells them apart is an error."""

    def __new__(cls, modules: Iterable[nn.Module]) -> "Stack":
        self = super().__new__(cls, modules if isinstance(modules, Iterable) else ())
        if not self or not all(isinstance(module, nn.Module) for module in self):
            raise InvalidTypeError(
                "TorchModule.stack needs a non-empty sequence of nn.Module instances."
            )
        tensors = {id(slot.tensor) for slot in weights.slots(self[0])}
        for position, module in enumerate(self[1:], 1):
            _check_alike(self[0], module, position)
            slots = list(weights.slots(module))
            for slot in slots:
                if id(slot.tensor) in tensors and slot.kind == weights.PARAMETER:
                    raise InvalidValueError(
                        f"Module {position} shares '{slot.name}' with an earlier one, and a stack "
                        "would untie them. Wrap the modules together, as one TorchModule."
                    )
            tensors.update(id(slot.tensor) for slot in slots)
        return self


def _check_alike(first: nn.Module, other: nn.Module, position: int) -> None:
    ours, theirs = Outline(first), Outline(other)
    attributes = (difference for _, _, difference in ours.other_attributes(theirs))
    found = ours.other_structure(theirs) or next(attributes, None)
    on_weights = (difference for _, difference in ours.other_weight_attributes(theirs))
    found = found or next(on_weights, None)
    found = found or first_difference(_trainable(first), _trainable(other))
    if found:
        a, b = found.shown()
        raise InvalidValueError(
            f"Stacked modules all run the first one's code, but '{found.path or 'type'}' is {a} in "
            f"module 0 and {b} in module {position}. Make it equal, keep it in a buffer, or wrap "
            "each module on its own."
        )


def _trainable(module: nn.Module) -> types.SimpleNamespace:
    flags = {f"{name}.requires_grad": x.requires_grad for name, x in module.named_parameters()}
    return types.SimpleNamespace(**flags)
