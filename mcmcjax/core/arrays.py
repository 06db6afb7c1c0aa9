"""Helpers for code that is written once, and runs on NumPy arrays or under `jit`.

Every eager JAX operation compiles. So whatever does not depend on the model is written against
`namespace(...)`, and a small run on a CPU evaluates it in NumPy.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

type Array = jax.Array | np.ndarray
type Scalar = Array | float
type PyTree = Any

# Bounds that keep a scale finite and positive, in float32 too, whatever the density does.
SMALLEST, LARGEST = 1e-30, 1e30
_HOST_TYPES = np.ndarray, np.generic, float, int


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array, else `numpy`."""
    # `isinstance` is slow for `jax.Array`, and the host asks this thousands of times in a run.
    others = (leaf for leaf in jax.tree.leaves(trees) if not isinstance(leaf, _HOST_TYPES))
    return jnp if any(isinstance(leaf, jax.Array) for leaf in others) else np


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf stands for a value that is not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_continuous(leaf: Any) -> bool:
    """Whether a leaf holds floating-point numbers."""
    dtype: Any = getattr(leaf, "dtype", type(leaf))
    return _is_floating(dtype)


@functools.cache
def _is_floating(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def count_values(tree: PyTree) -> int:
    """How many numbers a pytree of arrays holds."""
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def cast_floats[T](tree: T, dtype: Any) -> T:
    """The tree with each floating-point leaf as an array of `dtype`."""
    return jax.tree.map(
        lambda leaf: namespace(leaf).asarray(leaf, dtype) if is_continuous(leaf) else leaf, tree
    )


def rebuild[T](model: T, leaves: Iterable[Any]) -> T:
    """A pytree with the structure of `model`, and these leaves."""
    return jax.tree.unflatten(jax.tree.structure(model), leaves)


def take[T](tree: T, index: Any) -> T:
    """Index the leading axes of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def select[T](condition: Any, if_true: T, if_false: T) -> T:
    """`where` over two pytrees of one structure. The condition has their leading axes."""
    xp = namespace(condition, if_true, if_false)
    return jax.tree.map(lambda a, b: xp.where(as_columns(condition, a), a, b), if_true, if_false)


def when[T](condition: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if the condition holds, else `otherwise`, without doing both."""
    if not is_traced(condition):
        return compute() if condition else otherwise
    return jax.lax.cond(condition, lambda: like(compute(), otherwise), lambda: otherwise)


def count_chains(states: PyTree) -> int:
    return len(jax.tree.leaves(states)[0])


def evenly_spaced[T](tree: T, most: int, axis: int = 0) -> T:
    """At most `most` entries of each leaf along an axis."""
    count = jax.tree.leaves(tree)[0].shape[axis]
    if count <= most:
        return tree
    return take(tree, (slice(None),) * axis + (np.arange(most) * count // most,))


def accumulate(kind: Literal["maximum", "minimum"], values: Array, axis: int) -> Array:
    """The running maximum or minimum."""
    if isinstance(values, np.ndarray):
        return getattr(np, kind).accumulate(values, axis)
    return (jax.lax.cummax if kind == "maximum" else jax.lax.cummin)(values, axis % values.ndim)


def reduce_by(kind: Literal["add", "maximum"], labels: Array, values: Array, count: int) -> Array:
    """For each label below `count`, the sum of its rows, or their maximum with zero."""
    xp = namespace(labels, values)
    result = xp.zeros((count, *values.shape[1:]), values.dtype)
    if xp is np:
        getattr(np, kind).at(result, labels, values)
        return result
    return result.at[labels].add(values) if kind == "add" else result.at[labels].max(values)


def map_at_most(count: int | None, function: Callable[..., Any], *arguments: PyTree) -> Any:
    """`vmap(function)(*arguments)`, for no more than `count` rows at once."""
    rows = len(jax.tree.leaves(arguments)[0])
    if count is None or count >= rows:
        return jax.vmap(function)(*arguments)
    return jax.lax.map(lambda row: function(*row), arguments, batch_size=count)


def like[T](tree: T, model: T) -> T:
    """The tree with the dtypes of `model`, as loops and branches need."""
    return jax.tree.map(
        lambda leaf, other: namespace(leaf).asarray(leaf, jnp.result_type(other)), tree, model
    )


def as_columns(mask: Array, leaf: Array) -> Array:
    """A mask over the leading axes of a leaf, shaped to broadcast against it."""
    return mask[(..., *[None] * (np.ndim(leaf) - mask.ndim))] if np.ndim(mask) else mask


def log_sum(values: Array, axis: Any) -> Array:
    """The log of the sum of the exponentials."""
    xp = namespace(values)
    top = xp.nan_to_num(values.max(axis, keepdims=True), posinf=0.0, neginf=0.0)
    return xp.log(xp.exp(values - top).sum(axis)) + top.squeeze(axis)
