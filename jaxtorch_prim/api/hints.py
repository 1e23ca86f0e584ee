"""Advice for a call that has failed, from what it was given. A call that works never gets here."""

import contextlib
import inspect
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from jaxtorch_prim.calls.wrapped_code import WrappedCode
from jaxtorch_prim.errors import BufferUpdateError, JaxTorchError, MissingKeyError
from jaxtorch_prim.modules import weights

_KEY_KEYWORDS = "key", "keys", "rngs", "prng", "prng_key", "rng_key", "dropout_rng"
_MODE_KEYWORDS = "train", "training", "is_training", "deterministic", "inference"
_JAX_VALUE = re.compile(r"\b(\w*Tracer|ArrayImpl)\b")
_TENSOR_IN_JAX = re.compile(r"abstract array.*torch|requires ndarray.*torch", re.DOTALL)
# What users of torch and Flax look for on a wrapper.
_INSTEAD = {
    "parameters": "Use f.params().",
    "named_parameters": "Use f.params().",
    "named_buffers": "Use f.buffers().",
    "state_dict": "Use f.params() and f.buffers().",
    "load_state_dict": "Use f.load(state_dict).",
    "forward": "Call f itself, or f.apply(params, ...).",
    "init": "Torch has initialised the weights already: use f.params().",
}


def add(error: Exception, hint: str) -> None:
    """Puts it in the message of an error of ours. One of the torch code's own keeps its message."""
    if hint in str(error) or hint in getattr(error, "__notes__", ()):
        return
    if isinstance(error, JaxTorchError):
        error.args = (f"{error} {hint}",)
    else:
        error.add_note(hint)


def about_arguments(
    error: Exception, code: WrappedCode, args: Any, kwargs: Mapping[str, Any]
) -> Iterator[str]:
    """For mistakes that show only as an error of the torch code, far from their cause."""
    if isinstance(error, JaxTorchError):
        return
    text, signature = str(error), _signature(code)
    for position, value in enumerate(args):
        if _holds_keywords(value, signature):
            yield (
                f"args[{position}] is a dict of the code's own keywords. To pass it as such, write "
                "**batch in place of batch."
            )
    if not isinstance(error, (TypeError, AttributeError)):
        return
    given = {f"args[{i}]": x for i, x in enumerate(args)} | dict(kwargs)
    for name, value in given.items():
        if "list" in text and _is_list_of_numbers(value):
            yield f"{name} is a list, and the code got it as one. For a tensor, use jnp.asarray."
    if _TENSOR_IN_JAX.search(text):
        yield (
            "The wrapped code gets torch tensors, which JAX's functions do not take. Use torch's "
            "there, or wrap the JAX function with make_torch_function."
        )
    elif _JAX_VALUE.search(text):
        yield "The wrapped code has met a JAX array. Only its arguments become tensors: pass it in."
    if _lacks_module_parameter(code, args, kwargs):
        yield "A function for method= gets the module first: method=lambda module, x: module(x)."


def about_wrapper_use(
    error: Exception, code: WrappedCode, args: Any, kwargs: Mapping[str, Any]
) -> Iterator[str]:
    """For the wrong method or keyword of a wrapper. The Flax and Equinox layers have others."""
    if isinstance(error, (MissingKeyError, BufferUpdateError)) and _is_training(code):
        yield "The module is in training mode. For inference, use f.eval()."
    if isinstance(error, JaxTorchError):
        return
    for name in kwargs:
        if f"unexpected keyword argument {name!r}" not in str(error):
            continue
        if name in _KEY_KEYWORDS:
            yield f"Pass a random key as rng=, not as {name}=."
        elif name in _MODE_KEYWORDS and code.module is not None:
            yield f"In place of {name}=, choose the mode with f.train() or f.eval()."
    if code.module is None or not args or not isinstance(args[0], Mapping) or not args[0]:
        return
    kinds = {slot.name: slot.kind for slot in weights.slots(code.module)}
    found = {kinds[name] for name in args[0] if name in kinds}
    if weights.PARAMETER in found:
        yield "The torch code got the parameters as its first argument. Use f.apply(params, ...)."
    elif found:
        yield (
            "The torch code got the buffers as its first argument. Use "
            "f.apply_stateful(params, buffers, ...)."
        )


def about_attribute(module: nn.Module | None, name: str) -> str:
    """Returns what to use in place of an attribute that a wrapper lacks. May be empty."""
    if module is None or name.startswith("_"):
        return ""
    if name in _INSTEAD:
        return _INSTEAD[name]
    if not hasattr(module, name):
        return ""
    if hasattr(nn.Module, name):
        return f"Call .{name}() on the module itself, before you wrap it."
    if inspect.ismethod(getattr(module, name)):
        return f"To call that method of the module, use make_primitive(module, method={name!r})."
    return f"Read it from the module itself: module.{name}."


def _signature(code: WrappedCode) -> inspect.Signature | None:
    function: Any = code.function
    if code.module is not None and function is operator.call:
        function = "forward"
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        is_name = isinstance(function, str)
        return inspect.signature(getattr(code.module, function) if is_name else function)
    return None


def _holds_keywords(value: Any, signature: inspect.Signature | None) -> bool:
    if signature is None or not isinstance(value, Mapping) or not value:
        return False
    return all(key in signature.parameters for key in value)


def _is_list_of_numbers(value: Any) -> bool:
    if type(value) is not list or not value:
        return False
    return type(value[0]) in (int, float) or _is_list_of_numbers(value[0])


def _lacks_module_parameter(code: WrappedCode, args: Any, kwargs: Mapping[str, Any]) -> bool:
    is_own = code.module is not None and inspect.isfunction(code.function)
    signature = _signature(code) if is_own else None
    if signature is None or next(iter(signature.parameters), "") == "self":
        return False
    return _binds(signature, args, kwargs) and not _binds(signature, (None, *args), kwargs)


def _binds(signature: inspect.Signature, args: Any, kwargs: Mapping[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _is_training(code: WrappedCode) -> bool:
    return code.mode if isinstance(code.mode, bool) else any(code.mode.values())
