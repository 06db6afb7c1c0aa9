"""The model's compiled programs as `sample` runs them: blocks of transitions, and evaluations."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.api.executor import Executor
from mcmcjax.api.host_noise import MOST_COORDINATES, host_noise
from mcmcjax.api.model import Model
from mcmcjax.api.placement import Placement
from mcmcjax.api.slices import Slices
from mcmcjax.core.arrays import (
    PyTree,
    cast_floats,
    count_chains,
    count_values,
    is_continuous,
    select,
    take,
)
from mcmcjax.core.euclidean import MappedPoint, Point, inner_states
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.transform import Transform
from mcmcjax.engine import blocks
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.chains import Chains, evaluator, initial_states
from mcmcjax.engine.run import Run, with_adapter
from mcmcjax.kernels.reparameterized import Reparameterized
from mcmcjax.tracing.threads import in_thread, serving

type Running = Callable[[], tuple[Chains, Rows]]  # a block under way, which a call waits for

# From this many numbers in the states, a second program for sampling is worth compiling.
_SAMPLING_BLOCKS_FROM = 1 << 18
_EVALUATIONS_WORTH_FUSING = 2000  # of one chain


class Backend(Executor):
    """A model on its devices, with a count of the `evaluations` so far."""

    def __init__(
        self, model: Model, kernel: Kernel, positions: PyTree, devices: Sequence[Any], tunes: bool
    ) -> None:
        self.placement = placement = Placement.of(model, kernel, positions, devices)
        super().__init__(devices, placement.uses_numpy)
        self.model, self.evaluations, self._tunes = model, model.probed, tunes
        self.first_kernel = cast_floats(kernel.with_static_loops(False), model.dtype)
        self._slices, self._place = placement.slices, placement.sharding.place
        traced = model.traced.replace(at_once=placement.at_once), model.recorded
        self.target, self.recorded = self._put(traced)
        self._limit = math.inf
        self.restart_count()
        self._blanks: dict[Any, Rows] = {}
        self._spent_rows: dict[Any, list[Rows]] = {}  # for the next tuning block to overwrite

    def count(self, evaluations: int) -> None:
        """Add some evaluations. Of a Python function, those that really took place are known."""
        earlier = self._points
        self.restart_count()
        self.evaluations += self._points - earlier if self.model.functions else evaluations

    def restart_count(self) -> None:
        """Leave out the calls that were made since the last count, as by another run."""
        self._points = max((function.points for function in self.model.functions), default=0)

    @contextlib.contextmanager
    def within(self, limit: float) -> Iterator[None]:
        """Past so many evaluations, `evaluate` finds no density behind a Python function."""
        self._limit = limit
        try:
            yield
        finally:
            self._limit = math.inf

    def adopt(self, run: Run) -> Run:
        """A run of NumPy arrays, where the engine expects it."""
        if self.uses_numpy:
            return run
        return self._put(run) if len(self.devices) == 1 else run.placed()

    def evaluator(self, chains: Chains) -> Callable[[PyTree], Any]:
        """A function from a few positions to their states, for use inside `call`."""
        if self.uses_numpy:
            return functools.partial(self.evaluate, chains)
        return evaluator(chains, self.target)

    def evaluate(self, chains: Chains, positions: PyTree, exact: bool = False) -> Any:
        """The states at a few positions, on the host."""
        if not exact and (states := self._standing_still(chains, positions, True)) is not None:
            return states
        count, size, parts = count_chains(positions), self._slices.chains, []
        for first in range(0, count, size):
            states = self._initial_states(chains, self._padded(positions, first, size), True)
            parts.append(self.get(take, states, np.arange(min(size, count - first))))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def points_at(
        self, chains: Chains, positions: PyTree, transform: Transform | None = None
    ) -> Point:
        """The states of the run's first kernel at a few positions, or at the z of a transform."""
        kernel, layout = self.first_kernel, Layout.of(positions, batch_axes=1)
        if transform:
            kernel = cast_floats(Reparameterized(kernel, transform), self.model.dtype)
            positions = layout.unravel(transform.forward(layout.ravel(positions)))
        states = chains.states
        if type(inner_states(states)) is not Point or isinstance(states, MappedPoint) != bool(
            transform
        ):
            chains = chains._replace(kernel=kernel, adapter=Adapter(), states=None)
        return inner_states(self.evaluate(chains, positions))

    def states_at(self, chains: Chains, positions: PyTree) -> Any:
        """The states at one position for each chain."""
        states = self._standing_still(chains, positions)
        if states is not None and np.isfinite(states.log_density).all():
            return states
        return self._initial_states(chains, positions)

    def _padded[T](self, points: T, first: int, size: int) -> T:
        """So many of some points. NaN spares a Python function those past their end or a limit."""
        index, count = first + np.arange(size), count_chains(points)
        padded = take(points, index % count)
        if not self.model.functions:
            return padded
        count *= self.evaluations < self._limit
        return jax.tree.map(
            lambda u: select(index < count, u, np.nan) if is_continuous(u) else u, padded
        )

    def _initial_states(self, chains: Chains, positions: PyTree, probes: bool = False) -> Any:
        positions = self._place(cast_floats(positions, self.model.dtype), 0)
        arguments = chains._replace(states=None), self.target, positions
        task = functools.partial(self.compiled(initial_states, *arguments), *arguments)
        states = serving(self.model.functions, task, probes)
        self.count(count_chains(positions))
        return jax.device_get(states) if self.uses_numpy else states

    def _standing_still(
        self, chains: Chains, positions: PyTree, probes: bool = False
    ) -> Point | None:
        """The states from steps of no length, if tuning blocks can make those.

        That saves compiling the density twice. It gives -inf wherever a chain cannot stand.
        """
        if not (self.uses_numpy and self._tunes and hasattr(chains.kernel, "unevaluated")):
            return None
        count, width = count_chains(positions), self._slices.width
        positions = cast_floats(positions, self.model.dtype)
        if (blank := chains.kernel.unevaluated(self.model.target, positions)) is None:
            return None
        still = chains._replace(states=take(blank, np.arange(self._slices.chains) % count))
        still = with_adapter(still) if chains.states is None else still
        still = still._replace(kernel=still.kernel.standing_still())
        calls = self._tuning_calls(still, 0, 1)
        self.compiled(blocks.tuning_block, *calls[0])

        def pieces(call: Any, firsts: np.ndarray) -> tuple[list[Point], Rows]:
            (part, target, rows, *others), ends = call, []
            # Rows that are donated and come back are not copied.
            for first in firsts:
                own = part._replace(states=self._padded(blank, first, width))
                moved, rows = blocks.tuning_block(own, target, rows, *others)
                ends.append(jax.tree.map(np.array, moved.states))
            return ends, rows

        shares = np.array_split(np.arange(0, count, width), len(calls))
        tasks = [functools.partial(pieces, *share) for share in zip(calls, shares, strict=True)]
        running = list(map(in_thread, tasks[1:]))
        done = [serving(self.model.functions, tasks[0], probes), *(r.result() for r in running)]
        self._spent_rows[jax.tree.structure(still)] = [rows for _, rows in done]
        ends = [end for own, _ in done for end in own]
        self.count(count)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *ends)

    def blank_rows(self, chains: Chains) -> Rows:
        """States and infos with the dtypes and shapes of a block, for no transition."""
        if (key := jax.tree.structure(chains)) not in self._blanks:
            (part, _), *_ = self._split(chains, None)
            # With the same form of noise, the block reuses this trace.
            drawn = None if self._tunes else blocks.noise_form(part, np.float32)
            if self._has_host_noise(chains):
                drawn = blocks.noise_form(part, self.model.dtype)
            with self.compiling():
                blank = blocks.blank_rows(part, self.target, drawn)
            self._blanks[key] = _zeros(blank, 0, chains.size)
        return self._blanks[key]

    def samples_in_tuning_blocks(self, chains: Chains) -> bool:
        is_small = count_values(chains.states) < _SAMPLING_BLOCKS_FROM
        return self.uses_numpy and self._tunes and is_small

    def launch_tuning(self, chains: Chains, clock: int, steps: int) -> Running:
        """Start a tuning block at a known reading of the chains' clock."""
        calls = self._tuning_calls(chains, clock, steps)
        return self._launch(blocks.tuning_block, calls, steps, jax.tree.structure(chains))

    def _tuning_calls(self, chains: Chains, clock: int, steps: int) -> list[Any]:
        drawn, key, length = None, jax.tree.structure(chains), self.placement.tuning_rows(chains)
        if self._has_host_noise(chains):
            shape = length, *chains.states.x.shape
            drawn = host_noise(np.asarray(chains.seed), clock, steps, shape, self.model.dtype)
        parts = self._split(chains, drawn)
        # New rows are placed as spent ones are, or else the block would be compiled for each.
        rows = self._spent_rows.pop(key, None) or [
            self._put(_zeros(self.blank_rows(chains), length, self._slices.width), 1) for _ in parts
        ]
        return [
            (part, self.target, own, np.uint32(steps), noise)
            for (part, noise), own in zip(parts, rows, strict=True)
        ]

    def sampling_launcher(
        self, tuned: Chains, length: int, transitions: int
    ) -> Callable[[Chains, int, int], Running]:
        """Like `launch_tuning`, for blocks of some length in a run of about so many transitions."""
        on_accelerator = not self.placement.on_cpu
        kernel = tuned.kernel.with_static_loops(on_accelerator)
        evaluations = transitions * (kernel.static_evaluations() or 1)
        fuses = on_accelerator and evaluations >= _EVALUATIONS_WORTH_FUSING

        def launch(chains: Chains, clock: int, steps: int) -> Running:
            parts = self._split(chains._replace(kernel=kernel, adapter=Adapter()), None)
            calls = [(part, self.target, np.uint32(steps)) for part, _ in parts]
            running = self._launch(blocks.sampling_block, calls, steps, length=length, fuses=fuses)

            def wait() -> tuple[Chains, Rows]:
                moved, rows = running()
                return tuned._replace(states=moved.states, clock=moved.clock), rows

            return wait

        return launch

    def _launch(
        self, block: Any, calls: list[Any], steps: int, reuses_rows: Any = None, **keywords: Any
    ) -> Running:
        def finished(call: Any) -> Any:
            return jax.block_until_ready(block(*call, **keywords))

        self.compiled(block, *calls[0], **keywords)
        first = functools.partial(block, *calls[0], **keywords)
        started = [serving(self.model.functions, first)] if len(calls) == 1 else []
        tasks = [] if started else [in_thread(functools.partial(finished, call)) for call in calls]

        def wait() -> tuple[Chains, Rows]:
            ends, rows = zip(*started, *(task.result() for task in tasks), strict=True)
            if self.uses_numpy:
                ends = jax.tree.map(np.asarray, ends)
                rows = jax.tree.map(lambda leaf: np.asarray(leaf)[:steps], rows)
            elif reuses_rows is not None:
                self._spent_rows[reuses_rows] = list(rows)
            if not tasks:
                return ends[0], rows[0]
            return self.call(Slices.join, self._slices, ends, rows, often=True)

        return wait

    def _split(self, chains: Chains, drawn: Any) -> list[tuple[Chains, Any]]:
        if len(self._slices.firsts) == 1:
            return [(chains, drawn)]
        return self.call(Slices.split, self._slices, chains, drawn, often=True)

    def _has_host_noise(self, chains: Chains) -> bool:
        size = chains.kernel.normals_per_step(chains.states)
        return self.uses_numpy and self._tunes and 0 < (size or 0) * chains.size <= MOST_COORDINATES

    def _put[T](self, tree: T, chain_axis: int | None = None) -> T:
        if len(self.devices) == 1:
            return jax.device_put(tree, self.devices[0])
        return self._place(tree, chain_axis)


def _zeros(blank: Rows, length: int, chains: int) -> Rows:
    return jax.tree.map(lambda v: np.zeros((length, chains, *v.shape[2:]), v.dtype), blank)
