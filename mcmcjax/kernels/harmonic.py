"""HMC whose integrator follows a standard normal exactly, in steps of any size."""

import math
from typing import Any, Self

import jax.numpy as jnp

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Combined
from mcmcjax.adaptation.frequency import Frequency
from mcmcjax.adaptation.step_size import TrajectoryStepSize
from mcmcjax.core.arrays import Array
from mcmcjax.core.euclidean import Point
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.dynamics import HMCInfo, Particle, Steps, kicks_and_drifts
from mcmcjax.kernels.hmc import HMC, hmc_adapter

_LARGEST_ANGLE = 2.2  # the kick grows without bound towards π


class HarmonicHMC(HMC):
    """Kick by tan(ωh/2)/ω, drift by sin(ωh)/ω and kick again, where the leapfrog has h/2 and h.

    Those three shears are the exact motion of an oscillator of frequency ω. So the energy error
    comes only from how far the whitened target is from a normal, and near one a single gradient
    gives an independent draw. A trajectory's time is cut into the fewest equal steps h ≤ σ.

    frequency: ω, where zero gives the leapfrog. None is learned, and is 1 if untuned.
    fine_share: the share of trajectories with h ≤ σ/3, which free a chain from a stiff tail. It is
        learned with the frequency.

    On an accelerator every trajectory is cut into as many steps as the longest needs.
    """

    frequency: float | Any = None
    fine_share: float | Any = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.order != 2:
            raise ValueError(f"HarmonicHMC is of order 2, got order={self.order}.")

    def optimum(self, dimension: int) -> tuple[float, float]:
        return 2.0, 0.87

    def completed(self, dimension: int) -> Self:
        frequency = 1.0 if self.frequency is None else self.frequency
        return super().completed(dimension).replace(frequency=frequency)

    def share(self, uniform: Array) -> Self:
        if self.trajectory_length is None or self.step_size is None:
            return self
        jitter = 0.0 if self.jitter is None else self.jitter
        time = self.trajectory_length * (1 + jitter * (2 * uniform - 1))
        largest = jnp.where(uniform < self.fine_share, self.step_size / 3, self.step_size)
        if self.frequency is not None:
            largest = jnp.minimum(largest, _LARGEST_ANGLE / jnp.maximum(self.frequency, 1e-3))
        count = jnp.clip(jnp.ceil(time / largest), 1, self.max_steps)
        if self.static_steps:
            count = jnp.asarray(self.static_steps)
        step_size = jnp.minimum(time / count, largest)
        num_steps = self.static_steps or count.astype(jnp.int32)
        return self.replace(step_size=step_size, num_steps=num_steps, trajectory_length=None)

    def most_steps(self, step_size: float, length: float, jitter: float) -> int:
        return math.ceil(length * (1 + jitter) / min(step_size, _LARGEST_ANGLE))

    def integrate(self, target: LogDensity, particle: Particle) -> Particle:
        angle = jnp.clip(self.frequency * self.step_size, 1e-4, _LARGEST_ANGLE)
        kick = self.step_size * jnp.tan(angle / 2) / angle
        drift = self.step_size * jnp.sin(angle) / angle
        return kicks_and_drifts(
            target, self.covariance, kick, drift, particle, Steps(self.num_steps)
        )


class _SingleStepSize(TrajectoryStepSize):
    """A second step would double the cost, so a single one may be rejected twice as often."""

    def update(self, kernel: Any, infos: HMCInfo) -> tuple[Any, Any]:
        is_spared = (infos.n_steps == 1) & (self.pooled_gain > 0)
        rate = jnp.where(is_spared, (1 + infos.acceptance_rate) / 2, infos.acceptance_rate)
        return super().update(kernel, infos._replace(acceptance_rate=rate))


@adapter_for.register
def _harmonic_adapter(kernel: HarmonicHMC, states: Point) -> tuple[Combined, Any]:
    if kernel.step_size is None:
        kernel = kernel.replace(step_size=HMC().optimum(states.x.shape[-1])[0])
    adapter, completed = hmc_adapter(kernel, states, _SingleStepSize)
    return Combined((*adapter.parts, Frequency(kernel.frequency is None))), completed
