"""The best values of an experiment's settings: a search by pilots, then a fit around the peak."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mcmcjax.scaling.experiment import Experiment
from mcmcjax.scaling.measurement import Estimate, Measurement
from mcmcjax.scaling.meter import Meter
from mcmcjax.scaling.peak import Peak, fit_surface
from mcmcjax.scaling.search import POINTS, NoPeak, Pilot, search
from mcmcjax.scaling.settings import STEP_SIZE, Setting, own_step_size

_WIDENINGS, _WIDENING, _LENGTHENINGS = 3, 1.5, 2
_POINTS_ACROSS = {0: 1, 1: POINTS, 2: 4}
_AROUND_ONE = np.array([0.5, 0.9, 0.99, 1.01, 1.1, 2.0])
_TOO_NOISY = 0.05  # a standard error of the log efficiency


class Optimum(NamedTuple):
    """A kernel at its most efficient. `settings` has each one that varied, by name."""

    step_size: Estimate
    acceptance: Estimate
    steps_per_draw: Estimate
    gradients_per_draw: Estimate
    settings: dict[str, Estimate]

    @classmethod
    def of(cls, experiment: Experiment, peak: Peak) -> Optimum:
        settings = dict(zip(experiment.names, peak.values, strict=True))
        step_size = settings.get(STEP_SIZE) or Estimate.given(own_step_size(experiment.kernel))
        return cls(step_size, *peak[1:4], settings)

    def without(self, name: str, acceptance_varies: bool) -> Optimum:
        """With NaN for a setting whose best value lies at the edge of the range, or beyond it."""
        unknown = Estimate.given(None)
        settings = self.settings | {name: unknown}
        is_lost = all(np.isnan(estimate.value) for estimate in settings.values())
        return self._replace(
            step_size=settings.get(STEP_SIZE, self.step_size),
            acceptance=unknown if is_lost and acceptance_varies else self.acceptance,
            settings=settings,
        )


class Found(NamedTuple):
    """The optimum, and the meter and the measurement that it came from.

    values: where the best point lies, even if that is at an edge.
    edges: a sentence for each setting whose best value was not found within its range.
    """

    meter: Any
    measured: Measurement
    optimum: Optimum
    values: dict[str, Any]
    edges: list[str]

    @property
    def doubts(self) -> list[str]:
        return self.edges + self.meter.doubts

    @property
    def freedom(self) -> int:
        """The degrees of freedom of the jackknife."""
        return len(self.measured.acceptance) - 2


def optimise(
    experiment: Experiment, meter_for: Callable[[Experiment], Meter], guess: Mapping[str, Any]
) -> Found:
    """`guess` has values to start from, such as the best ones in another dimension."""
    settings = tuple(s._replace(start=guess.get(s.name, s.start)) for s in experiment.settings)
    experiment = dataclasses.replace(experiment, settings=settings)
    for setting in settings:
        if setting.is_count:
            return _best_count(experiment, meter_for, setting)
    meter = meter_for(experiment)
    try:
        return _best_reals(meter)
    except NoPeak as error:
        if not meter.doubts:
            raise
        cause = " ".join(meter.doubts)
        raise NoPeak(f"At d = {experiment.dimension}, found no optimum. {cause}") from error


def rows_of_a_fit(settings: int) -> int:
    """How many points are measured around the peak of this many settings."""
    return _POINTS_ACROSS[settings] ** settings


def _best_reals(meter: Meter) -> Found:
    experiment = meter.experiment
    pilots = _search_each(meter)
    settings = [pilot.setting for pilot in pilots]
    box = np.reshape([pilot.around_peak() for pilot in pilots], (-1, 2))
    limits = np.reshape([setting.limits for setting in settings], (-1, 2))
    widenings = lengthenings = 0
    while True:
        sides = [np.linspace(low, high, _POINTS_ACROSS[len(box)]) for low, high in box]
        grid = (setting.scale.to_value(side) for setting, side in zip(settings, sides, strict=True))
        measured = meter.measure(np.array(list(itertools.product(*grid))))
        if (peak := fit_surface(measured, [setting.scale for setting in settings])) is None:
            raise _too_few(meter)
        can_move = peak.is_open & (box != limits)
        is_noisy = peak.is_open & (peak.falls.error > _TOO_NOISY)
        if is_noisy.any() and lengthenings < _LENGTHENINGS and meter.lengthen(4):
            lengthenings += 1
        elif can_move.any() and widenings < _WIDENINGS:
            widenings += 1
            for i in np.flatnonzero(can_move.any(1)):
                centre = settings[i].scale.to_axis(peak.values[i].value)
                box[i] = np.clip(centre + _WIDENING * (box[i] - box[i].mean()), *limits[i])
        else:
            break
    if can_move.any(1).all() and (can_move & is_noisy).any():
        raise _too_few(meter)

    optimum = Optimum.of(experiment, peak)
    values = {name: float(estimate.value) for name, estimate in optimum.settings.items()}
    if len(settings) > 1 or peak.is_open.any():
        # On a flat top or at an edge, the fit's least cost is partly luck.
        again = meter.measure_afresh(np.array([list(values.values())]))
        with np.errstate(divide="ignore"):
            optimum = optimum._replace(
                steps_per_draw=Estimate.jackknife(1 / again.draws_per_step[:, 0]),
                gradients_per_draw=Estimate.jackknife(1 / again.efficiency[:, 0]),
            )
    found = Found(meter, measured, optimum, values, [])
    for setting, ends, is_open in zip(settings, box, peak.is_open, strict=True):
        if is_open.any():
            found = _at_edge(found, setting.name, setting.scale.to_value(ends[is_open]))
    return found


def _search_each(meter: Meter) -> list[Pilot]:
    """Search along each setting in turn, with the others at their best so far."""
    settings = list(meter.experiment.settings)
    pilots = {}
    for i in [0, 1, 0, 1] if len(settings) > 1 else range(len(settings)):
        pilots[i] = pilot = search_along(meter, settings, i)
        settings[i] = pilot.setting._replace(start=pilot.setting.scale.to_value(pilot.best))
    return list(pilots.values())


def search_along(meter: Meter, settings: list[Setting], index: int) -> Pilot:
    """Search along one setting, with the others at their starts."""

    def measure(values: np.ndarray) -> Measurement:
        rows = np.tile([float(setting.start) for setting in settings], (len(values), 1))
        rows[:, index] = values
        return meter.pilot(rows)

    setting = settings[index]
    if setting.may_be_a_share:
        moves = measure(_AROUND_ONE).efficiency[0] > 0
        if moves.any() and not moves[_AROUND_ONE > 1].any():
            setting = setting.within(setting.low, 1.0)
    return search(setting, measure)


def _best_count(
    experiment: Experiment, meter_for: Callable[[Experiment], Meter], setting: Setting
) -> Found:
    """A whole number shapes the program, so each one gets a search of its own over the rest."""
    found: dict[int, Found] = {}
    costs: dict[int, float] = {}
    failures: list[ValueError] = []

    def cost(count: int) -> float:
        if count not in costs:
            nearest = min(found, key=lambda other: abs(other - count), default=None)
            guess = {} if nearest is None else found[nearest].values
            try:
                found[count] = optimise(experiment.fixing({setting.name: count}), meter_for, guess)
                costs[count] = float(found[count].optimum.gradients_per_draw.value)
            except ValueError as error:
                failures.append(error)
                costs[count] = math.inf
        return costs[count]

    best = int(setting.start)
    for factor in 2, 2**0.5, 2**0.25, 2**0.125:
        while True:
            nearby = min(round(best / factor), best - 1), max(round(best * factor), best + 1)
            better = min(
                best, *np.clip(nearby, setting.low, setting.high).astype(int).tolist(), key=cost
            )
            if better == best:
                break
            best = better
    if best not in found:
        raise failures[0]
    meter, measured, optimum, values, edges = found[best]
    optimum = optimum._replace(settings=optimum.settings | {setting.name: Estimate.given(best)})
    result = Found(meter, measured, optimum, values | {setting.name: best}, edges)
    # Nothing lies below a count of 1, so that end is no edge.
    is_edge = best == setting.high or best == setting.low > 1
    return _at_edge(result, setting.name, [best]) if is_edge else result


def _at_edge(found: Found, name: str, ends: Any) -> Found:
    where = " or ".join(f"{end:.4g}" for end in ends)
    note = (
        f"The efficiency does not clearly fall towards {name} = {where}, where the range ends, so "
        f"{name} has no optimum within it. The costs are those of the best point found."
    )
    varies = bool(np.ptp(found.measured.acceptance[0]) > 0)
    return found._replace(optimum=found.optimum.without(name, varies), edges=[*found.edges, note])


def _too_few(meter: Meter) -> NoPeak:
    experiment = meter.experiment
    if not experiment.settings:
        return NoPeak(f"At d = {experiment.dimension}, the chains or the observable never change.")
    return NoPeak(
        f"At d = {experiment.dimension}, {meter.chains} chains of {meter.steps} steps are too "
        f"few to locate the best {' and '.join(experiment.names)}. Raise chains or steps."
    )
