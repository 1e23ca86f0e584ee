"""Torch's control flow and grouped products, with no call into libtorch."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, Experts, assert_close, normal, tensor


def exported(function, *args):
    """An export refuses any call into libtorch."""
    return jax.export.export(jax.jit(function))(*args)


class Net(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.layers, self.run = nn.ModuleList(nn.Linear(3, 3) for _ in range(2)), run

    def forward(self, x):
        return self.run(self, x)


def converging(net, x):
    def step(n, y):
        return n + 1, 0.5 * y + 0.1 * net.layers[0](y).sin() * y

    start = torch.zeros((), dtype=torch.int64, device=x.device), x
    return while_loop(lambda n, y: y.abs().max() > 0.2, step, start)[1]


def branches(net, x):
    for layer in net.layers:
        # The branch that is not taken has no finite derivative.
        x = torch.cond(x.min() > 0, lambda: layer(x.log()), lambda: x.cos())  # noqa: B023
    return x


def nested(net, x):
    def inner(y, n):
        return torch.cond(y.max() > 2, lambda y: y + 1, net.layers[0], (y,)), n + 2**40

    start = x, torch.arange(3, device=x.device)
    y, n = torch.cond(x.sum() > 0, inner, lambda y, n: (-y, n.clone()), start)
    return y + (n > 2**35)


def recurrent(net, x):
    def step(state, row):
        state = net.layers[0](state + row).tanh()
        return state, net.layers[1](state)

    last, rows = scan(step, x.new_zeros(3), x)
    return rows + last


@pytest.mark.parametrize("run", [branches, nested, recurrent, converging])
def test_values_and_gradients(run):
    net = Net(run).to(DEVICE)
    f, plain = (make_primitive(net, backend=name) for name in ("xla", "eager"))
    rows = jnp.stack([jnp.abs(normal(4, 3)), -jnp.abs(normal(4, 3)), jnp.full((4, 3), 0.5)])

    def step(f):
        return jax.value_and_grad(lambda p, x: jnp.sin(f.apply(p, x)).sum(), (0, 1))

    artefact = exported(step(f), f.params(), rows[0])
    assert f"stablehlo.{'case' if run in (branches, nested) else 'while'}" in artefact.mlir_module()
    for x in rows:
        assert_close(artefact.call(f.params(), x), step(plain)(f.params(), x), 1e-4, 1e-5)
    assert_close(jax.vmap(f)(rows), jnp.stack([*map(plain, rows)]), 1e-4, 1e-5)


def test_a_loop_whose_length_depends_on_values():
    def halved(x, limit):
        start = torch.zeros((), dtype=torch.int64, device=x.device), x
        return while_loop(lambda n, y: y.max() > limit, lambda n, y: (n + 1, y / 2), start)

    f, x = make_primitive(halved, backend="xla"), jnp.array([3.0, 40.0])
    for limit, count in (50, 0), (5, 3), (1, 6):
        assert_close(jax.jit(f)(x, jnp.float32(limit)), (count, x / 2**count))


@pytest.mark.parametrize(
    ("branch", "message"),
    [(lambda x: x[0], "Make them agree"), (torch.rand_like, "draws"), (torch.relu_, "writes to")],
)
def test_branches_that_cannot_be_staged(branch, message):
    f = make_primitive(lambda x: torch.cond(x.sum() > 0, branch, torch.sin, (x,)), backend="xla")
    with pytest.raises(errors.UnsupportedCodeError, match=message):
        f(normal(3), rng=jax.random.key(0))


def test_a_mixture_of_experts():
    net, x = Experts().to(DEVICE), normal(6, 8)
    f = make_primitive(net, backend="xla")
    step = jax.value_and_grad(lambda p: jnp.sin(f.apply(p, x)).sum())
    (loss := net(tensor(x)).sin().sum()).backward()
    expected = loss, {name: p.grad for name, p in net.named_parameters()}
    assert_close(exported(step, f.params()).call(f.params()), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("shapes", [((3, 4, 8), (8, 12)), ((4, 12), (12, 8)), ((12, 4), (3, 4, 8))])
def test_grouped_products_with_an_empty_group(shapes):
    def product(a, b, ends):
        return nn.functional.grouped_mm(a, b, offs=ends.int())

    args = *(normal(*shape) for shape in shapes), jnp.array([4, 4, 12])
    found = exported(make_primitive(product, backend="xla"), *args).call(*args)
    assert_close(found, product(*map(tensor, args)), 1e-4, 1e-5)
