"""Six posteriors on simulated data, from 6 to 1,502 parameters and up to 120,000 rows.

Their reference moments come from no Markov chain, and from densities written apart in NumPy: by a
grid over two hyperparameters where the rest is conjugate, and otherwise by importance sampling.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.stats import norm
from scipy.special import betaln, expit, gammaln

from benchmarks.models import Posterior
from benchmarks.references import by_importance, on_a_grid
from mcmcjax.constraints import ordered, positive, unit_interval


def varying_intercepts(groups=85, rows=900):
    """A linear model with an intercept for each of some groups of very unequal size."""

    def derive(p, data):
        return {"intercept": p["beta"][0] + p["tau"] * p["z"]}

    def log_density(p, data):
        prior = norm.logpdf(p["beta"], 0, 10).sum() + norm.logpdf(p["z"]).sum()
        prior += norm.logpdf(p["tau"]) + norm.logpdf(p["sigma"])
        mean = derive(p, data)["intercept"][data["group"]] + p["beta"][1] * data["x"]
        return prior + norm.logpdf(data["y"], mean, p["sigma"]).sum()

    rng = np.random.default_rng(1)
    group = rng.choice(groups, rows, p=rng.dirichlet(np.full(groups, 0.8)))
    x = 1.0 * (rng.random(rows) < 0.2)
    y = 1.5 + rng.normal(0, 0.35, groups)[group] - 0.7 * x + rng.normal(0, 0.75, rows)

    design = np.column_stack([np.ones(rows), x, np.eye(groups)[group]])
    gram, projected = design.T @ design, design.T @ y
    intercepts = np.column_stack([np.ones(groups), np.zeros(groups), np.eye(groups)])

    def given(tau, sigma):
        prior_sd = np.r_[10, 10, np.full(groups, tau)]
        covariance = np.linalg.inv(gram / sigma**2 + np.diag(prior_sd**-2))
        mean = covariance @ projected / sigma**2
        log_weight = np.linalg.slogdet(covariance)[1] / 2 - np.log(prior_sd).sum()
        log_weight -= rows * np.log(sigma) + (y @ y - mean @ projected) / (2 * sigma**2)
        return log_weight - (tau**2 + sigma**2) / 2, {
            "tau": (tau, 0),
            "sigma": (sigma, 0),
            "beta": (mean[:2], np.diag(covariance)[:2]),
            "intercept": (intercepts @ mean, (intercepts @ covariance * intercepts).sum(1)),
        }

    reference = on_a_grid(given, np.geomspace(0.1, 0.9, 20), np.geomspace(0.62, 0.9, 16))
    init = {"beta": np.zeros(2), "tau": 1.0, "sigma": 1.0, "z": np.zeros(groups)}
    data, constraints = {"group": group, "x": x, "y": y}, {"tau": positive, "sigma": positive}
    return Posterior(log_density, init, data, constraints, reference, derive)


def beta_binomial(units=70):
    """A rate for each unit, drawn from a beta distribution of unknown mean and concentration."""

    def log_density(p, data):
        a, b = p["mean"] * p["size"], (1 - p["mean"]) * p["size"]
        prior = stats.gamma.logpdf(p["size"], 2, scale=5) + stats.beta.logpdf(p["rate"], a, b).sum()
        misses = data["trials"] - data["hits"]
        return prior + (data["hits"] * jnp.log(p["rate"]) + misses * jnp.log1p(-p["rate"])).sum()

    rng = np.random.default_rng(2)
    trials = rng.integers(15, 60, units)
    hits = rng.binomial(trials, rng.beta(3, 9, units))

    def given(mean, size):
        a, b = mean * size + hits, (1 - mean) * size + trials - hits
        evidence = (betaln(a, b) - betaln(mean * size, (1 - mean) * size)).sum()
        rate = a / (a + b), a * b / (a + b) ** 2 / (a + b + 1)
        moments = {"mean": (mean, 0), "size": (size, 0), "rate": rate}
        return evidence + np.log(size) - size / 5, moments

    reference = on_a_grid(given, np.geomspace(0.14, 0.4, 40), np.geomspace(3, 60, 40))
    init = {"mean": 0.5, "size": 1.0, "rate": np.full(units, 0.5)}
    constraints = {"mean": unit_interval, "size": positive, "rate": unit_interval}
    data = {"trials": 1.0 * trials, "hits": 1.0 * hits}
    return Posterior(log_density, init, data, constraints, reference)


def poisson_gamma(units=1500):
    """A Poisson rate for each unit, drawn from a gamma distribution of unknown shape and mean."""

    def log_density(p, data):
        prior = -p["shape"] / 10 - p["mean"] / 10
        prior += stats.gamma.logpdf(p["rate"], p["shape"], scale=p["mean"] / p["shape"]).sum()
        return prior + (data["count"] * jnp.log(p["rate"]) - data["exposure"] * p["rate"]).sum()

    rng = np.random.default_rng(3)
    exposure = rng.uniform(1, 10, units)
    count = rng.poisson(exposure * rng.gamma(4, 2 / 4, units))

    def given(shape, mean):
        a, b = shape + count, shape / mean + exposure
        evidence = gammaln(a) - a * np.log(b) - gammaln(shape) + shape * np.log(shape / mean)
        moments = {"shape": (shape, 0), "mean": (mean, 0), "rate": (a / b, a / b**2)}
        return evidence.sum() - (shape + mean) / 10, moments

    reference = on_a_grid(given, np.geomspace(2.8, 5.8, 24), np.geomspace(1.8, 2.2, 24))
    init = {"shape": 1.0, "mean": 1.0, "rate": np.ones(units)}
    data = {"exposure": exposure, "count": 1.0 * count}
    return Posterior(log_density, init, data, dict.fromkeys(init, positive), reference)


def tall_logistic(rows=120_000, size=8):
    """A logistic regression on correlated predictors. So many rows make Laplace's method exact."""

    def log_density(p, data):
        logits = data["X"] @ p["beta"]
        prior = norm.logpdf(p["beta"], 0, 2.5).sum()
        return prior + (data["y"] * logits - jax.nn.softplus(logits)).sum()

    rng = np.random.default_rng(4)
    predictors = rng.normal(size=(rows, size)) + 0.7 * rng.normal(size=(rows, 1))
    predictors[:, 0] = 1
    y = 1.0 * (rng.random(rows) < expit(predictors @ rng.normal(0, 0.5, size)))

    beta = np.zeros(size)
    for _ in range(8):
        chance = expit(predictors @ beta)
        precision = predictors.T * (chance * (1 - chance)) @ predictors + np.eye(size) / 2.5**2
        beta += np.linalg.solve(precision, predictors.T @ (y - chance) - beta / 2.5**2)
    reference = {"beta": (beta, np.sqrt(np.diag(np.linalg.inv(precision))))}
    return Posterior(
        log_density, {"beta": np.zeros(size)}, {"X": predictors, "y": y}, {}, reference
    )


def robust_regression(rows=250):
    """A regression on unscaled predictors, with Student's errors of unknown degrees of freedom."""

    def log_density(p, data):
        prior = norm.logpdf(p["beta"], 0, 100).sum() + stats.gamma.logpdf(p["nu"], 2, scale=10)
        return prior + stats.t.logpdf(data["y"], p["nu"], data["X"] @ p["beta"], p["sigma"]).sum()

    rng = np.random.default_rng(5)
    predictors = rng.normal([1, 40, 3, 0], [0, 12, 1, 0.2], (rows, 4))
    y = predictors @ [5, 0.3, -2, 4] + 2 * rng.standard_t(3, rows)

    def named(u):
        return {"beta": u[..., :4], "sigma": np.exp(u[..., 4]), "nu": np.exp(u[..., 5])}

    def by_numpy(u):
        beta, sigma, nu = u[..., :4], np.exp(u[..., 4:5]), np.exp(u[..., 5:])
        misfit = np.log1p(((y - beta @ predictors.T) / sigma) ** 2 / nu).sum(-1, keepdims=True)
        each = gammaln((nu + 1) / 2) - gammaln(nu / 2) - np.log(sigma * nu**0.5)
        total = rows * each - (nu + 1) / 2 * misfit + np.log(sigma * nu**2) - nu / 10
        return total[..., 0] - (beta**2).sum(-1) / 2e4

    reference = by_importance(by_numpy, np.array([5, 0.3, -2, 4, 0.7, 1.1]), named)
    init = {"beta": np.zeros(4), "sigma": 1.0, "nu": 1.0}
    constraints = {"sigma": positive, "nu": positive}
    return Posterior(log_density, init, {"X": predictors, "y": y}, constraints, reference)


def ordinal(rows=300, size=5):
    """An ordered logistic regression with five answers, of which the last is rare."""

    def log_density(p, data):
        below = jax.nn.sigmoid(p["cuts"] - (data["X"] @ p["beta"])[:, None])
        chances = jnp.diff(below, axis=1, prepend=0.0, append=1.0)
        prior = norm.logpdf(p["beta"], 0, 2).sum() + norm.logpdf(p["cuts"], 0, 5).sum()
        return prior + jnp.log((chances * data["answer"]).sum(1)).sum()

    rng = np.random.default_rng(6)
    predictors, truth = rng.normal(0.5, 1, (rows, size)), rng.normal(0, 0.6, size)
    latent = predictors @ truth + rng.logistic(size=rows)
    cuts = np.quantile(latent, [0.2, 0.5, 0.8, 0.97])
    answer = np.searchsorted(cuts, latent)

    def named(u):
        return {"beta": u[..., :size], "cuts": u[..., size:]}

    def by_numpy(u):
        beta, cuts = named(u).values()
        edges = np.insert(cuts, [0, 4], [-np.inf, np.inf], axis=-1)
        low, high = (expit(edges[..., answer + k] - beta @ predictors.T) for k in (0, 1))
        likelihood = np.log(np.maximum(high - low, 1e-300)).sum(-1)
        return likelihood - (beta**2).sum(-1) / 8 - (cuts**2).sum(-1) / 50

    reference = by_importance(by_numpy, np.r_[truth, cuts], named)
    init = {"beta": np.zeros(size), "cuts": np.arange(4.0)}
    data = {"X": predictors, "answer": np.eye(5)[answer]}
    return Posterior(log_density, init, data, {"cuts": ordered}, reference)


POSTERIORS = {
    build.__name__: build
    for build in (
        varying_intercepts,
        beta_binomial,
        poisson_gamma,
        tall_logistic,
        robust_regression,
        ordinal,
    )
}
