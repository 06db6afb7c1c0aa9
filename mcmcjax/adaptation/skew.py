"""The warp that makes the marginal of each scale nearly normal."""

from statistics import NormalDist

import numpy as np

from mcmcjax.core.triangular import Warp

LEVELS = np.array([0.004, 0.02, 0.05, 0.12, 0.25, 0.5, 0.75, 0.88, 0.95, 0.98, 0.996])
_POWERS = np.reshape(np.meshgrid(*2 * [2.0 ** (np.arange(-5, 8) / 4)]), (2, -1))
_FARTHEST = 4.5  # about the largest z that a trajectory reaches


def fit_warp(own: np.ndarray, indices: np.ndarray, walls: np.ndarray | None = None) -> Warp:
    """For each column of quantiles at `LEVELS`, the warp of a normal whose own are nearest.

    `walls` are the values below and above which the density falls too steeply for a trajectory.
    """
    z = np.array([-_FARTHEST, _FARTHEST, *map(NormalDist().inv_cdf, LEVELS)])
    count = _POWERS.shape[1]
    each = Warp(np.arange(count), np.zeros(count), np.ones(count), _POWERS)
    ends, shapes = np.split(each.forward(np.outer(z, np.ones(count))).T, [2], 1)
    centred = shapes - (means := shapes.mean(1, keepdims=True))
    widths = centred @ own / np.vecdot(centred, centred)[:, None]
    centres = own.mean(0) - widths * means
    misfit = 1 - widths**2 * centred.var(1)[:, None] / own.var(0)
    if walls is not None:
        low, high = centres + widths * ends.T[..., None]
        misfit = (
            misfit + (np.maximum(walls[0] - low, high - walls[1]).clip(0) / own.std(0)) ** 2 / 3
        )
    best = misfit.argmin(0)
    chosen = best, np.arange(len(best))
    return Warp(indices.astype(np.int32), centres[chosen], widths[chosen], _POWERS[:, best])
