"""The layers of the nonlinear map that straightens funnels."""

from typing import Any

import numpy as np

from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.transform import Transform

_MOST_LOG_FACTOR = 20.0  # its square must fit in float32


class Conditional(Transform):
    """x = origin + η/τ + z/√τ, the normal that a prior and the data give a group together.

    With log c linear in the group's scales, τ = τ₀ + τ₁c², and η is a quadratic in c whose terms
    are linear in a few `hubs`. In a centred model c is one over the scale, and in a non-centred one
    it is the scale. Outside the group the map is the identity, and scales and hubs lie there.
    """

    scales: Array  # indices with axes (scale, coordinate), where one coordinate stands for all
    exponents: Array  # (scale, 1)
    log_factor: Array  # log c where the scales are zero
    hubs: Array
    origin: Array
    precisions: Array  # (2, coordinate)
    slopes: Array  # (1 + hub, power of c, coordinate)

    def factor(self, x: Array) -> Array:
        return bounded_exp((self.exponents * x[..., self.scales]).sum(-2) + self.log_factor)

    def moments(self, x: Array) -> tuple[Array, Array]:
        """The mean and the precision, which read only coordinates that the map leaves alone."""
        xp, c = namespace(self, x), self.factor(x)
        terms = self.slopes[0] + xp.tensordot(x[..., self.hubs], self.slopes[1:], 1)
        precision = self.precisions[0] + self.precisions[1] * c**2
        pull = terms[..., 0, :] + c * (terms[..., 1, :] + c * terms[..., 2, :])
        return self.origin + pull / precision, precision

    def push(self, z: Array) -> tuple[Array, Scalar]:
        xp, (mean, precision) = namespace(self, z), self.moments(z)
        return mean + z / xp.sqrt(precision), -xp.log(precision).sum(-1) / 2

    def inverse(self, x: Array) -> Array:
        mean, precision = self.moments(x)
        return (x - mean) * namespace(precision).sqrt(precision)


class Effects(Transform):
    """y = η/τ + z/√τ for one run of coordinates, which follows the scales and some earlier runs.

    τ = precisions + c², where log c is linear in the scales, and η is linear in the earlier runs.
    """

    exponents: Array
    precisions: Array
    pull: Array
    coupling: Array

    def push(self, z: Array) -> tuple[Array, Scalar]:
        xp, (parts, mean, root) = namespace(self, z), self._split(z)
        parts[2] = mean + parts[2] / root
        return xp.concatenate(parts, -1), -xp.log(root).sum(-1)

    def inverse(self, x: Array) -> Array:
        parts, mean, root = self._split(x)
        parts[2] = (parts[2] - mean) * root
        return namespace(self, x).concatenate(parts, -1)

    def _split(self, x: Array) -> tuple[list[Array], Array, Array]:
        xp = namespace(self, x)
        parts = list(xp.split(x, np.cumsum([len(self.exponents), *self.coupling.shape[::-1]]), -1))
        precision = self.precisions + bounded_exp(parts[0] @ self.exponents)[..., None] ** 2
        return parts, (self.pull + parts[1] @ self.coupling.T) / precision, xp.sqrt(precision)


class Scaled(Transform):
    """x = z·exp(exponents·(z[scale] − centre)), from centred effects to non-centred ones."""

    scale: Array
    exponents: Array  # zero outside the group
    centre: Array

    def stretch(self, x: Array) -> Array:
        return bounded_exp(self.exponents * (x[..., self.scale] - self.centre))

    def push(self, z: Array) -> tuple[Array, Scalar]:
        stretch = self.stretch(z)
        return z * stretch, namespace(stretch).log(stretch).sum(-1)

    def inverse(self, x: Array) -> Array:
        return x / self.stretch(x)


class Affine(Transform):
    """x = origin + matrix·z."""

    origin: Array
    matrix: Array
    inverse_matrix: Array
    log_determinant: Array

    def push(self, z: Array) -> tuple[Array, Scalar]:
        return self.origin + z @ self.matrix.T, self.log_determinant

    def inverse(self, x: Array) -> Array:
        return (x - self.origin) @ self.inverse_matrix.T


class Leading(Transform):
    """A transform of the first coordinates."""

    transform: Transform
    indices: Array

    def push(self, z: Array) -> tuple[Array, Scalar]:
        x, log_jacobian = self.transform.push(z[..., : len(self.indices)])
        return self._with(z, x), log_jacobian

    def inverse(self, x: Array) -> Array:
        return self._with(x, self.transform.inverse(x[..., : len(self.indices)]))

    def _with(self, vectors: Array, first: Array) -> Array:
        return namespace(vectors, first).concatenate([first, vectors[..., len(self.indices) :]], -1)


class Warp(Transform):
    """x = centre ± width·((1 + |z|/p)ᵖ − 1) at some indices, with a power p for each side of zero.

    It is the inverse of the transform of Yeo and Johnson (2000). With p = 2 a normal's tail becomes
    an exponential one, as a log scale has in the neck of a funnel.
    """

    indices: Array
    centre: Array
    width: Array
    powers: Array  # (below or above, index)

    def push(self, z: Array) -> tuple[Array, Scalar]:
        xp, own = namespace(self, z), z[..., self.indices]
        sign, power = self._side(own)
        log_base = xp.log1p(sign * own / power)
        x = self.centre + self.width * sign * xp.expm1(power * log_base)
        return self._with(z, x), (xp.log(self.width) + (power - 1) * log_base).sum(-1)

    def inverse(self, x: Array) -> Array:
        xp, own = namespace(self, x), (x[..., self.indices] - self.centre) / self.width
        sign, power = self._side(own)
        return self._with(x, sign * power * xp.expm1(xp.log1p(sign * own) / power))

    def _side(self, values: Array) -> tuple[Array, Array]:
        is_below = values < 0
        power = namespace(self, values).where(is_below, self.powers[0], self.powers[1])
        return 1 - 2 * is_below.astype(power.dtype), power

    def _with(self, vectors: Any, values: Array) -> Array:
        if (xp := namespace(self, vectors)) is not np:
            return xp.asarray(vectors).at[..., self.indices].set(values, unique_indices=True)
        changed = np.array(vectors)
        changed[..., self.indices] = values
        return changed


def bounded_exp(log_factor: Array) -> Array:
    xp = namespace(log_factor)
    return xp.exp(xp.clip(log_factor, -_MOST_LOG_FACTOR, _MOST_LOG_FACTOR))
