"""A window of the warm-up, as adapters see it."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from mcmcjax.core.arrays import (
    LARGEST,
    SMALLEST,
    Array,
    PyTree,
    Scalar,
    as_columns,
    evenly_spaced,
    namespace,
)
from mcmcjax.core.layout import Layout

_CHAINS_FOR_A_FIT = 1024


class Phase(enum.IntEnum):
    """The stages of a run, in order."""

    BURN_IN = 0  # chains look for the mass, each with a step size of its own
    TUNE = 1  # everything is learned, pooled over chains
    SETTLE = 2  # only the step size still moves
    SAMPLE = 3


class Window(NamedTuple):
    """Recorded transitions, with axes (row, chain, ...)."""

    states: Any
    infos: Any
    filled: Array  # which rows hold a transition. They come first
    weights: Array  # 1 where a row is filled and its chain is fit to learn from, else 0
    burning_in: Array
    draws_per_row: Scalar  # about how many independent draws one row of one chain is worth
    evaluate: Callable[[PyTree], Any] | None = None  # from any positions to their states

    @classmethod
    def of(cls, states: Any, infos: Any, filled: Array, burning_in: Array, worth: Scalar) -> Self:
        """The window over the `filled` rows, without the chains that lie far below the rest."""
        xp = namespace(infos, filled)
        weights = filled[:, None] * xp.ones_like(infos.acceptance_rate)
        window = cls(states, infos, filled, weights, burning_in, worth)
        if not hasattr(states, "log_density"):
            return window
        level, dimension = window.levels(), Layout.of(states.position, batch_axes=2).size
        is_typical = level >= xp.median(level) - typical_drop(dimension)
        return window._replace(weights=weights * is_typical)

    def over_time(self, values: Array) -> Array:
        """Each chain's mean over the rows, whatever its weight."""
        return _weighted_mean(values, self.filled.astype(values.dtype), 0)

    def levels(self) -> Array:
        """Each chain's mean log density, or mean `level` if its states have one."""
        levels = getattr(self.states, "level", self.states.log_density)
        return namespace(levels).fmax(self.over_time(levels), -LARGEST)

    def part(self, states: Any, infos: Any) -> Self:
        """The same transitions, as one part of a composite kernel saw them."""
        return self._replace(states=states, infos=infos, evaluate=None)

    def of_some_chains(self) -> Self:
        """Enough of the chains to fit a shape to, so that thousands cost no more."""
        rows = self.states, self.infos, self.weights
        states, infos, weights = evenly_spaced(rows, _CHAINS_FOR_A_FIT, axis=1)
        return self._replace(states=states, infos=infos, weights=weights)

    @property
    def independent_draws(self) -> Array:
        return self.weights.sum() * self.draws_per_row

    def mean(self, values: Array) -> Array:
        """The weighted mean over rows and chains."""
        return _weighted_mean(values, self.weights, (0, 1))

    def tamed_weights(self, vectors: Array) -> Array:
        """The weights, lowered where a vector is long enough to outweigh many others."""
        xp = namespace(vectors, self.weights)
        length = (vectors**2).sum(-1)
        typical, limit = quantile_of_positive(length, 0.5), xp.where(self.burning_in, 3.0, 30.0)
        return xp.minimum(self.weights, limit * typical / xp.maximum(length, typical))

    def centred(self, values: Array) -> Array:
        """Vectors less their mean, and zero where they have no weight.

        During burn-in each chain has its own mean, since the chains may yet be far apart.
        """
        xp = namespace(values, self.weights)
        own = _weighted_mean(values, self.weights, 0)
        pooled = _weighted_mean(own, self.weights.sum(0), 0)
        centre = xp.where(self.burning_in, own, pooled)
        return xp.where(self.weights[..., None] > 0, values - centre, 0.0)


def typical_drop(dimension: int) -> float:
    """How far below its usual level the log density of a chain in equilibrium may well fall."""
    return 5 + 5 * (dimension / 2) ** 0.5


def quantile_of_positive(values: Array, share: float) -> Array:
    """A quantile of the entries above zero, or a tiny number if there are none."""
    xp = namespace(values)
    descending = xp.sort(values.ravel())[::-1]
    return xp.maximum(descending[((values > 0).sum() * (1 - share)).astype(int)], SMALLEST)


def _weighted_mean(values: Array, weights: Array, axis: Any) -> Array:
    xp = namespace(values, weights)
    weights = as_columns(weights, values)
    total = xp.where(weights > 0, values * weights, 0.0).sum(axis)
    return total / xp.maximum(weights.sum(axis), 1.0)
