"""What the sampling phase leaves behind, gathered block by block."""

import copy
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.core.arrays import PyTree, is_continuous, take
from mcmcjax.core.kernel import left_support, statistics
from mcmcjax.core.layout import Layout
from mcmcjax.core.resumable import Resumable
from mcmcjax.kernels.gibbs import Gibbs
from mcmcjax.kernels.halving import HalvingHMC
from mcmcjax.kernels.harmonic import HarmonicHMC
from mcmcjax.sampling.motion.chains import Chains
from mcmcjax.sampling.motion.stretch import Stretch, Tally
from mcmcjax.sampling.records.crossings import Crossings
from mcmcjax.sampling.records.draws import Draws
from mcmcjax.sampling.records.moments import Moments

LONG_STREAK = 12  # rejections in a row


class Record(Resumable):
    """The draws or their moments, and running signs of trouble."""

    saved = ("tally", "moved", "in_long_streaks", "crossings", "kept", "_origin", "_streaks")

    def __init__(self, chains: Chains, keep: str) -> None:
        self._target, self._recorded = chains.model.target, jax.device_put(chains.model.recorded)
        values = self._quantities(take(chains.states.position, None))
        self.layout = Layout.of(values, batch_axes=2)
        leaves = jax.tree.leaves(values)
        self.is_real = np.repeat(list(map(is_continuous, leaves)), [v[0, 0].size for v in leaves])
        self.chains, self.tally = chains.count, Tally.none(chains.count)
        self.kept: Draws | Moments = Moments(self.layout, chains.count)
        if keep == "draws":
            first = values, statistics(*chains.blank_rows)
            self.kept = Draws(*jax.tree.map(lambda leaf: leaf[:0].swapaxes(0, 1), first))

        self.positions = Layout.of(chains.states.position, batch_axes=1)
        self._origin = jax.tree.leaves(chains.states.position)
        self.moved = [np.zeros(leaf.shape, bool) for leaf in self._origin]
        self._streaks, self.in_long_streaks = np.zeros(chains.count, int), 0
        # Only the automatic sampler answers streaks, and these are its kernels.
        self._has_streaks = isinstance(chains.kernel, HarmonicHMC | HalvingHMC | Gibbs)
        swaps = getattr(chains.blank_rows[1], "swaps", None)
        self.crossings = swaps and Crossings.none(*swaps.rate.shape[1:])

    @property
    def length(self) -> int:
        return self.kept.length

    @property
    def evaluations(self) -> int:
        return self.tally.evaluations * self.chains

    def fork(self) -> Self:
        """A copy that can go on without changing this one."""
        twin = copy.copy(self)
        twin.kept = self.kept.fork()
        return twin

    def add(self, stretch: Stretch) -> None:
        states, infos = stretch.unthinned
        if self._has_streaks:
            self._follow_streaks(infos)
        self.moved = list(
            map(_has_moved, self.moved, self._origin, jax.tree.leaves(states.position))
        )
        self.crossings = self.crossings and self.crossings.plus(infos.swaps)
        if len(stretch.infos.acceptance_rate):
            values = self._quantities(stretch.states.position)
            self.kept.add(values, statistics(stretch.states, stretch.infos))
        self.tally = self.tally.plus(stretch.tally)

    def frozen(self) -> np.ndarray:
        """Which coordinates of which chains never moved. A discrete one may, if another does."""
        any_moved = any(moved.any() for moved in self.moved)
        masks = [
            ~moved & (is_continuous(origin) or not any_moved)
            for moved, origin in zip(self.moved, self._origin, strict=True)
        ]
        return np.asarray(self.positions.ravel(self.positions.structure.unflatten(masks)))

    def _follow_streaks(self, infos: Any) -> None:
        step = np.arange(len(infos.accepted))[:, None]
        ends = np.where(infos.accepted | left_support(infos.fault), step, -1 - self._streaks)
        streaks = step - np.maximum.accumulate(ends)
        self._streaks = streaks[-1]
        self.in_long_streaks += int(np.count_nonzero(streaks >= LONG_STREAK))

    def _quantities(self, position: PyTree) -> PyTree:
        params = self._target.constrain(position)
        if self._recorded is None:
            return jax.tree.map(np.asarray, params)
        # Row by row, so that blocks of every length share one compiled program.
        rows = range(len(jax.tree.leaves(params)[0]))
        observed = [self._recorded.each(take(params, row)) for row in rows]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *observed)


def _has_moved(moved: np.ndarray, origin: np.ndarray, visited: np.ndarray) -> np.ndarray:
    if moved.all():
        return moved
    moved = moved | (visited[-1] != origin)
    return moved if moved.all() else moved | (visited != origin).any(0)
