"""The private layout of `torch.nn.Module`."""

import copy
import sys
import weakref
from typing import Any

import torch
from torch import nn


def parameter_table(module: nn.Module) -> Any:
    return module._parameters


def buffer_table(module: nn.Module) -> Any:
    return module._buffers


def submodule_table(module: nn.Module) -> Any:
    return module._modules


def copy_scripted(module: Any) -> torch.jit.ScriptModule:
    """A structural copy of a TorchScript module, whose attributes live in C++."""
    inner = copy.copy(module._c)
    for name, child in module._modules.items():
        inner.setattr(name, copy_scripted(child)._c)
    return torch.jit._recursive.wrap_cpp_module(inner)


def drop_compilation(replica: nn.Module) -> None:
    """Points a copy of a `torch.compile`d module at its own weights, and not the original's."""
    state = vars(replica)
    state.pop("_compiled_call_impl", None)
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is not None and isinstance(replica, frames.OptimizedModule):
        state["forward"] = state["_modules"]["_orig_mod"].__call__


def refresh_cached_weights(replica: nn.Module) -> None:
    """Updates the list of its weights that a recurrent layer keeps beside the parameters."""
    if isinstance(replica, nn.RNNBase):
        # Finding them up to date, forward does not try to flatten the weights in place.
        flat = [getattr(replica, name, None) for name in replica._flat_weights_names]
        replica._flat_weights = flat
        replica._flat_weight_refs = [None if w is None else weakref.ref(w) for w in flat]
