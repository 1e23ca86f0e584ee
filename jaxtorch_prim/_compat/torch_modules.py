"""The private layout of `torch.nn.Module`."""

import copy
import functools
import sys
import types
import weakref
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat.lookup import require_attributes, required

require_attributes(nn.Module(), "_parameters", "_buffers", "_modules", "_compiled_call_impl")
require_attributes(nn.Module(), "_forward_hooks", "_apply", "_non_persistent_buffers_set")
require_attributes(nn.Module(), "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
require_attributes(nn.Module(), "_load_from_state_dict", "_forward_hooks_with_kwargs")
require_attributes(nn.Module(), "_get_backward_hooks", "_get_backward_pre_hooks")
require_attributes(nn.RNNBase, "_flat_weights_names", "_flat_weight_refs")

# The attributes in which a module keeps its weights and submodules.
MODULE_TABLES = "_parameters", "_buffers", "_modules"
# The attribute in which a state dict keeps the version number of each submodule.
MODULE_VERSIONS = "_metadata"


def parameter_table(module: nn.Module) -> Any:
    return module._parameters


def buffer_table(module: nn.Module) -> Any:
    return module._buffers


def submodule_table(module: nn.Module) -> Any:
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether a buffer is part of the module's `state_dict`."""
    return buffer not in module._non_persistent_buffers_set


def forward_hooks(module: nn.Module) -> Any:
    return module._forward_hooks


def hooks_with_keywords(module: nn.Module) -> Any:
    """The keys of those forward hooks that also get the call's keyword arguments."""
    return module._forward_hooks_with_kwargs


def forward_pre_hooks(module: nn.Module) -> Any:
    return module._forward_pre_hooks


def has_backward_hooks(module: nn.Module) -> bool:
    """Counts those that are registered for all modules too."""
    return any(module._get_backward_hooks()) or bool(module._get_backward_pre_hooks())


def customises_loading(module: nn.Module) -> bool:
    """Whether `load_state_dict` does more to this part than copy tensors by their names."""
    if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
        return True
    methods = "load_state_dict", "_load_from_state_dict", "set_extra_state"
    kind, own = type(module), vars(module)
    return any(getattr(kind, x) is not getattr(nn.Module, x) or x in own for x in methods)


def position_in_file(tensor: torch.Tensor) -> int:
    """Where the storage starts, for a tensor that `torch.load` has put on the meta device."""
    position = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    return -1 if position is None else position


def is_scripted(module: object) -> bool:
    return is_scripted_class(type(module))


def is_scripted_class(cls: type) -> bool:
    """Torch is removing TorchScript. Without it, no module is scripted."""
    return issubclass(cls, getattr(torch.jit, "ScriptModule", ()))


def copy_scripted(module: Any) -> nn.Module:
    """Returns a structural copy of a TorchScript module, whose attributes live in C++."""
    inner = copy.copy(module._c)
    for name, child in module._modules.items():
        inner.setattr(name, copy_scripted(child)._c)
    return required("torch.jit._recursive:wrap_cpp_module")(inner)


def drop_compilation(replica: nn.Module) -> None:
    """Points a copy of a `torch.compile`d module at its own weights, and not the original's."""
    state = vars(replica)
    state.pop("_compiled_call_impl", None)
    # Dynamo takes seconds to import, and no module is compiled until it has been.
    if "torch._dynamo" in sys.modules and isinstance(replica, _compiled_module_type()):
        state["forward"] = state["_modules"]["_orig_mod"].__call__


@functools.cache
def _compiled_module_type() -> type:
    return required("torch._dynamo:OptimizedModule")


def _refresh_cached_weights(replica: nn.Module) -> None:
    """Updates the list of its weights that a recurrent layer keeps beside the parameters."""
    if isinstance(replica, nn.RNNBase):
        # Finding them up to date, forward does not try to flatten the weights in place.
        flat = [getattr(replica, name, None) for name in replica._flat_weights_names]
        replica._flat_weights = flat
        replica._flat_weight_refs = [None if w is None else weakref.ref(w) for w in flat]


def stop_flattening(replica: nn.Module) -> None:
    """Many models call `flatten_parameters`. It would move weights that are not the copy's own."""
    if isinstance(replica, nn.RNNBase):
        vars(replica)["flatten_parameters"] = _do_nothing


def _do_nothing() -> None:
    pass


def allow_idle_conversions(replica: nn.Module) -> None:
    """Lets `self.to(x)` run on fake parameters that need no conversion. Torch would swap them."""
    for part in replica.modules():
        if not is_scripted(part) and part._parameters:
            vars(part)["_apply"] = types.MethodType(_apply, part)


def _apply(module: Any, convert: Any, *args: Any, **kwargs: Any) -> Any:
    kept = module._parameters
    with torch.no_grad():
        is_idle = all(tensor is None or convert(tensor) is tensor for tensor in kept.values())
    vars(module)["_parameters"] = dict.fromkeys(kept) if is_idle else kept
    try:
        return type(module)._apply(module, convert, *args, **kwargs)
    finally:
        vars(module)["_parameters"] = kept
        _refresh_cached_weights(module)
