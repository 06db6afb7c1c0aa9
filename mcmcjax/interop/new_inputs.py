"""Which of a fit's draws carry over to the same model with new inputs."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mcmcjax.api.describe import listing
from mcmcjax.api.generative import Values
from mcmcjax.core.data import is_number_list
from mcmcjax.interop.joint import Names, Variables

_PACKAGE = str(Path(__file__).parents[1])
_MISSING = "_unobserved"
_KEEP_THE_GROUPS = (
    "Keep the fitted groups and their order, and give new groups a variable of another name."
)


def reusable(
    draws: Values, new: Variables, deterministic: Names, fitted: Variables | None
) -> tuple[Values, list[str]]:
    """The draws to hold fixed in the new model, and the names of the variables to predict.

    A fit that was loaded without its model has no `fitted` variables.
    """
    shapes = dict(new.latent)
    if not isinstance(draws, Mapping):
        raise ValueError(f"This fit's draws have no names, and the target needs {list(shapes)}.")
    # Values that were imputed belong to the old rows.
    stems = [name.removesuffix(_MISSING) for name in draws if name.endswith(_MISSING)]
    imputed = {name for stem in stems for name in (stem, stem + _MISSING)}
    draws = {name: value for name, value in draws.items() if name not in imputed}
    needed = [name for name in draws if fitted is None or name in dict(fitted.latent)]
    if unknown := [name for name in needed if name not in shapes and name not in deterministic]:
        raise ValueError(
            f"The target is another model: it has no {listing(list(map(repr, unknown)))}. "
            f"Its latent variables are {listing(list(shapes), most=20)}."
        )

    given = {
        name: draws[name]
        for name in shapes
        if name in draws and _carries_over(name, np.shape(draws[name])[2:], new)
    }
    absent = [name for name in shapes if name not in draws and not name.endswith(_MISSING)]
    responses = {*new.given_none, *dict(fitted.observed if fitted else ()), *stems}
    if unfitted := [name for name in absent if name not in responses]:
        warnings.warn(
            f"The fit has no draws of {listing(list(map(repr, unfitted)))}, so those come from the "
            "model, given the variables that it has.",
            skip_file_prefixes=(_PACKAGE,),
        )
    observed = () if new.given_none else dict(new.observed)
    return given, [*observed, *new.imputed, *absent]


def check_labels(names: list[str], fitted: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuse to give a group the draws of one with another label."""
    for name in names:
        dims = (axes.get("dims", {}).get(name, ()) for axes in (fitted, new))
        for old_dim, dim in zip(*dims, strict=False):
            before, now = fitted["coords"].get(old_dim), new["coords"].get(dim)
            if before and now and before != now:
                raise ValueError(
                    f"Along {dim!r}, {name!r} has the labels {listing(before)} in the fit, but "
                    f"{listing(now)} in the target. {_KEEP_THE_GROUPS}"
                )


def check_columns(fitted: Values, new: Values) -> None:
    """Refuse a column (n, 1) for an input that was a vector, since it may broadcast to n × n."""
    for name in (name for name in new if name in fitted):
        match _shape(fitted[name]), _shape(new[name]):
            case ((length,), (rows, 1)) if rows > 1:
                raise ValueError(
                    f"{name!r} is a column of shape ({rows}, 1) in the target, but was a vector of "
                    f"shape ({length},) in the fit, so it could broadcast to {rows} × {rows}. "
                    'Flatten it with `.ravel()`, or write `frame["x"]` for `frame[["x"]]`. If a '
                    "grid is meant, give it its full shape with `np.broadcast_to`."
                )


def _shape(value: Any) -> tuple[int, ...]:
    return np.shape(value) if is_number_list(value) else getattr(value, "shape", ())


def _carries_over(name: str, fitted: tuple[int, ...], new: Variables) -> bool:
    shape = dict(new.latent)[name]
    if name in new.series and fitted[1:] == shape[1:] and fitted[:1] <= shape[:1]:
        return True
    # A discrete label for each observation says nothing about new ones, however many they are.
    is_per_row = shape and any(rows[: len(shape)] == shape for rows in _rows(new))
    if name in new.discrete and (is_per_row or fitted != shape):
        return False
    if fitted != shape:
        raise ValueError(
            f"{name!r} has shape {fitted} in the fit, but {shape} in the target. "
            + _KEEP_THE_GROUPS
        )
    return True


def _rows(variables: Variables) -> list[tuple[int, ...]]:
    latent = dict(variables.latent)
    return [*dict(variables.observed).values(), *map(latent.__getitem__, variables.given_none)]
