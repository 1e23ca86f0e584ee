"""The samplers: their distributions, and that a key gives the same numbers by every route."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from jaxtorch_prim import make_primitive
from jaxtorch_prim.ir import noise
from jaxtorch_prim.ir.draws import Draw
from support import assert_close

KEYS = jax.random.split(jax.random.key(0), 4)
X = np.linspace(0.1, 0.9, 15, dtype=np.float32).reshape(3, 5)

DRAWS = {
    "rand": lambda x: torch.rand(x.shape, device=x.device),
    "scalar": lambda x: torch.randn((), device=x.device) + x,
    "rand_like": lambda x: torch.rand_like(x.T).T,
    "double": lambda x: torch.rand_like(x, dtype=torch.float64).float(),
    "uniform_": lambda x: x.clone().T.uniform_(-2, 4).T,
    "randn_like": torch.randn_like,
    "normal_": lambda x: x.clone().normal_(3, 0.5),
    "normal": lambda x: torch.normal(x[0], x[:, :1]),
    "normal_mean": lambda x: torch.normal(x, 2.0),
    "normal_std": lambda x: torch.normal(1.0, x),
    "log_normal": lambda x: x.clone().log_normal_(0, 0.25),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda x: x.clone().bernoulli_(x[0].detach()),
    "dropout": lambda x: F.dropout(x, 0.3),
    "native_dropout": lambda x: torch.native_dropout(x.T, 0.3, True)[0].T,
    "exponential": lambda x: x.clone().exponential_(2),
    "cauchy": lambda x: x.clone().cauchy_(1, 2).atan(),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "randint": lambda x: torch.randint(-3, 7, x.shape, device=x.device),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "randperm": lambda x: torch.randperm(5, device=x.device).expand(x.shape),
    "categorical": lambda x: torch.distributions.Categorical(x).sample((5,)).T,
    "one_class": lambda x: torch.multinomial(x, 1).expand(x.shape),
    "distinct_classes": lambda x: torch.multinomial(x, 5),
}


def all_draws(x):
    return {name: draw(x).float() for name, draw in DRAWS.items()}


def stacked(rows):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


@pytest.fixture
def torch_s_kernels(monkeypatch):
    """Lists the draws that a generator of torch's makes, which happens for one key at a time."""
    made, seeded = [], Draw._seeded
    monkeypatch.setattr(Draw, "_seeded", lambda *args: made.append(args[0].op) or seeded(*args))
    return made


def test_each_row_equals_a_direct_call_with_its_key(backend):
    direct, f = make_primitive(all_draws), make_primitive(all_draws, backend=backend)
    xs = np.stack([np.roll(X, i) for i in range(len(KEYS))])
    expected = stacked([direct(x, rng=key) for x, key in zip(xs, KEYS, strict=True)])
    assert_close(jax.jit(jax.vmap(lambda x, key: f(x, rng=key)))(xs, KEYS), expected, 0, 0)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_nested_maps_draw_for_all_keys_at_once(impl, torch_s_kernels):
    f, xs = make_primitive(all_draws), np.stack([X, X[::-1]])
    keys = jax.random.split(jax.random.key(0, impl=impl), 3)
    over_keys = jax.vmap(lambda x, key: f(x, rng=key), (None, 0))
    found = jax.jit(jax.vmap(over_keys, (0, None)))(xs, keys)
    assert_close(found, stacked([stacked([f(x, rng=key) for key in keys]) for x in xs]), 0, 0)
    # On a GPU, torch's kernel draws float64.
    assert not torch_s_kernels or jax.default_backend() == "gpu"


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="A GPU has a generator of its own.")
def test_xla_draws_the_same_numbers():
    key = jax.random.key(3, impl="rbg")
    found = jax.jit(lambda x: make_primitive(all_draws, backend="xla")(x, rng=key))(X)
    assert_close(found, make_primitive(all_draws)(X, rng=key))


def test_distributions_are_pytorch_s():
    count = 4000
    f = make_primitive(all_draws)
    found = jax.vmap(lambda key: f(X, rng=key))(jax.vmap(jax.random.key)(jnp.arange(count)))
    torch.manual_seed(0)
    for name, draw in DRAWS.items():
        ours = np.sort(np.asarray(found[name])[:, 1, 3])
        theirs = np.sort([draw(torch.tensor(X))[1, 3].item() for _ in range(count // 4)])
        # Kolmogorov and Smirnov's test, at a level of about one in 100,000.
        points = np.concatenate([ours, theirs]) + 1e-5
        shares = [np.searchsorted(values, points) / len(values) for values in (ours, theirs)]
        assert np.abs(shares[0] - shares[1]).max() < 2.5 * math.sqrt(5 / count), name
    # Consecutive keys, neighbouring elements and different draws are all independent.
    rand = np.asarray(found["rand"]).reshape(count, -1)
    series = [*rand.T, np.roll(rand[:, 0], 1), found["double"][:, 0, 0], found["uniform_"][:, 0, 0]]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 5 / math.sqrt(count)


def test_the_generator_is_splitmix64():
    """The first outputs of the published algorithm for the seed 1234567."""
    words = np.uint64(1234567) + np.arange(1, 4, dtype=np.uint64) * np.uint64(noise.STEP)
    assert noise.scrambled(words).tolist() == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ]


@pytest.mark.parametrize("size", [0, 9001, 70001])
def test_draws_of_several_blocks(size):
    f = make_primitive(lambda: torch.rand(size, device="cpu"))
    rows = jax.vmap(lambda key: f(rng=key))(KEYS)
    assert_close(rows, np.stack([f(rng=key) for key in KEYS]), 0, 0)
    if size:
        assert len(np.unique(rows)) > 0.97 * rows.size and 0 < rows.min() < rows.max() < 1


def test_ends_of_ranges():
    def draw(x):
        weights = torch.tensor([0, 1e-30, 0, 1e-30, 0], device=x.device)
        short = torch.rand_like(x, dtype=torch.bfloat16)
        coins = x.clone().bernoulli_(0), x.clone().bernoulli_(1), torch.bernoulli(x * 0)
        return short.float().max(), torch.multinomial(weights, 500, True), coins

    greatest, classes, coins = make_primitive(draw)(np.ones(5000, np.float32), rng=KEYS[0])
    assert greatest < 1 and set(classes.tolist()) == {1, 3}
    assert [set(coin.tolist()) for coin in coins] == [{0}, {1}, {0}]


def test_rare_distributions_still_follow_each_key(backend):
    f = make_primitive(lambda x: torch.distributions.Beta(x, x).sample(), backend=backend)
    rows = jax.vmap(lambda key: f(X, rng=key))(KEYS)
    assert_close(rows, np.stack([f(X, rng=key) for key in KEYS]), 0, 0)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="A GPU's kernel would assert.")
@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda x: torch.multinomial(x, 1), "probability tensor"),
        (torch.bernoulli, "p_in"),
        (lambda x: torch.normal(x, x), "std >= 0"),
    ],
)
def test_a_bad_parameter_gets_pytorch_s_error(draw, message):
    f = make_primitive(draw)
    with pytest.raises(Exception, match=message):
        jax.vmap(lambda x, key: f(x, rng=key))(np.stack([X, -X]), KEYS[:2]).block_until_ready()


def test_later_eager_calls_treat_draws_as_the_first_does():
    def code(x):
        rows = torch.vmap(F.dropout, randomness="different")(x)
        # PyTorch gives `normal` a gradient of zero.
        return (rows + torch.normal(x, x) + torch.native_dropout(x, 0.5, True)[0]).sum()

    f = make_primitive(code, backend="eager")
    step = jax.jit(jax.value_and_grad(lambda x: f(x, rng=KEYS[0])))
    first = step(X)
    assert set(first[1].ravel().tolist()) <= {0, 2, 4}
    for _ in range(3):
        assert_close(step(X), first, 0, 0)
