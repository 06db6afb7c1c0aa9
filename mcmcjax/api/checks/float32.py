"""Whether float32 changes the model: its data, its value, or where it is defined."""

from collections.abc import Callable

import jax
import numpy as np

from mcmcjax.adaptation.window import typical_drop
from mcmcjax.api import describe
from mcmcjax.api.backend import Backend
from mcmcjax.api.problems import Problem
from mcmcjax.core.arrays import PyTree, count_chains, evenly_spaced, is_continuous, namespace, take
from mcmcjax.core.layout import Layout
from mcmcjax.core.precision import FLOAT32
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.evidence import Block
from mcmcjax.tracing import casts

SOME_CHAINS, _SOME_ROWS = 16, 8  # that the host looks at
# An error of this sd in the log density changes probabilities by a tenth.
TOLERATED_NOISE = 0.1
_IN_FLOAT64 = 'run in float64, with dtype="float64" or with no dtype'


def some_rows(backend: Backend, block: Block) -> PyTree:
    """A few states from throughout a block, on the host, with axes (row, chain, ...)."""
    return backend.get(_some_rows, block)


def _some_rows(block: Block) -> PyTree:
    rows = (namespace(block).arange(1, _SOME_ROWS + 1) * block.steps - 1) // _SOME_ROWS
    return evenly_spaced(take(block.rows.states, rows), SOME_CHAINS, axis=1)


def find_changed_model(backend: Backend, block: Block, at_a_fault: bool = False) -> Problem | None:
    """Compare with float64 where the chains were.

    At a fault the chains may be anywhere, so only the data are looked at.
    """
    model = backend.model
    is_float32 = model.dtype == FLOAT32
    if not (is_float32 or model.rounded):
        return None
    visited = casts.spread_evenly(_flattened(some_rows(backend, block)))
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


def find_lost_region(backend: Backend, block: Block, stopped: Callable[[], Rows]) -> Problem | None:
    """Look for mass that the chains cannot reach, since only float32 is not finite there.

    `stopped` gives some transitions whose proposals had no finite density.
    """
    model = backend.model
    if not (model.dtype == FLOAT32 and model.exact):
        return None
    visited, dimension = (
        _flattened(some_rows(backend, block)),
        Layout.of(model.source.position).size,
    )
    proposals = stopped().proposals()
    points = _just_beyond(visited.position, dimension) if proposals is None else proposals.position
    points = casts.spread_evenly(points)
    exact = casts.log_densities(model.exact, points)
    floor = np.median(visited.log_density) - typical_drop(dimension)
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
    return jax.tree.map(np.concatenate, tree)


def _just_beyond(positions: PyTree, dimension: int) -> PyTree:
    """Points of a normal that is a little wider than some positions are."""
    partners = np.random.default_rng(0).permutation(count_chains(positions))

    def mixed(u: np.ndarray) -> np.ndarray:
        if not is_continuous(u):
            return u
        centre = u.mean(0)
        return centre + (u + u[partners] - 2 * centre) * (0.5 + 1 / dimension) ** 0.5

    return jax.tree.map(mixed, positions)
