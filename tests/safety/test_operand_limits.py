"""The smallest, the largest and the oddest operands, and what lies past the limits."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtorch_prim import make_primitive
from jaxtorch_prim.exchange.dtypes import SHARED_DTYPES
from support import DEVICE, assert_close, normal

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["direct", "jit"])


@both_ways
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 64], ids=lambda s: f"rank{len(s)}")
def test_scalar_empty_and_high_rank_arrays(backend, wrap, shape):
    f = make_primitive(lambda x: (x * 2, x.flatten().sum() + 1), backend=backend)
    x = np.full(shape, 1.5, np.float32)
    assert_close(wrap(f)(x), (2 * x, x.sum() + 1))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_gradients_of_scalar_and_empty_arrays(backend, shape):
    f = make_primitive(lambda x, y: (x * x).sum() + y, backend=backend)
    x = normal(*shape)
    assert_close(jax.grad(f, (0, 1))(x, jnp.float32(1)), (2 * x, 1.0))


@both_ways
def test_no_array_arguments(backend, wrap):
    f = make_primitive(lambda n: torch.arange(n, device=DEVICE) * 0.5, backend=backend)
    assert_close(wrap(lambda: f(3))(), np.arange(3) * 0.5)


@both_ways
def test_no_array_results(backend, wrap):
    assert wrap(make_primitive(lambda x: (None, {}), backend=backend))(normal(2)) == (None, {})


def test_a_thousand_leaves(backend):
    f = make_primitive(lambda tree: {k: -x for k, x in tree.items()}, backend=backend)
    tree = {f"leaf{i}": np.full(2, i, np.float32) for i in range(1000)}
    assert_close(f(tree), {name: -x for name, x in tree.items()})


@both_ways
def test_every_shared_dtype_keeps_its_bits(backend, wrap, x64):
    def swap(arrays):
        assert {name: str(x.dtype) for name, x in arrays.items()} == {
            name: f"torch.{name}" for name in SHARED_DTYPES
        }
        # One result that is copied as it lies, and one that has to be laid out again.
        return {name: (x.clone(), x.T) for name, x in arrays.items()}

    arrays = {n: np.array([[1, 2, 4], [8, 4, 1]]).astype(jnp.dtype(n)) for n in SHARED_DTYPES}
    for name, results in wrap(make_primitive(swap, backend=backend))(arrays).items():
        for result, expected in zip(results, (arrays[name], arrays[name].T), strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            assert np.asarray(result).tobytes() == expected.tobytes(), name


@both_ways
@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3b11fnuz"])
def test_a_dtype_that_torch_lacks_is_named(backend, wrap, dtype):
    f = make_primitive(lambda tree: tree["q"], backend=backend, name="unpack")
    with pytest.raises(TypeError, match=rf"'unpack': args\[0\]\['q'\] has dtype {dtype}.*Convert"):
        wrap(f)({"q": jnp.zeros(4, dtype)})


def nested(depth, leaf):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


def test_deep_nesting_works_up_to_the_limit(backend):
    x = normal(2)
    result = make_primitive(lambda tree: tree, backend=backend)(nested(99, x))
    assert_close(result, nested(99, x))


def test_nesting_past_the_limit_is_refused(backend):
    f = make_primitive(lambda tree: tree, backend=backend)
    loop = []
    loop.append(loop)
    for tree in (nested(100, normal(2)), loop):
        with pytest.raises(ValueError, match=r"args\[0\].*nested more than 100 deep"):
            f(tree)
    with pytest.raises(ValueError, match=r"result\[0\].*nested more than 100 deep"):
        make_primitive(lambda x: nested(5000, x), backend=backend)(normal(2))


def test_rank_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"args\[0\] has 65 axes.*64"):
        jax.eval_shape(make_primitive(torch.neg), jax.ShapeDtypeStruct((1,) * 65, jnp.float32))


def test_too_many_leaves_are_refused_quickly():
    leaves, start = [normal(1)] * 100_001, time.process_time()
    with pytest.raises(ValueError, match=r"100001 arrays.*100000 at most. Stack"):
        make_primitive(torch.stack)(leaves)
    assert time.process_time() - start < 5
