import jax
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from jaxtorch_prim.passes.sharing import without_repeats
from support import DEVICE, assert_close, graph_of, normal, tensor


def written_later(x):
    a, b = x.sin(), x.sin()
    return a.add_(1), b


def written_between(x):
    y = x.clone()
    return y.sin(), y.mul_(2).sin()


def joined_and_written(x):
    y = x.sin()
    return torch.cat([y]).add_(1), y


# Each has the number of its nodes that go.
CASES = {
    "a chain with views": (lambda x: (x.sin().T.cos(), x.sin().T.cos() + x.sin()[0, 0]), 4),
    "two equal results": (lambda x: (x @ x, x @ x), 1),
    "several results": (lambda x: (x.sort()[0], x.sort()[0] * 2), 1),
    "other numbers": (lambda x: (x * 0.0).signbit() ^ (x * -0.0).signbit(), 0),
    "a cat of one": (lambda x: (torch.cat([x]), torch.cat([x.sin()]).T * 2), 2),
    "a cat into another layout": (lambda x: torch.cat([x.T]).view(-1), 0),
    "written later": (written_later, 0),
    "written between": (written_between, 0),
    "joined and written": (joined_and_written, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_only_true_repeats_go(name):
    (code, repeats), x = CASES[name], normal(3, 3)
    graph = graph_of(lambda _, tensors: jax.tree.leaves(code(*tensors)), torch.ones(3, 3))
    assert len(graph.nodes) - len(without_repeats(graph).nodes) == repeats
    assert_close(make_primitive(code, backend="graph")(x), code(tensor(x)), 0, 0)


def test_two_draws_stay_two():
    f = make_primitive(lambda x: (torch.rand_like(x), torch.rand_like(x)), backend="graph")
    first, second = f(normal(8), rng=jax.random.key(0))
    assert (first != second).all()


class Bags(nn.EmbeddingBag):
    def forward(self, x):
        return super().forward(
            (x.flatten() > 0).long() * 3, torch.tensor([0, 2, 2, x.numel()], device=x.device)
        )


class Determinant(nn.Linear):
    def __init__(self, function):
        super().__init__(40, 40)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x) / 3 + torch.eye(40, device=x.device).flip(0))


# Each has the kernel that must run only in the forward pass.
SAVING = {
    "lstm": (lambda: nn.LSTM(40, 4, 2, bidirectional=True), "rnn_layer.default"),
    **{
        f"{mode} bags": (
            lambda mode=mode: Bags(5, 4, mode=mode, include_last_offset=True),
            "_embedding_bag.",
        )
        for mode in ("sum", "mean", "max")
    },
    "padded bags": (lambda: Bags(5, 4, padding_idx=3), "_embedding_bag."),
    "det": (lambda: Determinant(torch.linalg.det), "lu_factor"),
    "slogdet": (lambda: Determinant(lambda x: torch.mul(*torch.linalg.slogdet(x.mT))), "lu_factor"),
}


@pytest.mark.skipif(DEVICE.type != "cpu", reason="these are the CPU's kernels")
@pytest.mark.parametrize("name", SAVING)
def test_a_kernel_with_a_workspace_runs_once_and_gives_torch_s_bits(name):
    build, kernel = SAVING[name]
    module, x = build(), normal(3, 40, 40)
    f = make_primitive(module, backend="graph")
    step = jax.value_and_grad(lambda params, x: jax.tree.leaves(f.apply(params, x))[0].sum())
    result = jax.tree.leaves(module(tensor(x)))[0]
    result.sum().backward()
    gradients = {name: weight.grad for name, weight in module.named_parameters()}
    assert_close(jax.tree.leaves(f(x))[0], result, 0, 0)
    with torch.no_grad():
        assert_close(step(f.params(), x)[1], gradients, 0, 0)
    equations = jax.make_jaxpr(step)(f.params(), x).eqns
    graphs = (str(e.params["program"].trace().graph) for e in equations if "program" in e.params)
    assert [kernel in graph for graph in graphs] == [True, False]
    mapped = jax.vmap(step, (None, 0))(f.params(), jax.numpy.stack([-x, x]))[1]
    assert_close(jax.tree.map(lambda rows: rows[1], mapped), gradients, 1e-3, 1e-4)


@pytest.mark.parametrize("order", ["forward over reverse", "reverse over reverse"])
def test_a_hessian_vector_product_reads_the_forward_pass_s_residuals(order):
    f, w, x = make_primitive(lambda w, x: (x @ w).tanh() @ w), normal(4, 4), normal(3, 4)

    def product(f, w):
        gradient = jax.grad(lambda w: (f(w, x) ** 2).sum())
        if order == "forward over reverse":
            return jax.jvp(gradient, (w,), (w.T,))[1]
        return jax.vjp(gradient, w)[1](w.T)[0]

    expected = product(lambda w, x: jax.numpy.tanh(x @ w) @ w, w)
    assert_close(jax.jit(product, static_argnums=0)(f, w), expected, 1e-4, 1e-4)
    equations = jax.make_jaxpr(product, static_argnums=0)(f, w).eqns
    graphs = [str(e.params["program"].trace().graph) for e in equations if "program" in e.params]
    runs = sum("aten.tanh.default" in graph for graph in graphs)
    assert runs == (1 if order == "forward over reverse" else 2)
