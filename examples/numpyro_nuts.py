"""Samples a log-density written with torch.distributions, by NumPyro's NUTS.

The chains are vectorised, so each leapfrog step is one batched forward and backward pass.
"""

import jax
import numpy as np
import torch
from numpyro.infer import MCMC, NUTS

from jaxtorch_prim import make_primitive

NOISE, PRIOR = 0.5, 2.0


@make_primitive
def log_density(weights, x, y):
    """Bayesian linear regression."""
    prior = torch.distributions.Normal(torch.zeros_like(weights), PRIOR)
    likelihood = torch.distributions.Normal(x @ weights, NOISE)
    return prior.log_prob(weights).sum() + likelihood.log_prob(y).sum()


def make_data(count=30):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((count, 3)) + 0.5
    y = x @ [1.0, -2.0, 0.5] + NOISE * rng.standard_normal(count)
    return x.astype(np.float32), y.astype(np.float32)


def sample(x, y, chains=4, draws=500):
    """Returns the weights, with shape (chains, draws, features)."""
    mcmc = MCMC(
        NUTS(potential_fn=lambda weights: -log_density(weights, x, y)),
        num_warmup=200,
        num_samples=draws,
        num_chains=chains,
        chain_method="vectorized",
        progress_bar=False,
    )
    start_key, run_key = jax.random.split(jax.random.key(0))
    mcmc.run(run_key, init_params=jax.random.normal(start_key, (chains, x.shape[1])))
    return mcmc.get_samples(group_by_chain=True)


if __name__ == "__main__":
    weights = sample(*make_data())
    print(f"Posterior mean {weights.mean((0, 1))}, standard deviation {weights.std((0, 1))}")
