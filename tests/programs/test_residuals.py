"""On the graph backend, backward reads what forward saved."""

import re

import jax
import jax.numpy as jnp
import pytest
import torch

from jaxtorch_prim import make_primitive
from jaxtorch_prim.passes.saving import worth_saving
from support import DEVICE, assert_close, graph_of, normal, tensor

rows_seen = []


@torch.library.custom_op("residual_tests::counted_exp", mutates_args=())
def counted_exp(x: torch.Tensor) -> torch.Tensor:
    rows_seen.append(x.numel() // 3)
    return x.exp()


counted_exp.register_fake(torch.empty_like)
counted_exp.register_vmap(lambda info, dims, x: (counted_exp(x), dims[0]))
counted_exp.register_autograd(
    lambda ctx, u: u * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def scanned(f):
    return lambda w, xs: jax.lax.scan(lambda c, x: (f(w, x + c), None), xs[0], xs)[0]


# Each with how often the forward pass has to run for a row.
STRUCTURES = {
    "plain": (lambda f: f, 1),
    "jit": (jax.jit, 1),
    "vmap": (lambda f: jax.vmap(f, (None, 0)), 1),
    "scan": (scanned, 1),
    "checkpoint": (jax.checkpoint, 2),
    "checkpoint_in_scan": (lambda f: scanned(jax.checkpoint(f)), 2),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_gradient_runs_no_more_forward_passes_than_jax_asks_for(name, jit):
    structure, passes = STRUCTURES[name]

    def step(f):
        return jax.value_and_grad(lambda w, xs: structure(f)(w, xs).sum(), (0, 1))

    f = make_primitive(lambda w, x: counted_exp(x @ w).sin(), backend="graph")
    w, xs = 0.3 * normal(3, 3), normal(4, 3)
    rows_seen.clear()
    assert_close(jit(step(f))(w, xs), step(lambda w, x: jnp.sin(jnp.exp(x @ w)))(w, xs), 1e-4, 1e-5)
    assert 4 <= sum(rows_seen) <= 4 * passes


@torch.library.custom_op("residual_tests::counted_sincos", mutates_args=())
def counted_sincos(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows_seen.append(x.numel() // 3)
    return x.sin(), x.cos()


counted_sincos.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
counted_sincos.register_autograd(
    lambda ctx, u, v: u * ctx.saved_tensors[1] - v * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*output),
)


@pytest.mark.parametrize("backend", ["graph", "xla"])
@pytest.mark.parametrize("name", ["plain", "vmap", "scan"])
def test_a_custom_operator_with_several_results_runs_once(name, backend):
    def step(f):
        return jax.value_and_grad(lambda w, xs: STRUCTURES[name][0](f)(w, xs).sum(), (0, 1))

    f = make_primitive(lambda w, x: counted_sincos(x @ w)[0].exp(), backend=backend)
    w, xs = 0.3 * normal(3, 3), normal(4, 3)
    rows_seen.clear()
    expected = step(lambda w, x: jnp.exp(jnp.sin(x @ w)))(w, xs)
    assert_close(jax.jit(step(f))(w, xs), expected, 1e-4, 1e-5)
    assert sum(rows_seen) == 4


def test_a_workspace_that_the_fake_kernel_leaves_empty_is_computed_again():
    @torch.library.custom_op("residual_tests::sin_with_workspace", mutates_args=())
    def sin(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x.sin(), x.cos().flatten()

    @torch.library.custom_op("residual_tests::sin_backward", mutates_args=())
    def sin_backward(u: torch.Tensor, workspace: torch.Tensor) -> torch.Tensor:
        return u * workspace.view_as(u)

    sin.register_fake(lambda x: (torch.empty_like(x), x.new_empty(0)))
    sin_backward.register_fake(lambda u, workspace: torch.empty_like(u))
    sin.register_autograd(
        lambda ctx, u, _: sin_backward(u, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
    )
    f, x = make_primitive(lambda x: sin(x)[0].exp().sum(), backend="graph"), normal(2, 3)
    assert_close(jax.grad(f)(x), jnp.exp(jnp.sin(x)) * jnp.cos(x))


def test_pullback_can_run_twice_and_be_mapped():
    f, x = make_primitive(lambda x: counted_exp(x).sin(), backend="graph"), normal(3)
    rows_seen.clear()
    _, pullback = jax.vjp(f, x)
    derivative = jnp.cos(jnp.exp(x)) * jnp.exp(x)
    for scale in (1.0, 2.0):
        assert_close(pullback(jnp.full(3, scale))[0], scale * derivative)
    assert_close(jax.vmap(pullback)(jnp.eye(3))[0], jnp.diag(derivative))
    assert sum(rows_seen) == 1


def residual_block(w, x):
    y = x @ w
    y += x
    return y.relu_() @ w


def writes_through_views(w, x):
    y = (x @ w).sin()
    y[..., 0] *= 3
    y[..., 1:].tanh_()
    return y * y


def writes_to_argument(w, x):
    return x.mul_(2).sigmoid_() @ w


def reuses_scratch(w, x):
    scratch = torch.ones_like(x)
    first = (x @ w) * scratch.clone()
    scratch += x.detach()
    return first.sin() * scratch


def multiplies_in_place(w, x):
    y = x @ w
    y.mul_(x.cos())
    y.pow_(2)
    return y.add_(1).log_()


def writes_beside_what_it_reads(w, x):
    read, written = torch.stack([x, x]).detach().unbind()
    return (x @ w) * torch.mul(read, 2, out=written)


def resizes_its_out(w, x):
    return (x @ w) * torch.exp(x.detach(), out=x.new_empty(0))


@pytest.mark.parametrize("name", ["plain", "vmap", "checkpoint"])
@pytest.mark.parametrize(
    "function",
    [
        residual_block,
        writes_through_views,
        writes_to_argument,
        reuses_scratch,
        multiplies_in_place,
        writes_beside_what_it_reads,
        resizes_its_out,
    ],
)
def test_gradient_where_forward_writes_in_place(function, name, backend):
    f = STRUCTURES[name][0](make_primitive(function, backend=backend))
    w, xs = normal(3, 3), normal(4, 3)
    leaves = tensor(w, requires_grad=True), tensor(xs, requires_grad=True)
    expected = function(leaves[0], leaves[1].clone()).sum()
    found = jax.jit(jax.value_and_grad(lambda *a: f(*a).sum(), (0, 1)))(w, xs)
    assert_close(found, (expected, torch.autograd.grad(expected, leaves)), 1e-4, 1e-5)
    assert_close(xs, normal(4, 3), 0, 0)


def test_overwriting_a_saved_tensor_is_torch_s_own_error(backend):
    f = make_primitive(lambda x: x.exp().mul_(2).sum(), backend=backend)
    with pytest.raises(Exception, match="modified by an inplace operation"):
        jax.grad(f)(normal(3)).block_until_ready()


def stack_of(activation):
    layers = [(torch.nn.Conv2d(2, 2, 3), activation(inplace=True)) for _ in range(2)]
    return torch.nn.Sequential(*(layer for pair in layers for layer in pair))


class Applied(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(3 * torch.eye(6))

    def forward(self, x):
        return self.function(x + self.weight)


HEAVY = r"addmm|convolution\.|linalg_(solve_ex|svd|inv_ex|qr)|with_indices\."
ONE_PASS = {
    "silu_": (lambda: stack_of(torch.nn.SiLU), (1, 2, 6, 6)),
    "hardswish_": (lambda: stack_of(torch.nn.Hardswish), (1, 2, 6, 6)),
    "gru": (lambda: torch.nn.GRUCell(4, 5), (2, 4)),
    "solve": (lambda: Applied(lambda a: torch.linalg.solve(a, a.cos())), (6, 6)),
    "inv": (lambda: Applied(torch.linalg.inv), (6, 6)),
    "svd": (lambda: Applied(lambda a: torch.linalg.svd(a).S), (6, 6)),
    "qr": (lambda: Applied(lambda a: torch.linalg.qr(a).R), (6, 6)),
    "max_pool3d": (lambda: Applied(torch.nn.MaxPool3d(2)), (1, 2, 6, 6)),
}


@pytest.mark.parametrize("name", ONE_PASS)
def test_backward_repeats_no_heavy_operator(name):
    build, shape = ONE_PASS[name]
    module, x = build().to(DEVICE), normal(*shape)
    f = make_primitive(module, backend="graph")
    step = jax.grad(lambda params: (f.apply(params, x) ** 2).sum())
    module(tensor(x)).square().sum().backward()
    assert_close(step(f.params()), {n: p.grad for n, p in module.named_parameters()}, 1e-4, 1e-5)
    equations = jax.make_jaxpr(step)(f.params()).eqns
    forward, backward = (
        str(e.params["program"].trace().graph) for e in equations if "program" in e.params
    )
    if DEVICE.type == "cpu":  # A GPU has fused kernels of its own.
        assert re.search(HEAVY, forward)
        assert not re.search(HEAVY, backward)


def test_scan_does_not_save_a_masked_weight_for_each_step():
    def step(f):
        def loss(w):
            return jax.lax.scan(lambda x, _: (f(x, w), None), jnp.ones(64), length=100)[0].sum()

        return jax.jit(jax.grad(loss))

    ours, w = step(make_primitive(lambda x, w: (x @ w.tril()).tanh())), 0.2 * normal(64, 64)
    assert_close(ours(w), step(lambda x, w: jnp.tanh(x @ jnp.tril(w)))(w), 1e-3, 1e-5)
    assert ours.lower(w).compile().memory_analysis().temp_size_in_bytes < 30 * w.nbytes


def test_code_that_visits_the_host_has_its_gradient():
    f, x = make_primitive(lambda x: x.cpu().exp().sin().to(x.device).tanh()), normal(3)
    expected = jax.grad(lambda x: jnp.tanh(jnp.sin(jnp.exp(x))).sum())(x)
    assert_close(jax.grad(lambda x: f(x).sum())(x), expected)


def test_a_value_on_another_type_of_device_is_no_residual():
    def run(_, xs):
        here = xs[0].exp()
        elsewhere = here.to("meta").exp()
        return [elsewhere.sin(), here, elsewhere]

    graph = graph_of(run, torch.ones(3))
    assert worth_saving(graph, graph.outputs[:1], graph.outputs[1:]) == [graph.outputs[1]]
