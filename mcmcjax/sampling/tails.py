"""Whether a target that looks normal where the chains have been has a heavy tail further out.

A sampler that is exact on a normal proposes as a normal would. It may finish before any chain has
entered such a tail, with no sign in its diagnostics. So the warm-up looks there itself.
"""

import math

import numpy as np

from mcmcjax.adaptation.window import Window
from mcmcjax.sampling.chains import Chains

# One point in twelve lies beyond _FAR sds on any given side, so 64 rarely miss it.
_POINTS, _SPREAD, _FAR = 64, 2.5, 3.5
_LEAST_PULL = 0.2  # as a share of a normal's


def has_heavy_tail(chains: Chains, window: Window, rng: np.random.Generator) -> bool:
    """Whether the pull back to the centre fails, in some direction, at points spread widely."""
    covariance, centre = chains.kernel.covariance, window.mean(window.states.x)
    for _ in range(math.ceil(_POINTS / chains.count)):
        z = _SPREAD * rng.standard_normal((chains.count, chains.dimension))
        points = chains.stand_at(chains.states.layout.unravel(centre + covariance.color(z)))
        lacking = z + covariance.pull(points.gradient)  # zero for a normal
        size = np.linalg.norm(lacking, axis=1)
        distance = (z * lacking).sum(1) / size
        is_weak = (distance > _FAR) & (size > (1 - _LEAST_PULL) * distance)
        if (is_weak & np.isfinite(points.log_density)).any():
            return True
    return False
