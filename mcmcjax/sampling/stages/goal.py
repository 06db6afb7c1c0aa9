"""Drawing from a frozen kernel until a goal is met: a fixed length, or convergence."""

import math
from collections.abc import Iterator
from typing import Any

from mcmcjax.adaptation.window import Phase
from mcmcjax.core.machine import gigabytes, host_memory
from mcmcjax.core.resumable import Resumable
from mcmcjax.sampling.checks.faults import find_fault
from mcmcjax.sampling.checks.float32 import find_changed_model
from mcmcjax.sampling.checks.health import Health
from mcmcjax.sampling.checks.symptoms import lasting_problem
from mcmcjax.sampling.motion.chains import Chains
from mcmcjax.sampling.problems import Problem
from mcmcjax.sampling.progress import Step
from mcmcjax.sampling.records.record import Record
from mcmcjax.sampling.settings import Length

# With a fixed length, only an ESS too small for the diagnostics to be reliable is a problem.
LEAST_ESS = 400
_LATEST_FIRST_CHECK = 2000  # draws a chain
_WARY_LENGTH = 4
_MEMORY_OPTIONS = 'Use thin=, observe= or keep="moments", or fewer chains'


class Goal(Resumable):
    """Fills a record, with a check of its health at growing intervals."""

    saved = ("wanted", "limit", "fault", "_next_check", "_suspects", "_outlook")

    def __init__(
        self, chains: Chains, record: Record, superchains: Any, thin: int, wanted: Length
    ) -> None:
        self._chains, self._record, self._superchains, self._thin = (
            chains,
            record,
            superchains,
            thin,
        )
        self.wanted, self.limit = wanted, math.inf
        self.fault: Problem | None = None
        self.stopped_by = ""
        self._next_check = 0
        self._suspects: Any = None
        self._outlook = "", 0  # the convergence in words, and the length that it calls for

    @property
    def least_length(self) -> int:
        """The draws a chain that a well-tuned kernel would need at best."""
        chains = self._chains
        groups = chains.count if self._superchains is None else self._superchains.max() + 1
        # R-hat gets below 1.01 at a little over 100 effective draws a chain, or a superchain.
        worth = max(self._ess, 150 * groups) / chains.count
        return max(8, math.ceil(worth * max(chains.memory / self._thin, 1.0)))

    def refuse_if_too_large(self) -> None:
        length = self.wanted.draws or self.least_length
        if (size := length * self._record.kept.bytes_per_draw) > host_memory():
            raise ValueError(
                f"{length:,} draws of {self._chains.count:,} chains need {gigabytes(size)}, and "
                f"this machine has {gigabytes(host_memory())}. {_MEMORY_OPTIONS}."
            )

    def plan(self, limit: float, fault: Problem | None, watch: bool, wary: bool) -> None:
        """Prepare to draw. A run of a fixed length is checked before its end only if `watch`ed.

        A `wary` run is checked later, since a short one may pass by missing a rare excursion.
        """
        self.limit, self.fault, draws = limit, fault, self.wanted.draws
        least = self.least_length
        if wary:
            least = max(least, min(_WARY_LENGTH * least, self._most_length))
        first = max(min(least, _LATEST_FIRST_CHECK), self._record.length)
        self._next_check = first if draws is None else min(first if watch else draws, draws)

    def fill(self, checks_precision: bool) -> Iterator[Step]:
        """Draw up to the next check, block by block.

        If no warm-up has compared the model with float64, the last block does.
        """
        chains, record, thin, draws = self._chains, self._record, self._thin, self.wanted.draws
        record.kept.reserve(draws or self._next_check)
        convergence, needed = self._outlook
        expected = (draws or max(self._next_check, needed)) * thin
        if self._is_halted:
            return
        for stretch in chains.blocks(record.tally.steps, self._next_check * thin, thin, self.limit):
            record.add(stretch)
            self.fault = self.fault or find_fault(chains, stretch, Phase.SAMPLE)
            if checks_precision and record.length == self._next_check:
                self.fault = self.fault or find_changed_model(chains, stretch.unthinned[0])
            yield Step(Phase.SAMPLE, stretch.tally, record.tally.steps, expected, convergence)
            if self._is_halted:
                return

    def check(self) -> Health:
        suspects = None if self._is_at_an_end else self._suspects
        is_fixed = self.wanted.draws is not None
        return Health(self._record, self._ess, self._superchains, suspects, may_screen=is_fixed)

    def goes_on(self, health: Health) -> bool:
        """Whether to draw more. If so this sets the next check, and if not `stopped_by`."""
        draws = self.wanted.draws
        if self._is_at_an_end:
            is_whole = self._record.length == draws
            self.stopped_by = f"{draws} draws a chain" if is_whole else self._budget
            return False
        growth = health.growth_for_sd if health.converged and draws is None else health.growth
        if draws is None and (growth < 1 or lasting_problem(health) or self._is_hopeless(health)):
            self.stopped_by = self.stopped_by or f"{self._record.length} draws a chain"
            return False
        # A little more than the estimate, since falling just short costs another check.
        factor = min(1.05 * growth, 2) if draws is None else 4
        self._next_check = min(math.ceil(self._next_check * factor), draws or 2**62)
        self._suspects = health.suspects
        self._outlook = str(health), math.ceil(self._record.length * min(health.growth, 1000))
        return True

    @property
    def _ess(self) -> float:
        return self.wanted.ess or LEAST_ESS

    @property
    def _most_length(self) -> int:
        """The draws a chain that fit in half of the machine's memory."""
        return host_memory() // 2 // max(self._record.kept.bytes_per_draw, 1)

    @property
    def _budget(self) -> str:
        return f"max_evaluations={self.limit:.0f}"

    @property
    def _is_halted(self) -> bool:
        return self.fault is not None and (self.wanted.draws is None or self.fault.is_fatal)

    @property
    def _is_at_an_end(self) -> bool:
        length = self._record.length
        return self._is_halted or length < self._next_check or length == self.wanted.draws

    def _is_hopeless(self, health: Health) -> bool:
        """Whether to stop short of the budget, which would clearly not do."""
        record = self._record
        needed = (health.growth - 1) * record.evaluations
        remaining = self.limit - self._chains.evaluations
        is_long = record.length > 200 * self.least_length and self.wanted.max_evaluations is None
        if record.evaluations > 0.01 * self.limit and needed > 3 * remaining:
            self.stopped_by = f"reach of {self._budget}"
        elif is_long and health.growth > 20:
            self.stopped_by = f"{record.length} draws a chain (max_evaluations= allows more)"
        elif record.length * min(1.05 * health.growth, 2) > self._most_length:
            self.stopped_by = f"half of this machine's memory. {_MEMORY_OPTIONS}"
        return bool(self.stopped_by)
