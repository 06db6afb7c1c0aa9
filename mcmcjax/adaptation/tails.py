"""Whether a target that looks normal where the chains have been has a heavy tail further out.

A sampler that is exact on a normal proposes as a normal would. It may finish before any chain has
entered such a tail, with no sign in its diagnostics. So the warm-up looks there itself.
"""

from typing import Any

import jax
import numpy as np

from mcmcjax.adaptation.window import Window
from mcmcjax.core.arrays import SMALLEST, Array, namespace
from mcmcjax.core.preconditioner import Preconditioner

# One point in twelve lies beyond _FAR sds on any given side, so 64 rarely miss it.
_POINTS, _SPREAD, _FAR = 64, 2.5, 3.5
_DIRECTIONS = 16
_LEAST_PULL = 0.2  # as a share of a normal's


def probe_tails(covariance: Preconditioner, window: Window) -> Any:
    """Whether the pull back to the centre fails far out, along an axis or in another direction."""
    xp, states = namespace(window), window.states
    # The mean gradient cancels the sampling error of the mean, which grows with the dimension.
    centre = window.mean(states.x) + covariance.forward(
        covariance.pull(window.mean(states.gradient))
    )

    def pull(z: Array) -> Array:
        """The force towards the centre at whitened points, which for a normal is z."""
        assert window.evaluate is not None
        points = window.evaluate(window.states.layout.unravel(centre + covariance.forward(z)))
        is_inside = xp.isfinite(points.log_density)[:, None]
        return xp.where(is_inside, -covariance.pull(points.gradient), z)

    z = _SPREAD * _normals(centre)
    pulls = pull(z)
    above, below = (_is_weak(z * side, pulls, axis=0).any() for side in (z > _FAR, z < -_FAR))

    # The missing force points along a tail, or along mere curvature, so look further out that way.
    missing = z - pulls
    directions = missing / xp.maximum(xp.linalg.norm(missing, axis=1, keepdims=True), SMALLEST)
    along = 2 * _SPREAD * directions[xp.argsort(-(z * directions).sum(1))[:_DIRECTIONS]]
    return above | below | _is_weak(along, pull(along), axis=1).any()


def _normals(centre: Array) -> Array:
    """Standard normal points. The centre seeds them, so that each window has its own."""
    seed, shape = centre[0].astype(np.float32).view(np.uint32), (_POINTS, len(centre))
    if isinstance(centre, np.ndarray):
        return np.random.default_rng(seed).standard_normal(shape)
    return jax.random.normal(jax.random.key(seed), shape, centre.dtype)


def _is_weak(z: Array, pull: Array, axis: int) -> Array:
    return (z * pull).sum(axis) < _LEAST_PULL * (z * z).sum(axis)
