"""One run, from first states to last draw: warm up, draw, judge, and respond to trouble."""

import copy
import math
from typing import Self

from mcmcjax.core.kernel import Kernel
from mcmcjax.sampling.chains import Chains
from mcmcjax.sampling.goal import Goal
from mcmcjax.sampling.model import Model, explaining
from mcmcjax.sampling.problems import Problem
from mcmcjax.sampling.progress import Progress
from mcmcjax.sampling.record import Record
from mcmcjax.sampling.responses import Responses, automatic_kernel
from mcmcjax.sampling.settings import Settings, default_budget
from mcmcjax.sampling.starts import Starts
from mcmcjax.sampling.warm_up import WarmUp

WARM_UP_SHARE = 0.5  # of the budget that is left


class Run:
    """The state of a call to `sample`. Its methods need the model's working precision."""

    def __init__(
        self, model: Model, kernel: Kernel | None, starts: Starts, settings: Settings
    ) -> None:
        rng = settings.generator()
        first_kernel = automatic_kernel() if kernel is None else kernel
        self.settings, self.superchains = settings, starts.superchains
        tune = settings.warmup != 0
        self.chains = Chains(model, first_kernel, starts.positions, tune, rng)
        with explaining("The log density"):
            self.chains.start(first_kernel, starts.states(model, self.chains.evaluate, rng), tune)
        self.record = Record(self.chains, settings.observe)
        self.warm_up = WarmUp(self.chains, self.superchains, rng)
        self.problems: list[Problem] = []
        self._fault: Problem | None = None
        self._responses = Responses(kernel, settings)
        self._spent_before = 0

    def complete(self, progress: Progress) -> None:
        """Warm up and draw, again if trouble calls for it, and set `problems`."""
        while self._warm_up(progress) and self._draw(progress, self._responses):
            self.record = Record(self.chains, self.settings.observe)

    def extended(self, settings: Settings, progress: Progress) -> Self:
        """A run that goes on from this one with the same kernel, and a budget of its own."""
        run = copy.copy(self)
        run.settings, run._spent_before = settings, self.chains.evaluations
        run.chains, run.record = self.chains.fork(), copy.copy(self.record)
        run._draw(progress, None)
        return run

    def _limit(self, is_open_ended: bool) -> float:
        """The evaluations at which to stop. A length that the caller fixed has no default limit."""
        default = default_budget(self.chains.count, self.chains.model.size)
        budget = self.settings.max_evaluations or (default if is_open_ended else math.inf)
        return self._spent_before + budget

    def _warm_up(self, progress: Progress) -> bool:
        """Whether to go on to drawing."""
        steps, spent = self.settings.warmup, self.chains.evaluations
        if steps == 0:
            return True
        limit = self._limit(is_open_ended=steps is None)
        if steps is None:
            limit = spent + WARM_UP_SHARE * (limit - spent)
        with self.chains.timing("warmup"):
            self._fault = self.warm_up.run(steps, limit, progress, self._responses.thoroughness)
        self.problems = [self._fault] if self._fault else []
        return not self._fault or (self.settings.draws is not None and not self.has_round_off)

    def _draw(self, progress: Progress, responses: Responses | None) -> bool:
        """Whether the kernel was changed, so that it must warm up again."""
        chains, draws = self.chains, self.settings.draws
        limit = self._limit(is_open_ended=draws is None)
        goal = Goal(chains, self.record, self.settings, self.superchains, limit)
        goal.fault = self._fault
        before = chains.seconds["sampling"]
        with chains.timing("sampling"):
            event = self._watch(goal, progress, responses, limit)
        if event:
            self.warm_up.note(event)
            chains.seconds["warmup"] += chains.seconds["sampling"] - before
            chains.seconds["sampling"] = before
        return event is not None

    def _watch(
        self, goal: Goal, progress: Progress, responses: Responses | None, limit: float
    ) -> str | None:
        for health in goal.checks(progress, watch=bool(responses)):
            # Starting over takes at least as much again.
            can_start_over = 2 * self.chains.evaluations < limit and not goal.fault
            if responses and can_start_over:
                event = responses.respond(self.chains, self.record, health, goal.least_length)
                if event:
                    return event
            if self.settings.draws is None and health.lasting_problem():
                break
        self._fault = goal.fault
        self.problems = [goal.fault] if goal.fault else health.problems(goal.stopped_by)
        return None

    @property
    def has_round_off(self) -> bool:
        return any(problem.kind == "round_off" for problem in self.problems)
