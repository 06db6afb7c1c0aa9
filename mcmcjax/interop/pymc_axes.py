"""The `dims` and `coords` of a PyMC model."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedIncSubtensor

_TIMES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "period")


def axes_of(model: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The `dims` and `coords` as JSON can hold them, and the pandas dtype of each that is times."""
    dims = {
        name: [dim or f"{name}_dim_{axis}" for axis, dim in enumerate(own)]
        for name, own in model.named_vars_to_dims.items()
    }
    coords = {dim: labels for dim, labels in model.coords.items() if labels is not None}
    for name, labels in list(_labels_of_imputed(model, dims, coords)):
        dims[name], coords[f"{name}_dim_0"] = [f"{name}_dim_0"], labels
    plain = {dim: list(map(_label, labels)) for dim, labels in coords.items()}
    types = {dim: dtype for dim, labels in coords.items() if (dtype := _time_type(labels))}
    return {"dims": dims, "coords": plain}, types


def _labels_of_imputed(
    model: Any, dims: dict[str, list[str]], coords: dict[str, Any]
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """PyMC splits a vector `y` with missing values in two parts, and gives neither any labels."""
    for whole in model.deterministics:
        dim, *others = dims.get(whole.name) or [""]
        if others or dim not in coords or f"{whole.name}_unobserved" not in model.named_vars:
            continue
        mask = _observed_mask(whole)
        if mask.shape == (len(coords[dim]),) and mask.dtype == bool:
            yield f"{whole.name}_observed", tuple(itertools.compress(coords[dim], mask))
            yield f"{whole.name}_unobserved", tuple(itertools.compress(coords[dim], ~mask))


def _observed_mask(whole: Any) -> np.ndarray:
    """The last step of an imputed variable's graph writes the observed part through this mask."""
    nodes = (variable.owner for variable in ancestors([whole]) if variable.owner)
    masks = (node.inputs[-1] for node in nodes if isinstance(node.op, AdvancedIncSubtensor))
    return np.asarray(getattr(next(masks, None), "data", ()))


def _time_type(labels: Any) -> str | None:
    if not labels or (kind := pd.api.types.infer_dtype(labels)) not in _TIMES:
        return None
    index = pd.DatetimeIndex(labels) if kind == "date" else pd.Index(labels)
    # Times in several zones have no dtype.
    return None if index.dtype == object else str(index.dtype)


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
