"""Whether float32 changes the model: its data, its value, or where it is defined."""

import jax
import numpy as np

from mcmcjax.api.backend import Backend
from mcmcjax.api.problems import Problem
from mcmcjax.core.arrays import PyTree, evenly_spaced, namespace, take
from mcmcjax.core.precision import FLOAT32
from mcmcjax.engine.evidence import Block
from mcmcjax.tracing import casts

SOME_CHAINS, _SOME_ROWS = 16, 8  # that the host looks at
# An error of this sd in the log density changes probabilities by a tenth.
TOLERATED_NOISE = 0.1
IN_FLOAT64 = 'run in float64, with dtype="float64" or with no dtype'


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
    visited = casts.spread_evenly(flattened(some_rows(backend, block)))
    reference = model.exact or model.traced.density
    cause = casts.find_coarse_data(
        reference, model.target, visited.position, model.rounded, is_float32
    )
    if cause:
        return Problem("round_off", cause, f"{casts.REMEDY}{f', or {IN_FLOAT64}' * is_float32}.")
    if at_a_fault or not (is_float32 and model.exact and hasattr(visited, "log_density")):
        return None
    held = visited.log_density
    if getattr(model.source.kernel, "estimates_density", False):
        held = casts.log_densities(model.traced.density, visited.position)
    exact = casts.log_densities(model.exact, visited.position)
    error = casts.disagreement(held, exact, visited.position)
    if error <= TOLERATED_NOISE:
        return None
    return Problem(
        "round_off",
        f"Round-off or overflow in float32 and 32-bit integers changes the log density by "
        f"{error:.2g} from one point to another.",
        f"Centre and scale the data and the constants in the density, or {IN_FLOAT64}.",
    )


def flattened(tree: PyTree) -> PyTree:
    return jax.tree.map(np.concatenate, tree)
