"""Notices a change to a module's plain attributes or hooks, quickly enough for every call."""

import contextlib
import gc
from collections.abc import Collection

import torch
from torch import nn

from jaxtorch_prim.snapshot.holders import Attributes, Change, Holder, Items, holders


class AttributeWatch:
    """Covers a module's tree, and the collections and helper objects that hang on it."""

    def __init__(self, path: str, module: nn.Module, *, keeps_mode: bool) -> None:
        """With `keeps_mode`, a change between training and evaluation does not count."""
        found = holders({path: module}, follows_code=False)
        self._holders = [holder for holder in found if type(holder) in (Holder, Attributes, Items)]
        self._keeps_mode = keeps_mode
        self._read()

    def _read(self) -> None:
        self._seen = [holder.read() for holder in self._holders]
        targets = [holder.target for holder in self._holders]
        self._empty = [target for target in targets if not target]
        filled = [holder for holder in self._holders if holder.target]
        self._objects = [holder.target for holder in filled if type(holder) is Attributes]
        self._values = gc.get_referents(*self._objects)
        self._collections = [holder.target for holder in filled if type(holder) is not Attributes]
        self._copies = [
            dict(target) if isinstance(target, dict) else target.copy()
            for target in self._collections
        ]

    def change(self, ignored: Collection[str]) -> str | None:
        """Returns the path of something that has changed, other than these."""
        # Equality with a new tensor or array may raise.
        with contextlib.suppress(Exception):
            # No Python runs for each object: `get_referents` lists all the dicts' values at once.
            is_same = gc.get_referents(*self._objects) == self._values
            if is_same and not any(self._empty) and self._collections == self._copies:
                return None
        for holder, seen in zip(self._holders, self._seen, strict=True):
            for change in holder.changes_since(seen):
                if change.path not in ignored and self._counts(change):
                    return change.path
        self._read()
        return None

    def _counts(self, change: Change) -> bool:
        # The snapshot knows which tensors the code reads. Others, such as activations, may change.
        is_tensor = isinstance(change.old, torch.Tensor) and isinstance(change.new, torch.Tensor)
        is_attribute = isinstance(change.holder, Attributes)
        return not (is_attribute and (is_tensor or (change.key == "training" and self._keeps_mode)))
