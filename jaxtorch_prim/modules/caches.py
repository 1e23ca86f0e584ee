"""Caches that a module has filled from its own weights, before a call gives it others.

Nothing shows where a detached tensor came from. But a module that keeps such a cache for evaluation
has to drop it when training resumes, and so does that in its `train`.
"""

import contextlib
from typing import Any

import torch
from torch import nn

from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.modules.absent import Absent
from jaxtorch_prim.modules.snapshot import Snapshot
from jaxtorch_prim.objects.copying import Copy
from jaxtorch_prim.objects.walk import holds
from jaxtorch_prim.objects.watch import Watch


def may_have_caches(snapshot: Snapshot) -> bool:
    has_own_train = any(type(part).train is not nn.Module.train for part in snapshot.parts)
    return has_own_train and not snapshot.has_shared_parts and bool(snapshot.captured_tensors())


def clear_caches(snapshot: Snapshot, copy: Copy) -> None:
    """Takes the copy's module through `train()`, if all that does is to drop tensors.

    A `train` that computes, as one that takes an adapter out of the weights does, is undone.
    """
    tensors = [slot.tensor for slot in snapshot.weights.values()]
    absent = {id(x): Absent.like(x, torch.device("cpu"), UnsupportedCodeError) for x in tensors}
    copy.replace(snapshot.places, absent)
    watch, is_done = Watch(copy.nodes()), False
    with contextlib.suppress(Exception):
        copy.of(snapshot.module).train()
        is_done = True
    changes = watch.changes()
    only_drops = is_done and not any(_holds_tensors(change.new) for change in changes)
    has_cleared = only_drops and any(_holds_tensors(change.old) for change in changes)
    for change in changes:
        if change.key == "training" or not has_cleared:
            change.assign(change.old)


def _holds_tensors(value: Any) -> bool:
    return holds(value, lambda item: isinstance(item, torch.Tensor))
