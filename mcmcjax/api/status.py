"""What the host knows of a run, beside the pytree that the engine moves on."""

import dataclasses
import math
from typing import Any

from mcmcjax.api.goal import Goal
from mcmcjax.api.problems import Problem
from mcmcjax.api.remedies import Remedies
from mcmcjax.api.reparameterization import Searches
from mcmcjax.api.survey.survey import Survey
from mcmcjax.core.transform import Transform
from mcmcjax.engine.evidence import Tally


@dataclasses.dataclass
class Status:
    """Its values are replaced and never changed in place, so a shallow copy is a snapshot."""

    goal: Goal
    remedies: Remedies
    stage: str = "warmup"  # then "sampling" and "done"
    limit: float = math.inf  # of the evaluations
    clock: int = 0
    evaluations_per_step: float = 1.0  # of one chain, in the latest block
    must_ascend: bool = False  # to the peaks, before the first window
    is_halving: bool = False
    jumps: bool = False  # between the components of the survey's mixture
    transform: Transform | None = None  # the learned map, if the kernel moves through one
    searches: Searches = Searches()  # noqa: RUF009
    survey: Survey = Survey()  # noqa: RUF009
    window: Tally = Tally()  # noqa: RUF009
    windows: tuple[tuple[Any, ...], ...] = ()
    events: tuple[str, ...] = ()
    fault: Problem | None = None
    problems: tuple[Problem, ...] = ()
    warmup_seconds: float = 0.0
    sampling_seconds: float = 0.0

    @property
    def is_halted(self) -> bool:
        """Whether a fault ends the run. One of a fixed length goes on through most."""
        return self.fault is not None and (self.goal.wanted.draws is None or self.fault.is_fatal)

    def note(self, event: str) -> None:
        self.events += (f"After {self.clock} transitions: {event}",)

    def charge(self, stage: str, seconds: float) -> None:
        """Count time towards a stage, or towards the warm-up if its draws were discarded."""
        if "warmup" in (stage, self.stage):
            self.warmup_seconds += self.sampling_seconds + seconds
            self.sampling_seconds = 0.0
        else:
            self.sampling_seconds += seconds
