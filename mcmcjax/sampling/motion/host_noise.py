"""Normals drawn by NumPy, for runs that take less time than compiling a generator does."""

import numpy as np

from mcmcjax.core.noise import EXTRA_NORMALS

MOST_COORDINATES = 1 << 13  # over all chains
_PAGE = 1 << 14  # values


class HostNoise:
    """Each page of transitions has a stream of its own, so blocks can be cut anywhere."""

    def __init__(self, seed: np.ndarray, chains: int, dimension: int, dtype: np.dtype) -> None:
        self._seed, self._dtype = seed.tolist(), dtype
        self._shape = chains, dimension + EXTRA_NORMALS
        self._page_length = max(_PAGE // (chains * self._shape[1]), 1)
        self._latest: tuple[int, np.ndarray] = -1, np.empty(0)

    def rows(self, clock: int, steps: int, capacity: int) -> np.ndarray:
        """Room for `capacity` transitions, filled for `steps` of them from `clock` on."""
        rows = np.empty((capacity, *self._shape), self._dtype)
        done = 0
        while done < steps:
            page, offset = divmod(clock + done, self._page_length)
            piece = self._page(page)[offset : offset + steps - done]
            rows[done : done + len(piece)] = piece
            done += len(piece)
        return rows

    def _page(self, page: int) -> np.ndarray:
        latest = self._latest
        if latest[0] != page:
            generator = np.random.default_rng([*self._seed, page])
            latest = self._latest = (
                page,
                generator.standard_normal((self._page_length, *self._shape), self._dtype),
            )
        return latest[1]
