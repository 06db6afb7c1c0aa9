"""Invertible maps from a space where the target is simple, which can serve any kernel."""

from collections.abc import Callable

from mcmcjax.core.arrays import Array, PyTree, Scalar
from mcmcjax.core.layout import Layout
from mcmcjax.core.module import Module


class Transform(Module):
    """A bijection x = forward(z) of flat vectors. Leading axes are a batch."""

    def forward(self, z: Array) -> Array:
        raise NotImplementedError

    def inverse(self, x: Array) -> Array:
        raise NotImplementedError

    def log_jacobian(self, z: Array) -> Scalar:
        """log |dx/dz|."""
        raise NotImplementedError


class Composed(Transform):
    """x = outer(inner(z))."""

    outer: Transform
    inner: Transform

    def forward(self, z: Array) -> Array:
        return self.outer.forward(self.inner.forward(z))

    def inverse(self, x: Array) -> Array:
        return self.inner.inverse(self.outer.inverse(x))

    def log_jacobian(self, z: Array) -> Scalar:
        return self.inner.log_jacobian(z) + self.outer.log_jacobian(self.inner.forward(z))


class Transformed(Module):
    """The log density of z, shaped like a position, where forward(z) follows the target."""

    target: Callable[[PyTree], Array]
    transform: Transform

    def __call__(self, position: PyTree) -> Array:
        layout = Layout.of(position)
        z = layout.ravel(position)
        x = layout.unravel(self.transform.forward(z))
        return self.target(x) + self.transform.log_jacobian(z)
