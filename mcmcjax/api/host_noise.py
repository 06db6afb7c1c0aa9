"""Normals drawn by NumPy, for runs that take less time than compiling a generator does."""

import functools

import numpy as np

MOST_COORDINATES = 1 << 13  # over all chains
_PAGE = 1 << 14  # values


def host_noise(
    seed: np.ndarray, clock: int, steps: int, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """What `Noise.draw` would give for rows of some shape, filled for `steps` from `clock` on.

    Each page of transitions has a stream of its own, so blocks can be cut anywhere.
    """
    length, chains, size = shape
    rows = np.empty((length, chains, size + 2), dtype)
    page_shape = max(_PAGE // rows[0].size, 1), *rows.shape[1:]
    done = 0
    while done < steps:
        page, offset = divmod(clock + done, page_shape[0])
        piece = _page((*seed.tolist(), page), page_shape, dtype)[offset : offset + steps - done]
        rows[done : done + len(piece)] = piece
        done += len(piece)
    return rows[..., :-2], rows[..., -2:]


@functools.lru_cache(maxsize=1)
def _page(address: tuple[int, ...], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.random.default_rng(address).standard_normal(shape, dtype)
