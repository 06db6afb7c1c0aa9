"""Targets that no linear map makes normal: a curved ridge, a funnel and two modes."""

import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arguments import check_between
from mcmcjax.core.arrays import Array
from mcmcjax.targets.exact import ExactTarget, normal_terms


class Banana(ExactTarget):
    """Standard normals, with `curvature`·(x₀² − 1) added to x₁ (Haario, Saksman, Tamminen 1999)."""

    curvature: float = 1.0

    least_dimension = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("curvature", self.curvature, -np.inf, np.inf)

    def terms(self, x: Array) -> Array:
        return normal_terms(jnp.asarray(x).at[1].add(-self.curvature * (x[0] ** 2 - 1)))

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        x = generator.standard_normal(shape)
        x[:, 1] += float(self.curvature) * (x[:, 0] ** 2 - 1)
        return x

    @property
    def variance(self) -> np.ndarray:
        return 1 + 2 * float(self.curvature) ** 2 * (np.arange(self.dimension) == 1)


class Funnel(ExactTarget):
    """x₀ is N(0, `scale`²), and given it the others are N(0, exp x₀) (Neal 2003)."""

    scale: float = 3.0

    least_dimension = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("scale", self.scale, 0, np.inf)

    def terms(self, x: Array) -> Array:
        others = normal_terms(x[1:] * jnp.exp(-x[0] / 2)) - x[0] / 2
        return normal_terms(x[0] / self.scale) + others.sum()

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        x = generator.standard_normal(shape)
        x[:, 0] *= float(self.scale)
        x[:, 1:] *= np.exp(x[:, :1] / 2)
        return x

    @property
    def variance(self) -> np.ndarray:
        first = float(self.scale) ** 2
        return np.where(np.arange(self.dimension) == 0, first, np.exp(first / 2))


class Mixture(ExactTarget):
    """Two standard normals, `separation` apart along x₀. The upper one has mass `weight`."""

    separation: float = 10.0
    weight: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("separation", self.separation, 0, np.inf)
        check_between("weight", self.weight, 0, 1)

    def terms(self, x: Array) -> Array:
        lower = jnp.log1p(-self.weight) + normal_terms(x[0] + self.separation / 2)
        upper = jnp.log(self.weight) + normal_terms(x[0] - self.separation / 2)
        return jnp.logaddexp(lower, upper) + normal_terms(x[1:]).sum()

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        x = generator.standard_normal(shape)
        x[:, 0] += float(self.separation) * ((generator.random(len(x)) < float(self.weight)) - 0.5)
        return x

    @property
    def mean(self) -> np.ndarray:
        return float(self.separation * (self.weight - 0.5)) * (np.arange(self.dimension) == 0)

    @property
    def variance(self) -> np.ndarray:
        between = float(self.separation**2 * self.weight * (1 - self.weight))
        return 1 + between * (np.arange(self.dimension) == 0)
