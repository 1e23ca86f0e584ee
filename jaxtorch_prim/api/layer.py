"""What the Flax and Equinox layers share: the code of a module whose weights they hold."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, Literal

import jax
import jax.numpy as jnp
from torch import nn

from jaxtorch_prim._compat.jax_internals import is_under_vmap
from jaxtorch_prim.api import hints
from jaxtorch_prim.api.make_primitive import make_primitive
from jaxtorch_prim.api.stacking import Stack
from jaxtorch_prim.api.wrapper import TorchPrimitive, Weights
from jaxtorch_prim.calls.changed_buffers import changed_buffers
from jaxtorch_prim.checkpoints.loading import (
    Reading,
    in_checkpoint,
    locate,
    stacked_names,
    to_arrays,
    trainable_weights,
)
from jaxtorch_prim.checkpoints.sources import stacked
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import values_of
from jaxtorch_prim.modules.private_copy import Binding, PrivateCopy
from jaxtorch_prim.modules.snapshot import Snapshot
from jaxtorch_prim.modules.weights import BUFFER, PARAMETER, training_flags
from jaxtorch_prim.objects.comparing import first_difference
from jaxtorch_prim.objects.watch import Watch

# Whether a layer is in evaluation mode. Its submodules may differ until a mode is set.
Mode = bool | Literal["mixed"]
MIXED: Final = "mixed"

_OWN_VALUES = Reading()


class Layer:
    """The static part of a `TorchModule`. It is equal only to itself, and holds no JAX array."""

    def __init__(self, source: nn.Module | Stack, options: Mapping[str, Any]) -> None:
        if isinstance(source, TorchPrimitive):
            raise InvalidTypeError(
                f"TorchModule needs an nn.Module instance, not {source!r}. It wraps the module "
                "itself, and takes the options of make_primitive."
            )
        if not isinstance(source, (nn.Module, Stack)):
            raise InvalidTypeError(
                f"TorchModule needs an nn.Module instance, not {source!r}. Pass method= for "
                "another method than forward, and use TorchModule.stack for several modules."
            )
        if is_under_vmap():
            warnings.warn(
                "A TorchModule made under vmap has the same weights in every row, since torch "
                "initialises the module once. Use TorchModule.stack(modules).",
                stacklevel=4,
            )
        self._is_stack = isinstance(source, Stack)
        self._modules = tuple(source) if isinstance(source, Stack) else (source,)
        first = self._modules[0]
        self._wrapper = make_primitive(first, **options)
        self._flags = training_flags(first)
        self._modes: dict[tuple[Mode, Mode], _LayerPrimitive] = {}
        is_plain = self._flags == self._flags_in(not first.training)
        self.first_mode: Mode = not first.training if is_plain else MIXED
        # Sorted, as a pytree would leave them.
        parameters, stacks = weights.named(first, PARAMETER), self._wrapper._stacks
        trainable = trainable_weights(parameters, stacks)
        self.trainable = tuple(sorted(stacked_names(trainable, stacks)))
        self.frozen = tuple(sorted(stacked_names(parameters.keys() - trainable, stacks)))
        self.buffers = tuple(sorted(stacked_names(weights.named(first, BUFFER), stacks)))

    def __repr__(self) -> str:
        return self._wrapper.__name__ + (f" x {len(self._modules)}" if self._is_stack else "")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_modes": {}}

    @property
    def rows(self) -> int | None:
        """The size of the leading axis that a stack's weights have."""
        return len(self._modules) if self._is_stack else None

    def read(
        self, names: Sequence[str], reading: Reading = _OWN_VALUES, optional: Sequence[str] = ()
    ) -> dict[str, jax.Array]:
        """Copies of these weights, and of the `optional` ones that the checkpoint gives values.

        They are committed to no device, unless they are sharded.
        """
        if self._is_stack and reading.checkpoint is not None:
            raise InvalidValueError(
                "One checkpoint cannot fill a stack of modules. Wrap the model that holds them, "
                "with scan_layers=."
            )
        own, stacks = self._rows_of([*names, *optional]), self._wrapper._stacks
        found = [in_checkpoint(module, own, stacks, reading) for module in self._modules]
        names = [*names, *(x for x in optional if found[0].keys() & self._rows_of([x]))]
        own = self._rows_of(names)
        rows = [
            locate(x, own, stacks, saved) for x, saved in zip(self._modules, found, strict=True)
        ]
        sources = rows[0]
        if self._is_stack:
            sources = {name: stacked([row[name] for row in rows]) for name in names}
        return to_arrays(sources, reading.sharding, may_replicate=self.buffers)

    def _rows_of(self, names: Sequence[str]) -> list[str]:
        return [row for name in names for row in self._wrapper._stacks.get(name, [name])]

    def saved(self, names: Sequence[str]) -> list[str]:
        """Leaves out the buffers that are not persistent."""
        places = weights.places(self._modules[0])
        return [name for name in names if places[self._rows_of([name])[0]].is_saved]

    def differing(self, kind: str, names: tuple[str, ...]) -> list[str]:
        """The weights that are not the same in every module of a stack."""
        first, *others = (weights.named(module, kind) for module in self._modules)
        return [
            name
            for name in names
            if any(
                first_difference(values_of(first[row]).detach(), values_of(x[row]).detach())
                for x in others
                for row in self._rows_of([name])
            )
        ]

    def write(self, params: Weights, buffers: Weights) -> Any:
        """Writes values into the module, or row by row into those of a stack, and returns it."""
        if not self._is_stack:
            self._wrapper.load(params, buffers)
            return self._modules[0]
        rows, stacks = len(self._modules), self._wrapper._stacks
        for kind, values in ((PARAMETER, params), (BUFFER, buffers)):
            own = weights.named_with_stacks(self._modules[0], kind, stacks)
            for name, value in values.items():
                if name in own and value.shape != (rows, *own[name].shape):
                    raise InvalidValueError(
                        f"The {kind} '{name}' has shape {value.shape}, and a stack of {rows} needs "
                        f"{(rows, *own[name].shape)}. Write back the whole stack."
                    )
        for row, module in enumerate(self._modules):
            picked = [{n: x[row] for n, x in values.items()} for values in (params, buffers)]
            make_primitive(module, scan_layers=self._wrapper._code.scan_layers).load(*picked)
        return list(self._modules)

    def in_mode(self, evaluates: Mode, keeps_statistics: Mode) -> "_LayerPrimitive":
        """Normalisation layers with running statistics follow the second flag."""
        key = evaluates, keeps_statistics
        if key not in self._modes:
            wrapper = self._wrapper
            code = dataclasses.replace(wrapper._code, mode=self._mode(*key))
            made = _LayerPrimitive(
                code,
                wrapper._options,
                wrapper._out_shapes,
                wrapper,
                example_args=wrapper._example_args,
            )
            self._modes.setdefault(key, made)
        return self._modes[key]

    def _mode(self, evaluates: Mode, keeps_statistics: Mode) -> dict[str, bool] | bool:
        if evaluates == keeps_statistics != MIXED:
            return not evaluates
        usual, statistics = self._flags_in(evaluates), self._flags_in(keeps_statistics)
        return {
            name: (statistics if hasattr(part, "running_mean") else usual)[name]
            for name, part in self._modules[0].named_modules()
        }

    def _flags_in(self, evaluates: Mode) -> dict[str, bool]:
        if evaluates == MIXED:
            return self._flags
        snapshot = Snapshot(None, self._modules[0], not evaluates, {})
        copy = PrivateCopy(
            snapshot, Binding(self._wrapper._options, frozenset(), False, False, frozenset(), {})
        )
        shared = Watch(snapshot.shared)
        copy.set_mode()
        flags = training_flags(copy.module)
        shared.restore()
        return flags


def refuse_other_keys(kwargs: Mapping[str, Any], keyword: str) -> None:
    """Raises for a random key under another name than the layer's own `keyword`."""
    for name, value in kwargs.items():
        is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        if is_key or name == "rng":
            raise InvalidTypeError(f"This TorchModule takes its key as {keyword}=, not as {name}=.")


class _LayerPrimitive(TorchPrimitive):
    def _warn_if_mode_changed(self) -> None:
        """The layer's own flags choose the mode, so the module's is free to change."""

    def _hints(self, error: Exception, args: Any, kwargs: Any) -> Iterator[str]:
        return hints.about_arguments(error, self._code, args, kwargs)

    def step(
        self, params: Weights, buffers: Weights, rng: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, jax.Array]]:
        """The result, and only those buffers that the code may have changed.

        So a layer that changes none can be closed over, or shared by the rows of a `vmap`.
        """
        if not buffers:
            return self.apply(params, *args, rng=rng, **kwargs), {}
        for kind, values in (PARAMETER, params), (BUFFER, buffers):
            weights.check_mapping(values, kind, self.__name__)
        result, new, program = self._call(params, buffers, rng, args, kwargs)
        if self._scanned:  # It gives back the very arrays that it has not changed.
            return result, {name: x for name, x in new.items() if x is not buffers[name]}
        return result, changed_buffers(program, self._options, params, buffers, new)
