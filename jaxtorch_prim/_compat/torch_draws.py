"""Hands one thread's random operators to Python, at no cost to the other operators.

A dispatch mode would call Python for every operator. This uses a dispatch key that torch leaves
free. Only random operators have a kernel for it, and only a thread that turns it on reaches them.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from jaxtorch_prim._compat.lookup import optional, required
from jaxtorch_prim._compat.torch_operators import OpOverload

Handler = Callable[[OpOverload, Any, dict[str, Any]], Any]

_KEY_NAME = "TESTING_ONLY_GenericMode"
# Torch keeps that key for its own tests, and may drop it. Every call is then watched.
_parse_key = optional("torch._C:_dispatch_key_parse")
_KEY = _parse_key(_KEY_NAME) if _parse_key else None
_ONLY_KEY = None if _KEY is None else required("torch._C:DispatchKeySet")(_KEY)
_set_included = required("torch._C:_dispatch_tls_set_dispatch_key_included")
_without_keys = required("torch._C:_ExcludeDispatchKeyGuard")
_operator_names = required("torch._C:_dispatch_get_all_op_names")
_has_kernel = required("torch._C:_dispatch_has_kernel_for_dispatch_key")

_library: list[torch.library.Library] = []
_registering = threading.Lock()
_thread = threading.local()


def can_handle_draws() -> bool:
    return _KEY is not None


def start_handling_draws(handler: Handler) -> None:
    """Has `handler(op, args, kwargs)` run this thread's random ATen operators."""
    if not _library:
        _register()
    _thread.handler = handler
    _set_included(_KEY, True)


def stop_handling_draws() -> None:
    _set_included(_KEY, False)
    _thread.handler = None


def _register() -> None:
    with _registering:
        if _library:
            return
        others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
        for full_name in _operator_names():
            namespace, _, name = full_name.partition("::")
            # A dispatch mode sees the parts of a composite operator too, and not the whole.
            if namespace != "aten" or _has_kernel(full_name, "CompositeImplicitAutograd"):
                continue
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            if not isinstance(op, OpOverload):
                continue
            if torch.Tag.nondeterministic_seeded in op.tags:
                aten.impl(op, functools.partial(_kernel, op), _KEY_NAME)
        _library.extend((others, aten))


def _kernel(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    with _without_keys(_ONLY_KEY):
        # Torch passes the key on to its own threads, as in a TorchScript fork.
        handler = getattr(_thread, "handler", None)
        return handler(op, args, kwargs) if handler else op(*args, **kwargs)
