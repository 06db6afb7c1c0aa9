"""Whether the islands of `smc` agree, and the errors that their spread implies."""

from collections.abc import Sequence

import numpy as np

from mcmcjax.api import describe
from mcmcjax.api.angles import unwrapped
from mcmcjax.api.draws import Draws
from mcmcjax.api.fit import Fit
from mcmcjax.api.particles import TOLERATED_SHARE, Particles
from mcmcjax.api.problems import Problem
from mcmcjax.api.summary import COLUMNS
from mcmcjax.core.arrays import PyTree, reduce_by, take
from mcmcjax.core.kernel import Fault
from mcmcjax.core.layout import Layout
from mcmcjax.engine.landmarks import Landmarks

# By whether the caller fixed the count. Then only errors too large to be well known are a problem.
_LARGEST_ERROR, _LEAST_ESS = {False: 0.1, True: 0.3}, {False: 400, True: 50}
_APART = 0.4  # the share of a chain's draws that must lie beyond all particles
_LEAST_MASS = 0.02  # of a lost mode, over the evidence
_NORMAL_VOLUME = (2 * np.pi * np.e) ** 0.5


def island_table(draws: PyTree, angles: Sequence[str], origins: np.ndarray) -> np.ndarray:
    """The summary's table, with the errors that relatives in an island have in common."""
    draws = unwrapped(draws, angles)
    table = Draws(draws, {}).table(None)
    columns = dict(zip(COLUMNS, table, strict=True))
    x = 1.0 * np.asarray(Layout.of(draws, batch_axes=2).ravel(draws)).reshape(origins.size, -1)
    islands = len(origins)
    totals = reduce_by("add", origins.ravel(), x - columns["mean"], islands)
    error = np.sqrt((totals**2).sum(0) * islands / (islands - 1)) / len(x)
    np.fmax(columns["mcse"], error, out=columns["mcse"])
    for name in "ess_bulk", "ess_tail":
        np.fmin(columns[name], (columns["sd"] / error) ** 2, out=columns[name])
    return table


def island_problems(run: Particles, fit: Fit, visited: Landmarks, is_fixed: bool) -> list[Problem]:
    if run.beta < 1:
        return [_unreached(run)]
    found = _faulty_density(run), _uncovered(run), _lost_mode(run, fit, visited)
    return list(filter(None, found)) or list(filter(None, [_disagreement(run, fit, is_fixed)]))


def _unreached(run: Particles) -> Problem:
    return Problem(
        "improper",
        f"The particles never settled: β was {run.beta:.12g} after {len(run.stages)} temperatures. "
        "The density may have no finite integral.",
        "Give each parameter a proper prior, and the reference tails as wide as the target's.",
    )


def _faulty_density(run: Particles) -> Problem | None:
    _, tally = run.stages[-1]
    if any(each.faults[Fault.NAN_PROPOSAL] for _, each in run.stages):
        return Problem("nan_proposal", "The kernel proposed NaN.", "Run it in mj.sample for more.")
    if tally.faults[Fault.INFINITE_DENSITY]:
        return Problem(
            "infinite_density",
            "The log density is +inf near the particles.",
            "To exclude a region, return -inf there. mj.sample names the point.",
        )
    if tally.faults[Fault.NAN_GRADIENT] > TOLERATED_SHARE * tally.steps * run.size:
        return Problem(
            "nan_gradient",
            "The gradient is NaN or infinite where the density is finite.",
            describe.NAN_GRADIENT_REMEDY,
        )
    if run.divergent_share > TOLERATED_SHARE:
        return Problem(
            "divergences",
            f"At β = 1, {run.divergent_share:.1%} of the transitions with the finest steps "
            "diverged, so the particles may miss a region where the density curves sharply.",
            "Write a hierarchical model in its non-centred form, or use mj.sample and mj.evidence.",
        )
    return None


def _uncovered(run: Particles) -> Problem | None:
    if not (share := np.mean(~np.isfinite(run.rows.log_ratio))):
        return None
    return Problem(
        "multimodal",
        f"The reference is zero at {share:.1%} of the particles, so the evidence lacks that mass.",
        "Give a reference that is positive wherever the density is, such as the prior.",
    )


def _lost_mode(run: Particles, fit: Fit, visited: Landmarks) -> Problem | None:
    """Whether a pilot's chain stayed where no particle is, in a region with much of the mass."""
    if "lp" not in fit.stats:
        return None
    layout = Layout.of(run.model.source.position)
    x = layout.ravel(take(run.rows.position, np.s_[:, -1]))
    is_apart = ((visited.x < x.min(0)) | (visited.x > x.max(0))).mean(0).max(-1) > _APART
    is_apart |= (visited.log_density > fit.stats["lp"].max()).mean(0) > _APART
    if not is_apart.any():
        return None
    chain = np.where(is_apart, visited.log_density.mean(0), -np.inf).argmax()
    own, log_density = take(visited, np.s_[:, chain])
    # The mass of a normal with this chain's spread. A short chain shows that of few directions.
    widths = np.linalg.svdvals(own - own.mean(0)) / len(own) ** 0.5
    widths = widths if 2 * layout.size <= len(own) else own.std(0)
    log_mass = log_density.mean() + np.log(widths[widths > 0] * _NORMAL_VOLUME).sum()
    if log_mass < run.annealing().log_evidence + np.log(_LEAST_MASS):
        return None
    point = describe.describe_point(run.model.target, layout.unravel(own[log_density.argmax()]))
    return Problem(
        "multimodal",
        f"No particle reached a mode that chains from init found, around {point}. Tempering passes "
        "over a mode that is far narrower than another, or that the reference does not cover.",
        "Give a reference with a component on that mode, or use mj.sample with starts= on each.",
    )


def _disagreement(run: Particles, fit: Fit, is_fixed: bool) -> Problem | None:
    assert fit.tempering is not None
    error, summary = fit.tempering.log_evidence_error, fit.summary()
    short = [summary.names[i] for i in np.flatnonzero(summary["ess_bulk"] < _LEAST_ESS[is_fixed])]
    causes = {
        f"the log evidence has an error of {error:.2g}": not error <= _LARGEST_ERROR[is_fixed],
        f"the ESS of {describe.listing(short)} is under {_LEAST_ESS[is_fixed]}": bool(short),
        "the last moves did not mix": not run.has_mixed,
    }
    if not any(causes.values()):
        return None
    return Problem(
        "not_converged",
        f"With {run.size} particles, {', and '.join(filter(causes.get, causes))}.",
        "Use more particles, a reference nearer the target, or another kernel.",
    )
