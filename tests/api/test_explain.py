"""`explain` names obstacles, assumptions and repeated work."""

import inspect

import jax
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
        "Any other call records its own path, or runs the Python.",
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


def test_a_transformed_function_names_each_program_and_how_it_runs():
    f = make_primitive(lambda x: x.sin().sum(), name="wave")
    text = f.explain(jax.vmap(jax.value_and_grad(f)), normal(5, 3))
    assert section(text, "vmap(vjp(wave))") == [
        "Backend: graph, because the code traces.",
        "It is vectorised over 5 rows.",
    ]
    assert section(text, "vmap(wave)")


def test_a_transformed_function_that_runs_python_says_how_often():
    f = make_primitive(lambda x: x.sin() * x.sum().item())
    assert "Over 5 rows, the Python runs once for each row." in f.explain(jax.vmap(f), normal(5, 3))
    assert "once for each point" in f.explain(jax.jacrev(f), normal(3))


def test_a_gradient_without_a_graph_is_not_called_one():
    def noisy(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(lambda g: g * g.sum().item())
        return y.sum()

    f = make_primitive(noisy)
    assert section(f.explain(normal(3)), "A gradient")[0].startswith("has no graph")
    assert "Backend: eager" in f.explain(jax.grad(f), normal(3))


def test_a_function_may_be_the_code_s_own_first_argument():
    f = make_primitive(lambda activation, x: activation(x))
    assert "aten.tanh" in f.explain(torch.tanh, normal(3))


def test_a_function_that_never_calls_the_wrapper_is_an_error():
    with pytest.raises(ValueError, match="makes no call of"):
        make_primitive(torch.sin).explain(jnp.cos, normal(3))
