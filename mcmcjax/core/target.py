"""The distribution to sample, as a callable pytree on the unconstrained space."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core import data as user_data
from mcmcjax.core.arrays import Array, PyTree, Scalar, is_traced
from mcmcjax.core.constraint import Constraint, Real
from mcmcjax.core.layout import path_name
from mcmcjax.core.module import Module

LogDensity = Callable[[PyTree], Any]


class Target(Module):
    """A log density with its data and constraints.

    `target(u)` is log π(x) + log |dx/du| at x = `target.constrain(u)`. The function is static and
    the data are leaves, so new data of the same shape reuse the compiled program.
    """

    log_density: Callable[..., Any]
    data: PyTree = None
    constraints: PyTree = None

    def __post_init__(self) -> None:
        if not callable(self.log_density):
            raise TypeError(
                f"The log density must be a function, got a {type(self.log_density).__name__}."
            )
        self._set("data", user_data.pack(self.data))
        self._set("constraints", _by_name(self.constraints))

    def __call__(self, position: PyTree) -> Array:
        params, log_jacobian = self._transform(position)
        data = () if self.data is None else (user_data.unpack(self.data),)
        return _scalar(self.log_density(params, *data)) + log_jacobian

    @classmethod
    def of(cls, log_density: LogDensity) -> Self:
        """The target itself, or a plain function wrapped so that it can pass through `jit`."""
        return log_density if isinstance(log_density, cls) else cls(log_density)

    def constrain(self, position: PyTree) -> PyTree:
        """The parameters at an unconstrained position. Leading axes are a batch."""
        return self._transform(position)[0]

    def unconstrain(self, params: PyTree) -> PyTree:
        """The unconstrained position of some parameters. Leading axes are a batch."""
        return jax.tree.structure(params).unflatten(
            _unconstrain(*parameter) for parameter in self.parameters(params)
        )

    def parameters(self, tree: PyTree) -> list[tuple[str, Constraint, Any]]:
        """The name, constraint and value of each leaf. The most specific constraint applies."""
        leaves = [(path_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
        for key in self.constraints:
            if not any(_covers(key, name) for name, _ in leaves):
                names = [name for name, _ in leaves if name]
                hint = f"the parameters are {names}" if names else "pass the constraint itself"
                raise ValueError(f"constraints names {key!r}, which is no parameter: {hint}.")

        def constraint_of(name: str) -> Constraint:
            keys = [key for key in self.constraints if _covers(key, name)]
            return self.constraints[max(keys, key=len)] if keys else Real()

        return [(name or "x", constraint_of(name), leaf) for name, leaf in leaves]

    def _transform(self, position: PyTree) -> tuple[PyTree, Scalar]:
        pairs = [constraint.constrain(u) for _, constraint, u in self.parameters(position)]
        params = jax.tree.structure(position).unflatten(x for x, _ in pairs)
        return params, sum(log_jacobian for _, log_jacobian in pairs)


def _scalar(value: Any) -> Array:
    if not hasattr(value, "shape") and not isinstance(value, int | float):
        raise TypeError(f"The log density must return one number, not a {type(value).__name__}.")
    if np.shape(value):
        raise ValueError(
            f"The log density must return a scalar, not shape {np.shape(value)}. "
            "Add up its terms with `.sum()`."
        )
    if jnp.result_type(value).kind in "bc":
        raise TypeError(f"The log density must return a real number, not {jnp.result_type(value)}.")
    return value


def _covers(key: str, name: str) -> bool:
    return key in ("", name) or name.startswith(key + ".")


def _by_name(constraints: PyTree) -> dict[str, Constraint]:
    entries = jax.tree.leaves_with_path(constraints, lambda value: isinstance(value, Constraint))
    for _, constraint in entries:
        if not isinstance(constraint, Constraint):
            raise TypeError(
                f"{constraint!r} is not a constraint. Use one of mj.constraints, such as "
                "mj.constraints.positive or mj.constraints.interval(0, 1)."
            )
    return {path_name(path): constraint for path, constraint in entries}


def _unconstrain(name: str, constraint: Constraint, x: Array) -> Array:
    shape = np.shape(x)
    if len(shape) < constraint.event_axes or (
        constraint.event_axes == 2 and shape[-1] != shape[-2]
    ):
        form = "a vector" if constraint.event_axes == 1 else "a square matrix"
        raise ValueError(f"{name} must be {form} for its constraint, but has shape {shape}.")
    with np.errstate(all="ignore"):
        u = constraint.unconstrain(x)
        if is_traced(u) or isinstance(constraint, Real):
            return u
        restored, _ = constraint.constrain(u)
    if np.shape(restored) != shape:
        raise ValueError(f"The bounds of {name} do not fit its shape {shape}.")
    # The tolerance admits a simplex or a correlation factor typed with a few digits.
    inside = np.isclose(restored, x, rtol=2e-2, atol=1e-6 * np.abs(x).max(initial=1.0))
    if not (np.isfinite(u).all() and inside.all()):
        value = np.array2string(np.asarray(x), threshold=12, precision=4)
        raise ValueError(f"{name} must be {constraint.requirement}, but is {value}.")
    return u
