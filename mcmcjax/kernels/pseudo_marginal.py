"""Pseudo-marginal Metropolis: exact draws from a density that can only be estimated."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from mcmcjax.adaptation import adapter_for, euclidean_adapter
from mcmcjax.adaptation.adapter import Combined
from mcmcjax.adaptation.step_size import StepSize
from mcmcjax.adaptation.window import Phase, Window
from mcmcjax.core.arrays import Array, PyTree, select
from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.kernel import metropolis
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import LogDensity, Target
from mcmcjax.kernels.proposal import check_function

_STANDING_SHARE = 0.2
_RESAMPLED_ESTIMATES = 4096


class EstimatedPoint(Point):
    """A point with the estimate that it was accepted with, which its `log_density` includes."""

    log_estimate: Array


class PseudoMarginalInfo(NamedTuple):
    """As `Info`. `stood` marks a proposal of a new estimate at the same position."""

    acceptance_rate: Array
    accepted: Array
    fault: Array
    n_steps: Array | None
    stood: Array


class PseudoMarginal(EuclideanKernel):
    """A random walk on the target's density times a factor that can only be estimated.

    Andrieu and Roberts (2009). A chain keeps its estimate until it accepts a proposal, which makes
    the draws exact however noisy the estimates are. A variance of 1 to 3 in the log costs least.

    log_estimate: `(key, x) ->` the log of an unbiased estimate of the factor, such as a particle
        filter's likelihood. x is the parameters as the log density sees them. If it has an
        attribute `evaluations`, a transition counts as that many.
    target_acceptance: as a share of the rate at a step of zero, where only the noise rejects.
    standing_share: the share of proposals with a step of zero. The warm-up makes some to measure
        that rate, and leaves none.
    """

    log_estimate: Callable[[Array, PyTree], Any]
    _: dataclasses.KW_ONLY
    step_size: float | Any = None
    target_acceptance: float | Any = None
    covariance: Any = None
    standing_share: float | Any = 0.0

    uses_gradient = False
    estimates_density = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_function("log_estimate", self.log_estimate, "(key, x) -> log of an estimate")
        try:
            inspect.signature(self.log_estimate).bind("key", "x")
        except TypeError as error:
            raise TypeError(
                f"It must be log_estimate(key, x), with a random key: {error}."
            ) from None

    def optimum(self, dimension: int) -> tuple[float, float]:
        return 2.5 / dimension**0.5, 0.3 + 0.2 / dimension

    def memory(self, dimension: int) -> float:
        return 6.0 * dimension + 10

    def init(self, target: LogDensity, position: PyTree, key: Array | None = None) -> Any:
        return self._estimated(Noise.of(key).key(), target, super().init(target, position))

    def equilibrated(self, key: Array, target: LogDensity, state: Any) -> Any:
        """The state with an estimate that a chain would hold there: a large one is kept longer."""
        point = state.moved_to(target, state.x)

        def resample(kept: Any, key: Array) -> tuple[Any, None]:
            for_estimate, for_score = jax.random.split(key)
            estimate = self._estimated(for_estimate, target, point).log_estimate
            score = estimate + jax.random.gumbel(for_score, dtype=estimate.dtype)
            return select(score > kept[1], (estimate, score), kept), None

        first = state.log_estimate, jnp.full((), -jnp.inf, point.x.dtype)
        keys = jax.random.split(key, _RESAMPLED_ESTIMATES)
        (estimate, _), _ = jax.lax.scan(resample, first, keys)
        return state.replace(log_density=point.log_density + estimate, log_estimate=estimate)

    def move(self, noise: Noise, target: LogDensity, state: Any) -> tuple[Any, Any]:
        z, log_uniform = noise.normals(like=state.x)
        stands = noise.stream(0).uniforms(1, z.dtype)[0] < self.standing_share
        y = state.x + jnp.where(stands, 0, self.step_size) * self.covariance.forward(z)
        proposal = self._estimated(noise.stream(1).key(), target, state.moved_to(target, y))
        log_ratio = proposal.log_density - state.log_density
        state, info = metropolis(log_uniform, log_ratio, proposal, state)
        cost = getattr(self.log_estimate, "evaluations", None)
        n_steps = None if cost is None else jnp.asarray(cost)
        return state, PseudoMarginalInfo(*info[:3], n_steps, stands)

    def _estimated(self, key: Array, target: LogDensity, point: Point) -> EstimatedPoint:
        estimate = jnp.asarray(self.log_estimate(key, Target.of(target).constrain(point.position)))
        if estimate.shape:
            raise ValueError(
                f"log_estimate must return one number, not shape {estimate.shape}. Add up the logs "
                "of independent factors with `.sum()`."
            )
        estimate = estimate.astype(point.x.dtype)
        # Outside the support, the estimator may return anything.
        total = point.log_density + jnp.where(point.log_density == -jnp.inf, 0, estimate)
        return EstimatedPoint(point.x, total, None, point.layout, estimate)


class _RelativeStepSize(StepSize):
    """Noise may keep the acceptance below any fixed aim, and the step would then shrink to zero."""

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        share = 0 * kernel.standing_share + _STANDING_SHARE * (phase != int(Phase.SAMPLE))
        return super().begin(kernel.with_arrays(standing_share=share), phase)

    def update(self, kernel: Any, infos: Any) -> tuple[Self, Any]:
        return super().update(kernel, _relative(kernel, infos))

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        return super().refit(kernel, window._replace(infos=_relative(kernel, window.infos)))


def _relative(kernel: PseudoMarginal, infos: PseudoMarginalInfo) -> PseudoMarginalInfo:
    """Rates whose mean is the aim when steps are accepted at that share of the standing rate."""
    aim, rate = kernel.target_acceptance, infos.acceptance_rate
    weight = 1 - infos.stood * (1 + aim * (1 / _STANDING_SHARE - 1))
    return infos._replace(acceptance_rate=aim + (weight * rate).astype(rate.dtype))


@adapter_for.register
def _pseudo_marginal_adapter(kernel: PseudoMarginal, states: Point) -> tuple[Combined, Any]:
    return euclidean_adapter(kernel, states, _RelativeStepSize)
