"""A mixture of normals that sketches a target's modes and tails."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from mcmcjax.core.arrays import Array, log_sum, namespace


class Mixture(NamedTuple):
    """Component k is x = meansₖ + factorsₖ·z for a standard normal z. Flat vectors may be a batch.

    The masses are on the scale of the target's own density, and leave out the factor (2π)^(d/2).
    """

    log_masses: Array
    means: Array
    factors: Array
    inverses: Array
    log_determinants: Array

    @classmethod
    def normal(cls, log_mass: float, mean: Array, factor: Array) -> Self:
        parts = log_mass, mean, factor, np.linalg.inv(factor), np.linalg.slogdet(factor)[1]
        return cls(*(np.asarray(part, float)[None] for part in parts))

    @classmethod
    def of(cls, mixtures: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*mixtures, strict=True)))

    @property
    def weights(self) -> Array:
        return namespace(self).exp(self.log_masses - log_sum(self.log_masses, 0))

    def whitened(self, x: Array) -> Array:
        """The z of each component, with axes (..., component, d)."""
        xp, offsets = namespace(self, x), x[..., None, :] - self.means
        rows = xp.moveaxis(offsets.reshape(-1, *self.means.shape), 1, 0)
        return xp.moveaxis(rows @ self.inverses.mT, 0, 1).reshape(offsets.shape)

    def log_parts(self, x: Array) -> Array:
        """Each component's term of the density."""
        return self.log_masses - self.log_determinants - (self.whitened(x) ** 2).sum(-1) / 2

    def log_density(self, x: Array) -> Array:
        return log_sum(self.log_parts(x), -1)

    def log_shares(self, x: Array) -> Array:
        """The log of each component's share of the density at x."""
        parts = self.log_parts(x)
        return parts - log_sum(parts, -1)[..., None]
