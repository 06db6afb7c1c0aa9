"""Product targets from any one-dimensional log density."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mcmcjax.core.arrays import Array
from mcmcjax.scaling.density import Density
from mcmcjax.targets import Gaussian, ProductTarget


class Product:
    """The family of targets ∏ f(xᵢ): `Product(log_f)(d)` has d coordinates and exact draws.

    `log_f` maps one number to log f, up to a constant, and is −inf or NaN outside the support.
    The draws invert the distribution function numerically.
    """

    def __init__(self, log_f: Callable[[Array], Any]) -> None:
        self.density = Density(log_f)

    def __call__(self, dimension: int) -> "Copies":
        return Copies(dimension, self.density)


class Copies(ProductTarget):
    """Independent coordinates that each follow `density`."""

    density: Density

    def terms(self, x: Array) -> Array:
        return jax.vmap(self.density)(x) - self.density.mean_of(self.density.log_values)

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        return self.density.quantile(generator.random(shape))

    @property
    def mean(self) -> np.ndarray:
        return np.full(self.dimension, self.density.mean)

    @property
    def variance(self) -> np.ndarray:
        return np.full(self.dimension, self.density.variance)


def density_of(f: Any) -> Density:
    """The density behind a `log_f`, a `Product` or a product target. None is the Gaussian."""
    if isinstance(f, Density | Product | Copies):
        return getattr(f, "density", f)
    if f is None or (isinstance(f, type) and issubclass(f, ProductTarget)):
        f = (f or Gaussian)(1)
    if not isinstance(f, ProductTarget):
        return Density(f)
    settings, structure = jax.tree.flatten(f.replace(dimension=1))
    return _tabulated(structure, tuple(map(float, settings)))


@functools.lru_cache(maxsize=16)
def _tabulated(structure: Any, settings: tuple[float, ...]) -> Density:
    return Density(structure.unflatten(settings).terms)
