"""When burn-in is over, and what becomes of the chains that never found the mass."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mcmcjax.adaptation.window import Window, typical_drop
from mcmcjax.core.arrays import take
from mcmcjax.core.euclidean import Point
from mcmcjax.core.resumable import Resumable
from mcmcjax.sampling.describe import listing
from mcmcjax.sampling.motion.chains import Chains


class BurnIn(Resumable):
    """Follows each chain's level, its mean log density, from one window to the next."""

    saved = ("elapsed", "is_over", "_level", "_steady_since")

    def __init__(
        self,
        chains: Chains,
        superchains: Any,
        rng: np.random.Generator,
        note: Callable[[str], None],
    ) -> None:
        self._chains, self._superchains, self._rng, self._note = chains, superchains, rng, note

    def reset(self) -> None:
        self._level = np.full(self._chains.count, np.nan)
        self._steady_since = 0
        self.elapsed = 0
        self.is_over = False

    def observe(self, window: Window, steps: int) -> None:
        """Take in a window, and move the chains that levelled off where the mass is not."""
        self.elapsed += steps
        if hasattr(window.states, "log_density"):
            self.is_over = self._have_levelled_off(window)
        else:
            self.is_over = self.elapsed >= 50 * self._chains.memory

    def _have_levelled_off(self, window: Window) -> bool:
        level = window.states.log_density.mean(0)
        climb, self._level = level - self._level, level
        shortfall = _mass_shortfall(window, self._chains.kernel)
        lost = shortfall > 0

        dimension = self._chains.dimension
        # Among many chains, some arrive in every window, and the rest need not wait for them.
        is_arriving = ~lost & ~(climb < typical_drop(dimension))
        steady = ~lost & ~is_arriving
        noise = (dimension / 2) ** 0.5 * max(0.5, 2 / np.sum(steady) ** 0.5)
        if is_arriving.sum() > 0.05 * steady.sum() or not abs(climb[steady].mean()) < noise:
            return False
        self._steady_since = self._steady_since or self.elapsed

        # A chain that still climbs may be on its way to another mode, so it gets time.
        out_of_time = self.elapsed > 3 * self._steady_since + 30 * self._chains.memory
        stalled = lost & ((climb < 0.02 * shortfall) | out_of_time)
        if stalled.any():
            self._move(stalled, steady)
        return not lost.any() and is_arriving.mean() < 0.002

    def _move(self, stalled: np.ndarray, good: np.ndarray) -> None:
        source = np.arange(len(good))
        labels = source.copy() if self._superchains is None else self._superchains
        for label in np.unique(labels[stalled]):
            members = labels == label
            if (members & good).any():
                movers = members & stalled
                source[movers] = self._rng.choice(np.flatnonzero(members & good), movers.sum())
            elif stalled[members].mean() > 0.5:
                # The whole superchain starts again from one point, as nested R-hat requires.
                source[members] = self._rng.choice(np.flatnonzero(good))
        if moved := np.flatnonzero(source != np.arange(len(good))).tolist():
            self._note(f"moved chains {listing(moved)} out of regions of negligible mass.")
        self._level = self._level[source]
        self._chains.place(take(self._chains.states, source))


def _mass_shortfall(window: Window, kernel: Any) -> np.ndarray:
    """By how much each chain's region falls short, in log mass, of mattering at all.

    Low density is not low mass: a wide mode or the mouth of a funnel makes up for it in volume. So
    each chain gets a generous estimate of its log volume, and is compared with the best chain's
    modest estimate, less a margin of e¹⁰ and the estimates' noise.
    """
    states = window.states
    level = states.log_density.mean(0)
    if not (isinstance(states, Point) and hasattr(kernel, "covariance")):
        return np.zeros_like(level)
    dimension = states.x.shape[-1]
    if np.ptp(level) < typical_drop(dimension):
        return np.zeros_like(level)
    modest = explored = kernel.covariance.whiten(states.x - states.x[0]).std(0)
    if states.gradient is not None:
        modest = 1 / np.sqrt((kernel.covariance.pull(states.gradient) ** 2).mean(0))
    generous = level + np.log(np.maximum(modest, explored)).sum(-1)
    # A flat direction has no curvature to give its width.
    best = np.max(level + np.log(np.minimum(modest, 10 * explored)).sum(-1))
    shortfall = best - generous - (10 + 3 * dimension**0.5)
    return np.where((explored > 0).all(-1) | (states.gradient is not None), shortfall, 0.0)
