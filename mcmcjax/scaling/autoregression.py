"""The integrated autocorrelation time τ, from an autoregression on the means of blocks of steps.

Block means lose nothing of τ, whatever the length of a block. An autoregression follows a decay, an
oscillation or a mixture of them, and continues it beyond the lags that the run covers. It is fitted
forwards and backwards at once, which keeps it precise where the correlation has hardly fallen.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from mcmcjax.scaling.experiment import Experiment
from mcmcjax.scaling.jump import by_jump, total_variance
from mcmcjax.scaling.measurement import Measurement, replicates
from mcmcjax.scaling.sweep import BLOCKS, SKETCH_WIDTH, Group, Totals, sweep

ORDER = 8
_LONGER_ORDER = 2 * ORDER


class Effort(NamedTuple):
    """A run of `rounds` series, each with blocks of `gap` steps, in a sketch of some `width`."""

    gap: int
    chains: int
    rounds: int
    burn_in: int
    width: int = SKETCH_WIDTH

    @property
    def steps(self) -> int:
        return self.rounds * BLOCKS * self.gap


class Correlation(NamedTuple):
    """Arrays with axes (replicate, row).

    measured: with 1/τ draws for each step.
    over_jump: τ + 1 over the steps to a draw by the squared jump.
    growth: the τ of a fit to twice as many lags, over τ.
    remaining: the correlation at the last lag of the fit.
    drift: the variance over the run, as a multiple of that in equilibrium.
    """

    measured: Measurement
    over_jump: np.ndarray
    growth: np.ndarray
    remaining: np.ndarray
    drift: np.ndarray


def correlate(
    experiment: Experiment, rows: np.ndarray, effort: Effort, seed: np.ndarray
) -> Correlation:
    """Run the chains, and fit their correlation in each row."""

    def work(group: Group) -> tuple[Totals, np.ndarray, np.ndarray, np.ndarray]:
        group.burn_in(effort.burn_in)
        sums: list[Any] = [0.0] * 4
        # A product of narrow matrices is slow, so the series of a few features go side by side.
        together = max(SKETCH_WIDTH // experiment.features, 1)
        for rounds in itertools.batched(range(effort.rounds), together, strict=False):
            totals, squares, means = zip(*(group.record(effort.gap) for _ in rounds), strict=True)
            wide = np.concatenate(means, -1)
            parts = (
                np.sum(totals, (0, -1)),
                wide @ wide.mT,
                np.sum(means, (0, 3)),
                np.sum(squares, (0, 3)),
            )
            sums = list(map(np.add, sums, parts))
        products, count = _windows(sums[1], _LONGER_ORDER) / effort.rounds, effort.rounds * BLOCKS
        return Totals(*sums[0]), products, sums[2] / count, sums[3] / count

    totals, products, means, squares = sweep(
        experiment, rows, seed, work, effort.chains, effort.width
    )
    jumped, chains = by_jump(experiment, rows, totals, effort.steps), means.shape[1]
    with np.errstate(all="ignore"):
        # Products between different chains give the squared mean without a bias.
        own = replicates(np.vecdot(means, means))
        squared_mean = ((replicates(means) ** 2).sum(-1) * chains - own) / (chains - 1)
        variance = replicates(squares) - squared_mean
        covariance = replicates(products) - squared_mean[..., None, None]
        shorter = _windows(covariance, ORDER)
        time, longer = (
            effort.gap * _long_run_variance(c) / variance for c in (shorter, covariance)
        )
        by_own_jump = 4 * variance * effort.steps / replicates(totals.squared_jump)
        remaining = shorter[..., 0, -1] / variance
        # As far as τ is extrapolated, it shares the noise of the run's own variance and jumps.
        sharpened = time / (by_own_jump * jumped.draws_per_step) ** np.clip(remaining[0], 0, 1)
        moves = (jumped.draws_per_step > 0) & (sharpened > 0)
        return Correlation(
            jumped._replace(draws_per_step=np.where(moves, 1 / sharpened, 0.0)),
            (time + 1) / by_own_jump,
            longer / time,
            remaining,
            variance / total_variance(experiment, chains),
        )


def _windows(products: np.ndarray, order: int) -> np.ndarray:
    """The mean of the square matrices along the diagonal that span `order` lags."""
    firsts = range(products.shape[-1] - order)
    total: Any = sum(products[..., i : i + order + 1, i : i + order + 1] for i in firsts)
    return total / len(firsts)


def _long_run_variance(covariance: np.ndarray) -> np.ndarray:
    """σ²/(1 − Σφ)² of the autoregression of the first variable on the others."""
    identity = np.eye(covariance.shape[-1])
    both_ways = covariance + covariance[..., ::-1, ::-1]
    # The variance is the same at every lag. Its noise would swamp a correlation that falls slowly.
    noise = np.diagonal(both_ways, axis1=-2, axis2=-1)
    noise = noise - noise.mean(-1, keepdims=True)
    both_ways = both_ways - (noise[..., None] + noise[..., None, :]) / 2
    scale = both_ways[..., :1, :1]
    is_sound = np.isfinite(both_ways).all((-2, -1), keepdims=True) & (scale > 0)
    scaled = np.where(is_sound, both_ways / scale, identity) + 1e-13 * identity
    weights = np.linalg.solve(scaled, identity[0])
    return scale[..., 0, 0] / 2 * weights[..., 0] / weights.sum(-1) ** 2
