"""Sums of the first four powers of many draws, tile by tile, so that they are read only once."""

import numpy as np

from mcmcjax.core.machine import map_over_cores

_TILE_BYTES, _MOST_ROWS, _TILES_PER_TASK = 1 << 18, 64, 8


def power_sums(rows: np.ndarray, shift: np.ndarray, reach: np.ndarray | None) -> np.ndarray:
    """For rows (draw, chain, quantity), the sums of y to y⁴ with axes (power, chain, quantity).

    y is a draw less `shift`, in float64; or clipped to ±`reach`, in the draws' own precision.
    """
    draws, chains, size = rows.shape
    dtype = np.dtype(float) if reach is None else np.result_type(rows, np.float32)
    flat, sums = rows.reshape(draws, chains * size), np.zeros((4, chains * size))
    shifts = np.tile(shift.astype(dtype), chains)
    bounds = None if reach is None else np.tile(np.array([-reach, reach], dtype), chains)
    height = min(draws, max(_MOST_ROWS, _TILE_BYTES // max(flat[0].nbytes, 1)))
    width = _TILE_BYTES // (height * dtype.itemsize)

    def add_tile(tile: np.ndarray, own: slice) -> None:
        y, ones = np.subtract(tile, shifts[own], dtype=dtype), np.ones(len(tile), dtype)
        if bounds is not None:
            sums[0, own] += 0 * (ones @ y)  # NaN if a draw is infinite, which clipping would hide
            np.maximum(np.minimum(y, bounds[1, own], out=y), bounds[0, own], out=y)
        square = y * y
        sums[0, own] += ones @ y
        sums[1, own] += ones @ square
        sums[2, own] += np.einsum("rc,rc->c", square, y)
        sums[3, own] += np.einsum("rc,rc->c", square, square)

    def add_columns(start: int) -> None:
        with np.errstate(all="ignore"):
            for left in range(start, min(start + _TILES_PER_TASK * width, chains * size), width):
                for top in range(0, draws, height):
                    own = slice(left, left + width)
                    add_tile(flat[top : top + height, own], own)

    map_over_cores(add_columns, range(0, max(chains * size, 1), _TILES_PER_TASK * width))
    return sums.reshape(4, chains, size)
