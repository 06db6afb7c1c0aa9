"""The form that every limit takes: acceptance 2Φ(−cℓᵏ/2) at the step σ = ℓ·d^(−1/2k)."""

import dataclasses
import functools
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import ndtr, ndtri

from mcmcjax.core.arguments import check_between
from mcmcjax.scaling.marginal import Marginal
from mcmcjax.scaling.theory.diffusion import relaxation


@dataclasses.dataclass(frozen=True)
class Limit:
    """A kernel as d → ∞. Its methods take the scaled step ℓ, as a number or an array.

    roughness: c, the standard deviation of the log acceptance ratio at ℓ = 1.
    acceptance_power: k.
    speed_power: m, in the speed ℓᵐ·a.
    """

    name: str
    roughness: float
    acceptance_power: int
    speed_power: int

    @property
    def step_size_exponent(self) -> float:
        """σ ∝ d to this power."""
        return -1 / (2 * self.acceptance_power)

    @property
    def exponent(self) -> float:
        """The cost of an independent draw, in evaluations, grows as d to this power."""
        return -self.speed_power * self.step_size_exponent

    def step_size(self, ell: Any, dimension: Any) -> Any:
        """σ in d dimensions."""
        return np.asarray(ell) * np.asarray(dimension, float) ** self.step_size_exponent

    def acceptance(self, ell: Any) -> Any:
        """a(ℓ)."""
        check_between("ell", ell, 0, np.inf)
        return 2 * ndtr(-self.roughness * np.asarray(ell, float) ** self.acceptance_power / 2)

    def ell(self, acceptance: Any) -> Any:
        """The ℓ that gives an acceptance rate."""
        check_between("acceptance", acceptance, 0, 1)
        spread = -2 * ndtri(np.asarray(acceptance) / 2)
        return (spread / self.roughness) ** (1 / self.acceptance_power)

    def speed(self, ell: Any) -> Any:
        """h(ℓ), the progress made for an evaluation."""
        return self.acceptance(ell) * np.asarray(ell, float) ** self.speed_power

    @functools.cached_property
    def optimal_acceptance(self) -> float:
        """The rate at the greatest speed. It does not depend on the density."""
        best = minimize_scalar(
            lambda rate: -self.speed(self.ell(rate)), bounds=(0, 1), options={"xatol": 1e-10}
        )
        return float(best.x)

    @property
    def optimal_ell(self) -> float:
        return float(self.ell(self.optimal_acceptance))

    @property
    def optimal_speed(self) -> float:
        return float(self.speed(self.optimal_ell))

    def price(self, acceptance: Any) -> Any:
        """The cost of a draw at this acceptance rate, as a multiple of the least cost."""
        return self.optimal_speed / self.speed(self.ell(acceptance))


class RoundTripLimit(Limit):
    """Speed ℓ²a/(1 − a): a replica keeps its direction until a swap fails."""

    def speed(self, ell: Any) -> Any:
        return super().speed(ell) / (1 - self.acceptance(ell))


@dataclasses.dataclass(frozen=True)
class DiffusionLimit(Limit):
    """Each coordinate tends to dU = ½h·g′(U)dt + √h dB, in units of d^`exponent` steps."""

    density: Marginal = dataclasses.field(repr=False)

    @property
    def steps_exponent(self) -> float:
        return self.exponent

    def gradients_per_step(self, ell: Any, dimension: Any) -> Any:
        return 1.0

    def steps_per_draw(self, ell: Any, dimension: Any) -> Any:
        """4·Var(x)/E[jump²], the figure that a squared jump measures."""
        return 4 * self.density.variance / self._time_per_step(ell, dimension)

    def autocorrelation(self, ell: float, dimension: int, lags: Any) -> Any:
        """That of one coordinate after `lags` steps. On the standard normal it is exp(−ht/2)."""
        rates, shares = relaxation(self.density)
        times = np.asarray(lags) * self._time_per_step(ell, dimension) / 2
        return np.exp(-np.multiply.outer(times, rates)) @ shares

    def draws_per_step(self, ell: Any, dimension: Any) -> Any:
        """Independent draws for a coordinate's mean. On the standard normal, h/(4d^exponent)."""
        rates, shares = relaxation(self.density)
        return self._time_per_step(ell, dimension) / (4 * (shares / rates).sum())

    def _time_per_step(self, ell: Any, dimension: Any) -> Any:
        return self.speed(ell) / np.asarray(dimension, float) ** self.exponent


@dataclasses.dataclass(frozen=True)
class TrajectoryLimit(Limit):
    """An accepted proposal follows the exact dynamics, and only its cost grows with d.

    gradients_per_length: the gradients of a trajectory, times σ.
    steps_if_accepted: 4·Var(x)/E[jump²] for the exact dynamics.
    """

    gradients_per_length: float
    steps_if_accepted: float

    steps_exponent = 0.0

    def gradients_per_step(self, ell: Any, dimension: Any) -> Any:
        return self.gradients_per_length / self.step_size(ell, dimension)

    def steps_per_draw(self, ell: Any, dimension: Any) -> Any:
        """4·Var(x)/E[jump²], the same in every dimension."""
        return self.steps_if_accepted / self.acceptance(ell) * np.ones(np.shape(dimension))
