"""Whether float32 changes the model: its data, its value, or where it is defined."""

import jax
import numpy as np

from mcmcjax.adaptation.window import count_chains, typical_drop
from mcmcjax.core.arrays import PyTree, is_continuous, take
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Fault, left_support
from mcmcjax.core.precision import FLOAT32
from mcmcjax.sampling import describe
from mcmcjax.sampling.motion.chains import Chains
from mcmcjax.sampling.motion.stretch import Stretch
from mcmcjax.sampling.problems import Problem
from mcmcjax.tracing import casts

# An error of this sd in the log density changes probabilities by a tenth.
TOLERATED_NOISE = 0.1
_IN_FLOAT64 = 'run in float64, with dtype="float64" or with no dtype'


def find_changed_model(chains: Chains, states: PyTree, at_a_fault: bool = False) -> Problem | None:
    """Compare with float64 at some states, whose axes are (row, chain, ...).

    At a fault the chains may be anywhere, so only the data are looked at.
    """
    model = chains.model
    is_float32 = model.dtype == FLOAT32
    if not (is_float32 or model.rounded):
        return None
    visited = casts.spread_evenly(_flattened(states))
    reference = model.exact or model.traced.density
    cause = casts.find_coarse_data(
        reference, model.target, visited.position, model.rounded, is_float32
    )
    if cause:
        return Problem("round_off", cause, f"{casts.REMEDY}{f', or {_IN_FLOAT64}' * is_float32}.")
    if at_a_fault or not (is_float32 and model.exact and hasattr(visited, "log_density")):
        return None
    exact = casts.log_densities(model.exact, visited.position)
    error = casts.disagreement(visited.log_density, exact, visited.position)
    if error <= TOLERATED_NOISE:
        return None
    return Problem(
        "round_off",
        f"Round-off or overflow in float32 and 32-bit integers changes the log density by "
        f"{error:.2g} from one point to another.",
        f"Centre and scale the data and the constants in the density, or {_IN_FLOAT64}.",
    )


def find_lost_region(chains: Chains, stretch: Stretch) -> Problem | None:
    """Look for mass that the chains cannot reach, since only float32 is not finite there."""
    model, faults = chains.model, stretch.tally.faults
    states, infos = stretch.unthinned
    was_stopped = faults[Fault.BOUNDARY] or faults[Fault.NAN_DENSITY]
    if not (was_stopped and model.dtype == FLOAT32 and model.exact):
        return None
    if isinstance(states, Point) and getattr(infos, "displacement", None) is not None:
        points = states.layout.unravel((states.x + infos.displacement)[left_support(infos.fault)])
    else:
        points = _just_beyond(_flattened(states.position), chains.dimension)
    points = casts.spread_evenly(points)
    exact = casts.log_densities(model.exact, points)
    floor = np.median(chains.states.log_density) - typical_drop(chains.dimension)
    lost = (exact > floor) & np.isfinite(exact)
    if lost.any():
        rough = casts.log_densities(model.traced.density, points)
        lost &= ~np.isfinite(rough)
    if not lost.any():
        return None
    point = describe.describe_point(model.target, take(points, lost.argmax()))
    return Problem(
        "round_off",
        f"In float32 the log density is {rough[lost.argmax()]} at {point}, where in float64 it has "
        "mass. Round-off or overflow is the cause, as in the Cholesky factor of a nearly singular "
        "matrix.",
        f"Make that step more stable, as with a larger jitter, or {_IN_FLOAT64}.",
    )


def _flattened(tree: PyTree) -> PyTree:
    """The later rows of each chain along one axis, with at least enough points to compare."""
    chains = len(jax.tree.leaves(tree)[0][0])
    rows = np.s_[-max(4 * casts.POINTS // chains, 1) :]
    return jax.tree.map(lambda leaf: np.concatenate(leaf[rows]), tree)


def _just_beyond(positions: PyTree, dimension: int) -> PyTree:
    """Points of a normal that is a little wider than some positions are."""
    partners = np.random.default_rng(0).permutation(count_chains(positions))

    def mixed(u: np.ndarray) -> np.ndarray:
        if not is_continuous(u):
            return u
        centre = u.mean(0)
        return centre + (u + u[partners] - 2 * centre) * (0.5 + 1 / dimension) ** 0.5

    return jax.tree.map(mixed, positions)
