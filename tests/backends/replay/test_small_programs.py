"""Small programs run on one thread, and leave that thread's settings as they were."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends.replay import codegen
from support import DEVICE, assert_close, normal

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="about the CPU's threads")


@pytest.fixture
def teams(monkeypatch):
    """The number of threads that torch had in each call, of a team of 3."""
    seen, build, before = [], codegen.build, torch.get_num_threads()

    def watched(*args):
        run = build(*args)
        return lambda *operands: seen.append(torch.get_num_threads()) or run(*operands)

    monkeypatch.setattr(codegen, "build", watched)
    torch.set_num_threads(3)
    yield seen
    torch.set_num_threads(before)


def test_a_small_call_has_one_thread_and_gives_the_rest_back(teams):
    f, x = make_primitive(lambda x: (x @ x).tanh()), normal(8, 8)
    settings = torch.__config__.parallel_info()
    assert_close(f(x), jnp.tanh(x @ x), 1e-4, 1e-5)
    assert_close(jax.lax.map(f, x[None])[0], f(x))
    assert set(teams) == {1}
    assert torch.__config__.parallel_info() == settings


def test_a_failed_call_gives_them_back_too(teams):
    f = make_primitive(lambda x, i: x[i])
    with pytest.raises(Exception, match="out of bounds"):
        jax.jit(f)(normal(3), jnp.int32(5)).block_until_ready()
    assert (teams, torch.get_num_threads()) == ([1], 3)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (torch.sin, (300, 300)),
        (lambda x: x @ x, (200, 200)),
        (lambda x: F.conv1d(x, x, padding=2000), (1, 1, 4000)),
        (lambda x: F.scaled_dot_product_attention(x, x, x), (1, 1, 1000, 4)),
    ],
    ids=["large", "product", "long_kernel", "long_attention"],
)
def test_more_work_keeps_the_team(teams, function, shape):
    jax.jit(make_primitive(function))(normal(*shape)).block_until_ready()
    assert teams == [3]
