"""Whether the draws so far have converged, and how many more it would take."""

import math
from typing import Any

import numpy as np

from mcmcjax.api.draws import Draws
from mcmcjax.api.record import Record
from mcmcjax.diagnostics import RHAT_LIMIT
from mcmcjax.engine.swaps import Exchange

_WATCHED = 16
_SCREENED_DRAWS = 1 << 15  # of each quantity, at first
# Up to the first count of values, ranks always judge. Up to the second, unless moments pass easily.
_SORTED_AT_ONCE, _MOST_SORTED, _CLEAR_GROWTH = 1 << 16, 1 << 22, 1 / 3
# The relative error of an sd that will do, times √ESS: three times that of a normal.
_SD_ERROR, _MOST_ESS_FOR_SD = 2.0, 3


class Health:
    """The convergence of a record against a target ESS.

    `suspects` are quantities to look at first. While they fall short, the others are not sorted.
    If no stop hangs on it, `may_screen` lets moments judge where sorting would outlast sampling.
    """

    def __init__(self, record: Record, ess: float, suspects: Any, may_screen: bool) -> None:
        self.record, self.target_ess, self._superchains = record, ess, record.run.superchains
        # A constant, such as a structural zero, has nothing to converge.
        kept = self.judged = record.kept
        varying = kept.varying()
        self.exchange = record.exchange()
        self.travel_growth = _travel_growth(self.exchange, ess) if self.exchange else 0.0
        size = record.length * record.chains * len(varying)
        if may_screen and isinstance(kept, Draws) and size > _SORTED_AT_ONCE and record.length > 3:
            # If thinned draws are enough, so are all.
            stride = min(record.length * record.chains // _SCREENED_DRAWS, record.length // 16)
            for each in [stride] * (stride >= 4 and kept.are_finite()) + [1]:
                self.judged = kept.moments(clipped=True, stride=each)
                self._assess(varying)
                is_clear = self.mixing_growth < _CLEAR_GROWTH or (each == 1 and size > _MOST_SORTED)
                if is_clear and not self.unscored:
                    return
            self.judged = kept
        if suspects is not None and len(varying) > _WATCHED:
            self._assess(suspects)
            if self.growth > 1:
                return
        self._assess(varying)

    def _assess(self, chosen: np.ndarray) -> None:
        bulk, tail, rhat = np.empty((3, 0))
        if len(chosen):
            bulk, tail, rhat = self.judged.convergence(chosen, self._superchains)
        ess, rhat = np.nan_to_num(np.minimum(bulk, tail)), np.where(np.isnan(rhat), np.inf, rhat)
        # Both 1/ESS and R-hat² − 1 fall as one over the length.
        growth = np.maximum(self.target_ess / ess, (rhat**2 - 1) / (RHAT_LIMIT**2 - 1))
        order = np.argsort(-growth)
        self.suspects = chosen[order[:_WATCHED]]
        self.failing = chosen[order[: np.count_nonzero(growth >= 1)]]
        self.unscored = np.count_nonzero(np.isinf(growth))
        self.ess = float(ess.min(initial=math.inf))
        self.rhat = float(rhat.max(initial=1.0))
        self.mixing_growth = float(growth.max(initial=0.0 if self.record.length else math.inf))
        self.growth = max(self.mixing_growth, self.travel_growth)

    @property
    def converged(self) -> bool:
        return self.growth < 1

    @property
    def growth_for_sd(self) -> float:
        """How many times longer a converged run should be for its standard deviations.

        Ranks hide a chain's stay far out in a tail, which can inflate an sd by a fifth. A variance
        may also be infinite, so this asks for a bounded ESS and is never a problem.
        """
        chosen = np.flatnonzero(self.record.is_real)
        if not len(chosen) or self.ess >= _MOST_ESS_FOR_SD * self.target_ess:
            return 0.0
        squared_error = np.nan_to_num(
            self.record.kept.moments(clipped=False).variance_of_sd()[chosen]
        )
        growth = squared_error.max(initial=0.0) * self.target_ess / _SD_ERROR**2
        return min(growth, _MOST_ESS_FOR_SD * self.target_ess / self.ess)

    def __str__(self) -> str:
        return f"R-hat {self.rhat:.3f}, ESS {self.ess:.0f}"


def _travel_growth(exchange: Exchange, ess: float) -> float:
    """How many times longer a run must be for the replicas to have travelled enough.

    A chain can look converged before any replica has come back from another mode.
    """
    error = np.nan_to_num(exchange.log_evidence_error, nan=np.inf, posinf=1e9)
    return max(max(ess / 2, 200) / max(exchange.round_trips, 0.5), ess * error**2)
