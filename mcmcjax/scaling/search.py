"""Find the range of one setting around its best value, by short pilot runs and no theory."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from mcmcjax.scaling.measurement import Measurement
from mcmcjax.scaling.peak import NEAR_PEAK, first_peak, near_peak, straightened
from mcmcjax.scaling.settings import Setting

POINTS = 6
_MOST_ROUNDS = 20
_STRIDE = 0.5
# Below these rates, a few lucky jumps would decide the pilot.
_LEAST_ACCEPTANCE, _LEAST_AT_A_PEAK = 0.005, 0.02
_MANY_GRADIENTS, _MOST_GRADIENTS = 32, 2048


class NoPeak(ValueError):
    """A setting has no best value that a search can find."""


class Pilot(NamedTuple):
    """All the points tried so far, in rising order along the setting's axis."""

    setting: Setting
    x: np.ndarray
    acceptance: np.ndarray
    efficiency: np.ndarray
    gradients: np.ndarray

    @classmethod
    def of(cls, setting: Setting, table: np.ndarray) -> Self:
        x, acceptance, efficiency, gradients = table[:, np.unique(table[0], return_index=True)[1]]
        if not setting.is_step_size:
            # A dip at a single point is noise, and must not pass for the side of a peak.
            sides = np.pad(efficiency, 1)
            filled = np.fmax(efficiency, np.fmin(sides[:-2], sides[2:]))
            sound = (acceptance > _LEAST_AT_A_PEAK) | (acceptance.max() <= _LEAST_AT_A_PEAK)
            return cls(setting, x, acceptance, filled * sound, gradients)
        # Once the acceptance has collapsed, any recovery is a resonance, and does not count.
        least = np.minimum.accumulate(acceptance)
        sound = (least > _LEAST_ACCEPTANCE) & (acceptance < 2 * least + 0.03)
        return cls(setting, x, least, efficiency * sound, gradients)

    @property
    def best(self) -> float:
        return self.x[first_peak(self.efficiency)]

    @property
    def reach(self) -> float:
        """How far from the peak a fit may go. Other settings matter less than the step size."""
        return np.log(4 if self.setting.is_step_size else 10)

    @property
    def finest(self) -> float:
        """The least distance that tells more about a peak than about the noise."""
        return 0.05 if self.setting.is_step_size else 0.4

    def around_peak(self) -> np.ndarray:
        """The two ends of the top of the curve."""
        near, best = near_peak(self.efficiency), first_peak(self.efficiency)
        level, ends = NEAR_PEAK * self.efficiency[best], []
        for inner, outer in (near.start, near.start - 1), (near.stop - 1, near.stop):
            pair = np.clip([outer, inner], 0, len(self.x) - 1)
            ends.append(np.interp(level, self.efficiency[pair], self.x[pair]))
        low, high = np.clip(ends, self.best - self.reach, self.best + self.reach)
        return np.clip(
            [min(low, self.best - self.finest), max(high, self.best + self.finest)],
            *self.setting.limits,
        )

    def at_rates(self, rates: np.ndarray) -> np.ndarray:
        """Rising points that accept about these rates, or else a wide range around the peak."""
        graded = (self.acceptance > _LEAST_ACCEPTANCE) & (self.acceptance < 0.999)
        x, y = self.x[graded], straightened(self.acceptance[graded])
        is_graded = self.setting.is_step_size and len(x) >= 3 and np.ptp(y) >= 0.3
        if is_graded and (slope := np.polyfit(x, y, 1)[0]) >= 0.3:
            wanted = straightened(rates)
            points = np.interp(wanted, y, x) + (wanted - np.clip(wanted, y[0], y[-1])) / slope
        else:
            points = self.best + np.linspace(-2, 1, len(rates)) * self.reach
        return np.unique(np.clip(points, *self.setting.limits))


def search(setting: Setting, measure: Callable[[np.ndarray], Measurement]) -> Pilot:
    """Widen the range until it holds the peak or meets a limit, then narrow it around the peak.

    `measure` takes values of the setting.
    """
    x: np.ndarray | None
    x = setting.scale.to_axis(setting.start) + _STRIDE * (np.arange(POINTS) - (POINTS - 1) / 2)
    table = np.empty((4, 0))
    for _ in range(_MOST_ROUNDS):
        if x is None:
            break
        x = np.clip(x, *setting.limits)
        measured = measure(setting.scale.to_value(x))
        found = np.nan_to_num([measured.acceptance[0], measured.efficiency[0]], posinf=0)
        table = np.hstack([table, [x, *found, measured.gradients_per_step[0]]])
        pilot = Pilot.of(setting, table)
        x = _next_points(pilot)
    best = first_peak(pilot.efficiency)
    if x is None and np.ptp(pilot.efficiency) and pilot.acceptance[best] > _LEAST_AT_A_PEAK:
        return pilot
    raise _no_peak(pilot)


def _next_points(pilot: Pilot) -> np.ndarray | None:
    x, near, (low, high) = pilot.x, near_peak(pilot.efficiency), pilot.setting.limits
    strides = _STRIDE * np.arange(1, POINTS + 1)
    if not pilot.efficiency.any():
        # Either nothing is accepted, or the steps are too small to change the position.
        rises = pilot.acceptance[-1] > _LEAST_ACCEPTANCE
    else:
        rises = near.stop == len(x) and x[-1] < pilot.best + pilot.reach
    falls = near.start == 0 and x[0] > pilot.best - pilot.reach
    for goes_on, end, sign in (rises and x[-1] < high, -1, 1), (falls and x[0] > low, 0, -1):
        if goes_on and pilot.gradients[end] > _MOST_GRADIENTS:
            raise _no_peak(pilot)
        if goes_on:
            # A trajectory grows dearer as its step shrinks, or as its length grows.
            is_dear = pilot.gradients[end] >= max(pilot.gradients.max(), _MANY_GRADIENTS)
            return x[end] + sign * strides / (3 if is_dear else 1)
    low, high = x[max(near.start - 1, 0)], x[min(near.stop, len(x) - 1)]
    if near.stop - near.start >= 4 or high - low < 3 * pilot.finest:
        return None
    return np.linspace(low, high, POINTS + 2)[1:-1]


def _no_peak(pilot: Pilot) -> NoPeak:
    name, (low, high) = pilot.setting.name, pilot.setting.scale.to_value(pilot.x[[0, -1]])
    if pilot.gradients.max() > _MOST_GRADIENTS:
        cause = (
            f"a step already takes {pilot.gradients.max():.0f} gradients. Is the trajectory too "
            "long for the target's scale, or does it leave the support?"
        )
    elif not pilot.efficiency.any():
        cause = "the chains do not move at any of them."
    elif pilot.acceptance[first_peak(pilot.efficiency)] <= _LEAST_AT_A_PEAK:
        cause = (
            "rare long jumps dominate, as they do with heavy tails, distant modes or a step that "
            "is too large. Pass step_sizes to mj.scaling.curve to see them."
        )
    else:
        cause = f"the efficiency has no peak. Does the kernel use {name}, and keep its target?"
    return NoPeak(f"Found no best {name} from {low:.2g} to {high:.2g}: {cause}")
