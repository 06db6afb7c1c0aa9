"""The chains of a run in progress: compiled blocks on the device, steered from the host."""

import collections
import contextlib
import copy
import time
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import Phase, Window, count_chains
from mcmcjax.core import precision
from mcmcjax.core.arrays import PyTree, cast_floats, like
from mcmcjax.core.euclidean import EuclideanKernel, Point, continuous_layout
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.noise import EXTRA_NORMALS
from mcmcjax.driver.block import Carry, block, empty_rows, initial_states
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.mala import MALA
from mcmcjax.kernels.random_walk import RandomWalk
from mcmcjax.sampling.model import Model
from mcmcjax.sampling.stretch import Stretch

_VALUES_PER_BLOCK = 1 << 18
_MOST_ROWS = 64
# Up to this many coordinates over all chains, compiling a generator takes longer than running one.
_HOST_NOISE_LIMIT = 1 << 13
_STANDS_STILL = (HMC, MALA, RandomWalk)  # when Σ = 0


class Chains:
    """A kernel, its adapter and the chains' states, with the cost of moving them so far."""

    def __init__(
        self, model: Model, kernel: Kernel, positions: PyTree, tune: bool, rng: np.random.Generator
    ) -> None:
        self.model, self.evaluations = model, 0
        self.evaluations_per_step = 1.0  # per chain, in the latest block
        self.seconds: collections.Counter[str] = collections.Counter()
        self._rng, self._seed = rng, rng.integers(2**32, size=2, dtype=np.uint32)
        self._target = jax.device_put(model.target)
        self._rows: dict[Any, Any] = {}
        self._first_kernel = cast_floats(kernel, model.dtype)
        self._has_evaluated = False

        self.count = count_chains(positions)
        self.dimension = Layout.of(positions, batch_axes=1).size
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

    def evaluate(self, positions: PyTree) -> Any:
        """The states at one position for each chain."""
        if type(self.kernel) in _STANDS_STILL:
            states = self._stand_at(positions)
            if np.isfinite(states.log_density).all():
                return states
        self.evaluations += self.count
        with self.timing("compile") if not self._has_evaluated else contextlib.nullcontext():
            self._has_evaluated = True
            return jax.device_get(initial_states(self._first_kernel, self._target, positions))

    def log_density_at(self, positions: PyTree) -> np.ndarray:
        """The log density at one position for each chain; not finite where a chain cannot stand."""
        evaluate = self._stand_at if type(self.kernel) in _STANDS_STILL else self.evaluate
        return evaluate(positions).log_density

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

    def fork(self) -> Self:
        """A copy that can go on without changing this one."""
        twin = copy.copy(self)
        twin.seconds, twin._rng = self.seconds.copy(), copy.deepcopy(self._rng)
        return twin

    def begin(self, phase: Phase) -> None:
        self._adopt(*self.carry.adapter.begin(self.kernel, phase))

    def refit(self, window: Window) -> None:
        # JAX would give NaN for a singular fit, and the adapter would keep the last one.
        with contextlib.suppress(np.linalg.LinAlgError):
            self._adopt(*self.carry.adapter.refit(self.kernel, window))

    def blocks(self, steps: int, stride: int, limit: float) -> Iterator[Stretch]:
        """Run `steps` transitions, or as many as keep the evaluations within `limit`.

        Each stretch holds the last of every `stride` transitions, which may be none.
        """
        done = 0
        while (length := int(min(steps - done, self._capacity, self.affordable_steps(limit)))) > 0:
            self.carry, rows = self._run(self.carry, length)
            stretch = Stretch.of(*rows, kept=slice(-(done + 1) % stride, None, stride))
            self.evaluations += stretch.tally.evaluations * self.count
            self.evaluations_per_step = max(stretch.tally.evaluations / length, 1.0)
            done += length
            yield stretch

    def affordable_steps(self, limit: float) -> float:
        return min((limit - self.evaluations) // (self.evaluations_per_step * self.count), 2**62)

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Add the time spent inside, less any compiling, to an activity."""
        start = time.perf_counter() - self.seconds["compile"]
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - self.seconds["compile"] - start

    @property
    def _capacity(self) -> int:
        return int(np.clip(_VALUES_PER_BLOCK // (self.count * self.dimension), 1, _MOST_ROWS))

    def _run(self, carry: Carry, steps: int) -> tuple[Carry, Any]:
        """One block. The first of its kind compiles, which is timed apart."""
        normals, program = self._host_normals(steps), jax.tree.structure(carry)
        if program not in self._rows:
            with self.timing("compile"):
                one_row = None if normals is None else normals[0]
                rows = empty_rows(
                    self._seed, self._target, carry, self._capacity, np.zeros, one_row
                )
                self._rows[program] = rows = jax.device_put(rows)
                block(self._seed, self._target, carry, rows, np.uint32(0), None, normals)
        rows = self._rows[program]
        carry, rows = block(self._seed, self._target, carry, rows, np.uint32(steps), None, normals)
        return jax.tree.map(np.asarray, carry), jax.tree.map(lambda v: np.asarray(v)[:steps], rows)

    def _stand_at(self, positions: PyTree) -> Point:
        """The states at usable positions, without compiling the density a second time.

        With Σ = 0 a chain proposes its own point, and from a density of zero it accepts.
        """
        still = self.kernel.replace(covariance=jax.tree.map(np.zeros_like, self.kernel.covariance))
        carry = self.carry._replace(kernel=still, states=self._unevaluated(positions))
        carry, rows = self._run(carry, 1)
        self.evaluations += Stretch.of(*rows, kept=slice(None)).tally.evaluations * self.count
        return carry.states

    def _host_normals(self, steps: int) -> np.ndarray | None:
        is_small = (
            self.count * self.dimension <= _HOST_NOISE_LIMIT and precision.platform() == "cpu"
        )
        if not (is_small and isinstance(self.kernel, EuclideanKernel)):
            return None
        shape = self._capacity, self.count, self.dimension + EXTRA_NORMALS
        normals = np.empty(shape, self.model.dtype)
        self._rng.standard_normal(out=normals[:steps], dtype=normals.dtype)
        return normals

    def _unevaluated(self, positions: PyTree) -> Point:
        layout = continuous_layout(self.kernel, positions, batch_axes=1)
        x = np.asarray(layout.ravel(positions), self.model.dtype)
        gradient = np.zeros_like(x) if self.kernel.uses_gradient else None
        return Point(x, np.full(self.count, -np.inf, x.dtype), gradient, layout)

    def _adopt(self, adapter: Adapter, kernel: Kernel) -> None:
        adapter, kernel = like((adapter, kernel), (self.carry.adapter, self.kernel))
        self.carry = self.carry._replace(kernel=kernel, adapter=adapter)
