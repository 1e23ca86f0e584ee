"""The user's function and module, and all that they reach, as they were at one moment.

Their code runs on a private copy that is made from a snapshot, so a compiled caller keeps what it
saw, however much later it needs the Python. Only what a class leads to is left out of the copy.
"""

import contextlib
import operator
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat.torch_modules import is_scripted
from jaxtorch_prim._compat.torch_tensors import gradient_hook_table, storage_id
from jaxtorch_prim.ir.trees import leaves
from jaxtorch_prim.modules import weights
from jaxtorch_prim.objects.copying import Places, private_state, with_referrers
from jaxtorch_prim.objects.parts import DICT
from jaxtorch_prim.objects.walk import Node, Walk
from jaxtorch_prim.objects.watch import Watch

# Each submodule's `training` by its name, or else the argument for `module.train`.
Mode = dict[str, bool] | bool

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_LAYOUT_READERS: Any = torch.Tensor.size, torch.Tensor.stride, torch.Tensor.storage_offset


class Snapshot:
    """What one walk found, and which of those objects a private copy has its own of."""

    def __init__(
        self,
        function: Any,
        module: nn.Module | None,
        mode: Mode,
        statics: Mapping[str, Any],
        *,
        keeps_state: bool = True,
    ) -> None:
        """`statics` are the call's arguments that are no arrays, by their paths.

        Without `keeps_state`, a copy shares all that does not lead to the module with the user.
        """
        self.function, self.module, self.mode = function, module, mode
        self._statics, self._keeps_state = statics, keeps_state
        self.slots = [] if module is None else list(weights.slots(module))
        self.weights = {slot.name: slot for slot in self.slots}
        self._tensors = [slot.tensor for slot in self.weights.values()]
        hooks = [table for table in map(gradient_hook_table, self._tensors) if table is not None]
        roots = {"module": module, "function": function, **statics, "gradient hooks": hooks}
        self._attributes = [*map(vars, self._tensors)]
        roots["attributes of weights"] = [*filter(None, self._attributes)]
        self._strided = [*filter(_has_strides, self._tensors)]
        self.walk = Walk(roots, names=leaves([function], str))
        nodes = self.walk.nodes
        parts = {} if module is None else dict(module.named_modules())
        self.parts = [*parts.values()]
        # TorchScript keeps a module's attributes in C++, where the walk cannot go.
        self.scripted = [part for part in self.parts if is_scripted(part)]
        self._scripted_slots = [slot for slot in self.slots if not isinstance(slot.table, dict)]
        own = [nodes[id(part)] for part in self.parts if id(part) in nodes]
        weight_nodes = [nodes[id(tensor)] for tensor in self._tensors if id(tensor) in nodes]
        seeds = [*own, *(nodes[id(node.children[DICT])] for node in own)]
        seeds += (referrer for node in weight_nodes for referrer in node.referrers)
        if keeps_state:
            seeds += private_state(self.walk)
        self.copied = with_referrers(self.walk, seeds)
        self.places = Places(self.copied, weight_nodes)
        copied = set(self.copied)
        self.shared = [node for node in nodes.values() if node not in copied]
        # The weights that a table which is not copied has as keys, or by their ids, and that table.
        self.looked_up = {
            name: table
            for name, slot in self.weights.items()
            if (node := nodes.get(id(slot.tensor))) and node.shared_by
            for table in node.referrers
            if table not in copied and _is_keyed_by(table, node)
        }
        self.shared_watch = Watch(self.shared)
        self._watch = Watch(self.copied)
        self._weight_state = self._read_weights()
        self._shared_parts = {
            name: nodes[id(part)]
            for name, part in parts.items()
            if id(part) in nodes and nodes[id(part)] not in copied
        }
        self.has_shared_parts = bool(self._shared_parts or self.scripted)
        # The private copies that wait for another call. `modules/pool.py` fills this.
        self.pools: dict[Hashable, Any] = {}
        # Whether a trace relies on it, and how often it has taken in new values of counters.
        self.is_traced, self.revision = False, 0

    def _read_weights(self) -> list[Any]:
        """Returns what a user can change about the weights, apart from their values."""
        tensors = self._tensors
        state = [*map(storage_id, tensors), *map(_REQUIRES_GRAD, tensors)]
        for read in _LAYOUT_READERS:
            state += map(read, self._strided)
        state += map(len, self._attributes)
        state += map(id, map(gradient_hook_table, tensors))
        state += (id(slot.table[slot.attribute]) for slot in self._scripted_slots)
        return state

    def change(self) -> str | None:
        """Returns the path of something that the user has changed since, or None."""
        for change in self._watch.changes() or self.shared_watch.changes():
            return change.path
        return "a weight" if self._read_weights() != self._weight_state else None

    @contextlib.contextmanager
    def following(self, holders: Collection[Any]) -> Iterator[None]:
        """Takes in new integers that these objects get meanwhile, which spares another walk."""
        was_current = not self._watch.changes()
        yield
        if was_current:
            self._watch.accept([self.walk.nodes[id(holder)] for holder in holders])
            self.revision += 1

    def refreshed(self) -> "Snapshot":
        """Returns a snapshot of the same objects as they are now, which may be this one."""
        if self.change() is None:
            return self
        roots = self.function, self.module, self.mode, self._statics
        return Snapshot(*roots, keeps_state=self._keeps_state)

    def captured_tensors(self) -> list[torch.Tensor]:
        """Returns the tensors within reach, apart from the module's weights."""
        own = set(map(id, self._tensors))
        return [tensor for tensor in self.walk.values(torch.Tensor) if id(tensor) not in own]

    def unredirected_tensors(self) -> list[torch.Tensor]:
        """Returns the tensors that a copy may still reach once it has other weights."""
        nodes = (self.walk.nodes.get(id(tensor)) for tensor in self._tensors)
        held = [node.value for node in nodes if node and node.shared_by]
        return [*held, *self.captured_tensors()]

    def shared_route(self, given: Collection[str]) -> str | None:
        """Returns a route to a part of the user's module that this call would have to change.

        A part is not copied if a class or another Python module leads to it, since those would go
        on leading to the original. `given` names the weights that the call replaces.
        """
        for name, node in self._shared_parts.items():
            wanted = self.mode if isinstance(self.mode, bool) else self.mode.get(name)
            tables = {id(table) for table in vars(node.value).values()}
            is_given = any(slot.name in given for slot in self.slots if id(slot.table) in tables)
            if is_given or wanted not in (None, weights.is_training(node.value)):
                return _route(node)
        return None


def _is_keyed_by(table: Node, node: Node) -> bool:
    is_set = table.parent is not None and isinstance(table.parent.value, set)
    is_set = is_set or isinstance(table.value, frozenset)
    return is_set or node in table.ids or any(key is node.value for key in table.children)


def _has_strides(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
    return is_plain and tensor.layout == torch.strided and not tensor.is_nested


def _route(node: Node) -> str:
    """Returns the path of the variable or class attribute from which it is shared."""
    steps = []
    while node.shared_by is not None and node not in steps:
        steps.append(node)
        parent, key = node.shared_by
        if not isinstance(parent.value, (dict, list, tuple, nn.Module)):
            return parent.path_to(key)
        node = parent
    return node.path
