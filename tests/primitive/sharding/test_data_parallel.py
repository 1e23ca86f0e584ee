"""Plain jit on sharded arrays, with data_parallel=True."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.sharding import NamedSharding
from meshes import (
    collectives,
    jax_mlp,
    loss_of,
    make_mesh,
    mlp,
    put,
    run_without_gathering,
    torch_calls,
)

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor

LAYOUTS = {
    "auto": ((4,), "auto", "x"),
    "explicit": ((4,), "explicit", "x"),
    "first of two": ((2, 2), "auto", "x"),
    "second of two": ((2, 2), "explicit", "y"),
    "both, reversed": ((2, 2), "auto", ("y", "x")),
    "mixed": ((2, 2), "explicit+auto", "x"),
    "one device": ((1,), "explicit", "x"),
    "three devices": ((3,), "auto", "x"),
}


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "backend"),
    [*((name, "graph") for name in LAYOUTS), ("first of two", "eager"), ("explicit", "eager")],
)
def test_values_and_gradients_need_no_gather(layout, backend):
    shape, kind, names = LAYOUTS[layout]
    mesh, f = make_mesh(shape, kind), make_primitive(mlp(), data_parallel=True, backend=backend)
    params, x = f.params(), normal(12, 3)
    placed = put(params, mesh), put(x, mesh, names)
    y = run_without_gathering(f, placed[1])
    close(y, jax_mlp(params, x))
    assert y.sharding.is_equivalent_to(placed[1].sharding, 2)
    with jax.set_mesh(mesh):
        found = run_without_gathering(jax.value_and_grad(loss_of(f.apply), (0, 1)), *placed)
    close(found, jax.value_and_grad(loss_of(jax_mlp), (0, 1))(params, x))


def jvp(apply):
    return lambda p, x: jax.jvp(apply, (p, x), (p, x))


def hessian_vector(apply):
    return jvp(jax.grad(loss_of(apply), (0, 1)))


def gradient_penalty(apply):
    def penalty(p, x):
        return sum((g**2).sum() for g in jax.tree.leaves(jax.grad(loss_of(apply), (0, 1))(p, x)))

    return jax.grad(penalty, (0, 1))


def rematerialised(apply):
    return jax.grad(loss_of(jax.checkpoint(apply)), (0, 1))


def in_a_scan(apply):
    def repeated(p, x):
        return jax.lax.scan(lambda x, _: (x * apply(p, x)[:, :1], None), x, length=3)[0]

    return jax.grad(loss_of(repeated), (0, 1))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("use", [jvp, hessian_vector, gradient_penalty, rematerialised, in_a_scan])
def test_other_derivatives_need_no_gather(use, kind):
    mesh, f = make_mesh(kind=kind), make_primitive(mlp(), data_parallel=True)
    params, x = f.params(), normal(8, 3)
    with jax.set_mesh(mesh):
        found = run_without_gathering(use(f.apply), put(params, mesh), put(x, mesh, "x"))
    close(found, jax.jit(use(jax_mlp))(params, x))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("has_context", [False, True])
def test_without_jit(kind, has_context):
    mesh, f = make_mesh(kind=kind), make_primitive(mlp(), data_parallel=True)
    params, x = f.params(), normal(8, 3)
    rows = put(x, mesh, "x")
    with jax.set_mesh(mesh) if has_context else contextlib.nullcontext():
        y, pullback = jax.vjp(f.apply, params, rows)
        gradients = pullback(y)
    assert y.sharding.is_equivalent_to(rows.sharding, 2)
    close(gradients, jax.vjp(jax_mlp, params, x)[1](jax_mlp(params, x)))


def test_shardings_that_only_jit_knows():
    mesh, f = make_mesh(), make_primitive(mlp(), data_parallel=True)
    arguments = jax.tree.map(np.asarray, (f.params(), normal(8, 3)))
    shardings = NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P("x"))
    for use in (lambda apply: apply, lambda apply: jax.grad(loss_of(apply), (0, 1))):
        found = run_without_gathering(use(f.apply), *arguments, in_shardings=shardings)
        close(found, use(jax_mlp)(*arguments))


def test_torch_sees_one_shard():
    seen = []

    def double(x):
        seen.append(len(x))
        return 2 * x

    f, x = make_primitive(double, data_parallel=True, backend="eager"), normal(8, 3)
    compiled = jax.jit(f).lower(put(x, make_mesh(), "x")).compile()
    seen.clear()
    close(compiled(put(x, make_mesh(), "x")), 2 * x)
    assert seen == [2] * 4


def test_the_backward_pass_keeps_residuals_whose_batch_is_moved_or_merged():
    runs = []

    @torch.library.custom_op("sharding_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        runs.append(1)
        return x.clone()

    counted.register_fake(torch.empty_like)
    counted.register_autograd(lambda _, gradient: gradient)

    def mix(x, sin):
        time_major = sin(x.swapaxes(0, 1).reshape(-1, 3) * 2)
        return (time_major**3).reshape(5, -1, 3).swapaxes(0, 1)

    f = make_primitive(lambda x: mix(x, lambda x: counted(x).sin()), data_parallel=True)
    x = normal(8, 5, 3)
    step = jax.value_and_grad(lambda x: f(x).sum())
    found = run_without_gathering(step, put(x, make_mesh(), "x"))
    close(found, jax.value_and_grad(lambda x: mix(x, jnp.sin).sum())(x))
    assert len(runs) == 4


@pytest.mark.parametrize("rows", [0, 1, 6, 7])
def test_a_batch_that_does_not_divide(rows):
    mesh, f = make_mesh(), make_primitive(mlp(), data_parallel=True)
    params, x = f.params(), normal(8, 3)

    def step(apply):
        return jax.jit(jax.value_and_grad(loss_of(lambda p, x: apply(p, x[:rows])), (0, 1)))

    close(step(f.apply)(put(params, mesh), put(x, mesh, "x")), step(jax_mlp)(params, x))


def test_weights_and_features_that_are_sharded_on_auto_axes_are_gathered():
    mesh, f = (
        make_mesh((2, 2)),
        make_primitive(torch.nn.Linear(4, 6).to(DEVICE), data_parallel=True),
    )
    params, x = f.params(), normal(8, 4)
    found = jax.jit(jax.grad(loss_of(f.apply), (0, 1)))(
        put(params, mesh, "y"), put(x, mesh, "x", "y")
    )
    close(found, jax.grad(loss_of(lambda p, x: x @ p["weight"].T + p["bias"]), (0, 1))(params, x))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_replicated_rows_scalars_and_single_rows_go_with_sharded_rows(kind):
    def formula(x, rows, single, scalar):
        return x * rows * single * scalar

    mesh, f = make_mesh(kind=kind), make_primitive(formula, data_parallel=True)
    x, *others = normal(8, 3), normal(8, 3, seed=1), normal(1, 3), normal()

    def gradients(function):
        return jax.jit(jax.grad(lambda *xs: (function(*xs) ** 2).sum(), range(4)))

    with jax.set_mesh(mesh):
        found = gradients(f)(put(x, mesh, "x"), *put(others, mesh))
    close(found, gradients(formula)(x, *others))


def test_a_linear_function_transposes_per_shard():
    f, x = make_primitive(lambda x: x.cumsum(1), data_parallel=True), normal(8, 3)
    (found,) = run_without_gathering(
        lambda u: jax.linear_transpose(f, u)(u), put(x, make_mesh(), "x")
    )
    close(found, x[:, ::-1].cumsum(1)[:, ::-1])


def test_an_unsharded_call_is_the_plain_custom_call():
    text = jax.jit(make_primitive(mlp(), data_parallel=True)).lower(normal(8, 3)).as_text()
    assert text.count("stablehlo.") == text.count("stablehlo.custom_call @jaxtorch_prim_call(") == 1


def test_a_mesh_of_one_device_runs_the_programs_of_no_mesh():
    mesh, f = make_mesh((1,), "explicit"), make_primitive(mlp(), data_parallel=True)
    with jax.set_mesh(mesh):
        lowered = jax.jit(in_a_scan(f.apply)).lower(f.params(), put(normal(8, 3), mesh, "x"))
    assert 'name = "forward(Sequential)"' in lowered.as_text()
    assert "vmap" not in lowered.as_text()


def test_64_bit_operands_compile_after_x64_is_switched_off():
    f = make_primitive(lambda x, n: x * n, data_parallel=True)
    with jax.enable_x64():
        operands = put((np.arange(8.0), np.arange(8) + 2**40), make_mesh((2, 2)), "x")
        lowered = jax.jit(f).lower(*operands)
    compiled = lowered.compile()
    with jax.enable_x64():
        assert_close(compiled(*operands), operands[0] * operands[1], rtol=0)


def test_weights_that_are_typed_as_reduced():
    mesh, f = make_mesh(kind="explicit"), make_primitive(mlp(), data_parallel=True)
    params, x = f.params(), normal(8, 3)
    loss = loss_of(lambda p, x: f.apply(jax.reshard(p, jax.P(reduced={"x"})), x))
    with jax.set_mesh(mesh):
        found = run_without_gathering(jax.grad(loss), put(params, mesh), put(x, mesh, "x"))
    close(found, jax.grad(loss_of(jax_mlp))(params, x))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_xla_backend(kind):
    module = mlp().append(torch.nn.Dropout())
    mesh, f = make_mesh((2, 2), kind), make_primitive(module, data_parallel=True, backend="xla")
    params, x, key = f.params(), normal(8, 3), jax.random.key(0)
    mask = f.apply(params, x, rng=key) != 0
    step = jax.value_and_grad(loss_of(lambda p, x: f.apply(p, x, rng=key)), (0, 1))
    with jax.set_mesh(mesh):
        found = run_without_gathering(step, put(params, mesh), put(x, mesh, "x"))
    masked = loss_of(lambda p, x: 2 * mask * jax_mlp(p, x))
    close(found, jax.value_and_grad(masked, (0, 1))(params, x))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_xla_backend_on_an_operator_that_xla_would_gather_for(kind):
    mesh, x = make_mesh(kind=kind), normal(8, 2, 4, 4)
    pool = torch.nn.MaxPool2d(3, 1)
    f, rows = make_primitive(pool, data_parallel=True, backend="xla"), tensor(x, True)
    with jax.set_mesh(mesh):
        found = run_without_gathering(jax.grad(lambda x: (f(x) ** 2).sum()), put(x, mesh, "x"))
    close(found, torch.autograd.grad((pool(rows) ** 2).sum(), rows)[0])


def test_unchanged_buffers_come_back():
    module = torch.nn.BatchNorm1d(3).to(DEVICE).eval()
    module.running_mean += 1
    mesh, f, x = make_mesh(), make_primitive(module, data_parallel=True), normal(8, 3)
    y, buffers = run_without_gathering(f.apply_stateful, f.params(), f.buffers(), put(x, mesh, "x"))
    close((y, buffers), (module(tensor(x)), f.buffers()))


def test_buffer_updates_are_refused(backend):
    f = make_primitive(torch.nn.BatchNorm1d(3).to(DEVICE), data_parallel=True, backend=backend)
    with pytest.raises(RuntimeError, match=r"updates the buffer .* jax\.shard_map"):
        f.apply_stateful(f.params(), f.buffers(), normal(8, 3))


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (torch.sum, [(8, 3)], r"result is float32\[\] for a batch of 8"),
        (torch.t, [(8, 3)], r"result is float32\[3,8\] for a batch of 8"),
        (torch.add, [(8, 3), (3,)], r"another is float32\[3\]"),
        (torch.sin, [()], "no argument has an axis"),
    ],
)
def test_shapes_that_break_the_promise_are_refused(function, shapes, message):
    with pytest.raises(RuntimeError, match=f"data_parallel=True.*{message}"):
        make_primitive(function, data_parallel=True)(*(normal(*shape) for shape in shapes))


@pytest.mark.parametrize("function", [lambda x: x @ x.T, lambda x: x.view(8, 3)])
def test_code_that_needs_the_whole_batch_is_refused_once_it_is_sharded(function, backend):
    f = make_primitive(function, data_parallel=True, backend=backend)
    with pytest.raises(RuntimeError, match=r"data_parallel=True.* shard \(float32\[2,3\]\)"):
        jax.jit(f).lower(put(normal(8, 3), make_mesh(), "x"))


def in_place(x):
    y = x.clone()
    y[:, 0] -= x.sum()
    return y


def first_result(module):
    return lambda x: module(x)[0]


def along_rows(function):
    return lambda x: function(x.movedim(0, -1)).movedim(-1, 0)


MIXERS = {
    "mean": lambda: lambda x: x - x.mean(0),
    "merged softmax": lambda: lambda x: x.flatten(0, 1).softmax(0).view_as(x),
    "first row": lambda: lambda x: x - x[0],
    "QR": lambda: lambda x: torch.linalg.qr(x[:, 0, :1])[0],
    "renorm": lambda: lambda x: x.renorm(2, 1, 0.1),
    "flip": lambda: lambda x: x.flip(0),
    "fused loss": lambda: lambda x: x * F.mse_loss(x, x.sin()),
    "quantile": lambda: lambda x: x / x.abs().quantile(0.9),
    "layer norm": lambda: lambda x: F.layer_norm(x, x.shape),
    "row count": lambda: lambda x: x.exp() / len(x),
    "row numbers": lambda: lambda x: x + torch.arange(len(x), device=x.device)[:, None, None],
    "transform": lambda: lambda x: torch.fft.fft(x, dim=0).real,
    "beside a loop": lambda: lambda x: torch.stack([row.sum() * row for row in x]) - x.mean(0),
    "time-major GRU": lambda: first_result(torch.nn.GRU(4, 2, device=DEVICE)),
    "in place": lambda: in_place,
    "shift": lambda: lambda x: F.pad(x, (0, 0, 0, 0, 1, 0))[:-1],
    "triangle": lambda: along_rows(torch.tril),
    "pooling": lambda: along_rows(lambda x: F.avg_pool1d(x, 3, 1, 1)),
    "convolution": lambda: along_rows(torch.nn.Conv1d(4, 4, 3, padding=1, device=DEVICE)),
    "group norm": lambda: along_rows(lambda x: F.group_norm(x, 2)),
    "instance norm": lambda: along_rows(F.instance_norm),
    "gram": lambda: lambda x: x[:, 0] @ (x[:, 0].T @ x[:, 0]),
    "batch norm": lambda: torch.nn.BatchNorm1d(3, track_running_stats=False, device=DEVICE),
    "time-major attention": lambda: torch.nn.TransformerEncoderLayer(4, 2, 4, 0.0, device=DEVICE),
}


@pytest.mark.parametrize("name", MIXERS)
def test_code_that_mixes_rows_is_refused_once_it_is_sharded(name):
    f = make_primitive(MIXERS[name](), data_parallel=True)
    for use in (f, jax.grad(lambda x: f(x).sum())):
        with pytest.raises(RuntimeError, match="mixes rows"):
            jax.jit(use).lower(put(normal(8, 3, 4), make_mesh(), "x"))


def test_out_shapes_does_not_hide_that_rows_are_mixed(backend):
    options = {"data_parallel": True, "out_shapes": lambda t: t, "backend": backend}
    with pytest.raises(RuntimeError, match="mixes rows"):
        make_primitive(lambda t: t - t.mean(0), **options)(put(normal(8, 3), make_mesh(), "x"))


def test_code_that_breaks_the_promise_is_right_on_arrays_without_a_mesh():
    f, x = make_primitive(lambda x: x.exp() / len(x), data_parallel=True), normal(8)
    gradient = jax.jit(jax.grad(lambda x, **key: f(x, **key).sum()))
    close((gradient(x), gradient(x, rng=jax.random.key(0))), (jnp.exp(x) / 8,) * 2)


def forces(x):
    (gradient,) = torch.autograd.grad(x.requires_grad_().sin().sum(), x)
    return gradient


@pytest.mark.parametrize(
    "function",
    [
        forces,
        torch.tril,
        lambda x: F.pad(x, (1, 0, 0, 0, 0, 1))[:-1],
        lambda x: F.max_pool1d(F.group_norm(x, 3), 2),
        along_rows(lambda x: F.conv1d(x, x.new_ones(2, 4, 1))),
        F.instance_norm,
        lambda x: x - x.movedim(0, 2).mean(0, keepdim=True).movedim(2, 0),
        lambda x: x * torch.ones_like(x).mean(),
        lambda x: x.flatten(0, 1)[torch.arange(len(x), device=x.device) * 3 + x[..., 0].argmax(1)],
        lambda x: x + torch.arange(4.0, device=x.device).repeat(len(x), 3, 1),
        lambda x: torch.stack([row.softmax(0) for row in x]),
    ],
)
def test_code_that_only_looks_as_if_it_mixed_rows_runs(function):
    x = normal(8, 3, 4)
    f = make_primitive(function, data_parallel=True)
    close(f(put(x, make_mesh(), "x")), function(tensor(x)))


def test_without_the_promise_auto_axes_are_gathered():
    f, x = make_primitive(lambda x: (x - x.mean(0)).sin()), normal(8, 3)
    rows = put(x, make_mesh((2, 2)), "x")
    compiled = jax.jit(jax.value_and_grad(lambda x: f(x).sum())).lower(rows).compile()
    close(compiled(rows), jax.value_and_grad(lambda x: jnp.sin(x - x.mean(0)).sum())(x))
    assert collectives(compiled) and torch_calls(compiled) == 2


def test_explicit_axes_that_are_no_batch_are_an_error_that_names_the_fix():
    mesh, x = make_mesh((2, 2), "explicit"), normal(8, 4)
    plain, parallel = (make_primitive(torch.add, data_parallel=flag) for flag in (False, True))
    with pytest.raises(TypeError, match=r"data_parallel=True.*jax\.shard_map.*jax\.reshard"):
        plain(put(x, mesh, "x"), x)
    with pytest.raises(TypeError, match=r"covers only axis 0.*jax\.reshard"):
        parallel(put(x, mesh, "x", "y"), x)
    with pytest.raises(TypeError, match=r"sharded in different ways.*jax\.reshard"):
        parallel(put(x, mesh, "x"), put(x, mesh, "y"))
    close(plain(put(x, mesh), x), 2 * x)
