"""The same call gives the same result or the same error, whatever was called before."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim import make_primitive
from support import normal

KEY = jax.random.key(0)


class SquareInNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, u):
        (x,) = ctx.saved_tensors
        return x.new_tensor(2 * x.detach().cpu().numpy() * u.detach().cpu().numpy())


def writes_a_literal(x):
    out = torch.zeros(3, device=x.device)
    out[1:] = x[1:] ** 2
    return out


CODE = {
    "leaves torch": lambda x: x.new_tensor(np.sin(x.detach().cpu().numpy())),
    "leaves torch in its backward": SquareInNumpy.apply,
    "is constant": lambda x: x.detach() * 2,
    "writes its argument": lambda x: x.mul_(2).sin(),
    "writes a literal": writes_a_literal,
    "branches": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "rewinds the generator": lambda x: checkpoint(
        lambda t: t.sin() * torch.rand_like(t), x, use_reentrant=False
    ),
}
# Every other pair has a value.
REFUSED = {
    "leaves torch": {"grad", "jvp", "hessian"},
    "leaves torch in its backward": {"jvp", "hessian"},
}
TRANSFORMS = {
    "value": lambda f, x: f(x),
    "grad": lambda f, x: jax.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,))[1],
    "vmap": lambda f, x: jax.vmap(f)(jnp.stack([x, -x])),
    "hessian": lambda f, x: jax.hessian(lambda x: f(x).sum())(x),
}


def outcome(name, f):
    try:
        return np.asarray(TRANSFORMS[name](lambda x: f(x, rng=KEY), normal(3))).tolist()
    except (RuntimeError, ValueError) as error:
        # JAX gives a failed call either class, and its first line has ours.
        return str(error).partition("\n")[0]


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("code", CODE)
def test_transformations_in_any_order(code, backend):
    def wrap():
        return make_primitive(CODE[code], backend=backend)

    alone = {name: outcome(name, wrap()) for name in TRANSFORMS}
    assert {name for name in alone if isinstance(alone[name], str)} == REFUSED.get(code, set())
    order = random.Random(code).sample(list(TRANSFORMS), len(TRANSFORMS))
    # Between them, the two put each transformation both before and after each other one.
    for names in (order, order[::-1]):
        f = wrap()
        assert {name: outcome(name, f) for name in names} == alone, names
