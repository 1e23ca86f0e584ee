"""What a call costs at shapes that it has not met: recording, lowering and compiling."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import torch
from torch import nn

from bench.case import DEVICE, OURS, PLAIN, Case, Run, Target, as_array
from bench.models import FirstResult
from jaxtorch_prim import make_primitive

FIRST_LENGTH = 16
WORDS = 256


def cases(quick: bool) -> Iterator[Case]:
    yield gradient_case(depth=1 if quick else 30)


def thin_llama(depth: int) -> nn.Module:
    """As many operators as a real model has, with next to no arithmetic in them."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return FirstResult(LlamaForCausalLM(config)).to(DEVICE).eval()


def tokens(length: int) -> torch.Tensor:
    return (torch.arange(length, device=DEVICE) % WORDS)[None]


def gradient_case(depth: int) -> Case:
    """Each of our runs is at a new length. PyTorch keeps to the first, which is its quickest."""
    model = thin_llama(depth)
    names, weights = zip(*model.named_parameters(), strict=True)

    def plain() -> Any:
        loss = model(tokens(FIRST_LENGTH)).square().mean()
        return dict(zip(names, torch.autograd.grad(loss, weights), strict=True))

    def ours() -> Run:
        f, lengths = make_primitive(model), itertools.count(FIRST_LENGTH)
        params = f.params()
        step = jax.jit(jax.grad(lambda params, ids: (f.apply(params, ids) ** 2).mean()))
        return lambda: jax.block_until_ready(step(params, as_array(tokens(next(lengths)))))

    return Case(
        f"First gradient step at a new length, Llama of {depth} thin layers",
        {PLAIN: lambda: plain, OURS: ours},
        targets=(Target(PLAIN, at_least=1 / 40),),
        seconds=30,
    )
