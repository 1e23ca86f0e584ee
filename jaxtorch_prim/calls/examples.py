"""Real values for a call's trial run: the call's own arrays, `example_args` and the weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from torch import nn

from jaxtorch_prim.checkpoints.loading import as_tensor
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.modules import weights
from jaxtorch_prim.programs.origin import CallLayout
from jaxtorch_prim.pytrees.skeleton import Path
from jaxtorch_prim.tracing.trial import Example

# Gives one axis of a tensor another size.
_Resize = Callable[[torch.Tensor, int, int], torch.Tensor]


class Examples:
    """Nothing is copied until a trial asks for it, so code that traces waits for no array."""

    def __init__(
        self,
        module: nn.Module | None,
        layout: CallLayout,
        inputs: Sequence[Spec],
        arrays: Mapping[Path, Any],
        given: Mapping[Path, Any],
    ) -> None:
        """`arrays` are the call's operands, and `given` the arrays in `example_args`."""
        self._module, self._layout, self._inputs = module, layout, inputs
        # Processes hold different values, and must all trace the same program.
        self._arrays = [*arrays.values()] if jax.process_count() == 1 else []
        found = [given.get(path) for path in arrays]
        pairs = [(x, spec) for x, spec in zip(found, inputs, strict=True) if x is not None]
        self._is_resized = any(tuple(x.shape) != spec.shape for x, spec in pairs)
        can_resize = all(_can_resize(x.shape, spec.shape) for x, spec in pairs)
        self.were_given = bool(given)
        self._given = found if given and can_resize else []

    def forget_arrays(self) -> None:
        """Lets go of the call's own arrays, which may be large, donated or tracers."""
        self._arrays = []

    def has_arguments(self) -> bool:
        """Whether there is a real value for every argument."""
        first, given = self._layout.first_argument, [] if self._is_resized else self._given
        return any(all(x is not None for x in found[first:]) for found in self._sets(given))

    def advice(self, name: str) -> str:
        """Says which arguments a trial runs on first. Empty if those are the call's own."""
        first = self._layout.first_argument
        if self._arrays and all(_concrete(x) is not None for x in self._arrays[first:]):
            return ""
        if not self.were_given:
            source = "made-up values, since a JAX transformation has none yet"
            cure = "give make_primitive example_args=, best of this call's shapes, or out_shapes="
        elif not self._given or any(x is None for x in self._given[first:]):
            source = "made-up values, since example_args does not match this call's arrays"
            cure = "pass each array by position, with as many axes as its example, or out_shapes="
        elif self._is_resized:
            source = "example_args, resized to this call's shapes"
            cure = "give examples of this call's shapes, or out_shapes="
        else:
            source, cure = "example_args", "correct those"
        return (
            f"This was raised while jaxtorch_prim ran '{name}' once, to find the shapes of its "
            f"results. That run was on {source}. If the values are the cause, {cure}."
        )

    def __call__(self) -> list[Example]:
        with jax.transfer_guard("allow"):
            sets = [self._tensors(found, _stretched) for found in self._sets(self._given)]
            if self._is_resized and self._given:
                sets.append(self._tensors(self._sets(self._given)[-1], _repeated))
                # For code that rejects both, the module's own weights are still real.
                sets += (self._tensors(found, _repeated) for found in self._sets([])[-1:])
        return sets

    def _tensors(self, found: Sequence[Any], resize: _Resize) -> Example:
        tensors = []
        for array, spec in zip(found, self._inputs, strict=True):
            tensor = None if array is None else as_tensor(array, "An example")
            for axis, size in enumerate(spec.shape):
                if tensor is not None and tensor.shape[axis] != size:
                    tensor = resize(tensor.detach(), axis, size)
            tensors.append(tensor)
        return tensors

    def _sets(self, given: Sequence[Any]) -> list[list[Any]]:
        """The likeliest values come first. Each set takes what it lacks from the next."""
        slots = () if self._module is None else weights.slots(self._module)
        own = {slot.name: slot.tensor for slot in slots if not slot.tensor.is_meta}
        base = [own.get(name) for name in self._layout.weight_names]
        base = [x if _fits(x, spec) else None for x, spec in zip(base, self._inputs, strict=False)]
        base += [None] * (len(self._inputs) - len(base))
        sets = [base] if any(x is not None for x in base) and not given else []
        for source in (given, [*map(_concrete, self._arrays)]):
            if any(x is not None for x in source):
                base = [old if new is None else new for old, new in zip(base, source, strict=True)]
                sets.insert(0, base)
        return sets


def _can_resize(old: Sequence[int], new: Sequence[int]) -> bool:
    return len(old) == len(new) and all(a > 0 or b == 0 for a, b in zip(old, new, strict=True))


def _stretched(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Keeps each end once, as a sequence needs its start and end tokens, and keeps the order.

    Floats are interpolated, so that points which were distinct stay so.
    """
    last = tensor.shape[axis] - 1
    places = torch.linspace(0, last, size, dtype=torch.float64, device=tensor.device)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        nearest = places.round().long()
        if last >= 2:
            nearest[1:-1].clamp_(1, last - 1)
        return tensor.index_select(axis, nearest)
    below, above = (tensor.index_select(axis, i.long()) for i in (places.floor(), places.ceil()))
    shares = places.frac().view(-1, *[1] * (tensor.ndim - 1 - axis)).to(tensor.dtype)
    # An additive mask holds infinities, between which there is nothing.
    return torch.where(below.isfinite() & above.isfinite(), below.lerp(above, shares), below)


def _repeated(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Cuts it short or starts it again, which keeps every entry valid, as a one-hot row must be."""
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def _fits(tensor: torch.Tensor | None, spec: Spec) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
    return is_plain and tensor is not None and tuple(tensor.shape) == spec.shape


def _concrete(array: Any) -> Any:
    """Under `grad` outside `jit`, a tracer still has a value."""
    return array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array
