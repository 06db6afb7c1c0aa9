"""Diagnostics of a batch of scalar quantities, which share one sort of their draws."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mcmcjax.core.arrays import Array, is_traced, namespace, when
from mcmcjax.core.data import as_array
from mcmcjax.core.machine import map_over_cores
from mcmcjax.diagnostics import estimators
from mcmcjax.diagnostics.superchains import Superchains, are_coupled

MIN_DRAWS, SHORT_CHAIN = 4, 100
TAIL_SHARES = (0.05, 0.95)
_VALUES_PER_BATCH = 1 << 16  # small enough to stay in the processor's cache


class Quantities:
    """Draws with axes (quantity, chain, draw).

    With `short_chains`, effective sample sizes come from the spread of the chains' means. If the
    chains are `coupled`, they are at most what the series of the mean over all chains shows.
    """

    def __init__(self, series: Array, short_chains: bool = False, coupled: bool = False) -> None:
        self.series, self._xp = series, namespace(series)
        self._short_chains, self._coupled = short_chains, coupled
        self._is_split = series.shape[-1] >= MIN_DRAWS and not short_chains
        self._pieces = estimators.split(series) if self._is_split else series

    def quantiles(self, shares: tuple[float, ...]) -> Array:
        """The quantiles, with axes (share, quantity)."""
        ordered = self._sorted[1]
        if ordered.size != self.series.size:
            ordered = self._xp.sort(self.series.reshape(len(ordered), -1))
        place = np.multiply(shares, ordered.shape[1] - 1)
        below, above = (ordered[:, rounded(place).astype(int)] for rounded in (np.floor, np.ceil))
        return (below + (above - below) * (place % 1)).T

    def rhat(self) -> Array:
        if not self._is_split:
            return self._xp.full(len(self.series), np.nan)
        return self._worse_rhat(estimators.rhat)

    def nested_rhat(self, superchains: Any) -> Array:
        labels = np.asarray(Superchains.of(superchains, self.series.shape[1]).labels)
        labels = labels.repeat(2 if self._is_split else 1)
        return self._worse_rhat(lambda scores: estimators.nested_rhat(scores, labels))

    def ess_bulk(self) -> Array:
        return self._ess(self._scores)

    def ess_tail(self) -> Array:
        # With few distinct values, every draw may lie below a quantile; the others then decide.
        low, high = (
            self._ess(1.0 * (self._pieces <= quantile[:, None, None]))
            for quantile in self.quantiles(TAIL_SHARES)
        )
        tail = self._xp.fmin(low, high)
        is_unknown = self._xp.isnan(tail)
        return when(
            is_unknown.any(), lambda: self._xp.where(is_unknown, self.ess_bulk(), tail), tail
        )

    def convergence(self, superchains: Any) -> list[Array]:
        """The bulk ESS, the tail ESS and R-hat, which is nested if there are superchains."""
        rhat = (
            self.rhat() if superchains is None or self._coupled else self.nested_rhat(superchains)
        )
        return [self.ess_bulk(), self.ess_tail(), rhat]

    def sd(self) -> Array:
        size = self.series[0].size
        return self.series.std((1, 2)) * self._xp.sqrt(np.divide(size, size - 1))

    def mcse(self) -> Array:
        return self.sd() / self._xp.sqrt(self._ess(self._pieces))

    def _ess(self, values: Array) -> Array:
        if not (self._is_split or self._short_chains):
            return self._xp.full(len(values), np.nan)
        estimate = estimators.ess_between_chains if self._short_chains else estimators.ess
        size = estimate(values)
        if self._coupled:
            size = self._xp.fmin(size, estimators.ess_of_ensemble(values))
        return self._xp.where(self.is_finite & ~self._frozen, size, np.nan)

    def _worse_rhat(self, estimate: Callable[[Array], Array]) -> Array:
        bulk = estimate(self._scores)
        worse = self._xp.where(
            self._frozen, np.inf, self._xp.fmax(bulk, estimate(self._folded_scores))
        )
        ordered = self._sorted[1]
        return self._xp.where(self.is_finite & (ordered[:, 0] < ordered[:, -1]), worse, np.nan)

    @cached_property
    def is_finite(self) -> Array:
        return self._xp.isfinite(self.series).all((1, 2))

    @cached_property
    def _frozen(self) -> Array:
        """Whether no chain moved, or one never did while the others moved too often for chance."""
        _, chains, draws = self.series.shape
        moves = self._xp.count_nonzero(self.series[..., 1:] != self.series[..., :-1], axis=-1)
        incredible = moves.mean(1) > 30 + 2 * math.log(chains)
        return (moves.min(1) == 0) & (incredible | ((moves.max(1) == 0) & (draws > 1)))

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        """Flat indices that sort each quantity's draws, and the sorted draws."""
        order = _flat_argsort(self._pieces.reshape(len(self.series), -1))
        return order, self._pieces.take(order)

    @cached_property
    def _scores(self) -> Array:
        return self._scatter_scores(*self._sorted)

    @cached_property
    def _folded_scores(self) -> Array:
        order, ordered = self._sorted
        size = ordered.shape[1]
        median = (ordered[:, (size - 1) // 2] + ordered[:, size // 2]) / 2
        distance = self._xp.abs(ordered - median[:, None])
        # Two sorted runs, which a stable sort merges in linear time.
        merge = _flat_argsort(distance, stable=True)
        return self._scatter_scores(order.take(merge), distance.take(merge))

    def _scatter_scores(self, order: Array, ordered: Array) -> Array:
        scores, values = self._xp.empty(order.size), estimators.normal_scores(ordered)
        if isinstance(scores, jax.Array):
            scores = scores.at[order].set(values)
        else:
            scores[order] = values
        return scores.reshape(self._pieces.shape)


def _flat_argsort(rows: Array, stable: bool = False) -> Array:
    return rows.argsort(stable=stable) + rows.shape[1] * np.arange(len(rows))[:, None]


def as_draws(draws: Any) -> Array:
    """The draws with axes (chain, draw, ...), as a NumPy array unless they are traced."""
    array = as_array(draws)
    array = jax.lax.stop_gradient(array) if is_traced(array) else np.asarray(array)
    if array.ndim < 2 or 0 in array.shape[:2]:
        raise ValueError(
            f"Draws must have axes (chain, draw, ...), got shape {array.shape}. "
            "For a single chain, pass draws[None]."
        )
    return array


def each_quantity(
    statistic: Callable[[Quantities], Any], draws: Any, superchains: Any = None
) -> Any:
    """A statistic of each entry of draws (chain, draw, *shape), with axes (..., *shape)."""
    array = as_draws(draws)
    chains, length, *shape = array.shape
    coupled = are_coupled(superchains)
    # Short chains show too few lags, so their ESS comes from the spread of their means.
    short_chains = superchains is not None and not coupled and length < SHORT_CHAIN
    columns = array.reshape(chains, length, math.prod(shape))
    if not columns.size:
        return np.empty(shape)
    if isinstance(columns, jax.Array):
        batch = Quantities(columns.transpose(2, 0, 1).astype(float), short_chains, coupled)
        traced = jax.numpy.asarray(statistic(batch))
        return traced.reshape((*traced.shape[:-1], *shape))
    width = max(1, _VALUES_PER_BATCH // (chains * length))

    def of_batch(start: int) -> np.ndarray:
        series = np.ascontiguousarray(np.moveaxis(columns[..., start : start + width], 2, 0), float)
        with np.errstate(all="ignore"):
            return np.asarray(statistic(Quantities(series, short_chains, coupled)))

    values = np.concatenate(map_over_cores(of_batch, range(0, columns.shape[2], width)), -1)
    return values.reshape((*values.shape[:-1], *shape))[()]
