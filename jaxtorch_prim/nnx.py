"""A torch module as a Flax NNX layer."""

import os
from collections.abc import Iterable
from typing import Any, Self

import jax
from torch import nn

from jaxtorch_prim.api.layer import MIXED, Layer, refuse_other_keys
from jaxtorch_prim.api.stacking import Stack
from jaxtorch_prim.api.wrapper import Placement
from jaxtorch_prim.checkpoints.loading import Reading
from jaxtorch_prim.errors import InvalidTypeError, MissingKeyError

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxtorch_prim.nnx needs Flax. Run `pip install flax`, or install jaxtorch_prim with its "
        "`flax` extra.",
        name=error.name,
    ) from error
except ImportError as error:
    raise ImportError(
        f"Flax NNX itself does not import under jax {jax.__version__} ({error}). Run `pip install "
        f"--upgrade flax`, or if that is the newest, `pip install 'jax<{jax.__version__}'`."
    ) from error

__all__ = ["FrozenParam", "TorchModule"]


class FrozenParam(nnx.Variable):
    """A parameter with `requires_grad=False`. It is no `nnx.Param`, so optimizers pass it by.

    ```python
    from jaxtorch_prim.nnx import FrozenParam, TorchModule

    layer = TorchModule(nn.Linear(3, 2).requires_grad_(False))
    assert isinstance(layer.parameters["bias"], FrozenParam)
    ```
    """


class TorchModule(nnx.Module):
    """Holds copies of a torch module's weights as NNX variables, and runs the module on them.

    ```python
    from jaxtorch_prim.nnx import TorchModule

    assert TorchModule(nn.Linear(3, 2))(jnp.ones(3)).shape == (2,)
    ```

    Args:
        module: The torch module. Only `write_back` changes it.
        rngs: Where keys come from in training mode, if the code draws random numbers.
        rng_collection: The stream to take from an `nnx.Rngs`.
        checkpoint: As for `f.params`. With it, the module may be on the meta device.
        sharding: As for `f.params`. A buffer that it does not fit goes whole to each device.
        strict: As for `f.params`.
        **options: Those of `make_primitive`, such as `method`, `backend` and `scan_layers`.

    Attributes:
        parameters: An `nnx.Param` or a `FrozenParam` under each parameter's torch name.
        buffers: An `nnx.BatchStat` under each buffer's torch name.
        deterministic: Whether the module runs in evaluation mode.
        use_running_average: The same, for the submodules that keep running statistics.

    Raises:
        MissingKeyError: A call draws random numbers, and has no `rngs`.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        rng_collection: str = "dropout",
        checkpoint: str | os.PathLike[str] | None = None,
        sharding: Placement = None,
        strict: bool = True,
        **options: Any,
    ) -> None:
        self._layer = layer = Layer(module, options)
        names = (*layer.trainable, *layer.frozen, *layer.buffers)
        arrays = layer.read(names, Reading(checkpoint, sharding, strict))
        params = {name: nnx.Param(arrays[name]) for name in layer.trainable}
        params |= {name: FrozenParam(arrays[name]) for name in layer.frozen}
        buffers = {name: nnx.BatchStat(arrays[name]) for name in layer.buffers}
        self.parameters, self.buffers = nnx.data(params), nnx.data(buffers)
        self.deterministic = self.use_running_average = layer.first_mode
        self.rng_collection = rng_collection
        if (stream := self._stream(rngs)) is not None:
            stream = stream.fork() if layer.rows is None else stream.split(layer.rows)
        self.rngs = nnx.data(stream)

    @classmethod
    def stack(cls, modules: Iterable[nn.Module], **options: Any) -> Self:
        """One layer with these modules' weights on a leading axis, for `nnx.scan` or `nnx.vmap`."""
        return cls(Stack(modules), **options)  # type: ignore[arg-type]

    def __call__(
        self, /, *args: Any, rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None, **kwargs: Any
    ) -> Any:
        """Runs the module and updates the buffers. `rngs` overrides the layer's, in any mode."""
        refuse_other_keys(kwargs, "rngs")
        if rngs is None and self.deterministic in (False, MIXED):
            rngs = self.rngs
        key = rngs
        if not isinstance(rngs, jax.Array):
            stream = self._stream(rngs)
            key = None if stream is None else stream()
        run = self._layer.in_mode(self.deterministic, self.use_running_average)
        try:
            result, changed = run.step(
                _values(self.parameters), _values(self.buffers), key, args, kwargs
            )
        except MissingKeyError as error:
            error.args = (str(error).replace("rng=", "rngs="),)
            error.add_note(
                "For an nnx TorchModule: pass rngs= to the call, or to the constructor if it "
                "draws only in training mode, or call .eval() on the model. An nnx.Rngs needs "
                f"a default stream, or one named {self.rng_collection!r}."
            )
            raise
        for name, value in changed.items():
            self.buffers[name].set_value(value)
        return result

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """Used by `nnx.view`.

        Args:
          deterministic: if True, runs the torch module in evaluation mode.
          use_running_average: the same, for its layers that keep running statistics.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def write_back(self) -> Any:
        """Copies the weights into the torch module, and returns it: a list of them for a stack."""
        return self._layer.write(_values(self.parameters), _values(self.buffers))

    def _stream(self, rngs: nnx.Rngs | nnx.RngStream | None) -> nnx.RngStream | None:
        if isinstance(rngs, nnx.Rngs):
            # A model hands its Rngs to every layer. Only code that draws needs the stream.
            has_stream = self.rng_collection in rngs or "default" in rngs
            return rngs[self.rng_collection] if has_stream else None
        if rngs is not None and not isinstance(rngs, nnx.RngStream):
            raise InvalidTypeError(
                f"rngs must be an nnx.Rngs or an nnx.RngStream, not {rngs!r}. Make one from a key "
                "or a seed with nnx.Rngs(...)."
            )
        return rngs


def _values(variables: dict[str, nnx.Variable]) -> dict[str, jax.Array]:
    return {name: variables[name].get_value() for name in sorted(variables)}
