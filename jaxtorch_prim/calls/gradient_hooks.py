"""The hooks on a module's parameters run in a call of their own, which comes before the real one.

In PyTorch a hook sees a parameter's whole gradient. That call has no rows and no shards, so JAX
sums over those before it comes to the hooks.
"""

import dataclasses
from collections.abc import Collection

import torch
from torch import nn

from jaxtorch_prim._compat.torch_tensors import gradient_hooks


@dataclasses.dataclass(frozen=True)
class HookedParameters:
    """The code of that call. It is the only code whose parameters get their hooks."""

    names: tuple[str, ...]

    def __call__(self, module: nn.Module) -> dict[str, torch.Tensor]:
        found = dict(module.named_parameters())
        return {name: found[name] for name in self.names}


def hooked_parameters(module: nn.Module, given: Collection[str]) -> HookedParameters:
    named = module.named_parameters()
    return HookedParameters(tuple(n for n, x in named if n in given and gradient_hooks(x)))
