"""Results are computed in XLA's buffers, in their own layout, and dead memory is used again."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends.replay import placement
from support import DEVICE, assert_close, normal, tensor


def plan_of(f, *args):
    (equation,) = jax.make_jaxpr(f)(*args).eqns
    program = equation.params["program"]
    return program.origin.options.backend.plan(program, DEVICE.type)


def updated(x, row):
    x[1] += row
    return x


def read_after_overwriting_would_differ(x, y):
    product = x @ y
    first, last = product[0], product.sum()
    return torch.tanh(product) + first, last


def operands_overlap(x, y):
    product = x @ y
    return (product + product.T).sum(0)


def unsafe_views(x, y):
    product = x @ y
    top, bottom = product.unsafe_chunk(2)
    return torch.sin(product).sum() + top.sigmoid_() * bottom


def written_later(x, y):
    result = torch.cumsum(x, 0)
    result[0] = y[1]
    return result.T, result


CODE = {
    "pointwise": lambda x, y: torch.relu(x * y + 1) - y,
    "matmul": lambda x, y: (x @ y).reshape(-1),
    "transposed": lambda x, y: (x + y).reshape(4, -1, 2).permute(2, 0, 1),
    "no out variant": lambda x, y: torch.cumsum(x.T, 1).T,
    "several results": lambda x, y: tuple(torch.sort(x * y, 0)),
    "same result twice": lambda x, y: (lambda z: (z, z, z.T, z[1:]))(x - y),
    "casts": lambda x, y: ((x * 9).int(), x > y, x.to(torch.bfloat16).T, (x + y).view(torch.int32)),
    "broadcast": lambda x, y: (x.exp()[:1] * y.exp(), x.sum(0).expand(3, -1)),
    "linear": lambda x, y: (nn.functional.linear(x, y, x[0]).flip(0), y.t()),
    "operands": lambda x, y: (x, y.T),
    "conjugate": lambda x, y: (torch.complex(x, y) * 2).conj().T,
    "lazy parts": lambda x, y: (lambda z: (z.conj().imag, z.mH + 1, z.abs()))(torch.complex(x, y)),
    "spectral": lambda x, y: (lambda z: (z, torch.fft.irfft(z * 2) + y))(torch.fft.rfft(x)),
    "conjugate solution": lambda x, y: (
        torch.linalg.solve(
            torch.complex(x, y)[:4, :4], torch.complex(y, x)[:4, :4], left=False
        ).imag
    ),
    "conjugate factor": lambda x, y: tuple(torch.linalg.svd(torch.complex(x, y)[:4, :4])),
    **{
        code.__name__: code
        for code in (read_after_overwriting_would_differ, operands_overlap, unsafe_views)
    },
    "written later": written_later,
}


@pytest.mark.parametrize("size", [4, 400])
@pytest.mark.parametrize("name", CODE)
def test_results_are_pytorchs_bit_for_bit(name, size):
    x, y = normal(2, size, size) / size**0.5
    f = make_primitive(CODE[name], backend="graph")
    expected = jax.tree.leaves(CODE[name](tensor(x), tensor(y)))
    # Alone, and read by XLA's own code.
    for run in (f, jax.jit(lambda x, y: jax.tree.map(jnp.flip, jax.tree.map(jnp.flip, f(x, y))))):
        for got, wanted in zip(jax.tree.leaves(run(x, y)), expected, strict=True):
            wanted = wanted.float() if wanted.dtype == torch.bfloat16 else wanted
            np.testing.assert_array_equal(np.asarray(got), wanted.numpy(force=True))


OVERWRITING = {
    **{
        name: getattr(torch, name)
        for name in ["neg", "abs", "reciprocal", "sqrt", "rsqrt", "exp", "log"]
    },
    **{name: getattr(torch, name) for name in ["sin", "cos", "erf", "relu", "tanh", "sigmoid"]},
    **{name: getattr(nn.functional, name) for name in ("gelu", "silu", "leaky_relu")},
    "gelu by tanh": lambda x: nn.functional.gelu(x, approximate="tanh"),
    "arithmetic": lambda x: torch.sub(((x + 1.5) * x.amax(0)) / 3, 2, alpha=3),
    "rounded division": lambda x: torch.div(x, 0.3, rounding_mode="floor"),
    "with itself": lambda x: x * x,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_operator_that_overwrites_its_dead_operand_gives_torch_s_bits(dtype):
    def code(x):
        # Each product is a value of its own, which dies in the operator.
        results = [op(x.to(dtype) * (n + 1)) for n, op in enumerate(OVERWRITING.values())]
        return torch.stack(results).float()

    x = normal(5, 37).at[0, :4].set(jnp.array([0.0, -0.0, jnp.inf, -jnp.inf]))
    result, expected = np.asarray(make_primitive(code, backend="graph")(x)), code(tensor(x)).cpu()
    np.testing.assert_array_equal(result, expected)
    assert (np.signbit(result) == expected.signbit().numpy())[result == 0].all()


def test_a_result_is_computed_in_xlas_buffer():
    x = normal(4, 4)
    plan = plan_of(make_primitive(lambda x: (x[0], torch.relu(x @ x))), x)
    assert plan.placement.results == (1,)
    buffer = torch.empty(4, 4, device=DEVICE)
    _, result = plan.build(DEVICE)(tensor(x), buffer)
    assert result.data_ptr() == buffer.data_ptr()
    assert_close(buffer, torch.relu(tensor(x) @ tensor(x)))


def test_a_permuted_result_is_declared_and_not_copied():
    f = make_primitive(lambda x: (x + 1).permute(1, 2, 0))
    text = jax.jit(f).lower(normal(2, 3, 4)).as_text()
    assert "result_layouts = [dense<[1, 0, 2]>" in text


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_donated_operand_is_updated_in_place(dtype):
    f = make_primitive(updated)
    x, row = normal(300, 300, dtype=dtype), normal(300, dtype=dtype)
    expected = updated(tensor(x).clone(), tensor(row))
    compiled = jax.jit(f, donate_argnums=0).lower(x, row).compile()
    assert not re.search(r"\bcopy\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 1000
    donated = jnp.array(x)
    address = donated.unsafe_buffer_pointer()
    result = compiled(donated, row)
    assert result.unsafe_buffer_pointer() == address
    assert_close(result, expected)


def test_an_operand_that_is_still_needed_is_not_updated():
    f = make_primitive(updated)
    x = jnp.array(normal(3, 3))
    before = np.array(x)
    first, second, kept = jax.jit(lambda x: (f(x, x[0]), f(x, x[1]), x + 0))(x)
    for result, row in ((first, 0), (second, 1), (f(x, x[2]), 2)):
        assert_close(result, updated(tensor(before).clone(), tensor(before[row])))
    np.testing.assert_array_equal(kept, before)
    np.testing.assert_array_equal(x, before)
    twice = make_primitive(lambda a, b: a.copy_(b.flip(0)).add_(b))
    assert_close(jax.jit(lambda x: twice(x, x), donate_argnums=0)(x), before[::-1] + before)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}])
def test_an_embeddings_gradient_is_pytorchs(options):
    layer = nn.Embedding(7, 5, **options).to(DEVICE)
    f, ids, weights = make_primitive(layer), np.array([[2, 1, 1], [6, 2, 1]]), normal(2, 3, 5)
    gradients = jax.grad(lambda params: (f.apply(params, ids) * weights).sum())(f.params())
    layer(tensor(ids)).backward(tensor(weights))
    assert_close(gradients["weight"], layer.weight.grad)


# Each keeps a square shape. The first group are views, and the last write in place.
STEPS = [
    *(lambda a, b: a.T, lambda a, b: a[:], lambda a, b: a[:1].expand_as(a).clone()),
    *(lambda a, b: a.reshape(-1).view_as(a), lambda a, b: a.contiguous(), lambda a, b: a.clone()),
    *(lambda a, b: a + b, lambda a, b: a * b[0], lambda a, b: a - b.T, lambda a, b: a @ b / 9),
    *(lambda a, b: a.relu(), lambda a, b: -a, lambda a, b: a.cumsum(0) / 9, lambda a, b: a.flip(1)),
    *(lambda a, b: torch.where(a > 0, a, b), lambda a, b: torch.cat([a[1:], b[:1]])),
    *(lambda a, b: a.add_(b * 2), lambda a, b: a.relu_(), lambda a, b: (a[0].mul_(3), a)[1]),
]


COMPLEX_STEPS = [
    *(step for step in STEPS if {"relu", "relu_", "where"}.isdisjoint(step.__code__.co_names)),
    *(lambda a, b: a.conj(), lambda a, b: a.mH, lambda a, b: a.conj().resolve_conj()),
    *(lambda a, b: a * b.conj().imag, lambda a, b: (a.imag.neg_(), a)[1], lambda a, b: a + b.abs()),
]


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_random_programs_of_views_and_writes_match_pytorch(seed, is_complex, monkeypatch):
    monkeypatch.setattr(placement, "_EARLY_COPY_BYTES", 1000 * (seed % 2))
    choices, steps = random.Random(seed), COMPLEX_STEPS if is_complex else STEPS
    program = [
        (choices.choice(steps), *(max(0, count - 1 - choices.randrange(4)) for _ in "ab"))
        for count in range(2, 14)
    ]
    returned = choices.sample(range(14), 3)

    def code(x, y):
        values = [x, y]
        for step, a, b in program:
            values.append(step(values[a], values[b]))
        return [values[i] for i in (*returned, -1)]

    x, y = map(jnp.array, normal(2, 5, 5) + (1j * normal(2, 5, 5, seed=1) if is_complex else 0))
    before = np.array(x), np.array(y)
    results = jax.jit(make_primitive(code, backend="graph"))(x, y)
    assert_close(results, code(*(tensor(array).clone() for array in before)))
    np.testing.assert_array_equal((x, y), before)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_large_norms_and_pools_are_computed_in_place_with_torch_s_bits(memory_format, training):
    def code(x, mean):
        x = x.contiguous(memory_format=memory_format)
        normed = torch.batch_norm(x, None, None, mean * 1, mean.exp(), training, 0.1, 1e-5, False)
        active = (normed.add_(x) * 2).relu()
        pools = torch.nn.functional.max_pool2d(active, 2), torch.nn.functional.avg_pool2d(x, 2)
        return active, *pools, (x.flatten(0, 2) @ x[0, 0]).tanh().T

    x, mean = normal(4, 8, 64, 64), normal(8)
    f = make_primitive(code, backend="graph")
    assert_close(f(x, mean), code(tensor(x), tensor(mean)), 0, 0)
    graph = plan_of(f, x, mean).graph
    rewritten, where = placement.placed(graph, DEVICE.type)
    assert where.results == (0, 1, 2, 3)
    assert not [node for node in rewritten.nodes if "moved" in str(node.op)]
    # The norm's result becomes the first result, with no memory of its own on the way.
    (norm,) = (node for node in rewritten.nodes if node.name == "native_batch_norm")
    assert norm.args[0][0].storage is rewritten.inputs[2].storage


@pytest.mark.skipif(DEVICE.type != "cpu", reason="these are the CPU's kernels")
@pytest.mark.parametrize("build", [nn.BatchNorm1d, nn.LayerNorm, lambda n: nn.GroupNorm(2, n)])
def test_a_norm_in_mixed_precision_has_torch_s_result_and_gradients(build):
    norm, x, cotangent = build(4), *normal(2, 3, 4, 4).astype(jnp.bfloat16)
    f = make_primitive(norm, backend="graph")
    y, pullback = jax.vjp(lambda params: f.apply_stateful(params, f.buffers(), x)[0], f.params())
    found = y, f.apply_stateful(f.params(), f.buffers(), x)[0], *pullback(cotangent)
    expected = norm(tensor(x.astype(float)).bfloat16()).float()
    expected.backward(tensor(cotangent.astype(float)))
    gradients = {name: weight.grad for name, weight in norm.named_parameters()}
    assert_close(found, (expected, expected, gradients), 0, 0)

    def loss(x):
        return (f.apply_stateful(f.params(), f.buffers(), x)[0] * cotangent).sum()

    rows = jax.vmap(jax.grad(loss))(jnp.stack([-x, x]))
    assert_close(rows[1].astype(float), jax.grad(loss)(x).astype(float), 0, 0)
