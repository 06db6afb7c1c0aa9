"""The distribution to sample, as a callable pytree on the unconstrained space."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, Scalar, is_traced, rebuild
from mcmcjax.core.constraint import Constraint, Real
from mcmcjax.core.data import as_array, categories, is_number_list, pack, staged, unpack
from mcmcjax.core.layout import covers, path_name
from mcmcjax.core.module import Module, with_static_functions

type LogDensity = Callable[[PyTree], Any]
type Parameter = tuple[str, Constraint, Any]


class Density(Module):
    """A log density on the unconstrained space, which knows the constraint of each parameter.

    `Target` is the user's. Conditioning and tempering each wrap a density and give a density.
    """

    def __call__(self, position: PyTree) -> Array:
        raise NotImplementedError

    def parameters(self, tree: PyTree) -> list[Parameter]:
        """The name, constraint and value of each leaf."""
        raise NotImplementedError

    def apply[T](self, function: Callable[..., T], position: PyTree) -> T:
        """Call a function as the log density is called: with all the parameters, then any data."""
        raise NotImplementedError

    def most_at_once(self) -> int | None:
        """How many evaluations of one chain fit in memory together, if that is a concern."""
        return None

    def untempered(self) -> Density | None:
        """If the density is tempered, the one that it was made from."""
        return None

    def transform(self, position: PyTree) -> tuple[PyTree, Scalar]:
        """The parameters at an unconstrained position, and log |dx/du|."""
        pairs = [constraint.constrain(u) for _, constraint, u in self.parameters(position)]
        params = rebuild(position, (x for x, _ in pairs))
        return params, sum(log_jacobian for _, log_jacobian in pairs)

    def constrain(self, position: PyTree) -> PyTree:
        """The parameters at an unconstrained position. Leading axes are a batch."""
        return self.transform(position)[0]

    def unconstrain(self, params: PyTree) -> PyTree:
        """The unconstrained position of some parameters. Leading axes are a batch."""
        params = jax.tree.map(as_array, with_static_functions(params), is_leaf=is_number_list)
        return rebuild(params, (_unconstrain(*parameter) for parameter in self.parameters(params)))

    def redrawn(self, position: PyTree, rng: np.random.Generator) -> PyTree:
        """The same parameters, with fresh draws of their constraints' auxiliary variables.

        After `unconstrain`, this makes draws of the parameters into draws of the position.
        """
        return rebuild(position, (c.redrawn(u, rng) for _, c, u in self.parameters(position)))


class Target(Density):
    """A log density with its data and constraints.

    `target(u)` is log π(x) + log |dx/du| at x = `target.constrain(u)`. The function is static and
    the data are leaves, so new data of the same shape reuse the compiled program.
    """

    log_density: Callable[..., Any]
    data: PyTree = None
    constraints: PyTree = None

    derives: ClassVar[bool] = False  # whether `derive` adds anything

    def __post_init__(self) -> None:
        if not callable(self.log_density):
            raise TypeError(
                f"The log density must be a function, got a {type(self.log_density).__name__}. "
                "Import a PyMC model with mj.from_pymc(model)."
            )
        self._set("data", pack(self.data))
        self._set("constraints", _by_name(self.constraints))

    def __call__(self, position: PyTree) -> Array:
        params, log_jacobian = self.transform(position)
        function = self.log_density
        if isinstance(function, jax.stages.Wrapped):
            # The function's own `jit` would take the labels off a table, and embed captured arrays.
            function = getattr(function, "__wrapped__", function)
        return staged(self.data, lambda p: _scalar(function(p, *self._data)), params) + log_jacobian

    @classmethod
    def of(cls, log_density: LogDensity) -> Any:
        """A density as it is, or a plain function wrapped so that it can pass through `jit`."""
        return log_density if isinstance(log_density, Density) else cls(log_density)

    def apply[T](self, function: Callable[..., T], position: PyTree) -> T:
        return staged(self.data, lambda p: function(p, *self._data), self.constrain(position))

    def blame(self, position: PyTree) -> str:
        """A sentence on which of the model's variables is not finite at a position, if known."""
        return ""

    def parameters(self, tree: PyTree) -> list[Parameter]:
        """The name, constraint and value of each leaf. The most specific constraint applies."""
        leaves = [(path_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]
        for key in self.constraints:
            if not any(covers(key, name) for name, _ in leaves):
                names = [name for name, _ in leaves if name]
                hint = f"the parameters are {names}" if names else "pass the constraint itself"
                raise ValueError(f"constraints names {key!r}, which is no parameter: {hint}.")

        def constraint_of(name: str) -> Constraint:
            keys = [key for key in self.constraints if covers(key, name)]
            return self.constraints[max(keys, key=len)] if keys else Real()

        return [(name or "x", constraint_of(name), leaf) for name, leaf in leaves]

    @property
    def init(self) -> PyTree:
        """Parameters to start near, if the model knows some."""
        return None

    def derive(self, params: PyTree) -> PyTree:
        """The parameters, with the values that the model derives from them."""
        return params

    def categories(self) -> dict[str, list[Any]]:
        """Those of each categorical column among the data, whose order sets its codes."""
        return categories(self.data)

    def axes(self) -> dict[str, Any]:
        """The model's `dims` and `coords` for ArviZ, as lists of strings and numbers."""
        return {}

    @property
    def _data(self) -> tuple[PyTree, ...]:
        return () if self.data is None else (unpack(self.data),)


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


def _by_name(constraints: PyTree) -> dict[str, Constraint]:
    entries = jax.tree.leaves_with_path(constraints, lambda value: isinstance(value, Constraint))
    for _, constraint in entries:
        if not isinstance(constraint, Constraint):
            raise TypeError(
                f"{constraint!r} is not a constraint. Use one of mj.constraints, such as "
                "mj.constraints.positive, mj.constraints.interval(0, 1) or "
                "mj.constraints.integer()."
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
    if not (np.isfinite(u).all() and constraint.is_same(restored, x).all()):
        value = np.array2string(np.asarray(x), threshold=12, precision=4).removesuffix(".")
        raise ValueError(f"{name} must be {constraint.requirement}, but is {value}.")
    return u
