"""The frequency that `HarmonicHMC` integrates exactly, from how nearly normal the target is."""

from typing import Any, Self

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.covariance import Cloud
from mcmcjax.adaptation.tails import probe_tails
from mcmcjax.adaptation.window import Phase, Window
from mcmcjax.core.arrays import Scalar, namespace, when
from mcmcjax.core.preconditioner import Preconditioner

MOST_FINE_SHARE = 0.05
_FEW_STEPS = 3  # with more, the harmonic integrator and the leapfrog follow much the same path


class Frequency(Adapter):
    """ω² = 1 − 2.5·√F/d, where F is the Fisher divergence of the whitened target from a normal.

    A chain far out in a heavy tail needs ω < 1 to come back, which costs more the larger d is.
    Burn-in takes the leapfrog, which unlike ω > 0 is accepted on any long way down. So does a
    target with a hidden heavy tail, which the leapfrog enters several times as often.
    """

    is_learned: bool
    shortfall: Scalar = 0.0  # 1 − ω²
    heavy_tail: Scalar = 0.0
    moves_per_gradient: Scalar = 0.0

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        if not self.is_learned:
            return self, kernel
        xp, is_burnt_in = namespace(self, phase), phase != int(Phase.BURN_IN)
        shortfall = xp.maximum(self.shortfall, self.heavy_tail)
        return self, kernel.with_arrays(
            frequency=is_burnt_in * xp.sqrt(1 - shortfall),
            fine_share=is_burnt_in * xp.minimum(shortfall, MOST_FINE_SHARE),
        )

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        return when(
            ~window.burning_in, lambda: self._fitted(kernel.covariance, window), self
        ), kernel

    def _fitted(self, covariance: Preconditioner, window: Window) -> Self:
        xp = namespace(window)
        z, force = Cloud.of(window.of_some_chains(), covariance).whitened(covariance)
        shortfall = 2.5 * xp.sqrt(((z + force) ** 2).sum()) / z.shape[-1]
        # By the second half of the window, the step size has caught up with the last refit.
        is_late = window.filled & (2 * xp.arange(len(window.filled)) + 1 >= window.filled.sum())
        late = window._replace(filled=is_late)
        steps = late.over_time(1.0 * window.infos.n_steps).mean()
        moves = late.over_time(window.infos.acceptance_rate).mean() / xp.maximum(steps, 1)
        heavy_tail = when(
            window.evaluate is not None and (steps < _FEW_STEPS) & (self.heavy_tail == 0),
            lambda: 1.0 * probe_tails(covariance, window),
            self.heavy_tail,
        )
        return self.with_arrays(
            shortfall=xp.fmin(shortfall, 1.0), heavy_tail=heavy_tail, moves_per_gradient=moves
        )

    def is_ideal(self) -> Any:
        return self.is_learned and (self.moves_per_gradient > 0.8) & (self.heavy_tail == 0)

    def has_heavy_tail(self) -> Any:
        return self.heavy_tail > 0
