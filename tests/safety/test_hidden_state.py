"""Writes that no schema declares, and a caller's settings that no flag shows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtorch_prim import make_primitive, make_torch_function, to_torch
from jaxtorch_prim.calls import traced
from jaxtorch_prim.ir.draws import Draw
from jaxtorch_prim.ir.operators import operator
from support import DEVICE, assert_close, normal, tensor


def test_updating_batch_statistics_leaves_the_callers_arrays_alone(backend):
    def update(x, mean, variance):
        torch.batch_norm_update_stats(x, mean, variance, 0.5)
        return mean

    x, mean = normal(4, 2), jnp.zeros(2)
    assert_close(make_primitive(update, backend=backend)(x, mean, jnp.ones(2)), x.mean(0) / 2)
    assert mean.tolist() == [0, 0]


def test_the_callers_autocast_dtype_does_not_reach_the_code(backend):
    def product(x):
        with torch.autocast(DEVICE.type):
            return (x @ x).float()

    x, default = normal(3, 3), torch.get_autocast_dtype(DEVICE.type)
    other = torch.float16 if default == torch.bfloat16 else torch.bfloat16
    with torch.autocast(DEVICE.type, other):
        found = make_primitive(product, backend=backend)(x).block_until_ready()
        assert torch.get_autocast_dtype(DEVICE.type) == other
    assert_close(found, product(tensor(x)))


def test_the_callers_saved_tensor_hooks_do_not_reach_the_code(backend):
    f, x = make_primitive(torch.exp, backend=backend), normal(5)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        found = jax.grad(lambda x: f(x).sum())(x).block_until_ready()
        assert torch.ones(1, requires_grad=True).exp().grad_fn._saved_result == 2.71875
    assert_close(found, jnp.exp(x))


def test_shapes_are_found_on_the_cpu_when_another_device_type_fails(backend, monkeypatch):
    monkeypatch.setattr(traced, "_likely_device_types", lambda _: ["cuda", "cpu"])
    weight = torch.eye(2) * 3
    x = jax.device_put(np.ones(2, np.float32), jax.devices("cpu")[0])
    assert make_primitive(lambda x: x @ weight, backend=backend)(x).tolist() == [3, 3]


def test_attention_keeps_its_layouts_and_its_backward_draws_nothing(monkeypatch):
    aten = torch.ops.aten
    backward = aten._scaled_dot_product_efficient_attention_backward.default
    assert not operator(backward).draws((), {"dropout_p": 0.5})
    monkeypatch.setattr(Draw, "_seeded", lambda self, seed, args, kwargs: args[0])
    query = torch.ones(2, 3, 4, 8).transpose(1, 2)
    assert Draw(aten._scaled_dot_product_efficient_attention.default, 0)(None, query) is query


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_attention_with_dropout_uses_one_mask_in_both_passes(backend, dtype):
    def attend(value, query):
        heads = [t.to(dtype).transpose(1, 2) for t in (query, query, value)]
        mask = torch.ones(10, 10, dtype=torch.bool, device=query.device).tril()
        return torch.nn.functional.scaled_dot_product_attention(*heads, mask, 0.3).float()

    f, query = make_primitive(attend, backend=backend), normal(2, 10, 4, 16)
    value = jnp.abs(normal(2, 10, 4, 16, seed=1))
    total, gradient = jax.value_and_grad(lambda v: f(v, query, rng=jax.random.key(0)).sum())(value)
    # It is linear in the values.
    assert_close((gradient * value).sum(), total, rtol=2e-3)


def test_a_numpy_zero_keeps_its_sign_as_a_static_argument():
    divide = make_torch_function(lambda x, scale: x / scale)
    x = torch.ones(1, device=DEVICE)
    assert divide(x, np.float32(0.0)).item() == np.inf
    assert divide(x, np.float32(-0.0)).item() == -np.inf


def test_a_deleted_array_is_named():
    array = jnp.ones(2)
    array.delete()
    with pytest.raises(ValueError, match="deleted or donated"):
        to_torch({"w": array})
