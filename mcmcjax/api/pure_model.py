"""The target of `warmup` and `run`, traced afresh and checked as far as its values are known."""

import contextlib
from typing import Any

import jax
import numpy as np

from mcmcjax.api.model import recorded_program
from mcmcjax.core.arrays import PyTree, evenly_spaced, is_continuous, is_traced
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.machine import fetch
from mcmcjax.core.target import LogDensity, Target
from mcmcjax.tracing import casts
from mcmcjax.tracing.advice import explaining
from mcmcjax.tracing.broadcasts import check_broadcasts
from mcmcjax.tracing.indices import check_indices, has_indices, trial_positions
from mcmcjax.tracing.program import Program
from mcmcjax.tracing.target import TracedTarget


def traced(
    log_density: LogDensity, kernel: Kernel, positions: PyTree, observe: Any = None
) -> tuple[TracedTarget, Program | None]:
    """The target and `observe`, for positions like these, with a leading axis of chains."""
    target, position = Target.of(log_density), one_of(positions)
    with explaining("The log density"):
        density = TracedTarget.of(target, position)
    check_broadcasts(density.density, target)
    with explaining("The log density, or a function of the kernel,"):
        density = density.for_kernel(kernel, target, position)
    if observe is None:
        return density, None
    with explaining("observe"):
        return density, recorded_program(observe, target, position)


def check_model(log_density: LogDensity, density: TracedTarget, positions: PyTree) -> None:
    """Refuse indices out of range, and data that float32 changes, where the chains stand."""
    target, program = Target.of(log_density), density.density
    if is_traced(program) or not (has_indices(program) or _may_be_rounded(target, program)):
        return
    is_known = not is_traced(positions) and len(jax.tree.leaves(positions)[0]) > 1
    # Under the caller's `jit`, data that are known can still be checked now.
    with jax.core.eval_context():
        origin = jax.tree.map(lambda v: np.zeros(v.shape[1:], v.dtype), positions)
        known = fetch(evenly_spaced(positions, casts.POINTS)) if is_known else None
        check_indices(program, target, known if is_known else trial_positions(target, origin))
        if _may_be_rounded(target, program):
            _check_casts(
                target, program, origin, known if known is None else casts.spread_evenly(known)
            )


def _may_be_rounded(target: Target, program: Program) -> bool:
    if jax.enable_x64.value:
        return False
    casts.check_integers(target, program.inputs)
    has_integers = any(array.dtype.kind in "iu" for array in program.captured)
    return has_integers or any(map(casts.is_suspect, program.constants))


def _check_casts(target: Target, program: Program, origin: PyTree, points: PyTree | None) -> None:
    wide = jax.tree.map(lambda v: v.astype(float) if is_continuous(v) else v, origin)
    # A density that was written for float32 alone is compared with itself.
    with contextlib.suppress(TypeError), jax.enable_x64(True):
        program = TracedTarget.of(target, wide).density
    casts.check_integers(target, program.captured)
    rounded = casts.already_rounded(target, program)
    if cause := casts.find_coarse_data(program, target, points, rounded, will_round=True):
        raise ValueError(f"{cause} {casts.REMEDY}, or turn on jax_enable_x64.")


def one_of(positions: PyTree) -> PyTree:
    """The shapes and dtypes of one chain's position."""

    def form(leaf: jax.Array) -> Any:
        if is_traced(leaf):  # which may belong to the caller's mesh
            return leaf[0]
        return jax.ShapeDtypeStruct(leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype))

    return jax.tree.map(form, positions)
