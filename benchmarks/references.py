"""Reference moments that come from no Markov chain."""

import numpy as np
import scipy.optimize
import scipy.stats
from scipy.special import softmax


def on_a_grid(given, first, second):
    """Mix `given(a, b) -> log weight, {name: (mean, variance)}` over two geometric grids."""
    log_weights, moments = zip(*(given(a, b) for a in first for b in second), strict=True)
    weights = softmax(log_weights + np.log(np.outer(first, second)).ravel())
    square = weights.reshape(len(first), len(second))
    assert square[1:-1, 1:-1].sum() > 0.999, "the grid misses some mass"
    return {
        name: _mixed(weights, *map(np.array, zip(*(m[name] for m in moments), strict=True)))
        for name in moments[0]
    }


def by_importance(log_density, guess, named, draws=20_000):
    found = scipy.optimize.minimize(lambda u: -log_density(u), guess, method="BFGS")
    centre, steps = found.x, 1e-3 * np.eye(len(guess))
    curvature = sum(
        a * b * log_density(centre + a * steps[:, None] + b * steps)
        for a in (1, -1)
        for b in (1, -1)
    )
    shape = np.linalg.inv(-curvature / 4e-6)
    for count in draws // 8, draws // 8, draws:
        proposal = scipy.stats.multivariate_t(centre, shape, df=6, seed=count)
        u = proposal.rvs(count)
        weights = softmax(log_density(u) - proposal.logpdf(u))
        centre, shape = weights @ u, np.cov(u.T, aweights=weights)
    assert 1 / (weights**2).sum() > draws / 5, "the proposal is poor"
    return {name: _mixed(weights, values, 0) for name, values in named(u).items()}


def _mixed(weights, means, variances):
    mean = np.tensordot(weights, means, 1)
    return mean, np.sqrt(np.tensordot(weights, (means - mean) ** 2 + variances, 1))
