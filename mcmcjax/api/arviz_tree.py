"""A fit's arrays as the groups of an `xarray.DataTree`, by ArviZ's conventions."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
lazy import pandas as pd

from mcmcjax.api.each_draw import precision_of
from mcmcjax.api.generative import Data, GenerativeTarget, Values
from mcmcjax.api.predictive import pointwise
from mcmcjax.core import extras
from mcmcjax.core.arrays import PyTree
from mcmcjax.core.layout import named_leaves
from mcmcjax.core.machine import gigabytes, host_memory
from mcmcjax.core.target import Target

type Groups = dict[str, Values]

_OF_EACH_DRAW = ("log_likelihood", "posterior_predictive", "predictions")
_OF_OBSERVATIONS = ("observed_data", "log_likelihood", "posterior_predictive", "prior_predictive")


def data_tree(
    draws: PyTree,
    likelihood: Any,
    groups: dict[str, Any],
    target: Target | None,
    axes: dict[str, Any],
    coords: Any,
    dims: Any,
) -> Any:
    """`groups` are the caller's. An imported model adds those of its own that are not given."""
    arviz_base = extras.require("arviz_base", extra="arviz")
    given = {name: _named(name, group) for name, group in groups.items() if group is not None}
    own, data = {"posterior": named_leaves(draws)}, Data({}, {}, {})
    if isinstance(target, GenerativeTarget):
        data = target.named_data()
        own |= {"observed_data": data.observed, "constant_data": data.constant}
        given = _without_imputed(_with_prior_apart(given, target.observed), target.observed)
        if likelihood is None:
            likelihood = _default_likelihood(target, draws, data)
    groups = {name: group for name, group in (own | given).items() if group}

    shape = jax.tree.leaves(draws)[0].shape[:2]
    _check_draws(groups, shape)
    if likelihood is not None and likelihood is not False:
        values = pointwise(likelihood, draws, target) if callable(likelihood) else likelihood
        groups["log_likelihood"] = _named("log_likelihood", values)
        _check_draws(groups, shape)
    groups = {name: _for_xarray(group) for name, group in groups.items()}
    for name in set(_for_xarray(dims or {})).difference(*groups.values()):
        raise ValueError(f"dims names {name!r}, which is none of {list(groups['posterior'])}.")

    chosen = _for_xarray(coords or {})
    coords = _for_xarray(_coordinates(axes)) | chosen
    dims = _for_xarray(axes.get("dims", {})) | _for_xarray(dims or {})
    dims = {name: list(map(_without_slash, labels)) for name, labels in dims.items()}
    known = {dim for labels in dims.values() for dim in labels}
    for name, mask in _for_xarray(data.masks).items():
        _drop_masked(name, mask, groups, dims, coords)
    _check_lengths(groups, dims)
    tree = arviz_base.from_dict(
        groups, coords=coords, dims=dims, pred_dims=dims, check_conventions=False
    )
    known |= {dim for group in tree.children.values() for dim in group.dims}
    for dim in chosen.keys() - known:
        raise ValueError(f"coords names {dim!r}, which is none of the dims {sorted(known)}.")
    return tree


def _named(group: str, values: Any) -> Values:
    if hasattr(values, "data_vars"):  # of xarray
        return dict(values.data_vars)
    if isinstance(values, Mapping) and not any(isinstance(v, Mapping) for v in values.values()):
        return dict(values)
    if hasattr(values, "columns"):
        return {name: np.asarray(values[name]) for name in values.columns}
    if isinstance(values, bool | str) or callable(values):
        raise TypeError(f"{group} must be a dict of arrays, got {values!r}.")
    return named_leaves(values, root="y")


def _default_likelihood(
    target: GenerativeTarget, draws: PyTree, data: Data
) -> Callable[[Values], Values] | None:
    count = math.prod(jax.tree.leaves(draws)[0].shape[:2])
    size = count * sum(map(np.size, data.observed.values())) * precision_of(draws).itemsize
    if size > host_memory() // 2:
        warnings.warn(
            f"The pointwise log likelihood is left out, since it would need {gigabytes(size)}. "
            "Pass log_likelihood=target.log_likelihood to have it, or False to say that it is not "
            "wanted.",
            stacklevel=4,
        )
        return None
    return target.log_likelihood if size else None


def _with_prior_apart(groups: Groups, observed: tuple[str, ...]) -> Groups:
    """`prior_predictive` gives one dict, which ArviZ wants as two groups."""
    if not (drawn := groups.get("prior", {}) | groups.get("prior_predictive", {})):
        return groups
    return groups | {
        "prior": {name: value for name, value in drawn.items() if name not in observed},
        "prior_predictive": {name: value for name, value in drawn.items() if name in observed},
    }


def _without_imputed(groups: Groups, observed: tuple[str, ...]) -> Groups:
    """ArviZ's plots look up the data of each prediction, and of `y` there is only `y_observed`."""
    drawn = groups.get("posterior_predictive", {})
    wholes = [name.removesuffix("_observed") for name in drawn if name in observed]
    kept = {name: value for name, value in drawn.items() if name in observed or name not in wholes}
    return groups | {"posterior_predictive": kept}


def _check_draws(groups: Groups, shape: tuple[int, ...]) -> None:
    for group in _OF_EACH_DRAW:
        for name, value in groups.get(group, {}).items():
            if not hasattr(value, "dims") and np.shape(value)[:2] != shape:
                raise ValueError(
                    f"In {group}, {name!r} has shape {np.shape(value)}, but this fit's axes "
                    f"(chain, draw) are {shape}."
                )


def _check_lengths(groups: Groups, dims: dict[str, Any]) -> None:
    """Predictions at new inputs do not have the fitted rows."""
    observed = groups.get("observed_data", {})
    for name, value in groups.get("posterior_predictive", {}).items():
        if name in dims and name in observed and np.shape(value)[2:] != np.shape(observed[name]):
            raise ValueError(
                f"In posterior_predictive, {name!r} has shape {np.shape(value)[2:]}, but its data "
                f"have {np.shape(observed[name])}. Pass draws at new inputs as predictions=."
            )


def _drop_masked(
    name: str, mask: np.ndarray, groups: Groups, dims: dict[str, Any], coords: dict[str, Any]
) -> None:
    """Keep only the entries that were observed, along one axis. LOO would count the others."""
    scores = groups.get("log_likelihood", {}).get(name)
    if scores is not None and np.shape(scores)[2:] == mask.shape:
        # A mask may depend on the parameters.
        mask = mask | (np.asarray(scores) != 0).any((0, 1))
    if mask.all():
        return
    for group in (group for group in _OF_OBSERVATIONS if name in groups.get(group, {})):
        value, first = np.asarray(groups[group][name]), 0 if group == "observed_data" else 2
        if not mask.any():
            del groups[group][name]
        elif value.shape[first : first + mask.ndim] == mask.shape:
            groups[group][name] = value[(slice(None),) * first + (mask,)]
    labels, axis = dims.get(name, []), f"{name}_entry"
    has_labels = mask.ndim == 1 and labels and labels[0] in coords
    coords[axis] = pd.Index(coords[labels[0]])[mask] if has_labels else np.flatnonzero(mask)
    dims[name] = [axis, *labels[mask.ndim :]]


def _coordinates(axes: dict[str, Any]) -> dict[str, Any]:
    """A model's coordinates, with the dates that are stored as text made dates again."""
    coords = axes.get("coords", {})
    types = axes.get("time_types", {})
    return coords | {dim: pd.Index(coords[dim]).astype(dtype) for dim, dtype in types.items()}


def _for_xarray(named: dict[Any, Any]) -> dict[Any, Any]:
    """The same with a dot for each slash in a name, which xarray would take for a path."""
    renamed = {_without_slash(name): value for name, value in named.items()}
    if len(renamed) < len(named):
        raise ValueError(f'Two of {list(named)} are the same with "." for "/". Rename one.')
    return renamed


def _without_slash(name: Any) -> Any:
    return name.replace("/", ".") if isinstance(name, str) else name
