"""The integral of a fit's density, by which models are compared."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from mcmcjax.api.bridge.estimator import bridge
from mcmcjax.api.bridge.proposal import Learned, Proposal
from mcmcjax.api.fit import Fit
from mcmcjax.api.model import Model, Source, traceable_models
from mcmcjax.api.problems import SamplingError
from mcmcjax.api.settings import generator
from mcmcjax.core.arrays import PyTree, count_values, is_continuous, rebuild, take
from mcmcjax.core.kernel import check_exact_density
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import one_blas_thread
from mcmcjax.core.precision import working_precision
from mcmcjax.engine import loops
from mcmcjax.engine.chains import Chains
from mcmcjax.tracing.threads import serving

_MOST_VALUES, _LEAST_DRAWS = 1 << 24, 8  # the latter of a chain
_LEAST_PROPOSALS, _PROPOSALS_PER_DRAW = 4096, 2
_VALUES_PER_CALL, _MOST_POINTS_PER_CALL = 1 << 22, 1024
# With fewer independent points in the overlap, the error itself is unreliable.
_LEAST_OVERLAP = 25


@dataclasses.dataclass(frozen=True)
class MarginalLikelihood:
    """The log of a density's integral, and the standard error of that log."""

    log_evidence: float
    error: float

    def __str__(self) -> str:
        digits = min(max(1 - math.floor(math.log10(self.error)), 0), 8)
        return f"log evidence {self.log_evidence:.{digits}f} ± {self.error:.{digits}f}"


def evidence(fit: Fit, seed: Any = None) -> MarginalLikelihood:
    """Estimate the integral of a fit's density by bridge sampling, or raise `SamplingError`.

    It is the marginal likelihood if the priors and the likelihood are normalised. The first half
    of the draws shapes a proposal, through whatever the warm-up learned, and the second half is
    compared with that.

    Args:
        fit: one without problems.
        seed: an int or a JAX key, for the proposal's draws. None for fresh entropy.
    """
    rng = generator(seed)
    _check(fit)
    model, positions = _model_and_positions(fit, rng)
    with working_precision(model.dtype), one_blas_thread():
        x = _as_reals(positions, rng).swapaxes(0, 1)
        (first, second), size = np.array_split(x, 2), x.shape[-1]
        proposal = Proposal.of(first.reshape(-1, size), Learned.of(fit.kernel), rng)

        def log_ratios(points: np.ndarray) -> np.ndarray:
            ratios = _log_densities(model, points) - proposal.log_density(points)
            return np.where(np.isnan(ratios), -np.inf, ratios)

        at_draws = log_ratios(second.reshape(-1, size)).reshape(second.shape[:2]).T
        count = max(_LEAST_PROPOSALS, _PROPOSALS_PER_DRAW * at_draws.size)
        result = bridge(at_draws, log_ratios(proposal.draw(rng, count, size)))
    if not (result.overlap >= _LEAST_OVERLAP and math.isfinite(result.error)):
        raise SamplingError(
            "The evidence cannot be told from these draws: they overlap with the best proposal in "
            f"about {result.overlap:.0f} independent points, where {_LEAST_OVERLAP} are needed. "
            "Draw more with fit.extend, sum out discrete parameters, or use kernel=mj.Tempering() "
            "with the prior as its reference.",
            fit,
        )
    round_off = float(np.spacing(model.dtype.type(abs(result.log_evidence) + size)))
    return MarginalLikelihood(result.log_evidence, math.hypot(result.error, round_off))


def _check(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(
            f"evidence takes a Fit, such as sample returns, not a {type(fit).__name__}."
        )
    check_exact_density("evidence", fit.kernel)
    if fit.problems:
        problems = "\n".join(map(str, fit.problems))
        raise SamplingError(f"The evidence needs draws that can be trusted.\n{problems}", fit)
    if fit.target is None:
        raise ValueError("This fit has no density. Read it with mj.load(path, target=...).")


def _model_and_positions(fit: Fit, rng: np.random.Generator) -> tuple[Model, PyTree]:
    """The density as it was when the fit was made, and unconstrained draws (chain, draw, ...)."""
    sampler, target = fit._sampler, fit.target
    if fit.draws is None or not fit._has_variables:
        if sampler is None:
            raise ValueError(
                'This fit was made with observe= or keep="moments", so it lacks its parameters, '
                "and its chains cannot go on. Call evidence on the fit that sample returns."
            )
        return sampler.model, _fresh_positions(fit, sampler.model, sampler.settings.thin, rng)
    draws = take(fit.draws, np.s_[:, :: _stride(fit._length, take(fit.draws, np.s_[:, 0]))])
    positions = target.redrawn(jax.device_get(target.unconstrain(draws)), rng)
    if sampler is not None:
        return sampler.model, positions
    return traceable_models(Source(target, None, None, take(positions, (0, 0))), None)[0], positions


def _fresh_positions(fit: Fit, model: Model, thin: int, rng: np.random.Generator) -> PyTree:
    """As long a run again, for a fit that has not kept its parameters."""
    chains = Chains(rng.integers(2**32, size=2, dtype=np.uint32), fit.kernel, fit.states)
    stride = _stride(fit._length, fit.states.position)
    draws = max(fit._length // stride, _LEAST_DRAWS)
    options = {"draws": draws, "thin": thin * stride, "on_accelerator": False}
    with working_precision(model.dtype):
        _, positions, _ = serving(
            model.functions, lambda: loops.draw(chains, model.traced, None, **options)
        )
    return jax.device_get(positions)


def _stride(length: int, one_draw: PyTree) -> int:
    """The thinning that bounds the memory."""
    return math.ceil(length / max(_MOST_VALUES // count_values(one_draw), _LEAST_DRAWS))


def _as_reals(positions: PyTree, rng: np.random.Generator) -> np.ndarray:
    """Flat vectors. A whole number is spread over its unit interval, so a sum is an integral."""
    reals = jax.tree.map(
        lambda u: u.astype(float) if is_continuous(u) else u + rng.uniform(-0.5, 0.5, u.shape),
        positions,
    )
    return np.asarray(Layout.of(reals, batch_axes=2).ravel(reals))


def _log_densities(model: Model, x: np.ndarray) -> np.ndarray:
    """The log density at flat vectors, in calls of one size."""
    like, is_inside, leaves = model.source.position, np.isfinite(x).all(1), []
    for u, own in zip(*map(jax.tree.leaves, (Layout.of(like).unravel(x), like)), strict=True):
        leaves.append((u if is_continuous(own) else u.round()).astype(own.dtype))
        if own.dtype == bool:
            is_inside &= (leaves[-1] == u.round()).reshape(len(x), -1).all(1)
    positions, density = rebuild(like, leaves), jax.device_put(model.traced.density)
    size = int(np.clip(_VALUES_PER_CALL // model.footprint, 1, _MOST_POINTS_PER_CALL))
    pages = (np.arange(first, first + size) % len(x) for first in range(0, len(x), size))
    values = np.concatenate([density.each(take(positions, page)) for page in pages])
    return np.where(is_inside, values[: len(x)].astype(float), -np.inf)
