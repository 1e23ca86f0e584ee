import pytest
import torch

from jaxtorch_prim.ir.interpreter import Interpreter
from jaxtorch_prim.passes.whole_rows import with_whole_rows
from support import graph_of


def spread(ids, shape, dim):
    return ids.view([-1 if axis == dim % len(shape) else 1 for axis in range(len(shape))]).expand(
        shape
    )


@pytest.mark.parametrize(
    ("function", "is_rewritten"),
    [
        (lambda x, ids: x.gather(0, spread(ids, (5, 4, 2), 0)), True),
        (lambda x, ids: x.gather(-2, spread(ids[1:], (3, 4, 2), -2)), True),
        (lambda x, ids: x.scatter_add(1, spread(ids[:4], x.shape, 1), x), True),
        (lambda x, ids: x.clone().scatter_add_(0, spread(ids[2:], x.shape, 0), x), True),
        (lambda x, ids: x.gather(0, spread(ids, (5, 3, 2), 0)), False),
        (lambda x, ids: x.gather(0, spread(ids[:4], x.shape, 1)), False),
        (lambda x, ids: x.scatter_add(0, spread(ids[:2], (2, 4, 2), 0), x), False),
    ],
)
def test_only_an_index_that_covers_whole_rows_is_rewritten(function, is_rewritten):
    tensors = torch.randn(3, 4, 2), torch.tensor([2, 0, 2, 1, 1])
    graph = with_whole_rows(graph_of(lambda _, given: [function(*given)], *tensors))
    assert ("aten.index_" in str(graph)) == is_rewritten
    torch.testing.assert_close(Interpreter(graph).run(tensors), [function(*tensors)])
