"""Random targets with exact answers: mixtures, heavy tails, poles and far scales, d from 1 to 100.

Targets of one family and size share a function and differ in their data, so few are compiled.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from scipy import stats

import mcmcjax as mj

DIMENSIONS = 1, 3, 10, 30, 100
COMPONENTS = 4
LEVELS = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
# The error allowed in a probability p is five standard errors at this effective sample size.
ESS = 500


@dataclass
class Case:
    family: str
    log_density: Callable
    init: np.ndarray
    data: dict
    cdf: Callable | None = None  # of each coordinate, for a unimodal target
    constraints: object = None
    starts: np.ndarray | None = field(default=None)

    @property
    def is_unimodal(self):
        return self.cdf is not None

    def call(self, **options):
        given = (
            {"init": self.init}
            if self.starts is None
            else {"starts": self.starts_for(options.pop("chains"))}
        )
        return mj.sample(
            self.log_density, data=self.data, constraints=self.constraints, **given, **options
        )

    def starts_for(self, chains):
        return np.repeat(self.starts, chains // len(self.starts), 0)

    def verdict(self, draws, seen):
        """`right`, `wrong`, or `unseen` if only regions are missed that hold no point of `seen`."""
        x = np.asarray(draws, float).reshape(-1, len(self.init))
        if self.is_unimodal:
            shares = (self.cdf(x)[..., None] < LEVELS).mean(0)
            return "right" if _agree(shares, LEVELS).all() else "wrong"
        exact = np.exp(self.data["log_weights"])
        shares = responsibilities(x, self.data).mean(0)
        if _agree(shares, exact).all():
            return "right"
        known = (
            responsibilities(np.concatenate([seen, x]), self.data, within_reach=True).max(0) > 0.5
        )
        known |= shares > exact / 2  # a component that lies under another
        among_known = exact[known] / exact[known].sum()
        return "unseen" if _agree(shares[known], among_known).all() else "wrong"


def _agree(shares, exact):
    return np.abs(shares - exact) < 5 * np.sqrt(exact * (1 - exact) / ESS) + 0.002


def _log_parts(x, data, xp):
    z = (x[..., None, :] - data["means"]) / data["sds"]
    return data["log_weights"] - xp.log(data["sds"]).sum(-1) - (z**2).sum(-1) / 2


def responsibilities(x, data, within_reach=False):
    parts = _log_parts(x, data, np)
    shares = np.exp(parts - np.logaddexp.reduce(parts, -1, keepdims=True))
    if within_reach:  # of the ellipsoid that holds 99.9% of a component
        squares = (((x[:, None] - data["means"]) / data["sds"]) ** 2).sum(-1)
        shares *= squares < stats.chi2(x.shape[1]).ppf(0.999)
    return shares


def mixture(x, data):
    return logsumexp(_log_parts(x, data, jnp))


def student(x, data):
    return -(data["nu"] + 1) / 2 * jnp.log1p((x / data["scale"]) ** 2 / data["nu"]).sum()


def beta(x, data):
    return ((data["a"] - 1) * jnp.log(x) + (data["b"] - 1) * jnp.log1p(-x)).sum()


def gamma(x, data):
    return ((data["a"] - 1) * jnp.log(x) - x / data["scale"]).sum()


def normal(x, data):
    return -(((x - data["mean"]) / data["sd"]) ** 2).sum() / 2


def generate(seed):
    """Half are mixtures, which start from a draw, from the origin, or from draws of each part."""
    rng = np.random.default_rng(seed)
    size = rng.choice(DIMENSIONS)

    def between(low, high, shape=()):
        return np.exp(rng.uniform(np.log(low), np.log(high), shape))

    family, zeros = (
        rng.choice(["mixture"] * 4 + ["heavy tails", "beta", "gamma", "scales"]),
        np.zeros(size),
    )
    if family == "heavy tails":
        data = {"nu": between(1 if size <= 3 else 2.5, 10), "scale": between(0.1, 10, size)}
        return Case(family, student, zeros, data, stats.t(data["nu"], 0, data["scale"]).cdf)
    if family == "beta":
        data = {"a": between(0.4, 100, size), "b": between(0.4, 100, size)}
        return Case(
            family, beta, zeros + 0.5, data, stats.beta(**data).cdf, mj.constraints.unit_interval
        )
    if family == "gamma":
        data = {"a": between(0.1, 10, size), "scale": between(0.01, 100, size)}
        return Case(
            family, gamma, zeros + 1, data, stats.gamma(**data).cdf, mj.constraints.positive
        )
    if family == "scales":
        sd = between(1e-8, 1e8, size)
        data = {"mean": 10 * sd * rng.normal(size=size), "sd": sd}
        return Case(family, normal, data["mean"], data, stats.norm(data["mean"], sd).cdf)

    count = rng.integers(2, COMPONENTS + 1)
    weights = np.append(rng.dirichlet(np.ones(count)), np.full(COMPONENTS - count, 1e-30))
    sds = between(0.1, 10, (COMPONENTS, 1)) * between(0.7, 1.4, (COMPONENTS, size))
    directions = rng.normal(size=(COMPONENTS, size))
    means = (
        between(0.3, 50, (COMPONENTS, 1)) * directions / np.linalg.norm(directions, axis=1)[:, None]
    )
    sds[count:], means[count:] = sds[0], means[0]
    data = {"log_weights": np.log(weights), "means": means, "sds": sds}
    labels = rng.integers(count, size=16)
    draws = means[labels] + sds[labels] * rng.normal(size=(16, size))
    init, starts = [(draws[0], None), (zeros, None), (zeros, draws)][rng.integers(3)]
    return Case(str(family), mixture, init, data, starts=starts)
