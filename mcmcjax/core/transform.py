"""Invertible maps from a space where the target is simple, which can serve any kernel."""

from collections.abc import Callable
from typing import ClassVar

from mcmcjax.core.arrays import Array, PyTree, Scalar
from mcmcjax.core.layout import Layout
from mcmcjax.core.module import Module


class Transform(Module):
    """A bijection x = forward(z) of flat vectors. Leading axes are a batch.

    A subclass writes `inverse`, and either `push` or both `forward` and `log_jacobian`.
    """

    # Whether it simplifies the target only near the draws that it was fitted to.
    is_local: ClassVar[bool] = False

    def push(self, z: Array) -> tuple[Array, Scalar]:
        """x and log |dx/dz|."""
        return self.forward(z), self.log_jacobian(z)

    def forward(self, z: Array) -> Array:
        return self.push(z)[0]

    def log_jacobian(self, z: Array) -> Scalar:
        return self.push(z)[1]

    def inverse(self, x: Array) -> Array:
        raise NotImplementedError


class Composed(Transform):
    """Layers in turn, from z to x. With none it is the identity."""

    layers: tuple[Transform, ...] = ()

    def push(self, z: Array) -> tuple[Array, Scalar]:
        total: Scalar = 0.0
        for layer in self.layers:
            z, log_jacobian = layer.push(z)
            total = total + log_jacobian
        return z, total

    def inverse(self, x: Array) -> Array:
        for layer in reversed(self.layers):
            x = layer.inverse(x)
        return x


class Transformed(Module):
    """The log density of z, shaped like a position, where forward(z) follows the target."""

    target: Callable[[PyTree], Array]
    transform: Transform

    @property
    def unroll(self) -> int:
        """How many evaluations a loop of known length may write out in a row."""
        return getattr(self.target, "unroll", 1)

    def __call__(self, position: PyTree) -> Array:
        layout = Layout.of(position)
        x, log_jacobian = self.transform.push(layout.ravel(position))
        return self.target(layout.unravel(x)) + log_jacobian
