"""Preconditioners: a covariance Σ = LLᵀ, held as the linear map L that kernels move through.

Every method acts on the last axis, so a batch of vectors needs no `vmap`.
"""

from typing import Any, Self

import jax
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, Scalar, is_traced, namespace
from mcmcjax.core.data import as_array, is_number_list
from mcmcjax.core.layout import Layout
from mcmcjax.core.transform import Transform


class Preconditioner(Transform):
    """The map x = Lz from a space where the target is roughly a standard normal."""

    @classmethod
    def from_scale(cls, scale: Array) -> Self:
        """The map with L = diag(scale)."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the vectors that it maps; empty if any will do."""
        raise NotImplementedError

    def pull(self, gradient: Array) -> Array:
        """Lᵀg: a gradient in the whitened space."""
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """Σ as a matrix, for `np.asarray(kernel.covariance)`."""
        rows = np.asarray(self.forward(np.eye(max(self.shape, default=1))), dtype)
        return rows.T @ rows


class Diagonal(Preconditioner):
    """L = diag(scale)."""

    scale: Array

    @classmethod
    def from_scale(cls, scale: Array) -> Self:
        return cls(scale)

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.scale)

    def forward(self, z: Array) -> Array:
        return z * self.scale

    def inverse(self, x: Array) -> Array:
        return x / self.scale

    def pull(self, gradient: Array) -> Array:
        return gradient * self.scale

    def log_jacobian(self, z: Array) -> Scalar:
        xp = namespace(self)
        return xp.log(xp.broadcast_to(self.scale, z.shape[-1:])).sum()


class LowRank(Preconditioner):
    """L = diag(scale)·(I + U·diag(stretch − 1)·Uᵀ), for orthonormal columns U = `directions`."""

    scale: Array
    directions: Array
    stretch: Array

    @classmethod
    def from_scale(cls, scale: Array) -> Self:
        xp, dimension = namespace(scale), len(scale)
        # Beyond a thousand coordinates, a wider basis costs as much as many a gradient.
        rank = min(dimension, 32 if dimension <= 1000 else 16)
        return cls(scale, xp.eye(dimension, rank, dtype=scale.dtype), xp.ones(rank, scale.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scale.shape

    def forward(self, z: Array) -> Array:
        return self._stretched(z, self.stretch) * self.scale

    def inverse(self, x: Array) -> Array:
        return self._stretched(x / self.scale, 1 / self.stretch)

    def pull(self, gradient: Array) -> Array:
        return self._stretched(gradient * self.scale, self.stretch)

    def log_jacobian(self, z: Array) -> Scalar:
        xp = namespace(self)
        return xp.log(self.scale).sum() + xp.log(self.stretch).sum()

    def _stretched(self, v: Array, stretch: Array) -> Array:
        return v + (v @ self.directions * (stretch - 1)) @ self.directions.T


class Dense(Preconditioner):
    """L = `factor`, any invertible matrix."""

    factor: Array

    @classmethod
    def from_scale(cls, scale: Array) -> Self:
        return cls(namespace(scale).diag(scale))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.factor.shape[-1:]

    def forward(self, z: Array) -> Array:
        return z @ self.factor.T

    def inverse(self, x: Array) -> Array:
        xp = namespace(self, x)
        # Rows of equal length keep the inverse accurate whatever the parameters' units.
        scale = xp.abs(self.factor).max(-1)
        return (x / scale) @ xp.linalg.inv(self.factor / scale[:, None]).T

    def pull(self, gradient: Array) -> Array:
        return gradient @ self.factor

    def log_jacobian(self, z: Array) -> Scalar:
        return namespace(self).linalg.slogdet(self.factor)[1]


FORMS: dict[str, type[Preconditioner]] = {"diagonal": Diagonal, "low_rank": LowRank, "dense": Dense}


def from_covariance(covariance: PyTree) -> Preconditioner:
    """The preconditioner of a variance, a vector or pytree of variances, or a matrix."""
    tree = jax.tree.map(as_array, covariance, is_leaf=is_number_list)
    values = 1.0 * (tree if hasattr(tree, "shape") else Layout.of(tree).ravel(tree))
    xp, known = namespace(values), not is_traced(values)
    if values.ndim < 2:
        if known and not np.all((values > 0) & np.isfinite(values)):
            raise ValueError(f"The variances in covariance must be positive, got {values}.")
        return Diagonal(xp.sqrt(values))
    if values.shape != (len(values),) * 2:
        raise ValueError(f"covariance must be a square matrix, got shape {values.shape}.")
    if known:
        with np.errstate(all="ignore"):
            correlation = values / np.sqrt(np.outer(np.diag(values), np.diag(values)))
        symmetric = np.allclose(correlation, correlation.T, atol=1e-4)
        if not (symmetric and np.diag(values).min() > 0 and np.linalg.eigvalsh(correlation)[0] > 0):
            raise ValueError(
                "covariance must be symmetric and positive definite. If it is so but for "
                "round-off, add a small multiple of the identity, such as 1e-8 of its diagonal."
            )
    return Dense(xp.linalg.cholesky(values))
