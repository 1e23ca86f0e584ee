"""Tensors that stand in for values which a run does not have."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.guard.operator_guard import OperatorGuard
from jaxtorch_prim.ir.trees import leaves
from jaxtorch_prim.modules.weights import Slot

_DESCRIPTIONS = frozenset(
    {
        *("__len__", "__repr__", "__hash__", "size", "dim", "numel", "element_size", "stride"),
        *("is_floating_point", "is_complex", "is_inference", "is_contiguous", "get_device"),
        *("untyped_storage", "storage_offset", "is_conj", "is_neg"),
    }
)

# The values of meta weights that no checkpoint holds, or None where their library gives none.
# `checkpoints/unsaved.py` fills this.
COMPUTED = WeakIdKeyDictionary()


def values_of(weight: torch.Tensor) -> torch.Tensor:
    """Returns the weight itself, unless it is on the meta device and its values are known."""
    computed = COMPUTED.get(weight) if weight.is_meta else None
    return weight if computed is None else computed


class Absent(torch.Tensor):
    """Has a shape, a dtype and a device, and raises as soon as code computes with it."""

    error: Callable[[], Exception]

    @staticmethod
    def like(tensor: Any, device: torch.device, error: Callable[[], Exception]) -> "Absent":
        shape, dtype = tensor.shape, tensor.dtype
        with no_dispatch_modes():
            # Only C++ code that was handed the tensor itself could read this.
            fill = torch.nan if dtype.is_floating_point else 0
            made = (
                torch.full((), fill, dtype=dtype, device=device).expand(shape).as_subclass(Absent)
            )
        made.error = error
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "detach":  # As autograd does to what it saves.
            return args[0]
        if name in _DESCRIPTIONS or name == "__get__":
            result = super().__torch_function__(func, types, args, kwargs)
            if not isinstance(result, torch.Tensor):
                return result
        raise leaves((args, kwargs), Absent)[0].error()


def stand_ins(
    slots: Iterable[Slot], withheld: Collection[str], guard: OperatorGuard
) -> dict[str, Absent]:
    """For the weights that are on the meta device, or withheld for a scan."""
    found = {}
    error: Callable[[], Exception]
    for slot in slots:
        what = f"the {slot.kind} '{slot.name}'"
        if slot.name in withheld:
            error = functools.partial(UsesWithheld, what, slot.name)
            found[slot.name] = Absent.like(slot.tensor, guard.device, error)
        elif values_of(slot.tensor).is_meta:
            error = functools.partial(_not_given, what)
            found[slot.name] = Absent.like(slot.tensor, guard.device, error)
    return found


def _not_given(what: str) -> UnsupportedCodeError:
    return UnsupportedCodeError(
        f"The torch code needs {what}, which is on the meta device and was not given. Pass "
        "f.params(checkpoint=...) and f.buffers(checkpoint=...) to f.apply or f.apply_stateful. "
        "If no checkpoint holds it, build the layer that owns it on a real device."
    )


class UsesWithheld(UnsupportedCodeError):
    """Where it can, `scan_layers=` catches this, and gives the code that weight."""

    def __init__(self, what: str, name: str = "") -> None:
        super().__init__(outside_layers(f"uses {what}") if name else what)
        self.name = name


def outside_layers(what: str) -> str:
    return (
        f"The torch code {what} outside the layers that scan_layers runs. Have the layers return "
        "what it needs, or leave scan_layers out."
    )
