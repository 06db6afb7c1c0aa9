"""The form that every limit takes: acceptance 2Φ(−cℓᵏ/2) at the step σ = ℓ·d^(−1/2k)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize_scalar
from scipy.special import ndtr, ndtri

from mcmcjax.core.arguments import check_between
from mcmcjax.scaling.marginal import Marginal
from mcmcjax.scaling.theory.diffusion import relaxation

_SPREADS = np.geomspace(1e-3, 30, 81)
_RATES = np.linspace(0.01, 0.99, 50)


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


@dataclasses.dataclass(frozen=True)
class TabulatedLimit(DiffusionLimit):
    """A diffusion whose acceptance has no closed form, with a step of ℓ/√d.

    curve: from the spreads cℓ of a plain step's log ratio, to the acceptance and the speed over ℓ².
    evaluations: of the density, in a step.
    own_step: if the kernel scales its step by d itself, its `step_size` from ℓ and √d.
    jump_share: how much of the squared jump adds up to the diffusion.
    """

    curve: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] = dataclasses.field(repr=False)
    evaluations: float = 1.0
    own_step: Callable[[Any, Any], Any] | None = dataclasses.field(default=None, repr=False)
    jump_share: float = 1.0

    @property
    def step_size_exponent(self) -> float:
        return super().step_size_exponent if self.own_step is None else 0.0

    @property
    def exponent(self) -> float:
        return 1.0

    def step_size(self, ell: Any, dimension: Any) -> Any:
        if self.own_step is None:
            return super().step_size(ell, dimension)
        return self.own_step(np.asarray(ell), np.sqrt(dimension))

    def acceptance(self, ell: Any) -> Any:
        return self._at(ell)[..., 0][()]

    def speed(self, ell: Any) -> Any:
        """h(ℓ), the progress made in a step."""
        return self._at(ell)[..., 1] * np.asarray(ell, float) ** 2

    def ell(self, acceptance: Any) -> Any:
        """The ℓ that gives an acceptance rate, or NaN if none does."""
        check_between("acceptance", acceptance, 0, 1)
        ells = np.geomspace(_SPREADS[-1], _SPREADS[0], 4096) / self.roughness
        return np.interp(acceptance, self.acceptance(ells), ells, left=np.nan, right=np.nan)[()]

    @functools.cached_property
    def optimal_ell(self) -> float:
        ells = _SPREADS / self.roughness
        best = self.speed(ells).argmax()
        bounds = ells[best - 1], ells[best + 1]
        return float(minimize_scalar(lambda ell: -self.speed(ell), bounds=bounds).x)

    @property
    def optimal_acceptance(self) -> float:  # type: ignore[override]
        return float(self.acceptance(self.optimal_ell))

    def price(self, acceptance: Any) -> Any:
        ell = self.ell(acceptance)
        return self.optimal_speed / self.speed(np.nan_to_num(ell, nan=1.0)) + 0 * ell

    def gradients_per_step(self, ell: Any, dimension: Any) -> Any:
        return self.evaluations

    def steps_per_draw(self, ell: Any, dimension: Any) -> Any:
        return super().steps_per_draw(ell, dimension) * self.jump_share

    def _at(self, ell: Any) -> np.ndarray:
        check_between("ell", ell, 0, np.inf)
        spread = np.clip(self.roughness * np.asarray(ell, float), _SPREADS[0], _SPREADS[-1])
        return np.exp(self._spline(np.log(spread)))

    @functools.cached_property
    def _spline(self) -> CubicSpline:
        return CubicSpline(np.log(_SPREADS), np.log(np.column_stack(self.curve(_SPREADS))))


class SavedLimit(NamedTuple):
    """A limit as a file holds it. `prices` are those at evenly spaced acceptance rates."""

    name: str
    roughness: float
    optimal_ell: float
    optimal_acceptance: float
    exponent: float
    prices: np.ndarray

    @classmethod
    def of(cls, limit: Limit) -> Self:
        return cls._make(
            [*(getattr(limit, name) for name in cls._fields[:-1]), limit.price(_RATES)]
        )

    @staticmethod
    def first_release_prices(name: str, exponent: float) -> np.ndarray:
        """0.1.0 saved no curve, but had only diffusions and HMC, whose exponents fix theirs."""
        speed_power = 1 if name.startswith("HMC") else 2
        return Limit(name, 1.0, round(speed_power / (2 * exponent)), speed_power).price(_RATES)

    def price(self, acceptance: Any) -> Any:
        """As `Limit.price`, by interpolation."""
        return 1 / np.interp(acceptance, _RATES, 1 / self.prices, left=np.nan, right=np.nan)
