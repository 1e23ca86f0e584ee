"""The table of strings that `jax.distributed` shares between the processes of a job."""

import contextlib

import jax

from jaxtorch_prim._compat.lookup import require_attributes, required

_state = required("jax._src.distributed:global_state")
require_attributes(_state, "client")


def published_value(key: str) -> str | None:
    """Returns what a process has published under this key. It does not wait for one."""
    if _state.client is not None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # There is no such key.
            return _state.client.key_value_try_get(key)
    return None


def agreed_value(key: str, proposal: str) -> str:
    """Returns the first proposal that any process has made for this key."""
    if _state.client is None:
        return proposal
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another was quicker.
        _state.client.key_value_set(key, proposal)
    return _state.client.key_value_try_get(key)
