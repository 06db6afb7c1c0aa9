"""The warm-up of `sample`: the adapters of `mj.warmup`, run until they settle, and watched."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from mcmcjax.adaptation.schedule import burn_in_steps, fixed_schedule, window_rows
from mcmcjax.adaptation.window import Phase, Window
from mcmcjax.core.arrays import cast_floats
from mcmcjax.sampling.burn_in import BurnIn
from mcmcjax.sampling.chains import Chains
from mcmcjax.sampling.faults import find_fault
from mcmcjax.sampling.problems import Problem
from mcmcjax.sampling.progress import Progress
from mcmcjax.sampling.round_off import find_round_off
from mcmcjax.sampling.stretch import Tally, concatenate

LONGEST_BURN_IN = 3000  # in units of the kernel's memory
MOST_TUNING_WINDOWS = 5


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


class _Stop(Exception):
    """The warm-up cannot go on: the budget is spent, or the density has a `Problem`."""

    def __init__(self, problem: Problem | None) -> None:
        self.problem = problem


class WarmUp:
    """Tunes the kernel of some chains, as often as it is asked to, and remembers how it went."""

    def __init__(self, chains: Chains, superchains: Any, rng: np.random.Generator) -> None:
        self.chains, self.superchains, self.rng = chains, superchains, rng
        self._history: list[tuple[str, int, float, float, float]] = []
        self._events: list[str] = []

    def run(
        self, steps: int | None, limit: float, progress: Progress, thoroughness: int
    ) -> Problem | None:
        """Warm up for `steps` transitions or until tuned, within `limit` evaluations."""
        stages = _Stages(self, limit, progress)
        problem = None
        try:
            if steps is None:
                stages.burn_in()
                stages.tune(thoroughness)
            else:
                stages.follow_schedule(steps)
        except _Stop as stop:
            problem = stop.problem
        self.chains.begin(Phase.SAMPLE)
        return problem

    def note(self, event: str) -> None:
        self._events.append(f"After {int(self.chains.carry.clock)} transitions: {event}")

    def log(self, phase: Phase, steps: int, acceptance: float) -> None:
        settings = (
            getattr(self.chains.kernel, n, None) for n in ("step_size", "trajectory_length")
        )
        step_size, length = (math.nan if v is None else float(np.mean(v)) for v in settings)
        self._history.append((phase.name.lower(), steps, step_size, length, acceptance))

    def report(self) -> Tuning:
        columns = zip(*self._history, strict=True) if self._history else [()] * 5
        return Tuning(*map(np.array, columns), events=tuple(self._events))


class _Stages:
    """One pass through the phases of the warm-up."""

    def __init__(self, warm_up: WarmUp, limit: float, progress: Progress) -> None:
        self._warm_up, self._chains = warm_up, warm_up.chains
        self._limit, self._progress = limit, progress
        self._burn_in = BurnIn(warm_up.chains, warm_up.superchains, warm_up.rng, warm_up.note)

    def burn_in(self) -> None:
        chains, burn_in = self._chains, self._burn_in
        while burn_in.elapsed < LONGEST_BURN_IN * chains.memory:
            self._window(Phase.BURN_IN, burn_in_steps(burn_in.elapsed, chains.memory))
            if burn_in.is_over and chains.carry.adapter.settled():
                break

    def tune(self, thoroughness: int) -> None:
        chains = self._chains
        # Few chains need longer windows to see as many independent points.
        unit = thoroughness * chains.memory * max(16, 256 / chains.count)
        for doubling in range(MOST_TUNING_WINDOWS - thoroughness.bit_length() + 1):
            window = self._window(Phase.TUNE, math.ceil(unit * 2**doubling))
            if doubling == 0:
                _stop_for(find_round_off(chains, window))
            elif chains.carry.adapter.settled():
                break
        self._window(Phase.SETTLE, math.ceil(max(unit / 2, 20, 600 / chains.count)))

    def follow_schedule(self, steps: int) -> None:
        for stage in fixed_schedule(steps, self._chains.memory):
            window = self._window(*stage)
        _stop_for(find_round_off(self._chains, window))

    def _window(self, phase: Phase, steps: int) -> Window:
        chains = self._chains
        chains.begin(phase)
        stride = math.ceil(steps / window_rows(chains.count))
        rows, tally = [], Tally.none(chains.count)
        for stretch in chains.blocks(steps, stride, self._limit):
            self._progress.advance(phase, stretch.tally)
            _stop_for(find_fault(chains, stretch, phase))
            rows.append(jax.tree.map(np.ascontiguousarray, (stretch.states, stretch.infos)))
            tally = tally.plus(stretch.tally)
        if tally.steps < steps:
            self._warm_up.note("the warm-up ran out of its share of max_evaluations.")
            raise _Stop(None)
        self._warm_up.log(phase, steps, tally.acceptance.mean() / steps)

        states, infos = cast_floats(concatenate(rows, axis=0), float)
        filled = np.ones(len(infos.acceptance_rate))
        window = Window.of(states, infos, filled, phase, min(stride / chains.memory, 1.0))
        if phase < Phase.SETTLE:
            chains.refit(window)
        if phase == Phase.BURN_IN:
            self._burn_in.observe(window, steps)
        return window


def _stop_for(problem: Problem | None) -> None:
    if problem is not None:
        raise _Stop(problem)
