"""Whether the draws so far can be trusted, and how many more it would take."""

import functools
import math
from typing import Any

import numpy as np

from mcmcjax.core.kernel import Fault
from mcmcjax.sampling import describe
from mcmcjax.sampling.draws import Draws
from mcmcjax.sampling.modes import find_modes
from mcmcjax.sampling.problems import Problem
from mcmcjax.sampling.record import Record

RHAT_LIMIT = 1.01
# A divergence marks a region that the chains cannot enter, and its mass is about the count per
# effective draw. This share is well under the Monte Carlo error of a probability.
TOLERATED_DIVERGENCES = 0.005
_WATCHED = 16
# Up to the first count of values, ranks always judge. Up to the second, unless moments pass easily.
_SORTED_AT_ONCE, _MOST_SORTED, _CLEAR_GROWTH = 1 << 16, 1 << 22, 1 / 3
# The relative error of an sd that will do, times √ESS: three times that of a normal.
_SD_ERROR, _MOST_ESS_FOR_SD = 2.0, 3
_LEAST_DRAWS_FOR_MODES = 200


class Health:
    """The convergence of a record against a target ESS, and its problems.

    `suspects` are quantities to look at first. While they fall short, the others are not sorted.
    If no stop hangs on it, `may_screen` lets moments judge where sorting would outlast sampling.
    """

    def __init__(
        self, record: Record, ess: float, superchains: Any, suspects: Any, may_screen: bool
    ) -> None:
        self._record, self._target_ess, self._superchains = record, ess, superchains
        # A constant, such as a structural zero, has nothing to converge; see `_stuck`.
        kept = self._judged = record.kept
        varying = kept.varying()
        self._travel_growth = record.crossings.growth(ess) if record.crossings else 0.0
        size = record.length * record.chains * len(varying)
        if may_screen and isinstance(kept, Draws) and size > _SORTED_AT_ONCE and record.length > 3:
            self._judged = kept.moments(clipped=True)
            self._assess(varying)
            is_clear = self.mixing_growth < _CLEAR_GROWTH or size > _MOST_SORTED
            if is_clear and not self._unscored:
                return
            self._judged = kept
        if suspects is not None and len(varying) > _WATCHED:
            self._assess(suspects)
            if self.growth > 1:
                return
        self._assess(varying)

    @functools.cached_property
    def _names(self) -> list[str]:
        return self._record.layout.labels()

    def _assess(self, chosen: np.ndarray) -> None:
        bulk, tail, rhat = np.empty((3, 0))
        if len(chosen):
            bulk, tail, rhat = self._judged.convergence(chosen, self._superchains)
        ess, rhat = np.nan_to_num(np.minimum(bulk, tail)), np.where(np.isnan(rhat), np.inf, rhat)
        # Both 1/ESS and R-hat² − 1 fall as one over the length.
        growth = np.maximum(self._target_ess / ess, (rhat**2 - 1) / (RHAT_LIMIT**2 - 1))
        order = np.argsort(-growth)
        self.suspects = chosen[order[:_WATCHED]]
        self._failing = chosen[order[: np.count_nonzero(growth >= 1)]]
        self._unscored = np.count_nonzero(np.isinf(growth))
        self.ess = float(ess.min(initial=math.inf))
        self.rhat = float(rhat.max(initial=1.0))
        self.mixing_growth = float(growth.max(initial=0.0 if self._record.length else math.inf))
        self.growth = max(self.mixing_growth, self._travel_growth)

    @property
    def converged(self) -> bool:
        return self.growth < 1

    @property
    def growth_for_sd(self) -> float:
        """How many times longer a converged run should be for its standard deviations.

        Ranks hide a chain's stay far out in a tail, which can inflate an sd by a fifth. A variance
        may also be infinite, so this asks for a bounded ESS and is never a problem.
        """
        chosen = np.flatnonzero(self._record.is_real)
        if not len(chosen) or self.ess >= _MOST_ESS_FOR_SD * self._target_ess:
            return 0.0
        means, sds = self._record.kept.moments(clipped=False).halves(chosen)
        squares = (sds**2 + (means - means.mean((0, 1))) ** 2).reshape(-1, len(chosen))
        squared_error = np.nan_to_num(squares.var(0) / squares.mean(0) ** 2) / (4 * len(squares))
        growth = squared_error.max(initial=0.0) * self._target_ess / _SD_ERROR**2
        return min(growth, _MOST_ESS_FOR_SD * self._target_ess / self.ess)

    def __str__(self) -> str:
        return f"R-hat {self.rhat:.3f}, ESS {self.ess:.0f}"

    def lasting_problem(self) -> Problem | None:
        """A problem that more draws of the same kernel are not going to cure."""
        return self._non_finite() or self._stuck() or self._modes() or self._divergences()

    def problems(self, stopped_by: str) -> tuple[Problem, ...]:
        """All problems of a run that ends here."""
        found = [self._non_finite() or self._stuck() or self._modes(), self._divergences()]
        if not (self.converged or found[0]):
            found.append(self._not_converged(stopped_by))
        return tuple(problem for problem in found if problem is not None)

    def _non_finite(self) -> Problem | None:
        unscored = self._failing[: self._unscored]
        bad = [self._names[index] for index in unscored[~self._record.kept.is_finite(unscored)]]
        if not bad:
            return None
        return Problem(
            "non_finite",
            f"Some draws of {describe.listing(bad)} are NaN or infinite.",
            "Check `observe`, or the kernel if it is your own.",
        )

    def _stuck(self) -> Problem | None:
        record = self._record
        if not record.length:
            return None
        frozen = record.frozen()
        # In a short run, a chain may stand still by chance.
        expected_moves = record.tally.acceptance.mean()
        incredible = expected_moves > 30 + 2 * math.log(len(frozen)) or record.tally.steps >= 1000
        if not (frozen.any() and (incredible or frozen.all(0).any())):
            return None
        chains = np.flatnonzero(frozen.any(1)).tolist()
        names = np.array(record.positions.labels())[frozen.any(0)].tolist()
        return Problem(
            "stuck",
            f"Chains {describe.listing(chains)} never moved in {describe.listing(names)}.",
            "The step size may be far too large there, or the density not smooth. Let the warm-up "
            "run, start nearer the mass, or reparametrise.",
        )

    def _modes(self) -> Problem | None:
        record = self._record
        # Under tempering, chains that sit apart have only not crossed yet.
        if self.rhat < 1.1 or record.length < _LEAST_DRAWS_FOR_MODES or record.crossings:
            return None
        names = [self._names[index] for index in self.suspects]
        return find_modes(names, *self._judged.halves(self.suspects))

    def _divergences(self) -> Problem | None:
        count = self._record.tally.faults[Fault.ENERGY_ERROR]
        total = self._record.tally.steps * self._record.chains
        # Judged against the ESS at which the run would stop, if that is still ahead.
        expected_ess = min(max(self.ess, self._target_ess, 100 * self._record.chains), total)
        if count <= max(2, TOLERATED_DIVERGENCES * expected_ess):
            return None
        return Problem(
            "divergences",
            f"{count} of {total} transitions diverged, so the chains may miss a region where the "
            "density curves sharply.",
            "Use the automatic sampler or a higher target_acceptance, or reparametrise: write a "
            "hierarchical model in its non-centred form, and declare bounds in `constraints`.",
        )

    def _not_converged(self, stopped_by: str) -> Problem:
        if not self._record.length:
            return Problem("not_converged", f"Nothing was drawn within {stopped_by}.", "Raise it.")
        if self._record.crossings and self._travel_growth > self.mixing_growth:
            return self._record.crossings.problem(stopped_by)
        names = describe.listing([self._names[index] for index in self._failing])
        factor = f", about {self.growth:.2g} times," if 1.05 < self.growth < 1e4 else ""
        return Problem(
            "not_converged",
            f"Not converged in {names} within {stopped_by}: {self}, where R-hat must be below "
            f"{RHAT_LIMIT} and ESS at least {self._target_ess:g}.",
            f"Run longer{factor} with fit.extend, or reparametrise. Chains that wander without end "
            "mean an improper posterior.",
        )
