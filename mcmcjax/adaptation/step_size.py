"""Step size by Robbins–Monro: log σ moves by a falling gain times the excess acceptance."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import Phase, Window, count_chains
from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.kernel import left_support

RANDOM_WALK_ACCEPTANCE = 0.234
# Bounds that keep a step size finite and positive, in float32 too, whatever the density does.
SMALLEST, LARGEST = 1e-30, 1e30


def robbins_monro(step_size: Scalar, excess_acceptance: Scalar, gain: Scalar) -> Array:
    """The next step size."""
    return jnp.clip(step_size * jnp.exp(gain * excess_acceptance), SMALLEST, LARGEST)


class StepSize(Adapter):
    """Tunes `kernel.step_size` from the mean acceptance of the trusted chains.

    During burn-in, each chain instead tunes a factor of its own, so that none waits for another.
    """

    factors: Array
    trusted: Array
    own_gain: float | Any = 0.0
    pooled_gain: float | Any = 0.0
    age: float | Any = 1.0
    decay: float | Any = 1.0

    @classmethod
    def start(cls, states: Any) -> Self:
        ones = np.ones(count_chains(states))
        return cls(ones, ones)

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        xp = namespace(self, kernel, phase)
        burning_in = phase == int(Phase.BURN_IN)
        pooling = (phase > int(Phase.BURN_IN)) & (phase < int(Phase.SAMPLE))
        typical = xp.exp(xp.median(xp.log(self.factors)))
        # About the slope of acceptance against log σ, at the rate aimed for.
        slope = xp.minimum(0.5, 2 * (1 - _aim(kernel)))
        adapter = self.replace(
            factors=xp.where(burning_in, self.factors / typical, 1.0),
            own_gain=1.0 * burning_in,
            pooled_gain=pooling / slope,
            age=2 + 16 / len(self.factors),
            # A gain of 1/n averages best; a slower decay catches up after a refit.
            decay=xp.where(phase == int(Phase.SETTLE), 1.0, 0.75),
        )
        return adapter, kernel.replace(
            step_size=xp.clip(kernel.step_size * typical, SMALLEST, LARGEST)
        )

    def per_chain(self) -> Array:
        return self.factors

    def personalise(self, kernel: Any, own: Array) -> Any:
        return kernel.replace(step_size=kernel.step_size * own)

    def update(self, kernel: Any, infos: Any) -> tuple[Self, Any]:
        excess = infos.acceptance_rate - _aim(kernel)
        pooled_excess = (self.trusted * self.telling(infos) * excess).sum() / self.trusted.sum()
        gain = self.pooled_gain * self.age**-self.decay
        step_size = robbins_monro(kernel.step_size, jnp.maximum(gain * pooled_excess, -0.5), 1.0)
        factors = robbins_monro(self.factors, excess, self.own_gain)
        return self.replace(factors=factors, age=self.age + 1), kernel.replace(step_size=step_size)

    def telling(self, infos: Any) -> Any:
        """For each chain, whether its transition says anything about the step size."""
        return True

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        return self.replace(trusted=window.weights.max(0)), kernel


class TrajectoryStepSize(StepSize):
    """For trajectories of a set time, which a smaller step would not keep inside the support."""

    def telling(self, infos: Any) -> Any:
        return ~left_support(infos.fault) | (infos.n_steps == 1)


def _aim(kernel: Any) -> Any:
    aim = getattr(kernel, "target_acceptance", None)
    return RANDOM_WALK_ACCEPTANCE if aim is None else aim
