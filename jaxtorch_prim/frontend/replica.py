"""Structural copies of modules. A call binds its weights into one, and never into the original."""

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat import torch_modules
from jaxtorch_prim.frontend.weights import is_training

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)
_ATOMS = frozenset({bool, int, float, str, type(None)})


def replicate(
    module: nn.Module,
    replacements: dict[int, torch.Tensor],
    on_shared: Callable[[torch.Tensor], None] = lambda tensor: None,
) -> nn.Module:
    """Copies the modules and the containers on them, and swaps in tensors by the originals' ids.

    Other objects are shared, and `on_shared` sees the tensors among them. What the code then stores
    on the copy goes away with it.
    """
    return Replicator(replacements, on_shared).run(module)


def set_mode(replica: nn.Module, mode: dict[str, bool] | bool) -> None:
    """`mode` has each submodule's `training`, or is the argument for `train`."""
    if isinstance(mode, bool):
        replica.train(mode)
        return
    for name, part in replica.named_modules():
        if name in mode and is_training(part) != mode[name]:
            part.training = mode[name]


class Replicator:
    """Makes one copy, and keeps what is needed to use it again with other tensors in it."""

    def __init__(
        self, replacements: dict[int, torch.Tensor], on_shared: Callable[[torch.Tensor], None]
    ) -> None:
        self._on_shared = on_shared
        self._copies: dict[int, Any] = dict(replacements)
        self.modules: list[nn.Module] = []
        # The dicts, lists and sets that were copied, and their copies. A module counts as its dict.
        self.sources: list[Any] = []
        self.containers: list[Any] = []
        # The ids of what went into a tuple or a closure, and cannot be taken out again.
        self.pinned: set[int] = set()
        self.has_torchscript = False
        self._callables: list[tuple[Any, Any]] = []

    def run(self, module: nn.Module) -> nn.Module:
        replica = self._copy(module)
        # Last, when it is known what has been copied.
        for container, key in self._callables:
            container[key] = self._rebound(container[key])
        for copied in self.modules:
            torch_modules.drop_compilation(copied)
            torch_modules.refresh_cached_weights(copied)
        return replica

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._copies:
            return self._copies[id(value)]
        if kind in _MAPPINGS or kind is list or kind is set:
            copied = self._copies[id(value)] = value.copy()
            self.sources.append(value)
            self.containers.append(copied)
            if copied and kind is not set:
                self._fill(copied)
            return copied
        if kind is tuple:
            items = tuple(map(self._copy, value))
            self.pinned.update(map(id, items))
            return items
        if torch_modules.is_scripted(value):
            return self._copy_scripted(value)
        if isinstance(value, nn.Module):
            replica = self._copies[id(value)] = object.__new__(kind)
            vars(replica).update(vars(value))
            self.sources.append(vars(value))
            self.containers.append(vars(replica))
            self._fill(vars(replica))
            self.modules.append(replica)
            return replica
        if isinstance(value, torch.Tensor):
            self._on_shared(value)
        return value

    def _fill(self, container: Any) -> None:
        for key, item in enumerate(container) if type(container) is list else container.items():
            if type(item) in _CALLABLES:
                self._callables.append((container, key))
            elif type(item) not in _ATOMS:
                container[key] = self._copy(item)

    def _copy_scripted(self, module: nn.Module) -> nn.Module:
        replica = self._copies[id(module)] = torch_modules.copy_scripted(module)
        self.has_torchscript = True
        for part in replica.modules():
            for table in (torch_modules.parameter_table(part), torch_modules.buffer_table(part)):
                for name, tensor in table.items():
                    table[name] = self._copies.get(id(tensor), tensor)
        return replica

    def _rebound(self, value: Any, depth: int = 3) -> Any:
        """A hook or a stored closure that reaches the copy, where it reached the original."""
        if type(value) not in _CALLABLES or not depth:
            found = self._copies.get(id(value), value)
            self.pinned.add(id(found))
            return found
        rebound = functools.partial(self._rebound, depth=depth - 1)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, rebound(value.__self__))
        if isinstance(value, functools.partial):
            keywords = {name: rebound(item) for name, item in value.keywords.items()}
            return functools.partial(rebound(value.func), *map(rebound, value.args), **keywords)
        cells = value.__closure__ or ()
        new_cells = tuple(_with_contents(cell, rebound) for cell in cells)
        if all(new is old for new, old in zip(new_cells, cells, strict=True)):
            return value
        function = types.FunctionType(
            value.__code__, value.__globals__, value.__name__, value.__defaults__, new_cells
        )
        function.__kwdefaults__ = value.__kwdefaults__
        vars(function).update(vars(value))
        return function


def _with_contents(cell: types.CellType, convert: Any) -> types.CellType:
    try:
        contents = cell.cell_contents
    except ValueError:  # Not assigned yet.
        return cell
    converted = convert(contents)
    return cell if converted is contents else types.CellType(converted)
