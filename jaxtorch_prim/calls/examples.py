"""Real values for a call's trial run: the call's own arrays, `example_args` and the weights."""

from collections.abc import Mapping, Sequence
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
        pairs = zip(found, inputs, strict=True)
        fits = all(x is None or tuple(x.shape) == spec.shape for x, spec in pairs)
        self._given = found if given and fits else []

    def forget_arrays(self) -> None:
        """Lets go of the call's own arrays, which may be large, donated or tracers."""
        self._arrays = []

    def has_arguments(self) -> bool:
        """Whether there is a real value for every argument."""
        first = self._layout.first_argument
        return any(all(x is not None for x in found[first:]) for found in self._sets())

    def __call__(self) -> list[Example]:
        with jax.transfer_guard("allow"):
            return [
                [None if x is None else as_tensor(x, "An example") for x in found]
                for found in self._sets()
            ]

    def _sets(self) -> list[list[Any]]:
        """The likeliest values come first. Each set takes what it lacks from the next."""
        slots = () if self._module is None else weights.slots(self._module)
        own = {slot.name: slot.tensor for slot in slots if not slot.tensor.is_meta}
        base = [own.get(name) for name in self._layout.weight_names]
        base = [x if _fits(x, spec) else None for x, spec in zip(base, self._inputs, strict=False)]
        base += [None] * (len(self._inputs) - len(base))
        sets = [base] if any(x is not None for x in base) and not self._given else []
        for source in (self._given, [*map(_concrete, self._arrays)]):
            if any(x is not None for x in source):
                base = [old if new is None else new for old, new in zip(base, source, strict=True)]
                sets.insert(0, base)
        return sets


def _fits(tensor: torch.Tensor | None, spec: Spec) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
    return is_plain and tensor is not None and tuple(tensor.shape) == spec.shape


def _concrete(array: Any) -> Any:
    """Under `grad` outside `jit`, a tracer still has a value."""
    return array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array
