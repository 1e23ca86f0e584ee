"""An error on a shard is shown even if the other devices never finish."""

import jax
import jax.numpy as jnp
import pytest
import torch

from jaxtorch_prim import make_primitive


@pytest.mark.device_assertion
@pytest.mark.parametrize("kind", [None, jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_an_error_goes_to_stderr_only_among_several_devices(kind, capfd):
    f = make_primitive(torch.nn.Embedding(5, 2), data_parallel=True)
    ids = jnp.array([0, 1, 2, 9])
    if kind is not None:
        ids = jax.device_put(ids, jax.NamedSharding(jax.make_mesh((2,), "d", (kind,)), jax.P("d")))
    with pytest.raises((RuntimeError, ValueError), match="index out of range"):
        jax.jit(f)(ids).block_until_ready()
    assert ("index out of range" in capfd.readouterr().err) == (kind is not None)
