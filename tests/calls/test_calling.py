"""Arguments and results."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal, tensor

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Report:
    score: torch.Tensor
    extra: object = None


class Keywords(nn.Module):
    def forward(self, x, *, key, params, buffers=None, mode="add"):
        return x * key + params["shift"] if mode == "add" and buffers is None else x


def test_keywords_strings_and_none(backend, jit):
    f, x = make_primitive(Keywords(), backend=backend), normal(3)

    def run(key, mode):
        return f.apply({}, x, key=key, params={"shift": key}, buffers=None, mode=mode).sum()

    assert_close(jit(jax.grad(lambda key: run(key, "add")))(x), x + 1)
    assert_close(jit(lambda key: run(key, "skip"))(x), x.sum())


def test_nested_results_keep_their_structure(backend, jit):
    def nested(x):
        return {"z": [x, None], "a": Pair(2 * x, Report(3 * x))}, None

    f, x = make_primitive(nested, backend=backend), normal(3)
    assert_close(jit(f)(x), nested(x))
    assert_close(jit(jax.grad(lambda x: f(x)[0]["a"].second.score.sum()))(x), np.full(3, 3))


def test_model_output_has_attributes_and_keys(backend, jit):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    f = make_primitive(
        lambda x: outputs.BaseModelOutput(last_hidden_state=2 * x, attentions=(x,)), backend=backend
    )
    x = normal(3)
    result = jit(f)(x)
    assert isinstance(result, outputs.BaseModelOutput) and result.hidden_states is None
    assert_close([result.last_hidden_state, result[0], result["attentions"]], [2 * x, 2 * x, (x,)])
    assert_close(jit(jax.grad(lambda x: f(x).last_hidden_state.sum()))(x), np.full(3, 2))


def test_torch_return_types(backend, jit):
    f, a = make_primitive(torch.linalg.eigh, backend=backend), normal(3, 3) @ normal(3, 3).T
    leaf = tensor(a, requires_grad=True)
    expected = torch.linalg.eigh(leaf)
    assert type(jit(f)(a)) is type(expected)
    expected.eigenvalues[-1].backward()
    assert_close(jit(jax.grad(lambda a: f(a).eigenvalues[-1]))(a), leaf.grad)


def test_unknown_result_is_named_by_its_path(backend, jit):
    f = make_primitive(lambda x: {"out": (x, iter([x]))}, backend=backend)
    with pytest.raises(Exception, match=r"result\['out'\]\[1\] is a list_iterator.*method="):
        jit(f)(normal(3))


def test_arrays_of_every_library_are_operands(backend):
    f = make_primitive(lambda a, r: a[0] + a[1] + r.score * r.extra, backend=backend)
    for n in (1, 2):
        arrays = [np.full(2, n, np.float32), torch.full((2,), 10.0 * n, device=DEVICE)]
        assert_close(f(arrays, Report(jnp.ones(2), np.float32(n))), np.full(2, 12 * n))


def test_dict_arguments_keep_their_order(backend):
    f = make_primitive(lambda d: torch.stack(list(d.values())), backend=backend)
    one, two = jnp.ones(()), jnp.full((), 2.0)
    assert f({"b": one, "a": two}).tolist() == [1, 2]
    assert f({"a": two, "b": one}).tolist() == [2, 1]


def test_static_values_are_keyed_by_type_and_value(backend):
    f = make_primitive(lambda value: torch.tensor(value, device=DEVICE), backend=backend)
    assert [f(value).dtype.kind for value in (1, 1.0, True)] == ["i", "f", "b"]
    assert [bool(jnp.signbit(f(value))) for value in (0.0, -0.0)] == [False, True]


def test_static_object_that_changes_is_traced_again(backend):
    f, x = make_primitive(lambda x, s: x * s.scale, backend=backend), normal(3)
    settings = types.SimpleNamespace(scale=2)
    assert_close(f(x, settings), 2 * x)
    settings.scale = 3
    assert_close(f(x, settings), 3 * x)


@pytest.mark.parametrize("shape", [(3,), ()])
@pytest.mark.parametrize("number", [2.0, 2])
def test_python_numbers_do_not_promote(number, shape, backend, jit):
    f, x = make_primitive(lambda x, s: x * s, backend=backend), jnp.ones(shape, jnp.bfloat16)
    result = jit(f)(x, number)
    assert result.dtype == jnp.bfloat16 and (result == 2).all()


def test_python_numbers_do_not_promote_with_x64(backend, x64):
    f = make_primitive(lambda x, s: x.sum() * s, backend=backend)
    x = jnp.ones(3, jnp.float32)
    value, slope = jax.jit(jax.value_and_grad(f, 1))(x, 2.0)
    assert (value.dtype, value, slope) == (jnp.float32, 6, 3)


def test_int32_labels_and_integer_results(backend, jit):
    f = make_primitive(lambda x, y: (F.cross_entropy(x, y), x.argmax(1)), backend=backend)
    x, labels = normal(4, 3), jnp.array([0, 2, 1, 2])
    loss, best = jit(f)(x, labels)
    assert_close((loss, best), (F.cross_entropy(tensor(x), tensor(labels).long()), x.argmax(1)))
    assert best.dtype == jnp.int32


def test_integers_that_do_not_fit_are_an_error(backend, jit):
    f = make_primitive(lambda n: 2**n + 1, backend=backend)
    with pytest.raises(Exception, match="jax_enable_x64"):
        jit(f)(jnp.int32(40)).block_until_ready()
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        f(np.int64(2**40))
    assert jit(f)(jnp.int32(4)) == 17
    with jax.enable_x64():
        assert jit(f)(jnp.int64(40)) == 2**40 + 1


def test_repeated_direct_calls_tell_apart_all_that_a_trace_depends_on(backend):
    f = make_primitive(lambda x, y, scale=1: (x * y * scale, x.long()), backend=backend)
    half, two = jnp.ones((), jnp.bfloat16), jnp.asarray(2.0)
    for _ in range(2):
        assert f(half, two)[0].dtype == jnp.bfloat16
        assert f(half, jnp.float32(2))[0].dtype == jnp.float32
        assert f(half, two, scale=3)[0] == 6
        assert f(half, two)[1].dtype == jnp.int32
        with jax.enable_x64(True):
            assert f(half, two)[1].dtype == jnp.int64
        assert jax.make_jaxpr(lambda: f(half, two))().eqns[0].primitive is f.primitive
