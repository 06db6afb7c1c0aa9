"""HMC that halves its step size where the density curves sharply."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Combined
from mcmcjax.adaptation.step_size import TrajectoryStepSize
from mcmcjax.core.arrays import Array, select
from mcmcjax.core.euclidean import Point
from mcmcjax.core.lockstep import any_chain
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.dynamics import INTEGRATORS, HMCInfo, Particle, conclude, energy_error
from mcmcjax.kernels.hmc import HMC, hmc_adapter

_HALVINGS_AT_A_WALL = 5


class _Attempt(NamedTuple):
    """A trajectory under way, with the range of its energy errors so far."""

    level: Array  # how often its step size is halved
    particle: Particle
    steps: Array
    lowest: Array
    highest: Array

    @classmethod
    def begin(cls, level: Array, origin: Particle) -> Self:
        zero = jnp.zeros_like(origin.point.log_density)
        return cls(level, origin, jnp.int32(0), zero, zero)


class _Search(NamedTuple):
    """First for the coarsest stable trajectory, then for a coarser one back from its end."""

    origin: Particle  # the start; then the end, facing back
    chosen: Array  # the level of the way out, or −1 while it is sought
    reversible: Array
    running: Array


class HalvingHMC(HMC):
    """Repeat a trajectory with half the step size until its energy stays within `tolerance`.

    The proposal stands only if the way back would have been halved just as often, which makes the
    map an involution and the kernel exact. It is the step-size rule of WALNUTS (Bou-Rabee et al.
    2025), applied to a whole trajectory. Each halving doubles the number of steps, up to twice
    the first number or 64, so that one chain deep in a funnel does not hold up the rest. For the
    wide parts of such a target, the time is log-uniform from T/2 to 6T, in place of `jitter`.

    The warm-up aims to accept `target_acceptance` of the trajectories unhalved.
    """

    tolerance: float = 2.0
    max_halvings: ClassVar[int] = 14
    can_stand_still = False

    def static_evaluations(self) -> None:
        return None

    def with_static_loops(self, static: bool = True) -> Self:
        return self

    def share(self, uniform: Array) -> Self:
        if self.trajectory_length is None:
            return super().share(uniform)
        stretched = self.replace(
            trajectory_length=self.trajectory_length * 12**uniform / 2, jitter=0.0
        )
        return HMC.share(stretched, uniform)

    def follow(
        self, target: LogDensity, start: Particle, log_uniform: Array
    ) -> tuple[Point, HMCInfo]:
        num_steps, (integrate, gradients) = self.num_steps, INTEGRATORS[self.order]

        # One loop over single steps lets each chain work at its own level.
        def advance(loop: tuple[Any, _Search, _Attempt]) -> tuple[Any, _Search, _Attempt]:
            evaluations, search, attempt = loop
            step_size = search.running * self.step_size / (1 << attempt.level)
            particle = integrate(target, self.covariance, step_size, attempt.particle)
            attempt = self._extended(attempt, search.origin, particle)
            failed = (attempt.highest - attempt.lowest > self.tolerance) & (
                attempt.level < self.max_halvings
            )
            length = jnp.minimum(num_steps << attempt.level, jnp.maximum(2 * num_steps, 64))
            arrived = ~failed & (attempt.steps >= length)
            evaluations += gradients * search.running

            search, level = _next(search, attempt, failed, arrived)
            attempt = select(failed | arrived, _Attempt.begin(level, search.origin), attempt)
            return evaluations, search, attempt

        search = _Search(start, jnp.int32(-1), jnp.array(True), jnp.array(True))
        evaluations, search, _ = jax.lax.while_loop(
            lambda loop: any_chain(loop[1].running),
            advance,
            (jnp.int32(0), search, _Attempt.begin(jnp.int32(0), start)),
        )
        state, info = conclude(log_uniform, start, _turned(search.origin), search.reversible)
        return state, info._replace(n_steps=evaluations, halvings=search.chosen)

    def _extended(self, attempt: _Attempt, origin: Particle, particle: Particle) -> _Attempt:
        # A coarse step can jump a steep wall of the support, but no step size helps at a hard one.
        outside = jnp.where(attempt.level < _HALVINGS_AT_A_WALL, jnp.inf, 0.0)
        inside = jnp.isfinite(particle.point.log_density)
        error = jnp.where(inside, energy_error(origin, particle), outside)
        lowest, highest = jnp.fmin(attempt.lowest, error), jnp.fmax(attempt.highest, error)
        return _Attempt(attempt.level, particle, attempt.steps + 1, lowest, highest)


def _next(
    search: _Search, attempt: _Attempt, failed: Array, arrived: Array
) -> tuple[_Search, Array]:
    """The search after one more step, and the level of the attempt that it is now on."""
    found = search.running & arrived & (search.chosen < 0)
    came_back = search.running & arrived & ~found
    origin = select(found, _turned(attempt.particle), search.origin)
    chosen = jnp.where(found, attempt.level, search.chosen)
    level = jnp.where(arrived | ~search.running, 0, attempt.level + failed)
    running = search.running & ~came_back & (level != chosen)
    return _Search(origin, chosen, search.reversible & ~came_back, running), level


def _turned(particle: Particle) -> Particle:
    return particle._replace(momentum=-particle.momentum)


class _UnhalvedStepSize(TrajectoryStepSize):
    """Halving keeps the acceptance high at any step size, so it counts as a rejection here."""

    def update(self, kernel: Any, infos: HMCInfo) -> tuple[Any, Any]:
        rate = infos.acceptance_rate * (infos.halvings == 0)
        return super().update(kernel, infos._replace(acceptance_rate=rate))


@adapter_for.register
def _halving_adapter(kernel: HalvingHMC, states: Point) -> tuple[Combined, Any]:
    return hmc_adapter(kernel, states, _UnhalvedStepSize)
