"""A triangular map that can follow skew, curved ridges and funnels."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.transform import Transform

PRODUCTS = 4  # in the mean of each coordinate
_MOST_LOG_SCALE = 30.0


class Autoregressive(Transform):
    """uⱼ = mⱼ + sⱼ·eⱼ, where u is x standardised and put in `order`.

    mⱼ is linear in the earlier u and in a few of their products, and log sⱼ is linear in them.
    eⱼ = sinh(tailⱼ·asinh zⱼ + skewⱼ), as in Jones and Pewsey (2009). `push` takes one vector.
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

    def moments(self, u: Array) -> tuple[Array, Array]:
        """m and log s."""
        mean = self.means[:, 0] + u @ self.means[:, 1:].T
        mean += (self.products * u[..., self.pairs[0]] * u[..., self.pairs[1]]).sum(-1)
        log_scale = self.log_scales[:, 0] + u @ self.log_scales[:, 1:].T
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
        own = jax.tree.map(jnp.asarray, self)
        e = jnp.sinh(jnp.exp(own.log_tail) * jnp.arcsinh(z) + own.skew)

        def one(j: Array, u: jax.Array) -> jax.Array:
            row = jax.tree.map(lambda v: v[j, None], (own.means, own.log_scales, own.products))
            part = own.with_arrays(
                means=row[0], log_scales=row[1], products=row[2], pairs=own.pairs[:, j, None]
            )
            mean, log_scale = part.moments(u)
            return u.at[j].set(mean[0] + jnp.exp(log_scale[0]) * e[j])

        u = jax.lax.fori_loop(0, len(z), one, jnp.zeros_like(e))
        x = jnp.zeros_like(u).at[own.order].set(own.centre + own.scale * u)
        return x, own.pull(x)[1]
