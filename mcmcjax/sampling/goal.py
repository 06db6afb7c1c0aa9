"""Drawing from a frozen kernel until a goal is met: a fixed length, or convergence."""

import math
from collections.abc import Iterator
from typing import Any

from mcmcjax.adaptation.window import Phase
from mcmcjax.sampling.chains import Chains
from mcmcjax.sampling.faults import find_fault
from mcmcjax.sampling.health import Health
from mcmcjax.sampling.problems import Problem
from mcmcjax.sampling.progress import Progress
from mcmcjax.sampling.record import Record
from mcmcjax.sampling.settings import Settings

# With a fixed length, only an ESS too small for the diagnostics to be reliable is a problem.
LEAST_ESS = 400
# A run that chooses its own length stops at this many stored numbers, 4 GB in float64.
MOST_VALUES = 500_000_000


class Goal:
    """Fills a record, with a check of its health at growing intervals."""

    def __init__(
        self, chains: Chains, record: Record, settings: Settings, superchains: Any, limit: float
    ) -> None:
        self._chains, self._record, self._settings = chains, record, settings
        self._superchains, self._limit = superchains, limit
        self._ess = settings.ess if settings.draws is None else LEAST_ESS
        self.fault: Problem | None = None
        self.stopped_by = f"{settings.draws} draws a chain"

    def checks(self, progress: Progress, watch: bool) -> Iterator[Health]:
        """Draw, and yield each check, until the goal is met or is out of reach.

        A run of a fixed length is checked before its end only if `watch` is set.
        """
        draws, record = self._settings.draws, self._record
        length = max(self.least_length, record.length)
        if draws is not None:
            length = min(length, draws) if watch else draws
        health = None
        while True:
            progress.expect(record, (draws or length) * self._settings.thin, str(health or ""))
            self._draw(length, progress)
            is_last = record.length < length or length == draws
            health = self.health(None if health is None or is_last else health.suspects)
            yield health
            if is_last or (draws is None and (health.converged or self._is_hopeless(health))):
                return
            # A little more than the estimate, since falling just short costs another check.
            length = math.ceil(length * (min(1.05 * health.growth, 2) if draws is None else 4))
            length = min(length, draws or length)

    def health(self, suspects: Any = None) -> Health:
        return Health(self._record, self._ess, self._superchains, suspects)

    @property
    def least_length(self) -> int:
        """The draws a chain that a well-tuned kernel would need at best."""
        chains = self._chains
        groups = chains.count if self._superchains is None else self._superchains.max() + 1
        # R-hat gets below 1.01 at a little over 100 effective draws a chain, or a superchain.
        worth = max(self._ess, 150 * groups) / chains.count
        return max(8, math.ceil(worth * max(chains.memory / self._settings.thin, 1.0)))

    def _draw(self, length: int, progress: Progress) -> None:
        chains, record, thin = self._chains, self._record, self._settings.thin
        for stretch in chains.blocks((length - record.length) * thin, thin, self._limit):
            record.add(stretch)
            progress.advance(Phase.SAMPLE, stretch.tally)
            self.fault = self.fault or find_fault(chains, stretch, Phase.SAMPLE)
            if self.fault and self._settings.draws is None:
                return
        if record.length < length:
            self.stopped_by = f"max_evaluations={self._limit:.0f}"

    def _is_hopeless(self, health: Health) -> bool:
        """Whether to stop short of the budget, which would clearly not do."""
        record = self._record
        needed = (health.growth - 1) * record.evaluations
        remaining = self._limit - self._chains.evaluations
        if record.evaluations > 0.01 * self._limit and needed > 3 * remaining:
            self.stopped_by = f"reach of max_evaluations={self._limit:.0f}"
            return True
        is_long = record.length > 200 * self.least_length and self._settings.max_evaluations is None
        if is_long and health.growth > 20:
            self.stopped_by = f"{record.length} draws a chain (max_evaluations= allows more)"
            return True
        if health.values * min(health.growth, 2) > MOST_VALUES:
            self.stopped_by = f"{MOST_VALUES:.0e} stored numbers (use thin= or observe=)"
            return True
        return False
