"""Efficiency by the mean squared jump, which is quick and precise where it is right."""

import math

import numpy as np

from mcmcjax.scaling.experiment import Experiment
from mcmcjax.scaling.measurement import Measurement, replicates
from mcmcjax.scaling.meter import BURN_IN, PILOT_CHAINS, Meter
from mcmcjax.scaling.sweep import Group, Totals, sweep

# By default, chains judged by their means run for this many correlation times.
_CORRELATION_TIMES = 25
# In draws for each step, what the round-off of an observable that never changes can amount to.
_ROUND_OFF = 1e-11


class JumpMeter(Meter):
    """4·Var/E[jump²] steps to a draw. That is τ + 1 if the correlation decays geometrically."""

    def pilot(self, rows: np.ndarray) -> Measurement:
        chains = min(max(PILOT_CHAINS, self.experiment.chains // 16), self.experiment.chains)
        steps = math.ceil(max(self.proposals // 32, 512) / (chains * self.experiment.walkers))
        return self._run(rows, steps, self.experiment.seeds[0], chains)

    def measure(self, rows: np.ndarray) -> Measurement:
        return self._run(rows, self.steps, self.seed)

    def _run(
        self, rows: np.ndarray, steps: int, seed: np.ndarray, chains: int | None = None
    ) -> Measurement:
        def work(group: Group) -> Totals:
            group.burn_in(BURN_IN)
            return group.advance(steps)

        return by_jump(
            self.experiment, rows, sweep(self.experiment, rows, seed, work, chains), steps
        )


class MeansMeter(JumpMeter):
    """τ of each coordinate from the spread of the chains' means, averaged. NaN if n < 4τ."""

    def measure(self, rows: np.ndarray) -> Measurement:
        experiment, variance = self.experiment, self.experiment.observable.variance
        if self.given_steps is None:
            # Rows that barely move would stretch the run without end. They come out as NaN.
            draws = super().measure(rows).draws_per_step[0]
            slowest = draws[draws >= draws.max() / 100].min()
            self.steps = max(self.steps, math.ceil(_CORRELATION_TIMES / slowest) if slowest else 0)
        steps = self.steps

        def work(group: Group) -> tuple[Totals, np.ndarray]:
            group.burn_in(BURN_IN)
            return group.average(steps)

        totals, means = sweep(experiment, rows, self.seed, work, width=math.inf)
        means = means.reshape(*means.shape[:2], -1, len(variance))[..., variance > 0]
        spread = ((means - means.mean(1, keepdims=True)) ** 2 / variance[variance > 0]).sum(2)
        chains = means.shape[1]
        with np.errstate(all="ignore"):
            # For exponential decay, n·Var(mean)/Var(x) = τ − (τ² − 1)/2n.
            apparent = steps * replicates(spread.mean(2)) * chains / (chains - 1)
            time = steps - np.sqrt(steps**2 - 2 * steps * apparent + 1)
            draws = np.where(4 * time[0] < steps, 1 / time, np.nan)
        return by_jump(experiment, rows, totals, steps)._replace(draws_per_step=draws)


def by_jump(experiment: Experiment, rows: np.ndarray, totals: Totals, steps: int) -> Measurement:
    """The measurement that the totals of some first chains give."""
    with np.errstate(all="ignore"):
        acceptance, moves, gradients, jump = (replicates(total) / steps for total in totals)
        # A Metropolis kernel moves with the probability that it reports. Counting that in place of
        # the coin tosses removes most of the noise. Other kernels, such as NUTS, fail the test.
        count = totals.moves.shape[1] * experiment.walkers * steps
        tosses = count * np.abs(acceptance[0] * (1 - acceptance[0]))
        if np.all(count * np.abs(moves[0] - acceptance[0]) < 5 * np.sqrt(tosses) + 3):
            jump = np.where(jump > 0, jump * acceptance / moves, 0)
        draws = jump / (4 * total_variance(experiment, totals.moves.shape[1]))
    if experiment.observable.program is not None:
        draws = np.where(draws[0] < _ROUND_OFF, 0.0, draws)
    return Measurement(rows, acceptance, draws, gradients)


def total_variance(experiment: Experiment, chains: int) -> np.ndarray:
    """The observable's, with the replicates of a run of this many chains."""
    spreads = np.array_split(experiment.observable.spreads, chains)
    return replicates(np.array([[share.mean() for share in spreads]]))
