"""Signs that the density has no finite integral, so that the chains leave and never return."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mcmcjax.adaptation.window import typical_drop
from mcmcjax.core.arrays import Array, PyTree, evenly_spaced, is_continuous, namespace, when
from mcmcjax.core.euclidean import Point
from mcmcjax.core.layout import Layout
from mcmcjax.core.target import Density
from mcmcjax.engine.run import Run

# No proper posterior in any sensible unit reaches these, and their squares are still finite.
_FARTHEST = {"float32": 1e17, "float64": 1e40}
# A spread this many times the width that the other parameters leave is beyond float64 anyway.
_LONGEST_RIDGE = 1e10
# One wild chain in burn-in is no proof, so it takes this share of them.
_QUORUM = 0.25
# Within this of zero no constraint overflows, and a runaway will show later if there is one.
_NEARBY = 50
_MOST_CHAINS = 64


def is_far_out(states: Any) -> Any:
    """Whether any chain is far enough from zero for `runaway` to have something to find."""
    xp, leaves = namespace(states), filter(is_continuous, jax.tree.leaves(states.position))
    return ~xp.asarray([(abs(leaf) < _NEARBY).all() for leaf in leaves], bool).all()


def runaway(run: Run, target: Density, evaluate: Callable[[PyTree], Any]) -> Array:
    """A mask of the flat coordinates in which the chains run away."""
    states, origin = evenly_spaced((run.chains.states, run.origin), _MOST_CHAINS)
    xp, position = namespace(states), states.position
    dtype = np.result_type(
        np.float32, *(u.dtype for u in jax.tree.leaves(position) if is_continuous(u))
    )
    farthest = _FARTHEST[dtype.name]
    found = _beyond(position, farthest)
    # A constraint can hide a runaway, by mapping it to a bound, or halt one, by overflowing.
    overflows = jax.tree.map(_overflows, position, target.constrain(position))
    found = xp.where(found.any(), found, Layout.of(overflows).ravel(overflows))
    if not isinstance(states, Point):
        return found
    found = xp.where(found.any(), found, _endless_ridge(states))
    travelled = states.x - states.layout.ravel(origin)
    has_come_far = ~found.any() & (xp.median(abs(travelled), 0).max() >= 1e3)
    return when(has_come_far, lambda: _endless_ray(states, travelled, farthest, evaluate), found)


def _beyond(tree: PyTree, limit: float) -> Array:
    distance = namespace(tree).abs(1.0 * Layout.of(tree, 1).ravel(tree))
    has_quorum = (~(distance < limit)).mean(0).max(initial=0) >= _QUORUM
    return has_quorum & ~(distance.max(0) < limit**0.5)


def _overflows(u: Array, x: Array) -> Array:
    """Which entries of an unconstrained leaf have a parameter near the end of its dtype's range."""
    found = _beyond(x, float(np.finfo(x.dtype if is_continuous(x) else np.float32).max) ** 0.9)
    return (
        found.reshape(u.shape[1:])
        if u.shape == x.shape
        else namespace(u).full(u.shape[1:], found.any())
    )


def _endless_ridge(states: Point) -> Any:
    xp, (chains, dimension) = namespace(states), states.x.shape
    if states.gradient is None or chains < 4:
        return False
    # Chains that are still falling towards the mass also have wide positions and steep gradients.
    is_level = xp.ptp(xp.sort(states.log_density)[chains // 4 :]) <= 100 * typical_drop(dimension)
    x, gradient = (xp.median(abs(v - xp.median(v, 0)), 0) for v in (states.x, states.gradient))
    return is_level & (x * gradient > _LONGEST_RIDGE)


def _endless_ray(
    states: Point, travelled: Array, farthest: float, evaluate: Callable[[PyTree], Any]
) -> Array:
    """Look far ahead along the way that the chains have come."""
    xp = namespace(states)
    distance = xp.median(abs(travelled), 0)
    leading = distance > 1e-3 * distance.max()
    # A parameter that starts at a huge value may have a width of that size too.
    reach = xp.maximum(farthest**0.75, 1e3 * (leading * xp.median(abs(states.x), 0)).max())
    ahead = states.x + travelled * leading * xp.maximum(reach / distance.max(), 1e3)
    level = evaluate(states.layout.unravel(ahead.astype(states.x.dtype))).log_density
    return leading & ((level > states.log_density - typical_drop(len(leading))).mean() >= _QUORUM)
