"""What graphs keep of the tensors that code builds from literals."""

import gc

import jax
import jax.numpy as jnp
import torch

from jaxtorch_prim import make_primitive
from jaxtorch_prim.ir.graph import is_literal
from support import assert_close, normal


def test_equal_masks_are_kept_once():
    def layers(x):
        for _ in range(4):
            x = torch.ones(len(x), len(x), device=x.device).triu() @ x.sin() / len(x)
        return x.sum()

    def reference(x):
        for _ in range(4):
            x = jnp.triu(jnp.ones((len(x), len(x)))) @ jnp.sin(x) / len(x)
        return x.sum()

    gradient, lengths = jax.jit(jax.grad(make_primitive(layers))), (201, 202)
    for x in map(normal, lengths):
        assert_close(gradient(x), jax.grad(reference)(x))
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and is_literal(x))
    masks = {x.data_ptr() for x in tensors if x.ndim == 2 and len(x) in lengths}
    assert len(masks) == len(lengths)
