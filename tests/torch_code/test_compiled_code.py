import jax
import jax.numpy as jnp
import pytest
import torch
from agreement import assert_agrees
from torch import nn

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


def torchscript(name):
    """Torch 2.16 hides these functions. Its modules remain, and libraries still make them."""
    return getattr(torch.jit, name, None) or getattr(getattr(torch.jit, f"_{name}"), name)


script, trace = torchscript("script"), torchscript("trace")


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())


def compiled_in_place(module):
    module.compile(backend="eager")
    return module


COMPILERS = {
    "compile": lambda m: torch.compile(m, backend="eager"),
    "compile_in_place": compiled_in_place,
    "script": script,
    "scripted_part": lambda m: nn.Sequential(script(m), nn.Softplus()),
    "trace": lambda m: trace(m.eval(), torch.ones(4, 3)),
    "fx": torch.fx.symbolic_trace,
}


@pytest.mark.parametrize("name", COMPILERS)
def test_compiled_module(name, backend):
    compile_ = COMPILERS[name]
    assert_agrees(compile_(block()), normal(4, 3), backend, twin=compile_(block()))


def test_scripted_module_switches_mode(backend):
    f, x = make_primitive(script(nn.Dropout()), backend=backend), jnp.ones(100)
    assert_close(f.eval()(x), x)
    assert set(f.train()(x, rng=jax.random.key(0)).tolist()) == {0, 2}


def test_scripted_function_stays_right_once_torchscript_has_optimised_it(backend):
    @script
    def gated(x):
        return x * torch.sigmoid(x) + x.tanh()

    f, x = make_primitive(gated, backend=backend), normal(3)
    expected = jax.vmap(jax.value_and_grad(lambda x: jax.nn.silu(x) + jnp.tanh(x)))(x)
    for _ in range(4):
        gated(tensor(x, requires_grad=True)).sum().backward()
    for _ in range(4):
        assert_close((f(x), jax.grad(lambda x: f(x).sum())(x)), expected)


def test_compiled_function_is_still_compiled_afterwards(backend):
    runs = []

    def compiler(graph, example_inputs):
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    function, x = torch.compile(lambda x: x.sin() * x, backend=compiler), normal(3)
    f = make_primitive(function, backend=backend)
    assert_close(jax.grad(lambda x: f(x).sum())(x), jnp.cos(x) * x + jnp.sin(x))
    assert_close(f(x), jnp.sin(x) * x)
    runs.clear()
    assert_close(function(tensor(x)), jnp.sin(x) * x)
    assert runs == [1]
