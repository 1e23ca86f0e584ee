import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import AT_ANY_TIME, DEVICE, assert_close, normal

LARGEST = 2**31 - 1


class Counting(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("first", torch.tensor(3))
        self.register_buffer("second", torch.tensor(5))

    def forward(self, x):
        self.first += 1
        self.update(self.second)
        return x * self.second


UPDATES = {
    "kept": (lambda n: n, 5),
    "added": (lambda n: n.add_(7), 12),
    "scaled step": (lambda n: n.add_(2, alpha=3), 11),
    "twice": (lambda n: n.add_(1).add_(1), 7),
    "through a view": (lambda n: (n.view(1).mul_(2), n.add_(1)), 11),
    "down": (lambda n: n.add_(-1), 4),
}


@pytest.mark.parametrize("name", UPDATES)
def test_counters_advance_under_grad_and_vmap(name):
    update, expected = UPDATES[name]
    f = make_primitive(Counting(update).to(DEVICE), backend="graph")

    def loss(x, buffers):
        y, buffers = f.apply_stateful({}, buffers, x)
        return y.sum(), buffers

    step = jax.grad(loss, has_aux=True)
    assert_close(
        step(normal(2), f.buffers()), (jnp.full(2, expected), {"first": 4, "second": expected})
    )
    buffers = {"first": jnp.arange(3), "second": jnp.full(3, 5)}
    _, mapped = jax.vmap(step)(normal(3, 2), buffers)
    assert_close(mapped, {"first": jnp.arange(3) + 1, "second": jnp.full(3, expected)})


@pytest.mark.device_assertion
def test_the_counter_that_overflows_is_named():
    f = make_primitive(Counting(lambda n: n.add_(1)), backend="graph")
    buffers = {"first": jnp.array(LARGEST - 1), "second": jnp.array(LARGEST - 1)}
    assert f.apply_stateful({}, buffers, normal(2))[1]["second"] == LARGEST
    with pytest.raises(AT_ANY_TIME, match="'second' holds integers that overflow"):
        jax.block_until_ready(
            f.apply_stateful({}, buffers | {"second": jnp.array(LARGEST)}, normal(2))
        )
