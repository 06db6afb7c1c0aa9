"""The optimal bridge of Meng and Wong (1996), with the error of Frühwirth-Schnatter (2004)."""

from typing import NamedTuple

import numpy as np
lazy from scipy import optimize, special

from mcmcjax.diagnostics import mcse
from mcmcjax.diagnostics.quantities import SHORT_CHAIN

_LEAST_CHAINS = 32  # for an error from the spread of their means
_WIDEST = 1e300


class Bridge(NamedTuple):
    log_evidence: float
    error: float
    overlap: float  # about how many independent points carry the estimate, on the poorer side


def bridge(at_draws: np.ndarray, at_proposals: np.ndarray) -> Bridge:
    """From the log of target over proposal, at draws (chain, draw) and at independent proposals."""
    centre = np.median(at_draws)
    at_draws, at_proposals = (
        np.clip(v - centre, -_WIDEST, _WIDEST) for v in (at_draws, at_proposals)
    )
    above = 1.0 * (at_draws > 0)
    worth = np.fmin(above.var() / _variance_of_mean(above), above.size)
    log_odds = np.log(worth / len(at_proposals))

    def terms(log_ratio: float) -> tuple[np.ndarray, np.ndarray]:
        """Each point's chance of having come from the other side."""
        shift = log_odds - log_ratio
        return special.expit(-at_draws - shift), special.expit(at_proposals + shift)

    def imbalance(log_ratio: float) -> float:
        of_draws, of_proposals = terms(log_ratio)
        return float(worth * of_draws.mean() - of_proposals.sum())

    # Any overlap puts the root well inside these bounds.
    reach = 50 + 10 * np.median(np.abs(at_draws))
    if not imbalance(-reach) < 0 < imbalance(reach):
        return Bridge(np.nan, np.inf, 0.0)
    log_ratio = optimize.brentq(imbalance, -reach, reach)
    of_draws, of_proposals = (each / each.mean() for each in terms(log_ratio))
    variance = _variance_of_mean(of_draws) + of_proposals.var() / len(of_proposals)
    overlap = min(worth / (of_draws**2).mean(), len(of_proposals) / (of_proposals**2).mean())
    return Bridge(float(centre + log_ratio), float(np.sqrt(variance)), float(overlap))


def _variance_of_mean(values: np.ndarray) -> float:
    chains, draws = values.shape
    if not np.ptp(values):
        return 0.0
    if draws < SHORT_CHAIN and chains >= _LEAST_CHAINS:
        return float(values.mean(1).var(ddof=1) / chains)
    return float(mcse(values) ** 2)
