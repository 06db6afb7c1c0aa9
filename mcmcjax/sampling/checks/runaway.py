"""Signs that the density has no finite integral, so that the chains leave and never return."""

import jax
import numpy as np

from mcmcjax.adaptation.window import typical_drop
from mcmcjax.core.arrays import PyTree, is_continuous
from mcmcjax.core.euclidean import Point
from mcmcjax.core.layout import Layout
from mcmcjax.sampling import describe
from mcmcjax.sampling.motion.chains import Chains
from mcmcjax.sampling.problems import Problem

# No proper posterior in any sensible unit reaches these, and their squares are still finite.
_FARTHEST = {"float32": 1e17, "float64": 1e40}
# A spread this many times the width that the other parameters leave is beyond float64 anyway.
_LONGEST_RIDGE = 1e10
# One wild chain in burn-in is no proof, so it takes this share of them.
_QUORUM = 0.25
# Within this of zero no constraint overflows, and a runaway will show later if there is one.
_NEARBY = 50


def find_runaway(chains: Chains) -> Problem | None:
    """Name the parameters in which the chains run away, if they do."""
    leaves = filter(is_continuous, jax.tree.leaves(chains.states.position))
    if all(leaf.min(initial=0) > -_NEARBY and leaf.max(initial=0) < _NEARBY for leaf in leaves):
        return None
    names = _out_of_range(chains)
    if isinstance(chains.states, Point):
        names = names or _endless_ridge(chains) or _endless_ray(chains)
    if not names:
        return None
    return Problem(
        "improper",
        f"The chains run away in {names}: the density is flat or keeps rising that way, so it has "
        "no finite integral.",
        "Check that the density uses each parameter, that its sign is right, and that each has a "
        "proper prior. If the posterior really is that wide, rescale the parameters.",
    )


def _out_of_range(chains: Chains) -> str:
    def beyond(tree: PyTree, limit: float) -> str:
        distance = np.abs(Layout.of(tree, 1).ravel(tree).astype(float))
        if np.mean(~(distance < limit), axis=0).max() < _QUORUM:
            return ""
        return describe.coordinates(tree, ~(distance.max(0) < limit**0.5), batch_axes=1)

    position, dtype = chains.states.position, chains.model.dtype
    # A constraint can hide a runaway, by mapping it to a bound, or halt one, by overflowing.
    params = chains.model.target.constrain(position)
    return beyond(position, _FARTHEST[dtype.name]) or beyond(params, np.finfo(dtype).max ** 0.9)


def _endless_ridge(chains: Chains) -> str:
    states = chains.states
    if states.gradient is None or chains.count < 4:
        return ""
    # Chains that are still falling towards the mass also have wide positions and steep gradients.
    level_gap = np.ptp(np.sort(states.log_density)[chains.count // 4 :])
    if level_gap > 100 * typical_drop(chains.dimension):
        return ""
    spreads = (np.median(np.abs(v - np.median(v, 0)), 0) for v in (states.x, states.gradient))
    length = np.multiply(*spreads, dtype=float)
    return describe.coordinates(states.position, length > _LONGEST_RIDGE, batch_axes=1)


def _endless_ray(chains: Chains) -> str:
    """Look far ahead along the way that the chains have come, once they have come a long way."""
    states = chains.states
    travelled = states.x - chains.origin.x
    distance = np.median(np.abs(travelled), 0)
    if distance.max() < 1e3:
        return ""
    leading = distance > 1e-3 * distance.max()
    farthest = _FARTHEST[chains.model.dtype.name] ** 0.75
    ahead = states.x + travelled * leading * max(farthest / distance.max(), 1e3)
    level = chains.log_density_at(states.layout.unravel(ahead.astype(states.x.dtype)))
    endless = np.mean(level > states.log_density - typical_drop(chains.dimension)) >= _QUORUM
    return describe.coordinates(states.position, leading & endless, batch_axes=1)
