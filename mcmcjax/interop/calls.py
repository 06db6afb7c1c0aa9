"""Calls of the user's Python function at flat points, here or in a worker of a pool."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mcmcjax.core.arrays import PyTree, take
from mcmcjax.core.layout import Layout, named_leaves
from mcmcjax.tracing.advice import AT_A_POINT


class _WrongResult(TypeError):
    """The function returned something other than a log density or its gradient."""


class Calls(NamedTuple):
    """All that a worker needs, in a form that can be pickled.

    A result has a row for each point: the log density, and the gradient if that is asked for.
    """

    f: Callable[..., Any]
    gradient: Any
    data: tuple[PyTree, ...]
    form: PyTree  # like the parameters
    shapes: tuple[tuple[int, ...], ...]
    kinds: tuple[np.dtype, ...]
    with_gradient: bool
    probes: bool  # whether the points come from a check, and may lie where no chain would go

    def one_by_one(self, points: np.ndarray) -> np.ndarray:
        """The results of a function that takes one point at a time."""
        leaves, structure = jax.tree.leaves(self._params(points)), self._layout.structure
        results = np.full((len(points), 1 + self.with_gradient * points.shape[1]), np.nan)
        for row, own in enumerate(zip(*leaves, strict=True)):
            try:
                self._fill(results[row], structure.unflatten(own))
            except Exception as error:
                self._raise_with_point(error, points[row], self._params(points[row]))
        return results

    def as_batch(self, points: np.ndarray) -> np.ndarray:
        """The results of a vectorized function."""
        results = np.full((len(points), 1 + self.with_gradient * points.shape[1]), np.nan)
        try:
            self._fill(results, self._params(points))
        except _WrongResult:
            raise
        except Exception as error:
            if len(points) == 1:
                self._raise_with_point(error, points[0], self._params(points))
                return results
            failure = error
        else:
            return results
        # One at a time, the points show which of them is at fault.
        results = np.concatenate([self.as_batch(point[None]) for point in points])
        if not (self.probes and np.isnan(results).any()):
            failure.add_note(f"{AT_A_POINT} one of {self._describe(points)}")
            raise failure
        return results

    def _fill(self, results: np.ndarray, params: PyTree) -> None:
        batch, gradient = results.shape[:-1], None
        # The function may change its argument in place.
        copy = jax.tree.map(np.copy, params) if self.with_gradient else None
        value = self.f(params, *self.data)
        is_excluded = isinstance(value, float) and not value > -np.inf
        if self.gradient is True and not is_excluded:
            if not (isinstance(value, tuple | list) and len(value) == 2):
                raise _WrongResult("With gradient=True, the function must return a pair.")
            value, gradient = value
        results[..., 0] = value if isinstance(value, float) and not batch else _real(value, batch)
        if not self.with_gradient:
            return
        if self.gradient is not True and np.isfinite(results[..., 0]).any():
            gradient = self.gradient(jax.tree.map(lambda v: v[()], copy), *self.data)
        results[..., 1:] = (
            self._flat(gradient, batch) if np.isfinite(results[..., 0]).any() else 0.0
        )

    def _flat(self, gradient: Any, batch: tuple[int, ...]) -> np.ndarray:
        try:
            parts = self._layout.structure.flatten_up_to(gradient)
            pairs = [(np.asarray(p, float), s) for p, s in zip(parts, self.shapes, strict=True)]
            if any(part.shape != batch + shape for part, shape in pairs):
                raise ValueError
        except TypeError, ValueError:
            shapes = jax.tree.map(lambda index: batch + self.shapes[index], self.form)
            raise _WrongResult(
                f"The gradient must be shaped like the parameters, {shapes}, but is {gradient!r}."
            ) from None
        return np.concatenate([part.reshape(*batch, -1) for part, _ in pairs], -1)

    @property
    def _layout(self) -> Layout:
        return Layout(jax.tree.structure(self.form), self.shapes)

    def _params(self, points: np.ndarray) -> PyTree:
        params = self._layout.unravel(points)
        return jax.tree.map(lambda i, leaf: leaf.astype(self.kinds[i])[()], self.form, params)

    def _raise_with_point(self, error: Exception, point: np.ndarray, params: PyTree) -> None:
        """Raise the error with its point, unless arithmetic fails twice at a probe."""
        if self.probes and isinstance(error, ArithmeticError | ValueError):
            try:
                self.f(params, *self.data)
                if self.with_gradient and callable(self.gradient):
                    self.gradient(params, *self.data)
            except type(error):
                return
        error.add_note(f"{AT_A_POINT} {self._describe(point)}")
        raise error

    def _describe(self, points: np.ndarray) -> str:
        """The parameters as text, with every digit so that the user can repeat the call."""
        params = named_leaves(take(self._params(points[None]), 0))
        return ", ".join(f"{name}={value.tolist()}" for name, value in params.items())


def _real(value: Any, batch: tuple[int, ...]) -> np.ndarray:
    is_numeric = isinstance(value, numbers.Real) or hasattr(value, "shape")
    array = np.asarray(value if is_numeric or (batch and isinstance(value, list)) else None)
    if array.dtype.kind not in "iuf":
        raise _WrongResult(f"The log density must return a real number, not {value!r}.")
    if batch and array.shape not in (batch, (*batch, 1)):
        raise _WrongResult(
            f"With vectorized=True, the log density must return one number for each of the "
            f"{batch[0]} points along the first axis, not shape {array.shape}."
        )
    if not batch and array.size != 1:
        raise _WrongResult(
            f"The log density must return one number, not shape {array.shape}. Add up its terms "
            "with `.sum()`."
        )
    return np.ma.filled(value, np.nan).reshape(batch) if np.ma.isMA(value) else array.reshape(batch)
