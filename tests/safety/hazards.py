"""Ways to run Python at call time on either backend, and to see what a call raised."""

import contextlib
import itertools

import jax
import pytest
import torch

_numbers = itertools.count()


def at_call_time(function):
    """A custom operator with this Python as its kernel, and a result like its one argument."""
    name = f"safety::op{next(_numbers)}"
    op = torch.library.custom_op(name, function, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    return lambda x: op(x)


@contextlib.contextmanager
def fails(match):
    """JAX reports a failed call as a JaxRuntimeError, or from its fast path as a ValueError."""
    with pytest.raises((RuntimeError, ValueError), match=match) as caught:
        yield caught


def finish(f, *args, **kwargs):
    return jax.block_until_ready(f(*args, **kwargs))
