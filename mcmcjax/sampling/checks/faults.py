"""Signs, in any stretch of a run, that the density itself is at fault. More draws cannot help."""

from typing import Any

import numpy as np

from mcmcjax.adaptation.window import Phase, typical_drop
from mcmcjax.core.arrays import take
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Fault
from mcmcjax.core.layout import named_leaves
from mcmcjax.sampling import describe
from mcmcjax.sampling.checks.float32 import find_changed_model, find_lost_region
from mcmcjax.sampling.checks.runaway import find_runaway
from mcmcjax.sampling.motion.chains import Chains
from mcmcjax.sampling.motion.stretch import Stretch
from mcmcjax.sampling.problems import Problem
from mcmcjax.tracing import entries

# Where proposals cannot be rebuilt: a larger share of NaN gradients is no mere overflow in a tail.
_TOLERATED_NAN_GRADIENTS = 0.002


def find_fault(chains: Chains, stretch: Stretch, phase: Phase) -> Problem | None:
    """The first fault of the user's functions that shows in a stretch."""
    states = stretch.unthinned[0]
    chains.check_indices(states.position, batch_axes=2)
    fault = (
        _nan_proposal(chains, stretch)
        or find_runaway(chains)
        or _infinite_density(chains, stretch)
        or (None if phase == Phase.BURN_IN else _nan_gradient(chains, stretch))
    )
    if fault:
        return find_changed_model(chains, states, at_a_fault=True) or fault
    return None if phase == Phase.BURN_IN else find_lost_region(chains, stretch)


def _nan_proposal(chains: Chains, stretch: Stretch) -> Problem | None:
    if not stretch.tally.faults[Fault.NAN_PROPOSAL]:
        return None
    return Problem(
        "nan_proposal",
        f"The proposal for {_culprits(stretch, Fault.NAN_PROPOSAL)}, or its log_proposal, returned "
        f"NaN near {_point_before(chains, stretch, Fault.NAN_PROPOSAL)}.",
        "Look for a root or a log of a negative number, or a scale that is not positive.",
    )


def _infinite_density(chains: Chains, stretch: Stretch) -> Problem | None:
    if not stretch.tally.faults[Fault.INFINITE_DENSITY]:
        return None
    proposals = _proposals(chains, stretch, Fault.INFINITE_DENSITY)
    if proposals is None:
        where = f"near {_point_before(chains, stretch, Fault.INFINITE_DENSITY)}."
    else:
        position = take(proposals, 0).position
        where = f"at {describe.describe_point(chains.model.target, position)}."
        where += chains.model.target.blame(position)
    return Problem(
        "infinite_density",
        f"The log density is +inf {where}",
        "Look for a log of zero with the wrong sign, a division by zero, or a scale that can reach "
        "zero. To exclude a region, return -inf there.",
    )


def _nan_gradient(chains: Chains, stretch: Stretch) -> Problem | None:
    count = stretch.tally.faults[Fault.NAN_GRADIENT]
    if not count:
        return None
    proposals = _proposals(chains, stretch, Fault.NAN_GRADIENT)
    if proposals is None:
        if count <= max(_TOLERATED_NAN_GRADIENTS * stretch.tally.steps * chains.count, 1):
            return None
        names = _culprits(stretch, Fault.NAN_GRADIENT)
        where = f"near {_point_before(chains, stretch, Fault.NAN_GRADIENT)}"
        culprits = entries.non_finite(chains.model.target)
    else:
        # Overflow far out in the tails excludes no mass, and is only counted.
        floor = np.median(chains.states.log_density) - 2 * typical_drop(chains.dimension)
        matters = (proposals.log_density > floor) & ~np.isfinite(proposals.gradient).all(-1)
        if not matters.any():
            return None
        state = take(proposals, matters.argmax())
        names = describe.non_finite_gradient(state)
        where = f"at {describe.describe_point(chains.model.target, state.position)}"
        culprits = chains.model.culprits(state.position)
    return Problem(
        "nan_gradient",
        f"The gradient for {names} is NaN or infinite {where}, where the density is finite, so "
        f"the chains cannot go there.{culprits}",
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


def _point_before(chains: Chains, stretch: Stretch, fault: Fault) -> str:
    """Where a chain stood when its proposal had a fault."""
    states, infos = stretch.unthinned
    first = tuple(np.argwhere(infos.fault == fault)[0])
    return describe.describe_point(chains.model.target, take(states.position, first))


def _culprits(stretch: Stretch, fault: Fault) -> str:
    """The blocks that had a fault, or else all the parameters."""
    states, infos = stretch.unthinned
    blocks = (getattr(infos, "blocks", None) or {}).items()
    names = [f"block {n!r}" for n, own in blocks if np.any(getattr(own, "fault", 0) == fault)]
    return describe.listing(names or list(named_leaves(states.position)))
