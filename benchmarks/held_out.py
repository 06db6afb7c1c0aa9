"""Six posteriors on simulated data, written after the sampler's settings were last changed.

Each density takes its array library and allows batches, so that NumPy can compute the reference
moments by importance sampling. Those of `ridge` come from a grid.
"""

import functools

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax.scipy.stats import norm

from benchmarks.models import Posterior
from benchmarks.references import by_importance, on_a_grid
from mcmcjax.constraints import positive
from mcmcjax.core.layout import Layout


def _posterior(density, truth, data, positives):
    """The posterior of `density(xp, p, data)`, with its reference found near the true values."""
    layout = Layout.of(truth)

    def named(u):
        return {k: np.exp(v) if k in positives else v for k, v in layout.unravel(u).items()}

    def by_numpy(u):
        return density(np, named(u), data) + sum(layout.unravel(u)[k] for k in positives)

    guess = layout.ravel({k: np.log(v) if k in positives else v for k, v in truth.items()})
    return Posterior(
        functools.partial(density, jnp),
        {k: np.full(np.shape(v), 1.0 * (k in positives)) for k, v in truth.items()},
        data,
        dict.fromkeys(positives, positive),
        by_importance(by_numpy, guess, named),
    )


def negative_binomial(rows=200):
    """Overdispersed counts, with an exposure and predictors in their own units."""

    def density(xp, p, data):
        gammaln = (scipy if xp is np else jax.scipy).special.gammaln
        y, size = data["y"], p["size"][..., None]
        log_mean = p["beta"] @ data["X"].T + data["log_exposure"]
        each = gammaln(y + size) - gammaln(size) + size * xp.log(size) + y * log_mean
        each = each - (y + size) * xp.logaddexp(log_mean, xp.log(size))
        return each.sum(-1) - (p["beta"] ** 2).sum(-1) / 50 - p["size"] / 5

    rng = np.random.default_rng(11)
    predictors = rng.normal([1, 5, 0, 0.5], [0, 2, 1, 0.5], (rows, 4))
    truth, offset = {"beta": np.array([0.3, 0.2, -0.4, 0.6]), "size": 2.0}, rng.normal(0, 0.5, rows)
    y = rng.poisson(rng.gamma(2, np.exp(predictors @ truth["beta"] + offset) / 2))
    data = {"X": predictors, "log_exposure": offset, "y": 1.0 * y}
    return _posterior(density, truth, data, ["size"])


def survival(rows=400):
    """Weibull lifetimes, of which a third are censored."""

    def density(xp, p, data):
        shape = p["shape"][..., None]
        log_hazard = shape * (data["log_time"] - p["beta"] @ data["X"].T)
        each = data["died"] * (xp.log(shape) + log_hazard) - xp.exp(log_hazard)
        return each.sum(-1) - (p["beta"] ** 2).sum(-1) / 200 - p["shape"]

    rng = np.random.default_rng(12)
    predictors = np.column_stack([np.ones(rows), rng.random((rows, 5)) < [0.5, 0.5, 0.3, 0.2, 0.1]])
    truth = {"beta": np.array([3.0, 0.5, -0.3, 0, 0.8, -0.6]), "shape": 1.5}
    time = np.exp(predictors @ truth["beta"]) * rng.weibull(1.5, rows)
    end = np.quantile(time, 2 / 3)
    data = {"X": predictors, "log_time": np.log(time.clip(max=end)), "died": 1.0 * (time < end)}
    return _posterior(density, truth, data, ["shape"])


def growth_curve(rows=30):
    """A saturating curve whose plateau the data barely reach."""

    def density(xp, p, data):
        top, half, power = (p[name][..., None] for name in ("top", "half", "power"))
        misfit = data["y"] - top / (1 + (half / data["dose"]) ** power)
        logs = xp.log(xp.stack([p[name] for name in ("top", "half", "power", "sigma")]))
        prior = -(logs + logs**2 / 8).sum(0)
        return prior - rows * logs[3] - (misfit**2).sum(-1) / (2 * p["sigma"] ** 2)

    dose, truth = np.geomspace(0.1, 12, rows), {"top": 8.0, "half": 2.0, "power": 1.5, "sigma": 0.3}
    y = 8 / (1 + (2 / dose) ** 1.5) + np.random.default_rng(13).normal(0, 0.3, rows)
    return _posterior(density, truth, {"dose": dose, "y": y}, list(truth))


def gp_regression(rows=25):
    """The three hyperparameters of a Gaussian process, with its values integrated out."""

    def density(xp, p, data):
        height, length, noise = (p[name][..., None, None] for name in truth)
        matrix = height**2 * xp.exp(-data["gaps"] / (2 * length**2)) + noise**2 * xp.eye(rows)
        root = xp.linalg.cholesky(matrix)
        white = xp.linalg.solve(root, data["y"][:, None])[..., 0]
        logs = xp.log(xp.stack([p[name] for name in truth]))
        log_volume = xp.log(xp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
        return -(white**2).sum(-1) / 2 - log_volume - (logs + logs**2 / 2).sum(0)

    rng, truth = np.random.default_rng(14), {"height": 1.0, "length": 1.0, "noise": 0.2}
    x = np.sort(rng.uniform(0, 8, rows))
    data = {"gaps": np.subtract.outer(x, x) ** 2, "y": np.sin(1.5 * x) + rng.normal(0, 0.2, rows)}
    return _posterior(density, truth, data, list(truth))


def multinomial(rows=300, size=5):
    """A choice among four classes, the last of which is the baseline."""

    def density(xp, p, data):
        logits = data["X"] @ p["beta"]
        chosen = (data["choice"] * logits).sum((-2, -1))
        prior = -(p["beta"] ** 2).sum((-2, -1)) / 8
        return prior + chosen - xp.log1p(xp.exp(logits).sum(-1)).sum(-1)

    rng = np.random.default_rng(15)
    predictors, beta = rng.normal(0.4, 1, (rows, size)), rng.normal(0, 0.6, (size, 3))
    utility = np.pad(predictors @ beta, [(0, 0), (0, 1)]) + rng.gumbel(size=(rows, 4))
    data = {"X": predictors, "choice": np.eye(4)[utility.argmax(1), :3]}
    return _posterior(density, {"beta": beta}, data, [])


def ridge(rows=120, size=80):
    """A regression with many small coefficients of unknown spread, written centred."""

    def log_density(p, data):
        prior = norm.logpdf(p["beta"], 0, p["tau"]).sum() + norm.logpdf(p["tau"])
        noise = norm.logpdf(data["y"], data["X"] @ p["beta"], p["sigma"]).sum()
        return prior + norm.logpdf(p["sigma"]) + noise

    rng = np.random.default_rng(16)
    predictors = rng.normal(size=(rows, size)) + 0.5 * rng.normal(size=(rows, 1))
    y = predictors @ rng.normal(0, 0.2, size) + rng.normal(size=rows)
    values, vectors = np.linalg.eigh(predictors.T @ predictors)
    projected = y @ predictors @ vectors

    def given(tau, sigma):
        variances = 1 / (values / sigma**2 + tau**-2)
        means = variances * projected / sigma**2
        log_weight = np.log(variances).sum() / 2 - size * np.log(tau) - rows * np.log(sigma)
        log_weight -= (y @ y - means @ projected) / (2 * sigma**2) + (tau**2 + sigma**2) / 2
        beta = vectors @ means, vectors**2 @ variances
        return log_weight, {"tau": (tau, 0), "sigma": (sigma, 0), "beta": beta}

    reference = on_a_grid(given, np.geomspace(0.05, 0.5, 40), np.geomspace(0.5, 2.2, 40))
    init = {"beta": np.zeros(size), "tau": 1.0, "sigma": 1.0}
    constraints = {"tau": positive, "sigma": positive}
    return Posterior(log_density, init, {"X": predictors, "y": y}, constraints, reference)


POSTERIORS = {
    build.__name__: build
    for build in (negative_binomial, survival, growth_curve, gp_regression, multinomial, ridge)
}
