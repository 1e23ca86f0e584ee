import pytest
import torch

from jaxtorch_prim.kernels.copy import plan_copies
from jaxtorch_prim.kernels.layout import simplify
from jaxtorch_prim.kernels.planner import plan


def plan_for(*sources):
    return plan_copies(sources, [torch.empty(s.shape, dtype=s.dtype) for s in sources])[0]


def choices(*sources):
    chosen = plan_for(*sources)
    return ["copy_"] * len(chosen.plain) + [launch.variant.kernel for launch in chosen.launches]


@pytest.mark.parametrize(
    ("shape", "strides", "itemsize", "alignment", "expected"),
    [
        ((), (), 4, 16, (4, (1,), (1,))),
        ((2, 1, 3, 4), (12, 99, 4, 1), 4, 16, (8, (12,), (1,))),
        ((2, 3, 4), (12, 4, 1), 4, 4, (4, (24,), (1,))),
        ((2, 3, 4), (24, 8, 2), 2, 16, (2, (24,), (2,))),
        ((2, 3, 5), (0, 0, 1), 4, 16, (4, (6, 5), (0, 1))),
        ((5, 7, 4), (4, 20, 1), 1, 16, (4, (5, 7), (1, 5))),
        ((5, 7), (1, 5), 16, 16, (8, (5, 7, 2), (2, 10, 1))),
    ],
)
def test_axes_merge_and_words_widen(shape, strides, itemsize, alignment, expected):
    assert simplify(shape, strides, itemsize, alignment) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (torch.empty(64, 64), "copy_"),
        (torch.empty(1, 3).T, "copy_"),
        (torch.empty(64, 64, dtype=torch.complex64).T.conj(), "copy_"),
        (torch.empty(64, 64, dtype=torch.complex64).conj().imag, "copy_"),
        (torch._efficientzerotensor((64, 64)).T, "copy_"),
        (torch.empty(64, 64)[:, ::2], "strided_copy"),
        (torch.empty(64, 1).expand(64, 64), "strided_copy"),
        (torch.empty(8, 8, 64).transpose(0, 1), "strided_copy"),
        (torch.empty(1000, 3, 3).mT, "strided_copy"),
        (torch.empty(64, 64).T, "tiled_transpose"),
        (torch.empty(2, 3, 32, 32).permute(0, 2, 3, 1), "tiled_transpose"),
    ],
)
def test_one_tensor(source, expected):
    assert choices(source) == [expected]


def test_only_a_dense_source_in_place_needs_no_copy():
    buffer = torch.empty(8, 8)
    assert plan_copies([buffer], [buffer])[0] == ((), ())
    assert plan_copies([buffer[0].expand(8, 8)], [buffer])[0] != ((), ())
    assert choices(torch.empty(4, 4)[:0]) in ([], ["copy_"])


def test_small_tensors_share_launches_and_large_ones_do_not():
    small = [torch.empty(4 * n) for n in range(1, 201)]
    assert choices(*small) == ["many_copies"] * 4
    assert choices(*small[:3]) == ["copy_"] * 3
    assert choices(*small[:4], torch.empty(2**20)) == ["copy_", "many_copies"]


def test_new_sizes_reuse_the_compiled_variant():
    launches = [plan_for(torch.empty(n, n + 4).T).launches[0] for n in range(64, 512, 4)]
    assert len({launch.variant for launch in launches}) == 1


def test_plans_are_cached_within_a_bound():
    assert plan_for(torch.empty(9, 9).T) is plan_for(torch.empty(9, 9).T)
    for size in range(1, 1000):
        plan((((size,), (2,), 4, 0, 0, False),))
    assert plan.cache_info().currsize < 1000
