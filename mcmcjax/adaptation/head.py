"""The preconditioner under a field's map, which leaves only the hyperparameters to whiten.

Learning the latents' thousands of scales from a few chains would add more noise than it removes.
"""

from typing import Any, Self

import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.covariance import Covariance
from mcmcjax.adaptation.window import Window
from mcmcjax.core.arrays import Array, Scalar, namespace
from mcmcjax.core.euclidean import Point
from mcmcjax.core.preconditioner import Diagonal, Preconditioner


class HeadAndTail(Preconditioner):
    """One preconditioner for the first coordinates, and another for the rest."""

    head: Preconditioner
    tail: Preconditioner

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.head.shape[0] + self.tail.shape[0],)

    def forward(self, z: Array) -> Array:
        return self._each("forward", z)

    def inverse(self, x: Array) -> Array:
        return self._each("inverse", x)

    def pull(self, gradient: Array) -> Array:
        return self._each("pull", gradient)

    def log_jacobian(self, z: Array) -> Scalar:
        head, tail = namespace(z).split(z, self.head.shape, -1)
        return self.head.log_jacobian(head) + self.tail.log_jacobian(tail)

    def _each(self, method: str, vectors: Array) -> Array:
        xp = namespace(self, vectors)
        parts = zip((self.head, self.tail), xp.split(vectors, self.head.shape, -1), strict=True)
        return xp.concatenate([getattr(part, method)(own) for part, own in parts], -1)


class HeadCovariance(Adapter):
    """Refits the head of a `HeadAndTail`, and leaves the step size alone."""

    covariance: Covariance

    @classmethod
    def start(cls, kernel: Any, count: int, states: Point) -> tuple[Self, Any]:
        adapter, fitted = Covariance.start(kernel, "dense", _first(states, count))
        tail = Diagonal(np.ones(states.x.shape[-1] - count, states.x.dtype))
        return cls(adapter), kernel.replace(covariance=HeadAndTail(fitted.covariance, tail))

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        whole = kernel.covariance
        adapter, fitted = self.covariance.refit(
            kernel.with_arrays(covariance=whole.head),
            window.part(_first(window.states, *whole.head.shape), window.infos),
        )
        return self.with_arrays(covariance=adapter), kernel.with_arrays(
            covariance=whole.with_arrays(head=fitted.covariance)
        )

    def settled(self, tolerance: float) -> Any:
        return self.covariance.settled(tolerance)


def _first(states: Point, count: int) -> Point:
    gradient = None if states.gradient is None else states.gradient[..., :count]
    return states.with_arrays(x=states.x[..., :count], gradient=gradient)
