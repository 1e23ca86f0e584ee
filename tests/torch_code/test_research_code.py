import ctypes
import functools
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from agreement import assert_agrees
from torch import distributions, nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


class Scale(torch.autograd.Function):
    """In the new style, with a backward that is deliberately not the derivative."""

    @staticmethod
    def forward(x, y, factor):
        return x * y, x.argmax(-1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.factor = inputs[2]
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, u, _):
        x, y = ctx.saved_tensors
        return u * y * ctx.factor, u * x, None


class Exp(torch.autograd.Function):
    """In the old style, with a tensor kept on the context."""

    @staticmethod
    def forward(ctx, x):
        ctx.result = x.exp()
        return ctx.result.clone()

    @staticmethod
    def backward(ctx, u):
        return u * ctx.result


@torch.library.custom_op("research_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(x.cpu().numpy() ** 3, device=x.device)


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, u: 3 * ctx.saved_tensors[0] ** 2 * u,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def teacher(module, x):
    with torch.no_grad():
        target = module(x)
    return module(2 * x) * target


def laplacian(module, x):
    x = x.requires_grad_()
    (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)[0]


def until_small(module, x):
    while x.norm() > 1.5:
        x = 0.5 * x + 0.1 * module(x)
    return module(x)


def log_density(module, x):
    y = module(x)
    mixture = distributions.Categorical(logits=y).entropy()
    return distributions.Normal(y, F.softplus(y)).log_prob(x).sum(1) + mixture


TRACED = {
    "new_style_function": lambda m, x: Scale.apply(m(x), x, 3.0)[0],
    "old_style_function": lambda m, x: Exp.apply(m(x)),
    "custom_operator": lambda m, x: cube(m(x)),
    "no_grad": teacher,
    "autograd_twice_inside": laplacian,
    "torch_func_inside": lambda m, x: torch.func.vmap(torch.func.jacrev(m))(x),
    "checkpoint": lambda m, x: checkpoint(m, x, use_reentrant=False).sin(),
    "complex": lambda m, x: torch.fft.irfft(torch.fft.rfft(m(x)) * (1 + 2j), 3),
    "float64_inside": lambda m, x: m(x).double().cumsum(1).float(),
    "numpy_constant": lambda m, x: m(x) * torch.from_numpy(np.arange(3.0)).to(x),
}
EAGER = {
    "loop_on_values": until_small,
    "distributions": log_density,
    "boolean_mask": lambda m, x: m(x)[x > 0].sum() * x,
    "numpy_indices": lambda m, x: m(x)[:, np.argsort(x[0].detach().cpu().numpy())],
}


@pytest.mark.parametrize("name", [*TRACED, *EAGER])
def test_agrees_with_pytorch(name, backend):
    method = (TRACED | EAGER)[name]
    assert_agrees(mlp(), normal(2, 3), backend, method=method, traces=name in TRACED)


HOOKS = {
    "forward": lambda m: m[0].register_forward_hook(lambda m, args, y: y * m.bias),
    "pre_forward": lambda m: m[2].register_forward_pre_hook(lambda m, args: args[0].sin()),
    "backward": lambda m: m[1].register_full_backward_hook(lambda m, dx, dy: (-2 * dx[0],)),
    "parameter": lambda m: m[0].weight.register_hook(lambda grad: grad.tril()),
    "pruning": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
}


@pytest.mark.parametrize("name", HOOKS)
def test_hooks(name, backend):
    module, twin = mlp().to(DEVICE), mlp().to(DEVICE)
    HOOKS[name](module), HOOKS[name](twin)
    assert_agrees(module, normal(2, 3), backend, twin=twin)


def test_hook_that_collects_features_in_a_closure(backend):
    def make():
        module = mlp()
        module.features = features = {}
        module[1].register_forward_hook(lambda m, args, y: features.update(hidden=y))
        return module

    def run(module, x):
        return module(x).sum() * module.features["hidden"]

    assert_agrees(make(), normal(2, 3), backend, method=run, twin=make())


def test_second_derivative_of_a_tensor_kept_on_the_context_is_pytorch_s(backend):
    f = make_primitive(lambda x: Exp.apply(x) * x, backend=backend)
    leaf = tensor(np.float32(0.5), requires_grad=True)
    (slope,) = torch.autograd.grad(Exp.apply(leaf) * leaf, leaf, create_graph=True)
    assert_close(jax.grad(jax.grad(f))(0.5), torch.autograd.grad(slope, leaf)[0])


@pytest.fixture(scope="module")
def c_square(tmp_path_factory):
    library = tmp_path_factory.mktemp("extension") / "square.so"
    source = "void square(float *x, float *y, int n) { while (n--) y[n] = x[n] * x[n]; }"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    square = ctypes.CDLL(library).square
    square.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int

    def run(x):
        host = x.cpu().contiguous()
        y = torch.empty_like(host)
        square(host.data_ptr(), y.data_ptr(), y.numel())
        return y.to(x.device)

    return run


def test_native_extension_inside_a_function(c_square, backend):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return c_square(x)

        @staticmethod
        def backward(ctx, u):
            return 2 * ctx.saved_tensors[0] * u

    assert_agrees(
        mlp(), normal(2, 3), backend, method=lambda m, x: Square.apply(m(x)), traces=False
    )


def test_bare_native_extension_has_a_value_and_no_silent_zero_gradient(c_square):
    f, x = make_primitive(c_square), normal(2, 3)
    assert_close(jax.vmap(f)(x), x * x)
    with pytest.raises(Exception, match=r"autograd\.Function"):
        jax.grad(lambda x: f(x).sum())(x).block_until_ready()


def test_autocast_inside(backend):
    def run(module, x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return module(module(x))

    module, x = mlp().to(DEVICE), normal(2, 3)
    f, expected = make_primitive(module, method=run, backend=backend), run(module, tensor(x))
    expected.float().sum().backward()
    assert f(x).dtype == jnp.bfloat16
    assert_close(f(x).astype(jnp.float32), expected.float(), 0, 0)
    grads = jax.grad(lambda p: f.apply(p, x).astype(jnp.float32).sum())(f.params())
    assert_close(grads, {name: p.grad for name, p in module.named_parameters()}, 0, 0)


def test_bfloat16_module(backend):
    module, x = mlp().to(DEVICE, torch.bfloat16), normal(2, 3)
    f = make_primitive(module, backend=backend)
    module(tensor(x).bfloat16()).sum().backward()
    grads = jax.grad(lambda p: f.apply(p, x.astype(jnp.bfloat16)).sum())(f.params())
    for name, p in module.named_parameters():
        assert grads[name].dtype == jnp.bfloat16
        assert_close(grads[name].astype(jnp.float32), p.grad.float(), 0, 0)


def test_reparametrised_sample_and_its_gradient_share_their_noise(backend):
    def sample(scale):
        return distributions.Normal(0 * scale, scale, validate_args=False).rsample()

    f, key, scale = make_primitive(sample, backend=backend), jax.random.key(0), jnp.full(500, 2.0)
    y = f(scale, rng=key)
    assert 1.7 < y.std() < 2.3
    assert_close(jax.grad(lambda s: f(s, rng=key).sum())(scale), y / 2)


def test_dropout_inside_checkpointing_is_replayed(backend):
    def run(x):
        inner = checkpoint(lambda x: F.dropout(x) * x, F.dropout(x, 0.2), use_reentrant=False)
        return F.dropout(inner, 0.2)

    f, key, x = make_primitive(run, backend=backend), jax.random.key(0), normal(200)
    y, state = f(x, rng=key), torch.get_rng_state()
    assert 0.1 < (y != 0).mean() < 0.6
    # Each element is x² times a mask.
    assert_close(jax.jit(jax.grad(lambda x: f(x, rng=key).sum()))(x), 2 * y / x)
    assert_close(jax.jvp(lambda x: f(x, rng=key), (x,), (x,)), (y, 2 * y))
    assert torch.equal(torch.get_rng_state(), state)


def test_cached_mask_still_works_in_plain_pytorch(backend):
    @functools.lru_cache
    def mask(size):
        return torch.ones(size, size, device=DEVICE).tril()

    f, x = make_primitive(lambda x: mask(len(x)) @ x, backend=backend), normal(3)
    assert_close(f(x), jnp.cumsum(x))
    assert_close(jax.grad(lambda x: f(x).sum())(x), np.array([3, 2, 1]))
    assert type(mask(3)) is torch.Tensor
    assert_close(mask(3) @ tensor(x), jnp.cumsum(x))
