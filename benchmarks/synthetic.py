"""Posteriors whose moments are known exactly, and which need no data files."""

import math

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from benchmarks.models import Posterior
from mcmcjax.constraints import positive


def gaussian(size=32, correlation=0.7):
    """A cheap gradient: a stationary AR(1) series, with scales from 0.3 to 3."""

    def log_density(p, data):
        z = p["x"] / data["scales"]
        shocks = (z[1:] - correlation * z[:-1]) / math.sqrt(1 - correlation**2)
        return -(z[0] ** 2 + (shocks**2).sum()) / 2

    scales = np.geomspace(0.3, 3, size)
    reference = {"x": (np.zeros(size), scales)}
    return Posterior(log_density, {"x": np.zeros(size)}, {"scales": scales}, {}, reference)


def regression(rows=200, size=15):
    """A gradient with matrix products: a linear model with the prior 1/sigma.

    Then beta is Student's t around the least-squares fit, and sigma² is scaled inverse χ².
    """

    def log_density(p, data):
        return norm.logpdf(data["y"], data["X"] @ p["beta"], p["sigma"]).sum() - jnp.log(p["sigma"])

    rng = np.random.default_rng(0)
    predictors = rng.normal(size=(rows, size)) + 0.5 * rng.normal(size=(rows, 1))
    y = predictors @ rng.normal(size=size) + rng.normal(size=rows)
    beta, (squares,), *_ = np.linalg.lstsq(predictors, y)
    freedom = rows - size
    variance = squares / (freedom - 2)
    gamma_ratio = math.exp(math.lgamma((freedom - 1) / 2) - math.lgamma(freedom / 2))
    sigma = math.sqrt(squares / 2) * gamma_ratio
    reference = {
        "beta": (beta, np.sqrt(variance * np.diag(np.linalg.inv(predictors.T @ predictors)))),
        "sigma": (sigma, math.sqrt(variance - sigma**2)),
    }
    init, data = {"beta": np.zeros(size), "sigma": 1.0}, {"X": predictors, "y": y}
    return Posterior(log_density, init, data, {"sigma": positive}, reference)


POSTERIORS = {build.__name__: build for build in (gaussian, regression)}
