"""Hamiltonian dynamics in the whitened space, shared by the kernels that follow trajectories."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, Scalar
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Fault, Info, fault_of, metropolis
from mcmcjax.core.preconditioner import Preconditioner
from mcmcjax.core.target import LogDensity

DIVERGENT_ENERGY_ERROR = 1000.0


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

    @property
    def kinetic_energy(self) -> Array:
        return (self.momentum**2).sum() / 2

    @property
    def energy(self) -> Array:
        return self.kinetic_energy - self.point.log_density


def leapfrog(
    target: LogDensity, covariance: Preconditioner, step_size: Scalar, particle: Particle
) -> Particle:
    """Half a kick, a drift, half a kick: of second order."""
    return kick_drift_kick(target, covariance, step_size / 2, step_size, particle)


def kick_drift_kick(
    target: LogDensity, covariance: Preconditioner, kick: Scalar, drift: Scalar, particle: Particle
) -> Particle:
    """Three shears, which are reversible and preserve volume whatever their sizes."""
    momentum = particle.momentum + kick * particle.force
    x = particle.point.x + covariance.color(drift * momentum)
    moved = Particle.at(particle.point.moved_to(target, x), momentum, covariance)
    return moved._replace(momentum=momentum + kick * moved.force)


def fourth_order(
    target: LogDensity, covariance: Preconditioner, step_size: Scalar, particle: Particle
) -> Particle:
    """Three leapfrog steps, the middle one backwards, so that errors cancel (Yoshida 1990)."""
    outer = 1 / (2 - 2 ** (1 / 3))
    sizes = step_size * jnp.array([outer, 1 - 2 * outer, outer], particle.momentum.dtype)
    return jax.lax.fori_loop(0, 3, lambda i, p: leapfrog(target, covariance, sizes[i], p), particle)


# By order: one step, and how many gradients it takes.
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
) -> tuple[Point, Info]:
    """Accept the end of a trajectory with probability min(1, exp(−ΔH)), if it is allowed at all."""
    error = energy_error(start, end)
    log_ratio = jnp.where(allowed, -error, -jnp.inf)
    state, info = metropolis(log_uniform, log_ratio, end.point, start.point)
    return state, info._replace(
        fault=trajectory_fault(start, end),
        energy=start.energy + jnp.where(info.accepted, error, 0.0),
        displacement=end.point.x - start.point.x,
        momentum=end.momentum,
    )
