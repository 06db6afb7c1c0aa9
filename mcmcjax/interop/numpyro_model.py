"""A NumPyro model as a target."""

import functools
import inspect
import itertools
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import biject_to

from mcmcjax import constraints
from mcmcjax.api.describe import listing
from mcmcjax.core.arrays import Array
from mcmcjax.core.data import as_array
from mcmcjax.interop.evaluation import compiled
from mcmcjax.interop.imported import ImportedTarget, Joint, Values, unconstrained_name
from mcmcjax.interop.numpyro_arguments import Arguments
from mcmcjax.interop.numpyro_sites import Site, Sites, is_latent, is_observed, naming, survey
from mcmcjax.interop.start import with_possible_start
from mcmcjax.tracing.advice import explaining

_MEDIAN_OF, _MEDIANS = 31, 10
_SPREAD = 5.0  # of unconstrained values, where the prior cannot be drawn from


class NumPyroJoint(Joint):
    model: Callable[..., Any]
    arguments: Arguments

    def __call__(self, params: Values) -> Array:
        return functools.reduce(jnp.add, map(jnp.sum, self.terms(params).values()))

    def terms(self, params: Values) -> Values:
        trace = self._trace(params)
        terms = {name: _log_prob(site) for name, site in trace.items() if site["type"] == "sample"}
        for name, _ in self.transformed:
            u, site = params[unconstrained_name(name)], trace[name]
            log_jacobian = biject_to(site["fn"].support).log_abs_det_jacobian(u, site["value"])
            terms[name] = jnp.sum(terms[name]) + jnp.sum(log_jacobian)
        for site in filter(is_latent, trace.values()):
            name, support = site["name"], site["fn"].support
            if support.is_discrete:
                # NumPyro checks this only while its validation is on.
                terms[name] = jnp.where(support(site["value"]), terms[name], -jnp.inf)
            if twin := _observed_twin(site, trace):
                # `obs_mask` leaves an unused, flat entry for each value that was observed. Giving
                # those the observation's own distribution makes them proper, with integral one.
                terms[name] = jnp.sum(terms[name]) + jnp.sum(twin["fn"].log_prob(site["value"]))
        return terms

    def data(self, params: Values) -> Values:
        observed = {site["name"]: site["value"] for site in _observed(self._trace(params))}
        given = self.arguments.numbers(_parameter_names(self.model))
        return {name: as_array(value) for name, value in (given | observed).items()}

    def values(self, params: Values) -> Values:
        return {
            name: site["value"] if is_latent(site) else _as_arrays(site)
            for name, site in self._trace(params).items()
            if is_latent(site) or name in self.deterministic
        }

    def unconstrained(self, values: Values) -> Values:
        trace = self._trace(values)
        return {
            name: biject_to(trace[name]["fn"].support).inv(values[name])
            for name, _ in self.transformed
        }

    def log_likelihood(self, values: Values) -> Values:
        return {site["name"]: _log_prob(site) for site in _observed(self._trace(values))}

    def prior_draw(self, key: Array, median_of: int) -> Values:
        """Parameters, each the median of some draws given those before it."""
        model = handlers.seed(functools.partial(_call, self.model, self.arguments), key)
        model = handlers.substitute(model, substitute_fn=functools.partial(_draw, median_of))
        sites = filter(is_latent, handlers.trace(model).get_trace().values())
        params = {site["name"]: site["value"] for site in sites}
        for name, u in self.unconstrained(params).items():
            del params[name]
            params[unconstrained_name(name)] = u
        return params

    def _trace(self, given: Values) -> dict[str, Site]:
        model = handlers.substitute(
            functools.partial(_call, self.model, self.arguments),
            substitute_fn=functools.partial(_value, given),
        )
        return handlers.trace(model).get_trace()


def import_model(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ImportedTarget:
    if not callable(model):
        raise TypeError(f"A NumPyro model is a function, got a {type(model).__name__}.")
    with explaining("The model"):
        target, sites = _first_that_traces(model, args, kwargs)
    if sites.given_none:
        warnings.warn(
            f"obs is None for {listing(list(map(repr, sites.given_none)))}, so it is sampled as a "
            "parameter and no data inform it. Pass the data to from_numpyro, unless you mean to "
            "sample the prior.",
            stacklevel=3,
        )
    return target


def _first_that_traces(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[ImportedTarget, Sites]:
    """Prefer float64 and plain arrays, but a model may have been written for neither."""
    errors = {}
    for x64, indexable in itertools.product((True, False), (False, True)):
        try:
            with jax.enable_x64(x64):
                return _imported(model, Arguments(args, kwargs, indexable))
        except Exception as error:  # NumPy, pandas and SciPy each fail on a tracer in their own way
            errors[x64, indexable] = error
    raise errors[True, True]


def _imported(model: Callable[..., Any], arguments: Arguments) -> tuple[ImportedTarget, Sites]:
    sites = survey(functools.partial(_call, model, arguments))
    if not sites.latent:
        raise ValueError("The model has no latent site: every numpyro.sample in it is observed.")
    transformed = {name: site.shape for name, site in sites.latent.items() if not site.constraint}
    parameters = {
        unconstrained_name(name) if name in transformed else name: site
        for name, site in sites.latent.items()
    }
    joint = NumPyroJoint(tuple(transformed.items()), sites.deterministic, model, arguments)
    target = ImportedTarget(
        joint,
        None,
        {name: site.constraint or constraints.real for name, site in parameters.items()},
        start={name: site.start for name, site in parameters.items()},
        axes_json=json.dumps({"dims": sites.dims, "coords": {}}),
    )
    return with_possible_start(target, _prior_draws(joint)), sites


def _prior_draws(joint: NumPyroJoint) -> Iterator[Values]:
    """Medians come first, since one stray entry among many can rule out every single draw."""
    for median_of, seeds in (_MEDIAN_OF, range(_MEDIANS)), (1, itertools.count()):
        draw = compiled(lambda seed, n=median_of: joint.prior_draw(jax.random.key(seed), n), 0)
        yield from map(draw, seeds)


def _call(model: Callable[..., Any], arguments: Arguments) -> None:
    args, kwargs = arguments.given()
    # A fixed key for `numpyro.prng_key`, as in NumPyro's MCMC.
    handlers.seed(model, 0, hide_types=["sample", "plate", "control_flow"])(*args, **kwargs)


def _value(given: Values, site: Site) -> Array | None:
    if not is_latent(site):
        return None
    if (name := site["name"]) in given:
        return jnp.asarray(given[name])
    if unconstrained_name(name) not in given:
        raise ValueError(f"The latent site {name!r} has no value among {list(given)}.")
    u = jnp.asarray(given[unconstrained_name(name)])
    step = site["infer"].get("_scan_current_index")
    return jnp.asarray(biject_to(site["fn"].support)(u if step is None else u[step]))


def _draw(median_of: int, site: Site) -> Array | None:
    if not is_latent(site):
        return None
    distribution, key = site["fn"], site["kwargs"]["rng_key"]
    shape = (median_of, *site["kwargs"]["sample_shape"])
    if distribution.support.is_discrete:
        return jnp.sort(distribution.sample(key, shape), axis=0)[median_of // 2].astype(int)
    transform = biject_to(distribution.support)
    try:
        u = transform.inv(distribution.sample(key, shape))
    except NotImplementedError:  # an improper prior, or one with only a density
        u = _SPREAD * jax.random.normal(key, transform.inverse_shape(distribution.shape(shape)))
    return transform(jnp.median(u, axis=0))


def _log_prob(site: Site) -> Array:
    with naming(site["name"]):
        log_prob = site["fn"].log_prob(as_array(site["value"]))
    return log_prob if site["scale"] is None else site["scale"] * log_prob


def _as_arrays(site: Site) -> Any:
    """A deterministic value as JAX can return it, since one made of data alone may be pandas."""
    with naming(site["name"]):
        return jax.tree.map(jnp.asarray, site["value"])


def _observed(trace: dict[str, Site]) -> Iterator[Site]:
    for site in trace.values():
        if is_observed(site) and not site["infer"].get("is_auxiliary"):
            yield site


def _parameter_names(model: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(model).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _observed_twin(site: Site, trace: dict[str, Site]) -> Site | None:
    """If `obs_mask` split a site in two and this is the latent half, the observed half."""
    stem = site["name"].removesuffix("_unobserved")
    is_half = trace.get(stem, site)["type"] == "deterministic"
    return trace.get(f"{stem}_observed") if is_half else None
