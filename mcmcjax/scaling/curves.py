"""Acceptance and efficiency over a grid of values of one setting."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.interpolate import PchipInterpolator

from mcmcjax.core.arguments import check_between
from mcmcjax.core.arrays import PyTree
from mcmcjax.scaling import measures, theory
from mcmcjax.scaling.experiment import Experiment, checked_effort, entropy
from mcmcjax.scaling.measurement import Estimate, Measurement
from mcmcjax.scaling.meter import Meter
from mcmcjax.scaling.observable import observable_name
from mcmcjax.scaling.optimum import Optimum, search_along
from mcmcjax.scaling.peak import fit_peak, straightened, unstraightened
from mcmcjax.scaling.result import Result, heading, kernel_name, rounded, table, with_margin
from mcmcjax.scaling.search import POINTS
from mcmcjax.scaling.settings import STEP_SIZE, Setting, own_step_size, with_settings

_CHAINS, _PROPOSALS = 256, 8192
_RATES = np.linspace(0.95, 0.05, 13)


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
    """One kernel on one target. Each array has an entry for each point measured.

    settings: by name, the values of those that vary.
    measure: how steps to a draw were counted, as `efficiency=` names it, or "checked jump".
    efficiency: independent draws for each evaluation of the gradient, or else of the density.
    optimum: the fitted peak, if the points surround it.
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
    settings: dict[str, np.ndarray]
    measure: str
    observable: str | None
    notes: list[str]

    @classmethod
    def of(
        cls, meter: Meter, measured: Measurement, optimum: Optimum | None, **fields: Any
    ) -> Self:
        experiment, own = meter.experiment, own_step_size(meter.experiment.kernel)
        acceptance = Estimate.jackknife(measured.acceptance)
        efficiency = Estimate.jackknife(measured.efficiency)
        settings = dict(zip(experiment.names, measured.rows.T, strict=True))
        return cls(
            kernel=kernel_name(experiment.kernel),
            dimension=experiment.dimension,
            step_sizes=settings.get(STEP_SIZE, np.full(len(measured.rows), own or np.nan)),
            acceptance=acceptance.value,
            acceptance_error=acceptance.error,
            efficiency=efficiency.value,
            efficiency_error=efficiency.error,
            gradients_per_step=measured.gradients_per_step[0],
            optimum=optimum,
            limit=limit_for(experiment, fields["measure"]),
            kernel_step_size=own,
            chains=meter.chains * experiment.walkers,
            steps=meter.steps,
            settings=settings,
            **fields,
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
        if list(self.settings) != [STEP_SIZE] or own is None:
            return None
        is_spanned = moving.min(initial=np.inf) <= own <= moving.max(initial=0)
        return self.locate(step_size=own) if is_spanned else None

    def locate(self, *, step_size: Any = None, acceptance: Any = None) -> Placement:
        """Where a run with this step size, or else this acceptance rate, sits on the curve."""
        if (step_size is None) == (acceptance is None):
            raise TypeError("Give either step_size or acceptance.")
        if list(self.settings) != [STEP_SIZE]:
            raise ValueError(f"locate needs a curve over step_size, not {list(self.settings)}.")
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
            *([heading(name), *map(rounded, values)] for name, values in self.settings.items()),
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
            for name, value in best.settings.items():
                lines.append(
                    f"The best {heading(name)} is {value}, which accepts {best.acceptance}."
                )
        if self.run is not None:
            lines.append(f"As given: {self.run}")
        return "\n".join([*lines, *measures.footnotes(self.measure, self.observable, self.notes)])


def curve(
    kernel: Any,
    target: Any = None,
    starts: PyTree = None,
    *,
    step_sizes: Any = None,
    tune: Any = STEP_SIZE,
    values: Any = None,
    observable: Any = None,
    efficiency: str = "auto",
    chains: int | None = None,
    steps: int | None = None,
    seed: Any = None,
) -> Curve:
    """Measure a kernel over many step sizes, from equilibrium. `curve(fit)` measures a fit's own.

    target: one with exact draws, a fit from `sample`, or any log density with `starts`.
    starts: draws from the target along a leading axis, in the unconstrained space.
    step_sizes: by default, the kernel's own and those that accept from 5% to 95%.
    tune, values: another real field to vary, and its values. By default they surround its best.
    observable, efficiency: as for `study`.
    """
    chains, steps = checked_effort(chains, steps, efficiency)
    if step_sizes is not None and (values is not None or tune != STEP_SIZE):
        raise ValueError("Give step_sizes, or else tune and values.")
    seed = entropy(seed)
    experiment = Experiment.of(kernel, target, starts, chains, seed, _CHAINS, tune, observable)
    if len(experiment.settings) != 1 or experiment.settings[0].is_count:
        raise ValueError(f"curve varies one real field, not {tune!r}. Use mj.scaling.study.")
    given = None
    if step_sizes is not None or values is not None:
        given = _checked_grid(experiment, values if step_sizes is None else step_sizes)

    most_rows = max(POINTS, len(_RATES) + 1 if given is None else len(given))
    experiment = dataclasses.replace(experiment, most_rows=most_rows)

    def attempt(efficiency: str, notes: list[str]) -> Curve:
        meter = measures.METERS[efficiency](experiment, _PROPOSALS, steps)
        with measures.trying_the_jump(efficiency, experiment):
            setting, grid = (
                _default_grid(meter) if given is None else (experiment.settings[0], given)
            )
        measured = meter.measure(grid[:, None])
        measure = measures.vouch(efficiency, meter, measured)
        measures.warn(meter.doubts)
        beyond = [experiment.dimension] if meter.is_extrapolated else []
        notes += measures.extrapolation_notes(beyond) + meter.doubts
        peak = fit_peak(measured, scale=setting.scale)
        optimum = None if peak is None else Optimum.of(experiment, peak)
        labels = {"measure": measure, "observable": observable_name(observable), "notes": notes}
        return Curve.of(meter, measured, optimum, seed=seed, **labels)

    return measures.by_sound_measure(efficiency, attempt)


def limit_for(experiment: Experiment, measure: str) -> Any:
    """The kernel's limit, if the experiment meets the conditions of its theorem."""
    if experiment.names not in ((), (STEP_SIZE,)) or experiment.observable.program is not None:
        return None
    limit = theory.limit_on(
        experiment.kernel, getattr(experiment.ensemble.target, "log_density", None)
    )
    # A trajectory's limit counts squared jumps, and its few steps to a draw are far from τ.
    return (
        None
        if measure == "autocorrelation" and isinstance(limit, theory.TrajectoryLimit)
        else limit
    )


def _default_grid(meter: Meter) -> tuple[Setting, np.ndarray]:
    pilot = search_along(meter, list(meter.experiment.settings), 0)
    grid = pilot.setting.scale.to_value(pilot.at_rates(_RATES))
    own = own_step_size(meter.experiment.kernel)
    if own is not None and pilot.setting.name == STEP_SIZE:
        grid = np.union1d(grid[~np.isclose(grid, own, rtol=1e-3, atol=0)], [own])
    return pilot.setting, grid


def _check_spanned(name: str, value: Any, measured: np.ndarray) -> None:
    check_between(name, value, 0, np.inf)
    if not measured.size:
        raise ValueError("The chains moved at none of the step sizes on this curve.")
    if not measured.min() <= value <= measured.max():
        raise ValueError(
            f"{name}={value} is outside the curve, which spans {measured.min():.3g} to "
            f"{measured.max():.3g}. Pass step_sizes that reach it."
        )


def _checked_grid(experiment: Experiment, values: Any) -> np.ndarray:
    (name,) = experiment.names
    label, low = ("step_sizes", 0) if name == STEP_SIZE else ("values", -np.inf)
    check_between(label, values, low, np.inf)
    if not np.size(values):
        raise ValueError(f"{label} is empty.")
    grid = np.unique(np.asarray(values, float))
    for end in grid[[0, -1]].tolist():
        with_settings(experiment.kernel, {name: end})
    return grid
