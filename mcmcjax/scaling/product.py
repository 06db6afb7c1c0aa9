"""Product targets from any one-dimensional log density."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mcmcjax.core.arrays import Array
from mcmcjax.scaling.marginal import Marginal
from mcmcjax.targets import Gaussian, ProductTarget


class Product:
    """The family of targets ∏ f(xᵢ): `Product(log_f)(d)` has d coordinates and exact draws.

    `log_f` maps one number to log f, up to a constant, and is −inf or NaN outside the support.
    The draws invert the distribution function numerically.
    """

    def __init__(self, log_f: Callable[[Array], Any]) -> None:
        self.density = Marginal(log_f)

    def __call__(self, dimension: int) -> Copies:
        return Copies(dimension, self.density)


class Copies(ProductTarget):
    """Independent coordinates that each follow `density`."""

    density: Marginal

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


def marginal_of(f: Any) -> Marginal:
    """The density behind a `log_f`, a `Product` or a product target. None is the Gaussian."""
    if isinstance(f, Marginal):
        return f
    if isinstance(f, Product | Copies):
        return f.density
    if f is None or (isinstance(f, type) and issubclass(f, ProductTarget)):
        f = (f or Gaussian)(1)
    if not isinstance(f, ProductTarget):
        return Marginal(f)
    if not type(f).__module__.startswith("mcmcjax."):  # a user's class may read a changed global
        return Marginal(f.replace(dimension=1).terms)
    settings, structure = jax.tree.flatten(f.replace(dimension=1))
    return _tabulated(structure, tuple(map(float, settings)))


@functools.lru_cache(maxsize=16)
def _tabulated(structure: Any, settings: tuple[float, ...]) -> Marginal:
    return Marginal(structure.unflatten(settings).terms)
