"""A product with a fixed sparse matrix has a graph."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import AT_ANY_TIME, DEVICE, assert_close, lasting_log, normal, tensor

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

# Out of order, with a repeated entry and an empty row.
INDICES = [[3, 0, 1, 0, 3], [1, 2, 0, 2, 0]]
VALUES = [1.0, 2.0, -3.0, 0.5, 4.0]


def coo():
    return torch.sparse_coo_tensor(INDICES, VALUES, (4, 3), device=DEVICE)


def csr():
    return coo().to_sparse_csr()


# Each in torch, and for a dense matrix in JAX.
PRODUCTS = {
    "sparse.mm": (torch.sparse.mm, jnp.matmul),
    "matmul": (lambda a, x: a @ x, jnp.matmul),
    "mv": (lambda a, x: torch.mv(a, x[:, 1]), lambda a, x: a @ x[:, 1]),
    "addmm": (
        lambda a, x: torch.addmm(x[:1].expand(4, 2), a, x, beta=2, alpha=3),
        lambda a, x: 2 * x[:1] + 3 * a @ x,
    ),
    "on the right": (lambda a, x: x.T @ a.t(), lambda a, x: x.T @ a.T),
    "scaled": (lambda a, x: (a * 2) @ x, lambda a, x: 2 * a @ x),
}


def derivatives(f):
    def each(xs):
        return jax.vmap(jax.value_and_grad(f))(xs), jax.hessian(f)(xs[0])

    return jax.jit(each)


@pytest.mark.parametrize(
    ("name", "make", "backend"),
    [
        *((name, coo, "graph") for name in PRODUCTS),
        *((name, csr, "graph") for name in ("mv", "addmm")),
        ("sparse.mm", coo, "xla"),
        ("matmul", csr, "auto"),
    ],
)
def test_values_and_derivatives(name, make, backend):
    (product, reference), matrix, xs = PRODUCTS[name], make(), normal(2, 3, 2)
    f = make_primitive(lambda x: product(matrix, x).sin().sum(), backend=backend)
    dense = jnp.asarray(matrix.to_dense().cpu())
    expected = derivatives(lambda x: jnp.sin(reference(dense, x)).sum())(xs)
    assert_close(derivatives(f)(xs), expected, 1e-4, 1e-4)


class Convolution(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.layer = nn.Linear(2, 2, device=DEVICE)
        self.register_buffer("edges", torch.tensor(INDICES, device=DEVICE))
        self.register_buffer("weights", torch.tensor(VALUES, device=DEVICE))
        self.register_buffer("matrix", make and make())

    def forward(self, x):
        matrix = self.matrix
        if matrix is None:
            matrix = torch.sparse_coo_tensor(self.edges, self.weights, (4, 3))
        return torch.sparse.mm(matrix, self.layer(x)).tanh().sum()


@pytest.mark.parametrize("make", [coo, csr, None])
def test_a_module_holds_the_matrix_or_its_parts(make):
    module, x = Convolution(make), normal(3, 2)
    runs, note = lasting_log()
    f = make_primitive(module, method=lambda module, x: note(0) or module(x))
    step = jax.jit(jax.grad(f.apply)).lower(f.params(), x).compile()
    runs.clear()
    found = jax.block_until_ready(step(f.params(), x))
    assert not runs
    module(tensor(x)).backward()
    assert_close(found, {name: p.grad for name, p in module.named_parameters()})


@pytest.mark.parametrize("use", [torch.sparse.mm, lambda a, x: a.to_dense() @ x])
def test_a_change_to_the_matrix_is_never_missed(use):
    matrix, x = coo().coalesce(), normal(3, 2)
    step = jax.jit(make_primitive(lambda x: use(matrix, x)))
    for _ in range(2):
        assert_close(step(x), matrix @ tensor(x))
        matrix.values().data.mul_(2)
    matrix.mul_(2)
    with pytest.raises(AT_ANY_TIME, match="changed"):
        step(x).block_until_ready()


def test_a_matrix_made_from_an_argument_runs_eagerly():
    edges = torch.tensor(INDICES, device=DEVICE)
    f = make_primitive(lambda v, x: torch.sparse.mm(torch.sparse_coo_tensor(edges, v, (4, 3)), x))
    values, x = jnp.array(VALUES), normal(3, 2)
    assert f.explain(values, x).startswith("Backend: eager")
    assert_close(jax.jit(f)(values, x), coo() @ tensor(x))
