"""Constants that the code makes on first use are part of its graph."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.quasirandom import SobolEngine

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, assert_close, lasting_log, normal, tensor


class Lazy(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make, self.table = make, None
        self.layer = nn.Linear(3, 3, device=DEVICE)
        self.register_buffer("grid", torch.linspace(1, 2, 3, device=DEVICE))

    def forward(self, x):
        if self.table is None:
            self.table = self.make(self).to(x.device)
        padded = torch.zeros(4, device=x.device)
        padded[1:] = self.layer(x)
        return (padded[:3] * self.table).sin().sum()


def through_numpy(tensor):
    return torch.from_numpy(np.cumsum(tensor.numpy(force=True), 0))


CONSTANTS = {
    "sobol": lambda _: SobolEngine(3, scramble=True, seed=1).draw(4),
    "generator": lambda _: torch.randn(3, generator=torch.Generator().manual_seed(2)),
    "buffer through numpy": lambda module: through_numpy(module.grid * 2),
    "weight through numpy": lambda module: through_numpy(module.layer.bias),
}


def value_and_gradient(module, x):
    x = tensor(x, requires_grad=True)
    value = copy.deepcopy(module)(x)
    return value, torch.autograd.grad(value, x)[0]


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "auto") for name in CONSTANTS), ("sobol", "xla")]
)
def test_mapped_gradients_run_no_python(name, backend):
    runs, note = lasting_log()
    module, xs = Lazy(CONSTANTS[name]), normal(4, 3)
    f = make_primitive(module, method=lambda m, x: note(0) or m(x), backend=backend)
    step = jax.jit(jax.vmap(jax.value_and_grad(f))).lower(xs).compile()
    runs.clear()
    expected = zip(*(value_and_gradient(module, x) for x in xs), strict=True)
    assert_close(step(xs), tuple(map(torch.stack, expected)), 1e-4, 1e-5)
    assert not runs
    assert module.table is None


def test_a_constant_follows_the_weights_that_a_call_gives():
    module, x = Lazy(CONSTANTS["weight through numpy"]), normal(3)
    f = make_primitive(module)
    step = jax.jit(f.apply)
    for seed in range(2):
        bias = normal(3, seed=seed)
        other = copy.deepcopy(module)
        other.layer.bias.data = tensor(bias)
        assert_close(step({"layer.bias": bias}, x), other(tensor(x)))


def test_a_constant_follows_a_write_that_nothing_counts():
    module, x = Lazy(CONSTANTS["buffer through numpy"]), normal(3)
    step = jax.jit(jax.value_and_grad(make_primitive(module)))
    for _ in range(2):
        assert_close(step(x), value_and_gradient(module, x))
        module.grid.data.mul_(3)


def test_what_is_made_from_the_first_argument_is_no_constant():
    class Normalised(Lazy):
        def forward(self, x):
            if self.table is None:
                self.table = CONSTANTS["sobol"](self).to(x.device) / x.detach().norm()
            return x * self.table

    with pytest.raises(errors.UnsupportedCodeError, match="'table'"):
        jax.jit(make_primitive(Normalised(None)))(jnp.ones(3))
