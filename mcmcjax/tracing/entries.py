"""The entries of a target's data by name, for messages about them."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from mcmcjax.core.arrays import is_continuous, is_traced
from mcmcjax.core.layout import path_name
from mcmcjax.core.tables import Table
from mcmcjax.core.target import Target


def entries(target: Target) -> Iterator[tuple[str, Any]]:
    """Each numeric array in the data, with each column of a data frame apart."""
    for name, value in _named(target):
        if isinstance(value, Table):
            yield from value.columns(name)
        elif not is_traced(value):
            yield name, np.asarray(value)


def name_of(target: Target, array: Any) -> str:
    """The name of the entry that holds the same numbers, or else a description."""
    name = _find(array, entries(target))
    return name or f"an array of shape {np.shape(array)} that the density reads"


def holds_codes(target: Target, array: Any) -> bool:
    """Whether an array is a column of a table, where −1 is the code of a missing value."""
    tables = ((name, value) for name, value in _named(target) if isinstance(value, Table))
    return bool(_find(array, (entry for name, table in tables for entry in table.columns(name))))


def non_finite(target: Target) -> str:
    """A sentence that names the entries with NaN or infinity, if there are any."""
    found = [
        f"{name} ({np.count_nonzero(~np.isfinite(leaf))} of {np.size(leaf)} values)"
        for name, leaf in entries(target)
        if is_continuous(leaf) and not np.isfinite(leaf).all()
    ]
    remedy = "Drop or mask the rows that the density reads."
    return f" There is NaN or infinity in {', '.join(found)}. {remedy}" if found else ""


def _named(target: Target) -> Iterator[tuple[str, Any]]:
    paths = jax.tree.leaves_with_path({"data": target.data}, lambda node: isinstance(node, Table))
    return ((path_name(path), value) for path, value in paths)


def _find(array: Any, named: Iterator[tuple[str, Any]]) -> str | None:
    array = np.asarray(array)
    for name, entry in named:
        if np.size(entry) == array.size and is_continuous(entry) == is_continuous(array):
            # One of the two may have been cast to 32 bits.
            dtype = min(entry.dtype, array.dtype, key=lambda dtype: dtype.itemsize)
            values = np.asarray(entry).astype(dtype).reshape(array.shape)
            if np.array_equal(values, array.astype(dtype), equal_nan=True):
                return name
    return None
