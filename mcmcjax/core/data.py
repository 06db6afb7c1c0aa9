"""Values as users write them (lists, pandas, sizes, labels) turned into pytrees of arrays."""

import dataclasses
import datetime
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, is_continuous, is_traced, rebuild
from mcmcjax.core.frames import categories_of, is_table, library_of, widened
from mcmcjax.core.layout import path_name
from mcmcjax.core.module import Module, is_static
from mcmcjax.core.tables import Table, check_alignment

_DATES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


class _Constant(Module):
    """A size or label among the data, kept out of the traced leaves."""

    value: Any


@jax.tree_util.register_static
class _Labels:
    """An array of text or dates. A density gets it as a NumPy array, so that `==` gives a mask."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.array(array, str if array.dtype == object and _is_text(array) else None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Labels) and np.array_equal(self.array, other.array)

    def __hash__(self) -> int:
        return hash(self.array.shape)

    def opened(self) -> np.ndarray:
        return self.array.copy()


def _is_text(array: np.ndarray) -> bool:
    return any(isinstance(item, str) for item in array.flat)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Date:
    """A date, a time or a duration."""

    value: Any

    def opened(self) -> Any:
        return self.value


class _Dataset(dict[Any, Any]):
    """The variables of an xarray `Dataset`, which are attributes too."""

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else super().__getattribute__(name)


jax.tree_util.register_pytree_with_keys(
    _Dataset,
    lambda data: ([(jax.tree_util.DictKey(name), v) for name, v in data.items()], tuple(data)),
    lambda names, values: _Dataset(zip(names, values, strict=True)),
)


def is_number_list(value: Any) -> bool:
    """Whether a value is a rectangular, possibly nested, list of numbers."""
    return _list_shape(value) not in (None, ())


def _list_shape(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, list | range):
        is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
        return () if is_number else None
    kinds = set(map(type, value))
    if kinds <= {int, float, bool, type(None)} and kinds != {type(None)}:
        return (len(value),)
    first, *others = {_list_shape(item) for item in value}
    return None if others or first is None else (len(value), *first)


def as_array(value: Any) -> Array:
    """A NumPy array, in which missing numbers are NaN. JAX arrays stay as they are."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list) and any(isinstance(v, jax.Array) for v in jax.tree.leaves(value)):
        return jnp.asarray(value)
    if np.ma.is_masked(value):
        return value.astype(float).filled(np.nan)
    array = np.asarray(value)
    if not array.dtype.isnative:  # as FITS files give it
        return array.astype(array.dtype.newbyteorder())
    if array.dtype == object and all(map(_is_number_or_missing, array.flat)):
        rows = [item if isinstance(item, numbers.Number) else np.nan for item in array.flat]
        return np.array(rows).reshape(array.shape)
    return array


def _is_number_or_missing(item: Any) -> bool:
    return isinstance(item, numbers.Number | None) or type(item).__name__ in ("NAType", "NaTType")


def pack(data: PyTree, root: jax.tree_util.KeyPath = ()) -> PyTree:
    """Data whose leaves are all numeric arrays; `unpack` restores the sizes, labels and tables."""
    packed = jax.tree.map_with_path(
        lambda path, value: _pack_leaf((*root, *path), value), data, is_leaf=is_number_list
    )
    check_alignment(_tables(packed))
    return packed


def unpack(data: PyTree) -> PyTree:
    """Packed data as the log density receives it. With tables, call this inside `staged`."""
    return jax.tree.map(_unpack_leaf, data, is_leaf=lambda v: isinstance(v, _Constant | _Opaque))


def staged[T](data: PyTree, compute: Callable[[PyTree], T], params: PyTree) -> T:
    """`compute(params)`, in a trace of its own if it unpacks tables, whose columns need one."""
    if not _tables(data):
        return compute(params)
    jaxpr, result = jax.make_jaxpr(compute, return_shape=True)(params)
    return rebuild(result, jax.extend.core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(params)))


def categories(data: PyTree) -> dict[str, list[Any]]:
    """The categories of each categorical column in packed data, by name."""
    found = (categories_of(table.source, table.name) for table in _tables(data))
    return {name: labels for each in found for name, labels in each.items()}


_Opaque = Table | _Labels | _Date


def _tables(data: PyTree) -> list[Table]:
    nodes = jax.tree.leaves(data, lambda node: isinstance(node, Table))
    return [node for node in nodes if isinstance(node, Table)]


def _unpack_leaf(leaf: Any) -> Any:
    if isinstance(leaf, _Opaque):
        return leaf.opened()
    return leaf.value if isinstance(leaf, _Constant) else jnp.asarray(leaf)


def _pack_leaf(path: jax.tree_util.KeyPath, value: Any) -> PyTree:
    name = path_name((jax.tree_util.DictKey("data"), *path))
    if isinstance(value, _DATES):
        return _Date(value)
    if isinstance(value, np.integer | np.bool_ | np.str_):
        value = value.item()
    if is_static(value):
        return _Constant(value)
    if isinstance(value, Mapping):
        packed = pack(dict(value), path)
        return _Dataset(packed) if library_of(value) else packed
    if is_table(value):
        return Table(value, name)
    if not (hasattr(value, "__array__") or isinstance(value, float | complex | list | range)):
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass arrays, numbers, strings, dates "
            "and data frames, inside dicts, tuples, lists or registered pytrees."
        )
    array = as_array(value)
    if array.dtype == np.float16:
        return array.astype(np.float32)
    # `jnp.array` makes 32-bit integers, which would wrap around in a float64 run.
    is_narrow = array.dtype == np.int32 and not is_traced(array)
    array = np.asarray(array) if is_narrow else array
    if isinstance(array, jax.Array) or is_continuous(array) or array.dtype.kind in "bc":
        return array
    return widened(array) if array.dtype.kind in "iu" else _Labels(array)
