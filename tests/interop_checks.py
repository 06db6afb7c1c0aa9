"""What the tests of both importers share."""

import jax
import numpy as np
from conftest import SIGMAS
from scipy import stats

POINTS = 100_000


def log_density_at(target, params):
    """In float64, without the Jacobians of the constraints."""
    position = target.unconstrain(params)
    with jax.enable_x64(True):
        return (
            float(jax.jit(type(target).__call__)(target, position)) - target.transform(position)[1]
        )


def assert_integral(target, expected=1.0):
    """By importance sampling, which shows a missing Jacobian or constant and a clipped support."""
    rng, proposal = np.random.default_rng(0), stats.t(3)
    position, log_proposal = {}, 0.0
    for name, constraint, start in target.parameters(target.unconstrain(target.init)):
        shape = (POINTS, *start.shape)
        if start.dtype.kind == "i":
            count = constraint.count or 16
            position[name] = constraint.lower + rng.integers(count, size=shape)
            log_proposal -= start.size * np.log(count)
        else:
            offsets = proposal.rvs(shape, random_state=rng)
            position[name] = start + offsets
            log_proposal += proposal.logpdf(offsets).reshape(POINTS, -1).sum(1)
    with jax.enable_x64(True):
        log_density = np.asarray(jax.jit(jax.vmap(lambda u: target(u)))(position))
    # The farthest proposals overflow, where the density is negligible.
    spoiled = ~(log_density < np.inf)
    assert spoiled.mean() < 0.01
    weights = np.exp(np.where(spoiled, -np.inf, log_density) - log_proposal) / expected
    error = stats.sem(weights)
    assert error < 0.03 and abs(weights.mean() - 1) < SIGMAS * error, (weights.mean(), error)
