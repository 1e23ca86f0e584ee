"""The candidate that leaves the products of a few rows to oneDNN."""

import jax
import pytest
import torch
from forcing import choose, set_times
from torch import nn

from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends.fastest import onednn
from support import AT_ANY_TIME, DEVICE, assert_close, normal, tensor

pytestmark = pytest.mark.skipif(
    str(DEVICE) != "cpu" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN"
)

NAME, WIDTH = "graph with oneDNN", 288


@pytest.fixture
def calls(monkeypatch):
    shapes, kernel = [], onednn.onednn_linear

    def counted(x, *rest):
        shapes.append(x.shape)
        return kernel(x, *rest)

    monkeypatch.setattr(onednn, "onednn_linear", counted)
    choose(monkeypatch, NAME)
    return shapes


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    ("product", "is_taken"),
    [
        (lambda x, w, b: x @ w, True),
        (lambda x, w, b: nn.functional.linear(x, w, b[0]), True),
        (lambda x, w, b: torch.addmm(b.flatten()[::2], x.T.contiguous().T, w), True),
        (lambda x, w, b: torch.addmm(b[0, :1].expand(WIDTH), x[:1].expand_as(x), w.T), True),
        (lambda x, w, b: (x @ w).T.contiguous().mul_(2), True),
        (lambda x, w, b: torch.addmm(b[0], x, w, beta=2, alpha=3), False),
        (lambda x, w, b: torch.addmm(b[:1, :1], x, w), False),
        (lambda x, w, b: x @ w[:, 1:], False),
        (lambda x, w, b: (x.double() @ w.double()).float(), False),
        (lambda x, w, b: x[:0] @ w, False),
    ],
)
def test_products_match_pytorch(product, is_taken, rows, calls):
    args = normal(rows, WIDTH), normal(WIDTH, WIDTH) / WIDTH, normal(2, WIDTH)
    found = jax.jit(make_primitive(product, backend="fastest"))(*args)
    assert_close(found, product(*map(tensor, args)))
    assert bool(calls) == is_taken


def test_a_gradient_reads_the_modules_own_weights_and_never_stale_ones(calls):
    model, x = nn.Linear(WIDTH, WIDTH), normal(1, WIDTH)
    f = make_primitive(model, backend="fastest")
    step = jax.jit(jax.value_and_grad(lambda x: f(x).sum()))
    expected = model(tensor(x)).sum(), model.weight.sum(0, keepdim=True)
    assert_close(step(x), expected, atol=1e-4)
    assert len(calls) == 2
    f.load({name: -weight for name, weight in f.params().items()})
    with pytest.raises(AT_ANY_TIME, match="changed"):
        jax.block_until_ready(step(x))


def test_it_is_checked_and_timed_with_the_others(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXTORCH_PRIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    set_times(monkeypatch, {"graph": 2e-3, NAME: 1e-3, "xla": 3e-3, "xla around products": 3e-3})
    text = make_primitive(nn.Linear(WIDTH, WIDTH), backend="fastest").explain(normal(2, WIDTH))
    assert text.startswith(f"Backend: {NAME}, because")
