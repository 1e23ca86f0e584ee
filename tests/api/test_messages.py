"""An ordinary mistake gets its cause and its cure, and no advice that cannot help."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive, make_torch_function, make_torch_module
from support import DEVICE, assert_close, normal, require_library

X, KEY, ORDER = normal(2, 4), jax.random.key(0), jnp.array([1, 0])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = {}
        self.norm, self.drop, self.out = nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)

    def forward(self, x, scale=1):
        return self.out(self.drop(self.norm(x))) * scale

    def generate(self, x):
        return x[: int(x[0, 0] > 0) + 1]


def permute(x, order):
    if sorted(order.tolist()) != list(range(len(order))):
        raise ValueError("not a permutation")
    return x[order]


def compiled(function, **options):
    return jax.jit(make_primitive(function, **options))


def message_of(call, *args):
    with pytest.raises(Exception) as caught:
        jax.block_until_ready(call(*args))
    return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


# Each takes the wrapper, its parameters and its buffers. Then what its message has, and lacks.
MISTAKES = {
    "dtype": (lambda f, p, b: compiled(torch.mm)(X, X.T > 0), "dtype", "made-up"),
    "axes": (lambda f, p, b: jax.jit(f)(X.T), r"(?s)running_mean.*'norm'", "made-up"),
    "rank": (lambda f, p, b: jax.vmap(f)(X), "expected 2D or 3D", "made-up"),
    "no **": (lambda f, p, b: jax.jit(f)({"x": X, "scale": X}), r"\*\*batch", "made-up"),
    "f(params)": (lambda f, p, b: jax.jit(f)(p, X), r"f\.apply\(params", "made-up"),
    "apply(buffers)": (lambda f, p, b: f.apply(p, b, X), "apply_stateful", None),
    "apply(x)": (lambda f, p, b: f.apply(X), r"call f\(x\)", "ArrayImpl"),
    "swapped": (lambda f, p, b: f.apply_stateful(b, p, X), "It is a buffer", None),
    "nested": (lambda f, p, b: f.apply({"params": p}, X), "inner dict", None),
    "transposed": (lambda f, p, b: f.apply({"out.weight": X[:1].T}, X), "Transpose", "vmap"),
    "key=": (lambda f, p, b: f(X, key=KEY), "rng=", "float16"),
    "raw key=": (lambda f, p, b: f(X, key=jax.random.PRNGKey(0)), "rng=", None),
    "seed": (lambda f, p, b: f(X, rng=0), r"jax\.random\.key", "vmap"),
    "train=": (lambda f, p, b: f(X, train=True), r"f\.train\(\)", None),
    "dropout": (lambda f, p, b: f.train().apply_stateful(p, b, X), r"(?s)rng=.*f\.eval", None),
    "noise": (lambda f, p, b: make_primitive(torch.rand_like)(X), "rng=", "eval"),
    "list": (lambda f, p, b: f([[1.0] * 4]), r"jnp\.asarray", None),
    "method": (lambda f, p, b: f.generate, "method='generate'", None),
    "attribute": (lambda f, p, b: f.config, r"module\.config", "method="),
    "parameters()": (lambda f, p, b: f.parameters(), r"f\.params\(\)", None),
    "to()": (lambda f, p, b: f.to("cpu"), "before you wrap", "method="),
    "no module": (lambda f, p, b: make_primitive(Net(), method=lambda x: x)(X), "first", None),
    "device": (lambda f, p, b: make_primitive(Net(), backend="cuda"), r"module\.to", None),
    "weights": (lambda f, p, b: make_primitive(Net().state_dict()), "build the module", r"1\."),
    "twice": (lambda f, p, b: make_primitive(f), "wrapped already", None),
    "jnp inside": (lambda f, p, b: compiled(jnp.sin)(X), "make_torch_function", "made-up"),
    "closure": (
        lambda f, p, b: jax.grad(lambda w: make_primitive(lambda x: x * w)(X).sum())(X),
        "pass it in",
        "made-up",
    ),
    "torch inside": (
        lambda f, p, b: make_torch_function(torch.sin)(torch.ones(2, device=DEVICE)),
        "make_primitive",
        None,
    ),
    "class": (lambda f, p, b: make_torch_module(Net), "instance of Net", None),
    "traced size": (
        lambda f, p, b: compiled(lambda x, n: x.reshape(n, -1))(X, 4),
        r"args\[1\] .*static",
        None,
    ),
    "short text": (
        lambda f, p, b: compiled(Net().to(DEVICE), method="generate")(-abs(X)),
        "min_new_tokens",
        "example_args",
    ),
    "out_shapes": (
        lambda f, p, b: compiled(torch.sin, out_shapes=X[0])(X),
        "Correct out_shapes",
        "example_args",
    ),
    "own values": (
        lambda f, p, b: make_primitive(permute, backend="graph")(X, 0 * ORDER),
        "not a permutation",
        "made-up|example_args",
    ),
    "bad example": (
        lambda f, p, b: compiled(permute, example_args=(X, 0 * ORDER))(X, ORDER),
        "was on example_args",
        "made-up",
    ),
    "unused example": (
        lambda f, p, b: compiled(permute, example_args=(X, ORDER))(X, order=ORDER),
        "by position",
        "give make_primitive",
    ),
}


@pytest.mark.parametrize(("mistake", "wanted", "unwanted"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake(mistake, wanted, unwanted):
    f = make_primitive(Net().to(DEVICE).eval())
    text = message_of(mistake, f, f.params(), f.buffers())
    assert re.search(wanted, text)
    assert not (unwanted and re.search(unwanted, text))


def test_train_takes_a_mode_as_in_torch():
    f = make_primitive(Net())
    assert f.train(False) is f.eval() and f.train(True) is f.train() is not f.eval()


def test_a_state_dict_inside_a_checkpoint(tmp_path):
    torch.save({"epoch": 3, "model": Net().state_dict()}, path := tmp_path / "run.pt")
    text = message_of(lambda: make_primitive(Net()).params(checkpoint=path))
    assert "['model']" in text and "strict=False" not in text


def test_a_carry_that_changes_shows_only_what_changed():
    class Counter:
        def __init__(self, total, steps):
            self.total, self.steps, self.label = total, steps, "unchanged"

    f = make_primitive(lambda x, old=None: Counter(x + 1, old.steps + 1 if old else 0))
    text = message_of(jax.lax.fori_loop, 0, 2, lambda _, old: f(old.total, old), f(X))
    assert re.search(r"steps=0.*steps=1.*make that a tensor", text) and "unchanged" not in text


@pytest.mark.parametrize("has_cache", [False, True])
def test_use_cache_is_advised_only_to_layers_that_get_a_cache(has_cache):
    @dataclasses.dataclass(frozen=True)
    class Cache:
        size: int

    class Layer(nn.Linear):
        def forward(self, x, cache):
            return super().forward(x) * self.depth

    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Layer(4, 4) for _ in range(6))
            for depth, layer in enumerate(self.layers):
                layer.depth = depth

        def forward(self, x):
            for layer in self.layers:
                x = layer(x, Cache(0) if has_cache else None)
            return x

    text = message_of(compiled(Deep().to(DEVICE), scan_layers="layers"), X)
    assert "depth" in text and ("use_cache=False" in text) == has_cache


@pytest.mark.parametrize(
    ("library", "own", "keyword"), [("flax.nnx", "nnx", "rngs"), ("equinox", "equinox", "key")]
)
def test_a_layer_names_its_own_keyword_and_uses_its_examples(library, own, keyword):
    require_library(library)
    wrap = pytest.importorskip(f"jaxtorch_prim.{own}").TorchModule
    layer = wrap(nn.Dropout())
    for text in message_of(layer, X), message_of(lambda: layer(X, rng=KEY)):
        assert f"{keyword}=" in text and not re.search(r"Pass rng=|f\.eval", text)
    layer = wrap(nn.Identity(), method=lambda _, *args: permute(*args), example_args=(X, ORDER))
    assert_close(jax.jit(lambda *args: layer(*args))(X, ORDER), X[::-1])
