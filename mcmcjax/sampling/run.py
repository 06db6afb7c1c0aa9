"""One run, from first states to last draw: warm up, draw, judge, and respond to trouble."""

import copy
import math
import time
from collections.abc import Iterator
from typing import Any, Self

from mcmcjax.core.arrays import take
from mcmcjax.core.resumable import Resumable
from mcmcjax.sampling.checks.symptoms import final_problems
from mcmcjax.sampling.inputs.model import Model
from mcmcjax.sampling.inputs.starts import Starts
from mcmcjax.sampling.motion.chains import Chains
from mcmcjax.sampling.problems import Problem
from mcmcjax.sampling.progress import Step
from mcmcjax.sampling.records.record import Record
from mcmcjax.sampling.settings import Length, Settings, default_budget
from mcmcjax.sampling.stages.goal import Goal
from mcmcjax.sampling.stages.responses import Responses
from mcmcjax.sampling.stages.warm_up import WarmUp
from mcmcjax.tracing.advice import explaining

WARM_UP_SHARE = 0.5  # of the budget that is left


class Run(Resumable):
    """The state of a call to `sample`. Its methods need the model's working precision.

    All progress lives in attributes, so a run restored from a snapshot goes on as this one would.
    """

    saved = (
        "stage",
        "problems",
        "seconds",
        "warm_up",
        "_rng",
        "_responses",
        "chains",
        "record",
        "goal",
    )

    def __init__(self, model: Model, starts: Starts, settings: Settings) -> None:
        self.settings, self.superchains = settings, starts.superchains
        self._rng = rng = settings.generator()
        self._responses = Responses(model.source.kernel, take(starts.positions, 0), settings)
        self.first_kernel = first = self._responses.kernel()
        tune = settings.warmup != 0
        self.chains = chains = Chains(model, first, starts.positions, tune, settings.devices, rng)
        with explaining("The log density, or a function of the kernel,"):
            chains.start(first, starts.states(model, first, chains.evaluate, rng), tune)
            self._new_record(settings.length)
        chains.check_indices(chains.states.position)
        self.goal.refuse_if_too_large()
        self.warm_up = WarmUp(chains, self.superchains, rng)
        self.seconds = {"warmup": 0.0, "sampling": 0.0}
        self.problems: tuple[Problem, ...] = ()
        self._plan_warm_up()

    def advance(self) -> Iterator[Step]:
        """Warm up and draw, again if trouble calls for it, pausing after every block."""
        while self.stage != "done":
            stage = self.stage
            work = self._warm_up() if stage == "warmup" else self._draw()
            mark = self._clock()
            for step in work:
                mark = self._charge(stage, mark)
                yield step
            self._charge("warmup" if self.stage == "warmup" else stage, mark)

    def extended(self, wanted: Length) -> Self:
        """A run that goes on from this one with the same kernel, and a budget of its own."""
        run = copy.copy(self)
        run.chains, run.record = copy.copy(self.chains), self.record.fork()
        run._responses = self._responses.exhausted()
        run.goal = Goal(run.chains, run.record, self.superchains, self.settings.thin, wanted)
        run.goal.refuse_if_too_large()
        run._plan_draws(self.goal.fault, spent=self.chains.evaluations)
        return run

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._responses.restore(snapshot["_responses"])
        if self._responses.has_escalated:
            self.chains.start(self._responses.kernel(), self.chains.states, tune=True)
            self._new_record(self.goal.wanted)
        super().restore(snapshot)

    def _new_record(self, wanted: Length) -> None:
        self.record = Record(self.chains, self.settings.keep)
        self.goal = Goal(self.chains, self.record, self.superchains, self.settings.thin, wanted)

    def _budget(self, is_open_ended: bool) -> float:
        """The evaluations to spend. A length that the caller fixed has no default limit."""
        default = default_budget(self.chains.count, self.chains.model.size)
        return self.goal.wanted.max_evaluations or (default if is_open_ended else math.inf)

    def _plan_warm_up(self) -> None:
        steps, spent = self.settings.warmup, self.chains.evaluations
        limit = self._budget(is_open_ended=steps is None)
        if steps is None:
            limit = spent + WARM_UP_SHARE * (limit - spent)
        self.warm_up.plan(steps, limit, self._responses.thoroughness)
        self.stage = "warmup"

    def _plan_draws(self, fault: Problem | None, spent: int) -> None:
        limit = spent + self._budget(is_open_ended=self.goal.wanted.draws is None)
        self.goal.plan(limit, fault, watch=bool(self._responses), wary=self.warm_up.has_heavy_tail)
        self.stage, self.problems = "sampling", ()

    def _warm_up(self) -> Iterator[Step]:
        yield from self.warm_up.advance()
        self._new_record(self.goal.wanted)
        self._plan_draws(self.warm_up.problem, spent=0)

    def _draw(self) -> Iterator[Step]:
        goal = self.goal
        yield from goal.fill(checks_precision=self.settings.warmup == 0)
        health = goal.check()
        # Starting over takes at least as much again.
        can_start_over = 2 * self.chains.evaluations < goal.limit and not goal.fault
        if can_start_over and (
            event := self._responses.respond(self.chains, health, goal.least_length)
        ):
            self.warm_up.note(event)
            self.seconds = {"warmup": sum(self.seconds.values()), "sampling": 0.0}
            self._new_record(goal.wanted)
            self._plan_warm_up()
        elif not goal.goes_on(health):
            self.problems = (goal.fault,) if goal.fault else final_problems(health, goal.stopped_by)
            self.record.kept.release()
            self.stage = "done"

    def _clock(self) -> float:
        return time.perf_counter() - self.chains.compile_seconds

    def _charge(self, stage: str, since: float) -> float:
        now = self._clock()
        self.seconds = {**self.seconds, stage: self.seconds[stage] + now - since}
        return now
