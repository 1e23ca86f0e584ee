"""Ways to write to a 4x6 tensor, for the tests of the backends that compile."""

import torch
from torch import nn

CAPTURED = torch.arange(30.0)[3:27].view(4, 6)


@torch.library.custom_op("functional_graph_test::bump_", mutates_args=["x"])
def bump_(x: torch.Tensor) -> None:
    x.add_(1)


WRITES = {
    "whole": lambda y: y.mul_(y),
    "slice": lambda y: y[1:, ::2].add_(1),
    "select and transpose": lambda y: y.t()[2].zero_(),
    "permute": lambda y: y.view(2, 2, 6).permute(2, 0, -2)[1].neg_(),
    "diagonal": lambda y: y.diagonal(1).fill_(7),
    "part of a broadcast": lambda y: y.expand(2, 4, 6).diagonal().add_(1),
    "chunk": lambda y: y.chunk(3, -1)[1].sigmoid_(),
    "unbind": lambda y: y.unbind(-1)[4].exp_(),
    "unfold": lambda y: y.unfold(1, 2, 3).mul_(2),
    "as_strided": lambda y: y[1:].as_strided((2, 2), (7, 2)).add_(5),
    "another view of itself": lambda y: y[0].add_(y[1]),
    "twice": lambda y: y[0].add_(1)[2:].mul_(3),
    "bits": lambda y: y.view(torch.int32)[0].bitwise_and_(0x7FFFFFFF),
    "complex": lambda y: torch.view_as_complex(y.view(4, 3, 2)).conj()[1].mul_(1j),
    "wider source": lambda y: y[2].add_(y[0].double()),
    "index": lambda y: y.index_put_((y[:, 0].argsort()[:2],), y[3] * 2),
    "out": lambda y: torch.sin(y[0], out=y[1]),
    "resized out": lambda y: torch.add(y, 1, out=y.new_empty(0))[0].mul_(2),
    "resize": lambda y: y.clone().resize_(2, 5).add_(1),
    "foreach": lambda y: torch._foreach_add_([y[0], y[2]], 1.0) and y,
    "custom operator": lambda y: bump_(y[1]) or y,
    "statistics": lambda y: nn.functional.batch_norm(y.cos(), y[0], y[1], training=True),
    "strided read": lambda y: y.t().sin().as_strided((3, 3), (1, 4), 2),
    "strided scatter": lambda y: y.t().as_strided_scatter(y[0, :3] * 2, (3,), (5,), 1),
    "strided constant": lambda y: CAPTURED.as_strided((6,), (5,), 1) + y[0],
}
