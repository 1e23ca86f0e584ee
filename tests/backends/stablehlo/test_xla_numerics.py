"""Where XLA's or NumPy's habits differ from torch's, the answer is torch's."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from inlining import assert_inlines_to_torchs_answer, in_torch, inlined, lowered_for

from support import assert_close, normal

SPECIAL = np.array([np.nan, -np.inf, -2.5, -1, -0.0, 0, 0.5, 1, 1.5, 3, np.inf], np.float32)


def test_promotion_follows_torch():
    dtypes = [torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float32]

    def fn(x):
        results = []
        for first, second in itertools.combinations(dtypes, 2):
            a, b = x.to(first), (x + 1).to(second)
            results += [a * b, a / b[1], b[1] + a, a < b[2], torch.where(x > 1, a, b)]
        results += [x.to(dtype) + 0.5 for dtype in dtypes]
        results += [x.to(dtype) == 2.001 for dtype in dtypes]
        return torch.stack([result.float() for result in results])

    assert_inlines_to_torchs_answer(fn, np.array([0, 1.7, 2, 200.3], np.float32), rtol=0, atol=0)


def test_short_floats_are_computed_in_float32():
    def fn(x):
        half = x.half()
        return (half * 1e5).float(), x.bfloat16().expand(1000, 3).sum(0).float(), half.float() - x

    assert_inlines_to_torchs_answer(fn, np.array([0.1, 0.3, 1e-3], np.float32), rtol=0, atol=0)


def test_int64_and_float64_keep_their_width_inside():
    def fn(n, x):
        return n * 2**40 // 2**39, (n * 6364136223846793005 >> 50), (x.double() + 1e-12 - x).float()

    assert_inlines_to_torchs_answer(fn, np.array([3, -70000], np.int32), normal(2), atol=0)


def test_integer_division_and_powers():
    def fn(a, b):
        a = a[:, None]
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a**b, a ** (b + 70) % 1009

    assert_inlines_to_torchs_answer(fn, np.arange(-7, 8), np.array([-3, -1, 1, 2, 5]))


def test_quotients_and_logarithms_that_are_whole_stay_whole():
    def fn(n):
        return (
            (n * 41 / 41).long(),
            n // 0.1,
            (2.0**n).log2().long(),
            (10.0 ** (n % 9)).log10().long(),
        )

    assert_inlines_to_torchs_answer(fn, np.arange(1, 100, dtype=np.float32), rtol=0)


def test_special_values_in_elementwise_operators():
    unary = "sign relu round trunc sigmoid tanh sqrt rsqrt log1p angle erf isfinite"
    binary = "maximum fmin remainder floor_divide pow atan2 copysign xlogy logaddexp"

    def fn(x):
        results = {name: getattr(torch, name)(x) for name in unary.split()}
        results |= {name: getattr(torch, name)(x[:, None], x) for name in binary.split()}
        return results, x.clamp(-1, 1), x**0.5, torch.addmm(x, x.new_ones(1, 1), x[None], beta=0)

    assert_inlines_to_torchs_answer(fn, SPECIAL)


def test_nan_and_ties_in_reductions_sorts_and_pools():
    def fn(x):
        return (
            *(tuple(op(x, 1)) for op in (torch.max, torch.min, torch.cummax, torch.cummin)),
            tuple(x.sort(dim=1, descending=True, stable=True)),
            x.topk(2).values,
            x.median(1).values,
            x.nanmedian(1).values,
            x.softmax(1),
            F.max_pool2d(x[None], 2, 1, 1, return_indices=True),
            F.adaptive_avg_pool1d(x, 3),
            F.interpolate(x[None], size=7, mode="nearest"),
        )

    rows = [[1, 3, 3, 0], [2, -np.nan, 5, np.nan], [-np.inf] * 4, [np.inf, 0, 0, np.inf]]
    assert_inlines_to_torchs_answer(fn, np.array(rows, np.float32))


def test_assignment_through_a_mask():
    def fn(x, values):
        x[x > 0] = 7.0
        x[:, torch.arange(4) % 2 == 1] = values
        return x

    assert_inlines_to_torchs_answer(fn, normal(3, 4), normal(3, 2))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolation_of_images_wider_than_its_filter(mode):
    def fn(x):
        sizes = [{"size": (13, 101)}, {"scale_factor": (1.7, 0.3)}, {"size": (45, 1)}]
        extras = [{}] if "nearest" in mode else [{}, {"antialias": True}, {"align_corners": True}]
        return [F.interpolate(x, mode=mode, **s, **e) for s in sizes for e in extras]

    assert_inlines_to_torchs_answer(fn, normal(1, 2, 45, 60), atol=1e-5)


def test_attention_with_shared_heads_and_a_row_that_sees_nothing():
    def fn(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k * 2, mask, enable_gqa=True)

    def gradients(q, k, mask):
        return torch.autograd.grad(fn(q.requires_grad_(), k.requires_grad_(), mask).sum(), (q, k))

    q, k, mask = normal(2, 4, 3, 8), normal(2, 2, 5, 8), np.tri(3, 5, -1, bool)
    assert_inlines_to_torchs_answer(fn, q, k, mask)
    ours = jax.grad(lambda *a: inlined(fn)(*a, mask).sum(), (0, 1))(q, k)
    assert_close(ours, in_torch(gradients, q, k, mask), atol=1e-5)


def test_cholesky_reports_the_failing_minor():
    matrices = np.stack([np.diag([1, 2, 3, -1, 5.0]), np.eye(5), -np.eye(5)]).astype(np.float32)
    assert_inlines_to_torchs_answer(lambda a: torch.linalg.cholesky_ex(a).info, matrices)


@pytest.mark.parametrize(("setting", "precision"), [("highest", "HIGHEST"), ("high", "HIGH")])
def test_matmul_precision_is_torchs(setting, precision):
    torch.set_float32_matmul_precision(setting)
    try:
        with jax.default_matmul_precision("bfloat16"):
            text = lowered_for("tpu", inlined(lambda x: x @ x), normal(4, 4))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert f"precision = [{precision}, {precision}]" in text


def test_the_callers_strict_settings_do_not_reach_the_rules():
    f, x = inlined(lambda x: F.layer_norm(x, (3,)) + x.argmax(1)[:, None]), normal(2, 3)
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        torch.autocast("cpu"),
    ):
        assert "@jaxtorch_prim_call" not in jax.jit(f).lower(x).as_text()
    assert f(x).dtype == jnp.float32


EXTREMES = {
    "amax": lambda y: y.amax(1),
    "min": lambda y: y.min(),
    "norm": lambda y: torch.linalg.vector_norm(y, torch.inf, dim=1),
    "scatter": lambda y: y[:1].scatter_reduce(0, torch.zeros(3, 3).long(), y, "amax"),
    "by hand": lambda y: (y * (y == y.max(1, keepdim=True).values)).sum(1),
}


@pytest.mark.parametrize("extreme", EXTREMES.values(), ids=EXTREMES)
@pytest.mark.parametrize("scales_in_jax", [False, True])
def test_an_extreme_equals_one_of_its_computed_values(extreme, scales_in_jax):
    def scaled(x):
        return (x - x.mean(0)) * (x * x + 0.1).mean(0)

    def loss(x):
        return F.logsigmoid(extreme(x if scales_in_jax else scaled(x))).sum()

    f, x = inlined(loss), normal(40, 3, 3)
    step = jax.jit(jax.vmap(jax.grad(lambda x: f(scaled(x) if scales_in_jax else x))))
    actual = np.concatenate([step(pair) for pair in np.split(np.asarray(x), 20)])
    leaf = torch.tensor(np.asarray(x), requires_grad=True)
    sum(loss(scaled(row) if scales_in_jax else row) for row in leaf).backward()
    assert_close(actual, leaf.grad, 1e-4, 1e-5)
