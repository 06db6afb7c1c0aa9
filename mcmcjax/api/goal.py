"""How long to draw: to a fixed length, or to convergence with checks at growing intervals."""

import math
from typing import Any, NamedTuple, Self

from mcmcjax.api.checks.health import Health
from mcmcjax.api.checks.symptoms import lasting_problem, names_of
from mcmcjax.api.record import Record
from mcmcjax.api.settings import Length
from mcmcjax.core.machine import gigabytes, host_memory
from mcmcjax.diagnostics.superchains import independent

# With a fixed length, only an ESS too small for the diagnostics to be reliable is a problem.
_LEAST_ESS = 400
_LATEST_FIRST_CHECK = 2000  # draws a chain
_LONGER_FOR_A_HEAVY_TAIL = 4
_MEMORY_OPTIONS = 'Use thin=, observe= or keep="moments", or fewer chains'


class Goal(NamedTuple):
    """Lengths are in draws a chain."""

    wanted: Length
    least: int  # what a well-tuned kernel would need at best
    next_check: int = 0
    expected: int = 0
    suspects: Any = None  # the quantities that were furthest from converging
    convergence: str = ""  # in words, for the progress bar
    stopped_by: str = ""
    checks: tuple[tuple[int, float], ...] = ()  # the length and the ESS at each so far

    @classmethod
    def of(cls, wanted: Length, record: Record, thin: int) -> Self:
        """Refuses a run whose draws cannot fit in memory."""
        chains, superchains = record.run.chains, independent(record.run.superchains)
        # R-hat gets below 1.01 at a little over 100 effective draws a chain, or a superchain.
        groups = chains.size if superchains is None else superchains.count
        worth = max(wanted.ess or _LEAST_ESS, 150 * groups) / chains.size
        least = max(8, math.ceil(worth * max(chains.kernel.memory(chains.dimension) / thin, 1.0)))
        length = wanted.draws or least
        if (size := length * record.kept.bytes_per_draw) > host_memory():
            raise ValueError(
                f"{length:,} draws of {chains.size:,} chains need {gigabytes(size)}, and "
                f"this machine has {gigabytes(host_memory())}. {_MEMORY_OPTIONS}."
            )
        return cls(wanted, least)

    def with_first_check(self, record: Record, checks_early: bool, has_heavy_tail: bool) -> Self:
        """A run of a fixed length is checked before its end only with `checks_early`."""
        least, draws = self.least, self.wanted.draws
        if has_heavy_tail:  # a short run may pass by missing a rare excursion
            least = max(least, min(_LONGER_FOR_A_HEAVY_TAIL * least, _most_length(record)))
        first = max(min(least, _LATEST_FIRST_CHECK), record.length)
        return self._replace(
            next_check=first if draws is None else min(first if checks_early else draws, draws)
        )

    def health(self, record: Record, is_last: bool) -> Health:
        suspects, is_fixed = None if is_last else self.suspects, self.wanted.draws is not None
        return Health(record, self.wanted.ess or _LEAST_ESS, suspects, may_screen=is_fixed)

    def after(self, health: Health, spent: int, limit: float) -> Self:
        """The goal with its next check, or with what it was `stopped_by`."""
        record, draws = health.record, self.wanted.draws
        growth = health.growth_for_sd if health.converged and draws is None else health.growth
        if draws is None and (growth < 1 or lasting_problem(health)):
            return self._replace(stopped_by=f"{record.length} draws a chain")
        if draws is None and (obstacle := self._obstacle(health, spent, limit)):
            return self._replace(stopped_by=obstacle)
        # A little more than the estimate, since falling just short costs another check.
        factor = min(1.05 * growth, 2) if draws is None else 4
        return self._replace(
            next_check=min(math.ceil(record.length * factor), draws or 2**62),
            expected=math.ceil(record.length * min(health.growth, 1000)),
            suspects=health.suspects,
            convergence=f"{health}, slowest {names_of(health, health.suspects[:1])}",
            checks=(*self.checks, (record.length, health.ess)),
        )

    def _obstacle(self, health: Health, spent: int, limit: float) -> str:
        """Why to stop short of the budget, if that would clearly not do."""
        record = health.record
        needed = (health.growth - 1) * record.evaluations
        is_long = record.length > 200 * self.least and self.wanted.max_evaluations is None
        if record.evaluations > 0.01 * limit and needed > 2 * (limit - spent):
            return f"reach of max_evaluations={limit:.0f}"
        # While the ESS does not grow with the length, the projection is far too hopeful.
        earlier = [ess for length, ess in self.checks if 4 * length <= record.length]
        is_stagnant = bool(earlier) and health.ess < 1.5 * earlier[-1] and health.growth > 4
        if is_stagnant and spent > 0.05 * limit and self.wanted.max_evaluations is None:
            return f"{record.length} draws a chain, with a flat ESS (max_evaluations= allows more)"
        if is_long and health.growth > 20:
            return f"{record.length} draws a chain (max_evaluations= allows more)"
        if record.length * min(1.05 * health.growth, 2) > _most_length(record):
            return f"half of this machine's memory. {_MEMORY_OPTIONS}"
        return ""


def _most_length(record: Record) -> int:
    """The draws a chain that fit in half of the machine's memory."""
    return host_memory() // 2 // max(record.kept.bytes_per_draw, 1)
