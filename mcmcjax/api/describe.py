"""Points and parameters put into words, for the messages that explain a fault."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mcmcjax.core.arrays import PyTree
from mcmcjax.core.layout import Layout, named_leaves
from mcmcjax.core.target import Target

NAN_GRADIENT_REMEDY = (
    "The usual cause is a `jnp.where` whose unused branch is undefined there, as in "
    "`jnp.where(x > 0, jnp.sqrt(x), 0)`, or a root or norm at zero. Give that branch a safe input: "
    "`jnp.sqrt(jnp.where(x > 0, x, 1))`. Another is a probability that rounds to 0 or 1: use its "
    "log, such as `norm.logcdf`."
)


def listing(items: Sequence[Any], most: int = 5) -> str:
    """The first few items, and a count of the rest."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def coordinates(position: PyTree, chosen: Any, batch_axes: int = 0) -> str:
    """The names of the flat coordinates in a mask."""
    labels = Layout.of(position, batch_axes).labels()
    return listing([labels[index] for index in np.flatnonzero(chosen)])


def non_finite_gradient(state: Any) -> str:
    """The names of the coordinates whose gradient is not finite."""
    gradient = Layout.of(state.gradient).ravel(state.gradient)
    return coordinates(state.position, ~np.isfinite(gradient))


def describe_point(target: Target, position: PyTree) -> str:
    """The parameters at an unconstrained position."""
    values = [
        f"{name}={np.array2string(np.asarray(value), precision=4, threshold=8, separator=', ')}"
        for name, value in named_leaves(target.constrain(position)).items()
    ]
    return listing(values, most=12)
