"""The host's loop over a batch: the members move together, and each stops for itself."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from mcmcjax.api.batch.member import Course, Member
from mcmcjax.api.batch.peaks import Normals, find_peaks
from mcmcjax.api.batch.programs import MOST_ROWS, Programs
from mcmcjax.api.batch.screen import is_doubtful, leads_elsewhere
from mcmcjax.api.batch.tuning import cautious, first_kernels, retuned
from mcmcjax.api.checks.symptoms import final_problems
from mcmcjax.api.fit import Cost, Fit
from mcmcjax.api.goal import Goal
from mcmcjax.api.problems import Problem
from mcmcjax.api.record import Record
from mcmcjax.api.starts import RADIUS
from mcmcjax.core.arrays import select, take
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Fault
from mcmcjax.core.preconditioner import Dense
from mcmcjax.engine.batch import ROWS
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block, Tally
from mcmcjax.engine.run import absorb

LEAST_WARM_UP, _MOST_WARM_UP = 2 * ROWS, 8 * ROWS
_MOST_STEPS = 32  # of a trajectory
_SLOW = 10  # times the length that a well-tuned kernel would need
_LATER_CHECK = 1.25  # since a check costs as much as the draws before it
_NEAR_A_BOUND = 0.5
_DIVERGENCES = 2  # which `sample` allows in a run of any length
_CAUTION = "halved the step size, for divergences."


class Batch:
    """Finishes the members that have one peak and give no cause for doubt, and drops the others.

    What a member draws does not depend on which others are beside it.
    """

    def __init__(
        self, members: Sequence[Member], programs: Programs, stops: Callable[[], bool]
    ) -> None:
        self._members, self._programs, self._stops = members, programs, stops
        self._settings = members[0].settings
        self._is_in = np.ones(len(members), bool)
        self._windows: list[tuple[Any, ...]] = [()] * len(members)
        self._events: list[tuple[str, ...]] = [()] * len(members)
        self._goal: Any = None  # the same for all, once there is a record to size it by
        self._records: dict[int, Record] = {}  # of those that are drawing
        self._due: dict[int, int] = {}  # their lengths at the next check
        self._finished: dict[int, tuple[Record, tuple[Problem, ...]]] = {}

    def run(self) -> dict[int, Fit]:
        """The fits, by their members' places."""
        programs, start, fits = self._programs, time.perf_counter(), {}
        chains, normals = self._warm_up(*self._start())
        tuned = time.perf_counter() - programs.compile_seconds
        self._draw(chains, normals)
        ended = time.perf_counter() - programs.compile_seconds
        seconds = (
            np.array([programs.compile_seconds, tuned - start, ended - tuned]) / programs.count
        )
        for i, (record, problems) in self._finished.items():
            before = int(programs.evaluations[i]) - record.evaluations
            cost = Cost(before, record.evaluations, *seconds.tolist())
            course = Course(self._windows[i], self._events[i])
            fits[i] = self._members[i].fit(record, problems, course, cost)
        return fits

    def _start(self) -> tuple[Chains, Normals]:
        """Chains at draws from the normal at each member's peak."""
        programs, layout = self._programs, self._programs.layout
        x = np.array([layout.ravel(member.starts.positions) for member in self._members])
        count, _, size = x.shape
        seeds = np.array([rng.integers(2**32, size=2, dtype=np.uint32) for rng in programs.rngs])
        blank = Point(x, x[..., 0], x, layout)
        chains = Chains(seeds, first_kernels(count, size), blank, clock=np.zeros(count, np.uint32))
        programs.prepare(chains)

        z = np.array([rng.standard_normal(x.shape[1:]) for rng in programs.rngs])
        if self._members[0].starts.disperse:
            offsets = np.array([rng.uniform(-RADIUS, RADIUS, z.shape[1:]) for rng in programs.rngs])
            x = np.concatenate([x[:, :1], x + offsets], 1)
        normals, is_single = find_peaks(programs, x)
        states = programs.points(np.arange(count), normals.forward(z))
        self._is_in = is_single & np.isfinite(states.log_density).all(1)
        kernels = chains.kernel.with_arrays(covariance=Dense(normals.factors))
        return chains._replace(kernel=kernels, states=states), normals

    def _warm_up(self, chains: Chains, normals: Normals) -> tuple[Chains, Normals]:
        total, done, is_tuning = self._settings.warmup, 0, self._is_in.copy()
        while is_tuning.any() and not self._stops():
            # A given total has its odd transitions in the first window.
            steps = ((total or ROWS) - done - 1) % ROWS + 1
            chains, rows = self._programs.advance(chains, steps * is_tuning)
            old, rates, done = chains.kernel, rows.infos.acceptance_rate[:, :steps], done + steps
            for i in np.flatnonzero(is_tuning):
                figures = old.step_size[i], old.trajectory_length[i], rates[i].mean()
                self._windows[i] += (("tune", steps, *map(float, figures)),)
            self._is_in &= ~(rows.infos.fault == Fault.INFINITE_DENSITY).any((1, 2))
            if steps == ROWS:
                new, is_settled = retuned(old, rows)
                chains = chains._replace(kernel=select(is_tuning, new, old))
                normals = select(
                    is_tuning, Normals(rows.states.x.mean((1, 2)), new.covariance.factor), normals
                )
                self._is_in &= (
                    chains.kernel.trajectory_length < _MOST_STEPS * chains.kernel.step_size
                )
                is_tuning &= ~(is_settled & (total is None) & (done >= LEAST_WARM_UP))
            is_tuning &= self._is_in & (done < (total or _MOST_WARM_UP))
        return chains, normals

    def _draw(self, chains: Chains, normals: Normals) -> None:
        """Draw until every member has finished or is dropped."""
        programs, records, thin = self._programs, self._records, self._settings.thin
        self._blank = take(programs.advance(chains, np.zeros(programs.count, int))[1], np.s_[0, :0])
        for i in np.flatnonzero(self._is_in).tolist():
            self._start_sampling(i, take(chains, i))
        while records and not self._stops():
            steps = np.zeros(programs.count, int)
            for i, record in records.items():
                steps[i] = min(self._due[i] * thin - record.tally.steps, MOST_ROWS)
            chains, rows = self._advance(chains, steps)
            for i in leads_elsewhere(programs, normals, rows, steps):
                del records[i]
            for i in sorted(records, key=self._due.__getitem__):
                self._take(i, take(chains, i), Block(take(rows, np.s_[i, : steps[i]]), steps[i]))
            is_new = np.isin(
                np.arange(programs.count), [i for i in records if not records[i].tally.steps]
            )
            chains = chains._replace(kernel=select(is_new, cautious(chains.kernel), chains.kernel))

    def _start_sampling(self, member: int, chains: Chains) -> None:
        record = self._records[member] = self._members[member].empty_record(chains, self._blank)
        self._goal = self._goal or Goal.of(self._settings.length, record, self._settings.thin)
        self._due[member] = self._goal.wanted.draws or _at_a_check(self._goal.least)

    def _take(self, member: int, chains: Chains, block: Block) -> None:
        """Keep a member's block. It then goes on, starts over with caution, ends or is dropped."""
        record, settings = self._records.pop(member), self._settings
        is_spent = self._programs.evaluations[member] > (
            settings.length.max_evaluations or math.inf
        )
        if is_spent or (not record.tally.steps and self._is_doubtful(member, chains, block.rows)):
            return
        run, tally = absorb(record.run._replace(chains=chains), block)
        record.kept.reserve(self._due[member])
        record = record.add(run, block.rows, Tally().plus(tally), settings.thin)
        if record.tally.faults[Fault.ENERGY_ERROR] > _DIVERGENCES:
            if not self._events[member]:
                self._events[member] = (f"After {chains.clock} transitions: {_CAUTION}",)
                self._start_sampling(member, chains)
            return
        if record.length == self._due[member]:
            self._due[member], problems = _verdict(self._goal, record)
            if record.length == self._due[member]:
                self._finished[member] = record, problems
        if record.length < self._due[member]:
            self._records[member] = record

    def _advance(self, chains: Chains, steps: np.ndarray) -> tuple[Chains, Rows]:
        parts = []
        for done in range(0, steps.max(), ROWS):
            chains, rows = self._programs.advance(chains, np.clip(steps - done, 0, ROWS))
            parts.append(rows)
        return chains, jax.tree.map(lambda *leaves: np.concatenate(leaves, 1), *parts)

    def _is_doubtful(self, member: int, chains: Chains, rows: Rows) -> bool:
        target, may_map = self._members[member].model.target, self._settings.reparameterize
        parameters = target.parameters(rows.states.position)
        if any((own.nearness(u) > _NEAR_A_BOUND).any() for _, own, u in parameters):
            return True
        return is_doubtful(self._programs, member, chains.kernel.covariance, rows, may_map)


def _verdict(goal: Goal, record: Record) -> tuple[int, tuple[Problem, ...]]:
    """The draws a chain at the next check, or those so far and their problems if the run ends.

    The count is zero for draws that show trouble, which only a run of its own can explain or cure.
    """
    health = goal.health(record, is_last=True)
    problems = final_problems(health, f"{record.length} draws a chain")
    if (
        np.delete(record.tally.faults, [Fault.NONE, Fault.ENERGY_ERROR]).any()
        or any(problem.kind != "not_converged" for problem in problems)
        or not record.length * health.growth < max(_SLOW * goal.least, record.length)
    ):
        return 0, ()
    growth = health.growth_for_sd if health.converged and goal.wanted.ess else health.growth
    if goal.wanted.draws or growth < 1:
        return record.length, problems
    return _at_a_check(record.length * min(growth, 1.5)), ()


def _at_a_check(length: float) -> int:
    """A little more, and one of few lengths, since the ranks' normal scores are kept by length."""
    return 2 * ROWS * math.ceil(_LATER_CHECK * length / (2 * ROWS))
