"""Read back the JSON that a result's `save` wrote."""

import dataclasses
import json
import os
import pathlib
import types
import typing
from typing import Any

import numpy as np

from mcmcjax.scaling.arrival import Transient
from mcmcjax.scaling.comparison import Comparison
from mcmcjax.scaling.correlation import Autocorrelation
from mcmcjax.scaling.curves import Curve
from mcmcjax.scaling.optimum import Optimum
from mcmcjax.scaling.settings import STEP_SIZE
from mcmcjax.scaling.studies import Study
from mcmcjax.scaling.tempering import Swaps
from mcmcjax.scaling.theory.limit import SavedLimit

# Each kind of result, by a field that no other has.
_KINDS: dict[str, type] = {
    "studies": Comparison,
    "steps_to_arrive": Transient,
    "curves": Study,
    "step_sizes": Curve,
    "lags": Autocorrelation,
    "spacings": Swaps,
}


def load(path: str | os.PathLike[str]) -> Any:
    """The result that was saved, by this release or an earlier one. It prints and plots as it did.

    A `limit` comes back as its figures and its curve, without the density behind it.
    """
    path = pathlib.Path(path).expanduser()
    try:
        saved = json.loads(path.read_bytes())
        kinds = [
            kind for field, kind in _KINDS.items() if isinstance(saved, dict) and field in saved
        ]
        if not kinds:
            raise ValueError("it has the fields of none")
        return _restored(kinds[0], saved)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a whole result of mj.scaling: {cause}.") from error


def _restored(kind: Any, value: Any) -> Any:
    """A value as the annotation says it was, before it became plain lists and numbers."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _restored(arguments[0], value)
    if origin is dict:
        return {name: _restored(arguments[1], item) for name, item in value.items()}
    if origin is list:
        return [_restored(arguments[0], item) for item in value]
    if kind in (np.ndarray, float, Any):
        array = np.array(value)
        return array[()] if array.dtype.kind == "i" else array.astype(float)[()]
    if not (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")):
        return value
    value = _defaults_of_the_first_release(kind, value) | value
    hints = {n: h for n, h in typing.get_type_hints(kind).items() if not n.isupper()}
    hints |= {"limit": SavedLimit | None} if "limit" in hints else {}
    return kind(**{name: _restored(hint, value[name]) for name, hint in hints.items()})


def _defaults_of_the_first_release(kind: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """0.1.0 varied only the step size, and did not record which of its two measures it used."""
    labels: dict[str, Any] = {"measure": "unrecorded", "observable": None, "notes": []}
    if kind is Study:
        return labels | {"optimal": {STEP_SIZE: saved["optimal_step_size"]}}
    if kind is Curve:
        return labels | {"settings": {STEP_SIZE: saved["step_sizes"]}}
    if kind is Optimum:
        return {"settings": {STEP_SIZE: saved["step_size"]}}
    if kind is SavedLimit and "prices" not in saved:
        return {"prices": SavedLimit.first_release_prices(saved["name"], saved["exponent"])}
    return {}
