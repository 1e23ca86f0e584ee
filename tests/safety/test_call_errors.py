"""A failure says what went wrong and where, and the next call works."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hazards import at_call_time, fails, finish

from jaxtorch_prim import make_primitive
from support import DEVICE, assert_close, normal

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["direct", "jit"])


class OutOfCheeseError(Exception):
    pass


@pytest.mark.parametrize("failing_call", [1, 3])
def test_an_exception_in_a_direct_call_comes_out_as_itself(failing_call):
    calls = []

    def deep_in_the_model(x):
        calls.append(None)
        if len(calls) == failing_call:
            raise OutOfCheeseError("redo from start")
        return x * 2

    f, x = make_primitive(deep_in_the_model), normal(3)
    for _ in range(failing_call - 1):
        assert_close(f(x), 2 * x)
    with pytest.raises(OutOfCheeseError, match="redo from start"):
        f(x)
    assert_close(f(x), 2 * x)


@pytest.mark.parametrize("failing_call", [1, 3])
def test_an_exception_keeps_its_type_message_and_traceback(backend, failing_call):
    calls = []

    def deep_in_the_model(x):
        calls.append(None)
        if len(calls) == failing_call:
            raise OutOfCheeseError("redo from start")
        return x * 2

    f = jax.jit(make_primitive(at_call_time(deep_in_the_model), backend=backend, name="hex"))
    x = normal(3)
    for _ in range(failing_call - 1):
        assert_close(f(x), 2 * x)
    with fails(r"(?s)'hex'.*in deep_in_the_model.*OutOfCheeseError: redo from start"):
        finish(f, x)
    assert_close(f(x), 2 * x)


@both_ways
def test_an_exception_while_tracing_comes_out_as_itself(backend, wrap):
    def broken(x):
        raise OutOfCheeseError("redo from start")

    with pytest.raises(OutOfCheeseError, match="redo from start") as caught:
        wrap(make_primitive(broken, backend=backend))(normal(3))
    assert "broken" in [entry.name for entry in caught.traceback]


def test_a_failing_kernel_stops_a_compiled_loop(backend):
    f = make_primitive(lambda x, i: x[i], backend=backend, name="pick")
    x = normal(4)
    total = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda i, s: s + f(x, i), 0.0))
    if DEVICE.type == "cpu":  # On CUDA, a bad index is a device assertion that ends the process.
        with fails(r"(?s)'pick'.*IndexError.*out of bounds"):
            finish(total, 5)
    assert_close(total(4), x.sum())


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (SystemExit(3), "SystemExit: 3"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (StopIteration("spent"), "StopIteration: spent"),
        (UnprintableError(), "UnprintableError"),
        (OSError("lone \udc80 surrogate"), "lone .*surrogate"),
        (OSError("before \0 after"), "before .*after"),
    ],
    ids=["exit", "interrupt", "stop", "unprintable", "surrogate", "nul"],
)
def test_awkward_exceptions_are_reported(backend, error, text):
    def raises(x):
        raise error

    with fails(text):
        finish(jax.jit(make_primitive(at_call_time(raises), backend=backend)), normal(3))


@pytest.mark.parametrize("change", [lambda x: x[:2].clone(), lambda x: x.half()])
def test_a_result_of_another_shape_or_dtype_is_named(backend, change):
    op = at_call_time(lambda x: change(x) if x[0] < 0 else x.clone())
    f = make_primitive(lambda x: {"kept": x + 1, "odd": op(x)}, backend=backend)
    with fails(r"result\['odd'\] is float"):
        finish(jax.jit(f), -jnp.ones(3))
    assert_close(f(jnp.ones(3))["odd"], np.ones(3))


def test_a_custom_operator_that_returns_a_sparse_tensor_is_named(backend):
    op = at_call_time(lambda x: x.to_sparse())
    with fails(r"(?s)result\[1\].*sparse"):
        finish(make_primitive(lambda x: (x + 1, op(x)), backend=backend), normal(3))


def test_dict_results_are_matched_by_key():
    def swaps(x):
        return {"a": x, "b": 2 * x} if x.sum() > 0 else {"b": 2 * x, "a": x}

    f = jax.jit(make_primitive(swaps))
    for x in (jnp.ones(2), -jnp.ones(2)):
        assert_close(f(x), {"a": x, "b": 2 * x})


def test_a_result_with_another_structure_is_named():
    f = make_primitive(lambda x: {"a": x} if x.sum() > 0 else {"b": x})
    with fails(r"result\['a'\] is missing"):
        finish(jax.jit(f), -jnp.ones(2))


def test_a_shape_that_depends_on_values_is_an_error(backend):
    f = make_primitive(lambda x: x[x > 0], backend=backend)
    with fails(r"result is float32\[2\]|depends on values"):
        finish(jax.jit(f), jnp.array([1.0, -1.0, 2.0]))


def test_a_sparse_result_is_named(backend):
    f = make_primitive(lambda x: {"s": x.to_sparse()}, backend=backend)
    with fails(r"result\['s'\] is a sparse.*to_dense"):
        finish(f, normal(3))


def test_an_integer_result_that_overflows_is_named(backend):
    f = make_primitive(lambda n: {"big": n * 2**30}, backend=backend, name="grow")
    with fails(r"(?s)'grow'.*result\['big'\].*overflow.*jax_enable_x64"):
        finish(jax.jit(f), jnp.array([1, 2]))
    with pytest.raises(Exception, match=r"(?s)result\['big'\].*overflow.*jax_enable_x64"):
        finish(f, jnp.array([1, 2]))
    assert f(jnp.array([1, -2]))["big"].tolist() == [2**30, -(2**31)]


def test_float64_weights_are_never_narrowed_silently(backend):
    module = torch.nn.Linear(2, 2, device=DEVICE).double()
    f = make_primitive(module, method=lambda m, x: m(x.double()), backend=backend)
    with pytest.raises(TypeError, match=r"'weight' is float64.*jax_enable_x64"):
        f.params()
    with pytest.raises(TypeError, match=r"float64.*jax_enable_x64"):
        f.apply(dict(module.named_parameters()), normal(2))


def test_a_signature_that_keeps_changing_warns_once():
    f = make_primitive(lambda x, rate: x * rate, backend="graph", name="decay")
    x = normal(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(20):
            assert_close(f(x, step / 8), x * step / 8)
    (warning,) = [w for w in caught if "signature" in str(w.message)]
    assert "'decay'" in str(warning.message) and "jnp.asarray" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize("label", [3, -1])
def test_one_hot_checks_its_labels_and_a_comparison_does_not(backend, label):
    f = make_primitive(lambda y: torch.nn.functional.one_hot(y, 3), backend=backend)
    assert f(jnp.array([2, 0])).tolist() == [[0, 0, 1], [1, 0, 0]]
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)class value"):
        f(jnp.array([0, label])).block_until_ready()
    g = make_primitive(
        lambda y: y.unsqueeze(-1) == torch.arange(3, device=y.device), backend=backend
    )
    assert not g(jnp.array([label])).any()


def test_scaling_by_the_range_of_a_widened_integer_is_refused(any_backend, jit):
    def scaled(samples):
        return samples / torch.iinfo(samples.dtype).max

    samples = jnp.array([2**30, -(2**29)])
    with fails("widen_ints=False"):
        finish(jit(make_primitive(scaled, backend=any_backend)), samples)
    f = make_primitive(scaled, backend=any_backend, widen_ints=False)
    assert_close(jit(f)(samples), np.float32([0.5, -0.25]))


def test_a_write_that_overlaps_its_operand_fails_under_vmap_too(any_backend, jit):
    def scaled(y):
        y = y.clone()
        y[0] *= y[0, 0]
        return y

    with fails("single memory location|also reads through another view"):
        finish(jit(jax.vmap(make_primitive(scaled, backend=any_backend))), normal(2, 2, 2))
