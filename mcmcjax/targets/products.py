"""Products of d copies of one density f, the setting of the optimal-scaling theorems."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import digamma

from mcmcjax.core.arguments import check_between
from mcmcjax.core.arrays import Array
from mcmcjax.targets.exact import ExactTarget, normal_terms


class ProductTarget(ExactTarget):
    """A target whose `terms` apply the same log f to each coordinate."""


class Gaussian(ProductTarget):
    """The standard normal."""

    def terms(self, x: Array) -> Array:
        return normal_terms(x)

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        return generator.standard_normal(shape)

    @property
    def variance(self) -> np.ndarray:
        return np.ones(self.dimension)


class Quartic(ProductTarget):
    """f(x) ∝ exp(−x⁴/4), whose tails are lighter than a normal's."""

    def terms(self, x: Array) -> Array:
        return (1 - x**4) / 4

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        # x⁴/4 is Gamma(1/4), which is Gamma(5/4) times the fourth power of a uniform.
        return (4 * generator.gamma(5 / 4, size=shape)) ** 0.25 * generator.uniform(-1, 1, shape)

    @property
    def variance(self) -> np.ndarray:
        return np.full(self.dimension, 2 * math.gamma(3 / 4) / math.gamma(1 / 4))


class Logistic(ProductTarget):
    """f(x) = e^(−x)/(1 + e^(−x))², whose tails are exponential."""

    def terms(self, x: Array) -> Array:
        return 2 - x - 2 * jax.nn.softplus(-x)

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        return generator.logistic(size=shape)

    @property
    def variance(self) -> np.ndarray:
        return np.full(self.dimension, math.pi**2 / 3)


class Student(ProductTarget):
    """f(x) ∝ (1 + x²/ν)^(−(ν + 1)/2), with ν = `degrees_of_freedom`."""

    degrees_of_freedom: float = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("degrees_of_freedom", self.degrees_of_freedom, 0, np.inf)

    def terms(self, x: Array) -> Array:
        nu = self.degrees_of_freedom
        centre = digamma((nu + 1) / 2) - digamma(nu / 2)
        return (nu + 1) / 2 * (centre - jnp.log1p(x**2 / nu))

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        return generator.standard_t(self.degrees_of_freedom, shape)

    @property
    def mean(self) -> np.ndarray:
        return np.full(self.dimension, 0.0 if self.degrees_of_freedom > 1 else np.nan)

    @property
    def variance(self) -> np.ndarray:
        nu = self.degrees_of_freedom
        return np.full(self.dimension, nu / (nu - 2) if nu > 2 else np.inf)
