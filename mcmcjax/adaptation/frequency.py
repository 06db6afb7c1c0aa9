"""The frequency that `HarmonicHMC` integrates exactly, from how nearly normal the target is."""

from typing import Any, Self

import jax
import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.covariance import Cloud
from mcmcjax.adaptation.window import Phase, Window
from mcmcjax.core.arrays import namespace, take, when
from mcmcjax.core.preconditioner import Preconditioner

MOST_FINE_SHARE = 0.05


class Frequency(Adapter):
    """ω² = 1 − 2.5·√F/d, where F is the Fisher divergence of the whitened target from a normal.

    A chain far out in a heavy tail needs ω < 1 to come back, which costs more the larger d is.
    Burn-in takes the leapfrog, which unlike ω > 0 is accepted on any long way down.
    """

    shortfall: float | Any = 0.0  # 1 − ω²
    least_shortfall: float | Any = 0.0
    moves_per_gradient: float | Any = 0.0

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        xp, is_burnt_in = namespace(self, phase), phase != int(Phase.BURN_IN)
        shortfall = xp.maximum(self.shortfall, self.least_shortfall)
        return self, kernel.replace(
            frequency=is_burnt_in * xp.sqrt(1 - shortfall),
            fine_share=is_burnt_in * xp.minimum(shortfall, MOST_FINE_SHARE),
        )

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        is_burnt_in = namespace(window).logical_not(window.burning_in)
        return when(is_burnt_in, lambda: self._fitted(kernel.covariance, window), self), kernel

    def _fitted(self, covariance: Preconditioner, window: Window) -> Self:
        xp = namespace(window)
        z, force = Cloud.of(window.of_some_chains(), covariance).whitened(covariance)
        shortfall = 2.5 * xp.sqrt(((z + force) ** 2).sum()) / z.shape[-1]
        # The second half of the window, by when the step size has caught up.
        late = take(window.infos, np.s_[len(window.weights) // 2 :])
        moves = late.acceptance_rate.mean() / xp.maximum(late.n_steps.mean(), 1)
        return self.replace(shortfall=xp.fmin(shortfall, 1.0), moves_per_gradient=moves)

    def is_ideal(self) -> Any:
        return self.moves_per_gradient > 0.8 and not self.least_shortfall


def with_leapfrog(adapter: Adapter) -> Adapter:
    """The adapter, with any frequency that it tunes held at zero."""

    def is_frequency(node: Any) -> bool:
        return isinstance(node, Frequency)

    def held(node: Any) -> Any:
        return node.replace(least_shortfall=1.0) if is_frequency(node) else node

    return jax.tree.map(held, adapter, is_leaf=is_frequency)
