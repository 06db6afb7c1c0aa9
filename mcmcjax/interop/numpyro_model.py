"""A NumPyro model as a target."""

import functools
import inspect
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.distributions import constraints as supports
from numpyro.primitives import Messenger

from mcmcjax import constraints
from mcmcjax.api.each_draw import each_draw, random_words
from mcmcjax.api.generative import Data, Values
from mcmcjax.core.arrays import Array, is_traced
from mcmcjax.core.data import as_array
from mcmcjax.interop.evaluation import compiled
from mcmcjax.interop.imported import ImportedTarget
from mcmcjax.interop.joint import Joint, unconstrained_name
from mcmcjax.interop.numpyro_arguments import Arguments, arrays_among
from mcmcjax.interop.numpyro_errors import naming
from mcmcjax.interop.numpyro_observations import mask_of
from mcmcjax.interop.numpyro_simulation import simulated
from mcmcjax.interop.numpyro_sites import SCAN_STEP, Site, find_sites, holds_data, is_latent
from mcmcjax.interop.start import with_possible_start
from mcmcjax.tracing.advice import explaining

_MEDIAN_OF, _MEDIANS = 31, 10
_SPREAD = 5.0  # of unconstrained values, where the prior cannot be drawn from


class NumPyroJoint(Joint):
    model: Callable[..., Any]
    arguments: Arguments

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
                terms[name] = _plus(terms[name], twin["fn"].log_prob(site["value"]))
        return terms

    def data(self, params: Values) -> Values:
        observed = {site["name"]: site["value"] for site in _observed(self._trace(params))}
        arrays = arrays_among(self.inputs())
        given = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
        return {name: as_array(value) for name, value in (given | observed).items()}

    def inputs(self) -> Values:
        return self.arguments.by_name(_parameter_names(self.model))

    def named_data(self, params: Values) -> Data:
        found: list[Any] = []

        def observations(params: Values) -> tuple[Values, Values]:
            sites = list(_observed(self._trace(params)))
            values = {site["name"]: as_array(site["value"]) for site in sites}
            masks = {site["name"]: mask for site in sites if (mask := mask_of(site)) is not None}
            found[:] = values, masks
            return values, masks

        # Most data reach their sites as they were given, and then nothing needs compiling.
        jax.eval_shape(observations, params)
        values, masks = compiled(observations, params)(params) if is_traced(found) else found
        observed = {name: np.array(values[name]) for name, _ in self.variables.observed}
        constant = {
            name: array.copy()
            for name, array in arrays_among(self.inputs()).items()
            if not any(_are_equal(array, value) for value in observed.values())
        }
        return Data(observed, constant, jax.tree.map(np.array, masks))

    def simulate(
        self,
        rng: np.random.Generator,
        given: Values,
        shape: tuple[int, ...],
        names: list[str],
        keeps_data: bool,
    ) -> Values:
        def at(_: None, row: tuple[Array, Values]) -> list[Any]:
            model = functools.partial(_call, self.model, self.arguments)
            trace = simulated(model, *row, dict(self.variables.latent), keeps_data)
            return [_as_arrays(trace[name]) for name in names]

        rows = random_words(rng, shape), given
        with explaining("The model"):
            results = each_draw(at, None, rows)
        return dict(zip(names, results, strict=True))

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
        """Parameters from the prior, each the median of `median_of` draws given its parents."""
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
        return _first_that_traces(model, args, kwargs)


def _first_that_traces(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ImportedTarget:
    """Prefer float64 and plain arrays, but a model may have been written for neither."""
    errors = {}
    for x64, indexable in itertools.product((True, False), (False, True)):
        try:
            with jax.enable_x64(x64):
                return _imported(model, Arguments(args, kwargs, indexable))
        except Exception as error:  # NumPy, pandas and SciPy each fail on a tracer in their own way
            errors[x64, indexable] = error
    raise errors[True, True]


def _imported(model: Callable[..., Any], arguments: Arguments) -> ImportedTarget:
    sites = find_sites(functools.partial(_call, model, arguments))
    if not sites.latent:
        raise ValueError("The model has no latent site: every numpyro.sample in it is observed.")
    transformed = {name: site.shape for name, site in sites.latent.items() if not site.constraint}
    parameters = {
        unconstrained_name(name) if name in transformed else name: site
        for name, site in sites.latent.items()
    }
    joint = NumPyroJoint(
        tuple(transformed.items()), sites.deterministic, sites.variables, model, arguments
    )
    target = ImportedTarget(
        joint,
        None,
        {name: site.constraint or constraints.real for name, site in parameters.items()},
        start={name: site.start for name, site in parameters.items()},
        axes_json=json.dumps({"dims": sites.dims, "coords": {}}),
        why_not_sampled=sites.why_not_sampled,
    )
    return target if sites.why_not_sampled else with_possible_start(target, _prior_draws(joint))


def _prior_draws(joint: NumPyroJoint) -> Iterator[Values]:
    """Candidate starts. Medians come first: a plain draw of many entries often has a bad one."""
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
    step = site["infer"].get(SCAN_STEP)
    return jnp.asarray(biject_to(site["fn"].support)(u if step is None else u[step]))


def _draw(median_of: int, site: Site) -> Array | None:
    if not is_latent(site):
        return None
    distribution, key = site["fn"], site["kwargs"]["rng_key"]
    shape = (median_of, *site["kwargs"]["sample_shape"])
    if distribution.support.is_discrete:
        return jnp.sort(distribution.sample(key, shape), axis=0)[median_of // 2].astype(int)
    if distribution.support is supports.sphere:
        return distribution.sample(key, shape)[0]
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
    return filter(holds_data, trace.values())


def _plus(term: Array, other: Array) -> Array:
    """The sum, entry by entry if the shapes agree, so that discrete sites can be summed out."""
    return term + other if jnp.shape(term) == jnp.shape(other) else term.sum() + other.sum()


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return first.dtype.kind in "biuf" and np.array_equal(first, second, equal_nan=True)


def _parameter_names(model: Callable[..., Any]) -> list[str]:
    while isinstance(model, Messenger) and model.fn is not None:
        model = model.fn
    parameters = inspect.signature(model).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _observed_twin(site: Site, trace: dict[str, Site]) -> Site | None:
    """If `obs_mask` split a site in two and this is the latent half, the observed half."""
    stem = site["name"].removesuffix("_unobserved")
    is_half = trace.get(stem, site)["type"] == "deterministic"
    return trace.get(f"{stem}_observed") if is_half else None
