"""Helpers for code that runs on NumPy arrays at once, and on JAX arrays under `jit`.

Every eager JAX operation compiles. Work that `sample` does on the host between compiled blocks
is therefore written against `namespace(...)`, and the pure drivers trace those same lines.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Array = jax.Array | np.ndarray
type Scalar = Array | float
type PyTree = Any

# Bounds that keep a scale finite and positive, in float32 too, whatever the density does.
SMALLEST, LARGEST = 1e-30, 1e30


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array, else `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf stands for a value that is not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_continuous(leaf: Any) -> bool:
    """Whether a leaf holds floating-point numbers."""
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.floating)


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


def select[T](condition: Array, if_true: T, if_false: T) -> T:
    """`where` over two pytrees of one structure."""
    xp = namespace(condition, if_true, if_false)
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), if_true, if_false)


def when[T](condition: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if the condition holds, else `otherwise`, without doing both."""
    if not is_traced(condition):
        return jax.tree.map(np.asarray, compute()) if condition else otherwise
    return jax.lax.cond(condition, lambda: like(compute(), otherwise), lambda: otherwise)


def repeat[T](count: Any, body: Callable[[Any, T], T], value: T) -> T:
    """`fori_loop`, with no loop around a single pass."""
    if isinstance(count, int) and count == 1:
        return body(0, value)
    return jax.lax.fori_loop(0, count, body, value)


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
