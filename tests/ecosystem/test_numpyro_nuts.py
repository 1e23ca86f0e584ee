import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin


def test_vectorised_chains_find_the_exact_posterior(example):
    script = example("numpyro_nuts")
    x, y = script.make_data()
    chains = np.asarray(script.sample(x, y))
    covariance = np.linalg.inv(x.T @ x / script.NOISE**2 + np.eye(3) / script.PRIOR**2)
    mean = covariance @ x.T @ y / script.NOISE**2

    # In these coordinates the posterior is a standard normal.
    white = (chains - mean) @ np.linalg.inv(np.linalg.cholesky(covariance)).T
    assert white.shape == (4, 500, 3) and not np.allclose(white[0], white[1])
    assert split_gelman_rubin(white).max() < 1.02
    assert effective_sample_size(white).min() > 500
    # Four standard errors for that many independent draws.
    draws = white.reshape(-1, 3)
    np.testing.assert_allclose(draws.mean(0), 0, atol=4 / 500**0.5)
    np.testing.assert_allclose(np.cov(draws.T), np.eye(3), atol=4 * (2 / 500) ** 0.5)
