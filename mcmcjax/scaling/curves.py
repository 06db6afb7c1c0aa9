"""Acceptance and efficiency over a grid of step sizes."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.interpolate import PchipInterpolator

from mcmcjax.core.arguments import check_between
from mcmcjax.core.arrays import PyTree
from mcmcjax.scaling.experiment import Experiment, checked_effort, entropy, limit_on
from mcmcjax.scaling.measurement import Estimate, Measurement, measure
from mcmcjax.scaling.peak import Optimum, fit_peak, straightened, unstraightened
from mcmcjax.scaling.result import Result, kernel_name, rounded, table, with_margin
from mcmcjax.scaling.search import search

_CHAINS, _PROPOSALS, _PILOT_PROPOSALS = 256, 8192, 1024
_RATES = np.linspace(0.95, 0.05, 13)
# By default, chains judged by their means run for this many correlation times.
_CORRELATION_TIMES = 25


class Placement(NamedTuple):
    """A point on a curve. `price` is its cost as a multiple of the least."""

    step_size: float
    acceptance: float
    steps_per_draw: float
    gradients_per_draw: float
    price: float

    def __str__(self) -> str:
        return (
            f"Step size {self.step_size:.3g} accepts {self.acceptance:.1%}, and an independent "
            f"draw takes {rounded(self.steps_per_draw)} steps: "
            f"{self.price:.2f} times the least cost."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Curve(Result):
    """One kernel on one target. Each array has an entry for each of the rising `step_sizes`.

    efficiency: independent draws for each evaluation of the gradient, or else of the density.
    optimum: the fitted peak, if the step sizes surround it.
    limit: the theory, where the target is a product that meets its conditions.
    """

    kernel: str
    dimension: int
    step_sizes: np.ndarray
    acceptance: np.ndarray
    acceptance_error: np.ndarray
    efficiency: np.ndarray
    efficiency_error: np.ndarray
    gradients_per_step: np.ndarray
    optimum: Optimum | None
    limit: Any
    kernel_step_size: float | None
    chains: int
    steps: int
    seed: int

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        measured: Measurement,
        optimum: Optimum | None,
        limit: Any,
        steps: int,
        seed: int,
    ) -> Self:
        acceptance = Estimate.jackknife(measured.acceptance)
        efficiency = Estimate.jackknife(measured.efficiency)
        return cls(
            kernel=kernel_name(experiment.kernel),
            dimension=experiment.dimension,
            step_sizes=measured.step_sizes,
            acceptance=acceptance.value,
            acceptance_error=acceptance.error,
            efficiency=efficiency.value,
            efficiency_error=efficiency.error,
            gradients_per_step=measured.gradients_per_step[0],
            optimum=optimum,
            limit=limit,
            kernel_step_size=experiment.step_size,
            chains=experiment.chains,
            steps=steps,
            seed=seed,
        )

    @property
    def steps_per_draw(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return 1 / (self.efficiency * self.gradients_per_step)

    @property
    def best_efficiency(self) -> float:
        """That of the fitted peak or, without one, the greatest that was measured."""
        if self.optimum is None:
            return float(np.fmax.reduce(self.efficiency))
        return 1 / float(self.optimum.gradients_per_draw.value)

    @property
    def run(self) -> Placement | None:
        """Where the kernel's own step size sits, if it has one within the range measured."""
        moving = self.step_sizes[self.efficiency > 0]
        own = self.kernel_step_size
        if own is None or not moving.min(initial=np.inf) <= own <= moving.max(initial=0):
            return None
        return self.locate(step_size=own)

    def locate(self, *, step_size: Any = None, acceptance: Any = None) -> Placement:
        """Where a run with this step size, or else this acceptance rate, sits on the curve."""
        if (step_size is None) == (acceptance is None):
            raise TypeError("Give either step_size or acceptance.")
        moving = self.efficiency > 0
        sizes, rates = self.step_sizes[moving], self.acceptance[moving]
        if step_size is None:
            _check_spanned("acceptance", acceptance, rates)
            steady = straightened(np.minimum.accumulate(rates))
            step_size = np.exp(np.interp(straightened(acceptance), steady, np.log(sizes)))
        else:
            _check_spanned("step_size", step_size, sizes)
        # Against log σ, these three are close to straight lines.
        gain, gradients = self.efficiency[moving] / rates, self.gradients_per_step[moving]
        points = np.stack([straightened(rates), np.log(gain), np.log(gradients)], axis=1)
        point = points[0]
        if len(points) > 1:
            point = PchipInterpolator(np.log(sizes), points)(np.log(float(step_size)))
        rate = float(unstraightened(point[0]))
        cost = math.exp(-point[1]) / rate
        price = max(self.best_efficiency * cost, 1.0)
        return Placement(float(step_size), rate, cost / math.exp(point[2]), cost, price)

    def __repr__(self) -> str:
        with np.errstate(all="ignore"):
            margins = 1.96 * self.steps_per_draw * self.efficiency_error / self.efficiency
            prices = self.best_efficiency / self.efficiency
        columns = [
            ["step size", *map(rounded, self.step_sizes)],
            ["acceptance", *map(with_margin, self.acceptance, 1.96 * self.acceptance_error)],
            ["steps/draw", *map(with_margin, self.steps_per_draw, margins)],
            ["gradients/step", *map(rounded, self.gradients_per_step)],
            ["price", *map(rounded, prices.round(2))],
        ]
        lines = [
            f"{self.kernel} in {self.dimension} dimensions, with 95% intervals",
            table(columns),
        ]
        if (best := self.optimum) is not None:
            lines.append(
                f"The best step size is {best.step_size}, which accepts {best.acceptance}."
            )
        if self.run is not None:
            lines.append(f"As given: {self.run}")
        return "\n".join(lines)


def curve(
    kernel: Any,
    target: Any = None,
    starts: PyTree = None,
    *,
    step_sizes: Any = None,
    efficiency: str = "jump",
    chains: int | None = None,
    steps: int | None = None,
    seed: Any = None,
) -> Curve:
    """Measure a kernel over many step sizes, from equilibrium. `curve(fit)` measures a fit's own.

    target: one with exact draws, a fit from `sample`, or any log density with `starts`.
    starts: draws from the target along a leading axis, in the unconstrained space.
    step_sizes: by default, the kernel's own and those that accept from 5% to 95%.
    efficiency: "jump" counts 4·Var(x)/E[jump²] steps to a draw. "means" counts the correlation
        time, from the spread of the chains' means; it needs far more steps.
    """
    chains, steps = checked_effort(chains, steps, efficiency)
    grid = None if step_sizes is None else _checked_grid(step_sizes)
    seed = entropy(seed)
    experiment = Experiment.of(kernel, target, starts, chains, seed, _CHAINS)
    kernel, ensemble, own = experiment.kernel, experiment.ensemble, experiment.step_size
    if grid is None:
        pilot = search(kernel, ensemble, own or 1.0, _PILOT_PROPOSALS, experiment.seed())
        grid = pilot.at_rates(_RATES)
        if own is not None:
            grid = np.union1d(grid[~np.isclose(grid, own, rtol=1e-3, atol=0)], [own])
    steps = steps or enough_steps(experiment, grid, efficiency, _PROPOSALS)
    measured = measure(kernel, ensemble, grid, steps, experiment.seed(), efficiency)
    return Curve.of(experiment, measured, fit_peak(measured), limit_on(kernel, target), steps, seed)


def enough_steps(experiment: Experiment, grid: np.ndarray, efficiency: str, proposals: int) -> int:
    """Steps to make this many proposals and, for "means", to forget the start many times over."""
    steps = math.ceil(proposals / experiment.chains)
    if efficiency == "jump":
        return steps
    pilot = measure(experiment.kernel, experiment.ensemble, grid, steps, experiment.seed())
    # Step sizes that barely move would stretch the run without end. They come out as NaN.
    draws = pilot.draws_per_step[0]
    slowest = draws[draws >= draws.max() / 100].min()
    return max(steps, math.ceil(_CORRELATION_TIMES / slowest)) if slowest > 0 else steps


def _check_spanned(name: str, value: Any, measured: np.ndarray) -> None:
    check_between(name, value, 0, np.inf)
    if not measured.size:
        raise ValueError("The chains moved at none of the step sizes on this curve.")
    if not measured.min() <= value <= measured.max():
        raise ValueError(
            f"{name}={value} is outside the curve, which spans {measured.min():.3g} to "
            f"{measured.max():.3g}. Pass step_sizes that reach it."
        )


def _checked_grid(step_sizes: Any) -> np.ndarray:
    check_between("step_sizes", step_sizes, 0, np.inf)
    if not np.size(step_sizes):
        raise ValueError("step_sizes is empty.")
    return np.unique(np.asarray(step_sizes, float))
