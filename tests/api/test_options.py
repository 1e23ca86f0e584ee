import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def test_decorator_with_and_without_options():
    @make_primitive
    def double(x):
        """Doubles."""
        return 2 * x

    @make_primitive(backend="eager", name="thrice")
    def triple(x):
        return 3 * x

    assert (double.__name__, double.__doc__, triple.__name__) == ("double", "Doubles.", "thrice")
    assert_close(triple(double(jnp.ones(2))), np.full(2, 6))


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        (torch.sin, {"backend": "fast"}, ValueError, "backend must be one of"),
        (torch.sin, {"vmap_method": "loop"}, ValueError, "vmap_method must be one of"),
        (torch.sin, {"has_side_effect": True}, ValueError, "needs out_shapes"),
        (torch.sin, {"method": "forward"}, TypeError, "applies to an nn.Module"),
        (nn.Tanh(), {"method": "missing"}, ValueError, "no method 'missing'"),
        (nn.Tanh, {}, TypeError, "not the class"),
        (3, {}, TypeError, "function or an nn.Module"),
    ],
)
def test_bad_options_are_named(target, options, error, message):
    with pytest.raises(error, match=message):
        make_primitive(target, **options)


def test_explain_gives_the_backend_the_reason_and_the_programs():
    text = make_primitive(torch.sin).explain(normal(3))
    assert text.startswith("Backend: graph") and "aten.sin" in text and "custom_call" in text
    text = make_primitive(lambda x: x * x.sum().item()).explain(normal(3))
    assert text.startswith("Backend: eager") and "depends on values" in text and __file__ in text


@pytest.mark.parametrize(("widen", "size"), [(True, 8), (False, 4)])
def test_widen_ints(widen, size, backend):
    f = make_primitive(lambda i: i + i.element_size(), widen_ints=widen, backend=backend)
    assert f(jnp.int32(0)) == size


@pytest.mark.parametrize("out_shapes", [floats(2), lambda x: floats(x.shape[0] - 1)])
def test_out_shapes_allow_a_shape_that_depends_on_values(out_shapes, jit):
    f, x = make_primitive(lambda x: x[x > 0], out_shapes=out_shapes), jnp.array([1.0, -2.0, 3.0])
    assert_close(jit(f)(x), np.array([1, 3]))
    assert_close(jit(jax.grad(lambda x: f(x).sum()))(x), np.array([1, 0, 1]))
    assert_close(jit(jax.vmap(f))(jnp.stack([x, x[::-1]])), np.array([[1, 3], [3, 1]]))
    with pytest.raises(Exception, match="out_shapes"):
        jit(f)(jnp.abs(x)).block_until_ready()


def test_out_shapes_match_results_by_key(backend):
    shapes = {"a": floats(3), "b": floats(3)}
    f, x = (
        make_primitive(lambda x: {"b": -x, "a": x}, out_shapes=shapes, backend=backend),
        normal(3),
    )
    assert_close(f(x), {"a": x, "b": -x})


@pytest.mark.parametrize("out_shapes", [floats(4), (floats(3), floats(3)), (3,)])
def test_wrong_out_shapes_are_an_error(out_shapes, backend):
    with pytest.raises(Exception, match="out_shapes"):
        jax.block_until_ready(
            make_primitive(torch.sin, out_shapes=out_shapes, backend=backend)(normal(3))
        )


def test_side_effect_runs_exactly_once_a_call_and_never_while_tracing():
    seen = []
    log = make_primitive(lambda x: seen.append(x.item()), has_side_effect=True, out_shapes=())

    def run(x):
        log(x), log(x)
        jax.vmap(log)(x + jnp.arange(1, 3))
        jax.lax.fori_loop(3, 5, lambda i, _: log(x + i), ())

    compiled = jax.jit(run).lower(0.0).compile()
    assert not seen
    compiled(0.0)
    jax.effects_barrier()
    assert sorted(seen) == [0, 0, 1, 2, 3, 4]


def test_side_effect_is_not_differentiable_but_runs_once_under_grad(jit):
    seen = []
    f = make_primitive(lambda x: seen.append(1) or x, has_side_effect=True, out_shapes=floats())
    with pytest.raises(TypeError, match="stop_gradient"):
        jit(jax.grad(f))(3.0)
    assert jit(jax.grad(lambda x: x * f(jax.lax.stop_gradient(x))))(3.0) == 3
    assert seen == [1]


def test_declared_side_effect_may_update_the_module():
    module, x = nn.BatchNorm1d(3).to(DEVICE), normal(4, 3)
    f = jax.jit(make_primitive(module, has_side_effect=True, out_shapes=floats(4, 3)))
    f(f(x)).block_until_ready()
    assert module.num_batches_tracked == 2


def test_undeclared_write_to_a_captured_tensor_is_an_error(backend):
    total = torch.zeros(3, device=DEVICE)
    with pytest.raises(Exception, match="has_side_effect"):
        make_primitive(lambda x: total.add_(x), backend=backend)(normal(3)).block_until_ready()
    assert not total.any()
