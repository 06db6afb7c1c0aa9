"""Indices out of range. JAX clamps or drops them in silence, which gives another posterior."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import lax

from mcmcjax.core.arrays import PyTree, is_continuous, namespace, rebuild, take
from mcmcjax.core.constraint import Integer
from mcmcjax.core.target import Target
from mcmcjax.tracing.cache import per_model
from mcmcjax.tracing.entries import holds_codes, name_of
from mcmcjax.tracing.index_sites import Interpreter, Site, is_indexing
from mcmcjax.tracing.jaxprs import equations
from mcmcjax.tracing.program import Program

_POINTS = 8  # checked in one call


def check_indices(program: Program, target: Target, positions: PyTree) -> bool:
    """Refuse an index out of range that changes the density at one of some positions.

    Returns whether the check must be repeated at other positions.
    """
    if not has_indices(program):
        return False
    count = len(jax.tree.leaves(positions)[0])
    points = take(positions, np.arange(_POINTS) * count // _POINTS)
    found, extremes = _extremes(program, points)
    needs_rechecking = False
    for number, (site, seen) in enumerate(zip(found.sites, jax.device_get(extremes), strict=True)):
        low, high = seen[:, 0].min(), seen[:, 1].max()
        complaint = _complaint(site, low, high, program, target)
        # Padding that a mask removes again is harmless.
        if complaint and _matters(program, points, number):
            raise ValueError(complaint)
        needs_rechecking |= bool(complaint) or site.varies
    return needs_rechecking


def has_indices(program: Program) -> bool:
    return any(map(is_indexing, equations(program.code.jaxpr)))


def trial_positions(target: Target, position: PyTree) -> PyTree:
    """A position, points around it, and points with its integers at their bounds."""
    rng = np.random.default_rng(0)

    def column(constraint: Any, u: np.ndarray) -> np.ndarray:
        rows = np.repeat(np.asarray(u)[None], _POINTS, 0)
        if is_continuous(u):
            rows[2:] += rng.uniform(-1, 1, rows[2:].shape).astype(rows.dtype)
        elif isinstance(constraint, Integer):
            for first, bound in enumerate((constraint.lower, constraint.upper), start=1):
                if bound is not None:
                    rows[first::3] = bound
        return rows

    return rebuild(position, (column(c, u) for _, c, u in target.parameters(position)))


def outermost(positions: PyTree, batch_axes: int) -> PyTree:
    """A few of a batch of positions: for some leaves, those with the lowest and highest entry."""
    flat = jax.tree.map(
        lambda u: u.reshape(math.prod(u.shape[:batch_axes]), *u.shape[batch_axes:]), positions
    )
    leaves = sorted((u for u in jax.tree.leaves(flat) if u.size), key=is_continuous)
    xp = namespace(flat)
    rows = [find(u) // u[0].size for u in leaves[:_POINTS] for find in (xp.argmin, xp.argmax)]
    return take(flat, xp.resize(xp.stack(rows), _POINTS))


def _complaint(site: Site, low: int, high: int, program: Program, target: Target) -> str:
    if site.codes is not None:
        codes = program.constants[site.codes]
        # Among lags, −1 means the last entry. Among the codes of groups it is a mistake.
        are_groups = high == site.length - 1 or np.size(codes) > site.length
        if low == -1 and high >= 0 and (are_groups or holds_codes(target, codes)):
            return (
                f"The log density indexes with {name_of(target, codes)}, which holds -1, the code "
                "that pandas gives a missing category. It would pick the last group. Drop those "
                f"rows, or give them a group of their own. If the last is meant, write "
                f"`index % {site.length}`."
            )
        if low < -site.length or high >= site.length:
            index = high if high >= site.length else low
            return _out_of_range(site, f"{index}, from {name_of(target, codes)}")
    elif high > site.length - site.width:
        return _out_of_range(site, str(high + site.width - 1))
    elif low < 0:
        return _out_of_range(site, "an index below its start")
    return ""


def _out_of_range(site: Site, index: str) -> str:
    return (
        f"The log density indexes an axis of length {site.length} with {index}. Indices count from "
        "0: subtract 1 from codes that start at 1, take a categorical column's `.cat.codes`, drop "
        "the code -1 of a missing category, and mind that integer(lo, hi) includes hi. To clip or "
        'drop such an index on purpose, pass mode="clip" or mode="drop".'
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Found:
    sites: tuple[Site, ...]


@per_model
def _extremes(program: Program, points: PyTree) -> tuple[_Found, list[jax.Array]]:
    """The lowest and highest index of each site. Only the indices' arithmetic is compiled."""
    interpreter = Interpreter()
    extremes = jax.vmap(lambda point: interpreter.run(program, point)[1])(points)
    return _Found(tuple(interpreter.sites)), extremes


def _matters(program: Program, points: PyTree, site: int) -> bool:
    """Whether the density depends on what a site finds beyond the array's ends."""
    first, *others = (
        np.asarray(_with_stand_in(program, points, number, stand_in))
        for number, stand_in in ((-1, 0), (site, 0), (site, 1), (site, 2))
    )
    return not all(np.array_equal(first, other, equal_nan=True) for other in others)


@per_model
def _with_stand_in(program: Program, points: PyTree, site: Any, stand_in: Any) -> jax.Array:
    return lax.map(lambda point: Interpreter(site, stand_in).run(program, point)[0], points)
