"""A PyKeOps LazyTensor reduction and its gradient, under jax.jit.

KeOps never builds the matrix of all pairs. It compiles C++ for each formula on first use, which
takes several seconds, and keeps the result on disk.
"""

import jax
from pykeops.torch import LazyTensor

from jaxtorch_prim import make_primitive


@make_primitive
def gaussian_sum(targets, sources, weights):
    """For each target, the sum over sources of exp(-distance²) times the weight."""
    differences = LazyTensor(targets[:, None, :]) - LazyTensor(sources[None, :, :])
    return (-(differences**2).sum(-1)).exp() @ weights


@jax.jit
@jax.value_and_grad
def energy_and_gradient(targets, sources, weights):
    return (gaussian_sum(targets, sources, weights) ** 2).mean()


if __name__ == "__main__":
    keys, shapes = jax.random.split(jax.random.key(0), 3), [(2000, 3), (3000, 3), (3000, 1)]
    energy, gradient = energy_and_gradient(*map(jax.random.normal, keys, shapes))
    print(f"Energy {energy:.3f}, largest gradient {abs(gradient).max():.3f}")
