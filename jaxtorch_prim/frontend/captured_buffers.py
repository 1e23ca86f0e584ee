"""Refuses assignments to the buffers of captured modules, which no tensor operator shows."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from jaxtorch_prim._compat.torch_modules import buffer_table
from jaxtorch_prim.errors import UnsupportedCodeError
from jaxtorch_prim.tracing.guard import OperatorGuard


@contextlib.contextmanager
def captured_buffers_fixed(guard: OperatorGuard, private: nn.Module | None) -> Iterator[None]:
    """Refuses `self.buffer = ...` on a module that is older than the call, and not in `private`."""
    thread = threading.get_ident()

    def check(module: nn.Module, name: str, new: Any) -> None:
        old = buffer_table(module).get(name) if threading.get_ident() == thread else None
        if old is None or old is new or guard.owns(old):
            return
        if private is None or not any(part is module for part in private.modules()):
            raise guard.stop(
                UnsupportedCodeError(
                    f"The torch code assigns to the buffer '{name}' of a {type(module).__name__} "
                    "that it captured. Wrap that module itself and call f.apply_stateful, or set "
                    "has_side_effect=True."
                )
            )

    with register_module_buffer_registration_hook(check):
        yield
