"""Lowering for CUDA, which needs no device.

Torch cannot trace for CUDA without a driver. Without one, a graph traced for the CPU stands in.
"""

import re

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from jaxtorch_prim.backends.libtorch import LibtorchBackend
from support import DEVICE, assert_close, normal, tensor


@pytest.fixture(autouse=True)
def _plans_are_the_backends_own(request, monkeypatch):
    """An eager plan lowers to much the same text as a graph's, and must not pass for one."""
    choose, chosen = LibtorchBackend.plan, set()

    def choose_and_note(self, program, device_type):
        plan = choose(self, program, DEVICE.type if device_type == "cuda" else device_type)
        chosen.add(plan.backend)
        return plan

    monkeypatch.setattr(LibtorchBackend, "plan", choose_and_note)
    backend = "backend" in request.fixturenames and request.getfixturevalue("backend")
    yield
    assert not backend or chosen == {backend}


def lowered(function, *args, platforms=("cuda",)):
    return jax.jit(function).trace(*args).lower(lowering_platforms=platforms).as_text()


def calls(text):
    """Every custom call, each of which must be ours and not a callback."""
    found = [line for line in text.splitlines() if "stablehlo.custom_call" in line]
    assert all("@jaxtorch_prim_call" in line for line in found)
    return found


def types(call):
    return call.rsplit(" : ", 1)[1]


def key(call):
    return re.search(r'key = "([^"]+)"', call)[1]


def swish(x):
    return x * x.sigmoid()


def test_a_value_is_one_named_custom_call(backend):
    (call,) = calls(lowered(make_primitive(swish, backend=backend), normal(2, 3)))
    assert 'name = "swish"' in call
    assert types(call) == "(tensor<2x3xf32>) -> tensor<2x3xf32>"
    assert "has_side_effect = true" not in call


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, jax.hessian])
def test_derivatives_stay_in_custom_calls(backend, transform):
    f = make_primitive(lambda x: swish(x).sum(), backend=backend, name="total")
    text = lowered(transform(f), normal(3))
    assert calls(text)
    assert all("total" in call for call in calls(text))
    assert "stablehlo.while" not in text


def test_vmap_is_one_call_on_the_whole_batch(backend):
    text = lowered(jax.vmap(make_primitive(swish, backend=backend)), normal(7, 3))
    assert [*map(types, calls(text))] == ["(tensor<7x3xf32>) -> tensor<7x3xf32>"]
    assert "stablehlo.while" not in text


def test_sequential_vmap_is_a_loop_over_one_row():
    text = lowered(jax.vmap(make_primitive(swish, vmap_method="sequential")), normal(7, 3))
    assert [*map(types, calls(text))] == ["(tensor<3xf32>) -> tensor<3xf32>"]
    assert "stablehlo.while" in text


def test_a_modules_own_weights_stay_out_of_the_program(backend):
    text = lowered(make_primitive(nn.Linear(3, 5).to(DEVICE), backend=backend), normal(2, 3))
    assert [*map(types, calls(text))] == ["(tensor<2x3xf32>) -> tensor<2x5xf32>"]
    assert "5x3" not in text


def test_given_weights_are_operands_and_get_gradients(backend):
    f, x = make_primitive(nn.Linear(3, 5).to(DEVICE), backend=backend), normal(2, 3)
    (forward,) = calls(lowered(f.apply, f.params(), x))
    assert "tensor<5x3xf32>" in types(forward).split("->")[0]

    text = lowered(jax.grad(lambda params, x: (f.apply(params, x) ** 2).sum()), f.params(), x)
    gradients = types(calls(text)[-1]).split("->")[1]
    assert "tensor<5x3xf32>" in gradients
    assert "tensor<5xf32>" in gradients


def test_only_a_graph_declares_layouts_and_updates_in_place(backend):
    f = make_primitive(lambda x, cache: ((x + 1).T, cache.add_(1)), backend=backend)
    (call,) = calls(lowered(f, normal(2, 3), normal(4)))
    assert ("result_layouts = [dense<[0, 1]>" in call) == (backend == "graph")
    assert ("operand_index = 1" in call) == (backend == "graph")


def test_only_a_graph_hands_residuals_to_the_backward_call(backend):
    f = make_primitive(lambda x: x.sin().exp().sum(), backend=backend)
    forward, backward = calls(lowered(jax.value_and_grad(f), normal(3)))
    residuals = 1 if backend == "graph" else 0
    assert types(forward).split("->")[1].count("tensor<3xf32>") == residuals
    assert types(backward).split("->")[0].count("tensor<3xf32>") == 1 + residuals


def test_a_side_effect_is_kept_and_does_not_run():
    ran = []
    log = make_primitive(lambda x: ran.append(x), has_side_effect=True, out_shapes=())
    (call,) = calls(lowered(lambda x: (log(x), None)[1], normal(3)))
    assert "has_side_effect = true" in call
    assert not ran


def test_each_platform_gets_a_program_of_its_own(backend):
    f, x = make_primitive(swish, backend=backend), normal(3)
    both = {*map(key, calls(lowered(f, x, platforms=("cpu", "cuda"))))}
    alone = {key(*calls(lowered(f, x, platforms=(name,)))) for name in ("cpu", "cuda")}
    assert len(both) == 2
    assert both == alone


def test_a_gradient_exported_for_both_platforms_runs_on_this_one(backend):
    f, x = make_primitive(swish, backend=backend), normal(3)
    gradient = jax.jit(jax.grad(lambda x: jnp.sum(f(x) ** 2)))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxtorch_prim_call")]
    exported = jax.export.export(gradient, platforms=("cpu", "cuda"), disabled_checks=allowed)(x)
    leaf = tensor(x, requires_grad=True)
    assert_close(exported.call(x), torch.autograd.grad(swish(leaf).square().sum(), leaf)[0])


def test_another_platform_is_refused():
    with pytest.raises(NotImplementedError, match="tpu"):
        lowered(make_primitive(swish), normal(3), platforms=("tpu",))
