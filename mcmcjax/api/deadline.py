"""`max_seconds`: the only decision of a run that reads the clock."""

import math
import time

from mcmcjax.adaptation.window import Phase
from mcmcjax.api.problems import Problem
from mcmcjax.api.progress import Step
from mcmcjax.core.arguments import check_between
from mcmcjax.core.machine import as_on_the_first_process


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = None if seconds == math.inf else seconds
        check_between("max_seconds", self._seconds, 0, math.inf)
        self._start = time.monotonic()

    def has_passed(self) -> bool:
        if self._seconds is None:
            return False
        return as_on_the_first_process(time.monotonic() - self._start > self._seconds)

    def left(self) -> float | None:
        """The `max_seconds` of a call that must end by this deadline."""
        return self._seconds and max(self._seconds - (time.monotonic() - self._start), 1e-9)

    def problem(self, step: Step) -> Problem:
        """What the run had reached, given its last block."""
        reached, go_on = (
            f"in the warm-up, after {step.done} transitions",
            "repeat a call that has a store",
        )
        if step.phase == Phase.SAMPLE:
            reached = f"after {step.done} of at least {step.expected} transitions of sampling"
            reached += f": {step.convergence}" * bool(step.convergence)
            go_on = "go on with error.fit.extend, or " + go_on
        return Problem(
            "out_of_time",
            f"max_seconds={self._seconds:g} ran out {reached}.",
            f"Allow more time, or {go_on}.",
        )
