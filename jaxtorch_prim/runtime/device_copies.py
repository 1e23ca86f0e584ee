"""Copies of torch's own tensors on other devices, shared by every program that reads them."""

import threading
import weakref
from collections.abc import Hashable

import torch

from jaxtorch_prim._compat.torch_modes import no_dispatch_modes
from jaxtorch_prim._compat.torch_tensors import state_reader, storage_id
from jaxtorch_prim.ir.layouts import restrided

_copies: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()
# One for each device. A thread waits for its GPU while it holds one, and that wait may end only
# when another GPU's thread has joined a collective.
_locks: dict[torch.device, threading.Lock] = {}


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Not to be written to. It is copied again once it has changed, or no one holds the copy."""
    if tensor.device == device:
        return tensor
    # Nothing shows when these have changed.
    if not storage_id(tensor) or tensor.is_inference():
        return tensor.detach().to(device)
    view = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
    key = *state_reader([tensor])(), tensor.dtype, view, device
    # Out of a guard's sight, which would take the copy for its call's own.
    with _locks.setdefault(device, threading.Lock()), no_dispatch_modes():
        copy = _copies.get(key)
        if copy is None:
            original = tensor.detach()
            # `to` may close gaps, and the graph was recorded with these strides.
            copy = _copies[key] = restrided(original.to(device), original.stride())
            # So that no other storage takes its identity.
            vars(copy)["original"] = original
            if copy.is_cuda:
                # Calls on other streams will read it too.
                torch.cuda.current_stream(device).synchronize()
        return copy
