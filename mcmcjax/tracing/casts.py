"""Numbers that 32 bits cannot hold, such as Julian dates, Unix times and large counts."""

import contextlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from mcmcjax.core import precision
from mcmcjax.core.arrays import PyTree, count_values, is_continuous, is_traced, take
from mcmcjax.core.target import Target
from mcmcjax.tracing.cache import per_model
from mcmcjax.tracing.entries import entries, name_of
from mcmcjax.tracing.program import Program

POINTS = 64  # at which densities are compared
REMEDY = "Subtract an offset from it, such as its smallest value, while it is still in float64"
# A change of this sd in the log density moves a mean by the Monte Carlo error at an ESS of 1,000.
TOLERATED_CHANGE = 0.03
# Limits on float32's spacing over the data's sd. The first is reached about 100 sds from zero.
_SUSPECT, _HOPELESS = 1e-5, 0.1
_MOST_ROWS = 4096


def check_integers(target: Target, arrays: Iterable[Any]) -> None:
    """Refuse integers that would wrap around in 32 bits."""
    for array in arrays:
        is_wide = isinstance(array, np.ndarray) and array.dtype in (np.int64, np.uint64)
        if is_wide and not -(2**31) <= array.min(initial=0) <= array.max(initial=0) < 2**31:
            raise ValueError(
                f"With float32, JAX's integers have 32 bits, and those in {name_of(target, array)} "
                "are too large for that. Subtract an offset from them, or run in float64."
            )


def already_rounded(target: Target, program: Program) -> tuple[np.ndarray, ...]:
    """The entries and captured arrays that came in float32, and are coarse for their spread."""
    arrays = [*(array for _, array in entries(target)), *program.captured]
    return tuple(np.asarray(a) for a in arrays if a.dtype == np.float32 and is_suspect(a))


def is_suspect(array: Any) -> bool:
    """Whether rounding an array to float32 might matter, or might have mattered."""
    return not is_traced(array) and _coarseness(array) > _SUSPECT


def find_coarse_data(
    program: Program,
    target: Target,
    positions: PyTree | None,
    rounded: tuple[np.ndarray, ...],
    will_round: bool,
) -> str | None:
    """A sentence that names an array whose rounding to float32 changes the posterior, if any does.

    `program` should be in float64. `rounded` arrays have been rounded already, and the rest only if
    `will_round`. Without `positions` from the posterior, only an obvious case is found.
    """
    if not (rounded or will_round):
        return None
    for place, constant in enumerate(program.constants):
        is_rounded = any(np.array_equal(constant, other, equal_nan=True) for other in rounded)
        if not (is_rounded or (will_round and is_suspect(constant))):
            continue
        array = np.asarray(constant)
        if positions is None:
            given = array.astype(np.float32) if is_rounded else array
            matters = array.size > 1 and _coarseness(given) > _HOPELESS
        else:
            constants = list(program.constants)
            constants[place] = _nudged(array) if is_rounded else _round(array)
            changed = log_densities(program.with_constants(constants), positions)
            change = disagreement(log_densities(program, positions), changed, positions)
            # A step to the next float32 is √12 times the sd of a rounding error.
            matters = change > TOLERATED_CHANGE * (12**0.5 if is_rounded else 1)
        if matters:
            return _describe(target, array, is_rounded)
    return None


def disagreement(first: np.ndarray, second: np.ndarray, positions: PyTree) -> float:
    """The sd of the difference of two log densities, scaled down if the points lie far out."""
    both = np.isfinite(first) & np.isfinite(second)
    if not both.any():
        return np.inf if np.isfinite(first).any() else 0.0
    first, second = first[both].astype(float), second[both].astype(float)
    # Over a posterior, the log density has an sd of about √(d/2).
    usual = 2 * count_values(take(positions, 0)) ** 0.5
    return float(np.std(first - second) / max(np.std(first) / usual, 1.0))


def log_densities(program: Program, positions: PyTree) -> np.ndarray:
    """A density at each position, in the precision that it was traced in."""
    is_wide = any(aval.dtype.itemsize == 8 for aval in program.code.jaxpr.in_avals)
    needs_cpu = is_wide and precision.platform() == "tpu"
    with (
        precision.working_precision(precision.FLOAT64 if is_wide else precision.FLOAT32),
        jax.default_device("cpu") if needs_cpu else contextlib.nullcontext(),
    ):
        evaluate = Program.each if program.python_functions() else _log_densities
        return np.asarray(evaluate(*jax.device_get((program, positions))))


def spread_evenly(positions: PyTree) -> PyTree:
    """`POINTS` of some positions, so that one compiled program serves every comparison."""
    count = len(jax.tree.leaves(positions)[0])
    return take(positions, np.arange(POINTS) * count // POINTS)


@per_model
def _log_densities(program: Program, positions: PyTree) -> jax.Array:
    return jax.lax.map(program, positions)


def _round(array: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return array.astype(np.float32).astype(array.dtype)


def _nudged(array: np.ndarray) -> np.ndarray:
    towards = np.random.default_rng(0).choice(np.array([-np.inf, np.inf], np.float32), array.shape)
    return np.nextafter(array.astype(np.float32), towards).astype(array.dtype)


def _coarseness(array: Any) -> float:
    """The gap between float32 numbers over the spread of the values, in the worst column.

    It is zero if float32 holds the values exactly, with no sign that they have been rounded.
    """
    if not array.size or not (is_continuous(array) or array.dtype in (np.int64, np.uint64)):
        return 0.0
    values = np.atleast_1d(np.asarray(array))
    values = values[:: -(-len(values) // _MOST_ROWS) | 1]
    with np.errstate(all="ignore"):
        rounded, known = values.astype(np.float32), np.isfinite(values)
        is_exact = rounded == values
        if values.dtype == np.float32:
            is_whole = (np.abs(values) < 2**24) & (values == np.rint(values))
            is_exact = is_whole | (rounded.view(np.uint32) % 256 == 0)
        gap = np.nan_to_num(np.spacing(np.abs(rounded)).astype(float), nan=np.inf)
        gap = np.where(is_exact | ~known, 0.0, gap).max(0)
        filled = np.where(known, values, np.where(known, values, -np.inf).max(0)).astype(float)
        spread = (filled - filled[0]).std(0)
        return float(np.max(gap / np.where(spread > 0, spread, 1.0)))


def _describe(target: Target, array: np.ndarray, is_rounded: bool) -> str:
    values = np.abs(array.astype(float))
    largest = values.max(where=np.isfinite(values), initial=0.0)
    name, gap = name_of(target, array), 2.0 ** (np.floor(np.log2(largest)) - 23)
    cause = f"{name} is in float32, as `jnp.array` makes it by default, which is too coarse for it"
    cause = cause if is_rounded else f"float32 is too coarse for {name}"
    return f"Round-off: {cause}. Near {largest:.6g} its numbers are {gap:.3g} apart."
