"""Acceptance and cost at each step size, with a jackknife over the independent chains."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from mcmcjax.core.kernel import Kernel
from mcmcjax.scaling.ensemble import Ensemble
from mcmcjax.scaling.result import with_margin
from mcmcjax.scaling.sweep import Totals, sweep

EFFICIENCIES = ("jump", "means")
MOST_FOLDS = 64


class Estimate(NamedTuple):
    """A value with its standard error and 95% interval."""

    value: np.ndarray
    error: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def around(cls, value: np.ndarray, error: np.ndarray, degrees_of_freedom: float) -> Self:
        margin = stdtrit(degrees_of_freedom, 0.975) * error
        return cls(value, error, value - margin, value + margin)

    @classmethod
    def jackknife(cls, values: np.ndarray) -> Self:
        """From the value for all chains, followed by those that each leave one fold out."""
        freedom = len(values) - 2
        with np.errstate(invalid="ignore"):
            return cls.around(values[0], values[1:].std(0) * freedom**0.5, freedom)

    def __str__(self) -> str:
        return ", ".join(map(with_margin, np.ravel(self.value), np.ravel(self.high - self.value)))


class Measurement(NamedTuple):
    """Arrays with axes (replicate, step size), in the order that `Estimate.jackknife` takes."""

    step_sizes: np.ndarray
    acceptance: np.ndarray
    draws_per_step: np.ndarray
    gradients_per_step: np.ndarray

    @property
    def efficiency(self) -> np.ndarray:
        """Independent draws for each evaluation of the gradient, or of the density."""
        return self.draws_per_step / self.gradients_per_step


def measure(
    kernel: Kernel,
    ensemble: Ensemble,
    step_sizes: np.ndarray,
    steps: int,
    seed: np.ndarray,
    efficiency: str = "jump",
    least_chains: int | None = None,
) -> Measurement:
    """Run the chains for `steps` transitions at each step size."""
    (totals,) = sweep(
        kernel,
        ensemble,
        step_sizes,
        [steps],
        seed,
        lambda block: block.totals,
        least_chains=least_chains,
        offsets=efficiency == "means",
    )
    with np.errstate(all="ignore"):
        if efficiency == "means":
            draws = 1 / _correlation_time(totals, ensemble, steps)
        else:
            draws = _squared_jump(totals, steps) / (4 * ensemble.variance.sum())
        acceptance, gradients = replicates(totals.acceptance), replicates(totals.gradients)
    return Measurement(step_sizes, acceptance / steps, draws, gradients / steps)


def replicates(values: np.ndarray) -> np.ndarray:
    """The means over all chains, then over all but each fold, of an array (step size, chain)."""
    chains = np.arange(values.shape[1])
    folds = min(len(chains), MOST_FOLDS)
    kept = chains % folds != np.arange(-1, folds)[:, None]
    return kept @ values.T / kept.sum(1, keepdims=True)


def _squared_jump(totals: Totals, steps: int) -> np.ndarray:
    jump = replicates(totals.squared_jump) / steps
    # A Metropolis kernel moves with the probability that it reports. Counting that in place of the
    # coin tosses removes most of the noise. Other kernels, such as NUTS, fail the test.
    expected, moves = totals.acceptance.sum(1), totals.moves.sum(1)
    tosses = expected * (1 - expected / (totals.moves.shape[1] * steps))
    is_metropolis = np.abs(moves - expected) < 5 * np.sqrt(np.abs(tosses)) + 3
    if not is_metropolis.all():
        return jump
    return np.where(jump > 0, jump * replicates(totals.acceptance) / replicates(totals.moves), 0)


def _correlation_time(totals: Totals, ensemble: Ensemble, steps: int) -> np.ndarray:
    """τ from n·Var(mean)/Var(x) = τ − (τ² − 1)/2n, as for exponential decay. NaN if n < 4τ."""
    chains, varies = totals.offset.shape[1], ensemble.variance > 0
    means = (ensemble.starts[:chains] + totals.offset / steps)[..., varies]
    spread = (means - means.mean(1, keepdims=True)) ** 2 / ensemble.variance[varies]
    apparent = steps * replicates(spread.mean(2)) * chains / (chains - 1)
    time = steps - np.sqrt(steps**2 - 2 * steps * apparent + 1)
    return np.where(4 * time[0] < steps, time, np.nan)
