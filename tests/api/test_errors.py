"""Each documented error is raised where it says, and is also the built-in class of format 1."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, normal


def through_numpy(x):
    return x.new_tensor(x.detach().cpu().numpy() + np.random.rand(3))


CASES = [
    (errors.InvalidTypeError, TypeError, lambda: make_primitive(nn.Linear)),
    (errors.InvalidValueError, ValueError, lambda: make_primitive(torch.sin, backend="fast")),
    (errors.IntegerOverflowError, OverflowError, lambda: make_primitive(abs)(np.array([2**40]))),
    (
        errors.TracingError,
        RuntimeError,
        lambda: make_primitive(through_numpy, backend="graph")(normal(3)),
    ),
    (errors.MissingKeyError, RuntimeError, lambda: make_primitive(torch.rand_like)(normal(3))),
    (
        errors.BufferUpdateError,
        RuntimeError,
        lambda: make_primitive(nn.BatchNorm1d(3).to(DEVICE))(normal(2, 3)),
    ),
    (
        errors.DerivativeError,
        RuntimeError,
        lambda: jax.vjp(make_primitive(through_numpy), normal(3)),
    ),
    (
        errors.UnsupportedCodeError,
        RuntimeError,
        lambda: make_primitive(torch.Tensor.to_sparse)(normal(3)),
    ),
]


@pytest.mark.parametrize(("kind", "built_in", "call"), CASES, ids=[c[0].__name__ for c in CASES])
def test_the_class_of_an_error(kind, built_in, call):
    with pytest.raises(built_in) as raised:
        call()
    assert type(raised.value) is kind and isinstance(raised.value, errors.JaxTorchError)
