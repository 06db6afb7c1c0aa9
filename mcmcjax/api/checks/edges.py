"""Mass that runs up to an edge of the floating-point numbers, and is cut off there."""

from collections.abc import Callable

import jax
import numpy as np

from mcmcjax.adaptation.window import typical_drop
from mcmcjax.api import describe
from mcmcjax.api.backend import Backend
from mcmcjax.api.checks.float32 import IN_FLOAT64, flattened, some_rows
from mcmcjax.api.problems import Problem
from mcmcjax.core.arrays import Array, PyTree, as_columns, count_chains, is_continuous, take
from mcmcjax.core.layout import Layout
from mcmcjax.core.precision import FLOAT32
from mcmcjax.core.target import Density
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.evidence import Block
from mcmcjax.tracing import casts

# Under a power law, about as much mass lies beyond the last number as in the last fifth of the way
# to it. It is tolerated up to this share, and up to the Monte Carlo error.
_NEAR, _TOLERATED_SHARE = 0.8, 0.035


def find_lost_region(backend: Backend, block: Block, stopped: Callable[[], Rows]) -> Problem | None:
    """Look for mass that the chains cannot reach, since only the arithmetic is not finite there.

    `stopped` gives some transitions whose proposals had no finite density.
    """
    model = backend.model
    exact = model.exact if model.dtype == FLOAT32 else None
    if not (exact or model.saturated):
        return None
    visited = flattened(some_rows(backend, block))
    drop = typical_drop(size := Layout.of(model.source.position).size)
    proposals = stopped().proposals()
    points = casts.spread_evenly(
        _just_beyond(visited.position, size) if proposals is None else proposals.position
    )
    for program, reach in (exact, drop), (model.saturated, drop / 2):
        if program is None:
            continue
        better = casts.log_densities(program, points)
        lost = np.isfinite(better) & (better > np.median(visited.log_density) - reach)
        if lost.any():
            lost &= ~np.isfinite(rough := casts.log_densities(model.traced.density, points))
        if lost.any():
            point = describe.describe_point(model.target, take(points, lost.argmax()))
            value = str(rough[lost.argmax()]).replace("nan", "NaN")
            return (
                _only_in_float32(value, point) if program is exact else _out_of_range(value, point)
            )
    return None


def find_mass_at_a_bound(backend: Backend, block: Block, ess: float) -> Problem | None:
    """Name a parameter with mass nearer to its bound than any floating-point number is."""
    model = backend.model
    if not model.target.constraints:
        return None
    shares = backend.get(_shares_near_bounds, block, model.traced.source)
    names = [name for name, (near, _) in shares.items() if near > min(_TOLERATED_SHARE, ess**-0.5)]
    if any(at_the_edge > 0.5 for _, at_the_edge in shares.values()):
        return Problem(
            "improper",
            f"The chains run away in {describe.listing(names)}: the density keeps rising towards "
            "a bound, so it has no finite integral.",
            "Give each a proper prior, and look for a scale that the data let fall to zero.",
        )
    if not names:
        return None
    return Problem(
        "round_off",
        f"Underflow: the mass of {describe.listing(names)} runs up to the last {model.dtype} "
        "number before a bound, and what lies beyond is cut off.",
        "Sample the log of the distance to the bound as a parameter of its own. If the density is "
        "flat in that log, as under a prior of 1/x, the posterior is improper.",
    )


def _shares_near_bounds(block: Block, target: Density) -> dict[str, tuple[Array, Array]]:
    """For each parameter, its entries' greatest shares of draws near the last number, and at it."""

    def share(holds: Array) -> Array:
        return (holds & as_columns(block.filled, holds)).mean(1).sum(0).max(initial=0) / block.steps

    parameters = target.parameters(block.rows.states.position)
    nearness = {name: constraint.nearness(u) for name, constraint, u in parameters}
    return {name: (share(each > _NEAR), share(each > 0.99)) for name, each in nearness.items()}


def _only_in_float32(value: str, point: str) -> Problem:
    return Problem(
        "round_off",
        f"In float32 the log density is {value} at {point}, where in float64 it has mass. "
        "Round-off or overflow is the cause, as in the Cholesky factor of a near-singular matrix.",
        f"Make that step more stable, as with a larger jitter, or {IN_FLOAT64}.",
    )


def _out_of_range(value: str, point: str) -> Problem:
    return Problem(
        "round_off",
        f"The log density is {value} at {point}, only because an exponential or a product "
        "overflows or underflows. The mass runs up to there, and is cut off.",
        "Compute in logs, as with `jnp.logaddexp`, `jax.nn.log_sigmoid` or a `logpdf`.",
    )


def _just_beyond(positions: PyTree, dimension: int) -> PyTree:
    """Points of a normal that is a little wider than some positions are."""
    partners = np.random.default_rng(0).permutation(count_chains(positions))

    def mixed(u: np.ndarray) -> np.ndarray:
        if not is_continuous(u):
            return u
        centre = u.mean(0)
        return centre + (u + u[partners] - 2 * centre) * (0.5 + 1 / dimension) ** 0.5

    return jax.tree.map(mixed, positions)
