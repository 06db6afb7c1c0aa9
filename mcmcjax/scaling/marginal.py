"""A one-dimensional density, known by its unnormalised logarithm, and integrals over it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array
from mcmcjax.core.target import Target
from mcmcjax.scaling.mesh import LARGEST, SMALLEST, Vectorised, finite_or_zero, mesh
from mcmcjax.tracing.advice import explaining

_CHUNK = 4096
# An integral diverges if this share of it lies at the very limits of the mesh.
_DIVERGENT_SHARE = 1e-3
_ROUGHNESS = 1e-3


class Marginal:
    """f ∝ exp(log_f), tabulated in float64 at two Gauss–Legendre nodes in each cell of a mesh.

    Where `log_f` is NaN or −inf, f is zero. Calling it gives g = log f, up to the same constant.
    """

    def __init__(self, log_f: Callable[[Array], Any]) -> None:
        self._log_f = Target(log_f)
        evaluate = _vectorised(self)
        with explaining("log_f"):
            self._edges = mesh(evaluate)
        self._widths = widths = np.repeat(np.diff(self._edges), 2)
        fractions = np.resize([1 - 3**-0.5, 1 + 3**-0.5], len(widths)) / 2
        self.nodes = np.repeat(self._edges[:-1], 2) + widths * fractions
        self.log_values = finite_or_zero(evaluate(self.nodes))
        heights = np.exp(self.log_values - self.log_values.max())
        self.heights = heights / (heights @ widths / 2)
        self.weights = self.heights * widths / 2

        size = np.abs(self.nodes)
        self._at_limits = (size > LARGEST**0.8) | (size < SMALLEST**0.8) | (widths < 1e-13 * size)
        if not np.isfinite(self.mean_of(np.ones(len(widths)))):
            worst = self.nodes[np.argmax(self.weights * self._at_limits)]
            place = f"near x = {worst.round(12) + 0:.6g}"
            if abs(worst) > LARGEST**0.8:
                place = f"towards {np.sign(worst) * np.inf:+}"
            raise ValueError(f"log_f cannot be normalised: its integral diverges {place}.")
        self.mean = self.mean_of(self.nodes)
        self.variance = self.variance_of(self.nodes)
        self._derivatives = [self.log_values]

    def __call__(self, x: Array) -> Array:
        return jnp.asarray(self._log_f(x), x.dtype)

    def mean_of(self, values: np.ndarray) -> float:
        """The expectation of a function, from its values at `nodes`. NaN if it diverges."""
        with np.errstate(all="ignore"):
            terms = np.where(self.weights > 0, self.weights * values, 0.0)
            share = np.abs(terms[self._at_limits]).sum() / (np.abs(terms).sum() + 1e-300)
        return float(terms.sum()) if share < _DIVERGENT_SHARE else np.nan

    def variance_of(self, values: np.ndarray) -> float:
        """The variance of such a function, which may be infinite."""
        with np.errstate(all="ignore"):
            variance = self.mean_of((values - self.mean_of(values)) ** 2)
        return np.inf if np.isnan(variance) else variance

    def quantile(self, probability: Any) -> np.ndarray:
        """The inverse of the distribution function."""
        cumulative = np.cumsum(self.weights.reshape(-1, 2).sum(1))
        return np.interp(probability, np.append(0.0, cumulative / cumulative[-1]), self._edges)

    def tempered_weights(self, beta: float) -> np.ndarray:
        """The quadrature's weights for the density ∝ f^β."""
        log_values = self.log_values - self.log_values.max()
        weights = self._widths * np.exp(beta * log_values)
        if weights[self._at_limits].sum() > _DIVERGENT_SHARE * weights.sum():
            raise ValueError(f"f^β cannot be normalised at β = {beta:.3g}.")
        return weights / weights.sum()

    @property
    def width(self) -> float:
        """The interquartile range."""
        return float(np.ptp(self.quantile([0.25, 0.75])))

    def derivatives(self, order: int, needed_by: str) -> list[np.ndarray]:
        """g′ up to the given order, at `nodes`. An error says which of them does not exist."""
        for k in range(len(self._derivatives), order + 1):
            with explaining("log_f"):
                derivative = functools.reduce(lambda g, _: jax.grad(g), range(k), self.__call__)
                values = np.where(self.weights > 0, _vectorised(derivative)(self.nodes), 0.0)
            flaw = self._flaw(k, values)
            if flaw:
                raise ValueError(f"{needed_by} needs {order} derivative(s) of log_f, but {flaw}.")
            self._derivatives.append(values)
        return self._derivatives[1 : order + 1]

    def _flaw(self, order: int, slopes: np.ndarray) -> str | None:
        """Autodiff is blind to jumps, so check that a derivative integrates to the one below it."""
        broken = ~np.isfinite(slopes)
        if self.weights[broken].sum() > 1e-12:
            where = self.nodes[np.argmax(self.weights * broken)]
            return f"derivative {order} is not finite at x = {where:.6g}"
        slopes[broken] = 0.0
        if order == 1:
            name, values, slopes, heights = "the density", self.heights, self.heights * slopes, 1.0
        else:
            name, values = f"derivative {order - 1}", self._derivatives[order - 1]
            heights = np.minimum(self.heights[:-1], self.heights[1:])
        rise = np.diff(self.nodes) * (slopes[:-1] + slopes[1:]) / 2
        unexplained = heights * np.abs(np.diff(values) - rise)
        scale = (heights * np.abs(rise)).sum() + self.width**-order
        if unexplained.sum() < _ROUGHNESS * scale:
            return None
        where = np.round(self.nodes[unexplained.argmax()] / self.width, 6) * self.width + 0
        return f"{name} jumps or has a pole near x = {where:.4g}"


def _vectorised(function: Callable[[Array], Array]) -> Vectorised:
    """The function over any number of points, in float64, through one compiled program."""
    compiled = jax.jit(jax.vmap(function))

    def evaluate(points: np.ndarray) -> np.ndarray:
        chunks = np.resize(points, (len(points) // _CHUNK + 1, _CHUNK))
        with jax.enable_x64(True):
            return np.concatenate([compiled(chunk) for chunk in chunks])[: len(points)]

    return evaluate
