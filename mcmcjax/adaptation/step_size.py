"""Step size by Robbins–Monro: log σ moves by a falling gain times the excess acceptance."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation.adapter import Adapter, PerChain
from mcmcjax.adaptation.window import Phase, Window, quantile_of_positive
from mcmcjax.core.arrays import (
    LARGEST,
    SMALLEST,
    Array,
    Scalar,
    count_chains,
    is_traced,
    namespace,
    select,
)
from mcmcjax.core.kernel import left_support

RANDOM_WALK_ACCEPTANCE = 0.234
BURN_IN_GAIN, HIGHEST_BURN_IN_AIM = 1.5, 0.65


def robbins_monro(step_size: Scalar, excess_acceptance: Scalar, gain: Scalar) -> Array:
    """The next step size."""
    return jnp.clip(step_size * jnp.exp(gain * excess_acceptance), SMALLEST, LARGEST)


def bounded(kernel: Any, value: Any, unit: Scalar = 1.0) -> Any:
    """A step size, in some unit, within the kernel's `step_size_bounds` if it has those."""
    if (bounds := getattr(kernel, "step_size_bounds", None)) is None:
        return value
    return namespace(value, unit, bounds).clip(value, bounds[0] / unit, bounds[1] / unit)


class StepSize(Adapter):
    """Tunes `kernel.step_size` from the mean acceptance of the trusted chains.

    During burn-in, each chain instead tunes a factor of its own, so that none waits for another.
    The chains of a `Population` cannot, since they share one kernel.
    """

    factors: PerChain
    trusted: PerChain
    own_gain: float | Any = 0.0
    own_aim: float | Any = 0.0
    pooled_gain: float | Any = 0.0
    age: float | Any = 1.0
    decay: float | Any = 1.0
    least_share: float | Any = 0.0  # of the step size at the start of a window
    least: float | Any = 0.0
    in_range: float | Any = 0.0

    @classmethod
    def start(cls, states: Any) -> Self:
        ones = PerChain(np.ones(count_chains(states)))
        return cls(ones, ones)

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        xp = namespace(self, kernel, phase)
        burning_in = phase == int(Phase.BURN_IN)
        pooling = (phase > int(Phase.BURN_IN)) & (phase < int(Phase.SAMPLE))
        if kernel.couples_chains:
            burning_in, pooling = burning_in & False, pooling | burning_in
        factors = self.factors.values
        typical = xp.exp(xp.median(xp.log(factors)))
        step_size = bounded(kernel, xp.clip(kernel.step_size * typical, SMALLEST, LARGEST))
        # About the slope of acceptance against log σ, at the rate aimed for.
        slope = xp.minimum(0.5, 2 * (1 - _aim(kernel)))
        adapter = self.with_arrays(
            factors=PerChain(xp.where(burning_in, factors / typical, 1.0)),
            own_gain=BURN_IN_GAIN * burning_in,
            own_aim=xp.minimum(_aim(kernel), HIGHEST_BURN_IN_AIM),
            pooled_gain=pooling / slope,
            age=2 + 16 / len(factors),
            # A gain of 1/n averages best; a slower decay catches up after a refit.
            decay=xp.where(phase == int(Phase.SETTLE), 1.0, 0.75),
            least=pooling * self.least_share * step_size,
        )
        return adapter, kernel.replace(step_size=step_size)

    def per_chain(self) -> Array:
        return self.factors.values

    def for_chain(self, kernel: Any, own: Array) -> Any:
        return kernel.replace(step_size=bounded(kernel, kernel.step_size * own))

    def update(self, kernel: Any, infos: Any) -> tuple[Self, Any]:
        rate, aim = infos.acceptance_rate, _aim(kernel)
        factors = robbins_monro(self.factors.values, rate - self.own_aim, self.own_gain)
        own = PerChain(bounded(kernel, factors, unit=kernel.step_size))
        trusted = self.trusted.values
        excess = (trusted * self.is_informative(infos) * (rate - aim)).sum() / jnp.maximum(
            trusted.sum(), 1
        )
        step_size = robbins_monro(kernel.step_size, excess, self.pooled_gain / self.age**self.decay)
        # The floor rests on some trajectories being smooth, so it lapses when none is.
        least = self.least * ((trusted * rate).max() > 0.01)
        step_size = jnp.maximum(step_size, jnp.maximum(kernel.step_size / 2, least))
        return self.with_arrays(factors=own, age=self.age + 1), kernel.replace(
            step_size=bounded(kernel, step_size)
        )

    def is_informative(self, infos: Any) -> Any:
        """For each chain, whether its transition says anything about the step size."""
        return True

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        rate = window.mean(window.infos.acceptance_rate)
        in_range = ((_aim(kernel) / 2 < rate) & (rate < 0.97)) | (window.burning_in == 0)
        step_size = kernel.step_size * namespace(window).median(self.factors.values)
        # The aim may lie beyond a bound.
        wanted = step_size * 1.5 ** namespace(window).sign(rate - _aim(kernel))
        in_range |= bounded(kernel, wanted) != wanted
        return self.with_arrays(
            trusted=PerChain(window.weights.max(0)), in_range=1.0 * in_range
        ), kernel

    def settled(self, tolerance: float) -> Any:
        return self.in_range > 0


class StepSizeIfRejecting(StepSize):
    """For a kernel that may never reject, as a slice sampler does, whatever its step size.

    The step size stays as given until the kernel rejects, or shows the `fault` of `accept`.
    """

    given: float | Any = 1.0
    can_reject: float | Any = 0.0

    @classmethod
    def of(cls, kernel: Any, states: Any) -> Self:
        match getattr(kernel, "step_size_bounds", None):
            case None:
                pass
            case (lower, upper) if is_traced(lower, upper) or 0 <= lower < upper:
                pass
            case bounds:
                raise ValueError(
                    f"step_size_bounds must be (low, high) with 0 ≤ low < high, got {bounds}."
                )
        return cls.start(states).replace(given=1.0 * kernel.step_size)

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        step_size = select(self.can_reject > 0, kernel.step_size, self.given)
        return super().begin(kernel.replace(step_size=step_size), phase)

    def update(self, kernel: Any, infos: Any) -> tuple[Self, Any]:
        has_test = getattr(infos, "fault", None) is not None
        can_reject = (self.can_reject > 0) | (infos.acceptance_rate < 1).any() | has_test
        adapter, tuned = super().update(kernel, infos)
        step_size = jnp.where(can_reject, tuned.step_size, kernel.step_size)
        adapter = select(can_reject, adapter.with_arrays(can_reject=1.0), self)
        return adapter, kernel.replace(step_size=step_size)

    def settled(self, tolerance: float) -> Any:
        return super().settled(tolerance) | (self.can_reject == 0)


class TrajectoryStepSize(StepSize):
    """For trajectories of a set time, where a smaller step costs more and cannot cure everything.

    It does not keep a trajectory inside the support, nor carry it up a jump in the density.
    """

    def is_informative(self, infos: Any) -> Any:
        return ~left_support(infos.fault) | (infos.n_steps == 1)

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        # The integrator's error falls as σ². Once the smoothest tenth of the trajectories have next
        # to none, the rejections that remain are not of its making.
        xp = namespace(window)
        loss = quantile_of_positive(window.weights * (1 - window.infos.acceptance_rate), 0.1)
        share = xp.minimum(xp.sqrt(0.01 * (1 - _aim(kernel)) / loss), 1.0)
        adapter, kernel = super().refit(kernel, window)
        return adapter.with_arrays(least_share=xp.where(window.burning_in, 0.02, share)), kernel


def _aim(kernel: Any) -> Any:
    aim = getattr(kernel, "target_acceptance", None)
    return RANDOM_WALK_ACCEPTANCE if aim is None else aim
