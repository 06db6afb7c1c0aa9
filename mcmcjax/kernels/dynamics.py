"""Hamiltonian dynamics in the whitened space, shared by the kernels that follow trajectories."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, Scalar, select
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Fault, fault_of, is_divergent, metropolis
from mcmcjax.core.preconditioner import Preconditioner
from mcmcjax.core.target import LogDensity

DIVERGENT_ENERGY_ERROR = 1000.0


class HMCInfo(NamedTuple):
    """What a trajectory reports."""

    acceptance_rate: Array
    accepted: Array
    fault: Array
    energy: Array
    displacement: Array
    momentum: Array  # whitened, at the proposal
    n_steps: Array | None = None
    halvings: Array | None = None

    @property
    def diverging(self) -> Array:
        return is_divergent(self)


class Steps(NamedTuple):
    """How many steps to take. With a `bound`, the loop makes that many passes whatever `count`."""

    count: Any = 1
    bound: int | None = None

    def repeat[T](self, target: LogDensity, body: Callable[[Any, T], T], value: T) -> T:
        passes = self.bound or self.count
        if not isinstance(passes, int):
            return jax.lax.fori_loop(0, passes, body, value)

        def one_pass(step: Any, value: T) -> T:
            moved = body(step, value)
            return moved if isinstance(self.count, int) else select(step < self.count, moved, value)

        if passes == 1:
            return body(0, value)
        unroll = min(getattr(target, "unroll", 1), passes)
        return jax.lax.fori_loop(0, passes, one_pass, value, unroll=unroll)


_ONE_STEP = Steps()


class Particle(NamedTuple):
    """A point with a whitened momentum p, and the whitened force on it."""

    point: Point
    momentum: Array
    force: Array

    @classmethod
    def at(cls, point: Point, momentum: Array, covariance: Preconditioner) -> Self:
        # Any force field gives a reversible integrator. Coasting where the density or the gradient
        # is not finite keeps the momentum meaningful, so a boundary can be told from a divergence.
        defined = jnp.isfinite(point.gradient) & jnp.isfinite(point.log_density)
        gradient = jnp.where(defined, point.gradient, 0.0)
        return cls(point, momentum, covariance.pull(gradient))

    def kicked(self, time: Scalar) -> Self:
        return self._replace(momentum=self.momentum + time * self.force)

    @property
    def kinetic_energy(self) -> Array:
        return (self.momentum**2).sum() / 2

    @property
    def energy(self) -> Array:
        return self.kinetic_energy - self.point.log_density


def kicks_and_drifts(
    target: LogDensity,
    covariance: Preconditioner,
    kick: Scalar,
    drift: Scalar,
    particle: Particle,
    steps: Steps,
) -> Particle:
    """Kick, drift, kick, `steps` times. Shears of any size are reversible and preserve volume."""

    def drift_and_kick(step: Any, before: Particle) -> Particle:
        x = before.point.x + covariance.forward(drift * before.momentum)
        moved = Particle.at(before.point.moved_to(target, x), before.momentum, covariance)
        # The next step's first kick is given along with this one's last.
        return moved.kicked(jnp.where(step < steps.count - 1, 2 * kick, kick))

    return steps.repeat(target, drift_and_kick, particle.kicked(kick))


def leapfrog(
    target: LogDensity,
    covariance: Preconditioner,
    size: Scalar,
    particle: Particle,
    steps: Steps = _ONE_STEP,
) -> Particle:
    """Half a kick, a drift, half a kick: of second order."""
    return kicks_and_drifts(target, covariance, size / 2, size, particle, steps)


def fourth_order(
    target: LogDensity,
    covariance: Preconditioner,
    size: Scalar,
    particle: Particle,
    steps: Steps = _ONE_STEP,
) -> Particle:
    """Three leapfrog steps, the middle one backwards, so that errors cancel (Yoshida 1990)."""
    outer = 1 / (2 - 2 ** (1 / 3))
    shares = jnp.array([outer, 1 - 2 * outer, outer], particle.momentum.dtype)
    return Steps(3 * steps.count, steps.bound and 3 * steps.bound).repeat(
        target, lambda i, p: leapfrog(target, covariance, size * shares[i % 3], p), particle
    )


# By order: the integrator, and how many gradients a step takes.
INTEGRATORS = {2: (leapfrog, 1), 4: (fourth_order, 3)}


def energy_error(start: Particle, end: Particle) -> Array:
    """H(end) − H(start), with like terms subtracted first to limit round-off."""
    kinetic = ((end.momentum - start.momentum) * (end.momentum + start.momentum)).sum() / 2
    return kinetic + (start.point.log_density - end.point.log_density)


def trajectory_fault(start: Particle, end: Particle) -> Array:
    """The `Fault` of an end point. Where the integrator blew up, that is the cause."""
    error = jnp.where(
        jnp.isfinite(end.point.log_density),
        energy_error(start, end),
        end.kinetic_energy - start.kinetic_energy,
    )
    stable = error < DIVERGENT_ENERGY_ERROR
    return jnp.where(stable, fault_of(end.point), np.int8(Fault.ENERGY_ERROR))


def conclude(
    log_uniform: Array, start: Particle, end: Particle, allowed: Array | bool = True
) -> tuple[Point, HMCInfo]:
    """Accept the end of a trajectory with probability min(1, exp(−ΔH)), if it is allowed at all."""
    error = energy_error(start, end)
    log_ratio = jnp.where(allowed, -error, -jnp.inf)
    state, info = metropolis(log_uniform, log_ratio, end.point, start.point)
    return state, HMCInfo(
        info.acceptance_rate,
        info.accepted,
        fault=trajectory_fault(start, end),
        energy=start.energy + jnp.where(info.accepted, error, 0.0),
        displacement=end.point.x - start.point.x,
        momentum=end.momentum,
    )
