"""With `backend="xla"`, sharded weights stay sharded."""

import jax
import pytest
from torch import nn

from jaxtorch_prim import make_primitive
from support import assert_close, normal, tensor


@pytest.mark.parametrize("scan_layers", [None, ""])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_no_weight_is_gathered(kind, scan_layers):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (getattr(jax.sharding.AxisType, kind),) * 2)
    blocks = (nn.Sequential(nn.Linear(6, 64), nn.GELU(), nn.Linear(64, 6)) for _ in range(2))
    net = nn.Sequential(*blocks)
    f = make_primitive(net, backend="xla", scan_layers=scan_layers)

    def rule(name, struct):
        return jax.NamedSharding(mesh, jax.P(*("model" if n == 64 else None for n in struct.shape)))

    params = f.params(sharding=rule)
    x = jax.device_put(normal(4, 6), jax.NamedSharding(mesh, jax.P("data")))
    y = net(tensor(x))
    y.square().sum().backward()
    assert_close(f.apply(params, x), y)
    step = jax.jit(jax.grad(lambda params, x: (f.apply(params, x) ** 2).sum()))
    with jax.set_mesh(mesh):
        gradients, text = step(params, x), step.lower(params, x).compile().as_text()
    assert "64]" not in text and "[64" not in text
    assert all(
        g.sharding.is_equivalent_to(params[n].sharding, g.ndim) for n, g in gradients.items()
    )
    f.load(gradients)
    assert_close([*net.parameters()], [p.grad for p in net.parameters()], 1e-4, 1e-5)
