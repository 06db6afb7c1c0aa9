"""The host's loop over a batch: the members move together, and each decides for itself."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mcmcjax.adaptation.window import Phase
from mcmcjax.api.batch.member import Member
from mcmcjax.api.batch.screen import screen
from mcmcjax.api.describe import listing
from mcmcjax.api.executor import Executor
from mcmcjax.api.model import Model
from mcmcjax.core import precision
from mcmcjax.core.arrays import PyTree, count_values, take
from mcmcjax.core.kernel import Fault
from mcmcjax.core.machine import working_memory
from mcmcjax.engine import batch
from mcmcjax.engine.evidence import Block
from mcmcjax.engine.run import Run

# A CPU gains nothing from more members at once, nor from a batch with more numbers to compute.
_CPU_WIDTH, _CPU_WORK = 16, 1 << 21
_ACCELERATOR_WIDTH = 1024
_LEAST_POINTS, _POINTS_PER_COORDINATE, _MOST_POINTS = 512, 32, 4096  # that a window keeps
_VALUES_PER_FETCH, _POINTS_PER_CALL = 1 << 23, 32
# A member leaves if it takes longer than this to burn in, or needs many times the usual work.
_LONGEST_BURN_IN, _CHEAP, _COSTLY = 300, 2000, 4
_FARTHEST = 1e12


def batch_width(model: Model, chains: int, count: int, device: Any) -> int:
    """How many of `count` members to move at once. It is zero if one fills the device."""
    work = max(chains, _POINTS_PER_CALL) * model.work
    if precision.platform() == "cpu":
        return min(_CPU_WORK // work, _CPU_WIDTH)
    window = 4 * _MOST_POINTS * count_values(model.source.position)
    most = min(
        working_memory(device) // model.dtype.itemsize // (work + window), _ACCELERATOR_WIDTH
    )
    return most and math.ceil(count / math.ceil(count / most))


class Batch:
    """Up to `width` members of one form. Any that it does not finish can go on alone.

    A place that no member needs holds a copy of another member, so one program serves throughout,
    and a member's draws do not depend on the others.
    """

    def __init__(self, members: Sequence[Member], width: int, executor: Executor) -> None:
        self._members, self._width, self._executor = list(members), width, executor
        chains, backend = members[0].run.chains, members[0].backend
        points = max(_LEAST_POINTS, _POINTS_PER_COORDINATE * chains.dimension)
        points = min(points * max(chains.kernel.memory(chains.dimension), 1), _MOST_POINTS)
        self._length = max(int(points // chains.size), 4)
        self._rows = jax.tree.map(
            lambda v: np.zeros((width, self._length, *v.shape[1:]), v.dtype),
            backend.blank_rows(chains),
        )
        self._seated: Sequence[Member] = ()

    def steps(self) -> Iterator[None]:
        """Warm up and draw, pausing after every block."""
        for stage, blocks in ("warmup", self._warm_up()), ("sampling", self._draw()):
            start, compiling = time.perf_counter(), self._executor.compile_seconds
            yield from blocks
            compiling = self._executor.compile_seconds - compiling
            seconds = time.perf_counter() - start - compiling
            for member in self._members:
                member.backend.compile_seconds += compiling / len(self._members)
                member.status.charge(stage, seconds / len(self._members))
        for member in self._members:
            member.is_plain = False

    def _warm_up(self) -> Iterator[None]:
        members = self._members
        runs = self._stacked([batch.with_rows(member.run, None) for member in members])
        spent = np.zeros(len(members))  # evaluations of one chain
        windows: dict[Member, list[Any]] = {member: [] for member in members}
        self._seat(members)
        self._executor.prepare(batch.end_windows, batch.with_rows(runs, self._rows), self._targets)
        while members:
            chains, schedule, count = runs.chains, runs.warm_up.schedule, len(members)
            left, acceptance, faults = schedule.length, 0.0, 0
            while left.any():
                # The short block comes first, so that the rows end up with the last transitions.
                steps = np.minimum(left, (left - 1) % self._length + 1)
                chains, tally = self._advance(chains, steps)
                left, acceptance = left - steps, acceptance + tally.acceptance
                spent, faults = spent + tally.evaluations[:count], faults + tally.faults
                yield
            ended = batch.with_rows(runs._replace(chains=chains), self._rows)
            runs, moved, landmarks, kernel = jax.device_get(
                (*self._executor.call(batch.end_windows, ended, self._targets), chains.kernel)
            )
            is_sound = _is_sound(runs, faults)[:count]
            is_sound &= spent < max(_CHEAP, _COSTLY * np.median(spent))
            is_over = runs.warm_up.schedule.phase[:count] == Phase.SAMPLE
            lengths = getattr(kernel, "trajectory_length", None)
            for i, member in enumerate(members):
                length, size = int(schedule.length[i]), member.run.chains.size
                tuning = kernel.step_size[i], np.nan if lengths is None else lengths[i]
                figures = map(float, (*tuning, acceptance[i] / length))
                row = Phase(schedule.phase[i]).name.lower(), length, *figures
                windows[member].append((row, moved[i], take(landmarks, i)))
                is_sound[i] &= member.backend.evaluations + spent[i] * size < member.status.limit
                if is_over[i] or not is_sound[i]:
                    member.backend.evaluations += int(spent[i]) * size
                if is_over[i] and is_sound[i]:
                    _note_windows(member, windows[member])
                    member.start_tuned(take(runs.chains, i))
            if len(staying := np.flatnonzero(is_sound & ~is_over)) < count:
                members, spent = [members[i] for i in staying], spent[staying]
                runs = take(runs, np.resize(staying, self._width * bool(members)))
                self._seat(members)

    def _draw(self) -> Iterator[None]:
        most = self._length * max(_VALUES_PER_FETCH // count_values(self._rows), 1)
        members = self._members
        while members := [member for member in members if member.steps_to_a_check]:
            rates = np.array([member.status.evaluations_per_step for member in members])
            members = [
                m for m, rate in zip(members, rates) if rate <= max(16, _COSTLY * np.median(rates))
            ]
            self._seat(members)
            chains, parts = self._stacked([member.run.chains for member in members]), []
            counts = np.resize([min(m.steps_to_a_check, most) for m in members], self._width)
            for done in range(0, counts.max(), self._length):
                chains, _ = self._advance(chains, np.clip(counts - done, 0, self._length))
                parts.append(jax.tree.map(np.array, self._rows))
                yield
            chains = jax.device_get(chains)
            rows = jax.tree.map(lambda *leaves: np.concatenate(leaves, 1), *parts)
            blocks = {
                member: Block(take(rows, np.s_[i, : counts[i]]), int(counts[i]))
                for i, member in enumerate(members)
            }
            for i, member in enumerate(members):
                member.take(take(chains, i), blocks[member])
            due = [member for member in members if member.is_due]
            if plain := [m for m in due if m.is_plain and m.status.survey.seen]:
                screen(plain, [blocks[m] for m in plain], self._slopes_of(plain, chains))
            for member in due:
                member.judge(blocks[member])
                yield

    def _advance(self, chains: Any, steps: np.ndarray) -> tuple[Any, Any]:
        arguments = chains, self._targets, self._rows, steps.astype(np.int32)
        advance = self._executor.compiled(batch.transitions, *arguments)
        chains, self._rows, tally = advance(*arguments)
        return chains, jax.device_get(tally)

    def _slopes_of(self, members: list[Member], chains: Any) -> Any:
        seats = np.array([self._seated.index(member) for member in members])

        def slopes(owners: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            counts = np.bincount(owners, minlength=len(members))
            for member, count in zip(members, counts.tolist(), strict=True):
                member.backend.evaluations += count
            # The points come in order of their members.
            page, place = divmod(
                np.arange(len(x)) - (counts.cumsum() - counts)[owners], _POINTS_PER_CALL
            )
            pages = np.zeros((page.max() + 1, self._width, _POINTS_PER_CALL, x.shape[1]))
            pages[index := (page, seats[owners], place)] = x
            results = [
                self._executor.call(batch.slopes, chains, self._targets, each, often=True)
                for each in pages
            ]
            values, gradients = map(np.array, zip(*results, strict=True))
            return values[index], gradients[index]

        return slopes

    def _seat(self, members: Sequence[Member]) -> None:
        if members and members != self._seated:
            targets = self._stacked([member.model.traced for member in members])
            self._seated, self._targets = members, jax.device_put(targets)

    def _stacked(self, trees: Sequence[PyTree]) -> Any:
        index = np.arange(self._width) % len(trees)
        return jax.tree.map(lambda *leaves: np.array(leaves)[index], *trees)


def _is_sound(runs: Run, faults: Any) -> np.ndarray:
    """Which warm-ups show nothing that only a lone run can explain or cure."""
    assert runs.warm_up is not None
    schedule = runs.warm_up.schedule
    has_fault = faults[:, [Fault.INFINITE_DENSITY, Fault.NAN_PROPOSAL]].any(1)
    is_late = schedule.is_burning_in & (schedule.total == 0) & (schedule.elapsed > _LONGEST_BURN_IN)
    return np.asarray(~has_fault & ~is_late & (abs(runs.chains.states.x) < _FARTHEST).all((1, 2)))


def _note_windows(member: Member, windows: list[Any]) -> None:
    status = member.status
    for row, moved, landmarks in windows:
        status.windows += (row,)
        status.clock += row[1]
        status.survey = status.survey.with_landmarks(landmarks)
        if which := listing(np.flatnonzero(moved).tolist()):
            status.note(f"moved chains {which} out of regions of negligible mass.")
