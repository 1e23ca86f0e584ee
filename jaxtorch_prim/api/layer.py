"""What the Flax and Equinox layers share: the code of a module whose weights they hold."""

import dataclasses
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, Final, Literal

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from jaxtorch_prim._compat.jax_internals import is_under_vmap
from jaxtorch_prim.api.make_primitive import make_primitive
from jaxtorch_prim.api.stacking import Stack
from jaxtorch_prim.api.wrapper import TorchPrimitive, Weights
from jaxtorch_prim.errors import InvalidTypeError, InvalidValueError
from jaxtorch_prim.exchange.operands import copy_to_host
from jaxtorch_prim.ir import operator_table as table
from jaxtorch_prim.ir.graph import Graph
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.private_copy import Binding, PrivateCopy
from jaxtorch_prim.modules.snapshot import Snapshot
from jaxtorch_prim.modules.weights import BUFFER, PARAMETER, training_flags
from jaxtorch_prim.objects.comparing import first_difference
from jaxtorch_prim.objects.watch import Watch
from jaxtorch_prim.programs.call import Call

# Whether a layer is in evaluation mode. Its submodules may differ until a mode is set.
Mode = bool | Literal["mixed"]
MIXED: Final = "mixed"


class Layer:
    """The static part of a `TorchModule`. It is equal only to itself, and holds no JAX array."""

    def __init__(self, source: nn.Module | Stack, options: Mapping[str, Any]) -> None:
        if not isinstance(source, (nn.Module, Stack)):
            raise InvalidTypeError(
                f"TorchModule needs an nn.Module instance, not {source!r}. Pass method= for "
                "another method than forward, and use TorchModule.stack for several modules."
            )
        if options.get("scan_layers") is not None:
            raise InvalidValueError(
                "A TorchModule takes no scan_layers. Scan over TorchModule.stack(layers) instead."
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
        parameters = sorted(weights.named(first, PARAMETER).items())
        self.trainable = tuple(name for name, tensor in parameters if tensor.requires_grad)
        self.frozen = tuple(name for name, tensor in parameters if not tensor.requires_grad)
        self.buffers = tuple(sorted(weights.named(first, BUFFER)))

    def __repr__(self) -> str:
        return self._wrapper.__name__ + (f" x {len(self._modules)}" if self._is_stack else "")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_modes": {}}

    @property
    def rows(self) -> int | None:
        """The size of the leading axis that a stack's weights have."""
        return len(self._modules) if self._is_stack else None

    def read(self, kind: str, names: tuple[str, ...]) -> dict[str, jax.Array]:
        """Copies of the current values, committed to no device."""
        tables = [weights.named(module, kind) for module in self._modules]

        def read_one(name: str) -> jax.Array:
            rows = [copy_to_host(table[name], f"The {kind} '{name}'") for table in tables]
            return jnp.array(np.stack(rows) if self._is_stack else rows[0])

        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
            return {name: read_one(name) for name in names}

    def differing(self, kind: str, names: tuple[str, ...]) -> list[str]:
        """The weights that are not the same in every module of a stack."""
        first, *others = (weights.named(module, kind) for module in self._modules)
        return [
            name
            for name in names
            if any(first_difference(first[name].detach(), x[name].detach()) for x in others)
        ]

    def write(self, params: Weights, buffers: Weights) -> Any:
        """Writes values into the module, or row by row into those of a stack, and returns it."""
        if not self._is_stack:
            self._wrapper.load(params, buffers)
            return self._modules[0]
        first, rows = self._modules[0], len(self._modules)
        for kind, values in ((PARAMETER, params), (BUFFER, buffers)):
            own = weights.named(first, kind)
            for name, value in values.items():
                if name in own and value.shape != (rows, *own[name].shape):
                    raise InvalidValueError(
                        f"The {kind} '{name}' has shape {value.shape}, and a stack of {rows} needs "
                        f"{(rows, *own[name].shape)}. Write back the whole stack."
                    )
        for row, module in enumerate(self._modules):
            picked = [{n: x[row] for n, x in values.items()} for values in (params, buffers)]
            make_primitive(module).load(*picked)
        return list(self._modules)

    def in_mode(self, evaluates: Mode, keeps_statistics: Mode) -> "_LayerPrimitive":
        """Normalisation layers with running statistics follow the second flag."""
        key = evaluates, keeps_statistics
        if key not in self._modes:
            wrapper = self._wrapper
            code = dataclasses.replace(wrapper._code, mode=self._mode(*key))
            made = _LayerPrimitive(code, wrapper._options, wrapper._out_shapes, wrapper)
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


class _LayerPrimitive(TorchPrimitive):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._constant: weakref.WeakKeyDictionary[Call, set[int]] = weakref.WeakKeyDictionary()

    def _warn_if_mode_changed(self) -> None:
        """The layer's own flags choose the mode, so the module's is free to change."""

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
        if program is None:  # A direct call has no graph to tell by, but it has the values.
            with jax.transfer_guard("allow"):
                return result, {n: x for n, x in new.items() if not np.array_equal(x, buffers[n])}
        if program not in self._constant:
            # Python that runs on every call may do what no trace shows.
            is_graph = self._options.backend.runs_graphs and not program.trace().may_fall_back
            graph = program.trace().graph if is_graph else None
            self._constant[program] = _kept(graph, len(params), len(buffers)) if graph else set()
        constant = self._constant[program]
        return result, {name: new[name] for i, name in enumerate(new) if i not in constant}


def _kept(graph: Graph, start: int, count: int) -> set[int]:
    """Which of the last `count` outputs are mere copies of the inputs from `start` on."""
    written = graph.written
    origins = {value: value for value in graph.inputs}
    for node in graph.nodes:
        if (
            node.op in table.COPIES
            and node.args[0] in origins
            and node.result.storage not in written
        ):
            # Integers are widened on the way in and narrowed again. Other casts can round.
            before, after = node.args[0].dtype, node.result.dtype
            if before == after or {before, after} == {torch.int32, torch.int64}:
                origins[node.result] = origins[node.args[0]]
    outputs = graph.outputs[-count:]
    return {i for i, value in enumerate(outputs) if origins.get(value) is graph.inputs[start + i]}
