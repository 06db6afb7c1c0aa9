"""The compiled programs of a batch, called with NumPy arrays that have an axis of members."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from mcmcjax.api.model import Model
from mcmcjax.core import precision
from mcmcjax.core.arrays import count_values, take
from mcmcjax.core.euclidean import Point
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import working_memory
from mcmcjax.engine import batch
from mcmcjax.engine.batch import ROWS
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.chains import Chains
from mcmcjax.tracing.target import TracedTarget
from mcmcjax.tracing.threads import in_thread

_POINTS = 32  # of each member in one call
_MOST_MEMBERS = {True: 64, False: 2048}  # by whether it runs on a CPU
_COPIES = 16  # of a position, in a row and in the arrays that are computed from it
MOST_ROWS = 12 * ROWS  # of a member, that the host holds before it thins them


def batch_width(model: Model, chains: int, count: int, device: Any) -> int:
    """How many of `count` members one call takes, or zero if that would not fit in memory."""
    on_cpu = precision.platform() == "cpu"
    rows = _COPIES * MOST_ROWS * chains * count_values(model.source.position)
    work = max(chains, _POINTS) * model.footprint + model.size + rows
    most = min(working_memory(device) // model.dtype.itemsize // work, _MOST_MEMBERS[on_cpu])
    # A CPU skips the places that are empty, so one width serves any count with one program.
    return most if on_cpu else min(most, count)


class Compiler:
    """Compiles each program once for all batches of one form, on threads of their own."""

    def __init__(self) -> None:
        self._programs: dict[Any, Future[Any]] = {}
        self._lock = threading.Lock()

    def start(self, function: Any, *arguments: Any) -> Future[Any]:
        at_once = precision.platform() != "cpu"
        with self._lock:
            if function not in self._programs:
                self._programs[function] = in_thread(
                    lambda: function.lower(*arguments, at_once=at_once).compile()
                )
            return self._programs[function]


class Programs:
    """The members' models on the device, with a count of each one's `evaluations`."""

    def __init__(
        self,
        targets: Sequence[TracedTarget],
        layout: Layout,
        rngs: Sequence[np.random.Generator],
        width: int,
        compiler: Compiler,
    ) -> None:
        self.count, self.rngs, self._compiler = len(targets), rngs, compiler
        self.layout = layout
        self.evaluations, self.compile_seconds = np.zeros(self.count, int), 0.0
        self._seats = np.arange(width) % self.count
        stacked = jax.tree.map(lambda *leaves: np.array(leaves), *targets)
        self._targets = jax.device_put(take(stacked, self._seats))

    def prepare(self, chains: Chains) -> None:
        """Start to compile the transitions of such chains."""
        self._compiler.start(batch.transitions, *self._arguments(chains, np.zeros(self.count, int)))

    def advance(self, chains: Chains, steps: np.ndarray) -> tuple[Chains, Rows]:
        """Up to `ROWS` transitions of each member, with rows (member, transition, chain, ...)."""
        results = self._call(batch.transitions, *self._arguments(chains, steps))
        states, rows = take(results, slice(self.count))
        self.evaluations += rows.infos.n_steps.sum((1, 2))
        return chains._replace(states=states, clock=(chains.clock + steps).astype(np.uint32)), rows

    def slopes(self, owners: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log densities and gradients at flat points, which come in order of their members.

        They are -inf and zero where either is not finite.
        """
        counts = np.bincount(owners, minlength=self.count)
        self.evaluations += counts
        page, place = divmod(np.arange(len(x)) - (counts.cumsum() - counts)[owners], _POINTS)
        values, gradients = np.empty(len(x)), np.empty(x.shape)
        for number in range(page.max(initial=-1) + 1):
            own, points = page == number, np.zeros((len(self._seats), _POINTS, x.shape[1]))
            points[index := (owners[own], place[own])] = x[own]
            is_wanted = self._padded(counts > number * _POINTS)
            results = self._call(batch.slopes, self._targets, self.layout, points, is_wanted)
            values[own], gradients[own] = (each[index] for each in results)
        is_finite = np.isfinite(values + gradients.sum(-1))
        return np.where(is_finite, values, -np.inf), np.where(is_finite[:, None], gradients, 0.0)

    def points(self, members: np.ndarray, x: np.ndarray) -> Point:
        """The states at flat positions (member, point, coordinate), for some of the members."""
        values, gradients = self.slopes(members.repeat(x.shape[1]), x.reshape(-1, x.shape[2]))
        return Point(x, values.reshape(x.shape[:2]), gradients.reshape(x.shape), self.layout)

    def _arguments(self, chains: Chains, steps: np.ndarray) -> tuple[Any, ...]:
        drawn = None
        # NumPy's normals save a CPU the compiling of a generator.
        if precision.platform() == "cpu":
            _, size, dimension = chains.states.x.shape
            normals = np.zeros((len(self._seats), ROWS, size, dimension + 2))
            for member in np.flatnonzero(steps).tolist():
                self.rngs[member].standard_normal(out=normals[member, : steps[member]])
            drawn = normals[..., :-2], normals[..., -2:]
        # A member that waits must not lengthen the trajectories of those that move.
        lengths = np.where(steps > 0, chains.kernel.trajectory_length, 0.0)
        chains = chains._replace(kernel=chains.kernel.with_arrays(trajectory_length=lengths))
        seated = take(chains, self._seats)
        return seated, self._targets, self._padded(steps.astype(np.uint32)), drawn

    def _padded(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, np.zeros(len(self._seats) - self.count, values.dtype)])

    def _call(self, function: Any, *arguments: Any) -> Any:
        start = time.perf_counter()
        program = self._compiler.start(function, *arguments).result()
        self.compile_seconds += time.perf_counter() - start
        return jax.tree.map(np.asarray, program(*arguments))
