"""Constraints: smooth maps from the whole real line onto a parameter's support.

Vector and matrix constraints act on the last axes, so any leading axes are a batch. Rounding never
puts a parameter on its bound, where a density may have a pole.
"""

import math

import numpy as np

from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import Array, Scalar, is_continuous, is_traced, namespace
from mcmcjax.core.constraint import Constraint, Integer, Real

__all__ = [
    "Constraint",
    "cholesky_correlation",
    "cholesky_covariance",
    "circular",
    "correlation",
    "covariance",
    "greater_than",
    "integer",
    "interval",
    "less_than",
    "ordered",
    "positive",
    "positive_ordered",
    "real",
    "simplex",
    "sum_to_zero",
    "unit_interval",
    "unit_vector",
]

# A direction's radius is about this, so that dispersed starts lie all around the origin.
_RADIUS = 0.5
# The power of the radius in the density of u. A low one lets chains near the origin, where a peak
# is narrow, and a high one leaves a thin shell.
_HOLE = 6


class _Positive(Constraint):
    requirement = "above zero"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        return _off_bound(namespace(u).exp(u), 0.0, 1), u.sum()

    def nearness(self, u: Array) -> Array:
        return u / _log_gap(u, 0.0)

    def unconstrain(self, x: Array) -> Array:
        return namespace(x).log(x)


class _OneSided(Constraint):
    """x = bound + side·exp(u)."""

    bound: Array
    side: int
    requirement = "strictly inside its bound"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        x = self.bound + self.side * namespace(u).exp(u)
        return _off_bound(x, self.bound, self.side), u.sum()

    def nearness(self, u: Array) -> Array:
        return _nearness(u, _log_gap(u, self.bound))

    def unconstrain(self, x: Array) -> Array:
        return namespace(self, x).log(self.side * (x - self.bound))


class _Interval(Constraint):
    """x = lower + (upper − lower)·sigmoid(u)."""

    lower: Array
    upper: Array
    requirement = "strictly between its bounds"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        xp = namespace(self, u)
        width = self.upper - self.lower
        log_share = -xp.logaddexp(0.0, -u)
        # Measuring from the nearer bound keeps the digits of the distance to it.
        distance = width * xp.exp(xp.where(u > 0, log_share - u, log_share))
        x = xp.where(u > 0, self.upper - distance, self.lower + distance)
        x = _off_bound(_off_bound(x, self.lower, 1), self.upper, -1)
        return x, xp.sum(xp.log(width) + 2 * log_share - u)

    def nearness(self, u: Array) -> Array:
        xp = namespace(self, u)
        log_gap = xp.where(u > 0, _log_gap(u, self.upper), _log_gap(u, self.lower))
        return _nearness(-xp.abs(u), log_gap - xp.log(self.upper - self.lower))

    def unconstrain(self, x: Array) -> Array:
        xp = namespace(self, x)
        return xp.log(x - self.lower) - xp.log(self.upper - x)


class _SumToZero(Constraint):
    """u, set isometrically in the plane of vectors that sum to zero."""

    event_axes = 1
    requirement = "a vector that sums to zero along its last axis"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        total, size = u.sum(-1, keepdims=True), u.shape[-1] + 1
        parts = [u - total / (size + size**0.5), -total / size**0.5]
        return namespace(u).concatenate(parts, axis=-1), 0.0

    def unconstrain(self, x: Array) -> Array:
        x = x - x.mean(-1, keepdims=True)
        return x[..., :-1] - x[..., -1:] / (1 + x.shape[-1] ** 0.5)


class _Simplex(Constraint):
    """The softmax of a vector that sums to zero."""

    event_axes = 1
    requirement = "positive and sum to one along its last axis"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        xp, size = namespace(u), u.shape[-1] + 1
        logits, _ = sum_to_zero.constrain(u)
        logits = logits - logits.max(-1, keepdims=True)
        log_x = logits - xp.log(xp.exp(logits).sum(-1, keepdims=True))
        return _off_bound(xp.exp(log_x), 0.0, 1), xp.sum(log_x + math.log(size) / (2 * size))

    def nearness(self, u: Array) -> Array:
        return namespace(u).log(self.constrain(u)[0]) / _log_gap(u, 0.0)

    def unconstrain(self, x: Array) -> Array:
        return sum_to_zero.unconstrain(namespace(x).log(x))


class _Ordered(Constraint):
    """A free first entry, then increments exp(u)."""

    event_axes = 1
    requirement = "strictly increasing along its last axis"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        xp = namespace(u)
        increments = xp.concatenate([u[..., :1], xp.exp(u[..., 1:])], axis=-1)
        return increments.cumsum(-1), u[..., 1:].sum()

    def unconstrain(self, x: Array) -> Array:
        xp = namespace(x)
        return xp.concatenate([x[..., :1], xp.log(xp.diff(x))], axis=-1)


class _PositiveOrdered(Constraint):
    """Increments exp(u), from zero."""

    event_axes = 1
    requirement = "positive and strictly increasing along its last axis"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        return _off_bound(namespace(u).exp(u), 0.0, 1).cumsum(-1), u.sum()

    def unconstrain(self, x: Array) -> Array:
        xp = namespace(x)
        return xp.log(xp.diff(x, prepend=0.0))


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
    """The log standard deviations, then the correlations, so that units only shift u.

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


class _UnitVector(Constraint):
    """The direction of a point, since no bijection covers a sphere without a cut.

    The point's radius is auxiliary, with a scaled χ distribution. At u = 0 it is on the first axis.
    """

    event_axes = 1
    requirement = "of length one along its last axis"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        xp, radius, freedom = namespace(u), _radius(u), u.shape[-1] + _HOLE
        rate = freedom / _RADIUS**2 / 2
        constant = math.log(2) + freedom / 2 * math.log(rate) - math.lgamma(freedom / 2)
        log_jacobian = (constant + _HOLE * xp.log(radius) - rate * radius**2).sum()
        return (u + _offset(u)) / radius, log_jacobian

    def unconstrain(self, x: Array) -> Array:
        return _at_radius(x, _RADIUS)

    def moved(self, u: Array, x: Array) -> Array:
        return _at_radius(x, _radius(u))

    def redrawn(self, u: Array, rng: np.random.Generator) -> Array:
        freedom = u.shape[-1] + _HOLE
        radius = _RADIUS * np.sqrt(rng.chisquare(freedom, (*u.shape[:-1], 1)) / freedom)
        return _at_radius(u + _offset(u), radius).astype(u.dtype)


class _Circular(_UnitVector):
    """The angle of a unit vector in the plane. So u has one more axis than x, of length two."""

    event_axes = 0
    requirement = "a finite angle"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        xp, (direction, log_jacobian) = namespace(u), super().constrain(u)
        angle = xp.arctan2(direction[..., 1], direction[..., 0])
        return xp.where(angle > -math.pi, angle, angle + 2 * math.pi), log_jacobian

    def unconstrain(self, x: Array) -> Array:
        return super().unconstrain(_direction(x))

    def moved(self, u: Array, x: Array) -> Array:
        return super().moved(u, _direction(x))

    def is_same(self, restored: Array, x: Array) -> Array:
        return np.isfinite(restored)


def _direction(angle: Array) -> Array:
    xp = namespace(angle)
    return xp.stack([xp.cos(angle), xp.sin(angle)], axis=-1)


def _offset(like: Array) -> Array:
    return (_RADIUS * (np.arange(like.shape[-1]) == 0)).astype(like.dtype)


def _radius(u: Array) -> Array:
    return namespace(u).linalg.norm(u + _offset(u), axis=-1, keepdims=True)


def _at_radius(direction: Array, radius: Scalar) -> Array:
    point = radius * direction / namespace(direction).linalg.norm(direction, axis=-1, keepdims=True)
    return point - _offset(point)


def _gap(like: Array, bound: Scalar) -> Array:
    """The least distance from a bound, in the precision of an array. It leaves room for 1/gap."""
    limits = np.finfo(like.dtype if is_continuous(like) else float)
    return (
        namespace(bound)
        .maximum(namespace(bound).abs(bound) * limits.eps, 1024 * limits.tiny)
        .astype(limits.dtype)
    )


def _log_gap(like: Array, bound: Scalar) -> Array:
    return namespace(bound).log(_gap(like, bound))


def _nearness(log_distance: Array, log_gap: Array) -> Array:
    return log_distance / namespace(log_gap).minimum(log_gap, -1.0)


def _off_bound(x: Array, bound: Scalar, side: int) -> Array:
    """x, or a number next to the bound. Unlike `maximum`, `where` keeps NaN out of the gradient."""
    xp, edge = namespace(x, bound), (bound + side * _gap(x, bound)).astype(x.dtype)
    return xp.where(x < edge if side > 0 else x > edge, edge, x)


def _triangle_side(entries: int) -> int:
    return (math.isqrt(8 * entries + 1) - 1) // 2


def _fill_lower_triangle(entries: Array, offset: int) -> Array:
    xp, count = namespace(entries), entries.shape[-1]
    size = _triangle_side(count) - offset
    source = np.full((size, size), count)
    source[np.tril_indices(size, offset)] = np.arange(count)
    zero = xp.zeros((*entries.shape[:-1], 1), entries.dtype)
    return xp.concatenate([entries, zero], axis=-1)[..., source]


def _finite_bound(bound: Scalar) -> Array:
    if is_traced(bound):
        return namespace(bound).asarray(bound, float)
    if not np.isfinite(bound).all():
        raise ValueError(
            f"A bound must be finite, got {bound}. For one side, use greater_than or less_than."
        )
    return np.asarray(bound, float)


def greater_than(lower: Scalar) -> Constraint:
    """x > lower. The bound may be an array."""
    return _OneSided(_finite_bound(lower), 1)


def less_than(upper: Scalar) -> Constraint:
    """x < upper. The bound may be an array."""
    return _OneSided(_finite_bound(upper), -1)


def interval(lower: Scalar, upper: Scalar) -> Constraint:
    """lower < x < upper. The bounds may be arrays."""
    lower, upper = _finite_bound(lower), _finite_bound(upper)
    if not is_traced(lower, upper) and not np.all(lower < upper):
        raise ValueError(f"An interval needs lower < upper, got {lower} and {upper}.")
    return _Interval(lower, upper)


def integer(lo: int | None = None, hi: int | None = None) -> Constraint:
    """Whole numbers with lo ≤ x ≤ hi, both included. Either bound may be left out."""
    lo, hi = (
        None
        if bound in (None, -math.inf, math.inf)
        else whole_number("A bound of integer", bound, minimum=-(2**63))
        for bound in (lo, hi)
    )
    if lo is not None and hi is not None and lo > hi:
        raise ValueError(f"integer needs lo ≤ hi, got {lo} and {hi}.")
    return Integer(lo, hi)


real = Real()
positive = _Positive()
unit_interval = interval(0, 1)
sum_to_zero = _SumToZero()
simplex = _Simplex()
ordered = _Ordered()
positive_ordered = _PositiveOrdered()
cholesky_correlation = _CholeskyCorrelation()
cholesky_covariance = _CholeskyCovariance()
correlation = _Correlation()
covariance = _Covariance()
unit_vector = _UnitVector()
circular = _Circular()
