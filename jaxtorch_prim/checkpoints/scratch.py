"""A copy of a module on which its own code for loading can run, and leave the user's alone."""

from collections.abc import Callable

import torch
from torch import nn

from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.modules import weight_rules, weights
from jaxtorch_prim.modules.private_copy import scripted_copies
from jaxtorch_prim.modules.snapshot import Snapshot
from jaxtorch_prim.objects.copying import Copy


def scratch_copy(module: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """Returns a copy that has `replace(weight)` in place of each weight."""
    snapshot = Snapshot(None, module, {}, {})
    if route := snapshot.shared_route(snapshot.weights):
        raise UnsupportedCodeError(weight_rules.unfollowed_route(route))
    objects = Copy(snapshot.copied, scripted_copies(snapshot.scripted))
    copy = objects.of(module)
    tensors = {id(slot.tensor): replace(slot.tensor) for slot in snapshot.weights.values()}
    objects.replace(snapshot.places, tensors)
    for slot in list(weights.slots(copy)):
        if id(slot.tensor) in tensors:  # TorchScript's tables are out of the walk's reach.
            slot.table[slot.attribute] = tensors[id(slot.tensor)]
    return copy
