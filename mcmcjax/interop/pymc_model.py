"""A PyMC model as a target."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pymc as pm
import pytensor
from pymc.initial_point import make_initial_point_fn
from pymc.model.fgraph import clone_model
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data

from mcmcjax import constraints
from mcmcjax.api.generative import Data, Values
from mcmcjax.core.arrays import Array
from mcmcjax.interop.broadcasting import refuse_outer_product
from mcmcjax.interop.evaluation import compiled
from mcmcjax.interop.imported import ImportedTarget
from mcmcjax.interop.joint import Joint, Variables, unconstrained_name
from mcmcjax.interop.pymc_axes import axes_of, check_dims
from mcmcjax.interop.pymc_graphs import JaxFunction, quiet_rewrites
from mcmcjax.interop.pymc_simulation import Simulator, constant_data, stale_data, unsimulated
from mcmcjax.interop.pymc_supports import constraint_of
from mcmcjax.interop.pymc_tails import without_false_poles
from mcmcjax.interop.start import inside, with_possible_start

_NO_DENSITY = (ValueError, TypeError, RuntimeError)


@jax.tree_util.register_static
class Functions:
    """The graphs of a private copy of a model, each converted when it is first used."""

    def __init__(self, model: Any, transformed: list[str]) -> None:
        self._model, self._transformed = model, [model[name] for name in transformed]
        self.simulator = Simulator(model)
        self.parameters = {
            unconstrained_name(name) if name in transformed else name: value
            for name, value in _value_variables(model).items()
        }

    @functools.cached_property
    def terms(self) -> JaxFunction:
        terms = _terms(self._model)
        for rv in self._model.basic_RVs:
            terms[rv.name] = without_false_poles(rv, terms[rv.name])
        return JaxFunction(self.parameters, terms, self._model.check_bounds)

    @functools.cached_property
    def data(self) -> JaxFunction:
        observed = {rv.name: self._model.rvs_to_values[rv] for rv in self._model.observed_RVs}
        named = {data.name: data for data in self._model.data_vars} | observed
        graphs = self._model.replace_rvs_by_values(list(named.values()))
        return JaxFunction(self.parameters, dict(zip(named, graphs, strict=True)))

    def inputs(self) -> Values:
        return constant_data(self._model)[1]

    def named_data(self, params: Values) -> Data:
        observed, constant = constant_data(self._model)
        if any(value is None for value in observed.values()):
            computed = compiled(self.data, params)(params)
            observed = {name: computed[name] for name in observed}
        return Data(observed, constant, {})

    @functools.cached_property
    def values(self) -> JaxFunction:
        variables = self._model.free_RVs + self._model.deterministics
        graphs = self._model.replace_rvs_by_values(variables)
        return JaxFunction(self.parameters, _named(variables, graphs))

    @functools.cached_property
    def unconstrained(self) -> JaxFunction:
        plain, graphs = self._untransformed, []
        for rv in self._transformed:
            twin = plain[rv.name]
            graphs.append(self._model.rvs_to_transforms[rv].forward(twin, *twin.owner.inputs))
        return self._of_values(self._transformed, plain.replace_rvs_by_values(graphs))

    @functools.cached_property
    def log_likelihood(self) -> JaxFunction:
        observed = self._untransformed.observed_RVs
        return self._of_values(observed, self._untransformed.logp(observed, sum=False))

    @functools.cached_property
    def _untransformed(self) -> Any:
        return _without_transforms(self._model, self._transformed)

    def _of_values(self, variables: list[Any], graphs: list[Any]) -> JaxFunction:
        return JaxFunction(_value_variables(self._untransformed), _named(variables, graphs))


class PyMCJoint(Joint):
    functions: Functions

    def __call__(self, params: Values) -> Array:
        return self.functions.terms.total(params)

    def terms(self, params: Values) -> Values:
        return self.functions.terms(params)

    def data(self, params: Values) -> Values:
        return self.functions.data(params)

    def values(self, params: Values) -> Values:
        return self.functions.values(params)

    def unconstrained(self, values: Values) -> Values:
        return self.functions.unconstrained(values)

    def log_likelihood(self, values: Values) -> Values:
        return self.functions.log_likelihood(values)

    def inputs(self) -> Values:
        return self.functions.inputs()

    def named_data(self, params: Values) -> Data:
        return self.functions.named_data(params)

    def simulate(
        self,
        rng: np.random.Generator,
        given: Values,
        shape: tuple[int, ...],
        names: list[str],
        keeps_data: bool,
    ) -> Values:
        return self.functions.simulator(rng, given, shape, names)


@quiet_rewrites()
def import_model(model: Any) -> ImportedTarget:
    if not isinstance(model := pm.modelcontext(model), pm.Model):
        raise TypeError(f"from_pymc takes a pm.Model, got a {type(model).__name__}.")
    if not model.free_RVs:
        raise ValueError("The model has no latent variable: every distribution in it is observed.")
    (axes, times), check_bounds = axes_of(model), model.check_bounds
    model, why_not_sampled = _with_resized_data(model)
    # JAX needs to know every shape, and the copy is safe from later calls of `pm.set_data`.
    model = _copied(model, freeze_dims_and_data)
    ignored = unsimulated(model)
    found = {rv.name: constraint_of(rv, model.rvs_to_transforms[rv]) for rv in model.free_RVs}
    model = _without_transforms(model, [rv for rv in model.free_RVs if found[rv.name]])
    model.check_bounds = check_bounds

    transformed = [name for name, constraint in found.items() if not constraint]
    functions = Functions(model, transformed)
    chosen = {name: found.get(name) or constraints.real for name in functions.parameters}
    start = inside(chosen, _default_start(model, functions))
    with jax.enable_x64(True):
        jax.eval_shape(functions.terms.total, start)  # fails now if JAX cannot run the model
        shapes = _shapes(model, functions, start)
        check_dims(axes, {} if why_not_sampled else shapes)
        joint = PyMCJoint(
            tuple((name, shapes[name]) for name in transformed),
            tuple(variable.name for variable in model.deterministics),
            _variables(model, shapes, ignored),
            functions,
        )
        target = ImportedTarget(
            joint, None, chosen, start, json.dumps(axes), json.dumps(times), why_not_sampled
        )
        return (
            target
            if why_not_sampled
            else with_possible_start(target, _prior_draws(model, functions))
        )


def _with_resized_data(model: Any) -> tuple[Any, str]:
    """After `pm.set_data` of the inputs alone, a copy that can predict, and why it cannot fit.

    Its old observations are resized to the new shape. They are placeholders, and never scored.
    """
    if not (stale := stale_data(model)):
        return model, ""
    model = _copied(model, clone_model)
    for name, (data, shape) in stale.items():
        model.rvs_to_values[model[name]] = pytensor.tensor.as_tensor(np.resize(data, shape))
    (name, (data, shape)), *_ = stale.items()
    return model, (
        f"The data of {name!r} have shape {data.shape}, but its distribution has {shape}. Such a "
        "model can only be the target= of fit.predict. To sample it, set data of the right shape."
    )


def _variables(model: Any, shapes: Values, ignored: tuple[str, ...]) -> Variables:
    latent = [rv.name for rv in model.free_RVs]
    return Variables(
        latent=tuple((name, shapes[name]) for name in latent),
        observed=tuple((rv.name, shapes[rv.name]) for rv in model.observed_RVs),
        discrete=tuple(rv.name for rv in model.free_RVs if np.dtype(rv.dtype).kind in "biu"),
        imputed=tuple(v.name for v in model.deterministics if f"{v.name}_unobserved" in latent),
        unsimulated=ignored,
    )


def _terms(model: Any) -> dict[str, Any]:
    """The graphs of the pointwise log densities. PyMC's own errors name no variable."""
    variables = model.basic_RVs + model.potentials
    try:
        return _named(variables, model.logp(variables, sum=False))
    except _NO_DENSITY:
        for rv in model.basic_RVs:
            _check_density(rv, model.rvs_to_values[rv] if rv in model.observed_RVs else rv.type())
        raise


def _check_density(rv: Any, value: Any) -> None:
    try:
        pm.logp(rv, value, warn_rvs=False)
    except _NO_DENSITY as error:
        advice = (
            " Its data, parameters and dims must agree in shape. If a column (n, 1) has met a "
            "vector (n,), flatten it with `.ravel()`, or broadcast the data if every pair is meant."
        )
        raise ValueError(
            f"PyMC cannot build the density of {rv.name!r}: {str(error).rstrip('.')}."
            + advice * ("shape" in str(error).lower())
        ) from error


def _shapes(model: Any, functions: Functions, start: Values) -> dict[str, tuple[int, ...]]:
    """The shape of each variable. Data that broadcast to a square are refused."""
    shapes = functions.values.shapes(start) | functions.data.shapes(start)
    scored = functions.terms.shapes(start)
    for rv in model.observed_RVs:
        shape, term = shapes[rv.name], scored[rv.name]
        # A term with fewer axes than the data has summed over the last of them.
        summed = getattr(rv.owner.op, "ndim_supp", None) or max(len(shape) - len(term), 0)
        refuse_outer_product(rv.name, shape, term + shape[len(shape) - summed :])
    return shapes


def _default_start(model: Any, functions: Functions) -> Values:
    try:
        return next(_initial_points(model, functions, {}))
    except IndexError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"The model has an index out of range: {cause}. Indices count from 0: subtract 1 from "
            "codes that start at 1, or take a categorical column's `.cat.codes`."
        ) from None


def _initial_points(model: Any, functions: Functions, strategies: Values) -> Iterator[Values]:
    with pytensor.config.change_flags(cxx=""):  # a few evaluations are not worth seconds of g++
        draw = make_initial_point_fn(model=model, overrides=strategies, return_transformed=True)
    for seed in itertools.count():
        with np.errstate(all="ignore"):
            point = draw(seed)
        yield {name: point[value.name] for name, value in functions.parameters.items()}


def _prior_draws(model: Any, functions: Functions) -> Iterator[Values]:
    strategies = {
        rv: "prior"
        for rv in model.free_RVs
        if model.rvs_to_initial_values[rv] is None
        and not isinstance(rv.owner.op, pm.Flat | pm.HalfFlat)
    }
    # A custom distribution may have only a density, and a draw may be an invalid parameter.
    with contextlib.suppress(NotImplementedError, ValueError):
        yield from _initial_points(model, functions, strategies)


def _without_transforms(model: Any, variables: list[Any]) -> Any:
    """A copy in which some variables take their values as they are."""
    variables = [rv for rv in variables if model.rvs_to_transforms[rv] is not None]
    if not variables:
        return model
    return _copied(model, lambda model: remove_value_transforms(model, variables))


def _copied(model: Any, make_copy: Any) -> Any:
    """PyMC refuses to copy a model that has initial values, so they are set again afterwards."""
    initial = dict(model.rvs_to_initial_values)
    model.rvs_to_initial_values.update(dict.fromkeys(initial))
    try:
        copy = make_copy(model)
    finally:
        model.rvs_to_initial_values.update(initial)
    copy.rvs_to_initial_values.update({copy[rv.name]: value for rv, value in initial.items()})
    return copy


def _value_variables(model: Any) -> dict[str, Any]:
    return {rv.name: model.rvs_to_values[rv] for rv in model.free_RVs}


def _named(variables: list[Any], graphs: list[Any]) -> dict[str, Any]:
    return {variable.name: graph for variable, graph in zip(variables, graphs, strict=True)}
