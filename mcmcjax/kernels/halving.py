"""HMC that halves its step size where the density curves sharply."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Combined
from mcmcjax.adaptation.step_size import TrajectoryStepSize
from mcmcjax.core.arrays import Array, select
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Info
from mcmcjax.core.lockstep import any_chain
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.dynamics import INTEGRATORS, Particle, conclude, energy_error
from mcmcjax.kernels.hmc import HMC, hmc_adapter


class _Search(NamedTuple):
    level: Array  # how often the step size has been halved so far; all chains share it
    evaluations: Array
    unresolved: Array  # whether this chain has yet to find a stable level
    end: Particle
    chosen: Array


class HalvingHMC(HMC):
    """Repeat a trajectory with half the step size until its energy stays within `tolerance`.

    The proposal stands only if the way back would have been halved just as often, which makes the
    map an involution and the kernel exact. This is the step-size rule of WALNUTS (Bou-Rabee et
    al. 2025), applied to a whole trajectory. The warm-up aims to accept `target_acceptance` of
    the trajectories unhalved. Chains wait for the one that halves most, and `n_steps` counts that.
    """

    tolerance: float = 2.0
    max_halvings: int = 10

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Info]:
        num_steps = self.share(noise.shared_uniform()).num_steps
        momentum, log_uniform = noise.normals(like=state.x)
        start = Particle.at(state, momentum, self.covariance)

        forward = self._search(target, start, num_steps, self.max_halvings + 1)
        turned = forward.end._replace(momentum=-forward.end.momentum)
        backward = self._search(target, turned, num_steps, forward.chosen)
        reversible = backward.chosen == forward.chosen

        state, info = conclude(log_uniform, start, forward.end, reversible)
        evaluations = forward.evaluations + backward.evaluations
        return state, info._replace(n_steps=evaluations, halvings=forward.chosen)

    def _search(self, target: LogDensity, start: Particle, num_steps: Any, levels: Any) -> _Search:
        """The first stable trajectory among `levels` levels. `chosen` is `levels` if none is."""

        def wanted(search: _Search) -> Array:
            return search.unresolved & (search.level < levels)

        def attempt(search: _Search) -> _Search:
            end, stable, cost = self._follow(target, start, num_steps, search.level, wanted(search))
            return _Search(
                search.level + 1,
                search.evaluations + cost,
                search.unresolved & ~stable,
                *select(stable, (end, search.level), (search.end, search.chosen)),
            )

        zero = jnp.int32(0)
        search = _Search(zero, zero, jnp.array(True), start, zero + levels)
        return jax.lax.while_loop(lambda search: any_chain(wanted(search)), attempt, search)

    def _follow(
        self, target: LogDensity, start: Particle, num_steps: Any, level: Array, wanted: Array
    ) -> tuple[Particle, Array, Array]:
        """One trajectory, given up once its energy spreads too far, except at the last level."""
        integrate, gradients = INTEGRATORS[self.order]
        step_size = self.step_size / (1 << level).astype(start.momentum.dtype)
        tolerance = jnp.where(level < self.max_halvings, self.tolerance, jnp.inf)
        # A coarse step can jump a steep wall of the support, but no step size helps at a hard one.
        outside = jnp.where(level < self.max_halvings // 2, jnp.inf, 0.0)

        def advance(loop: tuple[Any, ...]) -> tuple[Any, ...]:
            count, stable, particle, lowest, highest = loop
            particle = integrate(target, self.covariance, stable * step_size, particle)
            inside = jnp.isfinite(particle.point.log_density)
            error = jnp.where(inside, energy_error(start, particle), outside)
            lowest, highest = jnp.fmin(lowest, error), jnp.fmax(highest, error)
            return count + 1, stable & (highest - lowest <= tolerance), particle, lowest, highest

        zero = jnp.zeros_like(start.point.log_density)
        count, stable, end, *_ = jax.lax.while_loop(
            lambda loop: (loop[0] < num_steps << level) & any_chain(loop[1]),
            advance,
            (jnp.int32(0), wanted, start, zero, zero),
        )
        return end, stable, gradients * count


class _UnhalvedStepSize(TrajectoryStepSize):
    """Halving keeps the acceptance high at any step size, so it counts as a rejection here."""

    def update(self, kernel: Any, infos: Info) -> tuple[Any, Any]:
        rate = infos.acceptance_rate * (infos.halvings == 0)
        return super().update(kernel, infos._replace(acceptance_rate=rate))


@adapter_for.register
def _halving_adapter(kernel: HalvingHMC, states: Point) -> tuple[Combined, Any]:
    return hmc_adapter(kernel, states, _UnhalvedStepSize)
