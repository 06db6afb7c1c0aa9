"""Climbing from points to the peaks above them, and fitting a normal at each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mcmcjax.core.arrays import Array
from mcmcjax.core.mixture import Mixture

type Evaluate = Callable[[Array], tuple[np.ndarray, np.ndarray]]  # log densities, gradients

# Two unit normals are this far apart at 2.4 sd, where their mixture has just two peaks.
LEAST_SEPARATION = 0.7
_MOST_STEPS, _MEMORY = 120, 10
_FIRST_RADIUS, _LEAST_RADIUS, _LEAST_GAIN = 0.02, 1e-9, 0.005
_MOST_FITS = 10


class Peaks(NamedTuple):
    z: np.ndarray
    log_density: np.ndarray
    scale: np.ndarray  # about the width of each
    is_reached: np.ndarray


def climb(evaluate: Evaluate, z: Array, gives_up: Callable[..., Any] = lambda *_: False) -> Peaks:
    """L-BFGS from all points at once, each in a trust region so that it keeps to its own slope."""
    z, (value, gradient) = np.array(z), evaluate(z)
    radius, variance = np.full(len(z), _FIRST_RADIUS), np.ones(len(z))
    steps, changes = np.zeros((2, _MEMORY, *z.shape))
    is_reached, is_active = np.zeros(len(z), bool), np.isfinite(value)
    for _ in range(_MOST_STEPS):
        direction = _newton_step(gradient, steps, changes, variance)
        gain = np.vecdot(direction, gradient) / 2
        has_curvature = steps[-1].any(-1) | ~gradient.any(-1)
        # Round-off stops a climb short of the least gain.
        is_stopped = radius < _LEAST_RADIUS
        is_reached |= is_active & np.where(
            is_stopped, gain < 0.1, has_curvature & (gain < _LEAST_GAIN)
        )
        is_active &= ~(is_reached | is_stopped | gives_up(z, value, gradient))
        if not len(active := np.flatnonzero(is_active)):
            break
        length = np.linalg.norm(direction[active], axis=-1)
        step = direction[active] * np.minimum(radius[active] / length, 1)[:, None]
        new_value, new_gradient = evaluate(z[active] + step)
        rise, slope = new_value - value[active], np.vecdot(step, gradient[active])
        # A rise far above the slope's is a leap to another mode.
        rises = (rise > 0) & (rise < 2 * slope + 0.01)
        radius[active] = np.where(rises, 4 * radius[active], np.linalg.norm(step, axis=-1) / 4)

        moved, step, change = active[rises], step[rises], (gradient[active] - new_gradient)[rises]
        z[moved], value[moved], gradient[moved] = (
            z[moved] + step,
            new_value[rises],
            new_gradient[rises],
        )
        curvature = np.vecdot(step, change)
        curves = curvature > 0
        for history, new in (steps, step), (changes, change):
            history[:, moved[curves]] = [*history[1:, moved[curves]], new[curves]]
        variance[moved] = np.where(
            curves, curvature / np.vecdot(change, change), 4 * variance[moved]
        )
    return Peaks(z, value, np.sqrt(variance), is_reached)


def _newton_step(
    gradient: np.ndarray, steps: np.ndarray, changes: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """The two-loop recursion of Nocedal (1980). Empty pairs count for nothing."""
    curvatures = np.vecdot(steps, changes)
    inverses, weights = np.where(curvatures > 0, 1 / curvatures, 0.0), []
    for step, change, inverse in zip(steps[::-1], changes[::-1], inverses[::-1], strict=True):
        weights.append(inverse * np.vecdot(step, gradient))
        gradient = gradient - weights[-1][:, None] * change
    direction = variance[:, None] * gradient
    for step, change, inverse in zip(steps, changes, inverses, strict=True):
        direction += (weights.pop() - inverse * np.vecdot(change, direction))[:, None] * step
    return direction


def laplace(evaluate: Evaluate, point: np.ndarray, scale: float) -> Mixture | None:
    """The normal with the slope at a point, and the curvature over half an sd around it, if any."""
    size, factor, misfits = len(point), scale * np.eye(len(point)), 0
    for _ in range(_MOST_FITS):
        values, gradients = evaluate(
            np.concatenate([[point], point + factor.T / 2, point - factor.T / 2])
        )
        curvature = (gradients[size + 1 :] - gradients[1 : size + 1]) @ factor
        drop = values[0] - values[1:].reshape(2, size).mean(0)
        # A step that falls further than the gradients account for has left the peak.
        if (has_left := ~(drop < np.abs(np.diag(curvature)) / 2 + 0.3)).any():
            factor = factor / np.where(has_left, 5, 1)
            continue
        eigenvalues, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        if (misfits := misfits + (eigenvalues[0] <= 0)) > 2:
            return None
        factor = factor @ vectors / np.sqrt(np.where(eigenvalues > 0, eigenvalues.clip(1e-4), 25))
        if eigenvalues[0] > 1 / 3 and eigenvalues[-1] < 3:
            pull = gradients[0] @ factor
            log_mass = values[0] + pull @ pull / 2 + np.linalg.slogdet(factor)[1]
            return Mixture.normal(log_mass, point + factor @ pull, factor)
    return None


def separations(mixture: Mixture, other: Mixture) -> np.ndarray:
    """The Bhattacharyya distance from each component to a single normal."""
    relative = other.inverses[0] @ mixture.factors
    covariances = (relative @ relative.mT + np.eye(relative.shape[-1])) / 2
    offsets = other.whitened(mixture.means)[:, 0]
    apart = np.vecdot(offsets, np.linalg.solve(covariances, offsets[..., None])[..., 0]) / 8
    return apart + (np.linalg.slogdet(covariances)[1] - np.linalg.slogdet(relative)[1]) / 2
