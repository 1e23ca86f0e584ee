"""That attention with dropout runs torch's own kernels, and gives the backward one its seeds.

A device's address is unreadable here, so seeds on the wrong side would crash the process.
"""

import jax
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from jaxtorch_prim import make_primitive
from jaxtorch_prim.ir.draws import Draw
from steps import DEVICE, GPU, jax_step, key, recorded, zeros

# The name of each one's backward kernel. cuDNN's forward kernel has the same one.
KERNELS = {
    SDPBackend.FLASH_ATTENTION: "flash_bwd_dq_dk_dv",
    SDPBackend.EFFICIENT_ATTENTION: "fmha_cutlassB",
    SDPBackend.CUDNN_ATTENTION: "cudnnBackendExecute",
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


def attend(x, kernel):
    with sdpa_kernel(kernel):
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.25)


def heads(*rows):
    return zeros(*rows, 2, 2, 16, 32, dtype="bfloat16")


def gradient(kernel, backend="graph"):
    f = make_primitive(lambda x: attend(x, kernel), backend=backend)
    return jax.grad(lambda x, key: (f(x, rng=key) ** 2).sum())


@each_kernel
@pytest.mark.parametrize("backend", ["eager", "graph", "xla", "inductor"])
def test_each_backend_runs_torch_s_backward_kernel(kernel, backend):
    step = recorded(jax.jit(gradient(kernel, backend)), heads(), key())
    assert step.launches(KERNELS[kernel])


@each_kernel
def test_the_result_has_the_strides_of_torch_s(kernel, backend):
    expected = attend(torch.zeros(heads().shape, device=GPU, dtype=torch.bfloat16), kernel).stride()

    def viewed(x):
        y = attend(x, kernel)
        assert y.stride() == expected
        return y.view(-1) if y.is_contiguous() else y.transpose(1, 2).view(-1)

    call = jax.jit(make_primitive(viewed, backend=backend))
    assert recorded(call, heads(), rng=key()).launches()


def test_other_draws_have_the_strides_of_torch_s_too():
    def viewed(x):
        dropped, noise = torch.dropout(x.T, 0.5, True), torch.rand_like(x.T)
        return dropped.T.view(-1), noise.T.view(-1)

    call = jax.jit(make_primitive(viewed, backend="eager"))
    assert recorded(call, zeros(4, 8), rng=key()).launches("draw_noise") == 2


def test_a_call_waits_once_however_many_layers_it_has():
    layers = (nn.TransformerEncoderLayer(32, 2, 32, batch_first=True) for _ in range(3))
    step = jax_step(nn.Sequential(*layers).to(GPU), zeros(2, 8, 32), key())
    assert (step.launches("fmha_cutlassB"), step.synchronisations) == (3, 2)


def test_one_token_gives_the_backward_call_the_forward_call_s_seeds(monkeypatch):
    calls, run = [], Draw.__call__

    def spy(self, key, query, *args, **kwargs):
        results = run(self, key, query, *args, **kwargs)
        calls.append((query.shape[2], *(seed.item() for seed in results[2:])))
        return results

    monkeypatch.setattr(Draw, "__call__", spy)
    step = jax.jit(gradient(SDPBackend.EFFICIENT_ATTENTION))
    state = torch.cuda.get_rng_state(GPU)
    for words in ([0, 1], [0, 2]):
        data = jax.device_put(torch.tensor(words, dtype=torch.uint32).numpy(), DEVICE)
        step(heads(), data).block_until_ready()
    (tokens, *seeds), backward, (_, *other_seeds), other_backward = calls
    assert tokens == 16 and seeds != other_seeds
    assert (backward, other_backward) == ((1, *seeds), (1, *other_seeds))
    assert torch.equal(torch.cuda.get_rng_state(GPU), state)


@each_kernel
def test_mapped_rows_are_never_folded_into_one_batch(kernel):
    """A mask depends on each element's place in the batch, so each row needs its own launch."""
    one_row = recorded(jax.jit(gradient(kernel)), heads(), key()).launches(KERNELS[kernel])
    keys = jax.random.split(key(), 3)
    per_example = recorded(jax.jit(jax.vmap(gradient(kernel))), heads(3), keys)
    assert per_example.launches(KERNELS[kernel]) == 3 * one_row

    f = make_primitive(lambda x: attend(x, kernel), backend="graph")

    def pull_back_each(x, key, cotangents):
        return jax.vmap(jax.vjp(lambda x: f(x, rng=key), x)[1])(cotangents)

    pulled = recorded(jax.jit(pull_back_each), heads(), key(), heads(3))
    assert pulled.launches(KERNELS[kernel]) == one_row + 2


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_constant_mask_keeps_the_padding_that_torch_gives_its_rows(dropout):
    def attend(x):
        mask = torch.ones(10, 10, dtype=torch.bool, device=x.device).tril()
        return nn.functional.scaled_dot_product_attention(x, x, x, mask, dropout)

    f = jax.jit(make_primitive(attend, backend="graph"))
    assert recorded(f, zeros(2, 4, 10, 16), rng=key()).launches("fmha_cutlassF") == 1
