"""The limits of the random walk's relatives. Each takes a step of ℓ/√d, at a cost of d."""

import functools
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, ndtr, ndtri, roots_legendre
from scipy.stats import qmc

from mcmcjax.core.arguments import check_between, whole_number
from mcmcjax.kernels.ensemble import SIDE_UNIT, STRETCH_UNIT
from mcmcjax.scaling.marginal import Marginal
from mcmcjax.scaling.product import marginal_of
from mcmcjax.scaling.theory.constants import fisher_information
from mcmcjax.scaling.theory.limit import TabulatedLimit

_NODES = 200
_SOBOL_NUMBERS = 2**17
_MOST_TRIES = 64


def pseudo_marginal(log_f: Any = None, variance: float | None = None) -> TabulatedLimit:
    """a = 2Φ(−√(2v + ℓ²I)/2), for log-normal noise of variance v (Sherlock et al. 2015).

    variance: v. None is `best_noise_variance()`. A step counts as 1/v evaluations.
    """
    check_between("variance", variance, 0, np.inf)
    noise, f = best_noise_variance() if variance is None else float(variance), marginal_of(log_f)

    def curve(spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rate = np.fmax(_acceptance(np.sqrt(2 * noise + spreads**2)), 1e-300)
        return rate, rate

    return _limit("pseudo-marginal random walk", f, 1.0, curve, evaluations=1 / noise)


@functools.cache
def best_noise_variance() -> float:
    """The v at which a pseudo-marginal walk is cheapest, if an estimate's cost is 1/v."""
    found = minimize_scalar(lambda v: -v * pseudo_marginal(None, v).optimal_speed, bounds=(0.1, 20))
    return float(found.x)


def multiple_try(log_f: Any = None, tries: int = 2) -> TabulatedLimit:
    """Independent tries, picked by their density (Bédard, Douc and Moulines 2012)."""
    tries = whole_number("tries", tries, minimum=1)
    if tries > _MOST_TRIES:
        raise ValueError(f"The limit is computed for at most {_MOST_TRIES} tries, got {tries}.")

    def curve(spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rate = _multiple_try_acceptance(tries, tuple(spreads))
        return rate, rate

    return _limit(f"{tries} tries", marginal_of(log_f), 1.0, curve, evaluations=2 * tries - 1)


def within_gibbs(log_f: Any = None, share: float = 0.5) -> TabulatedLimit:
    """A walk on a random share c of the coordinates: a = 2Φ(−ℓ√(cI)/2) (Neal and Roberts 2006)."""
    check_between("share", share, 0, 1 + 1e-12)
    return _limit(
        "Metropolis within Gibbs",
        marginal_of(log_f),
        share,
        lambda spreads: (_acceptance(spreads), share * _acceptance(spreads)),
    )


def stretch_move(log_f: Any = None) -> TabulatedLimit:
    """The ensemble's stretch by a factor of up to exp(ℓ/√d), which tends to 1 + ℓ/√d.

    A walker moves by U·ℓ/√d times its offset from another, with U uniform on (−1, 1). Half of that
    squared jump only changes its distance from the centre, which is restored at once.
    """
    f = marginal_of(log_f)
    (slopes,) = f.derivatives(1, needed_by="The stretch move")
    radial = f.variance_of((f.nodes - f.mean) * slopes) / fisher_information(f)
    curve = functools.partial(_with_random_length, 1.0, np.ones_like, f.variance)
    return _limit(
        "stretch move", f, f.variance + radial, curve, own_step=_stretch_step, jump_share=0.5
    )


def side_move(log_f: Any = None) -> TabulatedLimit:
    """The ensemble's step of Z·ℓ/√d times the offset between two other walkers, for a normal Z."""
    f = marginal_of(log_f)
    curve = functools.partial(
        _with_random_length, 8.0, lambda z: np.exp(-(z**2) / 2), 2 * f.variance
    )
    return _limit("side move", f, 2 * f.variance, curve, own_step=_side_step)


def _stretch_step(ell: Any, root: Any) -> Any:
    return root * np.expm1(ell / root) / STRETCH_UNIT


def _side_step(ell: Any, root: Any) -> Any:
    return ell / SIDE_UNIT + 0 * root


def _limit(name: str, f: Marginal, factor: float, curve: Any, **fields: Any) -> TabulatedLimit:
    """`factor` times ℓ²I is the variance of the log ratio."""
    if not np.isfinite(factor):
        raise ValueError(f"The {name} has a limit only for a density with a finite variance.")
    return TabulatedLimit(name, (factor * fisher_information(f)) ** 0.5, 1, 2, f, curve, **fields)


def _acceptance(spread: np.ndarray) -> np.ndarray:
    """For a log ratio that is N(−s²/2, s²)."""
    return 2 * ndtr(-spread / 2)


def _with_random_length(
    longest: float, density: Any, variance: float, spreads: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The curve of a walk whose step is scaled by a length with this density."""
    nodes, weights = roots_legendre(_NODES)
    lengths = longest * (nodes + 1) / 2
    weights = weights * density(lengths)
    rates = _acceptance(np.outer(spreads, lengths)) * weights / weights.sum()
    return rates.sum(1), variance * rates @ lengths**2


@functools.lru_cache(maxsize=16)
def _multiple_try_acceptance(tries: int, spreads: tuple[float, ...]) -> np.ndarray:
    """K·E[e^W/max(e^W + A, 1 + e^W·B)], where A and B are sums of K − 1 more such log-normals.

    It is found by quasi-Monte Carlo. W is drawn around zero and weighted, since large steps are
    accepted only from there.
    """
    count = 2 ** int(np.log2(_SOBOL_NUMBERS // tries))
    z = ndtri(qmc.Sobol(2 * tries - 1, rng=0).random(count))
    rates = []
    for s in spreads:
        w, others = s * z[:, 0], s * z[:, 1:].reshape(count, 2, -1) - s**2 / 2
        a, b = np.moveaxis(logsumexp(others, axis=-1), -1, 0) if tries > 1 else (-np.inf, -np.inf)
        larger = np.maximum(np.logaddexp(w, a), np.logaddexp(0, w + b))
        rates.append(tries * np.exp(w / 2 - s**2 / 8 - larger).mean())
    return np.array(rates)
