"""Find the range of step sizes around the best one, by short pilot runs and no theory."""

from typing import NamedTuple, Self

import numpy as np

from mcmcjax.core.kernel import Kernel
from mcmcjax.scaling.ensemble import Ensemble
from mcmcjax.scaling.measurement import measure
from mcmcjax.scaling.peak import NEAR_PEAK, first_peak, near_peak, straightened

POINTS = 6
_PILOT_CHAINS = 32
_MOST_ROUNDS = 20
_STRIDE = 0.5
_WIDEST = np.log(4)
# Below this rate, a few lucky jumps would decide the pilot.
_LEAST_ACCEPTANCE = 0.005
_MANY_GRADIENTS, _MOST_GRADIENTS = 32, 2048


class Pilot(NamedTuple):
    """All the points tried so far, by rising log σ."""

    x: np.ndarray
    acceptance: np.ndarray
    efficiency: np.ndarray
    gradients: np.ndarray

    @classmethod
    def of(
        cls, x: np.ndarray, acceptance: np.ndarray, efficiency: np.ndarray, gradients: np.ndarray
    ) -> Self:
        """Once the acceptance has collapsed, any recovery is a resonance, and does not count."""
        least = np.minimum.accumulate(acceptance)
        sound = (least > _LEAST_ACCEPTANCE) & (acceptance < 2 * least + 0.03)
        return cls(x, least, efficiency * sound, gradients)

    def around_peak(self) -> np.ndarray:
        """Step sizes that span the top of the curve."""
        near, best = near_peak(self.efficiency), first_peak(self.efficiency)
        level, ends = NEAR_PEAK * self.efficiency[best], []
        for inner, outer in (near.start, near.start - 1), (near.stop - 1, near.stop):
            pair = np.clip([outer, inner], 0, len(self.x) - 1)
            ends.append(np.interp(level, self.efficiency[pair], self.x[pair]))
        low, high = np.clip(ends, self.x[best] - _WIDEST, self.x[best] + _WIDEST)
        return np.exp(np.linspace(low, high, POINTS))

    def at_rates(self, rates: np.ndarray) -> np.ndarray:
        """Step sizes that accept about these rates, in rising order."""
        best = first_peak(self.efficiency)
        graded = (self.acceptance > _LEAST_ACCEPTANCE) & (self.acceptance < 0.999)
        x, y = self.x[graded], straightened(self.acceptance[graded])
        if len(x) < 3 or np.ptp(y) < 0.3 or np.polyfit(x, y, 1)[0] < 0.3:
            return np.exp(self.x[best] + np.linspace(-2, 1, len(rates)) * _WIDEST)
        slope, wanted = np.polyfit(x, y, 1)[0], straightened(rates)
        beyond = wanted - np.clip(wanted, y[0], y[-1])
        return np.unique(np.exp(np.interp(wanted, y, x) + beyond / slope))


def search(
    kernel: Kernel, ensemble: Ensemble, guess: float, proposals: int, seed: np.ndarray
) -> Pilot:
    """Widen the range until it holds the peak, then narrow it until the peak is resolved.

    Each step size that is tried gets about this many `proposals`.
    """
    steps = proposals // min(_PILOT_CHAINS, len(ensemble.starts))
    x: np.ndarray | None = np.log(guess) + _STRIDE * (np.arange(POINTS) - (POINTS - 1) / 2)
    table = np.empty((4, 0))
    for _ in range(_MOST_ROUNDS):
        if x is None:
            break
        measured = measure(kernel, ensemble, np.exp(x), steps, seed, least_chains=_PILOT_CHAINS)
        acceptance, efficiency = np.nan_to_num([measured.acceptance[0], measured.efficiency[0]])
        table = np.hstack([table, [x, acceptance, efficiency, measured.gradients_per_step[0]]])
        pilot = Pilot.of(*table[:, table[0].argsort()])
        x = _next_points(pilot)
    best = first_peak(pilot.efficiency)
    if x is None and pilot.acceptance[best] > 4 * _LEAST_ACCEPTANCE:
        return pilot
    raise _no_peak(pilot)


def _next_points(pilot: Pilot) -> np.ndarray | None:
    x, best, near = pilot.x, first_peak(pilot.efficiency), near_peak(pilot.efficiency)
    strides = _STRIDE * np.arange(1, POINTS + 1)
    if not pilot.efficiency.any():
        # Either nothing is accepted, or the steps are too small to change the position.
        rising = pilot.acceptance[-1] > _LEAST_ACCEPTANCE
    else:
        rising = near.stop == len(x) and x[-1] < x[best] + _WIDEST
    if rising:
        return x[-1] + strides
    if near.start == 0 and x[0] > x[best] - _WIDEST:
        if pilot.gradients[0] > _MOST_GRADIENTS:
            raise _no_peak(pilot)
        # Trajectories of a set length grow dearer as their step shrinks.
        return x[0] - strides / (3 if pilot.gradients[0] > _MANY_GRADIENTS else 1)
    if near.stop - near.start >= 4:
        return None
    low, high = x[max(near.start - 1, 0)], x[min(near.stop, len(x) - 1)]
    return np.linspace(low, high, POINTS + 2)[1:-1]


def _no_peak(pilot: Pilot) -> ValueError:
    best, (low, high) = first_peak(pilot.efficiency), np.exp(pilot.x[[0, -1]])
    if pilot.gradients[0] > _MOST_GRADIENTS:
        cause = (
            f"a step already takes {pilot.gradients[0]:.0f} gradients. Is the trajectory too long "
            "for the target's scale, or does it leave the support?"
        )
    elif not pilot.efficiency.any():
        cause = "the chains do not move at any of them."
    elif pilot.acceptance[best] <= 4 * _LEAST_ACCEPTANCE:
        cause = (
            "rare long jumps dominate, as they do with heavy tails or distant modes in few "
            "dimensions. Pass step_sizes to mj.scaling.curve to see them."
        )
    else:
        cause = "the efficiency has no peak. Does the kernel use step_size, and keep its target?"
    return ValueError(f"Found no best step size from {low:.2g} to {high:.2g}: {cause}")
