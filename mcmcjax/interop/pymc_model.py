"""A PyMC model as a target."""

import functools
import json
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pymc as pm
import pytensor
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data

from mcmcjax import constraints
from mcmcjax.constraints import Constraint
from mcmcjax.core.arrays import Array, PyTree, is_continuous
from mcmcjax.interop.imported import ImportedTarget, Joint, Values, unconstrained_name
from mcmcjax.interop.pymc_graphs import jax_function
from mcmcjax.interop.pymc_supports import constraint_of

_DENSITY = "The model's density"


@jax.tree_util.register_static
class Functions:
    """The graphs of a private copy of a model, each converted when it is first used."""

    def __init__(self, model: Any, transformed: list[str]) -> None:
        self._model, self._transformed = model, [model[name] for name in transformed]
        self.parameters = {
            unconstrained_name(name) if name in transformed else name: value
            for name, value in _inputs(model).items()
        }

    @functools.cached_property
    def log_density(self) -> Callable[[Values], Values]:
        outputs = {_DENSITY: self._model.logp()}
        return jax_function(self.parameters, outputs, self._model.check_bounds)

    @functools.cached_property
    def values(self) -> Callable[[Values], Values]:
        variables = self._model.free_RVs + self._model.deterministics
        graphs = self._model.replace_rvs_by_values(variables)
        return jax_function(self.parameters, _named(variables, graphs))

    @functools.cached_property
    def unconstrained(self) -> Callable[[Values], Values]:
        plain, graphs = self._untransformed, []
        for rv in self._transformed:
            twin = plain[rv.name]
            graphs.append(self._model.rvs_to_transforms[rv].forward(twin, *twin.owner.inputs))
        return self._of_values(self._transformed, plain.replace_rvs_by_values(graphs))

    @functools.cached_property
    def log_likelihood(self) -> Callable[[Values], Values]:
        if not (observed := self._untransformed.observed_RVs):
            return lambda values: {}
        return self._of_values(observed, self._untransformed.logp(observed, sum=False))

    @functools.cached_property
    def _untransformed(self) -> Any:
        return _without_transforms(self._model, self._transformed)

    def _of_values(self, variables: list[Any], graphs: list[Any]) -> Callable[[Values], Values]:
        return jax_function(_inputs(self._untransformed), _named(variables, graphs))


class PyMCJoint(Joint):
    functions: Functions

    def __call__(self, params: Values, data: PyTree = None) -> Array:
        return self.functions.log_density(params)[_DENSITY]

    def values(self, params: Values, data: PyTree = None) -> Values:
        return self.functions.values(params)

    def unconstrained(self, values: Values, data: PyTree = None) -> Values:
        return self.functions.unconstrained(values)

    def log_likelihood(self, values: Values, data: PyTree = None) -> Values:
        return self.functions.log_likelihood(values)


def import_model(model: Any) -> ImportedTarget:
    if not isinstance(model := pm.modelcontext(model), pm.Model):
        raise TypeError(f"from_pymc takes a pm.Model, got a {type(model).__name__}.")
    if not model.free_RVs:
        raise ValueError("The model has no latent variable: every distribution in it is observed.")
    axes, check_bounds = _axes(model), model.check_bounds
    # JAX needs to know every shape, and the copy is safe from later calls of `pm.set_data`.
    model = _copied(model, freeze_dims_and_data)
    found = {rv.name: constraint_of(rv, model.rvs_to_transforms[rv]) for rv in model.free_RVs}
    model = _without_transforms(model, [rv for rv in model.free_RVs if found[rv.name]])
    model.check_bounds = check_bounds

    transformed = [name for name, constraint in found.items() if not constraint]
    functions = Functions(model, transformed)
    chosen = {name: found.get(name) or constraints.real for name in functions.parameters}
    with pytensor.config.change_flags(cxx=""):  # one evaluation is not worth seconds of g++
        point = model.initial_point(random_seed=0)
    start = {n: _inside(chosen[n], point[value.name]) for n, value in functions.parameters.items()}
    with jax.enable_x64(True):
        # Fails now if PyTensor cannot convert the model. `sample` reuses these traces.
        jax.eval_shape(functions.log_density, start)
        values = jax.eval_shape(functions.values, start) if transformed else {}
    shapes = tuple((name, values[name].shape) for name in transformed)
    joint = PyMCJoint(shapes, tuple(v.name for v in model.deterministics), functions)
    return ImportedTarget(joint, None, chosen, start=start, axes_json=json.dumps(axes))


def _without_transforms(model: Any, variables: list[Any]) -> Any:
    """A copy in which some variables take their values as they are."""
    variables = [rv for rv in variables if model.rvs_to_transforms[rv] is not None]
    if not variables:
        return model
    return _copied(model, lambda model: remove_value_transforms(model, variables))


def _copied(model: Any, make_copy: Any) -> Any:
    """PyMC refuses to copy a model that has initial values, so they are carried over apart."""
    initial = dict(model.rvs_to_initial_values)
    model.rvs_to_initial_values.update(dict.fromkeys(initial))
    try:
        copy = make_copy(model)
    finally:
        model.rvs_to_initial_values.update(initial)
    copy.rvs_to_initial_values.update({copy[rv.name]: value for rv, value in initial.items()})
    return copy


def _inside(constraint: Constraint, start: np.ndarray) -> np.ndarray:
    """PyMC's start, moved off any boundary, such as the ties of an ordered vector."""
    if not is_continuous(start):
        return np.asarray(start, int)
    with np.errstate(all="ignore"):
        u = constraint.unconstrain(np.asarray(start, float))
    return np.asarray(constraint.constrain(np.where(np.isfinite(u), u, 0.0))[0])


def _inputs(model: Any) -> dict[str, Any]:
    return {rv.name: model.rvs_to_values[rv] for rv in model.free_RVs}


def _named(variables: list[Any], graphs: list[Any]) -> dict[str, Any]:
    return {variable.name: graph for variable, graph in zip(variables, graphs, strict=True)}


def _axes(model: Any) -> dict[str, Any]:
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


def _label(value: Any) -> Any:
    """A coordinate as JSON can hold it. Dates become ISO text."""
    if isinstance(value, numbers.Real | np.bool_) and not isinstance(value, np.timedelta64):
        return np.asarray(value).item()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
