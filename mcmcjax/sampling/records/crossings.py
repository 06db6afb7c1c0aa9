"""What the swaps of `Tempering` show: their rates, the round trips and the evidence."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.sampling.problems import Problem


@dataclasses.dataclass(frozen=True)
class Exchange:
    """How the replicas of `Tempering` travelled while the draws were made."""

    ladder: np.ndarray
    """β of each rung, from 1 to 0."""
    swap_rates: np.ndarray
    """Between each rung and the next."""
    round_trips: int
    """How often, over all chains, a replica came from the reference to the target."""
    log_evidence: float
    """The log of the target's integral over the reference's, which is 1 if that is normalised."""
    log_evidence_error: float
    """Its standard error."""

    def __str__(self) -> str:
        return (
            f"{len(self.ladder)} rungs, swap rates {self.swap_rates.min():.2f} to "
            f"{self.swap_rates.max():.2f}, {self.round_trips} round trips, log evidence "
            f"{self.log_evidence:.3f} ± {self.log_evidence_error:.3f}."
        )


class Crossings(NamedTuple):
    """Totals over transitions. The logs of sums have axes (turn, chain, pair).

    Transitions go to the turns in long runs, so that even one chain gives a standard error.
    """

    steps: int
    rates: np.ndarray
    round_trips: int
    counts: np.ndarray
    log_up: np.ndarray
    log_down: np.ndarray

    @classmethod
    def none(cls, chains: int, pairs: int) -> Self:
        turns = math.ceil(16 / chains)
        empty = np.full((turns, chains, pairs), -np.inf)
        return cls(0, np.zeros(pairs), 0, np.zeros(turns), empty, empty)

    def plus(self, swaps: Any) -> Self:
        steps = len(swaps.rate)
        # Runs grow with time, so that they come to be longer than any autocorrelation.
        turn = np.sqrt(self.steps + np.arange(steps)).astype(int) // 2 % len(self.counts)
        in_turn = (turn == np.arange(len(self.counts))[:, None])[..., None, None]
        up, down = (
            np.logaddexp(total, np.logaddexp.reduce(np.where(in_turn, new, -np.inf), 1, float))
            for total, new in ((self.log_up, swaps.log_up), (self.log_down, swaps.log_down))
        )
        rates = self.rates + swaps.rate.mean(1).sum(0)
        trips = self.round_trips + int(swaps.round_trip.sum())
        counts = self.counts + in_turn.sum((1, 2, 3))
        return type(self)(self.steps + steps, rates, trips, counts, up, down)

    def evidence(self) -> tuple[float, float]:
        """The log evidence and its error, by a geometric bridge over each gap (Meng, Wong 1996)."""
        with np.errstate(all="ignore"):
            up, down = (v.reshape(-1, v.shape[-1]) for v in (self.log_up, self.log_down))
            total_up, total_down = np.logaddexp.reduce(up), np.logaddexp.reduce(down)
            influence = (np.exp(up - total_up) - np.exp(down - total_down)).sum(1)
            units = np.count_nonzero(self.counts) * self.log_up.shape[1]
            error = np.sqrt((influence**2).sum() * units / np.float64(units - 1))
            return float((total_up - total_down).sum()), float(error)

    def growth(self, ess: float) -> float:
        """How many times longer a run must be for the replicas to have travelled enough.

        A chain can look converged before any replica has brought news of another mode.
        """
        error = np.nan_to_num(self.evidence()[1], nan=np.inf, posinf=1e9)
        return max(max(ess / 2, 200) / max(self.round_trips, 0.5), ess * error**2)

    def report(self, ladder: np.ndarray) -> Exchange:
        return Exchange(ladder, self.rates / max(self.steps, 1), self.round_trips, *self.evidence())

    def problem(self, stopped_by: str) -> Problem:
        return Problem(
            "not_converged",
            f"The replicas made only {self.round_trips} round trips within {stopped_by}, so the "
            f"modes' weights and the evidence are uncertain. The lowest swap rate is "
            f"{self.rates.min() / max(self.steps, 1):.2f}.",
            "Run longer with fit.extend. If swaps are rare, raise `rungs`, or give a `reference` "
            "nearer the target, such as the prior.",
        )
