"""Efficiency by the autocorrelation time, from runs that lengthen until it settles."""

import functools
import math
from collections.abc import Callable

import numpy as np

from mcmcjax.scaling.autoregression import ORDER, Correlation, Effort, correlate
from mcmcjax.scaling.experiment import Experiment
from mcmcjax.scaling.measurement import Estimate, Measurement
from mcmcjax.scaling.meter import BURN_IN, Meter
from mcmcjax.scaling.peak import first_peak
from mcmcjax.scaling.sweep import BLOCKS, MOST_IN_A_GROUP, SKETCH_WIDTH

# A run's work is its coordinates times its evaluations. A chain's upkeep counts as this many more.
_UPKEEP = 32
_PILOT_WORK, _FULL_WORK = 2**25, 2**31
# Series times features. These give τ to about 2% and 0.3%.
_PILOT_READINGS, _FULL_READINGS = 2**12, 2**17
_LEAST_READINGS, _MOST_SERIES = 2**10, 2**15
_FEW_FEATURES, _LEAST_CHAINS = 64, 16
# Recording a long block costs little beside its steps, so it can afford a wider sketch.
_LONG_GAP, _WIDE_SKETCH = 16, 2**13
_ROUNDS = 6
_SECOND_LOOK = 8  # times the effort, where a check of the jump leaves it in doubt
_RELEVANT = 0.6  # of the best efficiency
_SEEN = 0.3  # A correlation that falls below this within the fit is not extrapolated.
# No reversible kernel mixes faster than its jump shows, while many mix a little slower.
_FASTER, _SLOWER = 0.02, 0.1
# The jump counts one step more than τ, so a smaller difference says nothing against it.
_HALF_A_STEP = 0.5
_GROWTH, _LOST = 0.01, 0.25
# A sketch misses the variance of features that move together by up to a third.
_DRIFT, _SKETCHED_DRIFT = 0.05, 0.35
_CHECKED, _CHECKED_ROWS = 0.3, 3  # the least share of the best efficiency, and how many rows


class CorrelationMeter(Meter):
    """τ = 1 + 2Σρ(k) steps to a draw, for ρ pooled over the features by their variance."""

    def __init__(self, experiment: Experiment, proposals: int, steps: int | None) -> None:
        super().__init__(experiment, proposals, steps)
        if not experiment.observable.has_variance:
            raise ValueError(
                "An autocorrelation needs a finite variance, and this target has none. Give a "
                'bounded observable, such as jnp.tanh, or efficiency="jump".'
            )
        self._drift = _SKETCHED_DRIFT if experiment.features > SKETCH_WIDTH else _DRIFT
        # Where a few features hold most of the variance, only those average the noise out.
        shares = experiment.observable.variance / experiment.observable.variance.sum()
        self._features = experiment.walkers / (shares @ shares)
        self._gap, self._burn_in, self._gradients = 1, BURN_IN, 1.0

    def pilot(self, rows: np.ndarray) -> Measurement:
        found = self._settle(rows, self._pilot_effort, self.experiment.seeds[0])
        self.doubts = self._drift_doubts(found)
        # Far from the peak a fit can fail, and must not pass for a peak of its own.
        draws = found.measured.draws_per_step / np.fmax(found.growth[0], 1)
        return found.measured._replace(draws_per_step=draws)

    def measure(self, rows: np.ndarray) -> Measurement:
        self.pilot(rows)
        found = self._settle(rows, self._full_effort, self.seed)
        best = np.nan_to_num(found.measured.efficiency[0]).argmax()
        self.is_extrapolated = bool(found.remaining[0, best] > _SEEN)
        self.lags_per_draw = ORDER * self._gap * found.measured.draws_per_step[0, best]
        with np.errstate(divide="ignore"):
            self.best_row = rows[best], 1 / found.measured.draws_per_step[:, best]
        self.doubts = self._drift_doubts(found)
        if _exceeds(found, np.abs, found.growth, _GROWTH):
            self.doubts.append(
                f"The autocorrelation had not settled after {self.steps:,} steps, so some "
                "direction mixes more slowly than the figures show. Raise steps."
            )
        # The blocks suit the top of the curve, and a fit far from there may not have settled.
        is_lost = ~_relevant(found.measured) & (np.abs(found.growth[0] - 1) > _LOST)
        draws = np.where(is_lost, np.nan, found.measured.draws_per_step)
        return found.measured._replace(draws_per_step=draws)

    def mismatch(self, jumped: Measurement) -> float | None:
        """τ + 1 over the jump's figure, if they disagree. The rows are rising step sizes.

        The jump must be right at its own peak, and must hide nothing faster at smaller steps.
        Larger steps are left out, since a resonance that turns x into −x has a small τ too.
        """
        shares = np.nan_to_num(jumped.efficiency[0])
        if not shares.any():
            return None
        best = first_peak(shares)
        first = np.argmax(shares >= _CHECKED * shares[best])
        chosen = np.unique(np.linspace(first, best, _CHECKED_ROWS).round().astype(int))
        jumped = Measurement(jumped.rows[chosen], *(values[:, chosen] for values in jumped[1:]))
        self._follow(jumped)
        self._gap = self._wanted_gap(jumped)
        allowance = _HALF_A_STEP * jumped.draws_per_step[0]
        for boost in 1, _SECOND_LOOK:
            effort_for = functools.partial(self._pilot_effort, boost=boost)
            found = self._settle(jumped.rows, effort_for, self.experiment.seeds[1])
            self.doubts = self._drift_doubts(found)
            self.is_extrapolated = bool(found.remaining[0, -1] > _SEEN)
            if _exceeds(found, np.negative, found.over_jump + allowance, _FASTER):
                return float(found.over_jump[0, _relevant(found.measured)].min())
            ratio = float(found.over_jump[0, -1])
            excess = Estimate.jackknife(found.over_jump[:, -1] - 1 - allowance[-1])
            if excess.low > _SLOWER:
                return ratio
            if not excess.value > _SLOWER / 2:
                return None
            self._gap *= 2
        return ratio if excess.value > _SLOWER and excess.low > 0 else None

    def shortfall(self, lags_per_draw: float) -> Estimate:
        """By what factor τ exceeds a fit that sees only this share of it, in the best row."""
        row, time = self.best_row
        gap = max(round(lags_per_draw * time[0] / ORDER), 1)
        effort = self._effort(gap, 1, _FULL_WORK / 8, _FULL_READINGS, self.proposals, _width(gap))
        short = correlate(self.experiment, row[None], effort, self.experiment.seeds[1])
        draws = short.measured.draws_per_step[:, 0]
        return Estimate.jackknife(time).times(Estimate.jackknife(draws), len(time) - 2)

    def _settle(
        self, rows: np.ndarray, effort_for: Callable[[int, int], Effort], seed: np.ndarray
    ) -> Correlation:
        """Run with blocks so long that the fit spans the correlation, if the work allows that."""
        effort, least = effort_for(self._gap, len(rows)), 1
        for _ in range(_ROUNDS):
            found = correlate(self.experiment, rows, effort, seed)
            self._follow(found.measured)
            self._gap, self.steps = effort.gap, effort.steps
            self.chains = min(effort.chains, self.experiment.chains)
            if _exceeds(found, np.abs, found.growth, _GROWTH):
                least = 2 * effort.gap
            if _exceeds(found, np.abs, found.drift, self._drift):
                self._burn_in = min(4 * self._burn_in, 16 * BURN_IN)
            better = effort_for(max(self._wanted_gap(found.measured), least), len(rows))
            is_apt = effort.gap / 3 <= better.gap <= 1.5 * effort.gap
            if is_apt and better.burn_in < 2 * effort.burn_in:
                break
            effort = better
        return found

    def _follow(self, measured: Measurement) -> None:
        self._gradients = float(np.fmax(measured.gradients_per_step[0], 1).mean())

    def _wanted_gap(self, measured: Measurement) -> int:
        draws = measured.draws_per_step[0, _relevant(measured)]
        return math.ceil(1 / (ORDER * np.median(draws))) if draws.size else 1

    def _pilot_effort(self, gap: int, rows: int, boost: int = 1) -> Effort:
        # With few features to pool, the precision must come from longer runs.
        work = _PILOT_WORK * (16 if round(self._features) < _FEW_FEATURES else 1)
        return self._effort(gap, rows, boost * work, boost * _PILOT_READINGS, 0, SKETCH_WIDTH)

    def _full_effort(self, gap: int, rows: int) -> Effort:
        if self.given_steps is None:
            return self._effort(
                gap, rows, _FULL_WORK, _FULL_READINGS, self.proposals // 2, _width(gap)
            )
        gap = min(gap, max(self.given_steps // BLOCKS, 1))
        rounds = math.ceil(self.given_steps / (BLOCKS * gap))
        return Effort(
            gap, self.experiment.chains, rounds, max(self._burn_in, ORDER * gap), _width(gap)
        )

    def _effort(
        self, gap: int, rows: int, work: float, readings: int, proposals: int, width: int
    ) -> Effort:
        """The run that comes nearest to this gap and precision within the work."""
        experiment, features = self.experiment, min(self._features, width)
        cost = BLOCKS * rows * self._gradients * experiment.walkers
        blocks = work / (cost * (experiment.dimension + _UPKEEP))
        fewest = max(min(_LEAST_CHAINS, experiment.chains), _LEAST_READINGS / features)
        gap = int(np.clip(blocks / fewest, 1, gap))
        # Each series costs the host some time, however few features it has.
        series = max(
            min(readings / features, _MOST_SERIES), proposals / (BLOCKS * gap * experiment.walkers)
        )
        series = max(min(series, blocks / gap), _LEAST_CHAINS)
        rounds = math.ceil(series / np.clip(experiment.chains, _LEAST_CHAINS, MOST_IN_A_GROUP))
        return Effort(
            gap, math.ceil(series / rounds), rounds, max(self._burn_in, ORDER * gap), width
        )

    def _drift_doubts(self, found: Correlation) -> list[str]:
        if not _exceeds(found, np.abs, found.drift, self._drift):
            return []
        drifts = found.drift[0, _relevant(found.measured)]
        return [
            f"The variance moved to {drifts[np.abs(drifts - 1).argmax()]:.2f} times the target's, "
            "so the kernel does not keep the target. Test it with mj.testing.check_invariance."
        ]


def _width(gap: int) -> int:
    return SKETCH_WIDTH if gap < _LONG_GAP else _WIDE_SKETCH


def _relevant(measured: Measurement) -> np.ndarray:
    efficiency = np.nan_to_num(measured.efficiency[0])
    return (efficiency > 0) & (efficiency >= _RELEVANT * efficiency.max())


def _exceeds(
    found: Correlation, side: Callable[[np.ndarray], np.ndarray], ratio: np.ndarray, slack: float
) -> bool:
    """Whether a ratio is off 1 by more than the slack and its noise, in a row near the best."""
    ratios = Estimate.jackknife(ratio[:, _relevant(found.measured)])
    # The interval's margin, doubled, is about four standard errors.
    return bool(np.any(side(ratios.value - 1) > slack + 2 * (ratios.high - ratios.value)))
