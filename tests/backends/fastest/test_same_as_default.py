"""Where XLA wins, a call still gives the default backend's values, errors and draws."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from forcing import choose
from torch import nn

from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends.fastest import backend
from jaxtorch_prim.backends.fastest.tuning import Choice
from support import AT_ANY_TIME, DEVICE, assert_close, lasting_log, normal, tensor


@pytest.fixture(autouse=True)
def _xla_wins(monkeypatch):
    choose(monkeypatch, "xla")


def fastest(fn, **options):
    return make_primitive(fn, backend="fastest", **options)


def value_and_gradient(function, x):
    leaf = tensor(x, requires_grad=True)
    value = function(leaf)
    return value, torch.autograd.grad(value, leaf)[0]


def test_code_that_checks_nothing_makes_no_call_into_libtorch():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()).to(DEVICE), normal(2, 3)
    f = fastest(model)
    step = jax.jit(jax.grad(lambda params: f.apply(params, x).sum()))
    assert "custom_call" not in step.lower(f.params()).as_text()
    model(tensor(x)).sum().backward()
    assert_close(step(f.params()), {name: p.grad for name, p in model.named_parameters()})


def test_only_a_call_that_takes_another_branch_runs_the_python():
    runs, note = lasting_log()

    def branching(x):
        note(1)
        return (x.sin() if x.sum() > 0 else x.square() * 3).sum()

    step = jax.jit(jax.value_and_grad(fastest(branching)))
    positive = jnp.abs(normal(5))
    expected = [value_and_gradient(branching, x) for x in (positive, -positive)]
    assert_close(step(positive), expected[0])
    before = len(runs)
    assert_close(step(positive), expected[0])
    assert len(runs) == before
    for _ in range(3):
        assert_close(step(-positive), expected[1])
        assert_close(step(positive), expected[0])
    rows = jnp.stack([positive, -positive, positive])
    assert_close(jax.vmap(step)(rows)[1], torch.stack([expected[i][1] for i in (0, 1, 0)]))


def test_a_kernel_that_a_branch_guards_does_not_raise_on_the_other_branch():
    def guarded(x):
        return torch.linalg.eigh(x @ x.T)[1].abs().sum() if x.isfinite().all() else x.new_zeros(())

    f, x = jax.jit(fastest(guarded)), normal(3, 3)
    assert_close(f(x), guarded(tensor(x)))
    assert f(x.at[0, 0].set(jnp.nan)) == 0


def test_an_error_that_the_code_catches_is_caught():
    def factor(x):
        try:
            return torch.linalg.cholesky(x)
        except RuntimeError:
            return x * 0

    f = jax.jit(fastest(factor, example_args=(jnp.eye(3),)))
    assert_close(f(4 * jnp.eye(3)), 2 * np.eye(3))
    assert_close(f(-jnp.eye(3)), np.zeros((3, 3)))


@pytest.mark.device_assertion
def test_a_bad_index_raises_pytorchs_error():
    f = fastest(nn.Embedding(10, 4).to(DEVICE))
    call, params = jax.jit(f.apply), f.params()
    assert_close(call(params, jnp.array([3])), params["weight"][3:4])
    with pytest.raises(AT_ANY_TIME, match="index out of range"):
        call(params, jnp.array([10])).block_until_ready()


def test_the_modules_own_weights_are_read_in_each_call():
    model, x = nn.Linear(3, 2).to(DEVICE), normal(4, 3)
    call = jax.jit(fastest(model))
    assert_close(call(x), model(tensor(x)))
    model.weight.data.mul_(2)
    assert_close(call(x), model(tensor(x)))
    with torch.no_grad():
        model.weight.mul_(2)
    with pytest.raises(AT_ANY_TIME, match=r"changed .*after this call was traced"):
        call(x).block_until_ready()


def test_a_key_draws_the_defaults_numbers():
    def noisy(x):
        common = nn.functional.dropout(x, 0.5) + torch.randn_like(x) + torch.rand_like(x)
        rare = torch.poisson(x.abs()) + torch.randperm(600, device=DEVICE)[:50]
        return common + rare + torch.distributions.Gamma(x.abs() + 1, 1).sample()

    keys, x = jax.random.split(jax.random.key(1), 3), normal(50)
    found, expected = (
        jax.jit(jax.vmap(lambda key, f=f: f(x, rng=key)))(keys)
        for f in (fastest(noisy), make_primitive(noisy))
    )
    assert_close(found, expected, atol=1e-5)


def test_masked_code_is_inlined_with_its_checks():
    def masked(x):
        y, inside = x.clone(), x.abs() < 1
        assert (x < 100).all(), "too large"
        y[inside] = x[inside].acos()
        return y.sum()

    f, xs = fastest(masked), normal(4, 6)
    step = jax.jit(jax.vmap(jax.value_and_grad(f)))
    assert f.explain(step, xs).count("Backend: xla") == 2
    rows = [value_and_gradient(masked, x) for x in xs]
    assert_close(step(xs), tuple(map(torch.stack, zip(*rows, strict=True))), atol=1e-5)
    with pytest.raises(AT_ANY_TIME, match="too large"):
        jax.block_until_ready(step(xs.at[1, 1].set(200)))


def wholly_masked(x):
    mask = torch.zeros(4, 4, device=DEVICE)
    mask[0] = torch.finfo(mask.dtype).min
    return nn.functional.scaled_dot_product_attention(x, x, x, mask).square().sum()


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.topk(3)[1], jnp.zeros(70)),
        (lambda x: x.kthvalue(20)[1], jnp.zeros(70)),
        (lambda x: torch.igamma(x, x), jnp.array([1e5])),
        (lambda x: x.int(), jnp.array([jnp.nan, 3e9, 2.5])),
    ],
)
def test_what_xla_answers_differently_gets_libtorchs_answer(function, x):
    assert_close(jax.jit(fastest(function))(x), function(tensor(x)))


def test_a_wholly_masked_row_of_attention_gets_pytorchs_gradient():
    x = normal(1, 2, 4, 8)
    found = jax.jit(jax.value_and_grad(fastest(wholly_masked)))(x)
    assert_close(found, value_and_gradient(wholly_masked, x), 1e-4, 1e-5)


class Bags(nn.EmbeddingBag):
    def forward(self, x):
        return super().forward(x.flatten(1).argsort()[:, :3] % 6)


class First(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


LAYERS = {
    "lstm": lambda: First(4, 3),
    "bags": lambda: Bags(6, 3),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0),
    "pooling": lambda: nn.Sequential(nn.Conv1d(4, 4, 2), nn.MaxPool1d(2), nn.Softmax(1)),
}


@pytest.mark.parametrize("winners", [("xla", "graph"), ("graph", "xla")], ids="-".join)
@pytest.mark.parametrize("name", LAYERS)
def test_the_forward_and_backward_programs_may_have_other_winners(name, winners, monkeypatch):
    remaining = list(winners)
    monkeypatch.setattr(backend, "remembered", lambda *_: Choice(remaining.pop(0), {}))
    model, x = LAYERS[name]().to(DEVICE), normal(2, 4, 4)
    f, twin = fastest(model), copy.deepcopy(model)
    found = jax.jit(jax.grad(lambda params: jnp.sin(f.apply(params, x)).sum()))(f.params())
    twin(tensor(x)).sin().sum().backward()
    assert not remaining
    assert_close(found, {name: p.grad for name, p in twin.named_parameters()}, 1e-3, 1e-5)


def test_xla_fuses_around_a_convolution_that_stays_in_libtorch(monkeypatch):
    choose(monkeypatch, "xla around heavy kernels")
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.SiLU()).to(DEVICE)
    f, x = fastest(model), normal(2, 8, 24, 24)
    step = jax.jit(jax.grad(lambda params: f.apply(params, x).mean()))
    text = step.lower(f.params()).as_text()
    assert "stablehlo.convolution" not in text
    assert "aten.convolution" in text and "stablehlo.multiply" in text
    model(tensor(x)).mean().backward()
    assert_close(step(f.params()), {name: p.grad for name, p in model.named_parameters()}, 1e-3)


def test_a_pullback_and_second_derivatives_are_right():
    def function(x):
        return torch.logsumexp(x * x.roll(1), 0)

    f, x = fastest(function), normal(4)
    expected = torch.autograd.functional.hessian(function, tensor(x))
    assert_close(jax.jit(jax.hessian(f))(x), expected, 1e-4, 1e-5)
    assert_close(jax.vjp(f, x)[1](1.0)[0], value_and_gradient(function, x)[1])


def test_a_kernel_with_a_repeated_operand_does_not_serve_one_with_two():
    def both(x, y):
        return torch.igamma(x, x), torch.igamma(x, y)

    x, y = jnp.array([1.0, 2.0]), jnp.array([5.0, 7.0])
    assert_close(jax.jit(fastest(both))(x, y), both(tensor(x), tensor(y)))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.softmax(0).log().sum(), [0, -90]),
        (lambda x: (x.exp() * 0.5).log().sum(), [0, -87]),
        (lambda x: (x[0] / x[1] / x[1]).detach() + x.sum(), [1e-30, 1e-25]),
        (lambda x: x.detach().std() + x[2], [1e20, -1e20, 3]),
    ],
)
def test_a_result_that_is_finite_in_pytorch_is_finite(function, x):
    x = jnp.array(x, jnp.float32)
    expected = value_and_gradient(function, x)
    assert expected[0].isfinite()
    assert_close(jax.jit(jax.value_and_grad(fastest(function)))(x), expected)


@pytest.mark.parametrize("descending", [False, True])
def test_ties_are_sorted_as_in_pytorch(descending):
    def order(x):
        return x.argsort(descending=descending)

    x = jnp.zeros(40)
    np.testing.assert_array_equal(jax.jit(fastest(order))(x), order(tensor(x)).cpu())


def test_a_bad_matrix_gives_what_pytorch_gives():
    def factor(a):
        return torch.linalg.cholesky_ex(a)[0]

    a = jnp.diag(jnp.array([4.0, 1.0, -1.0]))
    assert_close(jax.jit(fastest(factor))(a), factor(tensor(a)))
    with pytest.raises(AT_ANY_TIME, match="failed to converge"):
        jax.block_until_ready(jax.jit(fastest(torch.linalg.eigvalsh))(a * jnp.nan))
