"""Run an experiment's chains at many rows of settings, in groups.

An accelerator takes as many chains at once as fit. A CPU takes groups that fit its cache, one to a
core. The grouping does not change the random numbers.
"""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from mcmcjax.core.machine import count_cores
from mcmcjax.core.precision import platform, working_precision
from mcmcjax.scaling import loop
from mcmcjax.scaling.experiment import Experiment
from mcmcjax.tracing.advice import explaining

BLOCKS = 32  # in a `Series`
SKETCH_WIDTH = 256
# Sums stay accurate in float32 for this many steps. The host adds blocks up in float64.
_LONGEST_BLOCK = 4096
# How many coordinates move in one operation.
_CPU_NUMBERS, _ACCELERATOR_NUMBERS = 2**12, 2**27
MOST_IN_A_GROUP = 512
_FIELDS_OF_THE_POSITION = {"position", "x", "layout", "log_density", "gradient"}


class Totals(NamedTuple):
    """Sums over transitions, with axes (row, chain). A population's are means over its walkers."""

    acceptance: Any
    moves: Any
    gradients: Any
    squared_jump: Any


class Series(NamedTuple):
    """Successive blocks of transitions, with axes (row, chain, block, ...).

    squares: the squared length of the centred observable's sketch at the end of each block.
    means: of that sketch over each block.
    """

    totals: Totals
    squares: np.ndarray
    means: np.ndarray


class Group:
    """Some of the chains, at every row of settings. `record` is room for a CPU to write in."""

    def __init__(
        self, model: loop.Model, rows: int, chains: Any, starts: Any, record: loop.Summary | None
    ) -> None:
        self.clock, self.room, self._model, self._rows = 0, record, model, rows
        self._chains = jax.device_put(chains)
        self._states = loop.initial_states(model, self._chains, starts)

    @property
    def positions(self) -> Any:
        """Flat, with axes (row, chain, ...)."""
        return self._model.layout.ravel(jax.device_get(self._states).position)[: self._rows]

    def burn_in(self, steps: int) -> None:
        """Let a variable such as a momentum settle, if the state has one that may start off."""
        state, kernel = self._states, self._model.kernel
        fields = getattr(state, "_fields", None) or getattr(state, "__dataclass_fields__", [None])
        if not (set(fields) <= _FIELDS_OF_THE_POSITION or hasattr(kernel, "equilibrated")):
            self.advance(steps)

    def advance(self, steps: int) -> Totals:
        """Make this many transitions."""
        return self.average(steps)[0]

    def average(self, steps: int) -> tuple[Totals, np.ndarray]:
        """`advance`, which also gives each chain's mean as in a `Series`."""
        totals: Any = 0.0
        means: Any = 0.0
        for length in np.diff([*range(0, steps, _LONGEST_BLOCK), steps]).tolist():
            series = self.record(length, blocks=1)
            totals = totals + np.sum(series.totals, -1)
            means = means + series.means[:, :, 0] * (length / steps)
        return Totals(*totals), means

    def record(self, gap: int, blocks: int = BLOCKS) -> Series:
        """Make some blocks of `gap` transitions."""
        given = self._model, self._chains, self._states
        if self.room is None:
            self._states, record = loop.advance_at_once(*given, np.uint32(self.clock), blocks, gap)
        else:
            counts = tuple(np.array([self.clock, self._rows, blocks, gap], np.uint32))
            self._states, record = loop.advance_in_turn(*given, self.room, counts)
            self.room = record
        self.clock += blocks * gap
        scalars, sums = (
            np.moveaxis(np.asarray(part)[:blocks, : self._rows], 0, 2).astype(float, order="C")
            for part in record
        )
        *totals, squares = np.moveaxis(scalars, -1, 0)
        return Series(Totals(*totals), squares, np.divide(sums, gap, out=sums))


def sweep[T](
    experiment: Experiment,
    rows: np.ndarray,
    seed: np.ndarray,
    work: Callable[[Group], T],
    chains: int | None = None,
    width: float = SKETCH_WIDTH,
) -> T:
    """What `work` makes of each group of chains, as arrays with axes (row, chain, ...).

    chains: run only the first groups, which hold at least this many.
    width: of the sketch. An observable that is no wider is recorded as it is.
    """
    ensemble, count, dtype = experiment.ensemble, experiment.chains, experiment.ensemble.dtype
    on_cpu, features, signs = platform() == "cpu", experiment.features, None
    size = _group_size(count, ensemble.starts[0].size, len(rows), on_cpu)
    if features > width:
        shape = math.ceil(features / width), int(width)
        signs = np.random.default_rng(seed).choice(np.array([-1, 1], dtype), shape)
    # A CPU skips the rows that pad the table, and so compiles only one program.
    room = max(len(rows), experiment.most_rows * on_cpu)
    padded = rows[np.arange(room) % len(rows)].astype(dtype)
    program, centre = experiment.observable.program, experiment.observable.mean.astype(dtype)
    fields = *experiment.traced, ensemble.layout, experiment.names, program, centre, signs
    with working_precision(dtype):
        model = jax.device_put(loop.Model(*fields, padded, seed))
    own = threading.local()

    def run_group(first: int) -> T:
        # The last group may wrap around, which keeps every group the same shape.
        numbers = np.arange(first, first + size, dtype=np.uint32)
        starts = ensemble.starts[numbers % count].astype(dtype)
        with explaining("The kernel or the log density"), working_precision(dtype):
            if on_cpu and not hasattr(own, "room"):
                parts = (
                    np.zeros((BLOCKS, room, size, n), dtype) for n in (5, int(min(features, width)))
                )
                own.room = jax.device_put(loop.Summary(*parts), may_alias=False)
            group = Group(model, len(rows), numbers, starts, getattr(own, "room", None))
            result = work(group)
            own.room = group.room
            return result

    with ThreadPoolExecutor(count_cores() if on_cpu else 1) as pool:
        groups = list(pool.map(run_group, range(0, min(chains or count, count), size)))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[:, :count], *groups)


def compile_ahead(experiment: Experiment) -> None:
    """Make one step, for the sake of its program. An accelerator's depends on the run's length."""
    if platform() == "cpu":
        row = np.array([[setting.start for setting in experiment.settings]])
        sweep(experiment, row, experiment.seeds[0], lambda group: group.advance(1), chains=1)


def _group_size(chains: int, numbers: int, rows: int, on_cpu: bool) -> int:
    """The chains in each of some nearly equal groups."""
    if on_cpu:
        # Several groups keep every core busy, and let a pilot run just one of them.
        room = min(_CPU_NUMBERS // numbers, max(chains // 8, 32), MOST_IN_A_GROUP)
    else:
        room = _ACCELERATOR_NUMBERS // (rows * (3 * numbers + BLOCKS * min(numbers, SKETCH_WIDTH)))
    return math.ceil(chains / math.ceil(chains / max(room, 1)))
