"""The chains of a run in progress: compiled blocks on the device, steered from the host."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import Phase, Window, count_chains
from mcmcjax.core.arrays import (
    PyTree,
    cast_floats,
    count_values,
    is_continuous,
    like,
    rebuild,
    take,
)
from mcmcjax.core.euclidean import EuclideanKernel, Point, continuous_layout
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import one_blas_thread
from mcmcjax.core.resumable import Resumable
from mcmcjax.driver.block import Carry, Setting, empty_rows, initial_states
from mcmcjax.kernels.harmonic import HarmonicHMC
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.mala import MALA
from mcmcjax.kernels.random_walk import RandomWalk
from mcmcjax.kernels.tempering import Tempering
from mcmcjax.sampling.inputs.model import Model
from mcmcjax.sampling.motion import host_noise
from mcmcjax.sampling.motion.placement import Launch, Placement
from mcmcjax.sampling.motion.stretch import Stretch
from mcmcjax.tracing.indices import check_indices, outermost

_USUAL_ROWS, _MOST_ROWS = 64, 512
# By whether it runs on a CPU: the numbers that a block may record, and those that it may compute,
# which take well under a second, so that Ctrl-C and checkpoints need not wait.
_VALUES_PER_BLOCK = {True: 1 << 20, False: 1 << 23}
_WORK_PER_BLOCK = {True: 1 << 28, False: 1 << 34}
# From this many numbers in the states, a second, leaner program for sampling is worth compiling.
_LEAN_FROM = 1 << 18
_STANDS_STILL = (HarmonicHMC, HMC, MALA, RandomWalk)  # when Σ = 0


class Chains(Resumable):
    """A kernel, its adapter and the chains' states, with the cost of moving them so far."""

    saved = ("evaluations", "evaluations_per_step", "compile_seconds", "_is_lean", "_leaves")

    def __init__(
        self,
        model: Model,
        kernel: Kernel,
        positions: PyTree,
        tune: bool,
        devices: Sequence[Any],
        rng: np.random.Generator,
    ) -> None:
        self.model, self.evaluations, self.compile_seconds = model, 0, 0.0
        self.evaluations_per_step = 1.0  # per chain, in the latest block
        self.count = count_chains(positions)
        self.dimension = Layout.of(positions, batch_axes=1).size

        self._has_open_indices = model.check()
        width = kernel.evaluations_at_once(model.target, take(positions, 0))
        place = Placement(model, self.count, _repeats(kernel, positions), width, devices)
        self._placement, target = place, model.traced.replace(at_once=place.at_once)
        seed = rng.integers(2**32, size=2, dtype=np.uint32)
        self._setting = Setting(seed, place.put(target), place.spread)
        self._noise = None
        if (
            type(kernel) in _STANDS_STILL
            and self.count * self.dimension <= host_noise.MOST_COORDINATES
            and place.on_cpu
        ):
            self._noise = host_noise.HostNoise(seed, self.count, self.dimension, model.dtype)
        self._programs: dict[Any, Any] = {}  # the empty rows of each that has been compiled
        self._is_lean, self._has_evaluated = not tune, False

        self._first_kernel = cast_floats(kernel, model.dtype)
        self.carry = Carry(self._first_kernel, Adapter(), None, np.zeros((), np.uint32))
        if type(kernel) in _STANDS_STILL:
            self.start(self._first_kernel, self._unevaluated(positions), tune)

    @property
    def kernel(self) -> Any:
        return self.carry.kernel

    @property
    def states(self) -> Any:
        return self.carry.states

    @property
    def memory(self) -> float:
        return self.kernel.memory(self.dimension)

    @property
    def blank_rows(self) -> tuple[Any, Any]:
        """States and infos as a stretch has them, for no transition."""
        return jax.tree.map(
            lambda leaf: np.empty((0, self.count, *leaf.shape[2:]), leaf.dtype),
            self._empty_rows(self.carry),
        )

    def evaluate(self, positions: PyTree) -> Any:
        """The states at one position for each chain."""
        if type(self.kernel) in _STANDS_STILL:
            states = self.stand_at(positions)
            if np.isfinite(states.log_density).all():
                return states
        self.evaluations += self.count
        with contextlib.nullcontext() if self._has_evaluated else self._compiling():
            self._has_evaluated = True
            kernel, positions = self._placement.put((self._first_kernel, positions))
            states = initial_states(kernel, self._setting.target, positions, self._setting.spread)
            return jax.device_get(states)

    def stand_at(self, positions: PyTree) -> Point:
        """The states at some positions, without compiling the density a second time.

        With Σ = 0 a chain proposes its own point, and from a density of zero it accepts. At a point
        that it would reject, the log density stays -inf.
        """
        still = self.kernel.replace(covariance=jax.tree.map(np.zeros_like, self.kernel.covariance))
        launch = self._launch(
            self.carry._replace(kernel=still, states=self._unevaluated(positions)), 1
        )
        self._account(launch)
        return jax.tree.map(np.asarray, launch.carry().states)

    def log_density_at(self, positions: PyTree) -> np.ndarray:
        """The log density at one position for each chain; not finite where a chain cannot stand."""
        evaluate = self.stand_at if type(self.kernel) in _STANDS_STILL else self.evaluate
        return np.asarray(evaluate(positions).log_density)

    def check_indices(self, positions: PyTree, batch_axes: int = 1) -> None:
        """Refuse an index out of range at some positions, if that could not be ruled out before."""
        if self._has_open_indices:
            points = outermost(positions, batch_axes)
            check_indices(self._setting.target.density, self.model.target, points)

    def start(self, kernel: Kernel, states: Any, tune: bool) -> None:
        """Go on from some states with a kernel, and with a fresh adapter if it is to be tuned."""
        adapter = Adapter()
        if tune:
            adapter, kernel = adapter_for(kernel, states)
        elif isinstance(kernel, EuclideanKernel):
            kernel = kernel.completed(self.dimension)
        adapter, kernel = cast_floats((adapter, kernel), self.model.dtype)
        self.carry, self.origin = Carry(kernel, adapter, states, self.carry.clock), states

    def place(self, states: Any) -> None:
        self.carry = self.carry._replace(states=states)

    def change_kernel(self, kernel: Kernel) -> None:
        """Go on with the same adapter and a kernel of the same structure, so the same program."""
        self._adopt(self.carry.adapter, kernel)

    def change_adapter(self, adapter: Adapter) -> None:
        self._adopt(adapter, self.kernel)

    def begin(self, phase: Phase) -> None:
        self._is_lean = phase == Phase.SAMPLE and count_values(self.states) >= _LEAN_FROM
        self._adopt(*self.carry.adapter.begin(self.kernel, phase))

    def refit(self, window: Window) -> None:
        # JAX would give NaN for a singular fit, and the adapter would keep the last one.
        with contextlib.suppress(np.linalg.LinAlgError), one_blas_thread():
            self._adopt(*self.carry.adapter.refit(self.kernel, window))

    def blocks(self, done: int, steps: int, stride: int, limit: float) -> Iterator[Stretch]:
        """Go on from `done` transitions to `steps`, or as far as `limit` evaluations allow.

        Each stretch holds the last of every `stride` transitions, which may be none. The next block
        is already running while it is copied to the host and looked at.
        """

        def launch(carry: Carry) -> Launch | None:
            length = self._block_length(steps - done, limit)
            return self._launch(carry, length) if length > 0 else None

        running = launch(self.carry)
        while ended := running:
            carry, evaluations = ended.carry(), self._account(ended)
            self.evaluations_per_step = max(evaluations / ended.steps, 1.0)
            kept = slice(-(done + 1) % stride, None, stride)
            done += ended.steps
            running = launch(carry)
            self.carry = jax.tree.map(np.asarray, carry)
            yield Stretch.of(ended.rows(), evaluations, kept)

    @property
    def _leaves(self) -> list[np.ndarray]:
        return jax.tree.leaves((self.carry, self.origin))

    @_leaves.setter
    def _leaves(self, leaves: list[np.ndarray]) -> None:
        self.carry, self.origin = rebuild((self.carry, self.origin), leaves)

    def _block_length(self, remaining: int, limit: float) -> int:
        per_step = self.evaluations_per_step * self.count
        brief = _WORK_PER_BLOCK[self._placement.on_cpu] // (per_step * self.model.work)
        affordable = (limit - self.evaluations) / per_step
        # The cost of a transition is not known before the first block.
        rows = self._capacity if self.carry.clock else min(self._capacity, _USUAL_ROWS)
        return int(min(remaining, rows, max(brief, 1), affordable))

    def _account(self, launch: Launch) -> int:
        """Count the evaluations of a block, with the wait for the slowest chain."""
        n_steps = launch.rows(lambda rows: getattr(rows[1], "n_steps", None))
        evaluations = launch.steps if n_steps is None else int(n_steps.max(1).sum())
        self.evaluations += evaluations * self.count
        return evaluations

    @property
    def _capacity(self) -> int:
        rows = _VALUES_PER_BLOCK[self._placement.on_cpu] // count_values(self.states)
        # Small states get more rows, to outlast the host's fixed cost of a block.
        return int(max(np.clip(rows, 1, _USUAL_ROWS), min(rows // 16, _MOST_ROWS)))

    def _launch(self, carry: Carry, steps: int) -> Launch:
        shares = self._shares(carry, steps)
        return self._placement.launch(shares, self._empty_rows(carry), steps, self._is_lean)

    def _shares(self, carry: Carry, steps: int) -> list[tuple[Any, ...]]:
        normals = self._noise and self._noise.rows(int(carry.clock), steps, self._capacity)
        return self._placement.shares(self._setting, carry, normals)

    def _empty_rows(self, carry: Carry) -> Any:
        """What a block writes into. The first of its kind compiles, which is timed apart."""
        program = jax.tree.structure(carry), self._is_lean
        if program not in self._programs:
            with self._compiling():
                shares = self._shares(carry, 0)
                setting, own, normals = shares[0]
                one_row = None if normals is None else np.asarray(normals)[0]
                rows = empty_rows(setting, own, self._capacity, np.zeros, one_row, self._is_lean)
                rows = self._placement.put(rows)
                self._placement.launch(shares, rows, 0, self._is_lean)
                self._programs[program] = rows
        return self._programs[program]

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - start

    def _unevaluated(self, positions: PyTree) -> Point:
        layout = continuous_layout(self.kernel, self.model.target, positions, batch_axes=1)
        x = np.asarray(layout.ravel(positions), self.model.dtype)
        gradient = np.zeros_like(x) if self.kernel.uses_gradient else None
        return Point(x, np.full(self.count, -np.inf, x.dtype), gradient, layout)

    def _adopt(self, adapter: Adapter, kernel: Kernel) -> None:
        adapter, kernel = like((adapter, kernel), (self.carry.adapter, self.kernel))
        self.carry = self.carry._replace(kernel=kernel, adapter=adapter)


def _repeats(kernel: Kernel, positions: PyTree) -> int:
    """A sweep evaluates the density for each discrete entry; tempering, at each rung too."""
    discrete = sum(leaf[0].size for leaf in jax.tree.leaves(positions) if not is_continuous(leaf))
    if isinstance(kernel, Tempering):
        return (1 + discrete) * len(kernel.completed(take(positions, 0)).ladder)
    return 1 + discrete
