"""Random programs of views and writes, beside plain PyTorch."""

import random

import jax
import jax.numpy as jnp
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor

# Each makes a 4x4 tensor.
MAKES = [
    "{a} @ {b} / 4",
    "{a} * {b}",
    "{a} + {b}",
    "{a}.T",
    "{a}.T.contiguous()",
    "{a}.clone()",
    "{a}.sin()",
    "{a}.detach().cos()",
    "{a}.softmax(0) * 1",
    "{a}.tril()",
    "{a}.new_zeros(4, 4)",
    "{a}[i] * {b}",
    "torch.tanh({a}.detach(), out={a}.new_empty(0))",
    "{a}.new_empty(0).resize_(4, 4).copy_({a}.detach())",
]
# Most read one part of a storage and write another.
WRITES = [
    "{a}.mul_(0.5)",
    "{a}[:, 1].sin_()",
    "{a}.diagonal().add_({b}[0] * 1)",
    "{a}[0].copy_({a}[2].detach()).mul_(2)",
    "{a}[1].clamp_({a}[0].detach()).add_(1)",
    "{a}[i] = {b}[1] * 2",
    "torch.nn.functional.silu({a}, inplace=True)",
    "torch.mul({a}.detach()[0], 2, out={a}.detach()[1]).add_(1)",
    "torch.cumsum({a}.detach()[:2], 1, out={a}.detach()[2:]).neg_()",
    "torch.aminmax({b}.detach() * 1, dim=0, out=tuple({a}.detach()[:2]))[1].add_(1)",
    "torch._foreach_add_([{a}.detach()[0]], [{a}.detach()[3]])",
]


def program(seed):
    choose, names, lines = random.Random(seed), ["x", "w"], []
    for number in range(choose.randint(4, 9)):
        operands = {"a": choose.choice(names[-2:]), "b": choose.choice(names)}
        if choose.random() < 0.55:
            lines.append(f"v{number} = {choose.choice(MAKES).format(**operands)}")
            names.append(f"v{number}")
        elif "=" in (write := choose.choice(WRITES).format(**operands)).split("(")[0]:
            lines.append(write)
        else:
            lines.append(f"extra = scaled(extra, {write})")
    result = f"return {names[-1]} * w + {choose.choice(names)} * x + extra"
    return "\n    ".join(["def function(x, w, i):", "extra = w.sum()", *lines, result])


def scaled(extra, written):
    """Has autograd save what a write returned."""
    return extra * written if isinstance(written, torch.Tensor) else extra


def in_torch(function, x, w):
    leaves = tensor(x, requires_grad=True), tensor(w, requires_grad=True)
    y = function(*(leaf.clone() for leaf in leaves), torch.tensor(2, device=leaves[0].device))
    return torch.autograd.grad(y.sin().sum(), leaves), y.detach()


def valid_program(number):
    """PyTorch refuses most of them, for overwriting what it has saved."""
    for seed in range(1000 * number, 1000 * (number + 1)):
        text, names = program(seed), {"torch": torch, "scaled": scaled}
        exec(text, names)
        try:
            in_torch(names["function"], normal(4, 4), normal(4, 4))
        except RuntimeError:
            continue
        return text, names["function"]
    raise AssertionError("no valid program")


@pytest.mark.parametrize("backend", ["graph", "xla"])
@pytest.mark.parametrize("number", range(25))
def test_values_and_gradients(number, backend):
    text, function = valid_program(number)
    print(text)
    f, xs, w = make_primitive(function, backend=backend), normal(2, 4, 4), normal(4, 4, seed=1)

    def loss(x, w):
        y = f(x, w, jnp.int32(2))
        return jnp.sin(y).sum(), y

    step, expected = jax.grad(loss, (0, 1), has_aux=True), in_torch(function, xs[1], w)
    assert_close(jax.jit(step)(xs[1], w), expected, 1e-3, 1e-3)
    rows = jax.jit(jax.vmap(step, (0, None)))(xs, w)
    assert_close(jax.tree.map(lambda array: array[1], rows), expected, 1e-3, 1e-3)


RELAYOUTS = [
    "u = v[1]; v.t_(); v.mul_(x); y = u",
    "u = v[1]; v.t_(); y = u * x",
    "u = v[:]; u.t_(); u.mul_(x); y = v",
    "u = v[:]; u.t_(); v.mul_(x); y = u",
    "u = v[:]; u.t_(); u[1].mul_(x[0]); y = v",
    "u = v[:]; u.t_(); z = u[1]; u.t_(); y = z * x",
    "v.t_(); v[1].mul_(x[0]); y = v",
]


@pytest.mark.parametrize("lines", RELAYOUTS)
def test_gradient_where_a_layout_changes_in_place(lines):
    names = {}
    exec(f"def function(w, x): v = w + w; {lines}; return (y * y * x).sum()", names)
    function, w, x = names["function"], normal(3, 3), normal(3, 3, seed=1)
    leaf = tensor(w, requires_grad=True)
    expected = torch.autograd.grad(function(leaf, tensor(x)), leaf)[0]
    assert_close(jax.grad(make_primitive(function))(w, x), expected, 1e-4, 1e-5)


RESIZES = [
    "v = x + 1; torch.mul(x[:2], 2, out=v.detach()); y = v.double()",
    "v = x + 1; v.detach().resize_(2); y = v * 2",
    "v = (x * x[0]).view(3, 3, 1).unbind(2)[0][None]; torch.mul(x.T, 2, out=v.detach()); y = v",
]


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("lines", RESIZES)
def test_a_resize_changes_no_other_tensor(lines):
    names = {"torch": torch}
    exec(f"def function(x): {lines}; return y.float()", names)
    function, xs = names["function"], normal(2, 3, 3)
    expected = torch.stack([function(tensor(x)) for x in xs])
    assert_close(jax.vmap(make_primitive(function))(xs), expected)
