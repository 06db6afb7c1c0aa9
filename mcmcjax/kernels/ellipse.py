"""What the kernels share that move along an ellipse through the chain and a normal draw."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import euclidean_adapter
from mcmcjax.adaptation.adapter import Combined
from mcmcjax.adaptation.mean import Mean
from mcmcjax.adaptation.step_size import StepSize
from mcmcjax.core.arguments import check_between
from mcmcjax.core.arrays import Array, Scalar, is_traced
from mcmcjax.core.data import as_array, is_number_list
from mcmcjax.core.euclidean import EuclideanKernel, Point, with_inverse
from mcmcjax.core.layout import Layout
from mcmcjax.core.noise import Noise
from mcmcjax.core.preconditioner import Preconditioner


class Ellipse(NamedTuple):
    """x(θ) = m + (x − m)·cos θ + Lξ·sin θ for ξ ~ N(0, s), which keeps N(m, sΣ) as it is."""

    start: Array
    offset: Array  # x − m
    draw: Array  # Lξ
    products: tuple[Array, Array, Array]  # z·z, z·ξ and ξ·ξ, where z = L⁻¹(x − m)
    variance: Scalar  # s
    widening: _Widening | None

    def at(self, sine: Scalar, cosine: Scalar) -> tuple[Array, Array]:
        """The point, and the term that makes a ratio of the target's one of the likelihood's."""
        zz, zxi, xixi = self.products
        growth = sine * (sine * (xixi - zz) + 2 * cosine * zxi)  # of z·z
        log_ratio = growth / (2 * self.variance)
        if self.widening is not None:
            log_ratio += self.widening.log_ratio(growth)
        return self.start + (cosine - 1) * self.offset + sine * self.draw, log_ratio


class _Widening(NamedTuple):
    """A log-normal draw of s given z, much like that in a Student t (Nishihara et al. 2014)."""

    squares: Array  # ν + z·z
    degrees: Scalar  # ν + d
    normal: Array

    @property
    def variance(self) -> Array:
        return self.squares / self.degrees * jnp.exp(self.normal * (2 / self.degrees) ** 0.5)

    def log_ratio(self, growth: Array) -> Array:
        """Of the densities of this s, after and before z·z grows."""
        shift = jnp.log1p(growth / self.squares) * (self.degrees / 2) ** 0.5
        return shift * (self.normal - shift / 2)


class EllipticalKernel(EuclideanKernel):
    """A kernel that sees the target as a normal reference N(m, Σ) times a likelihood.

    The reference is on the unconstrained space. The draws are exact for any, and the density is
    the whole one, with its prior.

    mean: m, as a number, a vector or a pytree like the parameters. None is learned, or 0 untuned.
    covariance: Σ, or the form to learn.
    degrees_of_freedom: None for a normal reference, or ν for one with tails like a Student t's. The
        warm-up sets max(4, d) if it learns the reference, since no chain then sticks in a tail.
    """

    mean: Any = None
    degrees_of_freedom: float | Any = None

    uses_gradient = False
    uses_only_normals = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between("degrees_of_freedom", self.degrees_of_freedom, 0, np.inf)
        self._set("covariance", with_inverse(self.covariance))
        if self.mean is not None:
            mean = jax.tree.map(as_array, self.mean, is_leaf=is_number_list)
            mean = 1.0 * (mean if hasattr(mean, "shape") else Layout.of(mean).ravel(mean))
            if not (is_traced(mean) or np.isfinite(mean).all()):
                raise ValueError(f"mean must be finite, got {mean}.")
            self._set("mean", mean)

    def memory(self, dimension: int) -> float:
        # Until a learned reference fits, the moves are those of a random walk.
        return min(2.0 * dimension, 20.0 if self.degrees_of_freedom is None else 150.0)

    def completed(self, dimension: int) -> Self:
        mean = np.zeros(dimension) if self.mean is None else self.mean
        if np.size(mean) != dimension and np.ndim(mean):
            raise ValueError(
                f"mean is for {np.size(mean)} coordinates, but the unconstrained position has "
                f"{dimension}."
            )
        return super().completed(dimension).replace(mean=mean)

    def ellipse(self, noise: Noise, x: Array) -> tuple[Ellipse, Array]:
        """A random ellipse through x, and the log of a uniform."""
        xi, log_uniform = noise.normals(like=x)
        offset = x - jnp.ravel(self.mean)
        z = self.covariance.inverse(offset)
        variance: Scalar = 1.0
        widening = None
        if (nu := self.degrees_of_freedom) is not None:
            (normal,), _ = noise.stream(0).normals(like=x[:1])
            widening = _Widening(nu + (z**2).sum(), nu + x.size, normal)
            variance = widening.variance
        xi = xi * variance**0.5
        products = (z**2).sum(), (z * xi).sum(), (xi**2).sum()
        draw = self.covariance.forward(xi)
        return Ellipse(x, offset, draw, products, variance, widening), log_uniform


def elliptical_adapter(
    kernel: EllipticalKernel, states: Point, step_size: type[StepSize]
) -> tuple[Combined, Any]:
    """Tune the step size, and learn what is not given of the reference."""
    has_covariance = isinstance(kernel.covariance, Preconditioner)
    adapter, tuned = euclidean_adapter(kernel, states, step_size)
    if kernel.mean is None:
        mean, tuned = Mean.start(tuned, states, is_sparse=has_covariance)
        adapter = Combined((*adapter.parts, mean))
    if kernel.degrees_of_freedom is None and not (has_covariance and kernel.mean is not None):
        tuned = tuned.replace(degrees_of_freedom=max(4.0, states.x.shape[-1]))
    return adapter, tuned
