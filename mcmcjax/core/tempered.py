"""The path of densities from a target to an easy reference."""

import math
from collections.abc import Callable

import jax.numpy as jnp

from mcmcjax.core.arrays import Array, PyTree, Scalar
from mcmcjax.core.constraint import Integer
from mcmcjax.core.layout import Layout
from mcmcjax.core.module import Module
from mcmcjax.core.target import Density, LogDensity, Parameter
from mcmcjax.core.transform import Transform


class BroadNormal(Module):
    """A normalised reference: independent normals on the unconstrained space.

    `mean` and `scale` have one entry for each coordinate. Finite discrete ones are uniform.
    """

    mean: Array
    scale: Array

    def log_density(self, target: Density, position: PyTree) -> Array:
        total, start = jnp.zeros((), self.scale.dtype), 0
        for _, constraint, u in target.parameters(position):
            mean, scale = (v[start : start + u.size] for v in (self.mean, self.scale))
            start += u.size
            count = 2 if u.dtype == bool else getattr(constraint, "count", None)
            if isinstance(constraint, Integer):
                total += constraint.constrain(u)[1]
                # A wider normal sums to one over the integers too.
                scale = jnp.maximum(scale, 1.0)
            if count is None:
                z = (u.ravel() - mean) / scale
                total -= (z**2 / 2 + jnp.log(scale * math.sqrt(2 * math.pi))).sum()
            else:
                total -= u.size * math.log(count)
        return total


class MappedNormal(BroadNormal):
    """The same for real parameters, where the normals are the z of a transform."""

    transform: Transform

    def log_density(self, target: Density, position: PyTree) -> Array:
        layout = Layout.of(position)
        z = self.transform.inverse(layout.ravel(position))
        return super().log_density(target, layout.unravel(z)) - self.transform.log_jacobian(z)


def reference_density(reference: BroadNormal | LogDensity, target: Density, u: PyTree) -> Array:
    """The reference on the unconstrained space. The user's is a density of the parameters."""
    if isinstance(reference, BroadNormal):
        return reference.log_density(target, u)
    params, log_jacobian = target.transform(u)
    return reference(params) + log_jacobian


class Tempered(Density):
    """β·log π + (1 − β)·log reference."""

    target: Density
    reference: BroadNormal | LogDensity
    beta: Scalar
    rungs: int = 1  # how many such densities are evaluated together

    def __call__(self, position: PyTree) -> Array:
        target = self.target(position)
        reference = reference_density(self.reference, self.target, position)
        # Each end of the path keeps its own support, where 0·(−∞) would be NaN.
        return self.beta * jnp.where(self.beta > 0, target, 0.0) + (1 - self.beta) * jnp.where(
            self.beta < 1, reference, 0.0
        )

    def parameters(self, tree: PyTree) -> list[Parameter]:
        return self.target.parameters(tree)

    def apply[T](self, function: Callable[..., T], position: PyTree) -> T:
        return self.target.apply(function, position)

    def most_at_once(self) -> int | None:
        most = self.target.most_at_once()
        return most and max(most // self.rungs, 1)

    def untempered(self) -> Density:
        return self.target
