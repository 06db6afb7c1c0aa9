"""The layers of the map for a large latent field."""

import math
from typing import Any

import numpy as np

from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.module import Module
from mcmcjax.core.transform import Transform
from mcmcjax.core.triangular import bounded_exp


class Level(Module):
    """Clusters of coordinates, each normal given its `parents`. The first axis is the cluster.

    A cluster is roots·z + weights·parents, and its parents lie in earlier levels.
    """

    parents: Array
    weights: Array
    roots: Array
    inverse_roots: Array

    def means(self, earlier: Array) -> Array:
        return _each_times(self.weights, earlier[..., self.parents])


class SparseRoot(Transform):
    """y = Lz, where (LLᵀ)⁻¹ is a sparse precision."""

    levels: tuple[Level, ...]
    log_determinant: Array

    def push(self, z: Array) -> tuple[Array, Scalar]:
        y = z[..., :0]
        for level, own in zip(self.levels, self._clusters(z), strict=True):
            values = _each_times(level.roots, own) + level.means(y)
            y = namespace(self, z).concatenate([y, _flat(values)], -1)
        return y, self.log_determinant

    def inverse(self, x: Array) -> Array:
        parts = [
            _flat(_each_times(level.inverse_roots, own - level.means(x)))
            for level, own in zip(self.levels, self._clusters(x), strict=True)
        ]
        return namespace(self, x).concatenate(parts, -1)

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        """Lᵀg, for rows of gradients in NumPy."""
        gradient, parts = gradient.copy(), []
        for level, own in zip(self.levels[::-1], self._clusters(gradient)[::-1], strict=True):
            parts.append(_flat(_each_times(level.roots.mT, own)))
            parents: Any = ..., level.parents
            np.add.at(gradient, parents, _each_times(level.weights.mT, own))
        return np.concatenate(parts[::-1], -1)

    def _clusters(self, vectors: Array) -> list[Array]:
        shapes = [level.roots.shape[:2] for level in self.levels]
        ends = np.cumsum(np.prod(shapes, 1))[:-1]
        parts = namespace(vectors).split(vectors, ends, -1)
        return [v.reshape(*v.shape[:-1], *shape) for v, shape in zip(parts, shapes, strict=True)]


class Field(Transform):
    """Latents as a normal given a few hyperparameters t, which are the first coordinates of z.

    The mean is a quadratic in t. The latents' z is stretched along some orthonormal `directions`,
    then along the axes, both log-linearly in t, and then goes through `root`.
    """

    means: Array  # (monomial, coordinate)
    directions: Array  # (latent, direction)
    log_stretches: Array  # (1 + hyperparameter, direction)
    log_scales: Array  # (hyperparameter, latent)
    root: Transform
    order: Array  # where each coordinate of x lies among the hyperparameters and the latents

    is_local = True

    @property
    def hyperparameters(self) -> np.ndarray:
        """Their indices in x."""
        return np.argsort(self.order)[: len(self.log_scales)]

    def push(self, z: Array) -> tuple[Array, Scalar]:
        xp, count = namespace(self, z), len(self.log_scales)
        (t, z), (stretches, scales) = xp.split(z, [count], -1), self._factors(z[..., :count])
        y, log_jacobian = self.root.push(scales * self._stretched(z, stretches))
        x = monomials(t) @ self.means + xp.concatenate([0 * t, y], -1)
        factors = self._steps, stretches, scales
        return x[..., self.order], log_jacobian + sum(xp.log(each).sum(-1) for each in factors)

    def inverse(self, x: Array) -> Array:
        xp, count = namespace(self, x), len(self.log_scales)
        x = x[..., xp.argsort(self.order)]
        t = (x[..., :count] - self.means[0, :count]) / self._steps
        stretches, scales = self._factors(t)
        z = self.root.inverse((x - monomials(t) @ self.means)[..., count:]) / scales
        return xp.concatenate([t, self._stretched(z, 1 / stretches)], -1)

    @property
    def _steps(self) -> Array:
        """The change of each hyperparameter for a unit of t."""
        return self.means[1:, : len(self.log_scales)].diagonal()

    def _factors(self, t: Array) -> tuple[Array, Array]:
        log_stretches = self.log_stretches[0] + t @ self.log_stretches[1:]
        return bounded_exp(log_stretches), bounded_exp(t @ self.log_scales)

    def _stretched(self, z: Array, stretches: Array) -> Array:
        return z + (z @ self.directions * (stretches - 1)) @ self.directions.T


def monomials(t: Array) -> Array:
    """1, each entry of t, and each product of two."""
    xp, (rows, columns) = namespace(t), np.triu_indices(t.shape[-1])
    return xp.concatenate([xp.ones_like(t[..., :1]), t, t[..., rows] * t[..., columns]], -1)


def _each_times(matrices: Array, vectors: Array) -> Array:
    """Each cluster's matrix times its vector, with any batch as the columns of one product."""
    xp, batch = namespace(matrices, vectors), vectors.shape[:-2]
    columns = xp.moveaxis(vectors.reshape(math.prod(batch), *vectors.shape[-2:]), 0, -1)
    return xp.moveaxis(matrices @ columns, -1, 0).reshape(*batch, *matrices.shape[:2])


def _flat(clusters: Array) -> Array:
    return clusters.reshape(*clusters.shape[:-2], math.prod(clusters.shape[-2:]))
