"""What the swaps of `Tempering` show: their rates, the round trips and the evidence."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.core.arrays import Array, like, log_sum, namespace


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


class SwapTotals(NamedTuple):
    """Totals over transitions. The logs of sums have axes (batch, chain, pair).

    With few chains, the transitions are dealt into several batches, which give a standard error.
    """

    steps: Array
    rates: Array
    round_trips: Array
    counts: Array
    log_up: Array
    log_down: Array

    @classmethod
    def none(cls, blank: Any) -> Self:
        _, chains, pairs = blank.rate.shape
        batches, zero = math.ceil(16 / chains), np.zeros((), np.int32)
        empty = np.full((batches, chains, pairs), -np.inf, blank.rate.dtype)
        return cls(
            zero, np.zeros(pairs, empty.dtype), zero, np.zeros(batches, np.int32), empty, empty
        )

    def add(self, swaps: Any, filled: Array) -> Self:
        xp = namespace(swaps)
        # Consecutive transitions share a batch for ever longer, so as to outlast autocorrelation.
        batch = xp.sqrt(self.steps + xp.arange(len(filled))).astype(int) // 2 % len(self.counts)
        members = (batch == xp.arange(len(self.counts))[:, None]) & filled[:, 0]
        up, down = (
            xp.logaddexp(total, log_sum(xp.where(members[..., None, None], new, -np.inf), 1))
            for total, new in ((self.log_up, swaps.log_up), (self.log_down, swaps.log_down))
        )
        rates = self.rates + xp.where(filled, swaps.rate.mean(1), 0).sum(0)
        trips = self.round_trips + (filled & swaps.round_trip).sum()
        counts = self.counts + members.sum(1)
        return like(type(self)(self.steps + filled.sum(), rates, trips, counts, up, down), self)

    def summary(self) -> tuple[Array, Array, Array, Array]:
        """The fields of `Exchange`. The evidence is by a geometric bridge (Meng and Wong 1996)."""
        xp = namespace(self)
        total_up, total_down = log_sum(self.log_up, (0, 1)), log_sum(self.log_down, (0, 1))
        influence = (xp.exp(self.log_up - total_up) - xp.exp(self.log_down - total_down)).sum(-1)
        units = (self.counts > 0).sum() * self.log_up.shape[1]
        error = xp.sqrt((influence**2).sum() * units / (units - 1))
        rates = self.rates / xp.maximum(self.steps, 1)
        return rates, self.round_trips, (total_up - total_down).sum(), error
