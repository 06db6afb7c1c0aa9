"""How far apart the rungs of a tempering ladder should be, measured from independent draws."""

import dataclasses
from typing import Any

import numpy as np

from mcmcjax.core.arguments import whole_number
from mcmcjax.scaling import theory
from mcmcjax.scaling.ensemble import LEAST_CHAINS
from mcmcjax.scaling.experiment import check_size, entropy
from mcmcjax.scaling.marginal import Marginal
from mcmcjax.scaling.measurement import Estimate, Measurement, replicates
from mcmcjax.scaling.peak import fit_peak
from mcmcjax.scaling.product import marginal_of
from mcmcjax.scaling.result import Result, rounded, table, with_margin

_RATES = np.linspace(0.6, 0.1, 6)


@dataclasses.dataclass(frozen=True, repr=False)
class Swaps(Result):
    """Swaps between two rungs. Each array has an entry for each of the `spacings` Δβ.

    predicted: the acceptance in the limit.
    best_by_jump, best_by_round_trips: the acceptance at which Δβ²a, or Δβ²a/(1 − a), is greatest.
    """

    dimension: int
    spacings: np.ndarray
    acceptance: np.ndarray
    acceptance_error: np.ndarray
    predicted: np.ndarray
    best_by_jump: Estimate
    best_by_round_trips: Estimate
    seed: int

    def __repr__(self) -> str:
        columns = [
            ["spacing", *map(rounded, self.spacings)],
            ["acceptance", *map(with_margin, self.acceptance, 1.96 * self.acceptance_error)],
            ["limit", *map(rounded, self.predicted)],
        ]
        return (
            f"Tempering swaps in {self.dimension} dimensions, with 95% intervals\n"
            f"{table(columns)}\nThe best acceptance is {self.best_by_jump} by squared jump, and "
            f"{self.best_by_round_trips} by round trips."
        )


def swaps(log_f: Any = None, dimension: int = 256, *, pairs: int = 4096, seed: Any = None) -> Swaps:
    """Measure swaps between products of f^β at β = exp(±Δβ/2), each rung in its equilibrium.

    log_f: as in `theory`.
    pairs: how many swaps to propose at each spacing.
    """
    dimension = whole_number("dimension", dimension, minimum=1)
    pairs, seed = whole_number("pairs", pairs, LEAST_CHAINS), entropy(seed)
    check_size(pairs, 2 * dimension)
    density = marginal_of(log_f)
    limit = theory.swaps(density)
    spacings = limit.step_size(limit.ell(_RATES), dimension)
    # A sum does not mind the order of its terms, and sorted numbers are quicker to look up.
    uniforms = np.sort(np.random.default_rng(seed).random((2, pairs, dimension)))
    rates = replicates(np.array([_acceptance(density, gap, uniforms) for gap in spacings]))

    def best_by(speed: np.ndarray) -> Estimate:
        optimum = fit_peak(
            Measurement(spacings, rates, speed, np.ones_like(rates)), everywhere=True
        )
        if optimum is None:
            raise ValueError(
                f"{pairs} pairs in {dimension} dimensions show no best spacing. Raise either."
            )
        return optimum.acceptance

    acceptance, squared_jump = Estimate.jackknife(rates), spacings**2 * rates
    return Swaps(
        dimension,
        spacings,
        acceptance.value,
        acceptance.error,
        _RATES.copy(),
        best_by(squared_jump),
        best_by(squared_jump / (1 - rates)),
        seed,
    )


def _acceptance(density: Marginal, spacing: float, uniforms: np.ndarray) -> np.ndarray:
    """Each pair's chance of swapping."""
    hot, cold = np.exp([-spacing / 2, spacing / 2])
    gain = _log_densities(density, hot, uniforms[0]) - _log_densities(density, cold, uniforms[1])
    return np.exp(np.minimum((cold - hot) * gain, 0))


def _log_densities(density: Marginal, beta: float, uniforms: np.ndarray) -> np.ndarray:
    """Σ g(xᵢ) for each row of draws from f^β, made by inverting its distribution function."""
    cumulative = np.cumsum(density.tempered_weights(beta))
    return density.log_values[np.searchsorted(cumulative / cumulative[-1], uniforms)].sum(-1)
