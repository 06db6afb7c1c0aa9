"""The host's loop over the engine: advance a block, read a few scalars, and decide what is next."""

import copy
import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import Phase
from mcmcjax.api.backend import Backend
from mcmcjax.api.checks.faults import find_fault, read_block
from mcmcjax.api.checks.float32 import find_changed_model
from mcmcjax.api.checks.round_off import find_round_off
from mcmcjax.api.checks.symptoms import final_problems
from mcmcjax.api.describe import listing
from mcmcjax.api.goal import Goal
from mcmcjax.api.model import Model
from mcmcjax.api.problems import Problem
from mcmcjax.api.progress import Step
from mcmcjax.api.record import Record
from mcmcjax.api.remedies import Remedies
from mcmcjax.api.settings import Length, Settings, default_budget
from mcmcjax.api.starts import Starts
from mcmcjax.api.tuning import Reading
from mcmcjax.core.arrays import cast_floats, take
from mcmcjax.core.euclidean import completed
from mcmcjax.core.kernel import Kernel
from mcmcjax.engine.blocks import Rows, block_length
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block, Tally
from mcmcjax.engine.run import Run, end_window, start_sampling, start_warm_up, with_adapter
from mcmcjax.engine.schedule import Schedule
from mcmcjax.kernels.automatic import automatic_kernel, cautious
from mcmcjax.tracing.advice import explaining

_WARM_UP_SHARE = 0.5  # of the budget that is left
_FIRST_BLOCK = 64  # transitions, since their cost is not known before it
_EVALUATIONS_WORTH_FUSING = 2000  # of one chain


@dataclasses.dataclass
class Status:
    """What the host knows of a run. Its values are replaced, and never changed in place."""

    goal: Goal
    remedies: Remedies
    stage: str = "warmup"  # then "sampling" and "done"
    limit: float = math.inf  # of the evaluations
    clock: int = 0
    evaluations_per_step: float = 1.0  # of one chain, in the latest block
    is_halving: bool = False
    window: Tally = Tally()  # noqa: RUF009
    windows: tuple[tuple[Any, ...], ...] = ()
    events: tuple[str, ...] = ()
    fault: Problem | None = None
    problems: tuple[Problem, ...] = ()
    warmup_seconds: float = 0.0
    sampling_seconds: float = 0.0


class Sampler:
    """A call to `sample` in progress. Its methods need `Settings.scope`.

    `run`, `record` and `status` hold all progress, so a copy of them goes on as this one would.
    """

    def __init__(self, model: Model, starts: Starts, settings: Settings) -> None:
        self.model, self.settings, self._position = model, settings, take(starts.positions, 0)
        rng, kernel = settings.generator(), model.source.kernel or automatic_kernel(self._position)
        self._has_open_indices = model.check()
        self.backend = Backend(
            model, kernel, starts.positions, settings.devices, settings.warmup != 0
        )
        seed = rng.integers(2**32, size=2, dtype=np.uint32)
        chains = Chains(
            seed,
            cast_floats(kernel.with_static_loops(False), model.dtype),
            None,
            self.backend.sharding,
        )
        with explaining("The log density, or a function of the kernel,"):
            states = starts.states(self.backend, chains, rng)
            self.run = Run(chains._replace(states=states), starts.superchains, states.position)
            self.use_kernel(chains.kernel)
            self.record = Record.empty(self.backend, self.run, settings.keep)
        remedies = Remedies.of(model.source.kernel, self._position, settings)
        self.status = Status(Goal.of(settings.length, self.record, settings.thin), remedies)
        (self.start_sampling if settings.warmup == 0 else self.start_warm_up)()

    def steps(self) -> Iterator[Step]:
        """Warm up and draw, again if trouble calls for it, pausing after every block."""
        while (stage := self.status.stage) != "done":
            since = self._seconds()
            for step in self._one_window() if stage == "warmup" else self._up_to_a_check():
                since = self._charge(stage, since)
                yield step
            self._charge("warmup" if self.status.stage == "warmup" else stage, since)

    def copy(self) -> Self:
        """A sampler that can go on without changing this one."""
        twin = copy.copy(self)
        twin.status, twin.backend = copy.copy(self.status), copy.copy(self.backend)
        twin.record = dataclasses.replace(
            self.record, kept=self.record.kept.fork(), backend=twin.backend
        )
        return twin

    def extended(self, wanted: Length) -> Self:
        """A sampler that goes on with the same kernel, and with a budget of its own."""
        twin = self.copy()
        twin.status.remedies, twin.status.goal = (
            Remedies(),
            Goal.of(wanted, self.record, self.settings.thin),
        )
        twin._plan_draws(spent=self.backend.evaluations)
        return twin

    def use_kernel(self, kernel: Kernel | None) -> None:
        """Go on from the same states with an untuned kernel. None is the one that halves its steps."""
        kernel = kernel or automatic_kernel(self._position, halving=True)
        chains = self.run.chains._replace(kernel=kernel, adapter=Adapter())
        if self.settings.warmup == 0:
            kernel = cast_floats(completed(kernel, chains.states), self.model.dtype)
            chains = chains._replace(kernel=kernel).placed()
        else:
            chains = self.backend.call(with_adapter, chains)
        self.run = self.run._replace(chains=chains, warm_up=None, evidence=None)

    def start_warm_up(self) -> None:
        status, backend, steps = self.status, self.backend, self.settings.warmup
        limit, spent = self._budget(is_open_ended=steps is None), backend.evaluations
        status.limit = spent + _WARM_UP_SHARE * (limit - spent) if steps is None else limit
        status.stage, status.window = "warmup", Tally()
        schedule = Schedule.of(steps, status.remedies.thoroughness)
        self.run = backend.call(
            start_warm_up, self.run, schedule, backend.blank_rows(self.run.chains)
        )
        self.record = Record.empty(backend, self.run, self.settings.keep)
        backend.prepare(_end_window, self.run, backend.evaluator(self.run.chains))

    def start_sampling(self) -> None:
        # Only the automatic sampler answers streaks of rejections.
        begin = _start_with_streaks if self.model.source.kernel is None else start_sampling
        self.run = self.backend.call(begin, self.run, self.backend.blank_rows(self.run.chains))
        self.record = dataclasses.replace(self.record, run=self.run)
        self.status.goal = Goal.of(self.status.goal.wanted, self.record, self.settings.thin)
        self._plan_draws(spent=0)

    def _plan_draws(self, spent: int) -> None:
        status, goal = self.status, self.status.goal
        status.limit = spent + self._budget(is_open_ended=goal.wanted.draws is None)
        has_heavy_tail = bool(self.backend.get(Reading.of, self.run).has_heavy_tail)
        status.goal = goal.with_first_check(self.record, bool(status.remedies.left), has_heavy_tail)
        status.stage, status.problems = "sampling", ()

    def _budget(self, is_open_ended: bool) -> float:
        """The evaluations to spend. A length that the caller fixed has no default limit."""
        default = default_budget(self.run.chains.size, self.model.size)
        return self.status.goal.wanted.max_evaluations or (default if is_open_ended else math.inf)

    def _one_window(self) -> Iterator[Step]:
        status, backend = self.status, self.backend
        assert self.run.warm_up is not None
        schedule = jax.device_get(self.run.warm_up.schedule)
        phase, length = Phase(int(schedule.phase)), int(schedule.length)
        for _, tally in self._blocks(phase, length - status.window.steps):
            if status.fault:
                return self.start_sampling()
            status.window = status.window.plus(tally)
            yield Step(
                phase, tally, int(schedule.elapsed) + status.window.steps, self.settings.warmup
            )
        if status.window.steps < length:
            self._note("the warm-up ran out of its share of max_evaluations.")
            return self.start_sampling()

        ended = self.run
        self.run, moved, before = backend.call(_end_window, ended, backend.evaluator(ended.chains))
        assert self.run.warm_up is not None
        moved, before, following = jax.device_get((moved, before, self.run.warm_up.schedule))
        settings = float(before.step_size), float(before.trajectory_length)
        status.windows += (
            (phase.name.lower(), length, *settings, status.window.acceptance / length),
        )
        status.window, is_over = Tally(), following.phase == Phase.SAMPLE
        if moved.any():
            self._note(
                f"moved chains {listing(np.flatnonzero(moved).tolist())} out of regions of negligible mass."
            )
        if is_over if self.settings.warmup else (phase, following.tuned) == (Phase.TUNE, 1):
            status.fault = find_round_off(backend, ended)
        if is_over or status.fault:
            self.start_sampling()

    def _up_to_a_check(self) -> Iterator[Step]:
        status, goal, thin = self.status, self.status.goal, self.settings.thin
        length, end = self._sampling_length(), goal.next_check
        if length and length >= thin and not self.backend.uses_numpy:
            # Whole blocks, since all of a block's draws are copied to the host.
            end = min(
                end + (self.record.length - end) % (length // thin), goal.wanted.draws or 2**62
            )
        self.record.kept.reserve(goal.wanted.draws or end)
        expected = (goal.wanted.draws or max(end, goal.expected)) * thin
        steps = 0 if self._is_halted else end * thin - self.record.tally.steps
        for block, tally in self._blocks(Phase.SAMPLE, steps, length):
            self.record = self.record.add(self.run, block.rows, tally, thin)
            if self.settings.warmup == 0 and self.record.length == end and not status.fault:
                status.fault = find_changed_model(self.backend, block)
            yield Step(Phase.SAMPLE, tally, self.record.tally.steps, expected, goal.convergence)
            if self._is_halted:
                break
        self._judge(is_short=self.record.length < end)

    def _judge(self, is_short: bool) -> None:
        """Go on drawing, tune again, or end the run."""
        status, goal, record = self.status, self.status.goal, self.record
        is_whole = record.length == goal.wanted.draws
        is_last = self._is_halted or is_short or is_whole
        health, spent = goal.health(record, is_last), self.backend.evaluations
        # Starting over takes at least as much again.
        can_start_over = 2 * spent < status.limit and not status.fault
        if can_start_over and (change := status.remedies.after(health, goal.least)):
            return self._start_over(*change)
        ending = (
            f"{record.length} draws a chain" if is_whole else f"max_evaluations={status.limit:.0f}"
        )
        status.goal = goal = (
            goal._replace(stopped_by=ending) if is_last else goal.after(health, spent, status.limit)
        )
        if goal.stopped_by:
            status.problems = (
                (status.fault,) if status.fault else final_problems(health, goal.stopped_by)
            )
            status.stage = "done"
            record.kept.release()

    def _start_over(self, remedies: Remedies, event: str) -> None:
        status, chains = self.status, self.run.chains
        self._note(event)
        status.remedies = remedies
        status.warmup_seconds, status.sampling_seconds = (
            status.warmup_seconds + status.sampling_seconds,
            0.0,
        )
        if remedies.last == "caution":
            self.run = self.run._replace(
                chains=chains._replace(kernel=self.backend.call(cautious, chains.kernel))
            )
        elif remedies.last == "halving":
            status.is_halving = True
            self.use_kernel(None)
        self.start_warm_up()

    def _sampling_length(self) -> int | None:
        """The length of the sampling blocks, or None to go on in tuning blocks."""
        chains, goal = self.run.chains, self.status.goal
        if self.backend.samples_in_tuning_blocks(chains):
            return None
        return block_length(
            goal.wanted.draws or goal.least, self.settings.thin, self.backend.sampling_rows(chains)
        )

    def _blocks(
        self, phase: Phase, steps: int, length: int | None = None
    ) -> Iterator[tuple[Block, Tally]]:
        """Make `steps` transitions, or as many as the budget allows, and look for faults in them."""
        status, backend, size = self.status, self.backend, self.run.chains.size
        launch = self._launcher(length)
        running = None
        while running or (count := self._block_steps(steps, length)) > 0:
            (ended, rows), done = (running or launch(self.run.chains, status.clock, count))(), count
            steps, running = steps - done, None
            # The next block runs while the host looks at this one, unless the budget is near.
            is_affordable = (
                backend.evaluations + 8 * done * status.evaluations_per_step * size < status.limit
            )
            if phase == Phase.SAMPLE and steps and is_affordable:
                count = self._block_steps(steps, length)
                running = count and launch(ended, status.clock + done, count)
            block = Block(rows, done)
            self.run, reading = read_block(backend, self.run._replace(chains=ended), block)
            tally = Tally().plus(reading.tally)
            backend.evaluations += tally.evaluations * size
            status.clock += done
            status.evaluations_per_step = max(tally.evaluations / done, 1.0)
            status.fault = status.fault or find_fault(
                backend, self.run, block, reading, phase, self._has_open_indices
            )
            yield block, tally

    def _launcher(self, length: int | None) -> Any:
        """A function of the chains, their clock and a count that starts a block."""
        backend, goal, tuned = self.backend, self.status.goal, self.run.chains
        if length is None:
            return backend.launch
        kernel = tuned.kernel if backend.on_cpu else tuned.kernel.with_static_loops()
        evaluations = (
            (goal.wanted.draws or goal.least)
            * self.settings.thin
            * (kernel.static_evaluations() or 1)
        )
        fuses = not backend.on_cpu and evaluations >= _EVALUATIONS_WORTH_FUSING

        def launch(chains: Chains, clock: int, steps: int) -> Any:
            wait = backend.launch(
                chains._replace(kernel=kernel, adapter=Adapter()), clock, steps, length, fuses
            )

            def ended() -> tuple[Chains, Rows]:
                moved, rows = wait()
                return tuned._replace(states=moved.states, clock=moved.clock), rows

            return ended

        return launch

    def _block_steps(self, left: int, length: int | None) -> int:
        status, backend, chains = self.status, self.backend, self.run.chains
        affordable = (status.limit - backend.evaluations) / (
            status.evaluations_per_step * chains.size
        )
        if length is None:
            length = min(
                backend.tuning_rows(chains),
                backend.brief_steps(chains, status.evaluations_per_step),
            )
        is_unknown = not status.clock and (status.stage == "warmup" or status.limit < math.inf)
        return int(min(left, length, affordable, _FIRST_BLOCK if is_unknown else length))

    @property
    def _is_halted(self) -> bool:
        fault = self.status.fault
        return fault is not None and (self.status.goal.wanted.draws is None or fault.is_fatal)

    def _note(self, event: str) -> None:
        self.status.events += (f"After {self.status.clock} transitions: {event}",)

    def _seconds(self) -> float:
        return time.perf_counter() - self.backend.compile_seconds

    def _charge(self, stage: str, since: float) -> float:
        now, name = self._seconds(), f"{stage}_seconds"
        setattr(self.status, name, getattr(self.status, name) + now - since)
        return now


def _end_window(run: Run, evaluate: Any) -> tuple[Run, Any, Reading]:
    following, moved = end_window(run, evaluate)
    return following, run.chains.sharding.place(moved), Reading.of(run)


_start_with_streaks = functools.partial(start_sampling, follows_streaks=True)
