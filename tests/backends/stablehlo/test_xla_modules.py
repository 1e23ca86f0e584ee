"""Weights, state, randomness, PyTorch's derivatives, sharding and export on backend="xla"."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from inlining import CUSTOM_CALL, inlined, lowered_for
from torch import nn

from support import DEVICE, assert_close, normal, run_python, tensor

KEY = jax.random.key(0)


def test_derivatives_are_autograds():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: -3 * g)

    def fn(x):
        with torch.no_grad():
            scale = x.exp()
        return (Reverse.apply(x) * scale).sum()

    x = normal(4)
    assert_close(jax.grad(inlined(fn))(x), -3 * jnp.exp(x))


def test_every_caller_keeps_up_with_loaded_weights():
    module, x = nn.Linear(3, 2).to(DEVICE), normal(4, 3)
    f = inlined(module)
    compiled, before = jax.jit(lambda x: f(x)), f(x)
    assert_close(compiled(x), before)
    _, pull_back = jax.vjp(f, x)
    f.load({"weight": normal(2, 3)})
    assert_close(f(x), module(tensor(x)))
    assert_close(compiled(x), module(tensor(x)))
    with pytest.raises(RuntimeError, match=r"f\.apply"):
        pull_back(before)


def test_state_advances_as_in_torch():
    module, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3)).to(DEVICE), normal(4, 2, 5)
    f = inlined(module)
    step = jax.export.export(jax.jit(f.apply_stateful))(f.params(), f.buffers(), x).call
    y, buffers = step(f.params(), step(f.params(), f.buffers(), x)[1], x * 2)
    module(tensor(x))
    assert_close((y, buffers), (module(tensor(x * 2)), dict(module.named_buffers())), atol=1e-5)


def test_dropout_has_one_mask_for_a_key_forward_backward_and_mapped():
    f, x = inlined(lambda x: F.dropout(x, 0.25)), jnp.ones(4000)
    y, keys = f(x, rng=KEY), jax.random.split(KEY, 2)
    assert CUSTOM_CALL not in lowered_for("tpu", lambda x: f(x, rng=KEY), x)
    assert abs((y == 0).mean() - 0.25) < 0.03 and abs(y.mean() - 1) < 0.05
    for wrap in (lambda g: g, jax.checkpoint):
        assert_close(jax.grad(wrap(lambda x: f(x, rng=KEY).sum()))(x), y)
    rows = jax.vmap(lambda key: f(x, rng=key))(keys)
    assert_close(rows, jnp.stack([f(x, rng=key) for key in keys]))
    assert (rows[0] != rows[1]).any()


def test_draws_have_torchs_distributions():
    def fn(x):
        weights = torch.tensor([1.0, 0, 3, 6], device=x.device)
        draws = [
            torch.rand_like(x),
            torch.rand_like(x),
            torch.randn_like(x),
            torch.normal(x, x + 1),
            torch.randint_like(x, 3, 9),
            torch.bernoulli(x / 4),
            torch.poisson(x * 3),
            torch.randperm(len(x), device=x.device),
            torch.multinomial(weights, len(x), True),
            torch.multinomial(weights.expand(len(x), 4), 2)[:, 1],
            F.rrelu(-x, training=True),
            torch.distributions.Gamma(x * 2, x, validate_args=False).sample(),
            *(x.clone().uniform_(-2, 5), x.clone().random_(4), x.clone().exponential_(2)),
            *(
                x.clone().geometric_(0.4),
                x.clone().log_normal_(0, 0.3),
                x.clone().cauchy_(1).atan(),
            ),
        ]
        return torch.stack([draw.float() for draw in draws])

    x = jnp.ones(4000)
    exported = jax.export.export(jax.jit(lambda x, key: inlined(fn)(x, rng=key)))(x, KEY)
    ours, theirs = np.asarray(exported.call(x, KEY)), fn(tensor(x)).cpu().numpy()
    assert (abs(ours.mean(1) - theirs.mean(1)) < 0.1 * theirs.std(1)).all()
    assert_close(ours.std(1), theirs.std(1), rtol=0.1)
    assert abs(np.corrcoef(ours[:2])[0, 1]) < 0.06


def test_sharded_arrays_stay_sharded():
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    f = inlined(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3), nn.Tanh()).to(DEVICE))
    params, ids = f.params(), np.arange(8, dtype=np.int32).reshape(4, 2)
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    spread = jax.device_put(ids, jax.NamedSharding(mesh, jax.P("batch")))
    assert "all-gather" not in jax.jit(f.apply).lower(params, spread).compile().as_text()
    assert jax.jit(f.apply)(params, spread).sharding.spec[0] == "batch"
    manual = jax.shard_map(
        f.apply, mesh=mesh, in_specs=(jax.P(), jax.P("batch")), out_specs=jax.P("batch")
    )
    ours, whole = (jax.jit(jax.grad(lambda p, g=g: g(p, ids).sum())) for g in (manual, f.apply))
    assert_close(ours(params), whole(params))


def test_one_artefact_serves_every_platform_without_torch(tmp_path):
    module, x = nn.LSTM(3, 4, bidirectional=True).to(DEVICE), normal(5, 2, 3)
    f = inlined(module, method=lambda module, x: module(x)[0])
    exported = jax.export.export(jax.jit(f), platforms=("cpu", "cuda", "tpu"))(x)
    (tmp_path / "artefact").write_bytes(exported.serialize(vjp_order=1))
    np.save(tmp_path / "x.npy", x)
    run_python(
        """
        import sys, jax, numpy as np
        call = jax.export.deserialize(bytearray(open("artefact", "rb").read())).call
        x = np.load("x.npy")
        np.savez("out.npz", call(x), jax.grad(lambda x: call(x).sum())(x))
        assert not {"torch", "jaxtorch_prim"} & sys.modules.keys()
        """,
        cwd=tmp_path,
    )
    leaf = tensor(x, requires_grad=True)
    y = module(leaf)[0]
    y.sum().backward()
    assert_close(list(np.load(tmp_path / "out.npz").values()), [y, leaf.grad])
