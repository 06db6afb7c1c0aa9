"""Checks of numeric arguments, with messages that name the argument."""

import numbers
from typing import Any

import numpy as np

from mcmcjax.core.arrays import is_traced


def whole_number(name: str, value: Any, minimum: int) -> int:
    """The value as an int. A float such as 1e4 will do."""
    if getattr(value, "shape", None) == () and not is_traced(value):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if not float(value).is_integer():
        raise ValueError(f"{name} must be a whole number, got {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value!r}.")
    return int(float(value)) if isinstance(value, float) else int(value)  # type: ignore[call-overload]


def check_between(name: str, value: Any, lower: float, upper: float) -> None:
    """Require lower < value < upper of a number that is given and known."""
    if value is None or is_traced(value):
        return
    if np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not np.all((lower < np.asarray(value)) & (np.asarray(value) < upper)):
        bounds = f"above {lower}" if upper == np.inf else f"between {lower} and {upper}"
        raise ValueError(f"{name} must be finite and strictly {bounds}, got {value!r}.")
