"""Normal distributions that are not round."""

import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arguments import check_between
from mcmcjax.core.arrays import Array, namespace
from mcmcjax.targets.exact import ExactTarget, normal_terms


class _ScaledGaussian(ExactTarget):
    """A centred normal with standard deviations `scales`, independent unless a subclass says so."""

    @property
    def scales(self) -> Array:
        raise NotImplementedError

    def terms(self, x: Array) -> Array:
        return normal_terms(x * (1 / self.scales))

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        return generator.standard_normal(shape) * np.asarray(self.scales)

    @property
    def variance(self) -> np.ndarray:
        return np.asarray(self.scales) ** 2


class IllConditionedGaussian(_ScaledGaussian):
    """Independent normals whose standard deviations rise geometrically, `smallest` to `largest`."""

    smallest: float = 0.01
    largest: float = 100.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("smallest", self.smallest, 0, np.inf)
        check_between("largest", self.largest, 0, np.inf)

    @property
    def scales(self) -> Array:
        return self.smallest * (self.largest / self.smallest) ** np.linspace(0, 1, self.dimension)


class CorrelatedGaussian(IllConditionedGaussian):
    """The same scales, unit by default, with correlation ρ^|i − j| between coordinates i and j."""

    smallest: float = 1.0
    largest: float = 1.0
    correlation: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("correlation", self.correlation, -1, 1)

    def terms(self, x: Array) -> Array:
        z, rho = x * (1 / self.scales), self.correlation
        innovations = (z[1:] - rho * z[:-1]) * (1 - rho**2) ** -0.5
        return normal_terms(z[0]) + jnp.sum(normal_terms(innovations))

    def draw(self, generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        from scipy.signal import lfilter

        innovations, rho = generator.standard_normal(shape), float(self.correlation)
        innovations[:, 1:] *= (1 - rho**2) ** 0.5
        return lfilter([1.0], [1.0, -rho], innovations) * np.asarray(self.scales)

    @property
    def covariance(self) -> np.ndarray:
        """The full matrix, as a kernel's `covariance` takes it."""
        index, scales = np.arange(self.dimension), np.asarray(self.scales)
        return np.outer(scales, scales) * float(self.correlation) ** abs(index[:, None] - index)


class NarrowGaussian(_ScaledGaussian):
    """Standard normals, but the first has variance 1/(cd), with c = `narrowness`.

    That coordinate keeps a share of the acceptance at any d, so 0.234 is not best (Bédard 2007).
    """

    narrowness: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("narrowness", self.narrowness, 0, np.inf)

    @property
    def scales(self) -> Array:
        xp = namespace(self.narrowness)
        first = (self.narrowness * self.dimension) ** -0.5
        return xp.where(xp.arange(self.dimension) == 0, first, 1.0)
