from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from jaxtorch_prim.jax_in_torch.torch_function import make_torch_function
from support import DEVICE, run_python


def randn(*shape, dtype=torch.float32, requires_grad=True):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=requires_grad)


def scalar(value):
    return torch.tensor(value, device=DEVICE, requires_grad=True)


cube = make_torch_function(lambda x: x**3)
layer = make_torch_function(lambda w, x: jnp.sin(w @ x) * jnp.exp(x[0]))


def torch_layer(w, x):
    return torch.sin(w @ x) * torch.exp(x[0])


def test_derivatives_of_every_order():
    y = cube(x := scalar(2.0))
    for expected in 12, 12, 6:
        (y,) = torch.autograd.grad(y, x, create_graph=True)
        assert y == expected


def test_complex_gradients_follow_torch():
    make_torch_function(lambda z: jnp.abs(z) ** 2)(z := scalar(1 + 2j)).backward()
    assert_close(z.grad, scalar(2 + 4j))


def test_strided_inputs_and_a_stride_zero_cotangent():
    x = randn(4, 6)
    cube(x.T[1::2]).sum().backward()
    assert_close(x.grad, torch.autograd.grad((x.T[1::2] ** 3).sum(), x)[0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck_and_gradgradcheck(dtype, x64):
    function = make_torch_function(lambda x, y: (jnp.sin(x) * y, jnp.abs(x @ jnp.conj(x))))
    inputs = randn(2, dtype=dtype), randn(2, dtype=torch.float64)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


def summed(f):
    return lambda w, x: f(w, x).sum()


TRANSFORMS = {
    "grad": lambda f: grad(summed(f), argnums=(0, 1)),
    "jacrev": lambda f: jacrev(f, argnums=1),
    "jacfwd": jacfwd,
    "hessian": lambda f: hessian(f, argnums=1),
    "jacfwd of jacfwd": lambda f: jacfwd(jacfwd(f, argnums=1), argnums=1),
    "jacfwd of jacfwd, mixed": lambda f: jacfwd(jacfwd(f), argnums=1),
    "jacrev of jacfwd": lambda f: jacrev(jacfwd(f), argnums=1),
    "third order": lambda f: jacfwd(jacrev(jacfwd(f, argnums=1), argnums=1), argnums=1),
    "jacrev of jacrev": lambda f: jacrev(jacrev(f), argnums=1),
    "vmap": lambda f: lambda w, x: vmap(f, (None, 1), out_dims=1)(w, w * x),
    "vmap of vmap": lambda f: lambda w, x: vmap(vmap(f, (0, None)), (None, 0))(w, w * x),
    "vmap of grad": lambda f: lambda w, x: vmap(grad(summed(f)), (None, 0))(w, w * x),
    "grad of vmap": lambda f: grad(lambda w, x: vmap(f, (None, 0))(w, w * x).sum()),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func_transforms(name, requires_grad):
    w, x = randn(3, 3, requires_grad=requires_grad), randn(3, requires_grad=requires_grad)
    actual, expected = (TRANSFORMS[name](f)(w, x) for f in (layer, torch_layer))
    assert_close(actual, expected)
    if requires_grad:
        gradients = (torch.autograd.grad(y[0].sum(), (w, x)) for y in (actual, expected))
        assert_close(*gradients)


def test_pytrees_keywords_and_arrays_of_other_kinds():
    @make_torch_function
    def model(params, *, labels, key, table, mode):
        """Its docstring."""
        noise = jax.random.normal(key, ()) if mode == "noisy" else 0
        y = params["w"][labels] * table + noise
        return {"y": y, "rest": (None, jnp.argmax(y), y > 0)}

    w, labels, key = randn(4), torch.tensor([2, 0], device=DEVICE), jax.random.key(0)
    table = np.array([2, 3], np.float32)
    out = model({"w": w, "unused": randn(1)}, labels=labels, key=key, table=table, mode="noisy")
    assert_close(out["y"], w[labels] * w.new_tensor(table) + jax.random.normal(key, ()).item())
    assert out["rest"][:2] == (None, out["y"].argmax())
    assert not out["rest"][1].requires_grad
    table[:] = 0
    assert torch.autograd.grad(out["y"].sum(), w, create_graph=True)[0].tolist() == [3, 0, 2, 0]
    assert model.__doc__ == "Its docstring."


def test_no_tensor_arguments_and_no_results():
    assert make_torch_function(jnp.arange)(3).tolist() == [0, 1, 2]
    assert make_torch_function(lambda x: None)(randn(2)) is None
    cube(x := randn(0, 3)).sum().backward()
    assert x.grad.shape == (0, 3)


def test_integer_results_in_forward_mode():
    function = make_torch_function(lambda x: (jnp.argmax(x), x * x))
    x = randn(3, requires_grad=False)
    assert_close(torch.func.jvp(lambda x: function(x)[1], (x,), (x,))[1], 2 * x * x)


def test_one_trace_for_each_signature():
    seen = []

    @make_torch_function
    def scaled(x, factor):
        seen.append(repr(factor))
        return jnp.sin(x) * factor

    for factor in [1, 1.0, True, 0.0, -0.0] * 2:
        scaled(randn(2), factor).sum().backward()
    assert seen == ["1", "1.0", "True", "0.0", "-0.0"]


def test_a_second_step_compiles_nothing(caplog):
    function = make_torch_function(lambda x: jnp.tanh(x) * x)
    for expected in True, False:
        caplog.clear()
        with jax.log_compiles():
            function(randn(5)).sum().backward()
        assert ("Compiling" in caplog.text) == expected


def counted():
    runs = []

    def function(x):
        jax.debug.callback(lambda: runs.append(None))
        return jnp.exp(x), jnp.sqrt(x)

    return make_torch_function(function), runs


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_does_not_repeat_the_forward(create_graph):
    function, runs = counted()
    y, _ = function(x := scalar(0.0))
    for _ in range(2):
        # The unused square root has an infinite slope here.
        assert torch.autograd.grad(y, x, retain_graph=True, create_graph=create_graph) == (1,)
    jax.effects_barrier()
    assert len(runs) == 1


def test_torch_func_grad_of_one_input_does_not_repeat_the_forward():
    runs = []

    @make_torch_function
    def product(w, x):
        jax.debug.callback(lambda: runs.append(None))
        return w * x

    w = scalar(3.0)
    assert grad(lambda x: product(w, x))(scalar(2.0)) == 3
    jax.effects_barrier()
    assert len(runs) == 1


def test_torch_compile_runs_it_between_graphs():
    @torch.compile(backend="eager")
    def step(x):
        cube(2 * x).sum().backward()

    for value in 1.0, 2.0:
        step(x := scalar(value))
        assert x.grad == 24 * value**2


def test_transforms_that_cannot_see_through_jax_are_refused():
    with pytest.raises(TypeError, match="as a constant"):
        make_fx(lambda x: cube(x))(randn(2))
    with pytest.raises(TypeError, match=r"torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(cube, randn(2), vectorize=True)


def test_custom_rules_checkpoints_and_loops():
    @jax.custom_vjp
    def reverse_gradient(x):
        return x

    reverse_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    def function(x):
        step = jax.checkpoint(lambda y, _: (jnp.sin(y), None))
        return reverse_gradient(jax.lax.scan(step, x, length=2)[0])

    x = randn(3)
    (actual,) = torch.autograd.grad(make_torch_function(function)(x).sum(), x)
    assert_close(actual, -x.sin().cos() * x.cos())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    x = randn(3)
    with mode():
        y = cube(x)
    assert not y.requires_grad
    assert_close(y, x**3)


def test_backward_outside_the_x64_block():
    x = randn(3, dtype=torch.float64)
    with jax.enable_x64():
        y = cube(x)
    y.sum().backward()
    assert_close(x.grad, 3 * x**2)


def test_threads():
    def gradient(n):
        cube(x := scalar(float(n))).backward()
        return x.grad.item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(gradient, range(64))) == [3 * n**2 for n in range(64)]


def test_errors_name_the_argument():
    with pytest.raises(TypeError, match=r"args\[0\] has dtype float64.*jax_enable_x64"):
        cube(randn(2, dtype=torch.float64))
    with pytest.raises(OverflowError, match=r"kwargs\['x'\].*int32"):
        cube(x=torch.tensor(2**40 + 1, device=DEVICE))
    with pytest.raises(OverflowError, match=r"args\[0\].*int32"):
        cube(np.array([2**40 + 1]))
    with pytest.raises(TypeError, match=r"args\[0\] is a set.*hashable"):
        cube({1})
    with pytest.raises(TypeError, match="to_dense"):
        cube(torch.eye(2).to_sparse())
    with pytest.raises(TypeError, match="tracer"):
        jax.jit(cube)(1.0)
    with pytest.raises(TypeError, match=r"result\[1\] has dtype int4"):
        make_torch_function(lambda x: (x, x.astype(jnp.int4)))(randn(2))
    with pytest.raises(TypeError, match="needs a function"):
        make_torch_function(3)
    assert cube(scalar(2.0)) == 8


def test_the_example_trains():
    example = Path(__file__).parents[2] / "examples" / "train_torch_through_jax.py"
    source = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    losses = [float(line.split()[-1]) for line in run_python(source, example).stdout.splitlines()]
    assert losses[-1] < losses[0] / 50
