"""Signs, in any stretch of a run, that the density itself is at fault. More draws cannot help."""

from typing import Any

import jax
import numpy as np

from mcmcjax.adaptation.window import Phase, typical_drop
from mcmcjax.core.arrays import is_continuous
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Fault
from mcmcjax.sampling import describe
from mcmcjax.sampling.chains import Chains
from mcmcjax.sampling.problems import Problem
from mcmcjax.sampling.runaway import find_runaway
from mcmcjax.sampling.stretch import Stretch


def find_fault(chains: Chains, stretch: Stretch, phase: Phase) -> Problem | None:
    """The first fault of the density that shows in a stretch."""
    return (
        find_runaway(chains)
        or _infinite_density(chains, stretch)
        or (None if phase == Phase.BURN_IN else _nan_gradient(chains, stretch))
    )


def _infinite_density(chains: Chains, stretch: Stretch) -> Problem | None:
    if not stretch.tally.faults[Fault.INFINITE_DENSITY]:
        return None
    proposals = _proposals(chains, stretch, Fault.INFINITE_DENSITY)
    states, infos = stretch.unthinned
    before = describe.take(states, infos.fault == Fault.INFINITE_DENSITY)
    state = describe.take(before if proposals is None else proposals, 0)
    point = describe.describe_point(chains.model.target, state.position)
    return Problem(
        "infinite_density",
        f"The log density is +inf {'near' if proposals is None else 'at'} {point}.",
        "Look for a log of zero with the wrong sign, a division by zero, or a scale that can reach "
        "zero. To exclude a region, return -inf there.",
    )


def _nan_gradient(chains: Chains, stretch: Stretch) -> Problem | None:
    if not stretch.tally.faults[Fault.NAN_GRADIENT]:
        return None
    proposals = _proposals(chains, stretch, Fault.NAN_GRADIENT)
    if proposals is None:
        return None
    # Overflow far out in the tails excludes no mass, and is only counted.
    floor = np.median(chains.states.log_density) - 2 * typical_drop(chains.dimension)
    matters = (proposals.log_density > floor) & ~np.isfinite(proposals.gradient).all(-1)
    if not matters.any():
        return None
    state = describe.take(proposals, matters.argmax())
    return Problem(
        "nan_gradient",
        f"The gradient for {describe.non_finite_gradient(state)} is NaN or infinite at "
        f"{describe.describe_point(chains.model.target, state.position)}, where the density is "
        f"finite, so the chains cannot go there.{chains.model.spoiled_data()}",
        describe.NAN_GRADIENT_REMEDY,
    )


def _proposals(chains: Chains, stretch: Stretch, fault: Fault) -> Any:
    """The states at some proposals that had a fault, if they can be rebuilt."""
    states, infos = stretch.unthinned
    displacement = getattr(infos, "displacement", None)
    if displacement is None or not isinstance(states, Point):
        return None
    points = (states.x + displacement)[infos.fault == fault]
    return chains.evaluate(states.layout.unravel(np.resize(points, chains.states.x.shape)))


def continuous_leaves(position: Any) -> Any:
    """The position without its discrete leaves."""
    return jax.tree.map(lambda leaf: leaf if is_continuous(leaf) else None, position)
