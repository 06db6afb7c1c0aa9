"""What the tests of both importers share."""

import jax
import numpy as np
from conftest import SIGMAS
from jax.flatten_util import ravel_pytree
from scipy import stats

POINTS = 100_000


def log_density_at(target, params):
    """In float64, without the Jacobians of the constraints."""
    position = target.unconstrain(params)
    with jax.enable_x64(True):
        return (
            float(jax.jit(type(target).__call__)(target, position)) - target.transform(position)[1]
        )


def assert_gradient(target, params):
    """Against central differences of the density, in each unconstrained coordinate.

    Returns the log density there, as `log_density_at` does.
    """
    with jax.enable_x64(True):
        flat, unravel = ravel_pytree(target.unconstrain(params))
        evaluate = jax.jit(jax.value_and_grad(lambda u: target(unravel(u))))
        steps = 1e-5 * np.eye(len(flat))
        differences = [(evaluate(flat + h)[0] - evaluate(flat - h)[0]) / 2e-5 for h in steps]
        value, gradient = evaluate(flat)
        np.testing.assert_allclose(gradient, differences, rtol=1e-5, atol=1e-5, equal_nan=False)
        return float(value - target.transform(unravel(flat))[1])


def blame_at(target, params):
    with jax.enable_x64(True):
        return target.blame(target.unconstrain(params))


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
