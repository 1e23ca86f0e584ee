import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtorch_prim import make_primitive
from jaxtorch_prim.passes.slice_sums import with_slices_added_in_place
from support import graph_of, normal, tensor

# Each has the number of padded gradients that remain.
CASES = {
    "three rows": (lambda x: (x[0], x[1], x[-1]), 0),
    "a loop over the columns": (lambda x: tuple(x[:, t] for t in range(6)), 0),
    "halves": (lambda x: (x[..., 3:], x[..., :3]), 0),
    "odd and even": (lambda x: (x[::2], x[1::2]), 0),
    "an overlap after two that are apart": (lambda x: (x[1:], x[:, 1], x[0], x[2:]), 0),
    "an empty slice": (lambda x: (x[2:2], x[1]), 0),
    "a residual": (lambda x: (torch.stack([x[t] * 2 for t in range(4)]) + x,), 2),
    "each row twice": (lambda x: tuple(x[t] * x[t] for t in range(4)), 3),
    "a moving window": (lambda x: tuple(x[:, t : t + 2] for t in range(5)), 3),
    "an overlap": (lambda x: (x[1:], x[:-1]), 2),
    "one row by two names": (lambda x: (x[3], x[-1]), 2),
    "a row and a column": (lambda x: (x[0], x[:, 1]), 2),
    "slices of slices": (lambda x: (x[0][:2], x[0][2:], x[1][1:]), 3),
    "the whole too": (lambda x: (x[0], x * 2, x[1], x[2]), 0),
}


def bits(array):
    return np.asarray(array).tobytes()


@pytest.mark.parametrize("width", [6, 2**15])
@pytest.mark.parametrize("name", CASES)
def test_a_gradient_has_torch_s_bits_and_fewer_paddings(name, width):
    (code, paddings), x = CASES[name], normal(4, width)
    results, pull = jax.vjp(make_primitive(code, backend="graph"), x)
    leaf = tensor(x, requires_grad=True)
    for fill in (lambda r: normal(*r.shape), lambda r: jnp.full_like(r, -0.0)):
        cotangents = tuple(map(fill, results))
        (expected,) = torch.autograd.grad(code(leaf), leaf, [*map(tensor, cotangents)])
        assert bits(pull(cotangents)[0]) == bits(expected.cpu())
    equations = jax.make_jaxpr(pull)(results).eqns
    (graph,) = (e.params["program"].trace().graph for e in equations if "program" in e.params)
    assert str(with_slices_added_in_place(graph)).count("_backward") == paddings


def padded(row, position):
    return torch.ops.aten.select_backward(row, [3, 2], 0, position)


def reads_a_partial_sum(x):
    part = padded(x, 0) + padded(x, 1)
    return part + padded(x, 2), part


def changes_a_term(x):
    y = x.clone()
    first = padded(y, 0)
    return (first + padded(y.mul_(2), 1),)


def changes_the_sum(x):
    return ((padded(x, 0) + padded(x, 1)).mul_(2) + padded(x, 2),)


def scales_a_term(x):
    return (torch.add(padded(x, 0), padded(x, 1), alpha=2),)


@pytest.mark.parametrize(
    ("code", "paddings"),
    [(reads_a_partial_sum, 1), (changes_a_term, 2), (changes_the_sum, 1), (scales_a_term, 2)],
)
def test_a_sum_ends_where_other_code_could_tell(code, paddings):
    x = normal(2)
    graph = graph_of(lambda _, tensors: list(code(*tensors)), torch.ones(2))
    assert str(with_slices_added_in_place(graph)).count("_backward") == paddings
    results = make_primitive(code, backend="graph")(x)
    assert [*map(bits, results)] == [bits(result.cpu()) for result in code(tensor(x))]
