"""Running sums in place of the draws, in memory that does not grow with their number."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.core.arrays import Array, PyTree, namespace, reduce_by
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import fetch
from mcmcjax.diagnostics.power_sums import power_sums
from mcmcjax.diagnostics.superchains import Superchains, independent

_BATCHES = 128  # over all chains, at least: their spread gives the ESS to about a tenth
_PARTS_IF_COUPLED = 4


class Sums(NamedTuple):
    """y is a quantity less its `shift`, in float64, so that no digits are lost far from zero."""

    shift: Array
    powers: Array  # the sums of y to y⁴ over all chains and draws
    # For each batch of consecutive draws, the sums of y and y² with axes (power, chain, quantity).
    batches: tuple[Array, ...]


def _directly(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class Moments:
    """Sums, and the diagnostics that they allow. `call` computes where the sums are held."""

    bytes_per_draw = 0

    def __init__(self, size: int, chains: int, call: Callable[..., Any] = _directly) -> None:
        self._call, self._chains, self.length, self.batch_length = call, chains, 0, 1
        self._empty = np.zeros((2, chains, size))
        batches = (self._empty,) * 2 * max(_BATCHES // chains, 2)
        self.sums = Sums(np.zeros(size), np.zeros((4, size)), batches)

    @classmethod
    def of_rows(cls, rows: np.ndarray, clipped: bool) -> Self:
        """The moments of flat rows (draw, chain, quantity), with their far tails pulled in or not.

        Clipping does the work of ranks: it keeps an outlier from hiding that chains differ.
        """
        draws, chains, size = rows.shape
        picks = np.random.default_rng(0).integers((draws, chains), size=(256, 2))
        low, middle, high = np.sort(rows[*picks.T].astype(float), 0)[[2, 128, -3]]
        reach = 1.5 * np.maximum(high - middle, middle - low)
        reach = np.where(reach > 0, reach, np.inf) if clipped else None
        moments, length = cls(size, chains), max(draws // max(_BATCHES // chains, 2), 1)
        sums = [power_sums(rows[i : i + length], middle, reach) for i in range(0, draws, length)]
        moments.sums = Sums(middle, np.sum([s.sum(1) for s in sums], 0), tuple(s[:2] for s in sums))
        moments.length, moments.batch_length = draws, length
        return moments

    def moments(self, clipped: bool) -> Self:
        return self

    def fork(self) -> Self:
        return copy.copy(self)

    def reserve(self, length: int) -> None:
        """Sums need no more room."""

    def release(self) -> None:
        """There is no copy to drop."""

    def add(self, values: PyTree, count: int) -> None:
        """Take in the first rows of values with axes (draw, chain, ...)."""
        (shift, powers, batches), done = self.sums, 0
        while done < count:
            index, filled = divmod(self.length, self.batch_length)
            end = min(done + self.batch_length - filled, count)
            shift, powers, batch = self._call(
                _add, shift, powers, batches[index], values, done, end, not self.length
            )
            batches = (*batches[:index], batch, *batches[index + 1 :])
            self.length, done = self.length + end - done, end
            if self.length == len(batches) * self.batch_length:
                batches = (*self._call(_add_pairs, batches), *[self._empty] * (len(batches) // 2))
                self.batch_length *= 2
        self.sums = Sums(shift, powers, batches)

    def varying(self) -> np.ndarray:
        return np.flatnonzero(fetch(self.sums.powers)[1] != 0)

    def is_finite(self, chosen: np.ndarray) -> np.ndarray:
        return np.isfinite(fetch(self.sums.powers)[0, chosen])

    def halves(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and sd in each half of each chain, with axes (chain, half, quantity)."""
        return fetch(self._call(_halves, self.sums, *self._parts(2), chosen))

    def variance_of_sd(self) -> np.ndarray:
        """The squared relative error of each quantity's standard deviation."""
        return fetch(self._call(_variance_of_sd, self.sums, *self._parts(2)))

    def convergence(self, chosen: np.ndarray, superchains: Superchains | None) -> np.ndarray:
        """Rows of the ESS of x, the ESS of (x − mean)², and the worse R-hat of the two."""
        least = _PARTS_IF_COUPLED if superchains is not independent(superchains) else 1
        for_ess = self._parts(max(2 * _BATCHES // self._chains, least))
        for_rhat = self._parts(2 if independent(superchains) is None else 1)
        return fetch(self._call(_convergence, self.sums, for_ess, for_rhat, superchains))[:, chosen]

    def table(self, superchains: Superchains | None) -> np.ndarray:
        """The columns of the summary, one in each row. Quantiles are unknown."""
        size, (shift, powers) = self.length * self._chains, fetch(self.sums[:2])
        with np.errstate(all="ignore"):
            m1, m2 = powers[:2] / size
            sd = np.sqrt(np.maximum(m2 - m1**2, 0) * size / np.float64(size - 1))
            scores = self.convergence(np.arange(len(sd)), superchains)
            unknown = np.full((3, len(sd)), np.nan)
            return np.array([m1 + shift, sd, *unknown, sd / np.sqrt(scores[0]), *scores])

    def _parts(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Which batches make up each of some consecutive parts of a chain, and their lengths."""
        batch, full = np.arange(len(self.sums.batches)), max(self.length // self.batch_length, 1)
        count = min(count, len(batch))
        members = (
            np.minimum(batch, full - 1) * min(count, full) // full == np.arange(count)[:, None]
        )
        lengths = np.clip(self.length - batch * self.batch_length, 0, self.batch_length)
        return 1.0 * members, 1.0 * members @ lengths


def _add(
    shift: Array, powers: Array, batch: Array, values: PyTree, start: Any, end: Any, is_first: Any
) -> tuple[Array, Array, Array]:
    rows = Layout.of(values, batch_axes=2).ravel(values)
    xp = namespace(rows)
    shift = xp.where(is_first, rows[0, 0].astype(float), shift)
    if xp is np:
        sums = power_sums(rows[start:end], shift, None)  # type: ignore[arg-type]
    else:
        row = xp.arange(len(rows))[:, None, None]
        y = xp.where((start <= row) & (row < end), rows - shift, 0.0)
        sums = xp.stack([(y**power).sum(0) for power in range(1, 5)])
    return shift, powers + sums.sum(1), batch + sums[:2]


def _add_pairs(batches: tuple[Array, ...]) -> list[Array]:
    return [a + b for a, b in zip(batches[::2], batches[1::2], strict=True)]


def _in_parts(sums: Sums, members: Array) -> Array:
    """Sums with axes (power, chain, part, quantity)."""
    xp = namespace(sums)
    return xp.moveaxis(xp.tensordot(members, xp.stack(sums.batches), 1), 0, 2)


def _halves(sums: Sums, members: Array, lengths: Array, chosen: Any) -> tuple[Array, Array]:
    mean, square = _in_parts(sums, members)[..., chosen] / lengths[:, None]
    xp = namespace(mean)
    return mean + sums.shift[chosen], xp.sqrt(xp.maximum(square - mean**2, 0))


def _variance_of_sd(sums: Sums, members: Array, lengths: Array) -> Array:
    means, sds = _halves(sums, members, lengths, slice(None))
    squares = sds**2 + (means - means.mean((0, 1))) ** 2
    return squares.var((0, 1)) / squares.mean((0, 1)) ** 2 / (4 * len(squares) * len(lengths))


def _convergence(sums: Sums, for_ess: Any, for_rhat: Any, superchains: Superchains | None) -> Array:
    xp, chains = namespace(sums), sums.batches[0].shape[1]
    size = for_ess[1].sum() * chains
    m1, m2, m3, m4 = sums.powers / size
    variance = m2 - m1**2
    of_square = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4 - variance**2
    # For a symmetric quantity with two values, (x − mean)² is constant and has no ESS.
    total = xp.stack([variance, xp.where(of_square > 1e-9 * variance**2, of_square, np.nan)])

    def between(parts: tuple[Array, Array], groups: Superchains | None) -> tuple[Array, Array]:
        """The sum of squares between the parts of chains or of groups, and their count."""
        members, lengths = parts
        (y, square), counts = _in_parts(sums, members), xp.tile(lengths[:, None], (chains, 1, 1))
        if groups is not None:
            y, square, counts = (
                reduce_by("add", groups.labels, v, groups.count) for v in (y, square, counts)
            )
        y, square = y / xp.maximum(counts, 1), square / xp.maximum(counts, 1)
        deviations = xp.stack([y - m1, square - 2 * m1 * y + m1**2 - variance])
        return (counts * deviations**2).sum((1, 2)), (counts > 0).sum()

    squares, units = between(for_ess, None)
    ess = size * total * (units - 1) / squares
    if superchains is not None and superchains.count == 1:
        squares, units = between(for_ess, superchains)
        ess = xp.where(units > 1, xp.minimum(ess, size * total * (units - 1) / squares), ess)
    squares, units = between(for_rhat, independent(superchains))
    # Rounding can take the variance within frozen chains below zero.
    within = xp.maximum(total - squares / size, 0.0)
    rhat = xp.sqrt(1 + squares / size * units / (units - 1) / within)
    return xp.stack([ess[0], xp.where(xp.isnan(ess[1]), ess[0], ess[1]), xp.fmax(*rhat)])
