"""Every draw and its statistics, kept in memory."""

from typing import Any, Self

import jax
import numpy as np

from mcmcjax.core.arrays import PyTree, take
from mcmcjax.core.layout import Layout
from mcmcjax.diagnostics.moments import Moments
from mcmcjax.diagnostics.quantities import Quantities, each_quantity


class Draws:
    """Arrays with axes (chain, draw, ...) and room to grow."""

    def __init__(self, values: PyTree, stats: dict[str, np.ndarray]) -> None:
        self._layout = Layout.of(values, batch_axes=2)
        self._buffers = values, stats
        self.length = jax.tree.leaves(values)[0].shape[1]
        self._columns: np.ndarray | None = None

    @property
    def values(self) -> PyTree:
        return take(self._buffers[0], np.s_[:, : self.length])

    @property
    def stats(self) -> dict[str, np.ndarray]:
        return take(self._buffers[1], np.s_[:, : self.length])

    @property
    def bytes_per_draw(self) -> int:
        """Of all chains, with the flat copy that the diagnostics read."""
        leaves = jax.tree.leaves(self._buffers)
        chains = len(leaves[0])
        own = sum(leaf.itemsize * np.prod(leaf.shape[2:], dtype=int) for leaf in leaves)
        return int(chains * 2 * own)

    def fork(self) -> Self:
        """A copy that can grow without changing this one."""
        return type(self)(self.values, self.stats)

    def reserve(self, length: int) -> None:
        def grown(buffer: np.ndarray) -> np.ndarray:
            if buffer.shape[1] >= length:
                return buffer
            # Draws come row by row, so that is their order in memory.
            larger = np.empty((length, len(buffer), *buffer.shape[2:]), buffer.dtype).swapaxes(0, 1)
            larger[:, : self.length] = buffer[:, : self.length]
            return larger

        self._columns = None
        self._buffers = jax.tree.map(grown, self._buffers)

    def add(self, values: PyTree, stats: dict[str, np.ndarray]) -> None:
        """Append rows with axes (draw, chain, ...), for which there is room."""
        end = self.length + len(jax.tree.leaves(values)[0])
        for buffer, rows in zip(
            *map(jax.tree.leaves, (self._buffers, (values, stats))), strict=True
        ):
            buffer[:, self.length : end] = rows.swapaxes(0, 1)
        self.length, self._columns = end, None

    def varying(self) -> np.ndarray:
        """The indices of the scalar quantities that are not constant."""
        columns = self._chosen(slice(None))
        differs = (columns[:, -1:] != columns[:1, :1]).any((0, 1))
        rest = columns[..., ~differs]
        differs[~differs] = (rest != rest[:1, :1]).any((0, 1))
        return np.flatnonzero(differs)

    def is_finite(self, chosen: np.ndarray) -> np.ndarray:
        return np.array([np.isfinite(self._chosen(index)).all() for index in chosen], bool)

    def halves(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and sd in each half of each chain, with axes (chain, half, quantity)."""
        draws, half = self._chosen(chosen), self.length // 2
        halves = draws[:, : 2 * half].reshape(len(draws), 2, half, -1).astype(float)
        return halves.mean(2), (halves - halves[:, :, :1]).std(2)

    def convergence(self, chosen: np.ndarray, superchains: Any) -> np.ndarray:
        """Rows of bulk ESS, tail ESS and R-hat, which is nested if there are superchains."""
        every, labels = (
            len(chosen) == self._layout.size,
            superchains and np.asarray(superchains.labels),
        )
        columns = self._chosen(slice(None) if every else chosen)
        return each_quantity(lambda batch: batch.convergence(labels), columns, labels)

    def moments(self, clipped: bool, stride: int = 1) -> Moments:
        return Moments.of_rows(self._chosen(slice(None)).swapaxes(0, 1)[::stride], clipped)

    def are_finite(self) -> bool:
        return bool(np.isfinite(self._chosen(slice(None)).sum()))

    def table(self, superchains: Any) -> np.ndarray:
        """The columns of the summary, one in each row."""

        def describe(batch: Quantities) -> list[Any]:
            mean, quantiles = batch.series.mean((1, 2)), batch.quantiles((0.05, 0.5, 0.95))
            return [mean, batch.sd(), *quantiles, batch.mcse(), *batch.convergence(superchains)]

        return each_quantity(describe, self._chosen(slice(None)), superchains)

    def release(self) -> None:
        """Drop the flat copy."""
        self._columns = None

    def _chosen(self, chosen: Any) -> np.ndarray:
        if self._columns is None:
            rows = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), self.values)
            self._columns = np.asarray(self._layout.ravel(rows)).swapaxes(0, 1)
        return self._columns[..., chosen]
