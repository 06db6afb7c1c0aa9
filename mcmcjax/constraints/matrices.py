"""Correlation and covariance matrices, and their Cholesky factors."""

import math

import numpy as np

from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.constraint import Constraint


class _CholeskyCorrelation(Constraint):
    """Each entry takes the share tanh(u) of what is left of its row's unit length.

    The Jacobian is that of the entries below the diagonal.
    """

    event_axes = 2
    requirement = "lower triangular, with a positive diagonal and rows of length one"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        xp = namespace(u)
        lower = _fill_lower_triangle(u, offset=-1)
        log_slope = 2 * (math.log(2) - xp.logaddexp(lower, -lower))
        log_length_left = (log_slope.cumsum(-1) - log_slope) / 2
        share = xp.tanh(lower) + xp.eye(lower.shape[-1], dtype=u.dtype)
        return share * xp.exp(log_length_left), xp.tril(log_slope + log_length_left, -1).sum()

    def unconstrain(self, x: Array) -> Array:
        xp = namespace(x)
        rows, columns = np.tril_indices(x.shape[-1], -1)
        length_left = xp.sqrt((x**2)[..., ::-1].cumsum(-1)[..., ::-1][..., rows, columns])
        return xp.arctanh(x[..., rows, columns] / length_left)


class _CholeskyCovariance(Constraint):
    """Free entries below the diagonal, and exp(u) on it."""

    event_axes = 2
    requirement = "lower triangular, with a positive diagonal"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        xp = namespace(u)
        lower = _fill_lower_triangle(u, offset=0)
        log_diagonal = xp.diagonal(lower, axis1=-2, axis2=-1)
        on_diagonal = np.eye(lower.shape[-1], dtype=bool)
        return xp.where(on_diagonal, xp.exp(log_diagonal)[..., None], lower), log_diagonal.sum()

    def unconstrain(self, x: Array) -> Array:
        xp = namespace(x)
        rows, columns = np.tril_indices(x.shape[-1])
        entries, on_diagonal = x[..., rows, columns], rows == columns
        return xp.where(on_diagonal, xp.log(xp.where(on_diagonal, entries, 1.0)), entries)


class _Correlation(Constraint):
    """LLᵀ, for the Cholesky factor L. The Jacobian is that of the entries below the diagonal."""

    event_axes = 2
    requirement = "symmetric and positive definite, with ones on its diagonal"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        xp, (factor, log_jacobian) = namespace(u), cholesky_correlation.constrain(u)
        size, product = factor.shape[-1], factor @ factor.mT
        powers = np.arange(size - 1, -1, -1).astype(factor.dtype)
        log_jacobian += (powers * xp.log(xp.diagonal(factor, axis1=-2, axis2=-1))).sum()
        # Round-off would make the diagonal vary, and the two triangles differ.
        return xp.where(np.eye(size, dtype=bool), 1.0, (product + product.mT) / 2), log_jacobian

    def unconstrain(self, x: Array) -> Array:
        try:
            factor = namespace(x).linalg.cholesky(1.0 * x)
        except np.linalg.LinAlgError:
            factor = np.full(x.shape, np.nan)
        return cholesky_correlation.unconstrain(factor)


class _Covariance(Constraint):
    """The log standard deviations, then the correlations, so that a change of units only shifts u.

    The Jacobian is that of the entries on and below the diagonal.
    """

    event_axes = 2
    requirement = "symmetric and positive definite"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        size = _triangle_side(u.shape[-1])
        log_sd, (matrix, log_jacobian) = u[..., :size], correlation.constrain(u[..., size:])
        sd = namespace(u).exp(log_sd)
        log_jacobian += (math.log(2) + (size + 1) * log_sd).sum()
        return matrix * (sd[..., None] * sd[..., None, :]), log_jacobian

    def unconstrain(self, x: Array) -> Array:
        xp = namespace(x)
        sd = xp.sqrt(xp.diagonal(x, axis1=-2, axis2=-1))
        correlations = correlation.unconstrain(x / (sd[..., None] * sd[..., None, :]))
        return xp.concatenate([xp.log(sd), correlations], axis=-1)


def _triangle_side(entries: int) -> int:
    return (math.isqrt(8 * entries + 1) - 1) // 2


def _fill_lower_triangle(entries: Array, offset: int) -> Array:
    xp, count = namespace(entries), entries.shape[-1]
    size = _triangle_side(count) - offset
    source = np.full((size, size), count)
    source[np.tril_indices(size, offset)] = np.arange(count)
    zero = xp.zeros((*entries.shape[:-1], 1), entries.dtype)
    return xp.concatenate([entries, zero], axis=-1)[..., source]


cholesky_correlation = _CholeskyCorrelation()
cholesky_covariance = _CholeskyCovariance()
correlation = _Correlation()
covariance = _Covariance()
