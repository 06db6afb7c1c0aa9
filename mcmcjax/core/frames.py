"""What pandas, Polars and xarray objects hold, read without importing those libraries."""

from typing import Any

import numpy as np

_LIBRARIES = ("pandas", "polars", "xarray")


def is_table(value: Any) -> bool:
    """Whether a value is a data frame, a column or an index."""
    return library_of(value) in _LIBRARIES and hasattr(value, "__array__")


def numbers_of(value: Any) -> np.ndarray | None:
    """The values as a numeric array, with NaN for a missing one; None if they are not numbers."""
    array = np.asarray(value)
    if array.dtype == object and library_of(value) == "pandas":
        known = array[~np.asarray(value.isna())]
        if all(isinstance(item, int | float | np.number | np.bool_) for item in known):
            array = np.where(np.asarray(value.isna()), np.nan, array).astype(float)
    return array if array.dtype.kind in "biufc" else None


def widened(array: np.ndarray) -> np.ndarray:
    """Narrow or unsigned integers as int64, since they would wrap around in arithmetic."""
    return array.astype(np.int64) if _is_narrow(array) else array


def with_wide_integers(value: Any) -> Any:
    if library_of(value) == "polars":
        if is_frame(value):
            return type(value)([with_wide_integers(column) for _, column in columns_of(value)])
        return value.cast(int) if value.dtype.is_integer() and _fits(value.to_numpy()) else value
    if is_frame(value):
        for place, (_, column) in enumerate(columns_of(value)):
            value.isetitem(place, with_wide_integers(column))
        return value
    if getattr(getattr(value, "dtype", None), "kind", "O") not in "iu":
        return value
    if isinstance(value.dtype, np.dtype):
        return value.astype(np.int64) if _is_narrow(np.asarray(value)) else value
    # pandas' nullable integers
    return value.astype("Int64") if _is_narrow(np.asarray(value.dropna())) else value


def _is_narrow(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and array.dtype != np.int64 and _fits(array)


def _fits(array: np.ndarray) -> bool:
    return array.dtype != np.uint64 or array.max(initial=0) < 2**63


def library_of(value: Any) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in packages if package in _LIBRARIES), "")


def is_frame(value: Any) -> bool:
    return is_table(value) and hasattr(type(value), "columns")


def columns_of(frame: Any) -> Any:
    is_pandas = library_of(frame) == "pandas"
    return list(frame.items() if is_pandas else zip(frame.columns, frame, strict=True))


def labels_of(value: Any) -> Any:
    return value.index if library_of(value) == "pandas" and hasattr(value, "iloc") else None


def has_integer_labels(value: Any) -> bool:
    """Whether the labels are integers other than the positions."""
    labels = labels_of(value)
    is_integer = labels is not None and labels.dtype.kind in "iu"
    return is_integer and not np.array_equal(labels, np.arange(len(labels)))


def categories_of(value: Any, name: str) -> dict[str, list[Any]]:
    """The categories of each categorical pandas column, by name."""
    if library_of(value) != "pandas":
        return {}
    if is_frame(value):
        columns = (categories_of(own, f"{name}.{label}") for label, own in columns_of(value))
        return {key: labels for each in columns for key, labels in each.items()}
    return {name: list(value.dtype.categories)} if value.dtype == "category" else {}
