"""An eager gradient keeps autograd's tape from its forward pass, as a cache."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim import make_primitive
from jaxtorch_prim.autograd import tapes
from support import DEVICE, assert_close, lasting_log, normal, tensor


def counted():
    """Returns a wrapped `sin(x) * x`, and a weak reference to a saved tensor of each run."""
    runs, note = lasting_log()

    def function(x):
        saved = x.sin()
        note(weakref.ref(saved.untyped_storage()))
        return saved * x

    return make_primitive(function, backend="eager"), runs


def reference(x):
    return jnp.sin(x) * x


def chain(f, length=6):
    return lambda x: jax.lax.scan(lambda x, _: (f(x) + 1, None), x, length=length)[0].sum()


def alive(runs):
    gc.collect()
    return sum(run() is not None for run in runs)


@pytest.mark.parametrize(
    ("loss", "calls"),
    [
        (lambda f: lambda x: f(x).sum(), 1),
        (lambda f: lambda x: f(f(x)).sum(), 2),
        (lambda f: lambda x: jax.vmap(f)(x).sum(), 3),
        (chain, 6),
    ],
)
def test_the_forward_pass_runs_once_and_leaves_nothing(loss, calls, jit):
    f, runs = counted()
    step = jit(jax.value_and_grad(loss(f)))
    for seed in range(4):
        runs.clear()
        x = normal(3, 2, seed=seed)
        assert_close(step(x), jax.value_and_grad(loss(reference))(x), 1e-4, 1e-5)
    assert len(runs) == calls
    assert alive(runs) == 0


def test_pullbacks_are_right_in_any_order_and_any_number_of_times():
    f, _ = counted()
    points = [normal(3, seed=seed) for seed in range(5)]
    for order in ([0, 1], [4, 4, 0, 3, 3], [2, 0, 4, 1, 3, 2]):
        pullbacks = [jax.vjp(f, x)[1] for x in points]
        for i in order:
            assert_close(pullbacks[i](points[0]), jax.vjp(reference, points[i])[1](points[0]))


def test_pullbacks_that_are_never_called_keep_no_more_than_gradients_have_used():
    f, runs = counted()
    for _ in range(3):
        jax.grad(lambda x: f(x).sum())(normal(3)).block_until_ready()
    kept = [jax.block_until_ready(jax.vjp(f, normal(3))) for _ in range(50)]
    assert len(kept) == 50
    assert alive(runs) == 1


def test_the_tapes_are_bounded_in_bytes(monkeypatch):
    f, runs = counted()
    x = jnp.linspace(0, 0.1, 10_000)
    # A tape holds the argument, the sine and the result.
    monkeypatch.setattr(tapes, "MOST_BYTES", 7 * x.nbytes)
    for _ in range(3):
        _, pullback = jax.block_until_ready(jax.vjp(chain(f), x))
        waiting = alive(runs)
        assert_close(pullback(1.0)[0], jax.grad(chain(reference))(x), 1e-4, 1e-5)
    assert waiting == 3


def test_a_tape_outlives_the_arrays_that_made_it():
    f, _ = counted()
    forward = jax.jit(lambda x: jax.vjp(f, x + 1))
    for seed in range(4):
        x = normal(1000, seed=seed)
        _, pullback = forward(x)
        jax.block_until_ready([x * k for k in range(9)])
        assert_close(pullback(x), jax.vjp(reference, x + 1)[1](x), 1e-4, 1e-5)


@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_checkpoint_finds_its_own_calls_weights_in_the_backward_pass(rate):
    module = nn.Sequential(nn.Linear(3, 3), nn.Dropout(rate), nn.Tanh()).to(DEVICE)

    def run(module, x):
        return checkpoint(module, x, use_reentrant=False)

    def gradient(backend):
        f, key = make_primitive(module, method=run, backend=backend), jax.random.key(0)
        return jax.jit(
            jax.grad(lambda a, b, x: f.apply(a, f.apply(b, x, rng=key), rng=key).sum(), (0, 1))
        )

    eager, graph = gradient("eager"), gradient("graph")
    for seed in range(4):
        args = {"0.weight": normal(3, 3, seed=seed)}, {"0.weight": normal(3, 3, seed=9)}, normal(3)
        assert_close(eager(*args), graph(*args))


def test_code_that_rejects_gradients_still_runs_where_its_pullback_is_unused():
    f = make_primitive(lambda x: torch.from_numpy(x.cpu().numpy() * 2).to(x.device))
    x = normal(3)
    for _ in range(3):
        found = jax.grad(lambda x: (jax.lax.stop_gradient(f(x)) * x).sum())(x)
        assert_close(found, tensor(x) * 2)


def test_a_rare_branch_may_skip_a_weight_or_reach_it_through_a_backward_pass_of_its_own():
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.x, ctx.layer = x.detach(), layer
            return layer(x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                ctx.layer(ctx.x).backward(gradient)
            return None, None

    def run(module, x):
        if x.sum() > 0:
            return module(x).sum()
        return (
            Reversible.apply(x.requires_grad_(), module).sum() if x[0] < -1 else module.bias.sum()
        )

    f = make_primitive(nn.Linear(2, 1, device=DEVICE), method=run, backend="eager")
    for rare, weight in (-1, 0), (-2, -2):
        step = jax.jit(jax.grad(f.apply))
        for value, expected in *[(3, 3)] * 3, (rare, weight):
            found = step(f.params(), jnp.full(2, float(value)))
            assert_close(found, {"weight": jnp.full((1, 2), expected), "bias": jnp.ones(1)})


@pytest.mark.parametrize("width", [3, 600])
def test_a_scan_gives_each_step_its_own_weights_hooks_and_state(width):
    module = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh()).to(DEVICE)
    module[1].bias.register_hook(lambda gradient: gradient * 2)

    def gradient(backend):
        f = make_primitive(module, backend=backend)

        def loss(stack, x):
            step = lambda carry, params: (f.apply_stateful(params, *carry)[::-1], None)  # noqa: E731
            return (jax.lax.scan(step, (f.buffers(), x), stack)[0][1] ** 2).mean()

        return jax.jit(jax.grad(loss, (0, 1)))

    eager, graph = gradient("eager"), gradient("graph")
    for seed in range(4):
        stack = {"0.weight": normal(3, width, width, seed=seed), "1.bias": normal(3, width)}
        assert_close(eager(stack, normal(4, width)), graph(stack, normal(4, width)))
