"""Views and in-place writes keep their meaning, although XLA has neither."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from inlining import assert_inlines_to_torchs_answer, inlined

from jaxtorch_prim.backends.stablehlo import strides
from jaxtorch_prim.ir.graph import Value
from support import assert_close, normal


def random_view(rng, base):
    for _ in range(rng.integers(1, 5)):
        axis, other = (int(rng.integers(base.dim())) for _ in range(2))
        size = base.shape[axis]
        match rng.integers(5):
            case 0:
                base = base.transpose(axis, other)
            case 1:
                cut = slice(rng.integers(size), None, rng.integers(1, 4))
                base = base[(*[slice(None)] * axis, cut)]
            case 2:
                base = base.select(axis, rng.integers(size)).unsqueeze(other)
            case 3 if axis != other:
                base = base.diagonal(0, axis, other).unsqueeze(0)
            case 4:
                base = base.narrow(axis, 0, rng.integers(1, size + 1))
    return base


def test_any_strided_view_is_read_and_written_as_torch_does():
    rng, base = np.random.default_rng(0), torch.arange(120, dtype=torch.int32).view(4, 5, 6)
    views = [random_view(rng, base) for _ in range(60)]
    overlapping = [
        base.unfold(2, 3, 2),
        base[:, :1].expand(4, 3, 6),
        base.as_strided((9, 4), (7, 5)),
    ]

    def layout(view):
        return Value(tuple(view.shape), view.stride(), view.storage_offset(), None, None, None)

    @jax.jit
    def run(storage):
        reads = [strides.read(storage, layout(view)) for view in views + overlapping]
        pairs = zip(views, reads, strict=False)
        return reads, [strides.write(storage, layout(v), -read).ravel() for v, read in pairs]

    def negated(view):
        copy = base.clone()
        copy.as_strided(view.shape, view.stride(), view.storage_offset()).neg_()
        return copy.ravel()

    assert_close(run(base.numpy()), (views + overlapping, [*map(negated, views)]), 0, 0)


def earlier_views_see_a_write(x):
    y = x * 2
    row, turned = y[1], y.t()
    y[:, ::2] += 1
    turned[0].mul_(row[2])
    return y, row, turned


def writes_to_an_argument(x):
    x.diagonal().zero_()
    return x.relu_()


def writes_through_another_dtype(x):
    z = torch.complex(x, -x)
    torch.view_as_real(z)[..., 1] *= 3
    z.conj()[0] += 1j
    z.conj().imag[1] += 2
    return z, z.conj().imag + 0, x.view(torch.int32) >> 20


def writes_with_out(x):
    y = x.new_zeros(2, 5)
    torch.sum(x, 0, out=y[1])
    torch.mul(y[1], 2, out=y[0])
    return y, torch.add(x, 1, out=x.new_empty(0))


def writes_lists(x):
    parts = list(x.clone().unbind())
    torch._foreach_add_(parts, 2.0)
    torch._foreach_mul_(parts, parts)
    return parts


def counts_from_the_storage(x):
    y = (x + 1).t()[1:]
    return y.as_strided((3, 3), (2, 1), 1), torch.as_strided_scatter(x, x[:2, :2], (2, 2), (1, 7))


@pytest.mark.parametrize(
    "fn",
    [
        earlier_views_see_a_write,
        writes_to_an_argument,
        writes_through_another_dtype,
        writes_with_out,
        writes_lists,
        counts_from_the_storage,
    ],
)
def test_aliasing(fn):
    assert_inlines_to_torchs_answer(fn, normal(4, 5))


def test_a_captured_view_is_read_with_its_own_layout():
    whole = torch.arange(24.0).view(4, 6)
    part, spread = whole[1:, 1::2].t(), whole[2, :3].expand(3, 3)
    assert_inlines_to_torchs_answer(
        lambda x: (x + part[1:].sum(0) + spread.t(), part.as_strided((2,), (1,), 0) * x[0, 0]),
        normal(3, 3),
    )


def test_a_graph_that_cannot_be_vectorised_is_scanned():
    f = inlined(lambda w, x: (x * w).as_strided((2, 2), (1, 2), 1))
    w, xs = normal(6), normal(3, 6)

    def plain(w, x):
        return (x * w)[jnp.array([[1, 3], [2, 4]])]

    def gradients(g):
        return jax.grad(lambda *a: (jax.vmap(g, (None, 0))(*a) ** 2).sum(), (0, 1))(w, xs)

    assert_close(gradients(f), gradients(plain))
