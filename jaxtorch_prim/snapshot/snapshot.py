"""What a traced call reads of the user's objects, and the one comparison that finds a change."""

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from jaxtorch_prim._compat.torch_modules import buffer_table, parameter_table, submodule_table
from jaxtorch_prim._compat.torch_tensors import state_reader, storage_id
from jaxtorch_prim.errors import StaleTraceError
from jaxtorch_prim.snapshot.attributes import AttributeWatch
from jaxtorch_prim.snapshot.holders import ABSENT, Change, Holder
from jaxtorch_prim.snapshot.walker import walk

_CHANGED = "A weight or captured tensor changed"
_LAYER_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# By id, since copying a WeakSet is not safe while another thread adds to it.
_snapshots: "weakref.WeakValueDictionary[int, Snapshot]" = weakref.WeakValueDictionary()


class _Slot(NamedTuple):
    """An entry of a module's table, and what it held."""

    table: Any
    key: str
    seen: torch.Tensor | None
    path: str


class _Layers(NamedTuple):
    """A module's table of submodules, and what it held."""

    table: Any
    seen: tuple[nn.Module, ...]
    names: tuple[str, ...]
    is_wrapped: bool
    path: str


class Snapshot:
    """Covers the wrapped module, the tensors that the code has read, and the modules around those.

    It grows when a later trace, such as a derivative's, reads another tensor.
    """

    def __init__(
        self,
        wrapped: nn.Module | None = None,
        replaced: Collection[torch.Tensor] = (),
        roots: Mapping[str, Any] | None = None,
    ) -> None:
        """`replaced` are weights that come as operands. `roots` are searched for other modules."""
        # These are replaced, not updated: another thread may be reading them.
        self._tensors: dict[int, tuple[torch.Tensor, list[int]]] = {}
        self._states: tuple[tuple[Callable[[], list[int]], list[int]], ...] = ()
        self._slot_columns: tuple[Sequence[Any], ...] = (), (), (), ()
        self._slots: dict[tuple[int, str], _Slot] = {}
        self._layers: list[_Layers] = []
        self._sizes: list[tuple[Any, int, str]] = []
        self._stepped: str | None = None
        # By id, the tables of submodules of the modules whose structure is covered.
        self._covered: dict[int, Any] = {}
        self._paths: dict[int, str] = {}
        self._watches: dict[str, AttributeWatch] = {}
        self._wide_watch: AttributeWatch | None = None
        # The paths whose changes have no effect on later calls.
        self._harmless: frozenset[str] = frozenset()
        if wrapped is not None:
            self._watches["module"] = AttributeWatch({"module": wrapped}, keeps_mode=True)
        self._within_reach: list[tuple[str, weakref.ref[nn.Module]]] = []
        for path, value in walk({"module": wrapped, **(roots or {})}):
            if isinstance(value, torch.Tensor):
                self._paths[id(value)] = path
            elif isinstance(value, nn.Module) and value is not wrapped:
                self._within_reach.append((path, weakref.ref(value)))
                # No tensor will show whether the code uses a module that has none.
                if wrapped is None and not [*value.parameters(), *value.buffers()]:
                    self._watches[path] = AttributeWatch({path: value}, keeps_mode=False)
        parts = [] if wrapped is None else list(wrapped.named_modules(prefix="module"))
        for path, part in parts:
            self._add_structure(path, part, is_wrapped=True)
        # Code that runs on a private copy cannot be what fills a buffer or replaces an attribute.
        left_out = set(map(id, replaced))
        self._add_slots(slot for slot in _slots(parts) if id(slot.seen) not in left_out)
        # An attribute that the code never reads, such as a stored activation, is free to change.
        self._attributes = [slot for slot in _slots(parts, [vars]) if torch.is_tensor(slot.seen)]

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The tensors that torch owns, and that the programs read in place."""
        return [tensor for tensor, _ in self._tensors.values()]

    def change(self) -> str | None:
        """Returns what has changed and its path, as the start of a sentence, or None."""
        # It runs on every call, so Python looks at single tensors only once one has changed.
        for read, seen in self._states:
            if read() != seen:
                changed = (t for t, old in self._tensors.values() if state_reader([t])() != old)
                return self._describe(next(changed, None))
        tables, keys, held, _ = self._slot_columns
        try:
            is_replaced = any(map(operator.is_not, map(operator.getitem, tables, keys), held))
        except (KeyError, AttributeError):  # The second is TorchScript's.
            is_replaced = True
        for table, key, seen_tensor, path in self._slots.values() if is_replaced else ():
            is_kept = key in table and table[key] is seen_tensor
            if not is_kept and (seen_tensor is not None or path not in self._harmless):
                return f"{_CHANGED} ({path})"
        for layers in self._layers:
            if tuple(layers[0].values()) != layers[1] and (found := self._other_layer(layers)):
                return found
        for container, size, path in self._sizes:
            if len(container) != size:
                return f"A {type(container).__name__} changed its length ({path})"
        return self._stepped

    def is_outdated(self) -> bool:
        """Whether a new call must be traced again. A compiled one keeps the attributes it saw."""
        return bool(self.changed_attribute() or self.change() or self.changed_state())

    def watch_all_state(self, roots: Mapping[str, Any]) -> None:
        """Is for a graph with assumptions, which has to agree with its Python in every call."""
        self._wide_watch = AttributeWatch(roots, keeps_mode=True, follows_code=True)

    def changed_state(self) -> str | None:
        """Returns the path of a change to anything that `watch_all_state` covers, or None."""
        return self._wide_watch.change(self._counts_widely) if self._wide_watch else None

    def _counts_widely(self, change: Change) -> bool:
        # A new key is most likely one of a library's caches. A module's hooks are keyed by number.
        is_cached = (
            change.old is ABSENT and type(change.holder) is Holder and "hooks" not in change.path
        )
        return not is_cached and self._counts(change)

    def changed_attribute(self) -> str | None:
        """Returns the path of a plain attribute or hook that has changed, or None."""
        for watch in self._watches.values():
            if path := watch.change(self._counts):
                return path
        return None

    def ignore(self, paths: Iterable[str]) -> None:
        """Takes the paths of attributes whose changes have no effect on the code."""
        self._harmless = self._harmless.union(paths)

    def _counts(self, change: Change) -> bool:
        was_tensor, is_tensor = (isinstance(x, torch.Tensor) for x in (change.old, change.new))
        if was_tensor and is_tensor:
            # One that the code has not read, such as a kept activation, is free to change.
            return id(change.old) in self._tensors
        # A cache that the code would have filled may now hold something else.
        return is_tensor or change.path not in self._harmless

    def check(self) -> None:
        if change := self.change():
            raise StaleTraceError(
                f"{change} after this call was traced, and the call is compiled, queued or a "
                "pullback. Pass weights that change as arguments, with f.apply(params, ...), or "
                "trace the caller again after jax.clear_caches()."
            )

    def add_run(self, tensors: Collection[torch.Tensor], changed: Iterable[str]) -> None:
        """Takes the tensors that a run of the code has read, and the paths that it has changed."""
        self.ignore(changed)
        read = set(map(id, tensors))
        self._add_slots(slot for slot in self._attributes if id(slot.seen) in read)
        for prefix, reference in self._within_reach if read else ():
            if (module := reference()) is not None:
                slots = list(_slots(module.named_modules(prefix=prefix)))
                tables = {id(slot.table) for slot in slots if id(slot.seen) in read}
                # Batch norm's kernel does not count its writes to the statistics, but this does.
                counters = [s for s in slots if s.key == "num_batches_tracked"]
                used = [slot for slot in slots if id(slot.seen) in read]
                if self._add_slots([*used, *(s for s in counters if id(s.table) in tables)]):
                    self._add_parts_in_use(prefix, module, set())
                    watch = AttributeWatch({prefix: module}, keeps_mode=False)
                    self._watches = {prefix: watch} | self._watches
        self._add_tensors(tensors)

    def note_uncounted_writes(self, storages: Collection[int]) -> None:
        for tensor in self.tensors:
            if storage_id(tensor) in storages:
                self._stepped = self._describe(tensor)

    def _describe(self, tensor: torch.Tensor | None) -> str:
        return f"{_CHANGED} ({self._paths[id(tensor)]})" if id(tensor) in self._paths else _CHANGED

    def _add_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        if new := {id(tensor): tensor for tensor in tensors if id(tensor) not in self._tensors}:
            self._tensors = self._tensors | {i: (t, state_reader([t])()) for i, t in new.items()}
            read = state_reader(list(new.values()))
            self._states += ((read, read()),)
            _snapshots[id(self)] = self
            _follow_fused_optimisers()

    def _add_slots(self, slots: Iterable[_Slot]) -> bool:
        """Returns whether any of them is new."""
        new = {(id(s.table), s.key): s for s in slots if (id(s.table), s.key) not in self._slots}
        if new:
            self._slots = self._slots | new
            self._slot_columns = tuple(zip(*self._slots.values(), strict=True))
            self._paths.update((id(slot.seen), slot.path) for slot in reversed(new.values()))
            self._add_tensors(slot.seen for slot in new.values() if slot.seen is not None)
        return bool(new)

    def _add_structure(self, path: str, part: nn.Module, *, is_wrapped: bool) -> None:
        table = submodule_table(part)
        if id(table) in self._covered:
            return
        self._covered[id(table)] = table
        if len(table) or isinstance(part, _LAYER_LISTS):
            layers = dict(table.items())
            self._layers.append(_Layers(table, (*layers.values(),), (*layers,), is_wrapped, path))
        if isinstance(part, (nn.ParameterList, nn.ParameterDict)):
            self._sizes.append((part, len(part), path))

    def _add_parts_in_use(self, path: str, part: nn.Module, seen: set[int]) -> None:
        if id(part) not in seen and self._may_be_in_use(part):
            seen.add(id(part))
            self._add_structure(path, part, is_wrapped=False)
            self._add_slots(s for s in _slots([(path, part)], [parameter_table]) if s.seen is None)
            for name, child in part.named_children():
                self._add_parts_in_use(f"{path}.{name}", child, seen)

    def _may_be_in_use(self, part: nn.Module) -> bool:
        own = [id(tensor) for tensor in (*part.parameters(), *part.buffers())]
        return not own or not self._tensors.keys().isdisjoint(own)

    def _other_layer(self, layers: _Layers) -> str | None:
        now = {
            name: layer
            for name, layer in layers.table.items()
            if name in layers.names or f"{layers.path}.{name}" not in self._harmless
        }
        if tuple(now) != layers.names:
            differing = ", ".join(map(repr, sorted(now.keys() ^ layers.names))) or "their order"
            return f"A module's layers changed ({differing}, in {layers.path})"
        for name, old in zip(layers.names, layers.seen, strict=True):
            matters = layers.is_wrapped or old is None or self._may_be_in_use(old)
            if matters and not _alike(old, now[name]):
                return (
                    f"The layer '{name}', a {type(old).__name__}, was replaced (in {layers.path})"
                )
        return None


def _slots(
    parts: Iterable[tuple[str, nn.Module]],
    tables_of: Sequence[Any] = (parameter_table, buffer_table),
) -> Iterator[_Slot]:
    for path, part in parts:
        for table in (table_of(part) for table_of in tables_of):
            yield from (_Slot(table, key, held, f"{path}.{key}") for key, held in table.items())


def _alike(a: Any, b: Any) -> bool:
    """Whether two layers have the same type and settings, as when `forward` makes one anew."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, nn.Module):
        return _alike(vars(a), vars(b))
    if isinstance(a, dict):
        return _alike([*a.items()], [*b.items()])
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_alike, a, b))
    return isinstance(a, (int, float, str, set)) and a == b


@functools.cache
def _follow_fused_optimisers() -> None:
    """Their kernels write to the weights without counting it."""

    def after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        groups = [group for group in optimiser.param_groups if group.get("fused")]
        stepped = {storage_id(p) for g in groups for p in g["params"] if p.grad is not None} - {0}
        for reference in _snapshots.valuerefs() if stepped else ():
            if (snapshot := reference()) is not None:
                snapshot.note_uncounted_writes(stepped)

    register_optimizer_step_post_hook(after_step)
