"""Hamiltonian trajectories of one coordinate, averaged over position and momentum."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import ndtr

from mcmcjax.core.arrays import Array
from mcmcjax.core.preconditioner import Diagonal
from mcmcjax.kernels.dynamics import INTEGRATORS, Particle
from mcmcjax.kernels.hmc import HMC
from mcmcjax.scaling.marginal import Marginal

_MOST_STEPS = 4096
_TOLERANCE = 5e-3


class Flow(NamedTuple):
    """As the step σ shrinks: Var(ΔH)/σ^(2·order), and the mean squared distance travelled."""

    energy_variance: float
    squared_jump: float


def follow(density: Marginal, trajectory_length: float, order: int) -> Flow:
    """Run the kernel's own integrator at ever smaller steps, and extrapolate to σ = 0."""
    checked = HMC(trajectory_length=trajectory_length, order=order)
    return _follow(density, float(checked.trajectory_length), int(order))


@functools.lru_cache(maxsize=16)
def _follow(density: Marginal, length: float, order: int) -> Flow:
    slopes, *_, highest = density.derivatives(order + 1, needed_by="Σ")
    with np.errstate(all="ignore"):
        information = density.mean_of(slopes**2)
        bounded = np.isfinite(information + density.mean_of(np.abs(highest)))
    # The trapezoid rule on normal scores converges fast, and reaches far into the tails.
    scores, momenta = map(np.ravel, np.meshgrid(np.linspace(-6, 6, 401), np.linspace(-7, 7, 43)))
    weights = np.exp(-(scores**2 + momenta**2) / 2)
    weights /= weights.sum()
    x = density.quantile(ndtr(scores))

    coarse = np.full(2, np.nan)
    steps = math.ceil(8 * length * information**0.5) if bounded else _MOST_STEPS + 1
    while steps <= _MOST_STEPS:
        with jax.enable_x64(True):
            errors, jumps = jax.device_get(_integrate(density, order, x, momenta, length, steps))
        with np.errstate(all="ignore"):
            fine = np.stack([errors * (steps / length) ** order, jumps]) ** 2 @ weights
        # Σ vanishes where the trajectory is a whole number of half periods.
        negligible = 1e-6 * information**order
        if abs(fine[0] - coarse[0]) < _TOLERANCE * fine[0] + negligible:
            variance, jump = (fine + (fine - coarse) / [3, 2**order - 1]).tolist()
            return Flow(variance if variance > negligible else 0.0, jump)
        coarse, steps = fine, 2 * steps
    raise ValueError(
        f"Σ does not settle within {_MOST_STEPS} integrator steps. Either the derivatives of log_f "
        f"grow too fast, or the trajectory length {length:g} is far beyond the density's scale."
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _integrate(
    density: Marginal, order: int, x: Array, momenta: Array, length: float, steps: int
) -> tuple[Array, Array]:
    step, _ = INTEGRATORS[order]
    identity = Diagonal(np.ones(()))

    def trajectory(x: Array, momentum: Array) -> tuple[Array, Array]:
        start = Particle.at(HMC().init(density, x), momentum[None], identity)
        end = jax.lax.fori_loop(
            0, steps, lambda _, p: step(density, identity, length / steps, p), start
        )
        return end.energy - start.energy, end.point.position - x

    return jax.vmap(trajectory)(x, momenta)
