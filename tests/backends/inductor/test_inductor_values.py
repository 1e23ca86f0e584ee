"""Compiled programs give PyTorch's values. Each compilation takes seconds, so each checks a lot."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim import _native, make_primitive
from support import AT_ANY_TIME, DEVICE, Experts, assert_close, normal, tensor
from write_cases import WRITES

slow = pytest.mark.slow_compile


def compiled(code, **options):
    return make_primitive(code, backend="inductor", **options)


def assert_same_each_time(call, expected, **tolerances):
    """The first call copies its results, and later ones compute them in XLA's buffers."""
    for _ in range(2):
        assert_close(call(), expected, **tolerances)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(10, 4), nn.Conv2d(4, 8, 3)
        self.norm, self.head = nn.BatchNorm2d(8), nn.Linear(8, 3)

    def forward(self, tokens, labels):
        x = self.norm(self.conv(self.embed(tokens).permute(0, 3, 1, 2))).relu_()
        return F.cross_entropy(self.head(F.max_pool2d(x, 2).mean((2, 3))), labels)


def test_training_step_matches_pytorch():
    model = Classifier().to(DEVICE)
    f, reference = compiled(model), copy.deepcopy(model)
    tokens, labels = np.random.default_rng(0).integers(10, size=(4, 6, 6)), np.array([0, 2, 1, 1])
    loss = reference(tensor(tokens), tensor(labels))
    loss.backward()
    gradients = {name: weight.grad for name, weight in reference.named_parameters()}
    expected = (loss, dict(reference.named_buffers())), gradients
    step = jax.jit(jax.value_and_grad(f.apply_stateful, has_aux=True))
    assert_same_each_time(lambda: step(f.params(), f.buffers(), tokens, labels), expected)


def test_pytorchs_kernels_can_take_over_a_step_with_channels_last_residuals(monkeypatch, caplog):
    monkeypatch.setattr(_native, "attach_compiled", lambda *_: None)
    monkeypatch.setattr(_native, "run_compiled", lambda *_: False)
    test_training_step_matches_pytorch()
    assert "so they ran the call again" in caplog.text
    caplog.clear()


@slow
def test_mapped_updates_of_one_tensor_keep_their_rows_apart():
    index = torch.tensor([0, 1, 2, 2, 0], device=DEVICE)

    def code(x):
        return [
            x.new_zeros(3).index_put((index,), x, accumulate=True),
            x.new_zeros(4).index_put((index[:3],), x[:3]),
            x.new_zeros(5).index_add(0, index, x),
            x.new_zeros(6).expand(2, 6).index_add(1, index, x.expand(2, 5).cumsum(0)),
            x.new_zeros(7).unfold(0, 3, 1).index_add(0, index, x[:, None].expand(5, 3)),
        ]

    rows = normal(2, 5)
    assert_close(jax.vmap(compiled(code))(rows), torch.vmap(code)(tensor(rows)))
    gradients = jax.vmap(jax.grad(compiled(lambda x: (x[index] ** 2).sum())))(rows)
    assert_close(gradients, 2 * rows * np.array([2, 1, 2, 0, 0]))


@slow
def test_an_operator_that_torch_cannot_fake_is_left_to_its_kernel():
    model, x = Experts().to(DEVICE), normal(6, 8)
    assert_close(compiled(model)(x), model(tensor(x)))


@slow
def test_writes_views_and_odd_results():
    def code(x):
        results = {"input": x, "twice": [x.sin()] * 2, "empty": x[:0] + 1, "scalar": x.sum()}
        results |= {"broadcast": x[0].exp().expand(3, 6), "constant": torch.arange(3)}
        for name, write in WRITES.items():
            y = x * 2
            results[name] = write(y), y, y[1:].t()
        return results

    x = normal(4, 6)
    f = compiled(code)
    assert_same_each_time(lambda: f(x), code(tensor(x)))
    assert_close(x, normal(4, 6), 0, 0)


@slow
def test_dtypes_round_as_in_pytorch(x64):
    def code(x, narrow, small):
        return (
            x.float().half().float() - x.float(),
            (narrow * 3 + narrow).float(),
            x.float().to(torch.float8_e4m3fn).float(),
            x.cumsum(0),
            small * 3,
            small // 7,
            x > 0,
            (x * 0).signbit(),
        )

    x, small = normal(40, dtype=np.float64), jnp.arange(200, dtype=jnp.uint8)
    narrow = x.astype(jnp.bfloat16)
    expected = code(tensor(x), tensor(narrow.astype(jnp.float32)).bfloat16(), tensor(small))
    assert_close(compiled(code)(x, narrow, small), expected, 1e-12, 0)


@slow
def test_matrix_products_of_every_size_and_order():
    def code(a, b, bias):
        large = (
            a @ b,
            a.T @ a,
            a @ a.T,
            a.T @ b.T,
            F.linear(a, b.T, bias),
            bias + a[:, ::2] @ b[::2],
        )
        tiny = (
            F.linear(a[:4, :8], b[:5, :8], bias[:5]),
            a[:6, :4].view(2, 3, 4) @ b[:8, :5].view(2, 4, 5),
        )
        return *large, *tiny, a[:32] @ b, torch.addmm(a[:, :1], a, b), a[:3, :0] @ b[:0, :2]

    arrays = normal(192, 160), normal(160, 192), normal(192)
    f = compiled(code)
    assert_same_each_time(lambda: f(*arrays), code(*map(tensor, arrays)), atol=1e-4)


@slow
def test_operators_outside_the_c_interface_run_from_python():
    def code(x):
        spectrum = torch.fft.rfft(x) * (1 + 2j)
        square = x @ x.T + torch.eye(4, device=x.device)
        return torch.fft.irfft(spectrum.conj()).relu(), spectrum, torch.linalg.solve(square, x)

    x, f = normal(4, 8), compiled(code)
    assert_same_each_time(lambda: f(x), code(tensor(x)), atol=1e-5)
    assert "runs from Python, which it needs for aten." in f.explain(x)
    assert "aten._linalg_solve_ex" in f.explain(x).partition("\n")[0]


@slow
def test_gradients_that_inductor_would_refuse_or_get_wrong():
    def code(x):
        x = x.detach().requires_grad_()
        results = [F.interpolate(x, scale_factor=scale) for scale in (0.5, 0.6, 1.7, 2, 2.1)]
        results += [F.interpolate(x, scale_factor=s, mode="bilinear") for s in (1.1, 1.5)]
        results.append(F.avg_pool2d(x, 3, 1, padding=(1,)))
        return [torch.autograd.grad(y, x, y.detach().cos())[0] for y in results]

    x = normal(2, 3, 4, 4)
    assert_close(compiled(code)(x), code(tensor(x)))


class Double(torch.autograd.Function):
    """Its backward is not its derivative, so a result shows which of the two was used."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@slow
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: jax.jvp(f, (x,), (x * x,))[1],
        lambda f: jax.vmap(f, in_axes=1),
        jax.hessian,
    ],
    ids=["jvp", "vmap", "hessian"],
)
def test_derived_programs_match_the_graph_backend(transform):
    def code(x):
        return (Double.apply(x).sin() * x.softmax(-1)).sum()

    x = normal(3, 4)
    expected = jax.jit(transform(make_primitive(code, backend="graph")))(x)
    assert_close(jax.jit(transform(compiled(code)))(x), expected)


@slow
def test_a_key_gives_one_mask_in_forward_backward_and_recomputation():
    def code(x):
        again = checkpoint(lambda y: F.dropout(y, 0.5), x, use_reentrant=False)
        return F.dropout(x, 0.25) * again

    def value_and_slope(f, key):
        y, pull = jax.vjp(lambda x: f(x, rng=key), x)
        return y, *pull(jnp.ones_like(y))

    x, f = jnp.ones(256), compiled(code)
    y, slope = value_and_slope(f, jax.random.key(1))
    assert 0.2 < (y != 0).mean() < 0.6
    assert_close(slope, 2 * y)
    assert_close((y, slope), value_and_slope(make_primitive(code), jax.random.key(1)))
    assert (value_and_slope(f, jax.random.key(2))[0] != y).any()


@slow
def test_lstm_gradient():
    model, x = nn.LSTM(3, 4).to(DEVICE), normal(5, 2, 3)
    f = compiled(model)
    model(tensor(x))[0].sum().backward()
    found = jax.jit(jax.grad(lambda p: f.apply(p, x)[0].sum()))(f.params())
    assert_close(found, {name: weight.grad for name, weight in model.named_parameters()})


@pytest.mark.slow_compile
def test_floored_division_of_floats_and_uneven_upsampling_are_pytorchs():
    def code(x, image):
        floored = (
            x // 0.1,
            torch.div(x * 6, x * 0.2, rounding_mode="floor"),
            (x + 0).floor_divide_(0.1),
        )
        rests = (x * 1e8) % 3.3, (x * 5) % torch.inf, 1e8 % (x * 3.3), (x * 1e8).remainder_(3.3)
        resized = [
            torch.nn.functional.interpolate(image, scale_factor=s) for s in (2.1, (1.1, 1.7))
        ]
        return *floored, *rests, *resized

    arguments = np.ones(3, np.float32), normal(1, 1, 4, 4)
    expected = code(*map(tensor, arguments))
    assert_close(make_primitive(code, backend="inductor")(*arguments), expected, 0, 0)


@slow
def test_elementary_functions_keep_their_relative_accuracy_at_the_extremes():
    names = "expm1 log1p sin tan asin atan tanh asinh acosh atanh erf erfc erfinv sigmoid exp2"
    functions = [getattr(torch, name) for name in names.split()]
    functions += [F.elu, F.selu, F.celu, F.silu, F.mish, F.softplus, F.logsigmoid]

    def code(x):
        return {function.__name__: function(x) for function in functions}

    sizes = np.float32([0, 1e-30, 1e-8, 1e-4, 0.03, 0.24, 0.26, 0.9, 1, 2.5, 7, 50, 1e10, 1e30])
    x = np.concatenate([sizes, -sizes, np.float32([np.inf, -np.inf, np.nan, 3e38])])
    found = compiled(code)(x)
    for name, expected in code(tensor(x)).items():
        np.testing.assert_allclose(found[name], expected.cpu(), 1e-5, 1e-37, err_msg=name)


@slow
def test_gradient_of_average_pooling_whose_last_window_overhangs():
    def code(x):
        pools = F.avg_pool1d(x[0], 6, 3, 2, True), F.avg_pool2d(x, 3, 2, 0, True)
        return sum(y.sin().sum() for y in (*pools, F.avg_pool3d(x[None], 3, 2, 0, True)))

    x = normal(4, 4, 10)
    leaf = tensor(x, requires_grad=True)
    assert_close(jax.grad(compiled(code))(x), torch.autograd.grad(code(leaf), leaf)[0], 1e-4, 1e-5)


def test_a_donated_cache_is_updated_in_place():
    def step(cache, total, row, place):
        before = cache[:8].clone()
        cache.index_copy_(0, place, row)
        return cache, total.add_(row), before, cache.sum(0)

    def update(cache, total, row, place):
        return step(cache.clone(), total.clone(), row, place)

    f = make_primitive(update, backend="inductor")
    call, row, place = jax.jit(f, donate_argnums=(0, 1)), normal(1, 128), jnp.array([5])
    for _ in range(3):
        cache, total = normal(256, 128) + 0, normal(256, 128, seed=1) + 0
        expected = update(tensor(cache), tensor(total), tensor(row), tensor(place).long())
        assert_close(f(cache, total, row, place), expected, 1e-4, 1e-4)
        assert_close(cache, normal(256, 128), 0, 0)
        results = call(cache + 0, total + 0, row, place)
        assert_close(results, expected, 1e-4, 1e-4)
    compiled = call.lower(cache, total, row, place).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes
    assert "output_to_operand_aliasing" in compiled.as_text()
    if DEVICE.type == "cpu":
        with pytest.raises(AT_ANY_TIME, match="out of bounds"):
            jax.block_until_ready(call(cache, total, row, jnp.array([256])))


@slow
def test_a_mask_is_compiled_and_a_list_of_neighbours_is_replayed():
    def masked(x):
        y = x.clone()
        y[x > 0] = x[x > 0].log()
        return y.square().sum()

    def neighbours(x):
        first, second = (x[:, None] > x).nonzero(as_tuple=True)
        return (x[first] - x[second]).sqrt().sum()

    rows = normal(3, 5)
    for code, backend in (masked, "inductor"), (neighbours, "graph"):
        f = compiled(code)
        expected = torch.stack([torch.autograd.functional.jacobian(code, tensor(x)) for x in rows])
        assert_close(jax.jit(jax.vmap(jax.grad(f)))(rows), expected, 1e-4, 1e-5)
        assert f"Backend: {backend}," in f.explain(jax.vmap(jax.grad(f)), rows)
