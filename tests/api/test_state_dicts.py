"""`f.apply` and `f.load` take a whole state dict."""

import jax
import jax.numpy as jnp
import pytest
from torch import nn

from jaxtorch_prim import errors, make_primitive, to_jax
from support import AT_ANY_TIME, DEVICE, assert_close, normal, tensor

X = normal(4, 3)


def net():
    """Each has its own values, in its buffers too."""
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).to(DEVICE)
    module[2].weight = module[0].weight
    module(tensor(X))
    return module.eval()


def test_a_call_uses_every_entry(any_backend):
    f = make_primitive(net(), backend=any_backend)
    compiled = jax.jit(f.apply)
    for other in net(), net():
        expected, state = other(tensor(X)), other.state_dict()
        assert_close(f.apply(state, X), expected, atol=1e-5)
        assert_close(compiled(to_jax(state, copy=True), X), expected, atol=1e-5)


def test_load():
    module, other = net(), net()
    make_primitive(module).load(other.state_dict())
    assert_close(module.state_dict(), other.state_dict())


def test_an_update_to_a_buffer_is_not_lost(jit):
    f = make_primitive(net()).train()
    with pytest.raises(errors.BufferUpdateError, match="apply_stateful"):
        jit(f.apply)(f.params() | f.buffers(), X)


def test_a_tied_weight_has_one_value(jit):
    f = make_primitive(net())
    with pytest.raises(AT_ANY_TIME, match=r"'0.weight' and '2.weight' are one tied weight"):
        jit(f.apply)(f.params() | {"2.weight": jnp.eye(3)}, X).block_until_ready()


def test_a_tied_weight_with_two_values_is_nan_on_xla():
    f = make_primitive(net(), backend="xla")
    assert jnp.isnan(jax.jit(f.apply)(f.params() | {"2.weight": jnp.eye(3)}, X)).all()


def test_a_tied_weight_has_one_gradient():
    f = make_primitive(net())
    gradient, weight = jax.grad(lambda p: f.apply(p, X).sum()), f.params()["0.weight"]
    assert_close(
        gradient({"2.weight": weight})["2.weight"], gradient({"0.weight": weight})["0.weight"]
    )
    with pytest.raises(errors.DerivativeError, match=r"only '0\.weight'"):
        gradient({"0.weight": weight, "2.weight": weight})
