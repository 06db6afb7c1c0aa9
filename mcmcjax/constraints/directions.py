"""Unit vectors and angles, sampled as the direction of a point with an auxiliary radius."""

import math

import numpy as np

from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.constraint import Constraint

# The auxiliary radius is about this, so that starts dispersed around u = 0 point every way.
_RADIUS = 0.5
# The density of the point has a factor radius**_RADIUS_POWER. A lower power would let chains near
# the origin, where a peak is narrow, and a higher one would confine them to a thin shell.
_RADIUS_POWER = 6


class _UnitVector(Constraint):
    """The direction of a point, since no bijection covers a sphere without a cut.

    The point's radius is auxiliary, with a scaled χ distribution. At u = 0 it is on the first axis.
    """

    event_axes = 1
    requirement = "of length one along its last axis"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        xp, radius, freedom = namespace(u), _radius(u), u.shape[-1] + _RADIUS_POWER
        rate = freedom / _RADIUS**2 / 2
        constant = math.log(2) + freedom / 2 * math.log(rate) - math.lgamma(freedom / 2)
        log_jacobian = (constant + _RADIUS_POWER * xp.log(radius) - rate * radius**2).sum()
        return (u + _offset(u)) / radius, log_jacobian

    def unconstrain(self, x: Array) -> Array:
        return _at_radius(x, _RADIUS)

    def moved(self, u: Array, x: Array) -> Array:
        return _at_radius(x, _radius(u))

    def redrawn(self, u: Array, rng: np.random.Generator) -> Array:
        freedom = u.shape[-1] + _RADIUS_POWER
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


unit_vector = _UnitVector()
circular = _Circular()
