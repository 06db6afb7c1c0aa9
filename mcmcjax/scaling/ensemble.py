"""A target with chains that start in its equilibrium."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mcmcjax.core.arrays import PyTree, take
from mcmcjax.core.data import as_array, is_number_list
from mcmcjax.core.layout import Layout
from mcmcjax.core.precision import FLOAT32, FLOAT64, working_precision
from mcmcjax.core.target import LogDensity, Target
from mcmcjax.tracing.advice import explaining
from mcmcjax.tracing.broadcasts import check_broadcasts
from mcmcjax.tracing.casts import log_densities
from mcmcjax.tracing.indices import check_indices
from mcmcjax.tracing.target import TracedTarget

LEAST_CHAINS = 8
# An error of this sd in the log density moves an acceptance rate by about 1e-4.
_TOLERATED_ROUND_OFF = 0.01


class Ensemble(NamedTuple):
    """`starts` has axes (chain, coordinate), or (population, walker, coordinate)."""

    target: Target
    layout: Layout
    starts: np.ndarray
    dtype: np.dtype

    @classmethod
    def at(cls, density: LogDensity, starts: PyTree) -> Self:
        """From positions along a leading axis, which the caller vouches for."""
        starts = jax.tree.map(
            lambda leaf: np.asarray(as_array(leaf)), starts, is_leaf=is_number_list
        )
        leading = {leaf.shape[:1] for leaf in jax.tree.leaves(starts)}
        if len(leading) != 1 or min(leading) < (LEAST_CHAINS,):
            raise ValueError(
                f"starts must hold at least {LEAST_CHAINS} draws from the target along a leading "
                f"axis, got shapes {jax.tree.map(np.shape, starts)}."
            )
        target, layout = Target.of(density), Layout.of(starts, batch_axes=1)
        flat = np.asarray(layout.ravel(starts), float)
        dtype = _precision(target, layout, flat)
        if not np.ptp(flat, axis=0).any():
            raise ValueError("The starts are all one point. They must be draws from the target.")
        return cls(target, layout, flat, dtype)

    @property
    def position(self) -> PyTree:
        """One of the starts, to trace functions with."""
        first = self.starts.reshape(-1, self.layout.size)[0]
        return self.layout.unravel(first.astype(self.dtype))


def exact_draws(density: Any, count: int, generator: np.random.Generator) -> PyTree:
    """The target's own draws, in float64."""
    key = jax.random.wrap_key_data(jax.device_put(seed_words(generator)), impl="threefry2x32")
    with jax.enable_x64(True):
        return jax.device_get(density.sample(key, count))


def seed_words(generator: np.random.Generator) -> np.ndarray:
    """A fresh seed for `Noise`."""
    return generator.integers(2**32, size=2, dtype=np.uint32)


def _precision(target: Target, layout: Layout, starts: np.ndarray) -> np.dtype:
    """float32, unless JAX is set to float64 or round-off would show in the acceptance."""
    exact = _log_densities(target, layout.unravel(starts), FLOAT64)
    if not np.isfinite(exact).all():
        raise ValueError(
            f"The log density is not finite at {np.sum(~np.isfinite(exact))} of {len(exact)} "
            "starts. They must be draws from the target, in the unconstrained space."
        )
    if jax.dtypes.canonicalize_dtype(float) == FLOAT64:
        return FLOAT64
    with np.errstate(all="ignore"):
        error = np.std(_log_densities(target, layout.unravel(starts), FLOAT32) - exact)
    return FLOAT32 if error < _TOLERATED_ROUND_OFF else FLOAT64


def _log_densities(target: Target, positions: PyTree, dtype: np.dtype) -> np.ndarray:
    with explaining("The log density"), working_precision(dtype):
        program = TracedTarget.of(target, take(positions, 0)).density
        if dtype == FLOAT64:
            check_broadcasts(program, target)
            check_indices(program, target, positions)
    return log_densities(program, positions)
