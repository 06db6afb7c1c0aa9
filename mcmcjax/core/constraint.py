"""The protocol that the constraints in `mcmcjax.constraints` follow."""

from typing import ClassVar

from mcmcjax.core.arrays import Array, Scalar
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


class Real(Constraint):
    """No constraint."""

    requirement = "finite"

    def constrain(self, u: Array) -> tuple[Array, Scalar]:
        return u, 0.0

    def unconstrain(self, x: Array) -> Array:
        return x
