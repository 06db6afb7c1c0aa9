"""Hamiltonian Monte Carlo."""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for, euclidean_adapter
from mcmcjax.adaptation.adapter import Combined
from mcmcjax.adaptation.step_size import StepSize, TrajectoryStepSize
from mcmcjax.adaptation.trajectory import MAX_STEPS, QUARTER_PERIOD, TrajectoryLength
from mcmcjax.core.arguments import check_between, whole_number
from mcmcjax.core.arrays import Array, PyTree, is_traced
from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.dynamics import INTEGRATORS, HMCInfo, Particle, Steps, conclude

DEFAULT_JITTER = 0.25


class MovingPoint(Point):
    """A point whose next whitened momentum is `momentum` plus `refreshment` times a normal draw."""

    momentum: Array
    refreshment: Array

    @classmethod
    def at(cls, point: Point, momentum: Array, refreshment: Array) -> Self:
        return cls(point.x, point.log_density, point.gradient, point.layout, momentum, refreshment)


class HMC(EuclideanKernel):
    """Draw a momentum, follow the dynamics with leapfrog steps of size σ, accept by exp(−ΔH).

    Duane et al. (1987). The default acceptance 0.651 is from Beskos et al. (2013).

    num_steps: a fixed number of steps.
    trajectory_length: a fixed time T, in whitened units. T/σ is rounded at random to a whole
        number of steps, at least one. With neither, the warm-up learns T; untuned, it is π/2.
    jitter: each time is drawn from T·(1 ± jitter), which breaks resonance. All chains share the
        draw. The default is 0 for a given T, and from 0.25 to 0.5 for a learned one.
    max_steps: the most steps that a time may come to. The warm-up sets 1,024 unless it is given.
    order: 2 for the leapfrog, or 4 for an integrator that takes three gradients a step.
    persistence: the α in p ← αp + √(1 − α²)·z, from 0 to below 1 (Horowitz 1991). A rejection
        reverses p, so the default acceptance rises with α, towards 0.95.
    """

    num_steps: Any = None
    trajectory_length: float | Any = None
    jitter: float | Any = None
    max_steps: Any = None
    order: int = 2
    static_steps: int | None = None  # the passes of the loop, set by `with_static_loops`
    persistence: Any = 0.0

    uses_only_normals = can_stand_still = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("trajectory_length", self.trajectory_length, 0, math.inf)
        jitter = np.asarray(0 if self.jitter is None or is_traced(self.jitter) else self.jitter)
        if not np.all((jitter >= 0) & (jitter <= 1)):
            raise ValueError(f"jitter must be from 0 to 1, got {self.jitter!r}.")
        if not is_traced(persistence := self.persistence):
            if not np.all((np.asarray(persistence) >= 0) & (np.asarray(persistence) < 1)):
                raise ValueError(f"persistence must be from 0 to below 1, got {persistence!r}.")
            # An int is static, so that plain HMC compiles no momentum into its state.
            self._set("persistence", 1.0 * persistence if np.any(persistence) else 0)
        if self.order not in INTEGRATORS:
            raise ValueError(f"order must be one of {list(INTEGRATORS)}, got {self.order!r}.")
        if self.num_steps is not None and self.trajectory_length is not None:
            raise ValueError("Give num_steps or trajectory_length, not both.")
        for name in "num_steps", "max_steps":
            if (count := getattr(self, name)) is not None and not is_traced(count):
                self._set(name, whole_number(name, count, minimum=1))

    def replace(self, **changes: Any) -> Self:
        # The count of static steps holds only for the settings that it was made from.
        is_stale = not changes.keys().isdisjoint(("step_size", "trajectory_length", "jitter"))
        return super().replace(**({"static_steps": None} if is_stale else {}) | changes)

    def optimum(self, dimension: int) -> tuple[float, float]:
        if self.order == 4:
            return min(1.3 * dimension**-0.125, 1.2), 0.796
        return min(1.9 * dimension**-0.25, 1.5), 0.651

    def memory(self, dimension: int) -> float:
        return 1.0

    def completed(self, dimension: int) -> Self:
        if self.static_steps:
            return self
        kernel = super().completed(dimension)
        if self.target_acceptance is None and self._persists:
            aim = kernel.target_acceptance
            kernel = kernel.replace(target_acceptance=aim + (0.95 - aim) * self.persistence)
        if self.num_steps is not None:
            return kernel
        given = self.trajectory_length is not None
        return kernel.replace(
            trajectory_length=self.trajectory_length if given else QUARTER_PERIOD,
            jitter=(0.0 if given else DEFAULT_JITTER) if self.jitter is None else self.jitter,
        )

    def share(self, uniform: Array) -> Self:
        if self.trajectory_length is None or self.step_size is None:
            return self
        mean = self.trajectory_length / self.step_size
        width = jnp.maximum(1.0, 2 * mean * (0.0 if self.jitter is None else self.jitter))
        count = jnp.floor(mean + 0.5 + width * (uniform - 0.5))
        count = jnp.clip(count, 1, self.static_steps or self.max_steps).astype(jnp.int32)
        return self.replace(num_steps=count, trajectory_length=None, static_steps=self.static_steps)

    @property
    def _persists(self) -> bool:
        return not isinstance(self.persistence, int)

    def first_state(self, point: Point) -> Point:
        if not self._persists:
            return point
        return MovingPoint.at(point, 0 * point.x, 1 + 0 * point.x[..., 0])

    def resume(self, target: LogDensity, position: PyTree, state: Any) -> Any:
        fresh = super().resume(target, position, state)
        if not isinstance(state, MovingPoint):
            return fresh
        return MovingPoint.at(fresh, state.momentum, state.refreshment)

    def standing_still(self) -> Self:
        still, length = super().standing_still(), self.trajectory_length
        return (
            still if length is None else still.with_arrays(trajectory_length=np.zeros_like(length))
        )

    def static_evaluations(self) -> int | None:
        steps = self.static_steps or self.num_steps
        return steps * INTEGRATORS[self.order][1] if isinstance(steps, int) else None

    def with_static_loops(self, static: bool = True) -> Self:
        settings = self.step_size, self.trajectory_length, self.jitter
        if not static:
            return self.replace(static_steps=None) if self.static_steps else self
        if self.num_steps is not None or any(v is None or is_traced(v) for v in settings):
            return self
        steps = self.most_steps(*map(float, settings))
        return self.replace(static_steps=min(steps, self.max_steps or steps))

    def most_steps(self, step_size: float, length: float, jitter: float) -> int:
        """The most steps that `share` can choose."""
        mean = length / step_size
        return max(math.floor(mean + 0.5 + max(0.5, mean * jitter)), 1)

    def integrate(self, target: LogDensity, particle: Particle) -> Particle:
        """The end of the trajectory."""
        integrator, _ = INTEGRATORS[self.order]
        steps = Steps(self.num_steps, self.static_steps)
        return integrator(target, self.covariance, self.step_size, particle, steps)

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, HMCInfo]:
        kernel = self.share(noise.shared_uniform())
        momentum, log_uniform = noise.normals(like=state.x)
        if not isinstance(state, MovingPoint):
            return kernel.follow(target, Particle.at(state, momentum, self.covariance), log_uniform)
        momentum = state.momentum + state.refreshment * momentum
        point = Point(state.x, state.log_density, state.gradient, state.layout)
        start = Particle.at(point, momentum, self.covariance)
        point, info = kernel.follow(target, start, log_uniform)
        kept = self.persistence * jnp.where(info.accepted, info.momentum, -momentum)
        refreshment = jnp.sqrt(1 - self.persistence**2).astype(kept.dtype)
        return MovingPoint.at(point, kept, refreshment), info

    def follow(
        self, target: LogDensity, start: Particle, log_uniform: Array
    ) -> tuple[Point, HMCInfo]:
        """A trajectory of a shared number of steps, and its accept test."""
        state, info = conclude(log_uniform, start, self.integrate(target, start))
        n_steps = INTEGRATORS[self.order][1] * (self.static_steps or self.num_steps)
        return state, info._replace(n_steps=jnp.asarray(n_steps, jnp.int32))


@adapter_for.register(HMC)
def hmc_adapter(
    kernel: HMC, states: Point, step_size: type[StepSize] = TrajectoryStepSize
) -> tuple[Combined, Any]:
    """Learn the trajectory length too, unless it is given."""
    if kernel.num_steps is not None:
        return euclidean_adapter(kernel, states)
    adapter, completed = euclidean_adapter(kernel, states, step_size)
    if kernel.trajectory_length is None:
        length = TrajectoryLength.start(states.x.shape[-1], kernel.jitter is None)
        adapter = Combined((*adapter.parts, length))
    return adapter, completed.replace(max_steps=kernel.max_steps or MAX_STEPS, static_steps=None)
