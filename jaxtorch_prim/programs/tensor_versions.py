"""The user's tensors that a compiled call reads in place, and the check that they are unchanged.

It is all that a compiled call checks. For any other value, it keeps what it was traced with.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from jaxtorch_prim._compat.torch_tensors import state_reader, storage_id
from jaxtorch_prim.errors import StaleTraceError
from jaxtorch_prim.objects.walk import Node, Walk, owning_module

# By id, since copying a WeakSet is not safe while another thread adds to it.
_all: "weakref.WeakValueDictionary[int, TensorVersions]" = weakref.WeakValueDictionary()


class _Entry(NamedTuple):
    """Where a module holds a tensor that is read, or a submodule that has one."""

    table: Node
    key: str


class TensorVersions:
    """It grows when a later trace, such as a derivative's, reads another tensor."""

    def __init__(self, walk: Walk | None = None, weights: Collection[torch.Tensor] = ()) -> None:
        """`weights` are the module's own that the call does not replace."""
        self._nodes = walk.nodes if walk else {}
        self._weights = weights
        # These are replaced, not updated: another thread may be reading them.
        self._tensors: dict[int, tuple[torch.Tensor, list[int]]] = {}
        self._readers: tuple[tuple[Callable[[], list[int]], list[int]], ...] = ()
        self._entries: dict[_Entry, None] = {}
        self._columns: tuple[list[Any], list[str], list[Any]] = [], [], []
        self._stepped: str | None = None
        # Whether a caller that JAX has compiled may hold their values, and so never checks them.
        self.is_embedded = False

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._tensors.values()]

    def add(self, captured: Iterable[torch.Tensor], *, runs_python: bool) -> None:
        """Takes the tensors that a run has read. Python may read any weight, on another branch."""
        tensors = list(captured)
        # The code was given aliases of the weights, which do not follow `weight.data = ...`.
        storages = set(map(storage_id, tensors))
        tensors += (w for w in self._weights if runs_python or storage_id(w) in storages)
        entries = self._entries_above(tensors)
        # Batch norm's kernel does not count its writes to the statistics, but it counts batches.
        counters = (table.children.get("num_batches_tracked") for table, _ in entries)
        tensors += (counter for counter in counters if counter is not None)
        new = {id(tensor): tensor for tensor in tensors if id(tensor) not in self._tensors}
        if not new:
            return
        self._tensors = self._tensors | {i: (t, state_reader([t])()) for i, t in new.items()}
        read = state_reader(list(new.values()))
        self._readers += ((read, read()),)
        self._entries = entries = self._entries | entries
        self._columns = (
            [table.value for table, _ in entries],
            [key for _, key in entries],
            [table.children[key] for table, key in entries],
        )
        _all[id(self)] = self
        _follow_fused_optimisers()

    def _entries_above(self, tensors: Iterable[torch.Tensor]) -> dict[_Entry, None]:
        found: dict[_Entry, None] = {}
        pending = [self._nodes[id(tensor)] for tensor in tensors if id(tensor) in self._nodes]
        seen = set(pending)
        while pending:
            node = pending.pop()
            for table in node.referrers:
                if (module := owning_module(table)) is None:
                    continue
                keys = (key for key, child in table.children.items() if child is node.value)
                found.update((_Entry(table, key), None) for key in keys)
                if module not in seen:
                    seen.add(module)
                    pending.append(module)
        return found

    def change(self) -> str | None:
        """Returns what has changed and its path, as the start of a sentence, or None."""
        # It runs on every call, so Python looks at single tensors only once one has changed.
        for read, seen in self._readers:
            if read() != seen:
                changed = (t for t, old in self._tensors.values() if state_reader([t])() != old)
                return self._describe(next(changed, None))
        tables, keys, held = self._columns
        if any(map(operator.is_not, map(dict.get, tables, keys), held)):
            for table, key in self._entries:
                if (old := table.children[key]) is not table.value.get(key):
                    what = "A layer" if isinstance(old, nn.Module) else "A weight or other tensor"
                    return f"{what} was replaced ({table.path_to(key)})"
        return self._stepped

    def check(self) -> None:
        if change := self.change():
            raise StaleTraceError(
                f"{change} after this call was traced, and the call is compiled, queued or a "
                "pullback. Pass weights that change as arguments, with f.apply(params, ...), or "
                "trace the caller again after jax.clear_caches()."
            )

    def note_uncounted_writes(self, storages: Collection[int]) -> None:
        for tensor in self.tensors:
            if storage_id(tensor) in storages:
                self._stepped = self._describe(tensor)

    def _describe(self, tensor: torch.Tensor | None) -> str:
        # An alias of a weight has no path, and the weight has.
        storage = 0 if tensor is None else storage_id(tensor)
        alike = (t for t in self.tensors if t is tensor or (storage and storage_id(t) == storage))
        node = next((self._nodes[id(t)] for t in alike if id(t) in self._nodes), None)
        return "A weight or captured tensor changed" + (f" ({node.path})" if node else "")


def take_outdated_embeddings() -> bool:
    """Returns whether a compiled caller holds old values of a tensor. It says so only once."""
    alive = (reference() for reference in _all.valuerefs())
    outdated = [x for x in alive if x is not None and x.is_embedded and x.change()]
    for versions in outdated:
        versions.is_embedded = False
    return bool(outdated)


@functools.cache
def _follow_fused_optimisers() -> None:
    """Their kernels write to the weights without counting it."""

    def after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        groups = [group for group in optimiser.param_groups if group.get("fused")]
        stepped = {storage_id(p) for g in groups for p in g["params"] if p.grad is not None} - {0}
        for reference in _all.valuerefs() if stepped else ():
            if (versions := reference()) is not None:
                versions.note_uncounted_writes(stepped)

    register_optimizer_step_post_hook(after_step)
