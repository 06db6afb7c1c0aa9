"""A log density in plain Python or NumPy, as a function that JAX can call."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, is_continuous, is_traced
from mcmcjax.core.data import as_array, is_number_list
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import count_cores
from mcmcjax.core.tables import Column, Labelled
from mcmcjax.interop.calls import Calls
from mcmcjax.tracing.threads import PythonCode


def from_function(
    f: Callable[..., Any],
    *,
    gradient: Callable[..., Any] | bool | None = None,
    vectorized: bool = False,
    pool: Any = None,
) -> PythonDensity:
    """A log density that JAX cannot trace, to pass wherever one in JAX goes.

    Args:
        f: `params -> number`, or `(params, data) -> number` if the call has `data=`. The
            parameters are shaped like `init`, as NumPy arrays in float64.
        gradient: a function of the same arguments that gives ∇f, shaped like the parameters. True
            if `f` returns the pair of both. Without one, the automatic sampler uses none.
        vectorized: whether the functions take many points at once, along a leading axis of each
            parameter, and give a result for each.
        pool: anything with `map`, such as a `multiprocessing.Pool`, to share each batch of points.
    """
    if not callable(f):
        raise TypeError(f"from_function takes a function, got a {type(f).__name__}.")
    if not (gradient is None or isinstance(gradient, bool) or callable(gradient)):
        raise TypeError(f"gradient must be a function, True or None, got {gradient!r}.")
    if vectorized not in (True, False):
        raise TypeError(f"vectorized must be True or False, got {vectorized!r}.")
    if pool is not None and (isinstance(pool, type) or not callable(getattr(pool, "map", None))):
        raise TypeError(f"pool must have a `map`, as multiprocessing.Pool(4) has, got {pool!r}.")
    return PythonDensity(f, None if gradient is False else gradient, bool(vectorized), pool)


class PythonDensity(PythonCode):
    """The user's function behind one callback for each batch of points."""

    def __init__(self, f: Callable[..., Any], gradient: Any, vectorized: bool, pool: Any) -> None:
        super().__init__(gradient is not None, (f, gradient))
        self.f, self.gradient, self.vectorized, self.pool = f, gradient, vectorized, pool

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.f, self.gradient, self.vectorized, self.pool)

    def __call__(self, params: PyTree, *data: PyTree) -> Array:
        params = jax.tree.map(as_array, params, is_leaf=is_number_list)
        layout, kinds = Layout.of(params), tuple(map(_wide_dtype, jax.tree.leaves(params)))
        leaves, structure = jax.tree.flatten(data, lambda node: isinstance(node, Labelled))
        # A data frame or a column reaches the function as the object that the user passed.
        leaves = [_table_or_array(leaf) for leaf in leaves]
        arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        others = tuple(_ARRAY if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
        callback = functools.partial(_Callback, self, layout, kinds, structure, others)
        x = 1.0 * layout.ravel(params)
        if not is_traced(x, arrays):
            return callback(False)(x, *arrays)[0]

        def call(with_gradient: bool, x: Array, arrays: list[Any]) -> jax.Array:
            form = jax.ShapeDtypeStruct((1 + with_gradient * layout.size,), x.dtype)
            return jax.pure_callback(
                callback(with_gradient), form, x, *arrays, vmap_method="expand_dims"
            )

        def value(x: Array, arrays: list[Any]) -> Array:
            return call(False, x, arrays)[0]

        def value_and_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
            both = call(True, *primals)
            return both[0], both[1:] @ tangents[0]

        if not self.has_gradient:
            return value(jnp.asarray(x), arrays)
        differentiable = jax.custom_jvp(value)
        differentiable.defjvp(value_and_slope)
        return differentiable(jnp.asarray(x), arrays)

    def evaluate(self, calls: Calls, points: np.ndarray) -> np.ndarray:
        """A row for each point: its log density, and then its gradient if that is asked for."""
        parts = len(points)
        if self.vectorized:
            parts = 1 if self.pool is None else min(max(count_cores(), 2), parts)
        self.points += len(points)
        if self.pool is None:
            return calls.as_batch(points) if self.vectorized else calls.one_by_one(points)
        each = calls.as_batch if self.vectorized else calls.one_by_one
        return np.concatenate(list(self.pool.map(each, np.array_split(points, parts))))


_ARRAY = ...  # marks a leaf of the data that arrives as an argument of the callback


@dataclasses.dataclass(frozen=True, eq=False)
class _Callback:
    """What `pure_callback` calls. All arguments have the same batch axes, some of length 1."""

    function: PythonDensity
    layout: Layout
    kinds: tuple[np.dtype, ...]
    structure: Any  # of the data
    others: tuple[Any, ...]  # its leaves
    with_gradient: bool

    def __call__(self, *arguments: Any) -> np.ndarray:
        x, *arrays = map(np.array, arguments)
        axes = x.ndim - 1
        datasets = np.broadcast_shapes((1,) * axes, *(a.shape[:axes] for a in arrays))
        batch = np.broadcast_shapes(datasets, x.shape[:-1])
        points = np.broadcast_to(x, (*batch, x.shape[-1]))
        results = np.full((*batch, 1 + self.with_gradient * x.shape[-1]), np.nan, x.dtype)
        # A point that is not finite is padding or has overflowed, so the function never sees it.
        is_finite = np.isfinite(points).all(-1)
        labels = np.arange(math.prod(datasets)).reshape(datasets)

        def job(probes: bool) -> None:
            for index in np.ndindex(datasets):
                if (chosen := is_finite & (labels == labels[index])).any():
                    own = (a[tuple(map(min, index, np.subtract(a.shape, 1)))] for a in arrays)
                    calls = self._calls(own, probes)
                    results[chosen] = self.function.evaluate(calls, points[chosen].astype(float))

        self.function.run_job(job)
        return results

    def _calls(self, arrays: Any, probes: bool) -> Calls:
        data = self.structure.unflatten(next(arrays) if v is _ARRAY else v for v in self.others)
        function, form = self.function, self.layout.structure.unflatten(range(len(self.kinds)))
        settings = form, self.layout.shapes, self.kinds, self.with_gradient, probes
        return Calls(function.f, function.gradient, data, *settings)


def _wide_dtype(leaf: Array) -> np.dtype:
    return np.dtype(float if is_continuous(leaf) else bool if leaf.dtype == bool else int)


def _table_or_array(leaf: Any) -> Any:
    is_table = isinstance(leaf, Column | Labelled) and leaf._source is not None
    return leaf._source if is_table else leaf
