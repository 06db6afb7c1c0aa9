"""The protocol that the constraints in `mcmcjax.constraints` follow."""

from typing import ClassVar

import numpy as np

from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.module import Module


class Constraint(Module):
    """A map from unconstrained numbers u onto the support of a parameter x.

    It is a bijection, or else u also holds an auxiliary variable that is independent of x. The
    log-Jacobian then includes that one's normalised density, so that integrals stay as they are.
    """

    event_axes: ClassVar[int] = 0
    requirement: ClassVar[str] = "inside its support"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        """x, and log |dx/du| summed over everything."""
        raise NotImplementedError

    def unconstrain(self, x: Array) -> Array:
        """u, for an x inside the support."""
        raise NotImplementedError

    def moved(self, u: Array, x: Array) -> Array:
        """The u of a new x, with the auxiliary variable of the u given."""
        return self.unconstrain(x)

    def redrawn(self, u: Array, rng: np.random.Generator) -> Array:
        """A u of the same x, with a fresh draw of the auxiliary variable."""
        return u

    def is_same(self, restored: Array, x: Array) -> Array:
        """Whether each entry of x survived the way to u and back."""
        # The tolerance admits a simplex or a correlation factor typed with a few digits.
        return np.isclose(restored, x, rtol=2e-2, atol=1e-6 * np.abs(x).max(initial=1.0))

    def nearness(self, u: Array) -> Array:
        """How far x has gone towards a bound, on a log scale where 1 is the last number."""
        return namespace(u).zeros(u.shape)


class Real(Constraint):
    """No constraint."""

    requirement = "finite"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        return u, 0.0

    def unconstrain(self, x: Array) -> Array:
        return x


class Integer(Constraint):
    """Whole numbers, which stay as they are. The density is zero beyond the bounds."""

    lower: int | None = None
    upper: int | None = None
    requirement = "a whole number within its bounds"

    @property
    def count(self) -> int | None:
        """How many values there are, unless they are endless."""
        return None if self.lower is None or self.upper is None else self.upper - self.lower + 1

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        if self.lower is None and self.upper is None:
            return u, 0.0
        # The user's density never sees a value beyond the bounds.
        xp = namespace(u)
        x = xp.clip(u, self.lower, self.upper).astype(u.dtype)
        return x, xp.where((x == u).all(), 0.0, -np.inf)

    def unconstrain(self, x: Array) -> Array:
        return x if x.dtype == bool else x.astype(int)

    def is_same(self, restored: Array, x: Array) -> Array:
        return restored == x
