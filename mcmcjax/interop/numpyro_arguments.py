"""A NumPyro model's arguments as they were at the import, with the types that the user gave."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import is_traced


class IndexableArray(np.ndarray):
    """A NumPy array that can be indexed by a latent value, for which it falls back on JAX."""

    @property
    def at(self) -> Any:
        return jnp.asarray(self).at

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # A subclass would otherwise get arrays with no axes where NumPy gives scalars.
        return array[()] if array.ndim == 0 else array.view(IndexableArray)


def _with_jax_fallback(name: str) -> Callable[..., Any]:
    def method(array: IndexableArray, *args: Any, **kwargs: Any) -> Any:
        if is_traced(args, kwargs):
            return getattr(jnp.asarray(array), name)(*args, **kwargs)
        return getattr(np.ndarray, name)(array, *args, **kwargs)

    return method


for _name in ("__getitem__", "choose", "clip", "dot", "searchsorted", "take"):
    setattr(IndexableArray, _name, _with_jax_fallback(_name))


@jax.tree_util.register_static
class Arguments:
    """A private copy, which neither the user nor the model can change in place."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], indexable: bool) -> None:
        self._arguments, self._indexable = _copied((args, kwargs), False), indexable

    def given(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments for one call."""
        return _copied(self._arguments, self._indexable)

    def by_name(self, names: list[str]) -> dict[str, Any]:
        """Each argument, given the positional ones' names. Dicts and dataclasses are flattened."""
        args, kwargs = self._arguments
        names = names + [f"args[{index}]" for index in range(len(names), len(args))]
        named = dict(zip(names, args, strict=False)) | kwargs
        return dict(leaf for name, value in named.items() for leaf in _leaves(name, value))


def arrays_among(inputs: dict[str, Any]) -> dict[str, np.ndarray]:
    """The inputs that hold numbers, dates or labels, with each column of a data frame apart."""
    columns: dict[str, Any] = {}
    for name, value in inputs.items():
        if hasattr(value, "columns"):
            columns |= {f"{name}.{key}": value[key] for key in value.columns}
        else:
            columns[name] = value
    arrays = {name: _as_array(value) for name, value in columns.items()}
    return {name: array for name, array in arrays.items() if array is not None}


def _copied(value: Any, indexable: bool) -> Any:
    if type(value) is dict:
        return {key: _copied(item, indexable) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(functools.partial(_copied, indexable=indexable), value))
    if type(value) is np.ndarray:
        is_numeric = value.dtype.kind in "biuf"
        return value.copy().view(IndexableArray if indexable and is_numeric else np.ndarray)
    if isinstance(value, int | float | str | jax.Array | None):
        return value
    parts: dict[int, Any] = {}
    # What cannot be copied, such as a module or an open file, goes as it is.
    with contextlib.suppress(Exception), jax.ensure_compile_time_eval():
        duplicate = copy.deepcopy(value, parts)
        # An object that equals only itself and holds no data may be a marker, tested with `is`.
        holds_data = any(isinstance(part, np.ndarray) for part in parts.values())
        if holds_data or type(value).__eq__ is not object.__eq__:
            return duplicate
    return value


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for key in value:
            yield from _leaves(f"{name}.{key}", value[key])
    else:
        yield name, value


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, int | float | list | tuple) or hasattr(value, "__array__"):
        with contextlib.suppress(ValueError, TypeError):  # a ragged list
            array = np.asarray(value)
            if array.dtype != object or all(isinstance(item, str) for item in array.flat):
                return array
    return None
