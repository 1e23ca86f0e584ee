"""Work on which a bridge most easily loses to plain PyTorch."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import models, peers, steps, translators
from bench.case import (
    DEVICE,
    FASTEST,
    OURS,
    PLAIN,
    TORCH_COMPILE,
    Case,
    Run,
    Target,
    as_array,
    compiled,
)
from bench.peers import Function
from bench.suites.gradient import rounding_tolerance, step_case
from jaxtorch_prim import make_primitive

NEW_TOKENS = 48
_CONTENDERS = (PLAIN, OURS, *steps.COMPILERS)


class _WithBuffers(nn.Sequential):
    """Also returns the updated buffers, which a translator has no other way to give."""

    def forward(self, x: torch.Tensor) -> Any:
        return super().forward(x), dict(self.named_buffers())


def convolution_cases(quick: bool) -> Iterator[Case]:
    batch, side, width = (2, 8, 4) if quick else (16, 64, 32)
    blocks = (
        nn.Sequential(
            nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        )
        for inputs in (3, width, width, width)
    )
    model = nn.Sequential(*(layer for block in blocks for layer in block)).to(DEVICE)
    x, y = (torch.randn(batch, n, side, side, device=DEVICE) for n in (3, width))

    def from_torch(prepare: Callable[[Function], Function]) -> Run:
        # A copy, since each step changes the buffers.
        twin = copy.deepcopy(model)
        weights = dict(twin.named_parameters())
        compute_loss = prepare(lambda: nn.functional.mse_loss(twin(x), y))

        def run() -> Any:
            loss = compute_loss()
            gradients = torch.autograd.grad(loss, [*weights.values()])
            buffers = {n: b if b.is_floating_point() else b.int() for n, b in twin.named_buffers()}
            return (loss, buffers), dict(zip(weights, gradients, strict=True))

        return run

    def from_jax(apply: Function, params: Any, *buffers: Any) -> Run:
        def loss(params: Any, y: Any, *args: Any) -> Any:
            result, buffers = apply(params, *args)
            return ((result - y) ** 2).mean(), buffers

        step = jax.value_and_grad(loss, has_aux=True)
        return compiled(step, params, as_array(y), *buffers, as_array(x))

    def ours() -> Run:
        f = make_primitive(model)
        return from_jax(f.apply_stateful, f.params(), f.buffers())

    def translated(apply: Function) -> Run:
        return from_jax(apply, jax.tree.map(as_array, dict(model.named_parameters())))

    yield Case(
        f"Gradient step, 4 blocks of convolution, batch norm and ReLU, {batch}x{side}x{side}",
        {
            PLAIN: lambda: from_torch(lambda function: function),
            OURS: ours,
            TORCH_COMPILE: lambda: from_torch(peers.torch_compile),
            **translators.contenders(_WithBuffers(*copy.deepcopy(model)), translated),
        },
        targets=(Target(PLAIN, 1 / 1.03), Target(PLAIN, 1 / 1.05, memory=True)),
        tolerance=1e-3,
        is_apart=True,
    )


def lstm_cases(quick: bool) -> Iterator[Case]:
    width, length, batch = (8, 4, 2) if quick else (192, 64, 16)
    model = models.FirstResult(nn.LSTM(width, width, 2)).to(DEVICE)
    name = f"2-layer LSTM, width {width}, {length} steps, batch {batch}"
    yield step_case(
        name, model, torch.randn(length, batch, width, device=DEVICE), 1.03, _CONTENDERS
    )


def resnet_cases(quick: bool) -> Iterator[Case]:
    model = models.resnet(quick)
    for batch in (1,) if quick else (1, 8, 16, 32):
        x = models.images(batch, quick)
        tolerance = partial(rounding_tolerance, model, x[:4])
        yield step_case(f"ResNet-50, batch {batch}", model, x, 1.03, _CONTENDERS, tolerance)


def hessian_cases(quick: bool) -> Iterator[Case]:
    width, batch, tokens = (8, 2, 4) if quick else (256, 256, 64)
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())]
    mlp, x = nn.Sequential(*layers[:-1]).to(DEVICE), torch.randn(batch, width, device=DEVICE)
    yield _hessian(f"4-layer MLP, width {width}, batch {batch}", mlp, x)
    x = torch.randn(8, tokens, width // 2, device=DEVICE)
    name = f"2-layer transformer, width {width // 2}, 8x{tokens} tokens"
    yield _hessian(name, models.transformer(2, width // 2), x)


def _hessian(name: str, model: nn.Module, x: torch.Tensor) -> Case:
    weights = list(model.parameters())
    y, vectors = torch.randn_like(x), [torch.randn_like(weight) for weight in weights]

    def plain() -> Any:
        """The gradient of the gradient, which is PyTorch's quickest way."""
        # Its fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            loss = nn.functional.mse_loss(model(x), y)
        gradients = torch.autograd.grad(loss, weights, create_graph=True)
        return list(torch.autograd.grad(gradients, weights, vectors))

    def torch_compile() -> Run:
        """It has no gradient of a gradient, but compiles `torch.func`'s transformations."""
        functional, values = peers.with_weights_as_arguments(model)
        gradient = torch.func.grad(lambda values: ((functional(x, *values) - y) ** 2).mean())

        def product() -> Any:
            with sdpa_kernel(SDPBackend.MATH):
                return torch.func.jvp(gradient, (values,), (vectors,))[1]

        return peers.torch_compile(product)

    def from_jax(function: Function) -> Run:
        def product(weights: Any, vectors: Any, x: Any, y: Any) -> Any:
            gradient = jax.grad(lambda weights: ((function(x, *weights) - y) ** 2).mean())
            return jax.jvp(gradient, (weights,), (vectors,))[1]

        return compiled(product, *jax.tree.map(as_array, (weights, vectors, x, y)))

    contenders = {
        PLAIN: lambda: plain,
        OURS: lambda: from_jax(steps.wrapped(model)),
        TORCH_COMPILE: torch_compile,
        **steps.translated(model, from_jax),
    }
    return Case(
        f"Hessian-vector product, {name}", contenders, targets=(Target(PLAIN, 1),), is_apart=True
    )


def generation_cases(quick: bool) -> Iterator[Case]:
    """distilgpt2's architecture. Both sides are greedy, and compute only the last logits."""
    from transformers import GPT2Config, GPT2LMHeadModel

    small = {"n_layer": 1, "n_embd": 24, "vocab_size": 64} if quick else {"n_layer": 6}
    model = GPT2LMHeadModel(GPT2Config(**small, bos_token_id=None, eos_token_id=None))
    model, count = model.to(DEVICE).eval(), 3 if quick else NEW_TOKENS
    for length in (4,) if quick else (16, 400):
        prompt = torch.randint(64, (1, length), device=DEVICE)
        yield Case(
            f"distilgpt2, {count} new tokens after {length}",
            {
                PLAIN: partial(_generate_in_torch, model, prompt, count),
                OURS: partial(_generate_in_jax, model, prompt, count, "auto"),
                FASTEST: partial(_generate_in_jax, model, prompt, count, "fastest"),
                TORCH_COMPILE: partial(_generate_compiled, model, prompt, count),
            },
            targets=(Target(PLAIN, 1 / 0.85), Target(PLAIN, 1 / 0.65, of=FASTEST)),
            tolerance=0,
            is_apart=True,
        )


def _generate_compiled(model: Any, prompt: torch.Tensor, count: int) -> Run:
    """With a cache of fixed size, so that one compilation serves every new token."""
    twin = copy.deepcopy(model)
    twin.forward = peers.torch_compile(twin.forward)
    return _generate_in_torch(twin, prompt, count, cache_implementation="static")


def _generate_in_torch(model: Any, prompt: torch.Tensor, count: int, **options: Any) -> Run:
    options |= {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(prompt, max_new_tokens=count, **options)[:, -count:].int()


def _generate_in_jax(model: Any, prompt: torch.Tensor, count: int, backend: str) -> Run:
    from transformers import StaticCache

    f, length = make_primitive(model, backend=backend), prompt.shape[1]

    def advance(carry: Any, _: Any) -> Any:
        ids, cache = carry
        out = f(ids, past_key_values=cache, logits_to_keep=1)
        token = out.logits.argmax(-1)
        return (token, out.past_key_values), token[:, 0]

    def generate(ids: jax.Array) -> jax.Array:
        carry, first = advance((ids, StaticCache(model.config, max_cache_len=length + count)), None)
        return jnp.column_stack([first, jax.lax.scan(advance, carry, length=count - 1)[1].T])

    return compiled(generate, as_array(prompt.int()))
