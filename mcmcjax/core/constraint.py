"""The protocol that the constraints in `mcmcjax.constraints` follow."""

from typing import ClassVar

import numpy as np

from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.module import Module


class Constraint(Module):
    """A bijection between unconstrained numbers u and the support of a parameter x."""

    event_axes: ClassVar[int] = 0
    requirement: ClassVar[str] = "inside its support"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        """x, and log |dx/du| summed over everything."""
        raise NotImplementedError

    def unconstrain(self, x: Array) -> Array:
        """u, for an x inside the support."""
        raise NotImplementedError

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
