"""The host's loop over the engine: advance a block, read a few scalars, and decide what is next."""

import copy
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.triangular import Need
from mcmcjax.adaptation.window import Phase
from mcmcjax.api import ascent
from mcmcjax.api.backend import Backend, Running
from mcmcjax.api.checks.edges import find_mass_at_a_bound
from mcmcjax.api.checks.faults import find_fault, read_block
from mcmcjax.api.checks.float32 import find_changed_model
from mcmcjax.api.checks.round_off import fetched_window, find_round_off
from mcmcjax.api.checks.symptoms import final_problems, lasting_problem
from mcmcjax.api.describe import listing
from mcmcjax.api.goal import Goal
from mcmcjax.api.latent_survey import survey_through_map
from mcmcjax.api.model import Model
from mcmcjax.api.progress import Step
from mcmcjax.api.record import Record
from mcmcjax.api.remedies import Remedies
from mcmcjax.api.reparameterization import Searches, some_draws
from mcmcjax.api.settings import Length, Settings, default_budget, python_budget
from mcmcjax.api.starts import Starts
from mcmcjax.api.status import Status
from mcmcjax.api.survey.sketch import Sketch
from mcmcjax.api.survey.survey import Survey
from mcmcjax.api.tuning import Reading
from mcmcjax.core.arrays import cast_floats, take
from mcmcjax.core.euclidean import completed
from mcmcjax.core.kernel import Fault, Kernel
from mcmcjax.core.machine import fetch
from mcmcjax.engine.blocks import block_length
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block, Tally
from mcmcjax.engine.landmarks import Landmarks
from mcmcjax.engine.run import (
    Run,
    end_window,
    start_sampling,
    start_warm_up,
    window_block,
    with_adapter,
)
from mcmcjax.engine.schedule import Schedule
from mcmcjax.kernels.automatic import automatic_kernel, cautious, kernel_without_gradients
from mcmcjax.kernels.fitted_metropolis import FittedMetropolis
from mcmcjax.kernels.jumps import ModeJumps
from mcmcjax.kernels.reparameterized import Reparameterized
from mcmcjax.tracing.advice import explaining

_WARM_UP_SHARE = 0.5  # of the budget that is left
_LONG_TRAJECTORY = 100  # evaluations, as when the tuning spans several modes
_FIRST_BLOCK = 64  # transitions, since their cost is not known before it


class Sampler:
    """A call to `sample` in progress. Its methods need `Settings.scope`.

    `run`, `record` and `status` hold all progress, so a copy of them goes on as this one would.
    """

    def __init__(self, model: Model, starts: Starts, settings: Settings) -> None:
        self.model, self.settings, self._position = model, settings, take(starts.positions, 0)
        rng, kernel = settings.generator(), self._plain_kernel()
        tunes = settings.warmup != 0
        self.backend = Backend(model, kernel, starts.positions, settings.devices, tunes)
        self.starts, self._has_open_indices = starts, model.check()
        seed = rng.integers(2**32, size=2, dtype=np.uint32)
        chains = Chains(
            seed,
            self.backend.first_kernel,
            None,
            self.backend.placement.sharding,
        )
        with explaining("The log density, or a function of the kernel,"):
            starts = starts.for_kernel(kernel)
            states = starts.states(self.backend, chains, rng)
            self.run = Run(chains._replace(states=states), starts.superchains, states.position)
            self._use_kernel(chains.kernel)
            self.record = Record.empty(self.backend, self.run, settings.keep)
        remedies = Remedies.of(model.source.kernel, self._position, settings, model.has_gradient)
        self.status = Status(Goal.of(settings.length, self.record, settings.thin), remedies)
        if settings.warmup != 0:
            init = self._position if starts.disperse else None
            self.status.survey = Survey.start(self.backend, self.run.chains, init)
            is_small = self.run.chains.dimension <= ascent.MOST_COORDINATES
            self.status.must_ascend = isinstance(kernel, FittedMetropolis) and is_small
        if settings.reparameterize:
            self.status.searches = Searches.of(model.source.kernel, states, settings.warmup)
        (self.start_sampling if settings.warmup == 0 else self.start_warm_up)()

    def steps(self) -> Iterator[Step]:
        """Warm up and draw, again if trouble calls for it, pausing after every block."""
        while (stage := self.status.stage) != "done":
            since = self._seconds()
            work = self._one_window if stage == "warmup" else self._up_to_a_check
            for step in self._ascend() if self.status.must_ascend else work():
                self.status.charge(stage, (now := self._seconds()) - since)
                since = now
                yield step
            self.status.charge(stage, self._seconds() - since)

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
        twin.backend.restart_count()
        twin._plan_draws(spent=self.backend.evaluations)
        return twin

    def change_kernel(self) -> None:
        """Go on from the same positions with the kernel that the status calls for."""
        status, chains = self.status, self.run.chains
        kernel = self._plain_kernel(status.is_halving)
        if status.jumps and status.survey.sketch:
            kernel = ModeJumps(kernel, status.survey.sketch.mixture)
        if status.transform:
            kernel = Reparameterized(kernel.with_static_loops(False), status.transform)
        if status.jumps or status.transform:
            kernel = cast_floats(kernel, self.model.dtype)
            fresh = chains._replace(kernel=kernel, adapter=Adapter(), states=None)
            states = self.backend.states_at(fresh, fetch(chains.states).position)
            self.run = self.run._replace(chains=fresh._replace(states=states))
        self._use_kernel(kernel)

    def _plain_kernel(self, is_halving: bool = False) -> Kernel:
        if self.model.source.kernel:
            return self.model.source.kernel
        if self.model.has_gradient:
            return automatic_kernel(self._position, is_halving)
        return kernel_without_gradients(self._position)

    def _use_kernel(self, kernel: Kernel) -> None:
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
        status.survey = status.survey._replace(depth=0, visits=0.0)
        schedule = Schedule.of(steps, status.remedies.thoroughness)
        self.run = backend.call(
            start_warm_up, self.run, schedule, backend.blank_rows(self.run.chains)
        )
        self.record = Record.empty(backend, self.run, self.settings.keep)
        backend.prepare(self._end_window, self.run, backend.evaluator(self.run.chains))

    def start_sampling(self) -> None:
        # Only the automatic sampler's trajectories answer streaks of rejections.
        follows_streaks = self.model.source.kernel is None and self.model.has_gradient
        begin = _start_with_streaks if follows_streaks else start_sampling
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
        if self.model.functions:
            rungs = self.backend.first_kernel.evaluations_at_once(self.model.target, self._position)
            default = python_budget(self.run.chains.size * rungs, self.run.chains.dimension)
        return self.status.goal.wanted.max_evaluations or (default if is_open_ended else math.inf)

    def _ascend(self) -> Iterator[Step]:
        """Put the chains near the peaks above their starts, with a kernel that suits those."""
        status, backend, chains = self.status, self.backend, self.run.chains
        rng = np.random.default_rng(chains.seed)
        peaks = yield from ascent.find_peaks(backend, chains, status.limit)
        status.must_ascend = False
        if peaks is None:
            return
        states = ascent.states_around(backend, chains, peaks, rng)
        kernel = cast_floats(
            chains.kernel.around(peaks.means[0], peaks.factors[0]), self.model.dtype
        )
        self.run = self.run._replace(chains=chains._replace(kernel=kernel, states=states))
        if len(peaks.means) > 1 and (change := status.remedies.for_jumps(Sketch(peaks))):
            status.survey = status.survey._replace(sketch=Sketch(peaks))
            self._start_over(*change)

    def _one_window(self) -> Iterator[Step]:
        status, backend = self.status, self.backend
        assert self.run.warm_up is not None
        schedule = jax.device_get(self.run.warm_up.schedule)
        phase, length = Phase(int(schedule.phase)), int(schedule.length)
        for _, tally in self._blocks(phase, length - status.window.steps, backend.launch_tuning):
            if status.fault:
                return self.start_sampling()
            status.window = status.window.plus(tally)
            yield Step(
                phase, tally, int(schedule.elapsed) + status.window.steps, self.settings.warmup
            )
        if status.window.steps < length:
            status.note("the warm-up ran out of its share of max_evaluations.")
            return self.start_sampling()

        ended = self.run
        self.run, *results = backend.call(self._end_window, ended, backend.evaluator(ended.chains))
        assert self.run.warm_up is not None
        moved, before, landmarks, following = backend.fetch((*results, self.run.warm_up.schedule))
        status.survey = status.survey.with_landmarks(landmarks)
        if status.jumps:
            status.survey = status.survey.noting(backend, ended.chains, fetched_window(ended))
        settings = float(before.step_size), float(before.trajectory_length)
        status.windows += (
            (phase.name.lower(), length, *settings, status.window.acceptance / length),
        )
        status.window, is_over = Tally(), following.phase == Phase.SAMPLE
        if which := listing(np.flatnonzero(moved).tolist()):
            status.note(f"moved chains {which} out of regions of negligible mass.")
        is_tuned = is_over if self.settings.warmup else (phase, following.tuned) == (Phase.TUNE, 1)
        if is_tuned and not status.jumps:
            status.fault = find_round_off(backend, ended)
        is_due = status.searches.is_due(schedule, following, status.evaluations_per_step)
        if is_due and not status.fault and self._starts_over_with_a_map(fetched_window(ended)):
            if phase == Phase.BURN_IN:
                status.searches = status.searches.as_if_first()
            return None
        if is_over and not status.fault:
            depth = 1 + (status.evaluations_per_step > _LONG_TRAJECTORY)
            if self._jumps_after_survey(fetched_window(ended), depth, can_start_over=True):
                return None
        if is_over or status.fault:
            self.start_sampling()

    def _up_to_a_check(self) -> Iterator[Step]:
        status, goal, backend, thin = (
            self.status,
            self.status.goal,
            self.backend,
            self.settings.thin,
        )
        chains, draws, end, length = self.run.chains, goal.wanted.draws, goal.next_check, None
        launch: Callable[[Chains, int, int], Running] = backend.launch_tuning
        if not backend.samples_in_tuning_blocks(chains):
            length = block_length(
                draws or goal.least, thin, backend.placement.sampling_rows(chains)
            )
            launch = backend.sampling_launcher(chains, length, (draws or goal.least) * thin)
            if length >= thin and not backend.uses_numpy:
                # It draws whole blocks, since all of a block's draws are copied to the host.
                end = min(end + (self.record.length - end) % (length // thin), draws or 2**62)
        self.record.kept.reserve(draws or end)
        expected = (draws or max(end, goal.expected)) * thin
        steps = 0 if status.is_halted else end * thin - self.record.tally.steps
        longest = None
        for block, tally in self._blocks(Phase.SAMPLE, steps, launch, length):
            longest = longest if longest and longest.steps > block.steps else block
            status.survey = status.survey.counting(backend, block).noting(
                backend, self.run.chains, block
            )
            self.record = self.record.add(self.run, block.rows, tally, thin)
            if self.settings.warmup == 0 and self.record.length == end and not status.fault:
                status.fault = find_changed_model(backend, block)
            yield Step(Phase.SAMPLE, tally, self.record.tally.steps, expected, goal.convergence)
            if status.is_halted:
                break
        self._judge(longest, is_short=self.record.length < end)

    def _judge(self, block: Block | None, is_short: bool) -> None:
        """Go on drawing, tune again, or end the run, given one of the latest blocks."""
        status, goal, record = self.status, self.status.goal, self.record
        is_whole, spent = record.length == goal.wanted.draws, self.backend.evaluations
        health = goal.health(record, is_last := status.is_halted or is_short or is_whole)
        if block and not status.fault:
            status.fault = find_mass_at_a_bound(
                self.backend, block, goal.wanted.ess or max(health.ess, 1)
            )
            is_last |= status.is_halted
        # Starting over takes at least as much again.
        can_start_over = 2 * spent < status.limit and not status.fault
        change = status.remedies.after(health, goal.least) if can_start_over else None
        has_diverged = record.tally.faults[Fault.ENERGY_ERROR] and can_start_over
        may_need_a_map = change or (has_diverged and not (status.transform or goal.checks))
        need = Need.CLEAR if change else Need.NONE
        if block and may_need_a_map and self._starts_over_with_a_map(block, need):
            return None
        # Chains that each stay in one region for the whole run are worth about one draw each.
        is_slow = health.growth > 2 or health.ess < 3 * record.chains
        depth = 2 if is_slow or change or lasting_problem(health) else 1
        would_end = health.converged and (is_last or goal.wanted.draws is None)
        is_due = change or depth > status.survey.depth or would_end
        if (
            block
            and is_due
            and not status.fault
            and self._jumps_after_survey(block, depth, can_start_over)
        ):
            return None
        if change:
            return self._start_over(*change)
        if is_whole:
            status.goal = goal._replace(stopped_by=f"{record.length} draws a chain")
        elif is_last:
            status.goal = goal._replace(stopped_by=f"max_evaluations={status.limit:.0f}")
        else:
            status.goal = goal.after(health, spent, status.limit)
        if stopped_by := status.goal.stopped_by:
            problems = (status.fault,) if status.fault else final_problems(health, stopped_by)
            if not (status.fault or any(problem.kind == "multimodal" for problem in problems)):
                problems += tuple(
                    filter(None, [status.survey.problem(health, status.jumps, bool(problems))])
                )
            status.problems = problems
            status.stage = "done"
            record.kept.release()

    def _starts_over_with_a_map(self, block: Block, need: Need | None = None) -> bool:
        """Look for the scales of a hierarchical model. If there are any, learn a map for them."""
        status, backend = self.status, self.backend
        chains = self.run.chains
        if status.survey.sketch or not status.searches.allow(
            chains.dimension, backend.evaluations, status.limit
        ):
            return False
        status.searches, transform = status.searches.after(
            functools.partial(backend.points_at, chains),
            chains,
            backend.get(some_draws, block),
            need,
        )
        if transform:
            status.transform, status.is_halving = transform, False
            status.survey = status.survey.through(transform)
            status.remedies = Remedies.of(self.model.source.kernel, self._position, self.settings)
            status.note(status.searches.event(transform, self._position))
            self.change_kernel()
            self.start_warm_up()
        return bool(transform)

    def _jumps_after_survey(self, block: Block, depth: int, can_start_over: bool) -> bool:
        """Hold a block against the record. If that finds a new region, start over with jumps."""
        status, earlier = self.status, self.status.survey.sketch
        with self.backend.within(status.limit):
            survey = self._survey(block, depth, can_start_over)
        status.survey = survey
        if survey.sketch is earlier:
            return False
        if can_start_over and (change := status.remedies.for_jumps(survey.sketch)):
            self._start_over(*change)
            return True
        if status.stage == "sampling":
            status.survey = survey.counting(self.backend, block)
        return False

    def _survey(self, block: Block, depth: int, can_start_over: bool) -> Survey:
        """Through the kernel's own map, if it has one and the run could jump in that space."""
        status, look = self.status, (self.backend, self.run.chains, block, depth)
        has_map = isinstance(self.run.chains.kernel, FittedMetropolis)
        if has_map and can_start_over and status.survey.seen and not status.survey.sketch:
            survey = survey_through_map(status.survey, *look)
            if not survey.sketch or status.remedies.for_jumps(survey.sketch):
                status.transform = survey.transform
                return survey
        return status.survey.after(*look)

    @property
    def _end_window(self) -> Callable[..., Any]:
        is_surveyed = self.status.survey.seen is not None and not self.status.jumps
        return _end_window_with_landmarks if is_surveyed else _end_window

    def _start_over(self, remedies: Remedies, event: str) -> None:
        self.status.note(event)
        self.status.remedies, chains = remedies, self.run.chains
        if remedies.last == "caution":
            kernel = self.backend.call(cautious, chains.kernel)
            self.run = self.run._replace(chains=chains._replace(kernel=kernel))
        elif remedies.last != "retuning":
            self.status.is_halving = remedies.last == "halving"
            self.status.jumps |= remedies.last == "jumps"
            self.change_kernel()
        self.start_warm_up()

    def _blocks(
        self, phase: Phase, steps: int, launch: Callable[..., Running], length: int | None = None
    ) -> Iterator[tuple[Block, Tally]]:
        """Make `steps` transitions, or as many as the budget allows, and look for faults."""
        status, backend = self.status, self.backend
        count, running = self._block_steps(steps, length), None
        while count > 0:
            ended, rows = (running or launch(self.run.chains, status.clock, count))()
            block, steps, running = Block(rows, count), steps - count, None
            status.clock += count
            # The next block runs while the host looks at this one, unless the budget is near.
            can_overlap = phase == Phase.SAMPLE and not self.model.functions
            if can_overlap and steps and self._affordable_steps() > 8 * count:
                count = self._block_steps(steps, length)
                running = launch(ended, status.clock, count)

            self.run, reading = read_block(backend, self.run._replace(chains=ended), block)
            tally = Tally().plus(reading.tally)
            backend.count(tally.evaluations * ended.size)
            status.evaluations_per_step = max(tally.evaluations / tally.steps, 1.0)
            if not status.fault:
                status.fault = find_fault(
                    backend, self.run, block, reading, phase, self._has_open_indices
                )
            yield block, tally
            count = count if running else self._block_steps(steps, length)

    def _block_steps(self, left: int, length: int | None) -> int:
        status, placement = self.status, self.backend.placement
        if length is None:
            brief = placement.brief_steps(status.evaluations_per_step)
            length = min(placement.tuning_rows(self.run.chains), brief)
        if not status.clock and (status.stage == "warmup" or status.limit < math.inf):
            length = min(length, _FIRST_BLOCK)
        return int(min(left, length, self._affordable_steps()))

    def _affordable_steps(self) -> float:
        per_step = self.status.evaluations_per_step * self.run.chains.size
        return (self.status.limit - self.backend.evaluations) / per_step

    def _seconds(self) -> float:
        return time.perf_counter() - self.backend.compile_seconds


def _end_window(run: Run, evaluate: Any) -> tuple[Run, Any, Reading, Landmarks | None]:
    following, moved = end_window(run, evaluate)
    return following, run.chains.sharding.place(moved), Reading.of(run), None


def _end_window_with_landmarks(run: Run, evaluate: Any) -> tuple[Run, Any, Reading, Landmarks]:
    following, moved, reading, _ = _end_window(run, evaluate)
    landmarks = Landmarks.of(window_block(run).inner(), following.chains.kernel.covariance)
    return following, moved, reading, run.chains.sharding.place(landmarks)


_start_with_streaks = functools.partial(start_sampling, follows_streaks=True)
