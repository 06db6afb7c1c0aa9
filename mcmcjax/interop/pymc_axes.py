"""The `dims` and `coords` of a PyMC model."""

import numbers
from typing import Any

import numpy as np
import pandas as pd

_TIMES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "period")


def axes_of(model: Any) -> dict[str, Any]:
    return {
        "dims": {
            name: [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(dims)]
            for name, dims in model.named_vars_to_dims.items()
        },
        "coords": {
            dim: list(map(_label, labels))
            for dim, labels in model.coords.items()
            if labels is not None
        },
    }


def time_types(model: Any) -> dict[str, str]:
    """The pandas dtype of each coordinate that holds dates, times or durations."""
    types = {}
    for dim, labels in model.coords.items():
        if labels and (kind := pd.api.types.infer_dtype(labels)) in _TIMES:
            index = pd.DatetimeIndex(labels) if kind == "date" else pd.Index(labels)
            # Times in several zones have no dtype.
            if index.dtype != object:
                types[dim] = str(index.dtype)
    return types


def check_dims(axes: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> None:
    """Refuse now what ArviZ would mislabel, or refuse only after the run."""
    lengths = {dim: len(labels) for dim, labels in axes["coords"].items()}
    for name, shape in shapes.items():
        if (dims := axes["dims"].get(name)) is None:
            continue
        if len(dims) != len(shape):
            raise ValueError(f"{name!r} has shape {shape}, but its dims are {dims}.")
        for dim, length in zip(dims, shape, strict=True):
            if lengths.setdefault(dim, length) != length:
                raise ValueError(
                    f"{name!r} has {length} entries along {dim!r}, but that dim has length "
                    f"{lengths[dim]}. Give the variable the dim that fits its shape {shape}."
                )


def _label(value: Any) -> Any:
    """A coordinate as JSON can hold it. Dates become ISO text."""
    if isinstance(value, numbers.Real | np.bool_) and not isinstance(value, np.timedelta64):
        return np.asarray(value).item()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
