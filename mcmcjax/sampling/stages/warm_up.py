"""The warm-up of `sample`: the adapters of `mj.warmup`, run until they settle, and watched."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from mcmcjax.adaptation.frequency import with_leapfrog
from mcmcjax.adaptation.schedule import Stage, burn_in_steps, fixed_schedule, window_rows
from mcmcjax.adaptation.window import Phase, Window
from mcmcjax.core.arrays import count_values, is_continuous, rebuild
from mcmcjax.core.resumable import Resumable
from mcmcjax.kernels.harmonic import HarmonicHMC
from mcmcjax.sampling.checks.faults import find_fault
from mcmcjax.sampling.checks.round_off import find_round_off
from mcmcjax.sampling.checks.tails import has_heavy_tail
from mcmcjax.sampling.motion.chains import Chains
from mcmcjax.sampling.motion.stretch import Tally
from mcmcjax.sampling.problems import Problem
from mcmcjax.sampling.progress import Step
from mcmcjax.sampling.stages.burn_in import BurnIn

LONGEST_BURN_IN = 3000  # in units of the kernel's memory
MOST_TUNING_WINDOWS = 5
_FEW_STEPS = 3  # with more, the two integrators follow much the same path


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The course of the warm-up, with one entry for each window, pooled over chains.

    `events` says, in words, where chains were moved and where the kernel was changed.
    """

    phase: np.ndarray
    transitions: np.ndarray
    step_size: np.ndarray
    trajectory_length: np.ndarray
    acceptance_rate: np.ndarray
    events: tuple[str, ...]


class WarmUp(Resumable):
    """Tunes the kernel of some chains, window by window, as often as it is asked to."""

    saved = (
        *("problem", "has_heavy_tail", "_burn_in", "_history", "_events"),
        *("_steps", "_limit", "_thoroughness", "_windows", "_stage", "_rows", "_tally"),
    )

    def __init__(self, chains: Chains, superchains: Any, rng: np.random.Generator) -> None:
        self._chains, self._rng = chains, rng
        self.has_heavy_tail = False
        self._burn_in = BurnIn(chains, superchains, rng, self.note)
        self._history: tuple[tuple[str, int, float, float, float], ...] = ()
        self._events: tuple[str, ...] = ()
        self._tally = Tally.none(chains.count)
        self.plan(0, math.inf, 1)

    @property
    def is_under_way(self) -> bool:
        return self._stage is not None

    def plan(self, steps: int | None, limit: float, thoroughness: int) -> None:
        """Prepare to warm up for `steps` transitions or until tuned, within `limit` evaluations."""
        self._steps, self._limit, self._thoroughness = steps, limit, thoroughness
        self.problem: Problem | None = None
        self._windows = 0  # so far: of a fixed schedule, or else of the phase TUNE
        self._burn_in.reset()
        self._open(self._next_stage(None))

    def advance(self) -> Iterator[Step]:
        """Run what is left of the plan, block by block. A fault of the density ends it."""
        chains = self._chains
        while self._stage is not None:
            phase, steps = Phase(self._stage.phase), self._stage.steps
            stride = math.ceil(steps / window_rows(chains.count, count_values(chains.states)))
            for stretch in chains.blocks(self._tally.steps, steps, stride, self._limit):
                self.problem = find_fault(chains, stretch, phase)
                if self.problem:
                    break
                kept = jax.tree.leaves((stretch.states, stretch.infos))
                self._rows += ([np.array(leaf) for leaf in kept],)
                self._tally = self._tally.plus(stretch.tally)
                yield Step(phase, stretch.tally, self._elapsed, self._steps)
            if self._tally.steps == steps:
                self._open(self._close(phase, stride))
            else:
                if not self.problem:
                    self.note("the warm-up ran out of its share of max_evaluations.")
                self._open(None)

    def note(self, event: str) -> None:
        self._events += (f"After {int(self._chains.carry.clock)} transitions: {event}",)

    def report(self) -> Tuning:
        columns = zip(*self._history, strict=True) if self._history else [()] * 5
        phase, transitions, step_size, length, acceptance = map(np.array, columns)
        return Tuning(phase, transitions, step_size, length, acceptance, self._events)

    @property
    def _elapsed(self) -> int:
        """The transitions so far of a fixed schedule."""
        done = self._history[len(self._history) - self._windows :]
        return sum(steps for _, steps, *_ in done) + self._tally.steps

    def _open(self, stage: Stage | None) -> None:
        self._stage, self._tally = stage, Tally.none(self._chains.count)
        self._rows: tuple[list[np.ndarray], ...] = ()
        if self._steps != 0:
            self._chains.begin(Phase.SAMPLE if stage is None else stage.phase)

    def _close(self, phase: Phase, stride: int) -> Stage | None:
        """Learn from the window that has just ended, and choose the next."""
        chains, steps = self._chains, self._tally.steps
        self._log(phase, steps)
        states, infos = rebuild(
            chains.blank_rows,
            (
                np.concatenate(parts, dtype=float if is_continuous(parts[0]) else None)
                for parts in zip(*self._rows, strict=True)
            ),
        )
        self._rows, filled = (), np.ones(len(infos.acceptance_rate))
        window = Window.of(states, infos, filled, phase, min(stride / chains.memory, 1.0))
        if phase < Phase.SETTLE:
            chains.refit(window)
        if phase == Phase.TUNE:
            self._look_at_tails(window)
        if phase == Phase.BURN_IN:
            self._burn_in.observe(window, steps)
        self._windows += phase == Phase.TUNE or self._steps is not None

        stage = self._next_stage(phase)
        if stage is None if self._steps else (phase, self._windows) == (Phase.TUNE, 1):
            self.problem = find_round_off(chains, window)
        return None if self.problem else stage

    def _look_at_tails(self, window: Window) -> None:
        """The leapfrog overshoots, and so finds a heavy tail several times as often."""
        chains = self._chains
        may_miss = (
            type(chains.kernel) is HarmonicHMC
            and not self.has_heavy_tail
            and chains.evaluations_per_step < _FEW_STEPS
        )
        if may_miss and has_heavy_tail(chains, window, self._rng):
            self.has_heavy_tail = True
            chains.change_adapter(with_leapfrog(chains.carry.adapter))

    def _next_stage(self, last: Phase | None) -> Stage | None:
        chains, burn_in, memory = self._chains, self._burn_in, self._chains.memory
        if self._steps is not None:
            return next(iter(fixed_schedule(self._steps, memory)[self._windows :]), None)
        if last == Phase.SETTLE:
            return None
        # The longer the next window would be, the more it must have to gain.
        tolerance = 2 ** max(self._windows - 2, 0)
        is_settled = last is not None and chains.carry.adapter.settled(tolerance)
        if last == Phase.TUNE and is_settled and chains.carry.adapter.is_ideal():
            return None
        is_burnt_in = (
            burn_in.is_over and is_settled
        ) or burn_in.elapsed >= LONGEST_BURN_IN * memory
        if last != Phase.TUNE and not is_burnt_in:
            return Stage(Phase.BURN_IN, burn_in_steps(burn_in.elapsed, memory))

        # Few chains need longer windows to see as many independent points.
        unit = self._thoroughness * memory * max(16, 256 / chains.count)
        most = MOST_TUNING_WINDOWS - self._thoroughness.bit_length() + 1
        if self._windows < (2 if is_settled else most):
            return Stage(Phase.TUNE, math.ceil(unit * 2**self._windows))
        return Stage(Phase.SETTLE, math.ceil(max(unit / 2, 20, 600 / chains.count)))

    def _log(self, phase: Phase, steps: int) -> None:
        kernel = self._chains.kernel
        settings = (getattr(kernel, name, None) for name in ("step_size", "trajectory_length"))
        step_size, length = (math.nan if v is None else float(np.mean(v)) for v in settings)
        acceptance = float(self._tally.acceptance.mean() / steps)
        self._history += ((phase.name.lower(), steps, step_size, length, acceptance),)
