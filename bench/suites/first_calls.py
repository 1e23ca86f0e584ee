"""What a call costs at shapes that it has not met: recording, lowering and compiling."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import torch
from torch import nn

from bench.case import DEVICE, OURS, PLAIN, Case, Check, Run, Target, as_array
from bench.models import FirstResult
from jaxtorch_prim import make_primitive

FIRST_LENGTH = 16
WORDS = 256


def cases(quick: bool) -> Iterator[Case | Check]:
    yield gradient_case(depth=1 if quick else 30)
    yield direct_case(depth=1 if quick else 30)
    name = "Runs of code with a counter and a branch, for its first gradient"
    yield Check(name, _runs_for_a_first_gradient, at_most=6)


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


def direct_case(depth: int) -> Case:
    """The lengths go as in `gradient_case`."""
    model, first = thin_llama(depth), tokens(FIRST_LENGTH)

    def ours() -> Run:
        f, lengths = make_primitive(model), itertools.count(FIRST_LENGTH)
        return lambda: jax.block_until_ready(f(tokens(next(lengths))))

    return Case(
        f"First direct call at a new length, Llama of {depth} thin layers",
        {PLAIN: lambda: lambda: model(first), OURS: ours},
        targets=(Target(PLAIN, at_least=1 / 3),),
        seconds=30,
    )


def _runs_for_a_first_gradient() -> dict[str, float]:
    # Tracing cannot put an iterator back.
    runs = itertools.count()

    class Counting(nn.Linear):
        calls = 0

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            next(runs)
            self.calls += 1
            return super().forward(x.nan_to_num() if x.isnan().any() else x).sum()

    f = make_primitive(Counting(3, 1, device=DEVICE))
    jax.block_until_ready(jax.jit(jax.grad(f))(jax.numpy.ones(3)))
    return {"runs": next(runs)}
