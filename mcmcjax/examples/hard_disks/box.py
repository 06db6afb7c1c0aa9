"""The system: disks in a periodic unit square, and their starting lattice."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mcmcjax as mj
from mcmcjax.examples.hard_disks import inputs

ROWS, COLUMNS = 16, 14
DISKS = ROWS * COLUMNS
SPACING = 1 / COLUMNS
LATTICE_PACKING = DISKS * math.pi / 4 * SPACING**2  # at which the disks of a row touch
DENSEST = math.floor(LATTICE_PACKING * 1e4) / 1e4  # leaves a gap wider than round-off

# A coordinate has the 24 bits that float32 holds exactly, kept in the top of a 32-bit word.
_GRID, _SPARE_BITS = 2.0**24, 8
_SIDE = 2.0**32


def lattice(replicas: int | None = None) -> np.ndarray:
    """16 rows of 14, every other row shifted by half, with axes ([replica,] disk, coordinate)."""
    row, column = np.divmod(np.arange(DISKS), COLUMNS)
    centres = np.stack([(column + row % 2 / 2) / COLUMNS, row / ROWS], -1, dtype=np.float32)
    return centres if replicas is None else np.tile(centres, (replicas, 1, 1))


def diameter_at(packing_fraction: float) -> float:
    """The diameter at which the 224 disks cover this share of the box."""
    fraction = inputs.packing_fractions(packing_fraction, DENSEST)
    if fraction.size != 1:
        raise ValueError(f"Expected one packing fraction, got {fraction.size}.")
    return SPACING * math.sqrt(fraction.item() / LATTICE_PACKING)


def to_fixed_point(centres: Any) -> jax.Array:
    """Coordinates as integers that wrap where the box does, so that periodicity costs nothing."""
    return jnp.round(centres * _GRID).astype(jnp.int32) << _SPARE_BITS


def from_fixed_point(centres: jax.Array, dtype: Any) -> jax.Array:
    """Coordinates in [0, 1)."""
    return (centres.astype(jnp.uint32) >> _SPARE_BITS).astype(dtype) / _GRID


def offset(a: jax.Array, b: jax.Array) -> jax.Array:
    """a − b to the nearest image, for coordinates in fixed point, in units of 2⁻³² box sides."""
    return (a - b).astype(jnp.float32)


def squared_length(length: Any) -> jax.Array:
    """The square of a length, in the units of `offset`."""
    return (jnp.asarray(length, jnp.float32) * _SIDE) ** 2


def log_density(centres: jax.Array, diameter: jax.Array) -> jax.Array:
    """All configurations without an overlap are equally likely."""
    if centres.ndim != 2 or centres.shape[1] != 2:
        raise ValueError(f"A configuration has axes (disk, 2), got shape {centres.shape}.")
    x, y = to_fixed_point(centres).T
    dx, dy = offset(x[:, None], x), offset(y[:, None], y)
    overlaps = jnp.triu(dx**2 + dy**2 < squared_length(diameter), 1)
    return jnp.where(overlaps.any(), -jnp.inf, 0.0)


def target(packing_fraction: float) -> mj.Target:
    """The distribution of 224 disks that cover this share of the box. Its data is the diameter."""
    return mj.Target(log_density, data=diameter_at(packing_fraction))
