"""What the code reads changes after it was traced."""

import functools
import types

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor

REACHES = {
    "closure": lambda m: (lambda x: m(x), ()),
    "partial": lambda m: (functools.partial(lambda layers, x: layers[0](x), [m]), ()),
    "argument": lambda m: (lambda x, module: module(x), (m,)),
}
CHANGES = {
    "assign": lambda m: m[0].load_state_dict(
        nn.Linear(3, 3, device=DEVICE).state_dict(), assign=True
    ),
    "new layer": lambda m: m.append(nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("reach", REACHES)
def test_a_change_to_a_module_that_is_not_the_wrapped_one_is_seen(reach, change):
    module, x = nn.Sequential(nn.Linear(3, 3, device=DEVICE)), normal(3)
    function, more = REACHES[reach](module)
    f = make_primitive(function)
    compiled = jax.jit(lambda x: f(x, *more))
    compiled(x).block_until_ready()
    CHANGES[change](module)
    assert_close(f(x, *more), module(tensor(x)))
    with pytest.raises(Exception, match=r"f\.apply"):
        compiled(x).block_until_ready()


def test_a_module_whose_weights_are_not_read_is_free_to_change():
    module, x = nn.Sequential(nn.Linear(3, 3, device=DEVICE)), normal(3)
    compiled = jax.jit(make_primitive(lambda x: x * module[0].in_features))
    compiled(x).block_until_ready()
    CHANGES["assign"](module)
    assert_close(compiled(x), 3 * x)


def test_a_container_that_grows_is_seen():
    def run(module, x):
        return module["layers"](x) * sum(module["gains"], 1)

    module, x = nn.ModuleDict({"layers": nn.Sequential(), "gains": nn.ParameterList()}), normal(3)
    f = make_primitive(module, method=run)
    for name, item in ("layers", nn.Tanh()), ("gains", torch.ones(3, device=DEVICE)):
        f(x).block_until_ready()
        module[name].append(item)
        assert_close(f(x), run(module, tensor(x)))


@pytest.mark.parametrize("backend", ["graph", "xla"])
def test_the_step_of_a_fused_optimiser_is_seen(backend):
    module, other, x = nn.Linear(3, 2, device=DEVICE), nn.Linear(3, 2, device=DEVICE), normal(3)
    f, untouched = make_primitive(module, backend=backend), jax.jit(make_primitive(other))
    before = jax.block_until_ready((f(x), untouched(x)))
    module(tensor(x)).sum().backward()
    torch.optim.Adam(module.parameters(), 1.0, fused=True).step()
    assert_close((f(x), untouched(x)), (module(tensor(x)), before[1]))


@pytest.mark.parametrize("backend", ["graph", "xla"])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_a_derivative_of_another_function_than_the_value_s_is_refused(derivative, backend):
    settings, x = types.SimpleNamespace(gain=2.0), jnp.float32(1)
    f = make_primitive(lambda x: x * settings.gain, backend=backend)
    assert f(x) == 2
    settings.gain = 3.0
    with pytest.raises(RuntimeError, match=r"computes something else now.*make_primitive again"):
        derivative(f)(x)


def test_a_cache_that_the_first_trace_fills_is_no_change():
    @functools.cache
    def table(device):
        return torch.arange(3.0, device=device)

    f, x = make_primitive(lambda x: x.sin() * table(x.device).cos()), normal(3)
    assert_close(jax.grad(lambda x: f(x).sum())(x), jnp.cos(x) * jnp.cos(jnp.arange(3.0)))
