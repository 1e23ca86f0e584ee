import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from jaxtorch_prim import make_primitive
from jaxtorch_prim.guard.draws import DrawCounter
from support import assert_close

KEY = jax.random.key(0)
ONES = np.ones(200, np.float32)


@pytest.fixture
def dropout(backend):
    f = make_primitive(nn.Dropout(0.5), backend=backend)
    return lambda x, key: f(x, rng=key)


def test_mask_is_a_function_of_the_key(dropout, jit):
    state, run = torch.get_rng_state(), jit(dropout)
    y = run(ONES, KEY)
    assert set(y.tolist()) == {0, 2} and 0.7 < y.mean() < 1.3
    assert_close(run(ONES, KEY), y, 0, 0)
    assert_close(run(ONES, jax.random.PRNGKey(0)), y, 0, 0)
    assert (run(ONES, jax.random.key(1)) != y).mean() > 0.3
    assert torch.equal(torch.get_rng_state(), state)


def test_derivatives_see_the_forward_mask(dropout, jit):
    y = dropout(ONES, KEY)
    for wrap in (lambda f: f, jax.checkpoint):
        assert_close(jit(jax.grad(wrap(lambda x: dropout(x, KEY).sum())))(ONES), y)
    assert_close(jit(lambda x: jax.jvp(lambda x: dropout(x, KEY), (x,), (x,)))(ONES), (y, y))


def test_mapping_over_keys_equals_a_loop(dropout, jit):
    keys = jax.random.split(KEY, 3)
    loop, mapped = jnp.stack([dropout(ONES, key) for key in keys]), jax.vmap(dropout, (None, 0))
    assert_close(jit(mapped)(ONES, keys), loop)
    assert_close(jit(jax.grad(lambda x: mapped(x, keys).sum()))(ONES), loop.sum(0))


@pytest.mark.parametrize("method", ["auto", "sequential", "expand_dims", "broadcast_all"])
def test_rows_that_share_a_key_share_a_mask(method, backend):
    f = make_primitive(nn.Dropout(0.5), backend=backend, vmap_method=method)
    rows = jax.vmap(lambda x: f(x, rng=KEY))(np.stack([ONES, 2 * ONES]))
    assert_close(rows, jnp.outer(jnp.array([1, 2]), f(ONES, rng=KEY)))


def test_draws_differ_from_each_other_and_agree_across_backends():
    def draws(x):
        return torch.stack([torch.rand_like(x), torch.rand_like(x), x.clone().uniform_()])

    eager, graph = (make_primitive(draws, backend=b)(ONES, rng=KEY) for b in ("eager", "graph"))
    assert_close(eager, graph, 0, 0)
    assert np.abs(np.corrcoef(eager) - np.eye(3)).max() < 0.3


def test_dropping_an_unused_draw_keeps_the_others(backend):
    f = make_primitive(lambda x: (F.dropout(x), F.dropout(x)), backend=backend)
    assert_close(jax.jit(lambda x: f(x, rng=KEY)[1])(ONES), f(ONES, rng=KEY)[1])


def test_random_slopes(backend):
    f = make_primitive(nn.RReLU(), backend=backend)
    assert_close(jax.grad(lambda x: f(x, rng=KEY).sum())(-ONES), -f(-ONES, rng=KEY))
    assert_close(f.eval()(-ONES), nn.RReLU().eval()(-torch.ones(200)))


def test_drawing_without_a_key_is_an_error(backend, jit):
    f = make_primitive(nn.Dropout(0.5), backend=backend)
    with pytest.raises(Exception, match=r"rng=.*f\.eval\(\)"):
        jit(f)(ONES).block_until_ready()
    assert_close(jit(f.eval())(ONES), ONES)


@pytest.mark.parametrize("rng", [0, np.zeros(2), jax.random.split(KEY), torch.Generator()])
def test_rng_must_be_one_key(rng):
    with pytest.raises(TypeError, match="single JAX key"):
        make_primitive(nn.Dropout())(ONES, rng=rng)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_global_python_generators_make_the_call_eager(draw):
    f = make_primitive(lambda x: x * draw())
    assert f.explain(ONES).startswith("Backend: eager")
    assert float(f(ONES)[0]) != float(f(ONES)[0])
    steps = jax.lax.scan(lambda _, __: (None, (f(ONES)[0], f(ONES)[0])), None, length=3)[1]
    assert len(np.unique(steps)) == 6
    with pytest.raises(Exception, match="rng="):
        jax.grad(lambda x: f(x).sum())(ONES)


def test_code_that_seeds_torch_gets_torch_s_numbers(backend):
    def seeded(x):
        torch.manual_seed(7)
        return x + torch.rand(200).to(x.device)

    state = torch.get_rng_state()
    found = make_primitive(seeded, backend=backend.replace("graph", "auto"))(ONES)
    found.block_until_ready()
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(found, seeded(torch.ones(200)))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_a_cuda_seed_of_the_codes_own_holds_only_inside_the_call(backend):
    def function(x):
        torch.cuda.manual_seed(1234)
        return x + torch.rand_like(x)

    before = torch.cuda.get_rng_state()
    found = make_primitive(function, backend=backend)(jnp.zeros(3)).block_until_ready()
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert_close(found, function(torch.zeros(3, device="cuda")))


def test_a_cuda_seed_steers_only_draws_on_cuda(monkeypatch):
    """A CPU generator stands in for the GPU's."""
    stand_in, gpu, counter = torch.Generator().manual_seed(5), torch.device("cuda:0"), DrawCounter()
    for name, value in {
        "is_available": lambda: False,
        "is_initialized": lambda: True,
        "default_generators": [stand_in],
        "get_rng_state": lambda _: stand_in.get_state(),
        "set_rng_state": lambda state, _: stand_in.set_state(state),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    with counter.marking(gpu):
        assert (counter.next(gpu), counter.steered) == (0, False)
        stand_in.manual_seed(1234)
        assert (counter.next(gpu), counter.next(torch.device("cpu"))) == (None, 1)
    assert counter.steered and stand_in.initial_seed() == 5
