"""`explain` names obstacles, assumptions and repeated work."""

import inspect

import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim import make_primitive
from support import DEVICE, normal


def section(text, title):
    (found,) = [part for part in text.split("\n\n") if part.startswith(title)]
    return [line.strip() for line in found.splitlines()[1:]]


def place(function, line):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + line}"


GRID = torch.tensor([0.0, 2.0], device=DEVICE)


def awkward(x):
    x = x * GRID[GRID > 0].sum().item()
    if x.isnan().any():
        raise ValueError
    x = x / x.max().item()
    x = x + x[x > 0].sum()
    while x.sum() > 1:
        x = x / 2
    return x * float(x.cpu().numpy().sum())


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_every_obstacle_is_listed_with_its_line(backend):
    found = section(make_primitive(awkward, backend=backend).explain(jnp.ones(3)), "Obstacles")
    expected = {4: "reads a float", 5: "shape depends", 6: "changes within one call", 8: "numpy"}
    assert [line.rpartition(": ")[0] for line in found] == [place(awkward, n) for n in expected]
    assert all(words in line for line, words in zip(found, expected.values(), strict=True))


def guarded(x, count):
    if x.isnan().any():
        raise ValueError
    return x * int(count) * GRID[1].item()


def test_assumptions_are_listed_with_their_lines():
    assert section(make_primitive(guarded).explain(jnp.ones(3), jnp.array(7)), "Assumed") == [
        f"the condition at {place(guarded, 1)} is False",
        f"the integer at {place(guarded, 3)} is 7",
        f"the captured tensor that is read at {place(guarded, 3)} keeps its values",
        "Any other call runs the Python.",
    ]


def deep(x):
    return (x @ x).tanh() @ x


@pytest.mark.parametrize(
    ("function", "backend", "expected"),
    [
        (deep, "auto", "repeats nothing"),
        (lambda x: (x * 2).sin(), "auto", "repeats these operators: 1 mul"),
        (lambda x: checkpoint(deep, x, use_reentrant=False), "auto", "1 mm"),
        (deep, "eager", "keeps autograd's tape"),
        (lambda x: x * torch.tensor(__import__("random").random()), "auto", "fails"),
    ],
)
def test_what_a_gradient_repeats(function, backend, expected):
    (line,) = section(make_primitive(function, backend=backend).explain(normal(3, 3)), "A gradient")
    assert expected in line


def test_calls_with_weights():
    f, x = make_primitive(nn.BatchNorm1d(3, device=DEVICE)), normal(4, 3)
    stateful = f.explain(f.apply_stateful, f.params(), f.buffers(), x)
    assert "v5: float32[4,3]):" in stateful
    g = f.eval()
    assert "v2: float32[4,3]):" in f.explain(g.apply, g.params(), x)
    with pytest.raises(TypeError, match="takes its parameters as a dict"):
        g.explain(g.apply, x)
