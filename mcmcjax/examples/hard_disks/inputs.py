"""Arguments as users write them, checked before any long work."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

CLOSE_PACKING = math.pi / math.sqrt(12)
SPARSEST = 1e-4


def packing_fractions(values: Any, densest: float) -> np.ndarray:
    """An array of floats, shaped like `values`, at each of which the disks can be simulated."""
    fractions = _real_numbers(values)
    if not fractions.size:
        raise ValueError("Give at least one packing fraction.")
    for fraction in fractions.flat:
        if reason := _objection(fraction, densest):
            raise ValueError(f"The packing fraction {fraction:.10g} {reason}.")
    return fractions


def whole_number(name: str, value: Any, minimum: int) -> int:
    """A count, which may be written as a float such as 1e4."""
    if type(value) is not int and (np.ndim(value) or np.asarray(value).dtype.kind not in "iuf"):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if not (float(value).is_integer() and float(value) >= minimum):
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    return int(value)


def generator_from(seed: Any) -> np.random.Generator:
    """A source of keys from an int, a typed or raw JAX key, a generator, or None for entropy."""
    if isinstance(seed, jax.Array) and not jax.dtypes.issubdtype(seed.dtype, np.signedinteger):
        seed = np.asarray(jax.random.key_data(seed))
    elif not isinstance(seed, np.random.Generator | None):
        seed = whole_number("seed", seed, minimum=0)
    return np.random.default_rng(seed)


def _real_numbers(values: Any) -> np.ndarray:
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | dict):
        values = values if hasattr(values, "shape") else list(values)
    try:
        array = np.asanyarray(values)
        if values is not None and array.dtype.kind in "iufO":
            return np.ma.filled(array.astype(float), np.nan)
    except TypeError, ValueError:
        pass
    raise TypeError(f"Packing fractions must be real numbers, such as [0.3, 0.5], got {values!r}.")


def _objection(fraction: float, densest: float) -> str | None:
    if math.isnan(fraction):
        return "is not a number: drop missing values first"
    if fraction <= 0:
        return "is impossible: it is the share of the box that the disks cover, so it is positive"
    if fraction > CLOSE_PACKING:
        hint = ". Give a fraction, not a percentage" if 1 < fraction <= 100 else ""
        return f"is impossible: equal disks cover at most {CLOSE_PACKING:.4f} of the plane{hint}"
    if fraction > densest:
        return f"is too dense to place 224 disks in this box: 16 rows of 14 fit up to {densest}"
    if fraction < SPARSEST:
        return f"is too low to see disks touch: below {SPARSEST}, use Z = 1 + 2η"
    return None
