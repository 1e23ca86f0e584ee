"""Each path through the code gets a graph, from the first call that takes it."""

import random
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian

from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends import runnable
from support import AT_ANY_TIME, DEVICE, assert_close, lasting_log, normal, tensor


def logged(function):
    runs, note = lasting_log()
    return make_primitive(lambda *args: (note(None), function(*args))[1]), runs


def gradients(function, rows):
    return torch.stack([jacobian(function, tensor(row)) for row in rows])


def three_ways(x):
    if x[0] > 0:
        return x.sin().sum()
    return x[x > -1].exp().sum() if x[1] > 0 else (x**3).sum()


@pytest.mark.parametrize("signs", [[1] * 31 + [-1], [1, -1] * 5, [-1] * 7])
def test_each_group_of_rows_runs_on_its_own_graph(signs):
    f, runs = logged(three_ways)
    step = jax.jit(jax.vmap(jax.value_and_grad(f)))
    rows = normal(len(signs), 4)
    rows = rows.at[:, 0].set(jnp.abs(rows[:, 0]) * jnp.array(signs))
    for turn in range(3):
        runs.clear()
        assert_close(
            step(rows[::-1] if turn else rows)[1][:: -1 if turn else 1],
            gradients(three_ways, rows),
            1e-4,
        )
        assert not (turn and runs)


class Gated(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return (y.sin() if x[0] > 0 else y[y > 0].square()).sum()


def test_a_shared_weight_gets_the_sum_over_all_groups():
    model, rows = Gated(4, 5).to(DEVICE), normal(13, 4)
    f = make_primitive(model)
    step = jax.jit(jax.value_and_grad(lambda p: (jax.vmap(f.apply, (None, 0))(p, rows) ** 2).sum()))
    loss = sum(model(tensor(row)) ** 2 for row in rows)
    loss.backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    for _ in range(3):
        value, found = step(f.params())
        assert_close((value, dict(found)), (loss, expected), 1e-4, 1e-5)


def test_a_hook_that_looks_for_nan_gets_a_graph():
    def potential(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(lambda g: g.nan_to_num() if g.isnan().any() else g)
        return y.sqrt().nansum()

    f, runs = logged(potential)
    step = jax.jit(jax.grad(f))
    for turn, x in enumerate([[1.0, 4], [2.0, -1], [3.0, 4], [-2.0, 1]]):
        runs.clear()
        assert_close(step(jnp.array(x)), jacobian(potential, tensor(jnp.array(x))))
        assert not (turn > 1 and runs)
    assert "gets its graph from its first call" in f.explain(jnp.ones(2))


def test_a_backward_graph_takes_over_its_forward_graph_s_values():
    f = make_primitive(lambda x: x[x > 0].exp().tanh().sum())
    step, x = jax.jit(jax.grad(lambda x: f(x) ** 2)), normal(8)
    for _ in range(2):
        expected = step(x).block_until_ready()
    calls = []
    run = runnable.Runnable.run

    def spied(self, operands, forward):
        with torch.profiler.profile() as profile:
            results = run(self, operands, forward)
        calls.extend(event.name for event in profile.events() if event.cpu_parent is None)
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runnable.Runnable, "run", spied)
        assert_close(step(x), expected, 0, 0)
    assert calls.count("aten::nonzero") == calls.count("aten::exp") + calls.count("aten::exp_") == 1


def test_pullbacks_may_be_reordered_repeated_and_kept():
    function = lambda x: x[x > 0].exp().sum()  # noqa: E731
    f = make_primitive(function)
    forward = jax.jit(jax.vmap(lambda x: jax.vjp(f, x)))
    backward = jax.jit(jax.vmap(lambda pullback: pullback(1.0)[0]))
    batches = [normal(4, 6, seed=seed) for seed in range(4)]
    for rows in batches:
        assert_close(backward(forward(rows)[1]), gradients(function, rows))
    pullbacks = [forward(rows)[1] for rows in batches]
    for rows, pullback in zip(batches[::-1], pullbacks[::-1], strict=True):
        reversed_rows = jax.tree.map(lambda x: x[::-1], pullback)
        assert_close(backward(reversed_rows), gradients(function, rows[::-1]))
        for _ in range(2):
            assert_close(backward(pullback), gradients(function, rows))


def test_a_gradient_through_a_scan():
    def drift(x):
        y = x.clone()
        y[x > 0] = x[x > 0].sqrt() - 0.7
        return y + 0.3

    def in_torch(x):
        for _ in range(5):
            x = drift(x)
        return x.square().sum()

    f, runs = logged(drift)
    loss = lambda x: (jax.lax.scan(lambda x, _: (f(x), None), x, length=5)[0] ** 2).sum()  # noqa: E731
    step = jax.jit(jax.vmap(jax.grad(loss)))
    for seed in range(4):
        rows = normal(3, 6, seed=seed)
        runs.clear()
        assert_close(step(rows), gradients(in_torch, rows), 1e-3, 1e-5)
        assert not (seed and runs)


def test_paths_that_never_come_again_stop_being_recorded():
    f, runs = logged(lambda x, n: x * sum(range(int(n))))
    step = jax.jit(f)
    for n in range(12):
        runs.clear()
        assert step(jnp.ones(1), jnp.array(n)) == sum(range(n))
    assert len(runs) == 1


def test_an_error_in_one_row_is_the_code_s_own():
    def checked(x):
        if x.min() < 0:
            raise ValueError("a negative length")
        return x.sqrt()

    f = jax.jit(jax.vmap(make_primitive(checked)))
    with pytest.raises(AT_ANY_TIME, match="a negative length"):
        f(jnp.ones((4, 2)).at[2, 0].set(-1)).block_until_ready()
    assert_close(f(jnp.full((4, 2), 4.0)), jnp.full((4, 2), 2.0))


def test_a_call_that_records_leaves_the_user_s_own_draws_alone():
    """The user's thread goes on meanwhile. Here it draws in the middle of the recording."""
    drawn, note = lasting_log()

    def elsewhere(_):

        thread = threading.Thread(
            target=lambda: note((torch.rand(()).item(), random.random(), np.random.rand()))
        )
        thread.start()
        thread.join()

    draw = type(note)(elsewhere)
    f = jax.jit(make_primitive(lambda x: x.sin() if x[0] > 0 else (draw(None), x.cos())[1]))
    f(jnp.ones(2)).block_until_ready()

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    seed()
    assert_close(f(-jnp.ones(2)), jnp.cos(jnp.ones(2)))
    elsewhere(None)
    found = drawn.copy()
    drawn.clear()
    seed()
    for _ in found:
        elsewhere(None)
    assert len(found) > 1 and found == drawn


def test_a_path_is_not_recorded_with_a_class_attribute_that_has_changed():
    class Settings:
        gain = 2.0

    f = jax.jit(make_primitive(lambda x: (x if x[0] > 0 else x.sin()) * Settings.gain))
    assert f(jnp.ones(1)) == 2
    Settings.gain = 3.0
    assert f(jnp.ones(1)) == 2
    with pytest.raises(AT_ANY_TIME, match=r"'Settings.gain' has changed"):
        f(-jnp.ones(1)).block_until_ready()


def test_a_rare_branch_that_draws_from_numpy_is_not_frozen():
    f = jax.jit(make_primitive(lambda x: x if x[0] > 0 else x * np.random.rand()))
    assert len({f(-jnp.ones(1)).item() for _ in range(4)}) == 4
