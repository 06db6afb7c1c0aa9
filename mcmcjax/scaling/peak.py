"""The most efficient step size, by a fit through the measurements around it.

The top of a curve is too flat to read off a grid. In every limit law, both log(−Φ⁻¹(a/2)) and
log(efficiency/a) are linear in log σ, so a cubic in each leaves almost no bias, even at d = 1.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from scipy.optimize import minimize_scalar
from scipy.special import ndtr, ndtri

from mcmcjax.scaling.measurement import Estimate, Measurement

# The fit takes the step sizes that reach this share of the best efficiency.
NEAR_PEAK = 0.8
_DEGREE = 3
_LEAST_POINTS = _DEGREE + 1


class Optimum(NamedTuple):
    """A kernel at its most efficient step size."""

    step_size: Estimate
    acceptance: Estimate
    steps_per_draw: Estimate
    gradients_per_draw: Estimate


def straightened(acceptance: np.ndarray) -> np.ndarray:
    """log(−Φ⁻¹(a/2))."""
    return np.log(-ndtri(np.clip(acceptance, 1e-9, 1 - 1e-6) / 2))


def unstraightened(straight: Any) -> np.ndarray:
    """The acceptance rate again."""
    return 2 * ndtr(-np.exp(straight))


def first_peak(efficiency: np.ndarray) -> int:
    """The best point before the first clear fall.

    Far larger steps can resonate with a Gaussian, as two leapfrog steps of √2 do. They turn x into
    −x, which is a long jump and no progress.
    """
    fallen = efficiency < NEAR_PEAK * np.maximum.accumulate(efficiency)
    return int(efficiency[fallen.cumsum() == 0].argmax())


def near_peak(efficiency: np.ndarray) -> slice:
    """The unbroken run of points around the first peak that are `NEAR_PEAK`."""
    best = first_peak(efficiency)
    (poor,) = np.nonzero(efficiency < NEAR_PEAK * efficiency[best])
    return slice(
        poor[poor < best].max(initial=-1) + 1, poor[poor > best].min(initial=len(efficiency))
    )


def fit_peak(measured: Measurement, everywhere: bool = False) -> Optimum | None:
    """The optimum, or None if the rising step sizes do not surround it.

    everywhere: fit all the step sizes, because they were chosen to lie near the peak.
    """
    usable = np.all((measured.efficiency > 0) & (measured.acceptance > 0), axis=0)
    efficiency = np.where(usable, measured.efficiency[0], 0.0)
    chosen = np.arange(len(usable))
    if not everywhere:
        near = chosen[near_peak(efficiency)]
        chosen = np.argsort(np.abs(chosen - near.mean()))[: max(len(near), _LEAST_POINTS)]
    chosen = chosen[usable[chosen]]
    if len(chosen) < _LEAST_POINTS:
        return None

    x = np.log(measured.step_sizes[chosen])
    rows = zip(*(values[:, chosen] for values in measured[1:]), strict=True)
    replicates = np.array([_peak(x, *row) for row in rows])
    inside = np.abs(np.log(replicates[0, 0]) - (x.min() + x.max()) / 2) < 0.49 * np.ptp(x)
    return Optimum(*map(Estimate.jackknife, replicates.T)) if inside else None


def _peak(
    x: np.ndarray, acceptance: np.ndarray, draws: np.ndarray, gradients: np.ndarray
) -> tuple[float, float, float, float]:
    straight, gain, log_gradients = (
        Polynomial.fit(x, y, _DEGREE)
        for y in (straightened(acceptance), np.log(draws / acceptance), np.log(gradients))
    )

    def rate(x: float) -> float:
        return float(unstraightened(straight(x)))

    best = minimize_scalar(
        lambda x: -rate(x) * np.exp(gain(x) - log_gradients(x)),
        bounds=(x.min(), x.max()),
        options={"xatol": 1e-7},
    ).x
    steps = np.exp(-gain(best)) / rate(best)
    return np.exp(best), rate(best), steps, steps * np.exp(log_gradients(best))
