"""The draws and statistics of the sampling phase, gathered block by block."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mcmcjax.core.arrays import PyTree
from mcmcjax.core.kernel import statistics
from mcmcjax.core.layout import Layout
from mcmcjax.sampling.chains import Chains
from mcmcjax.sampling.describe import take
from mcmcjax.sampling.faults import continuous_leaves
from mcmcjax.sampling.model import explaining
from mcmcjax.sampling.stretch import Stretch, Tally, concatenate


class Record:
    """Arrays with axes (chain, draw, ...). Nothing is changed in place, so copies are safe."""

    def __init__(self, chains: Chains, observe: Callable[[PyTree], PyTree] | None) -> None:
        self._target, self._observe = chains.model.target, observe
        # Fails now, not after the warm-up, if `observe` cannot be traced.
        self._empty = take(self._quantities(take(chains.states.position, None)), np.s_[:0])
        self._parts: list[tuple[PyTree, dict[str, np.ndarray]]] = []
        self._origin = continuous_leaves(chains.states.position)
        self.moved = jax.tree.map(lambda leaf: np.zeros(leaf.shape, bool), self._origin)
        self.tally, self.length = Tally.none(chains.count), 0

    def add(self, stretch: Stretch) -> None:
        self.tally = self.tally.plus(stretch.tally)
        if not len(stretch.infos.acceptance_rate):
            return
        self.length += len(stretch.infos.acceptance_rate)
        position = stretch.states.position
        part = self._quantities(position), statistics(stretch.states, stretch.infos)
        self._parts = [*self._parts, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1).copy(), part)]
        self.moved = jax.tree.map(
            lambda moved, origin, visited: moved | (visited != origin).any(0),
            *(self.moved, self._origin, continuous_leaves(position)),
        )

    @property
    def chains(self) -> int:
        return len(self.tally.acceptance)

    @property
    def evaluations(self) -> int:
        return self.tally.evaluations * self.chains

    @property
    def draws(self) -> PyTree:
        return self._joined()[0]

    @property
    def stats(self) -> dict[str, np.ndarray]:
        return self._joined()[1]

    def columns(self) -> tuple[list[str], np.ndarray]:
        """The name of each scalar quantity, and the draws with axes (chain, draw, quantity)."""
        layout = Layout.of(self.draws, batch_axes=2)
        return layout.labels(), layout.ravel(self.draws)

    def _joined(self) -> Any:
        if not self._parts:
            return jax.tree.map(lambda leaf: np.asarray(leaf).swapaxes(0, 1), self._empty), {}
        if len(self._parts) > 1:
            self._parts = [concatenate(self._parts, axis=1)]
        return self._parts[0]

    def _quantities(self, position: PyTree) -> PyTree:
        params = self._target.constrain(position)
        if self._observe is None:
            return jax.tree.map(np.asarray, params)
        # Row by row, so that blocks of every length share one compiled program.
        rows = range(len(jax.tree.leaves(params)[0]))
        with explaining("observe"):
            observed = [_observe(self._observe, take(params, row)) for row in rows]
        if not jax.tree.leaves(observed):
            raise ValueError("observe must return an array, or a pytree of arrays.")
        return jax.tree.map(lambda *leaves: np.stack(leaves), *observed)


@functools.partial(jax.jit, static_argnums=0)
def _observe(observe: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    return jax.vmap(observe)(params)
