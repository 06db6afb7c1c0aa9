"""Acceptance and efficiency over a grid of step sizes."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.optimize import brentq

from mcmcjax.core.arguments import check_between
from mcmcjax.core.arrays import PyTree
from mcmcjax.scaling.experiment import Experiment, checked_effort, entropy, limit_on
from mcmcjax.scaling.measurement import Estimate, Measurement, measure
from mcmcjax.scaling.peak import Optimum, fit_peak
from mcmcjax.scaling.result import Result, kernel_name, table, with_margin
from mcmcjax.scaling.search import search

_CHAINS, _PROPOSALS = 256, 8192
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
            f"draw takes {self.steps_per_draw:,.1f} steps: {self.price:.2f} times the least cost."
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
        cls, experiment: Experiment, measured: Measurement, optimum: Optimum | None, **more: Any
    ) -> Self:
        return cls(
            kernel_name(experiment.kernel),
            experiment.dimension,
            measured.step_sizes,
            *Estimate.jackknife(measured.acceptance)[:2],
            *Estimate.jackknife(measured.efficiency)[:2],
            measured.gradients_per_step[0],
            optimum,
            chains=experiment.chains,
            **more,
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
        columns = self.step_sizes, self.acceptance, self.efficiency, self.gradients_per_step
        points = np.log(np.stack(columns, axis=1)[moving])
        name, column = ("step_size", 0) if acceptance is None else ("acceptance", 1)
        value = step_size if acceptance is None else acceptance
        check_between(name, value, 0, np.inf)
        low, high = points[:, column].min(initial=np.inf), points[:, column].max(initial=-np.inf)
        if not low <= np.log(float(value)) <= high:
            raise ValueError(
                f"{name}={value} is outside the curve, which spans {np.exp(low):.3g} to "
                f"{np.exp(high):.3g}. Pass step_sizes that reach it."
            )
        point = points[0]
        if len(points) > 1:
            along, wanted = PchipInterpolator(points[:, 0], points), np.log(float(value))
            ends = points[[points[:, column].argmin(), points[:, column].argmax()], 0]
            wanted = np.clip(wanted, *along(ends)[:, column])
            point = along(brentq(lambda x: along(x)[column] - wanted, *ends))
        size, rate, efficiency, gradients = np.exp(point).tolist()
        price = max(self.best_efficiency / efficiency, 1.0)
        return Placement(size, rate, 1 / (efficiency * gradients), 1 / efficiency, price)

    def __repr__(self) -> str:
        with np.errstate(all="ignore"):
            relative = 1.96 * self.efficiency_error / self.efficiency
            rows = [
                [
                    f"{self.step_sizes[i]:.4g}",
                    with_margin(self.acceptance[i], 1.96 * self.acceptance_error[i]),
                    with_margin(steps, steps * relative[i]),
                    f"{self.gradients_per_step[i]:.4g}",
                    with_margin(round(self.best_efficiency / self.efficiency[i], 2), 0),
                ]
                for i, steps in enumerate(self.steps_per_draw)
            ]
        lines = [
            f"{self.kernel} in {self.dimension} dimensions, with 95% intervals",
            table(["step size", "acceptance", "steps/draw", "gradients/step", "price"], rows),
        ]
        if self.optimum is not None:
            size, rate, *_ = (with_margin(e.value, e.high - e.value) for e in self.optimum)
            lines.append(f"The best step size is {size}, which accepts {rate}.")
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
        grid = search(kernel, ensemble, own or 1.0, experiment.seed()).at_rates(_RATES)
        if own is not None:
            grid = np.union1d(grid[~np.isclose(grid, own, rtol=1e-3, atol=0)], [own])
    steps = steps or enough_steps(experiment, grid, efficiency, _PROPOSALS)
    measured = measure(kernel, ensemble, grid, steps, experiment.seed(), efficiency)
    return Curve.of(
        experiment,
        measured,
        fit_peak(measured),
        limit=limit_on(kernel, target),
        kernel_step_size=own,
        steps=steps,
        seed=seed,
    )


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


def _checked_grid(step_sizes: Any) -> np.ndarray:
    check_between("step_sizes", step_sizes, 0, np.inf)
    if not np.size(step_sizes):
        raise ValueError("step_sizes is empty.")
    return np.unique(np.asarray(step_sizes, float))
