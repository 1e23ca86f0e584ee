"""Jacobians of code that has no graph: one forward pass for each point, and batched directions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from jaxtorch_prim import make_primitive
from jaxtorch_prim.autograd import batches
from support import AT_ANY_TIME, DEVICE, assert_close, lasting_log, normal, tensor

jacobian = torch.autograd.functional.jacobian


def logged(function, **options):
    """Wraps code so that it reads a float. The log says of each run whether it was watched."""
    runs, note = lasting_log()

    def code(x, *rest):
        note(torch._C._len_torch_dispatch_stack() > 0)
        return function(x if float(x.detach().abs().sum()) >= 0 else -x, *rest)

    return make_primitive(code, **options), runs


def mixed(numpy):
    return lambda x: numpy.sin(x[1:] * x[:-1]) * x.sum()


def total(f):
    return lambda x: f(x).sum()


def three_directions(f):
    """Too few for the whole Jacobian to be worth computing."""
    return lambda x: jax.vmap(lambda v: jax.jvp(f, (x,), (v,))[1])(jnp.eye(3, len(x)))


def settled(step, *args):
    """Returns the result of a later call, having compared it with the first one's."""
    first = jax.block_until_ready(step(*args))
    later = jax.block_until_ready(step(*args))
    assert_close(later, first, 1e-4, 1e-5)
    return later


DERIVATIVES = {
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "hessian": lambda f: jax.hessian(total(f)),
    "reverse twice": lambda f: jax.jacrev(jax.grad(total(f))),
    "hessian of a vector": jax.hessian,
    "more outputs than directions": lambda f: jax.jacfwd(lambda x: f(jnp.tile(x, 2))),
    "third": lambda f: jax.jacfwd(jax.jacfwd(jax.jacrev(total(f)))),
}


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "auto") for name in DERIVATIVES), ("hessian", "eager")]
)
def test_each_point_is_evaluated_once_and_unwatched(name, backend):
    derive = DERIVATIVES[name]
    f, runs = logged(mixed(torch), backend=backend)
    for outer, x, points in (lambda g: g, normal(4), 1), (jax.vmap, normal(2, 4), 2):
        step = jax.jit(outer(derive(f)))
        settled(step, x + 1)
        runs.clear()
        assert_close(step(x), jax.jit(outer(derive(mixed(jnp))))(x), 1e-4, 1e-5)
        assert len(runs) == points
        assert not any(runs)


def test_points_may_be_mapped_inside_the_directions_and_share_weights():
    def code(layer, x):
        return layer(x * float(x.detach().abs().max())).tanh()

    def reference(params, x):
        scale = jax.lax.stop_gradient(jnp.abs(x).max())
        return jnp.tanh(params["weight"] @ (x * scale) + params["bias"])

    f, xs = make_primitive(nn.Linear(3, 2, device=DEVICE), method=code), normal(4, 3)

    def derivatives(apply):
        rows = jax.vmap(apply, (None, 0))
        curvature = jax.hessian(lambda params, xs: rows(params, xs).sum())
        return jax.jit(
            lambda *a: (jax.jacrev(rows, (0, 1))(*a), jax.jacfwd(rows)(*a), curvature(*a))
        )

    found = settled(derivatives(f.apply), f.params(), xs)
    assert_close(found, derivatives(reference)(f.params(), xs), 1e-4, 1e-5)


@pytest.mark.parametrize(("most_bytes", "count"), [(batches.MOST_BYTES, 1), (1, 3)])
def test_directions_run_in_batches_of_bounded_size(most_bytes, count, monkeypatch):
    monkeypatch.setattr(batches, "MOST_BYTES", most_bytes)
    passes, note = lasting_log()

    def code(x):
        y = x.cumsum(0).sin()
        if y.requires_grad:
            y.register_hook(lambda _: note(None))
        return y

    step, x = jax.jit(jax.jacrev(logged(code)[0])), normal(8)
    settled(step, x)
    passes.clear()
    assert_close(step(x), jacobian(lambda x: x.cumsum(0).sin(), tensor(x)))
    # Each batch is checked by one plain pass.
    assert len(passes) == 2 * count


def custom(forward, backward, jvp=None):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, u):
            return backward(*ctx.saved_tensors, u)

    if jvp:
        Custom.jvp = staticmethod(lambda ctx, v: jvp(*ctx.saved_tensors, v))
    return Custom.apply


def in_numpy(function):
    return lambda *tensors: torch.as_tensor(
        function(*(t.numpy(force=True) for t in tensors)), device=DEVICE
    )


class Overwrites(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, u):
        return ctx.slope.mul_(u)


def with_one_time_hook(x):
    y = x.sin()
    if y.requires_grad:
        handle = y.register_hook(lambda u: handle.remove() or 3 * u)
    return y * x


def picked(x):
    return x.view(2, 2, 2)[:, torch.tensor([1, 0], device=x.device)].flatten() * x


AWKWARD = {
    "numpy": custom(torch.sin, in_numpy(lambda x, u: np.cos(x) * u)),
    "normalised": custom(torch.sin, lambda x, u: x * u / u.norm()),
    "overwrites its tape": Overwrites.apply,
    "one-time hook": with_one_time_hook,
    "index after a slice": picked,
    "distances": lambda x: torch.cdist(x.view(4, 2), x.view(4, 2)[:2] + 1).flatten(),
    "solve": lambda x: torch.linalg.solve(x[:4].view(2, 2) + 3, x[4:].view(2, 2)).flatten(),
    "no batching rule": lambda x: x.unfold(0, 3, 1).prod(1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AWKWARD)
def test_each_row_equals_a_backward_pass_on_a_fresh_tape(name):
    function, x = AWKWARD[name], normal(8)
    cotangents = normal(4, len(function(tensor(x))))
    leaves = [tensor(x, requires_grad=True) for _ in cotangents]
    pairs = zip(leaves, tensor(cotangents), strict=True)
    expected = torch.stack([torch.autograd.grad(function(y), y, u)[0] for y, u in pairs])
    f, _ = logged(function)
    step = jax.jit(lambda x, us: jax.vmap(jax.vjp(f, x)[1])(us)[0])
    settled(step, x, cotangents)
    assert_close(step(x, cotangents), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("derive", [jax.jacfwd, jax.jacrev, three_directions])
def test_a_batching_rule_that_is_wrong_on_a_rare_branch_is_not_trusted(derive):
    def is_batched(u):
        return torch.func.debug_unwrap(u) is not u

    double = custom(lambda x: 2 * x, lambda x, u: wrong(u))
    wrong = lambda u: Doubles.apply(u) if torch.is_grad_enabled() else u * (2 + is_batched(u))  # noqa: E731

    class Doubles(torch.autograd.Function):
        forward = staticmethod(lambda ctx, u: 2 * u)
        backward = staticmethod(lambda ctx, u: wrong(u))

    f, _ = logged(lambda x: double(x) if x[0].item() < 0 else x * 1)
    step = jax.jit(derive(f))
    assert_close(settled(step, jnp.ones(4))[:3], np.eye(3, 4))
    assert_close(step(-jnp.ones(4))[:3], 2 * np.eye(3, 4))


def test_every_direction_sees_the_draws_of_a_call_with_that_key():
    def code(x):
        y = checkpoint(nn.functional.dropout, x.sin(), use_reentrant=False)
        if y.requires_grad:
            y.register_hook(lambda u: u * torch.rand_like(u))
        return y

    f, _ = logged(code)
    pull_back = jax.vjp(lambda x: f(x, rng=jax.random.key(0)), normal(6))[1]
    rows = jnp.ones((3, 6))
    assert_close(jax.vmap(pull_back)(rows)[0], jnp.stack([pull_back(u)[0] for u in rows]))


def clipped_by_hook(x):
    y = x * 1
    if y.requires_grad:
        y.register_hook(lambda u: u.clamp(-1, 1))
    return y


RARE = {
    "clipping": custom(torch.clone, lambda x, u: u.clamp(-1, 1)),
    "clipping hook": clipped_by_hook,
    "numpy factor": custom(
        torch.sin, lambda x, u: (x.cos() if x[0] > 0 else in_numpy(np.cos)(x)) * u
    ),
}


@pytest.mark.parametrize("derive", [jax.jacfwd, three_directions])
@pytest.mark.parametrize("name", RARE)
def test_a_later_call_refuses_what_a_first_call_would(name, derive):
    def code(x):
        is_rare = x.numpy(force=True)[0] < 0
        return (RARE[name](x) if is_rare or name == "numpy factor" else x).pow(3)

    f = make_primitive(code)
    step = jax.jit(derive(jax.grad(total(f)) if name == "numpy factor" else f))
    settled(step, jnp.ones(4))
    with pytest.raises(AT_ANY_TIME, match=r"jax\.grad and jax\.vjp work"):
        step(-jnp.ones(4)).block_until_ready()


NUMPY_SLOPE = in_numpy(lambda x, u: np.cos(x) * u)
OWN_JVP = {
    "numpy": custom(in_numpy(np.sin), NUMPY_SLOPE, NUMPY_SLOPE),
    "once": custom(
        torch.sin, once_differentiable(lambda x, u: x.cos() * u), lambda x, v: x.cos() * v
    ),
    "half detached": custom(
        torch.sin, lambda x, u: x.cos() * (u + u.detach()) / 2, lambda x, v: x.cos() * v
    ),
}


@pytest.mark.parametrize(
    ("name", "backend"), [("numpy", "auto"), ("once", "eager"), ("half detached", "auto")]
)
def test_a_functions_own_jvp_stands_in_for_an_opaque_backward(name, backend):
    def code(layer, x):
        return OWN_JVP[name](layer(x * float(x[0].detach() > -9))) * x

    def reference(params, x):
        return jnp.sin(params["weight"] @ x + params["bias"]) * x

    f = make_primitive(nn.Linear(4, 4, device=DEVICE), method=code, backend=backend)
    point = f.params(), normal(4)

    def derivatives(apply):
        def each(params, x):
            few = three_directions(lambda x: apply(params, x))(x)
            return jax.jvp(apply, (params, x), (params, x)), jax.jacfwd(apply)(params, x), few

        return jax.jit(each)

    step = derivatives(f.apply)
    settled(step, *point)
    assert_close(step(*point), derivatives(reference)(*point), 1e-4, 1e-5)


def test_own_jvp_serves_code_that_traces(jit):
    f, x = make_primitive(OWN_JVP["once"]), normal(3)
    assert_close(jit(jax.jacfwd(f))(x), jnp.diag(jnp.cos(x)))
    assert_close(jit(lambda x: jax.linearize(f, x)[1](x))(x), jnp.cos(x) * x)


def test_own_jvp_gives_no_second_derivative_and_must_agree_with_the_backward():
    x = normal(3)
    with pytest.raises(AT_ANY_TIME, match="cannot see inside"):
        jax.hessian(total(make_primitive(OWN_JVP["numpy"])))(x).block_until_ready()
    f = make_primitive(custom(in_numpy(np.sin), NUMPY_SLOPE, lambda x, v: v))
    with pytest.raises(AT_ANY_TIME, match="disagrees with reverse mode"):
        jax.block_until_ready(jax.jvp(f, (x,), (x,)))
