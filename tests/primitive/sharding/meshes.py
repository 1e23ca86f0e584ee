"""What the sharding tests share."""

import re

import jax
import jax.numpy as jnp
import torch
from jax.sharding import AxisType, NamedSharding

from support import DEVICE

KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}


def make_mesh(shape=(4,), kind="auto"):
    kinds = kind.split("+") if "+" in kind else [kind] * len(shape)
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], tuple(KINDS[k] for k in kinds))


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, jax.P(*spec)))


def mlp():
    layers = torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2)
    return torch.nn.Sequential(*layers).to(DEVICE)


def jax_mlp(params, x):
    hidden = jnp.tanh(x @ params["0.weight"].T + params["0.bias"])
    return hidden @ params["2.weight"].T + params["2.bias"]


def loss_of(apply):
    return lambda params, x: (apply(params, x) ** 2).sum()


def collectives(compiled):
    """Those that move rows between devices. Summing gradients is an all-reduce."""
    pattern = r" (all-gather|all-to-all|collective-permute)(?:-start)?\("
    return re.findall(pattern, compiled.as_text())


def torch_calls(compiled):
    return compiled.as_text().count('custom_call_target="jaxtorch_prim_call"')


def run_without_gathering(function, *args, **options):
    compiled = jax.jit(function, **options).lower(*args).compile()
    assert not collectives(compiled)
    return compiled(*args)
