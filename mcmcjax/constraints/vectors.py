"""Vectors with a fixed sum or with increasing entries."""

import math

from mcmcjax.constraints.bounds import log_least_gap, off_bound
from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.constraint import Constraint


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
        return off_bound(xp.exp(log_x), 0.0, 1), xp.sum(log_x + math.log(size) / (2 * size))

    def nearness(self, u: Array) -> Array:
        return namespace(u).log(self.constrain(u)[0]) / log_least_gap(u, 0.0)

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
        return off_bound(namespace(u).exp(u), 0.0, 1).cumsum(-1), u.sum()

    def unconstrain(self, x: Array) -> Array:
        xp = namespace(x)
        return xp.log(xp.diff(x, prepend=0.0))


sum_to_zero = _SumToZero()
simplex = _Simplex()
ordered = _Ordered()
positive_ordered = _PositiveOrdered()
