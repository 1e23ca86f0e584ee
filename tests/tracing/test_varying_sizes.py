"""Code whose inner sizes depend on values has graphs, under every transformation."""

import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian, jacobian

from jaxtorch_prim import make_primitive
from jaxtorch_prim.ir.formulas import FUNCTIONS, Formula, applied, symbol_named
from support import AT_ANY_TIME, DEVICE, assert_close, lasting_log, normal, tensor


def pairs(x):
    first, second = (torch.cdist(x, x) < 1.5).triu(1).nonzero(as_tuple=True)
    return (((x[first] - x[second]).norm(dim=-1) + 1) ** -6).sum()


def piecewise(x):
    y, inside = torch.zeros_like(x), x > 0
    y[inside] = x[inside].sqrt()
    y[~inside] = x[~inside] ** 2
    return (y * x).sum()


def counted_by_item(x):
    count = (x > 0).sum().item()
    assert isinstance(count, int)
    return (x.flatten()[:count] * torch.arange(count, device=x.device)).sin().sum() / (count + 1)


def grouped(x):
    kinds, inverse, counts = (x * 2).long().unique(return_inverse=True, return_counts=True)
    sums = x.new_zeros(kinds.shape[0]).index_add(0, inverse.flatten(), x.flatten())
    return (sums / counts).square().sum()


def triples(x):
    """As TorchANI finds the angles at each atom: it sorts both ends of every pair."""
    ends = (torch.cdist(x, x) < 2).triu(1).nonzero().T.contiguous()
    atoms, order = ends.view(-1).sort(stable=True)
    degrees = atoms.unique_consecutive(return_counts=True)[1]
    others = ends.flip(0).view(-1)[order]
    weights = torch.repeat_interleave(degrees).view(2, -1).cumsum(0).view(-1)
    return (x[atoms] * x[others] * weights[:, None]).sin().sum()


def with_self_loops(x):
    rows = torch.cat([x[x[:, 0] > 0], x])
    return (rows[1:] * rows[:-1]).softmax(0).square().sum()


def shifted(x):
    selected, y = x[x > 0], torch.zeros_like(x).view(-1)
    selected[1:] *= 2
    y[: selected.shape[0]] = selected
    return (y * x.view(-1)).sum()


def changed_mask(x):
    y = x.clone()
    first = y[y > 0].sum()
    y[0].neg_()
    mask = y > 0
    second = y.detach()[mask].square().sum()
    mask[1] = True
    return first * second + y[mask].sum() + y[y > 0].sin().sum()


CODE = {
    "a mask that changes": changed_mask,
    "equal counts": lambda x: (x[x > 0] * x.cos()[-x < 0]).sum(),
    "writes to slices": shifted,
    "losses": lambda x: F.mse_loss(x[x > -1], x.cos()[x > -1]) + x[x < 1].std(),
    "pairs": pairs,
    "piecewise": piecewise,
    "mean": lambda x: x[x > -1].sin().mean(),
    "two masks": lambda x: (x[x > 0] * x.cos()[x > 0]).sum(),
    "masked_select": lambda x: x.masked_select(x[:, :1] > 0).exp().sum(),
    "item": counted_by_item,
    "unique": grouped,
    "repeats": lambda x: x[:, 0].repeat_interleave((x[:, 1].abs() * 2).long()).sin().sum(),
    "triples": triples,
    "cat": with_self_loops,
    "outer": lambda x: (x[x > 0][:, None] * x[x < 0]).sin().sum() + x[x > -1].max(),
}


def logged(function, **options):
    runs, note = lasting_log()
    return make_primitive(lambda *args: (note(None), function(*args))[1], **options), runs


def by_rows(function, rows):
    return torch.stack([function(tensor(row)) for row in rows])


@pytest.mark.parametrize("name", CODE)
def test_values_and_derivatives_run_no_python(name):
    function = CODE[name]
    f, runs = logged(function)
    ask = jax.jit(
        lambda rows: (
            jax.value_and_grad(f)(rows[0]),
            jax.vmap(jax.value_and_grad(f))(rows),
            jax.hessian(f)(rows[1]),
        )
    )
    for seed in range(3):
        rows = normal(4, 6, 3, seed=seed)
        runs.clear()
        (value, gradient), mapped, matrix = ask(rows)
        values, gradients = by_rows(function, rows), by_rows(lambda x: jacobian(function, x), rows)
        assert_close((value, gradient), (values[0], gradients[0]), 1e-4, 1e-4)
        assert_close(mapped, (values, gradients), 1e-4, 1e-4)
        assert_close(matrix, hessian(function, tensor(rows[1])), 1e-3, 1e-3)
        assert not (seed and runs)


@pytest.mark.parametrize("name", sorted(CODE.keys() - {"outer"}))
def test_rows_of_different_sizes_are_vectorised(name):
    f = make_primitive(CODE[name])
    assert "It is vectorised over 4 rows.\n" in f.explain(jax.vmap(f), normal(4, 6, 3)) + "\n"


def test_a_region_without_a_rule_loops_alone():
    f = make_primitive(lambda x: x[x > 0].cumprod(0).sin().sum())
    assert "but these operators loop over them: 1 cumprod." in f.explain(jax.vmap(f), normal(4, 6))


@pytest.mark.parametrize("name", ["pairs", "piecewise", "two masks", "repeats"])
def test_rows_that_select_nothing_or_one_element(name):
    far = 10 * jnp.arange(-18.0, 0).reshape(6, 3).at[:, 1].set(0.01)
    rows = jnp.stack([far - 0.02, far.at[0, 0].set(0.5), normal(6, 3)])
    found = jax.jit(jax.vmap(jax.grad(make_primitive(CODE[name]))))(rows)
    assert_close(found, by_rows(lambda x: jacobian(CODE[name], x), rows), 1e-4, 1e-4)


def test_a_nan_stays_in_its_row():
    rows = normal(3, 6, 3).at[1, 0, 0].set(jnp.inf)
    function = lambda x: x[x > 0].log_softmax(0).sum() + x[x > 0].cumsum(0).sum()  # noqa: E731
    assert_close(jax.vmap(make_primitive(function))(rows), by_rows(function, rows), 1e-4)


@pytest.mark.device_assertion
def test_an_index_out_of_range_does_not_read_another_row():
    f = jax.jit(jax.vmap(make_primitive(lambda x, i: x[x > 0][i[x > 0]].sum())))
    x = jnp.array([[1.0, -1, 2], [3, 4, 5]])
    assert f(x, jnp.array([[-1, 9, 0], [2, 2, 0]])).tolist() == [3, 13]
    with pytest.raises(AT_ANY_TIME, match="out of bounds"):
        f(x, jnp.array([[2, 0, 0], [0, 0, 0]])).block_until_ready()


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 5), nn.SiLU(), nn.Linear(5, 3))

    def forward(self, x):
        source, target = (torch.cdist(x, x) < 1.5).nonzero().T
        return torch.zeros_like(x).index_add(0, target, self.net(x[source] - x[target])).sin().sum()


def test_the_weights_gradient_of_a_loss_on_forces():
    model, rows = Messages().to(DEVICE), normal(5, 6, 3)
    f = make_primitive(model)

    def loss(params):
        return (jax.vmap(jax.grad(f.apply, 1), (None, 0))(params, rows) ** 2).sum()

    forces = by_rows(lambda x: jacobian(model, x, create_graph=True), rows)
    named = dict(model.named_parameters())
    expected = zip(
        named, torch.autograd.grad(forces.square().sum(), [*named.values()]), strict=True
    )
    assert_close(dict(jax.jit(jax.grad(loss))(f.params())), dict(expected), 1e-4, 1e-4)
    assert "loop" not in f.explain(jax.grad(loss), f.params())


def test_dropout_on_a_selection_follows_each_row_s_key():
    f = make_primitive(lambda x: F.dropout(x[x > 0], 0.5).square().sum())
    gradient = jax.jit(jax.grad(lambda x, key: f(x, rng=key)))
    rows, keys = normal(3, 20), jax.random.split(jax.random.key(0), 3)
    found = jax.vmap(gradient)(rows, keys)
    assert_close(found, jnp.stack([*map(gradient, rows, keys)]))
    assert_close(
        (found * rows).sum(1) / 2, jnp.stack([f(x, rng=k) for x, k in zip(rows, keys, strict=True)])
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda n: 2.0 if isinstance(n, int) else 3.0,
        lambda n: 2.0 if isinstance(n / 2, float) else 3.0,
        lambda n: {3: 5.0}.get(n, 7.0),
        lambda n: float(len(f"{n * 3}")),
        lambda n: len(torch.tril_indices(n, n)[0]),
        lambda n: 2.0 if type(n) is int else 3.0,
        lambda n: (n & 1) + float(np.sqrt(n)),
        lambda n: math.sqrt(n) + sum(range(n)),
        lambda n: n**-1 + (-n) // 2 + n % 3 + max(n, 3) + round(n / 3),
    ],
)
def test_a_size_behaves_as_a_plain_integer_does(use):
    def function(x):
        return x.sum() * use(x[x > 0].shape[0])

    f = jax.jit(make_primitive(function))
    for count in (3, 5, 2, 3):
        x = jnp.where(jnp.arange(6) < count, 1.0, -0.5)
        assert_close(f(x), function(tensor(x)))


def peeled(x):
    total = x.new_zeros(())
    while x.numel() > 0:
        total, x = total + x.sum(), x[x < x.max()]
    return total


def aliased_if_alone(x):
    pairs = torch.stack([x, x], 1)[x > 0]
    pairs[:, 0].contiguous().add_(1)
    return pairs.sum()


def divided_if_any(x):
    try:
        return x.sum() * (1 / x[x > 2].shape[0])
    except ZeroDivisionError:
        return x.sum()


@pytest.mark.parametrize(
    "function",
    [
        peeled,
        aliased_if_alone,
        divided_if_any,
        lambda x: F.pad(x[x > 0], (0, 4 - (x > 0).sum().item())),
    ],
)
def test_code_for_which_small_sizes_matter(function):
    rows, f = jnp.array([[1.0, -2, 3, -4], [-1, 2, -3, -4]]), make_primitive(function)
    assert_close(jax.lax.map(f, rows), by_rows(function, rows))
    assert_close(jax.vmap(f)(rows), by_rows(function, rows))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x[:, 0] > 0].mean(),
        lambda x: (x[x > 0] / x[x > 0].numel()).sum(),
        lambda x: (x[x > 0][:2] * 3) @ (x[x > 0][:2] * x.new_tensor([3, -2.99])),
    ],
)
def test_ragged_rows_in_float16_do_not_overflow(function):
    rows = jnp.full((2, 100, 700), 100, jnp.float16)
    assert_close(jax.vmap(make_primitive(function))(rows), by_rows(function, rows), 1e-3)


def test_arithmetic_on_sizes_is_in_double_precision():
    function = lambda x: x.sum() * x[x > 0].shape[0] ** 0.5  # noqa: E731
    with jax.enable_x64(True):
        rows = normal(3, 7, dtype=np.float64)
        assert_close(jax.vmap(make_primitive(function))(rows), by_rows(function, rows), 1e-14, 0)


def test_torchscript_gets_true_sizes():
    unit = torch.jit.CompilationUnit(
        "def scale(x):\n    return x.view(x.shape[0], 1) * x.shape[0]\n"
    )
    function = lambda x: unit.scale(x[x > 0]).sum()  # noqa: E731
    rows = normal(6, 5)
    assert_close(jax.vmap(make_primitive(function))(rows), by_rows(function, rows))


def test_a_size_may_be_a_result():
    f = jax.jit(
        make_primitive(lambda x: {"count": x[x > 0].shape[0], "half": x[x > 0].numel() / 2})
    )
    assert f(jnp.array([1.0, -1, 2, 3])) == {"count": 3, "half": 1.5}


def test_the_graph_backend_takes_them():
    f = make_primitive(pairs, backend="graph")
    rows = normal(3, 6, 3)
    assert_close(jax.vmap(jax.grad(f))(rows), by_rows(lambda x: jacobian(pairs, x), rows), 1e-4)


def test_formulas_keep_their_values_when_simplified():
    choose = random.Random(0)
    names = ["add", "sub", "mul", "floordiv", "mod", "min", "max", "eq", "lt"]
    points = [
        dict(zip(("s0", "s1", "n2"), p, strict=True))
        for p in itertools.product((0, 1, 7), (0, 2), (-3, 4))
    ]
    for _ in range(100):
        pool = [(symbol_named(name), [point[name] for point in points]) for name in points[0]]
        pool += [(number, [number] * len(points)) for number in (0, 1, 3, -2)]
        for _ in range(8):
            name, (a, these), (b, those) = choose.choice(names), *choose.choices(pool, k=2)
            if name in ("floordiv", "mod") and 0 in those:
                continue
            formula, expected = applied(name, a, b), [*map(FUNCTIONS[name], these, those)]
            assert [
                formula.on(p) if type(formula) is Formula else formula for p in points
            ] == expected
            pool += [] if name in ("eq", "lt") else [(formula, expected)]
