"""A torch module as an Equinox layer."""

import os
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np
from torch import nn

from jaxtorch_prim.api.layer import Layer, Mode, refuse_other_keys
from jaxtorch_prim.api.stacking import Stack
from jaxtorch_prim.api.wrapper import Placement
from jaxtorch_prim.checkpoints.loading import Reading
from jaxtorch_prim.errors import (
    BufferUpdateError,
    InvalidTypeError,
    InvalidValueError,
    MissingKeyError,
)
from jaxtorch_prim.modules.weights import BUFFER, PARAMETER

try:
    import equinox as eqx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxtorch_prim.equinox needs Equinox. Run `pip install equinox`, or install jaxtorch_prim "
        "with its `equinox` extra.",
        name=error.name,
    ) from error

__all__ = ["TorchModule"]

_HOW_TO_GET_STATE = (
    "Make the model with eqx.nn.make_with_state, and call it as `y, state = layer(x, state)`."
)


class _InTorch:
    """The initial value of a weight in the state. It is no array, so no optimizer can decay it."""

    def __init__(self, layer: Layer, name: str) -> None:
        self._layer, self._name = layer, name

    def __repr__(self) -> str:
        return "<in torch>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._layer.read([self._name])[self._name], dtype)


class TorchModule(eqx.nn.StatefulLayer):
    """Holds copies of a torch module's trainable parameters, and runs the module on them.

    ```python
    from jaxtorch_prim.equinox import TorchModule

    assert TorchModule(nn.Linear(3, 2))(jnp.ones(3)).shape == (2,)
    ```

    Args:
        module: The torch module. Only `write_back` changes it.
        inference: Whether it runs in evaluation mode. By default, as the module does now.
        checkpoint: As for `f.params`. With it, the module may be on the meta device.
        sharding: As for `f.params`. A buffer that it does not fit goes whole to each device.
        strict: As for `f.params`.
        **options: Those of `make_primitive`, such as `method`, `backend` and `scan_layers`.

    Attributes:
        parameters: The parameters that require a gradient, under their torch names.
        index: Finds `{"buffers": {...}, "frozen": {...}}` in the state. None if both are empty.
        inference: The flag that `eqx.nn.inference_mode` sets.

    Raises:
        MissingKeyError: A call draws random numbers, and has no `key`.
        BufferUpdateError: A call updates a buffer, and the model was not made with
            `eqx.nn.make_with_state`.
    """

    parameters: dict[str, jax.Array]
    index: eqx.nn.StateIndex | None
    inference: Mode
    _layer: Layer = eqx.field(static=True)
    # The weights that the torch module cannot supply, or the first of a stack for the others.
    _only_in_state: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        module: nn.Module,
        *,
        inference: bool | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        sharding: Placement = None,
        strict: bool = True,
        **options: Any,
    ) -> None:
        self._layer = layer = Layer(module, options)
        is_own = checkpoint is None and sharding is None
        read_now = [] if is_own else layer.saved((*layer.frozen, *layer.buffers))
        # A load hook may compute a buffer that is not persistent.
        unsaved = sorted(set(layer.buffers).difference(read_now))
        reading = Reading(checkpoint, sharding, strict)
        arrays = layer.read((*layer.trainable, *read_now), reading, optional=unsaved)
        self.parameters = {name: arrays[name] for name in layer.trainable}
        held = {
            "buffers": {name: arrays.get(name, _InTorch(layer, name)) for name in layer.buffers},
            "frozen": {name: arrays.get(name, _InTorch(layer, name)) for name in layer.frozen},
        }
        self.index = eqx.nn.StateIndex(held) if layer.buffers or layer.frozen else None
        self.inference = layer.first_mode if inference is None else inference
        self._only_in_state = (
            *(name for name in (*layer.frozen, *layer.buffers) if name in arrays),
            *layer.differing(BUFFER, layer.buffers),
            *layer.differing(PARAMETER, layer.frozen),
        )

    @classmethod
    def stack(cls, modules: Iterable[nn.Module], **options: Any) -> Self:
        """One layer with these modules' weights on a leading axis, for a scan or a vmap."""
        return cls(Stack(modules), **options)  # type: ignore[arg-type]

    def is_stateful(self) -> bool:
        """Whether it has weights in an `eqx.nn.State`, which every call then needs."""
        # make_with_state replaces the initial value.
        return self.index is not None and not isinstance(self.index.init, dict)

    def __call__(
        self,
        /,
        *args: Any,
        state: eqx.nn.State | None = None,
        key: jax.Array | None = None,
        **kwargs: Any,
    ) -> Any:
        """Returns the result, or `(result, state)` given a state, by name or last."""
        refuse_other_keys(kwargs, "key")
        if state is None and args and isinstance(args[-1], eqx.nn.State):
            args, state = args[:-1], args[-1]
        if state is None and self._only_in_state:
            why = "comes from checkpoint= or sharding="
            if self._layer.rows is not None:
                why = "differs between the stacked modules, or is sharded"
            raise InvalidValueError(
                f"'{self._only_in_state[0]}' {why}, so it has to be in the state. "
                f"{_HOW_TO_GET_STATE}"
            )
        if isinstance(self.inference, jax.core.Tracer):
            raise InvalidTypeError(
                "The `inference` flag of a TorchModule was traced. Use eqx.filter_jit and the "
                "other filtered transformations, or eqx.partition(model, eqx.is_array)."
            )
        held = self._held(state)
        run = self._layer.in_mode(self.inference, self.inference)
        try:
            result, changed = run.step(
                self.parameters | held["frozen"], held["buffers"], key, args, kwargs
            )
        except MissingKeyError as error:
            error.args = (str(error).replace("rng=", "key="),)
            error.add_note("For an Equinox TorchModule: pass key=, or use inference_mode.")
            raise
        except BufferUpdateError as error:
            error.add_note(f"For an Equinox TorchModule: {_HOW_TO_GET_STATE}")
            raise
        if state is None:
            return result
        if changed:
            state = state.set(self.index, held | {"buffers": held["buffers"] | changed})
        return result, state

    def write_back(self, state: eqx.nn.State | None = None) -> Any:
        """Copies the weights into the torch module, and returns it: a list of them for a stack."""
        held = self._held(state)
        return self._layer.write(self.parameters | held["frozen"], held["buffers"])

    def _held(self, state: eqx.nn.State | None) -> dict[str, dict[str, jax.Array]]:
        if state is not None and not isinstance(state, eqx.nn.State):
            raise InvalidTypeError(
                f"state must be an eqx.nn.State, and is a {type(state).__name__}. If the torch "
                "code has an argument of that name, pass it by position."
            )
        if state is None and self.is_stateful():
            raise InvalidValueError(
                f"This TorchModule ({self._layer}) was made with eqx.nn.make_with_state, so its "
                "buffers and frozen parameters are in the state. Pass that state."
            )
        if state is None or self.index is None:
            return {"buffers": {}, "frozen": {}}
        return state.get(self.index)
