"""Diagnostics of a batch of scalar quantities, which share one sort of their draws."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from mcmcjax.core.data import as_array
from mcmcjax.core.machine import map_over_cores
from mcmcjax.diagnostics import estimators

MIN_DRAWS = 4
TAIL_SHARES = (0.05, 0.95)
_VALUES_PER_BATCH = 1 << 16  # small enough to stay in the processor's cache


class Quantities:
    """Draws with axes (quantity, chain, draw).

    With `short_chains`, effective sample sizes come from the spread of the chains' means.
    """

    def __init__(self, series: np.ndarray, short_chains: bool = False) -> None:
        self.series = series
        self._short_chains = short_chains
        self._is_split = series.shape[-1] >= MIN_DRAWS and not short_chains
        self._pieces = estimators.split(series) if self._is_split else series

    def quantiles(self, shares: tuple[float, ...]) -> np.ndarray:
        """The quantiles, with axes (share, quantity)."""
        ordered = self._sorted[1]
        if ordered.size != self.series.size:
            ordered = np.sort(self.series.reshape(len(ordered), -1))
        place = np.multiply(shares, ordered.shape[1] - 1)
        below, above = (ordered[:, rounded(place).astype(int)] for rounded in (np.floor, np.ceil))
        return (below + (above - below) * (place % 1)).T

    def rhat(self) -> np.ndarray:
        if not self._is_split:
            return np.full(len(self.series), np.nan)
        return self._worse_rhat(estimators.rhat)

    def nested_rhat(self, superchains: Any) -> np.ndarray:
        labels = superchain_labels(superchains, chains=self.series.shape[1])
        labels = labels.repeat(2 if self._is_split else 1)
        return self._worse_rhat(lambda scores: estimators.nested_rhat(scores, labels))

    def ess_bulk(self) -> np.ndarray:
        return self._ess(self._scores)

    def ess_tail(self) -> np.ndarray:
        # With few distinct values, every draw may lie below a quantile; the others then decide.
        low, high = (
            self._ess(1.0 * (self._pieces <= quantile[:, None, None]))
            for quantile in self.quantiles(TAIL_SHARES)
        )
        tail = np.fmin(low, high)
        return np.where(np.isnan(tail), self.ess_bulk(), tail) if np.isnan(tail).any() else tail

    def sd(self) -> np.ndarray:
        size = self.series[0].size
        return self.series.std((1, 2)) * np.sqrt(np.divide(size, size - 1))

    def mcse(self) -> np.ndarray:
        return self.sd() / np.sqrt(self._ess(self._pieces))

    def _ess(self, values: np.ndarray) -> np.ndarray:
        if not (self._is_split or self._short_chains):
            return np.full(len(values), np.nan)
        estimate = estimators.ess_between_chains if self._short_chains else estimators.ess
        return np.where(self._finite & ~self._frozen, estimate(values), np.nan)

    def _worse_rhat(self, estimate: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        bulk = estimate(self._scores)
        worse = np.where(self._frozen, np.inf, np.fmax(bulk, estimate(self._folded_scores)))
        ordered = self._sorted[1]
        return np.where(self._finite & (ordered[:, 0] < ordered[:, -1]), worse, np.nan)

    @cached_property
    def _finite(self) -> np.ndarray:
        return np.isfinite(self.series).all((1, 2))

    @cached_property
    def _frozen(self) -> np.ndarray:
        """Whether no chain moved, or one stood still for longer than the others make credible."""
        _, chains, draws = self.series.shape
        moves = np.count_nonzero(self.series[..., 1:] != self.series[..., :-1], axis=-1)
        incredible = moves.mean(1) > 30 + 2 * math.log(chains)
        return (moves.min(1) == 0) & (incredible | ((moves.max(1) == 0) & (draws > 1)))

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """Flat indices that sort each quantity's draws, and the sorted draws."""
        order = _flat_argsort(self._pieces.reshape(len(self.series), -1))
        return order, self._pieces.take(order)

    @cached_property
    def _scores(self) -> np.ndarray:
        return self._scatter_scores(*self._sorted)

    @cached_property
    def _folded_scores(self) -> np.ndarray:
        order, ordered = self._sorted
        size = ordered.shape[1]
        median = (ordered[:, (size - 1) // 2] + ordered[:, size // 2]) / 2
        distance = np.abs(ordered - median[:, None])
        # Two sorted runs, which a stable sort merges in linear time.
        merge = _flat_argsort(distance, kind="stable")
        return self._scatter_scores(order.take(merge), distance.take(merge))

    def _scatter_scores(self, order: np.ndarray, ordered: np.ndarray) -> np.ndarray:
        scores = np.empty(order.size)
        scores[order] = estimators.normal_scores(ordered)
        return scores.reshape(self._pieces.shape)


def _flat_argsort(rows: np.ndarray, kind: Any = None) -> np.ndarray:
    return rows.argsort(kind=kind) + rows.shape[1] * np.arange(len(rows))[:, None]


def superchain_labels(superchains: Any, chains: int) -> np.ndarray:
    """A label from 0 up for each chain, given labels or a number of consecutive groups."""
    if np.ndim(superchains) == 0:
        superchains = np.arange(chains) * superchains // chains
    if np.shape(superchains) != (chains,):
        raise ValueError(f"superchains must be a count, or a label for each of {chains} chains.")
    labels = np.unique(superchains, return_inverse=True)[1]
    if labels.max() < 1:
        raise ValueError("Nested R-hat needs at least two superchains.")
    return labels


def as_draws(draws: Any) -> np.ndarray:
    """The draws as a NumPy array with axes (chain, draw, ...)."""
    array = np.asarray(as_array(draws))
    if array.ndim < 2 or 0 in array.shape[:2]:
        raise ValueError(
            f"Draws must have axes (chain, draw, ...), got shape {array.shape}. "
            "For a single chain, pass draws[None]."
        )
    return array


def each_quantity(
    statistic: Callable[[Quantities], Any], draws: Any, short_chains: bool = False
) -> Any:
    """A statistic of each entry of draws (chain, draw, *shape), with axes (..., *shape)."""
    array = as_draws(draws)
    chains, length, *shape = array.shape
    columns = array.reshape(chains, length, math.prod(shape))
    if not columns.size:
        return np.empty(shape)
    width = max(1, _VALUES_PER_BATCH // (chains * length))

    def of_batch(start: int) -> np.ndarray:
        series = np.ascontiguousarray(np.moveaxis(columns[..., start : start + width], 2, 0), float)
        with np.errstate(all="ignore"):
            return np.asarray(statistic(Quantities(series, short_chains)))

    values = np.concatenate(map_over_cores(of_batch, range(0, columns.shape[2], width)), -1)
    return values.reshape((*values.shape[:-1], *shape))[()]
