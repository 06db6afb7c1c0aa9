"""The problems that a record and its health show, each with its cause and remedy."""

import math

import numpy as np

from mcmcjax.api import describe
from mcmcjax.api.checks.health import Health
from mcmcjax.api.checks.modes import find_modes
from mcmcjax.api.problems import Problem
from mcmcjax.core.kernel import Fault
from mcmcjax.diagnostics import RHAT_LIMIT

# A divergence marks a region that the chains cannot enter, and its mass is about the count per
# effective draw. This share is well under the Monte Carlo error of a probability.
TOLERATED_DIVERGENCES = 0.005
_LEAST_DRAWS_FOR_MODES, _LONG_TRAJECTORY = 200, 30


def lasting_problem(health: Health) -> Problem | None:
    """A problem that more draws of the same kernel are not going to cure."""
    return _non_finite(health) or _stuck(health) or _modes(health) or _divergences(health)


def final_problems(health: Health, stopped_by: str) -> tuple[Problem, ...]:
    """All problems of a run that ends here."""
    found = [_non_finite(health) or _stuck(health) or _modes(health), _divergences(health)]
    if not (health.converged or found[0]):
        found.append(_not_converged(health, stopped_by))
    return tuple(problem for problem in found if problem is not None)


def _non_finite(health: Health) -> Problem | None:
    unscored = health.failing[: health.unscored]
    bad = unscored[~health.record.kept.is_finite(unscored)]
    if not len(bad):
        return None
    return Problem(
        "non_finite",
        f"Some draws of {names_of(health, bad)} are NaN or infinite.",
        "Check `observe`, or the kernel if it is your own.",
    )


def _stuck(health: Health) -> Problem | None:
    record = health.record
    if not record.length:
        return None
    frozen = record.immobility()
    # In a short run, a chain may stand still by chance.
    expected_moves = record.tally.acceptance
    incredible = expected_moves > 30 + 2 * math.log(record.chains) or record.tally.steps >= 1000
    if not (frozen.chains.any() and (incredible or frozen.is_common)):
        return None
    chains = np.flatnonzero(frozen.chains).tolist()
    names = describe.coordinates(record.backend.model.source.position, frozen.coordinates)
    return Problem(
        "stuck",
        f"Chains {describe.listing(chains)} never moved in {names}.",
        "The step size may be far too large there, or the density not smooth. Let the warm-up "
        "run, start nearer the mass, or reparametrise.",
    )


def _modes(health: Health) -> Problem | None:
    record = health.record
    # Under tempering, chains that sit apart have only not crossed yet.
    if health.rhat < 1.1 or record.length < _LEAST_DRAWS_FOR_MODES or health.exchange:
        return None
    return find_modes(_names(health, health.suspects), *health.judged.halves(health.suspects))


def _divergences(health: Health) -> Problem | None:
    count = health.record.tally.faults[Fault.ENERGY_ERROR]
    total = health.record.tally.steps * health.record.chains
    # Judged against the ESS at which the run would stop, if that is still ahead.
    expected_ess = min(max(health.ess, health.target_ess, 100 * health.record.chains), total)
    if count <= max(2, TOLERATED_DIVERGENCES * expected_ess):
        return None
    return Problem(
        "divergences",
        f"{count} of {total} transitions diverged, so the chains may miss a region where the "
        "density curves sharply.",
        "Use the automatic sampler or a higher target_acceptance, or reparametrise: write a "
        "hierarchical model in its non-centred form, and declare bounds in `constraints`.",
    )


def _not_converged(health: Health, stopped_by: str) -> Problem:
    if not health.record.length:
        return Problem("not_converged", f"Nothing was drawn within {stopped_by}.", "Raise it.")
    if (exchange := health.exchange) and health.travel_growth > health.mixing_growth:
        return Problem(
            "not_converged",
            f"The replicas made only {exchange.round_trips} round trips within {stopped_by}, so "
            "the modes' weights and the evidence are uncertain. The lowest swap rate is "
            f"{exchange.swap_rates.min():.2f}.",
            "Run longer with fit.extend. If swaps are rare, raise `rungs`, or give a `reference` "
            "nearer the target, such as the prior.",
        )
    names = names_of(health, health.failing)
    factor = (
        f", about {float(f'{health.growth:.2g}'):g} times," if 1.05 < health.growth < 1e4 else ""
    )
    return Problem(
        "not_converged",
        f"Not converged in {names} within {stopped_by}: {health}, where R-hat must be below "
        f"{RHAT_LIMIT} and ESS at least {health.target_ess:g}.",
        f"Run longer{factor} with fit.extend, or reparametrise. {_likely_cause(health)}",
    )


def _likely_cause(health: Health) -> str:
    tally = health.record.tally
    if (outside := tally.faults[Fault.NAN_DENSITY]) > tally.faults[Fault.ENERGY_ERROR]:
        return (
            f"The log density was NaN at {outside:,} proposals, so the likely cause is a bound "
            "that `constraints` does not declare, such as mj.constraints.positive for a scale."
        )
    if tally.faults[Fault.ENERGY_ERROR] or tally.in_long_streaks:
        return (
            "Some trajectories diverged or stuck, so the likely cause is a funnel: a scale that "
            "can come near zero, with effects drawn from it. Write each effect as the scale times "
            "a standard normal."
        )
    if (steps := tally.evaluations / max(tally.steps, 1)) > _LONG_TRAJECTORY:
        return (
            f"A transition takes {steps:.0f} evaluations, so the likely cause is a curved ridge or "
            "a funnel: a scale of many effects, or parameters that the data only inform together. "
            "A prior of 1/scale makes such a posterior improper. If the density has jumps, use "
            "kernel=mj.Slice()."
        )
    return (
        "Chains that sit apart mean separate modes, which `starts=` on the best one avoids. Chains "
        "that wander without end mean an improper posterior."
    )


def names_of(health: Health, chosen: np.ndarray) -> str:
    return describe.listing(_names(health, chosen))


def _names(health: Health, chosen: np.ndarray) -> list[str]:
    labels = health.record.layout.labels()
    return [labels[index] for index in chosen]
