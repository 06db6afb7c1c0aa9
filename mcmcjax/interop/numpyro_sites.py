"""What sites a NumPyro model has, found by tracing it without running it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from numpyro import distributions, handlers
from numpyro.distributions import biject_to
from numpyro.distributions import constraints as supports
from numpyro.infer.util import helpful_support_errors
from numpyro.primitives import Messenger

from mcmcjax import constraints
from mcmcjax.constraints import Constraint
from mcmcjax.core.arrays import Array, is_traced
from mcmcjax.core.data import as_array
from mcmcjax.interop.bounds import integer_between, real_between
from mcmcjax.interop.evaluation import compiled
from mcmcjax.interop.joint import Variables
from mcmcjax.interop.numpyro_errors import naming, quoting_the_statement
from mcmcjax.interop.numpyro_observations import check_observed, was_given_none

type Site = dict[str, Any]

SCAN_STEP = "_scan_current_index"  # the key in a site's `infer`, inside `scan`
_SIDES = {"lower_bound": -np.inf, "upper_bound": np.inf}
_BETWEEN_BOUNDS = (supports.interval, supports.greater_than, supports.less_than)
_EQUIVALENTS = {
    type(supports.real): constraints.real,
    type(supports.sphere): constraints.unit_vector,
    type(supports.simplex): constraints.simplex,
    type(supports.ordered_vector): constraints.ordered,
    type(supports.positive_ordered_vector): constraints.positive_ordered,
    type(supports.corr_cholesky): constraints.cholesky_correlation,
    type(supports.lower_cholesky): constraints.cholesky_covariance,
}


@dataclasses.dataclass(frozen=True)
class Latent:
    """A latent site. With no constraint it is left to NumPyro's own transform."""

    shape: tuple[int, ...]
    constraint: Constraint | None
    start: np.ndarray  # unconstrained if there is no constraint


@dataclasses.dataclass(frozen=True)
class Sites:
    latent: dict[str, Latent]
    deterministic: tuple[str, ...]
    dims: dict[str, list[str]]
    variables: Variables
    why_not_sampled: str  # if not empty, the model serves only for predictions


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_observed(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"]


def holds_data(site: Site) -> bool:
    """Whether a site is observed, and is not a `numpyro.factor`."""
    return is_observed(site) and not site["infer"].get("is_auxiliary")


def find_sites(run: Callable[[], Any]) -> Sites:
    """The sites of the model that `run` calls."""
    trace: dict[str, Any] = {}
    bounds: dict[tuple[str, str], Any] = {}
    given_none = set()

    def traced_bounds(stand_in: Array) -> dict[tuple[str, str], Array]:
        def substitute(site: Site) -> Array | None:
            if is_latent(site) and was_given_none():
                given_none.add(site["name"])
            return _placeholder(stand_in, site, site["name"] in given_none)

        model = _NoDrawsInLoops(handlers.substitute(run, substitute_fn=substitute))
        with quoting_the_statement():
            trace.update(handlers.trace(model).get_trace())
        for site in filter(is_observed, trace.values()):
            check_observed(site)
        for name, site in trace.items():
            if is_latent(site):
                bounds.update(((name, side), bound) for side, bound in _bounds(site).items())
        return {key: bound for key, bound in bounds.items() if is_traced(bound)}

    jaxpr, outputs = jax.make_jaxpr(traced_bounds, return_shape=True)(0.0)
    # A bound that depends only on data is computed now. One that depends on a latent becomes None.
    is_random = dict(zip(sorted(outputs), _depend_on_last_input(jaxpr.jaxpr), strict=True))
    fixed = [key for key in is_random if not is_random[key]]

    def fixed_bounds() -> dict[tuple[str, str], Array]:
        values = jax.extend.core.jaxpr_as_fun(jaxpr)(0.0)
        return {key: value for key, value in zip(is_random, values, strict=True) if key in fixed}

    bounds |= dict.fromkeys(is_random) | (compiled(fixed_bounds)() if fixed else {})
    return Sites(
        latent={
            name: _latent(site, *(bounds[name, side] for side in _SIDES))
            for name, site in trace.items()
            if is_latent(site)
        },
        deterministic=tuple(n for n, site in trace.items() if site["type"] == "deterministic"),
        dims=_dims(trace),
        variables=_variables(trace, given_none),
        why_not_sampled=next(
            (_count_vector_message(name) for name, site in trace.items() if _is_count_vector(site)),
            "",
        ),
    )


def _variables(trace: dict[str, Site], given_none: set[str]) -> Variables:
    latent = {name: site for name, site in trace.items() if is_latent(site)}
    return Variables(
        latent=tuple((name, jnp.shape(site["value"])) for name, site in latent.items()),
        observed=tuple(
            (name, as_array(site["value"]).shape)
            for name, site in trace.items()
            if holds_data(site)
        ),
        discrete=tuple(name for name, site in latent.items() if site["fn"].support.is_discrete),
        enumerated=tuple(name for name, site in latent.items() if site["infer"].get("enumerate")),
        series=tuple(name for name, site in latent.items() if SCAN_STEP in site["infer"]),
        given_none=tuple(name for name in latent if name in given_none),
        imputed=tuple(name for name in trace if f"{name}_unobserved" in latent),
        unsimulated=tuple(
            f"the factor {name!r}"
            for name, site in trace.items()
            if is_observed(site) and not holds_data(site)
        ),
        has_float64=jax.enable_x64.value,
    )


class _NoDrawsInLoops(Messenger):
    """Refuses subsampling in `scan`, where handlers see only the plate's request for a key."""

    depth = 0

    def process_message(self, msg: Site) -> None:
        self.depth += msg["type"] == "control_flow"
        if msg["type"] == "prng_key" and self.depth:
            raise ValueError(
                "The model draws random numbers inside scan or cond, as a plate that subsamples "
                "does, which makes the density random. Leave out subsample_size."
            )

    def postprocess_message(self, msg: Site) -> None:
        self.depth -= msg["type"] == "control_flow"


def _placeholder(stand_in: Array, site: Site, is_response: bool) -> Array | None:
    """A value of the right shape for a latent site. What cannot be sampled is refused."""
    name = site["name"]
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(
            f"The plate {name!r} subsamples its data, which makes the density random. "
            "Leave out subsample_size."
        )
    if not is_latent(site):
        return None
    distribution, support = site["fn"], _support(site)
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    if isinstance(distribution, distributions.Delta):
        raise ValueError(f"The site {name!r} is a Delta. Record it with numpyro.deterministic.")
    if _is_count_vector(site) and not is_response:
        raise ValueError(_count_vector_message(name))
    if support is supports.complex:
        raise ValueError(f"The latent site {name!r} is complex. Sample its two parts as reals.")
    value = jnp.broadcast_to(stand_in, site["fn"].shape(site["kwargs"]["sample_shape"]))
    return value.astype(int if support.is_discrete else float)


def _is_count_vector(site: Site) -> bool:
    return is_latent(site) and _support(site).is_discrete and _support(site).event_dim > 0


def _count_vector_message(name: str) -> str:
    return (
        f"The latent site {name!r} is a vector of counts with a fixed total, which moves of "
        "one entry cannot change. Write it as a sequence of binomials, or sum it out."
    )


def _support(site: Site) -> Any:
    support = site["fn"].support
    while isinstance(support, supports.independent):
        support = support.base_constraint
    return support


def _bounds(site: Site) -> dict[str, Any]:
    support = _support(site)
    if support is supports.boolean:
        support = supports.integer_interval(0, 1)
    return {side: getattr(support, side, endless) for side, endless in _SIDES.items()}


def _depend_on_last_input(jaxpr: Any) -> list[bool]:
    dependent = {jaxpr.invars[-1]}

    def depends(variable: Any) -> bool:
        return isinstance(variable, jax.extend.core.Var) and variable in dependent

    for equation in jaxpr.eqns:
        if any(map(depends, equation.invars)):
            dependent.update(equation.outvars)
    return list(map(depends, jaxpr.outvars))


def _latent(site: Site, lower: Any, upper: Any) -> Latent:
    support, shape = _support(site), jnp.shape(site["value"])
    lower, upper = (None if bound is None else np.asarray(bound) for bound in (lower, upper))
    if support.is_discrete:
        known = [
            bound for bound in (lower, upper) if bound is not None and np.isfinite(bound).all()
        ]
        middle = np.broadcast_to(sum(known) // max(len(known), 1), shape)
        return Latent(shape, integer_between(lower, upper), middle.astype(int))

    if support is supports.circular:
        return Latent(shape, constraints.circular, np.zeros(shape))
    constraint = _EQUIVALENTS.get(type(support))
    if isinstance(support, _BETWEEN_BOUNDS):
        constraint, origin = real_between(lower, upper), np.zeros(shape)
    elif support is supports.sphere:
        origin = np.zeros(shape)
    else:
        with naming(site["name"]), helpful_support_errors(site):
            origin = np.zeros(biject_to(support).inverse_shape(shape))
    start = origin if constraint is None else np.asarray(constraint.constrain(origin)[0])
    return Latent(shape, constraint, start)


def _dims(trace: dict[str, Site]) -> dict[str, list[str]]:
    """Each axis is named after its plate, or by `infer={"event_dims": ...}` as in ArviZ."""
    dims: dict[str, list[str]] = {}
    sizes = {"chain": -1, "draw": -1}
    for name, site in trace.items():
        if site["type"] not in ("sample", "deterministic") or not hasattr(site["value"], "shape"):
            continue
        shape = site["value"].shape
        batch = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
        event_dims = site.get("infer", {}).get("event_dims", ())
        if len(event_dims) > len(shape) - batch:
            raise ValueError(
                f"The site {name!r} has event_dims {list(event_dims)}, but its event shape is "
                f"{shape[batch:]}."
            )
        named = dict(enumerate(event_dims, start=batch))
        for plate in site.get("cond_indep_stack", ()):
            if (axis := batch + plate.dim) >= 0 and shape[axis] == plate.size:
                named[axis] = plate.name
        # ArviZ needs one length for each name.
        named = {
            axis: label
            for axis, label in named.items()
            if sizes.setdefault(label, shape[axis]) == shape[axis]
        }
        if named:
            dims[name] = [named.get(axis, f"{name}_dim_{axis}") for axis in range(len(shape))]
    return dims
