"""A stochastic policy in many environments: `vmap` over a key for each, inside a `scan`.

PyTorch runs the same policy on a batch, with one generator. So the two draw other numbers, and
what is compared is the mean reward.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from bench.case import DEVICE, FASTEST, OURS, PLAIN, Case, Run, Target, compiled
from jaxtorch_prim import make_primitive

_ENVIRONMENTS, _STEPS, _STATE, _WIDTH = 512, 32, 4, 64


class _Policy(nn.Module):
    """Returns a push on each axis of the state, and its log-probability."""

    def __init__(self, *, is_discrete: bool, dropout: float) -> None:
        super().__init__()
        self.is_discrete = is_discrete
        self.net = nn.Sequential(
            nn.Linear(_STATE, _WIDTH),
            nn.Tanh(),
            nn.Dropout(dropout),
            nn.Linear(_WIDTH, _WIDTH),
            nn.Tanh(),
            nn.Linear(_WIDTH, _STATE),
        )
        self.log_std = nn.Parameter(torch.zeros(_STATE))

    def forward(self, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.is_discrete:
            choice = Categorical(logits=self.net(state))
            axis = choice.sample()
            return axis[..., None] == torch.arange(_STATE, device=DEVICE), choice.log_prob(axis)
        normal = Normal(self.net(state), self.log_std.exp())
        push = normal.sample()
        return push, normal.log_prob(push).sum(-1)


def _advance(state: Any, push: Any, log_probability: Any) -> tuple[Any, Any]:
    """Returns the next state and the reward, for tensors or arrays."""
    state = 0.9 * state + 0.1 * push
    return state, log_probability - (state * state).sum(-1)


def _hand_batched(policy: _Policy) -> Run:
    @torch.no_grad()
    def rollout() -> torch.Tensor:
        state, rewards = torch.zeros(_ENVIRONMENTS, _STATE, device=DEVICE), []
        for _ in range(_STEPS):
            state, reward = _advance(state, *policy(state))
            rewards.append(reward)
        return torch.stack(rewards).mean()

    return rollout


def _mapped(policy: _Policy, backend: str) -> Run:
    f = make_primitive(policy, backend=backend)

    def episode(key: jax.Array) -> jax.Array:
        def step(state: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return _advance(state, *f(state, rng=key))

        return jax.lax.scan(step, jnp.zeros(_STATE), jax.random.split(key, _STEPS))[1]

    keys = jax.random.split(jax.random.key(0), _ENVIRONMENTS)
    return compiled(lambda keys: jax.vmap(episode)(keys).mean(), keys)


def cases(quick: bool) -> Iterator[Case]:
    policies = {
        "Gaussian": _Policy(is_discrete=False, dropout=0),
        "categorical": _Policy(is_discrete=True, dropout=0),
        "Gaussian, with dropout": _Policy(is_discrete=False, dropout=0.1),
    }
    for name, policy in policies.items():
        policy.to(DEVICE)
        yield Case(
            f"A policy in {_ENVIRONMENTS} environments, a key for each: {name}",
            {
                PLAIN: partial(_hand_batched, policy),
                OURS: partial(_mapped, policy, "auto"),
                FASTEST: partial(_mapped, policy, "fastest"),
            },
            calls=_STEPS,
            targets=(Target(PLAIN, 1 / 1.2), Target(PLAIN, 1 / 0.7, of=FASTEST)),
            tolerance=0.02,
        )
