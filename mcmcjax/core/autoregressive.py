"""A triangular map that can follow skew, curved ridges and funnels."""

import functools
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.transform import Transform

PRODUCTS = 4  # in the mean of each coordinate
_MOST_LOG_SCALE = 30.0


class Autoregressive(Transform):
    """uⱼ = mⱼ + sⱼ·eⱼ, where u is x standardised and put in `order`.

    mⱼ is linear in the earlier u and in a few of their products, and log sⱼ is linear in them.
    eⱼ = sinh(tailⱼ·asinh zⱼ + skewⱼ), as in Jones and Pewsey (2009).
    """

    order: Array
    centre: Array
    scale: Array
    means: Array  # (d, 1 + d): a constant, and a strictly lower triangle
    log_scales: Array  # the same
    pairs: Array  # (2, d, PRODUCTS): the factors of each product
    products: Array  # (d, PRODUCTS)
    skew: Array
    log_tail: Array

    @classmethod
    def normal(cls, mean: Array, factor: Array, order: Array | None = None) -> Self:
        """The map to the normal x = mean + factor·z."""
        size = len(mean)
        order = np.arange(size) if order is None else order
        scale = np.linalg.norm(factor, axis=1)[order]
        root = np.linalg.qr((factor[order] / scale[:, None]).T, mode="r").T
        linear = np.tril(-np.diag(root)[:, None] * np.linalg.inv(root), -1)
        return cls(
            np.asarray(order, np.int32),
            mean[order],
            scale,
            np.column_stack([np.zeros(size), linear]),
            np.column_stack([np.log(np.abs(np.diag(root))), np.zeros((size, size))]),
            np.zeros((2, size, PRODUCTS), np.int32),
            np.zeros((size, PRODUCTS)),
            *np.zeros((2, size)),
        )

    def standardised(self, x: Array) -> Array:
        return (x[..., self.order] - self.centre) / self.scale

    def moments(self, u: Array, rows: Any = slice(None)) -> tuple[Array, Array]:
        """m and log s, of all coordinates or of some."""
        means, log_scales, (first, second) = (
            self.means[rows],
            self.log_scales[rows],
            self.pairs[:, rows],
        )
        mean = means[:, 0] + u @ means[:, 1:].T
        mean += (self.products[rows] * u[..., first] * u[..., second]).sum(-1)
        log_scale = log_scales[:, 0] + u @ log_scales[:, 1:].T
        return mean, log_scale.clip(-_MOST_LOG_SCALE, _MOST_LOG_SCALE)

    def pull(self, x: Array) -> tuple[Array, Array]:
        """z and log |dx/dz|."""
        xp, u = namespace(self, x), self.standardised(x)
        mean, log_scale = self.moments(u)
        e = (u - mean) * xp.exp(-log_scale)
        z = xp.sinh((xp.arcsinh(e) - self.skew) * xp.exp(-self.log_tail))
        log_slopes = self.log_tail + (xp.log1p(e**2) - xp.log1p(z**2)) / 2
        return z, (log_scale + log_slopes + xp.log(self.scale)).sum(-1)

    def inverse(self, x: Array) -> Array:
        return self.pull(x)[0]

    def push(self, z: Array) -> tuple[Array, Scalar]:
        xp = namespace(self, z)
        own, size = jax.tree.map(xp.asarray, self), z.shape[-1]
        e = xp.sinh(xp.exp(own.log_tail) * xp.arcsinh(z) + own.skew)

        def with_coordinate(j: Any, u: Array) -> Array:
            mean, log_scale = own.moments(u, xp.asarray([j]))
            return xp.where(xp.arange(size) == j, mean + xp.exp(log_scale) * e, u)

        u = xp.zeros_like(e)
        if xp is np:
            u = functools.reduce(lambda u, j: with_coordinate(j, u), range(size), u)
        else:
            u = jax.lax.fori_loop(0, size, with_coordinate, u)
        x = (own.centre + own.scale * u)[..., own.order.argsort()]
        return x, own.pull(x)[1]
