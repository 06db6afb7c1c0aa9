"""The most efficient settings, by a fit through the measurements around them.

The top of a curve is too flat to read off a grid. In every limit law, both log(−Φ⁻¹(a/2)) and
log(efficiency/a) are linear in log σ, so a cubic in each leaves almost no bias, even at d = 1.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from mcmcjax.scaling.measurement import Estimate, Measurement
from mcmcjax.scaling.settings import LOG, Scale

# The fit takes the points that reach this share of the best efficiency.
NEAR_PEAK = 0.8
_DEGREE = 3
_LEAST_POINTS = _DEGREE + 1
_ZOOMS, _ZOOM = 10, 5
# In the log of the efficiency, the least fall from a peak to the end of the range.
_LEAST_FALL = 1e-3


class Peak(NamedTuple):
    """The best point within the range measured, which need not be the best of all.

    falls: by how much the log efficiency is lower at each end, with axes (setting, end).
    """

    values: list[Estimate]
    acceptance: Estimate
    steps_per_draw: Estimate
    gradients_per_draw: Estimate
    falls: Estimate

    @property
    def is_open(self) -> np.ndarray:
        """At which ends the efficiency is not clearly lower."""
        return ~(self.falls.value > _LEAST_FALL + 1.5 * (self.falls.high - self.falls.value))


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


def fit_peak(measured: Measurement, everywhere: bool = False, scale: Scale = LOG) -> Peak | None:
    """The peak over the rising values of one setting, or None if they do not surround it.

    everywhere: fit all the values, because they were chosen to lie near the peak.
    """
    chosen = np.arange(len(measured.rows))
    if not everywhere:
        near = chosen[near_peak(np.where(_usable(measured), measured.efficiency[0], 0.0))]
        chosen = np.argsort(np.abs(chosen - near.mean()))[: max(len(near), _LEAST_POINTS)]
    rows = measured.rows.reshape(-1, 1)[chosen]
    peak = fit_surface(Measurement(rows, *(v[:, chosen] for v in measured[1:])), [scale])
    return None if peak is None or peak.is_open.any() else peak


def fit_surface(measured: Measurement, scales: Sequence[Scale]) -> Peak | None:
    """The best point of a fit to all the rows, or None if too few of them moved."""
    count, usable = len(scales), _usable(measured)
    powers = [p for p in itertools.product(range(_DEGREE + 1), repeat=count) if sum(p) <= _DEGREE]
    if usable.sum() < len(powers):
        return None
    axes = np.reshape(
        [s.to_axis(v) for s, v in zip(scales, measured.rows.T, strict=True)], (count, len(usable))
    )
    axes = axes.T[usable]
    if not np.isfinite(axes).all():
        return None
    middle, half = (axes.max(0) + axes.min(0)) / 2, np.ptp(axes, axis=0) / 2

    def terms(points: np.ndarray) -> np.ndarray:
        each = points[..., None] ** np.arange(_DEGREE + 1)
        return each[..., np.arange(count), np.array(powers, int)].prod(-1)

    acceptance, draws, gradients = (values[:, usable] for values in measured[1:])
    weights = measured.efficiency[0, usable] / measured.efficiency[0, usable].max()
    solver = np.linalg.pinv(weights[:, None] * terms((axes - middle) / half)) * weights
    heights = straightened(acceptance), np.log(draws / acceptance), np.log(gradients)
    coefficients = solver @ np.stack(heights, axis=-1)

    def figures(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        straight, gain, log_gradients = np.moveaxis(terms(points) @ coefficients, -1, 0)
        rate = np.fmax(unstraightened(np.minimum(straight, 3)), 1e-12)
        return rate, -gain - np.log(rate), log_gradients - gain - np.log(rate)

    def least_cost(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _minimum(lambda points: figures(points)[2], low, high)

    ones = np.ones(count)
    best, least = least_cost(-ones, ones)
    faces = [
        (np.where(own, end, -1), np.where(own, end, 1)) for own in np.eye(count) for end in (-1, 1)
    ]
    falls = np.reshape([least_cost(*face)[1] - least for face in faces], (count, 2, len(least)))
    rate, log_steps, log_cost = (figure[:, 0] for figure in figures(best[:, None]))
    return Peak(
        [
            Estimate.jackknife(s.to_value(u))
            for s, u in zip(scales, (middle + half * best).T, strict=True)
        ],
        Estimate.jackknife(rate),
        Estimate.jackknife(np.exp(log_steps)),
        Estimate.jackknife(np.exp(log_cost)),
        Estimate.jackknife(np.moveaxis(falls, -1, 0)),
    )


def _usable(measured: Measurement) -> np.ndarray:
    efficiency = measured.efficiency
    return np.all((efficiency > 0) & (efficiency < np.inf) & (measured.acceptance > 0), axis=0)


def _minimum(
    function: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where in a box each replicate's function is least, and its value, by ever finer grids."""
    ticks = [np.linspace(-1, 1, 2 * _ZOOM + 1 if wide else 1) for wide in high > low]
    offsets = np.array(list(itertools.product(*ticks))) * (high - low) / 2
    best = (low + high)[None] / 2
    for zoom in range(_ZOOMS):
        points = np.clip(best[:, None] + offsets / _ZOOM**zoom, low, high)
        values = function(points)
        points = np.broadcast_to(points, (len(values), *offsets.shape))
        best = points[np.arange(len(values)), values.argmin(1)]
    return best, values.min(1)
