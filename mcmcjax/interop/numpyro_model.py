"""A NumPyro model as a target."""

import functools
import itertools
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import compute_log_probs

from mcmcjax import constraints
from mcmcjax.core.arrays import Array, PyTree
from mcmcjax.interop.imported import ImportedTarget, Joint, Values, unconstrained_name
from mcmcjax.interop.numpyro_arguments import Arguments
from mcmcjax.interop.numpyro_sites import Site, Sites, is_latent, survey
from mcmcjax.tracing.advice import explaining


class NumPyroJoint(Joint):
    model: Callable[..., Any]
    arguments: Arguments

    def __call__(self, params: Values, data: PyTree = None) -> Array:
        log_probs, trace = self._run(params, data)
        terms = list(log_probs.values())
        for name, _ in self.transformed:
            u, site = params[unconstrained_name(name)], trace[name]
            terms.append(biject_to(site["fn"].support).log_abs_det_jacobian(u, site["value"]))
        for site in filter(is_latent, trace.values()):
            if site["fn"].support.is_discrete:
                # NumPyro checks this only while its validation is on.
                terms.append(jnp.where(site["fn"].support(site["value"]), 0.0, -jnp.inf))
            if twin := _observed_twin(site, trace):
                # `obs_mask` leaves an unused, flat entry for each value that was observed. Giving
                # those the observation's own distribution makes them proper, with integral one.
                terms.append(twin["fn"].log_prob(site["value"]))
        return functools.reduce(jnp.add, map(jnp.sum, terms))

    def values(self, params: Values, data: PyTree = None) -> Values:
        _, trace = self._run(params, data)
        return {
            name: site["value"]
            for name, site in trace.items()
            if is_latent(site) or name in self.deterministic
        }

    def unconstrained(self, values: Values, data: PyTree = None) -> Values:
        _, trace = self._run(values, data)
        return {
            name: biject_to(trace[name]["fn"].support).inv(values[name])
            for name, _ in self.transformed
        }

    def log_likelihood(self, values: Values, data: PyTree = None) -> Values:
        log_probs, trace = self._run(values, data)
        return {
            name: log_prob
            for name, log_prob in log_probs.items()
            if trace[name]["is_observed"] and not trace[name]["infer"].get("is_auxiliary")
        }

    def _run(self, given: Values, data: PyTree) -> tuple[Values, Any]:
        """Each site's pointwise log density, and the trace."""
        model = handlers.substitute(
            functools.partial(_call, self.model, self.arguments),
            substitute_fn=functools.partial(_value, given),
        )
        return compute_log_probs(model, (data,), {}, {}, sum_log_prob=False)


def import_model(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ImportedTarget:
    if not callable(model):
        raise TypeError(f"A NumPyro model is a function, got a {type(model).__name__}.")
    with explaining("The model"):
        arguments, data, sites = _first_that_traces(model, args, kwargs)
    if not sites.latent:
        raise ValueError("The model has no latent site: every numpyro.sample in it is observed.")
    transformed = {name: site.shape for name, site in sites.latent.items() if not site.constraint}
    parameters = {
        unconstrained_name(name) if name in transformed else name: site
        for name, site in sites.latent.items()
    }
    return ImportedTarget(
        NumPyroJoint(tuple(transformed.items()), sites.deterministic, model, arguments),
        data or None,
        {name: site.constraint or constraints.real for name, site in parameters.items()},
        start={name: site.start for name, site in parameters.items()},
        axes_json=json.dumps({"dims": sites.dims, "coords": {}}),
    )


def _first_that_traces(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Arguments, Values, Sites]:
    """Prefer float64 and traced arrays, but a model may have been written for neither."""
    errors = {}
    for x64, trace in itertools.product((True, False), repeat=2):
        arguments, data = Arguments.split(args, kwargs, trace)
        try:
            with jax.enable_x64(x64):
                return arguments, data, survey(functools.partial(_call, model, arguments), data)
        except Exception as error:  # NumPy, pandas and SciPy each fail on a tracer in their own way
            errors[x64, trace] = error
    raise errors[True, False]


def _call(model: Callable[..., Any], arguments: Arguments, data: PyTree) -> None:
    args, kwargs = arguments.filled(data)
    # A fixed key for `numpyro.prng_key`, as in NumPyro's MCMC.
    handlers.seed(model, 0, hide_types=["sample", "plate", "control_flow"])(*args, **kwargs)


def _value(given: Values, site: Site) -> Array | None:
    if not is_latent(site):
        return None
    if site["name"] in given:
        return jnp.asarray(given[site["name"]])
    u = jnp.asarray(given[unconstrained_name(site["name"])])
    step = site["infer"].get("_scan_current_index")
    return jnp.asarray(biject_to(site["fn"].support)(u if step is None else u[step]))


def _observed_twin(site: Site, trace: dict[str, Site]) -> Site | None:
    """If `obs_mask` split a site in two and this is the latent half, the observed half."""
    stem = site["name"].removesuffix("_unobserved")
    is_half = trace.get(stem, site)["type"] == "deterministic"
    return trace.get(f"{stem}_observed") if is_half else None
