"""The base class of targets that can be drawn from without a Markov chain."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import Array
from mcmcjax.core.data import as_array
from mcmcjax.core.module import Module
from mcmcjax.core.noise import seed_of


class ExactTarget(Module):
    """An unnormalised log density of one flat vector, with exact draws and known moments.

    A subclass writes `terms`, `draw` and `variance`, and `mean` if that is not zero.
    """

    dimension: int

    least_dimension: ClassVar[int] = 1

    def __post_init__(self) -> None:
        self._set("dimension", whole_number("dimension", self.dimension, self.least_dimension))

    def __call__(self, position: Any) -> Array:
        x = jnp.asarray(as_array(position))
        if x.shape != (self.dimension,):
            raise ValueError(
                f"{type(self).__name__}({self.dimension}) takes a vector of {self.dimension} "
                f"numbers, got shape {x.shape}."
            )
        return self.terms(1.0 * x).sum()

    def sample(self, key: Array, n: int) -> np.ndarray:
        """Independent draws, shaped (n, dimension). NumPy makes them, in float64, outside `jit`."""
        generator = np.random.default_rng(np.asarray(seed_of(key)))
        return self.draw(generator, (whole_number("n", n, minimum=0), self.dimension))

    def terms(self, x: Array) -> Array:
        """The terms of the log density. Centred on zero, their sum keeps its digits at large d."""
        raise NotImplementedError

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        """`sample`, given its random numbers."""
        raise NotImplementedError

    @property
    def mean(self) -> np.ndarray:
        """The mean of each coordinate."""
        return np.zeros(self.dimension)

    @property
    def variance(self) -> np.ndarray:
        """The variance of each coordinate."""
        raise NotImplementedError


def normal_terms(z: Array) -> Array:
    """The log density of standard normals, less its mean."""
    return (1 - z**2) / 2
