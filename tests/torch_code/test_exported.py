"""What `torch.export` makes can be wrapped like a module."""

import jax
import pytest
import torch
from torch import nn

from jaxtorch_prim import errors, make_primitive
from support import DEVICE, assert_close, normal, tensor


def test_an_exported_program_trains_at_any_batch_size(any_backend, tmp_path):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()).to(DEVICE)
    rows = ({0: torch.export.Dim("rows", max=8)},)
    exported = torch.export.export(net, (tensor(normal(2, 4)),), dynamic_shapes=rows)
    torch.export.save(exported, tmp_path / "net.pt2")
    f, x = (
        make_primitive(torch.export.load(tmp_path / "net.pt2"), backend=any_backend),
        normal(5, 4),
    )

    def loss(params):
        y, buffers = f.apply_stateful(params, f.buffers(), x)
        return y.sum(), buffers

    gradients, buffers = jax.jit(jax.grad(loss, has_aux=True))(f.params())
    net(tensor(x)).sum().backward()
    assert_close(gradients, {name: p.grad for name, p in net.named_parameters()}, 1e-4, 1e-5)
    assert_close(buffers, dict(net.named_buffers()))
    f.load(gradients)
    with pytest.raises(errors.UnsupportedCodeError, match="mode that it was exported in"):
        f.eval()(x)
    with pytest.raises((AssertionError, RuntimeError), match=r"<= 8"):
        f.apply_stateful({}, buffers, normal(9, 4))
