"""Values as users write them (lists, pandas, sizes, labels) turned into pytrees of arrays."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, is_continuous
from mcmcjax.core.layout import path_name
from mcmcjax.core.module import Module, is_static


class _Constant(Module):
    """A size or label among the data, kept out of the traced leaves."""

    value: Any


class _Text(_Constant):
    """An array of text, which a density gets as a NumPy array, so that `==` gives a mask."""

    shape: tuple[int, ...]


@jax.tree_util.register_pytree_with_keys_class
class Frame:
    """What a data frame becomes inside a density: its columns by name, or one matrix."""

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        self._columns = dict(columns)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, list):
            return Frame({name: self._columns[name] for name in key})
        return self.values[key] if isinstance(key, tuple | slice) else self._columns[key]

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_columns", ()):
            return self._columns[name]
        raise AttributeError(
            f"No column {name!r}. Inside a log density a data frame offers its columns, "
            "`.values`, `.shape` and `@`; prepare anything else before calling sample."
        )

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __matmul__(self, other: Array) -> Array:
        return self.values @ other

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self._columns)

    @property
    def values(self) -> Array:
        return self.to_numpy()

    def to_numpy(self) -> Array:
        return jnp.stack(list(self._columns.values()), axis=-1)

    __jax_array__ = to_numpy

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children = [(jax.tree_util.DictKey(name), v) for name, v in self._columns.items()]
        return children, tuple(self._columns)

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, ...], columns: list[Any]) -> Frame:
        return cls(dict(zip(names, columns, strict=True)))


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
    if array.dtype == object and all(map(_is_number_or_missing, array.flat)):
        rows = [item if isinstance(item, numbers.Number) else np.nan for item in array.flat]
        return np.array(rows).reshape(array.shape)
    return array


def _is_number_or_missing(item: Any) -> bool:
    return isinstance(item, numbers.Number | None) or type(item).__name__ in ("NAType", "NaTType")


def pack(data: PyTree) -> PyTree:
    """Data whose leaves are all numeric arrays; `unpack` restores the sizes and labels."""
    return jax.tree.map_with_path(
        _pack_leaf, data, is_leaf=lambda value: is_number_list(value) or _is_frame(value)
    )


def unpack(data: PyTree) -> PyTree:
    """Packed data as the log density receives it."""
    return jax.tree.map(_unpack_leaf, data, is_leaf=lambda value: isinstance(value, _Constant))


def _unpack_leaf(leaf: Any) -> Any:
    if isinstance(leaf, _Text):
        return np.array(leaf.value, str).reshape(leaf.shape)
    return leaf.value if isinstance(leaf, _Constant) else jnp.asarray(leaf)


def _is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns") and hasattr(value, "to_numpy")


def _pack_leaf(path: jax.tree_util.KeyPath, value: Any) -> PyTree:
    name = path_name((jax.tree_util.DictKey("data"), *path))
    if isinstance(value, np.integer | np.bool_ | np.str_):
        value = value.item()
    if is_static(value):
        return _Constant(value)
    if _is_frame(value):
        return Frame(
            {c: _pack_leaf((*path, jax.tree_util.DictKey(c)), value[c]) for c in value.columns}
        )
    if isinstance(value, Mapping):
        return pack(dict(value))
    if not (hasattr(value, "__array__") or isinstance(value, float | complex | list | range)):
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass arrays, numbers, "
            "strings and data frames, inside dicts, tuples, lists or registered pytrees."
        )
    array = as_array(value)
    if isinstance(array, jax.Array) or is_continuous(array) or array.dtype.kind in "bc":
        return array
    if array.dtype.kind in "iu":
        # Narrow integers, as compact files hold them, would wrap around in the user's arithmetic.
        return array.astype(np.int64, copy=False)
    return _Text(tuple(map(str, array.flat)), array.shape)
