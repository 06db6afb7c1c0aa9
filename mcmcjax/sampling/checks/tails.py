"""Whether a target that looks normal where the chains have been has a heavy tail further out.

A sampler that is exact on a normal proposes as a normal would. It may finish before any chain has
entered such a tail, with no sign in its diagnostics. So the warm-up looks there itself.
"""

import math

import numpy as np

from mcmcjax.adaptation.window import Window
from mcmcjax.core.arrays import SMALLEST
from mcmcjax.sampling.motion.chains import Chains

# One point in twelve lies beyond _FAR sds on any given side, so 64 rarely miss it.
_POINTS, _SPREAD, _FAR = 64, 2.5, 3.5
_LEAST_PULL = 0.2  # as a share of a normal's


def has_heavy_tail(chains: Chains, window: Window, rng: np.random.Generator) -> bool:
    """Whether the pull back to the centre fails far out, along an axis or in another direction."""
    covariance, centre = chains.kernel.covariance, window.mean(window.states.x)

    def pull(z: np.ndarray) -> np.ndarray:
        """At whitened points, one for each chain. A normal's is z."""
        points = chains.stand_at(chains.states.layout.unravel(centre + covariance.color(z)))
        is_inside = np.isfinite(points.log_density)[:, None]
        return np.where(is_inside, -covariance.pull(points.gradient), z)

    rounds = math.ceil(_POINTS / chains.count)
    z = _SPREAD * rng.standard_normal((rounds, chains.count, chains.dimension))
    z, pulls = np.concatenate(z), np.concatenate(list(map(pull, z)))
    if any(_is_weak(z * side, pulls, axis=0).any() for side in (z > _FAR, z < -_FAR)):
        return True

    # The pull that is lacking points along a tail. So does mere curvature, hence a second look.
    lacking = z - pulls
    directions = lacking / np.maximum(np.linalg.norm(lacking, axis=1, keepdims=True), SMALLEST)
    furthest = np.argsort(-(z * directions).sum(1))[: chains.count]
    along = 2 * _SPREAD * directions[furthest]
    return bool(_is_weak(along, pull(along), axis=1).any())


def _is_weak(z: np.ndarray, pull: np.ndarray, axis: int) -> np.ndarray:
    return (z * pull).sum(axis) < _LEAST_PULL * (z * z).sum(axis)
