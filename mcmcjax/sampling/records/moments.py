"""Running sums in place of the draws, in memory that does not grow with their number."""

import copy
from typing import Any, Self

import numpy as np

from mcmcjax.core.arrays import PyTree
from mcmcjax.core.layout import Layout
from mcmcjax.core.resumable import Resumable
from mcmcjax.diagnostics.power_sums import power_sums

_BATCHES = 128  # over all chains, at least: their spread gives the ESS to about a tenth


class Moments(Resumable):
    """Sums of y and y² over consecutive batches of each chain, and of y to y⁴ over everything.

    y is a quantity less its first mean, in float64, so that no digits are lost far from zero.
    """

    saved = ("length", "_shift", "_powers", "_full", "_open", "_batch_length")
    bytes_per_draw = 0

    def __init__(self, layout: Layout, chains: int) -> None:
        self._layout, self._chains, self.length = layout, chains, 0
        self._shift, self._powers = np.zeros(layout.size), np.zeros((4, layout.size))
        self._full: tuple[np.ndarray, ...] = ()
        self._open, self._batch_length = np.zeros((2, chains, layout.size)), 1

    @classmethod
    def of_rows(cls, layout: Layout, rows: np.ndarray, clipped: bool) -> Self:
        """The moments of flat rows (draw, chain, quantity), with their far tails pulled in or not.

        Once they are clipped, as with ranks, no outlier can hide that chains differ.
        """
        draws, chains, _ = rows.shape
        moments = cls(layout, chains)
        picks = np.random.default_rng(0).integers((draws, chains), size=(256, 2))
        low, middle, high = np.sort(rows[*picks.T].astype(float), 0)[[2, 128, -3]]
        moments._shift, reach = middle, 1.5 * np.maximum(high - middle, middle - low)
        reach = np.where(reach > 0, reach, np.inf) if clipped else None
        moments._batch_length = length = max(draws // max(2 * _BATCHES // chains, 2), 1)
        for start in range(0, draws, length):
            moments._take_in(rows[start : start + length], reach)
            if start + length <= draws:
                moments._full = (*moments._full, moments._open)
                moments._open = np.zeros_like(moments._open)
        return moments

    def moments(self, clipped: bool) -> Self:
        return self

    def fork(self) -> Self:
        return copy.copy(self)

    def reserve(self, length: int) -> None:
        """Sums need no more room."""

    def release(self) -> None:
        """There is no copy to drop."""

    def add(self, values: PyTree, stats: Any) -> None:
        """Take in rows with axes (draw, chain, ...)."""
        rows = np.asarray(self._layout.ravel(values))
        if not self.length:
            self._shift = np.median(rows[0].astype(float), 0)
        while len(rows):
            room = self._batch_length - self.length % self._batch_length
            taken, rows = rows[:room], rows[room:]
            self._take_in(taken)
            if len(taken) == room:
                self._close_batch()

    def _take_in(self, rows: np.ndarray, reach: np.ndarray | None = None) -> None:
        sums = power_sums(rows, self._shift, reach)
        self._powers = self._powers + sums.sum(1)
        self._open, self.length = self._open + sums[:2], self.length + len(rows)

    def _close_batch(self) -> None:
        self._full, self._open = (*self._full, self._open), np.zeros_like(self._open)
        if len(self._full) == 2 * max(_BATCHES // self._chains, 2):
            self._full = tuple(map(np.add, self._full[::2], self._full[1::2]))
            self._batch_length *= 2

    def varying(self) -> np.ndarray:
        return np.flatnonzero(self._powers[1] != 0)

    def is_finite(self, chosen: np.ndarray) -> np.ndarray:
        return np.isfinite(self._powers[0, chosen])

    def halves(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and sd in each half of each chain, with axes (chain, half, quantity)."""
        sums, counts = self._in_parts(2, chosen)
        mean, square = np.moveaxis(sums / counts[:, None, None, None], 0, 2)
        return mean + self._shift[chosen], np.sqrt(np.maximum(square - mean**2, 0))

    def convergence(self, chosen: np.ndarray, superchains: Any) -> np.ndarray:
        """Rows of the ESS of x, the ESS of (x − mean)², and the worse R-hat of the two."""
        size = self.length * self._chains
        m1, m2, m3, m4 = self._powers[:, chosen] / size
        variance = m2 - m1**2
        of_square = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4 - variance**2
        # The square of a fair coin is constant.
        total = np.stack([variance, np.where(of_square > 1e-9 * variance**2, of_square, np.nan)])

        def between(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
            """The sum of squares between units with axes (unit, power, quantity)."""
            y, square = np.moveaxis(sums / counts[:, None, None], 1, 0)
            deviations = np.stack([y - m1, square - 2 * m1 * y + m1**2 - variance])
            return np.einsum("u,puq->pq", counts, deviations**2)

        sums, counts = self._units(max(_BATCHES * 2 // self._chains, 1), chosen)
        ess = size * total * (len(counts) - 1) / between(sums, counts)
        sums, counts = self._units(2 if superchains is None else 1, chosen)
        if superchains is not None:
            members = 1.0 * (np.arange(superchains.max() + 1)[:, None] == superchains)
            sums, counts = np.tensordot(members, sums, 1), members @ counts
        spread = between(sums, counts) / size
        # Rounding can take the variance within frozen chains below zero.
        within = np.maximum(total - spread, 0.0)
        rhat = np.sqrt(1 + spread * len(counts) / np.float64(len(counts) - 1) / within)
        return np.array([ess[0], np.where(np.isnan(ess[1]), ess[0], ess[1]), np.fmax(*rhat)])

    def table(self, superchains: Any) -> np.ndarray:
        """The columns of the summary, one in each row. Quantiles are unknown."""
        size = self.length * self._chains
        with np.errstate(all="ignore"):
            m1, m2 = self._powers[:2] / size
            sd = np.sqrt(np.maximum(m2 - m1**2, 0) * size / np.float64(size - 1))
            scores = self.convergence(np.arange(len(sd)), superchains)
            unknown = np.full((3, len(sd)), np.nan)
            return np.array([m1 + self._shift, sd, *unknown, sd / np.sqrt(scores[0]), *scores])

    def _in_parts(self, most: int, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sums (part, power, chain, quantity) and lengths of consecutive parts of the chains."""
        parts = np.array_split(np.arange(len(self._full)), min(most, len(self._full)))
        sums = np.array([sum(self._full[i][..., chosen] for i in part) for part in parts])
        counts = np.array([len(part) * self._batch_length for part in parts])
        sums[-1] += self._open[..., chosen]
        counts[-1] += self.length % self._batch_length
        return sums, counts

    def _units(self, most: int, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each part of each chain as a unit, with axes (unit, power, quantity)."""
        sums, counts = self._in_parts(most, chosen)
        return sums.swapaxes(1, 2).reshape(-1, 2, len(chosen)), counts.repeat(self._chains)
