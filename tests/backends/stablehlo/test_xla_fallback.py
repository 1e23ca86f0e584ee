"""A node with no translation stays a custom call, and the rest of the graph does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from inlining import CUSTOM_CALL, in_torch, inlined, lowered_for

from jaxtorch_prim import make_primitive
from support import assert_close, normal


@torch.library.custom_op("xla_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


@torch.library.custom_op("xla_tests::check_positive", mutates_args=[])
def check_positive(x: torch.Tensor) -> None:
    if (x <= 0).any():
        raise ValueError("not positive")


check_positive.register_fake(lambda x: None)


def top_direction(x):
    return torch.linalg.eigh(x @ x.t()).eigenvectors[:, -1].sin()


def test_only_that_node_is_a_custom_call():
    f, reference, x = inlined(top_direction), make_primitive(top_direction), normal(3, 4)
    for platform in ("cpu", "cuda"):
        text = lowered_for(platform, f, x)
        assert text.count(CUSTOM_CALL) == 1 and "stablehlo.sine" in text
    assert_close(f(x) ** 2, in_torch(top_direction, x) ** 2, atol=1e-5)
    ours, theirs = (jax.grad(lambda x, g=g: (g(x) ** 4).sum())(x) for g in (f, reference))
    assert_close(ours, theirs, atol=1e-5)


def test_explain_lists_it():
    text = inlined(top_direction).explain(normal(3, 4))
    assert text.startswith("Backend: xla")
    assert "libtorch:\n    aten._linalg_eigh.default: XLA's eigenvectors" in text
    assert "libtorch:\n    None." in inlined(torch.sin).explain(normal(3))


def test_lowering_it_for_a_tpu_names_it():
    with pytest.raises(NotImplementedError, match=r"(?s)for tpu.*aten\._linalg_eigh"):
        lowered_for("tpu", inlined(top_direction), normal(3, 4))


def test_exporting_it_names_it():
    with pytest.raises(NotImplementedError, match=r"(?s)for jax\.export.*aten\._linalg_eigh"):
        jax.export.export(jax.jit(inlined(top_direction)))(normal(3, 4))


def test_a_custom_operator_that_writes_to_a_view():
    def fn(x):
        y = x * 2
        accumulate(y[:, 1], x[:, 0])
        return y, x

    f, x = inlined(fn), normal(2, 3, 2)
    assert_close(f(x[0]), in_torch(fn, x[0]))
    assert_close(jax.vmap(f)(x)[0][1], in_torch(fn, x[1])[0])


def test_a_custom_operator_that_only_checks_still_runs():
    f = inlined(lambda x: (check_positive(x), x + 1)[1])
    assert_close(f(jnp.ones(2)), np.full(2, 2.0))
    with pytest.raises(Exception, match="not positive"):
        jax.block_until_ready(f(-jnp.ones(2)))


def test_code_that_does_not_trace_is_an_error():
    with pytest.raises(RuntimeError, match="backend='xla' cannot trace"):
        inlined(lambda x: x if x.sum() > 0 else -x)(normal(3))
