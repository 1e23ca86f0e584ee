"""Code that branches on values gets a graph, and a call that breaks an assumption runs eagerly."""

import contextlib
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import AT_ANY_TIME, DEVICE, assert_close, lasting_log, normal, tensor

USUAL = [jnp.abs(normal(4, 3, seed=seed)) for seed in range(3)]
RARE = [-x for x in USUAL]


def branching(x):
    y = (x * 2).sin().T
    return (y @ x).exp() if x.sum() > 0 else (y.cos() @ x).T


def counting(x):
    return x.sin() * int((x[0] > 0).sum())


def comparing(x):
    return x.tanh() if torch.equal(x, x.abs()) and torch.allclose(x, x.relu()) else x**3


def writing(x):
    x.mul_(2)
    return x.exp_() if x.min() > 0 else x.sin()


def value_and_gradient(function, x):
    leaf = tensor(x, requires_grad=True)
    loss = function(leaf.clone()).square().sum()
    return loss, torch.autograd.grad(loss, leaf)[0]


def logged(function):
    runs, note = lasting_log()
    return (lambda x: (note(None), function(x))[1]), runs


@pytest.mark.parametrize("function", [branching, counting, comparing, writing])
def test_the_usual_branch_runs_no_python_and_the_other_is_right(function):
    code, runs = logged(function)
    f = make_primitive(code)
    value, step = jax.jit(f), jax.jit(jax.value_and_grad(lambda x: (f(x) ** 2).sum()))
    for x in (*USUAL, *RARE[:1], *USUAL):
        was_warm = x is USUAL[2]
        runs.clear()
        assert_close(value(x), function(tensor(x)))
        assert_close(step(x), value_and_gradient(function, x), 1e-4)
        assert not (was_warm and runs)
    for x in (*RARE, USUAL[0], *RARE, *USUAL):
        assert_close(step(x), value_and_gradient(function, x), 1e-4)


@pytest.mark.parametrize(
    "rows", [USUAL, RARE, [*USUAL[:2], RARE[0]]], ids=["usual", "rare", "mixed"]
)
def test_rows_need_not_agree(rows):
    code, runs = logged(branching)
    f = make_primitive(code)
    loss = lambda x: (f(x) ** 2).sum()  # noqa: E731
    expected = jnp.stack([value_and_gradient(branching, x)[1].cpu().numpy() for x in rows])
    in_a_loop = jax.grad(lambda xs: jax.lax.map(loss, xs).sum())
    for transformed in (
        jax.vmap(jax.grad(loss)),
        jax.grad(lambda x: jax.vmap(loss)(x).sum()),
        in_a_loop,
    ):
        step = jax.jit(transformed)
        for _ in range(3):
            runs.clear()
            assert_close(step(jnp.stack(rows)), expected, 1e-4)
        assert not runs


@pytest.mark.parametrize("x", [USUAL[0], RARE[0]], ids=["usual", "rare"])
def test_forward_mode_second_derivatives_and_checkpoints(x):
    def reference(x):
        y = jnp.sin(x * 2).T
        return jnp.where(x.sum() > 0, jnp.exp(y @ x), (jnp.cos(y) @ x).T)

    def derivatives(f):
        loss = lambda x: f(x).sum()  # noqa: E731
        pushed = jax.linearize(f, x)[1](x)
        return pushed, jax.hessian(loss)(x), jax.grad(jax.checkpoint(loss))(x), jax.jacrev(f)(x)

    found = jax.jit(lambda: derivatives(make_primitive(branching, example_args=(USUAL[0],))))()
    assert_close(found, derivatives(reference), 1e-4, 1e-4)


def test_a_graph_that_keeps_failing_is_tried_rarely_and_then_again():
    tries, note = lasting_log()

    @torch.library.custom_op("assumptions::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        note(None)
        return x.clone()

    counted.register_fake(torch.empty_like)
    code, runs = logged(lambda x: branching(counted(x)))
    f = jax.jit(make_primitive(code))
    f(USUAL[0]).block_until_ready()
    tries.clear()
    jax.block_until_ready([f(RARE[0]) for _ in range(100)])
    assert 100 < len(tries) < 110
    jax.block_until_ready([f(USUAL[0]) for _ in range(100)])
    runs.clear()
    f(USUAL[0]).block_until_ready()
    assert not runs


def test_a_donated_argument_is_whole_for_the_other_branch():
    f = jax.jit(make_primitive(writing), donate_argnums=0)
    assert_close(f(RARE[0] + 0), writing(tensor(RARE[0])))


def test_state_and_random_numbers_follow_each_branch():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros((), device=DEVICE))

        def forward(self, x):
            self.seen += 1
            if x.sum() < 0:
                self.seen += x.sum()
            return nn.functional.dropout(x)

    def step(backend):
        f = make_primitive(Noisy(), backend=backend)

        def loss(x):
            y, buffers = f.apply_stateful({}, f.buffers(), x, rng=jax.random.key(0))
            return y.sum() + buffers["seen"]

        return jax.jit(jax.value_and_grad(loss))

    for x in USUAL[0], RARE[0]:
        assert_close(step("auto")(x), step("eager")(x))
    assert step("auto")(RARE[0])[1].min() == 1


def checked(x):
    if x.isnan().any():
        raise ValueError("NaN in x")
    assert (x < 100).all()
    return x.sin()


@pytest.mark.parametrize("backend", ["auto", "graph", "xla"])
def test_a_branch_that_only_raises_suits_every_backend(backend):
    f = make_primitive(checked, backend=backend)
    step = jax.jit(jax.value_and_grad(lambda x: f(x).sum()))
    assert_close(step(RARE[0]), jax.value_and_grad(lambda x: jnp.sin(x).sum())(RARE[0]))
    bad = RARE[0].at[0, 0].set(200)
    if backend == "xla":
        assert all(np.isnan(x).all() for x in step(bad))
        return
    with pytest.raises(
        AT_ANY_TIME, match="AssertionError" if backend == "auto" else "condition at"
    ):
        jax.block_until_ready(step(bad))


@pytest.mark.parametrize("backend", ["graph", "xla"])
@pytest.mark.parametrize("function", [branching, counting])
def test_a_branch_that_computes_needs_a_fallback(function, backend):
    with pytest.raises(errors.TracingError, match="depends on values"):
        make_primitive(function, backend=backend)(USUAL[0])


def jittered(a):
    try:
        return torch.linalg.cholesky(a)
    except RuntimeError:
        return torch.linalg.cholesky(a + 10 * torch.eye(2, device=a.device))


def test_an_error_that_the_code_catches_leads_to_its_except_block():
    code, runs = logged(jittered)
    f = make_primitive(code)
    step = jax.jit(jax.value_and_grad(lambda a: (f(a) ** 2).sum()))
    step.lower(jnp.eye(2))
    for a, is_eager in (jnp.eye(2) + 1, False), (-jnp.eye(2), True):
        runs.clear()
        assert_close(step(a), value_and_gradient(jittered, a))
        assert bool(runs) == is_eager


@pytest.mark.parametrize("passes_weights", [False, True])
def test_a_module_that_moves_itself_to_its_input_traces(passes_weights):
    class Moving(nn.Sequential):
        def forward(self, x):
            self.to(x)
            self[1].float().to(x.device)
            return super().forward(x)

    module = Moving(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.GRUCell(3, 2)).to(DEVICE).eval()
    f = make_primitive(module, backend="graph")
    params = f.params() if passes_weights else {}
    found = jax.value_and_grad(lambda x: (f.apply(params, x) ** 2).sum())(USUAL[0])
    assert_close(found, value_and_gradient(module, USUAL[0]))
    captured = make_primitive(lambda x: module(x), backend="graph")
    assert_close(captured(USUAL[0]), module(tensor(USUAL[0])))


def test_a_loop_whose_length_depends_on_values_runs_eagerly():
    def halved(x):
        while x.norm() > 0.5:
            x = x / 2
        return x

    f = jax.jit(make_primitive(halved))
    for x in USUAL[0], USUAL[0] * 100, USUAL[0] / 100:
        assert_close(f(x), halved(tensor(x)))


def permute(x, order):
    if sorted(order.tolist()) != list(range(len(order))):
        raise ValueError("not a permutation")
    return x[order]


def test_example_args_serve_code_that_rejects_made_up_values():
    x, order = USUAL[0], jnp.array([2, 0, 3, 1])
    with pytest.raises(ValueError, match="not a permutation") as caught:
        jax.jit(make_primitive(permute))(x, order)
    assert "example_args" in caught.value.__notes__[0]
    f = make_primitive(permute, example_args=(torch.zeros(4, 3), torch.arange(4)))
    assert_close(jax.jit(f)(x, order), x[order])
    assert_close(jax.jit(jax.grad(lambda x: f(x, order)[0].sum()))(x)[2], np.ones(3))
    assert len(pickle.dumps(f)) == len(pickle.dumps(make_primitive(permute)))
    with pytest.raises(TypeError, match=r"example_args=\(x,\)"):
        make_primitive(permute, example_args=x)


def test_real_arguments_serve_where_there_are_any():
    x, order = USUAL[0], jnp.array([2, 0, 3, 1])
    assert_close(make_primitive(permute)(x, order), x[order])
    f = make_primitive(permute)
    assert_close(jax.jit(lambda x: f(x, order))(x), x[order])
    f = make_primitive(lambda x: x[x > 0].sum() if x.max() < 0 else 1 / 0)
    assert_close(jax.grad(f)(RARE[0]), np.zeros((4, 3)))


SCALE = 1.0


def test_a_graph_with_assumptions_follows_python_state_at_each_trace(jit, monkeypatch):
    class Scaled(nn.Module):
        def forward(self, x):
            return checked(x) * self.factor * settings["factor"] * SCALE

    module, settings, x = Scaled(), {"factor": 1.0}, USUAL[0]
    module.factor = 1.0
    f = make_primitive(module)
    changes = [
        functools.partial(monkeypatch.setitem, globals(), "SCALE"),
        functools.partial(settings.__setitem__, "factor"),
        functools.partial(setattr, module, "factor"),
    ]
    for number, change in enumerate(changes * 2, 1):
        change(float(number))
        value, gradient = jit(lambda x: f(x)), jit(jax.grad(lambda x: (f(x) ** 2).sum()))
        assert_close(value(x), module(tensor(x)))
        assert_close(gradient(x), value_and_gradient(module, x)[1])


def suppressing(x):
    with contextlib.suppress(RuntimeError):
        return torch.linalg.cholesky(x[:2, :2] * torch.eye(2, device=x.device)).sum()
    return x.sum()


def catching(attempt):
    def function(x):
        try:
            return attempt(x) if attempt else x.flatten()[(x[0] < 0).long() * 99].sum()
        except (RuntimeError, IndexError, ValueError):
            return x.sum()

    return function


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a bad index stops a GPU")
@pytest.mark.parametrize(
    "function",
    [
        suppressing,
        catching(None),
        catching(lambda x: torch.distributions.Normal(0.0, x).entropy().sum()),
        catching(lambda x: (nn.functional.one_hot(x.sign().long(), 3) * x[..., None]).sum()),
    ],
)
def test_other_errors_that_the_code_catches(function):
    f = jax.jit(make_primitive(function))
    for x in USUAL[0], RARE[0]:
        assert_close(f(x), function(tensor(x)))


def test_a_row_whose_result_is_a_constant_has_a_gradient_of_zero():
    f = make_primitive(
        lambda x: x[x > 0].sum() if (x > 0).any() else torch.zeros((), device=DEVICE)
    )
    step = jax.jit(jax.vmap(jax.grad(f)))
    for _ in range(3):
        assert_close(step(jnp.array([[1.0], [-1.0]])), np.array([[1.0], [0.0]]))


def test_example_args_may_hold_a_dict():
    batch = {"x": USUAL[0], "order": jnp.array([2, 0, 3, 1])}
    f = make_primitive(lambda batch: permute(**batch), example_args=(batch,))
    assert_close(jax.jit(f)(batch), USUAL[0][batch["order"]])
