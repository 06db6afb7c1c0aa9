"""Numbers with one or two bounds, and how to keep a rounded value off its bound."""

import math

import numpy as np

from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import Array, Scalar, is_continuous, is_traced, namespace
from mcmcjax.core.constraint import Constraint, Integer, Real


class _Positive(Constraint):
    requirement = "above zero"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        return off_bound(namespace(u).exp(u), 0.0, 1), u.sum()

    def nearness(self, u: Array) -> Array:
        return u / log_least_gap(u, 0.0)

    def unconstrain(self, x: Array) -> Array:
        return namespace(x).log(x)


class _OneSided(Constraint):
    """x = bound + side·exp(u)."""

    bound: Array
    side: int
    requirement = "strictly inside its bound"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        x = self.bound + self.side * namespace(u).exp(u)
        return off_bound(x, self.bound, self.side), u.sum()

    def nearness(self, u: Array) -> Array:
        return _nearness(u, log_least_gap(u, self.bound))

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
        x = off_bound(off_bound(x, self.lower, 1), self.upper, -1)
        return x, xp.sum(xp.log(width) + 2 * log_share - u)

    def nearness(self, u: Array) -> Array:
        xp = namespace(self, u)
        log_gap = xp.where(u > 0, log_least_gap(u, self.upper), log_least_gap(u, self.lower))
        return _nearness(-xp.abs(u), log_gap - xp.log(self.upper - self.lower))

    def unconstrain(self, x: Array) -> Array:
        xp = namespace(self, x)
        return xp.log(x - self.lower) - xp.log(self.upper - x)


def _least_gap(like: Array, bound: Scalar) -> Array:
    """How near a value may come to a bound in an array's precision, so that 1/gap is finite."""
    limits = np.finfo(like.dtype if is_continuous(like) else float)
    xp = namespace(bound)
    return xp.maximum(xp.abs(bound) * limits.eps, 1024 * limits.tiny).astype(limits.dtype)


def log_least_gap(like: Array, bound: Scalar) -> Array:
    return namespace(bound).log(_least_gap(like, bound))


def _nearness(log_distance: Array, log_gap: Array) -> Array:
    return log_distance / namespace(log_gap).minimum(log_gap, -1.0)


def off_bound(x: Array, bound: Scalar, side: int) -> Array:
    """x, or the nearest allowed number if x has rounded onto the bound."""
    # Unlike `maximum`, `where` keeps NaN out of the gradient.
    xp, edge = namespace(x, bound), (bound + side * _least_gap(x, bound)).astype(x.dtype)
    return xp.where(x < edge if side > 0 else x > edge, edge, x)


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
