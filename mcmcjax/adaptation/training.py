"""The points that a nonlinear map is fitted to, and the measure of whether it helps."""

from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from mcmcjax.core.arrays import take

type Gradients = Callable[[np.ndarray], np.ndarray]  # NaN where there is none

_LEAST_RELIEF = 1.5
_MOST_STIFFNESS = 1000  # beyond which the chains are far from equilibrium


class Points(NamedTuple):
    x: np.ndarray
    gradient: np.ndarray
    is_held_out: np.ndarray  # true for half of the chains

    @classmethod
    def at(cls, gradients: Gradients, x: np.ndarray, is_held_out: np.ndarray) -> Self:
        """Those that have a gradient."""
        points = cls(x, gradients(x), is_held_out)
        return take(points, np.isfinite(points.x + points.gradient).all(1))


def spread(values: np.ndarray, share: float = 0.9) -> np.ndarray:
    """The sd along the first axis, as a normal's would be from the central share of the values."""
    distances = np.abs(values - np.median(values, 0))
    return np.asarray(np.quantile(distances, share, axis=0) / NormalDist().inv_cdf((1 + share) / 2))


def stiffness(forces: np.ndarray) -> np.ndarray:
    """A scale's conditional precision over its marginal one, from its gradients times its sd.

    It is 1 for an independent normal, and the cost of a draw grows with it.
    """
    return np.maximum(spread(forces), 1) ** 2


def is_relief(before: np.ndarray | float, after: np.ndarray | float) -> bool:
    """Whether a map lowers the stiffness of some scales clearly."""
    return bool(np.prod(before / after) > _LEAST_RELIEF and np.max(after) < _MOST_STIFFNESS)
