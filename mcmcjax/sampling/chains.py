"""The chains of a run in progress: compiled blocks on the device, steered from the host."""

import collections
import contextlib
import copy
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import Phase, Window, count_chains
from mcmcjax.core.arrays import PyTree, cast_floats, like
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.driver.block import Carry, Tally, block, initial_states
from mcmcjax.sampling.model import Model

_block = jax.jit(block, static_argnames="capacity")
_VALUES_PER_BLOCK = 1 << 18
_MOST_ROWS = 64


class Stretch(NamedTuple):
    """Consecutive transitions: the recorded rows with axes (row, chain, ...), and totals."""

    states: Any
    infos: Any
    tally: Tally
    steps: int


class Chains:
    """A kernel, its adapter and the chains' states, with the cost of moving them so far."""

    def __init__(self, model: Model, kernel: Kernel, seed: np.ndarray) -> None:
        self.model, self.seed = model, seed
        self.carry = Carry(cast_floats(kernel, model.dtype), Adapter(), None, np.uint32(0))
        self.evaluations = 0
        self.evaluations_per_step = 1.0  # per chain, in the latest block
        self.seconds: collections.Counter[str] = collections.Counter()
        self._target = jax.device_put(model.target)
        self._first_kernel = self.carry.kernel
        self._compiled: set[Any] = set()

    @property
    def kernel(self) -> Any:
        return self.carry.kernel

    @property
    def states(self) -> Any:
        return self.carry.states

    @property
    def count(self) -> int:
        return count_chains(self.states)

    @property
    def dimension(self) -> int:
        return Layout.of(self.states.position, batch_axes=1).size

    @property
    def memory(self) -> float:
        return self.kernel.memory(self.dimension)

    def evaluate(self, positions: PyTree) -> Any:
        """The states at one position for each chain."""
        with self._compiling("init"):
            states = jax.device_get(initial_states(self._first_kernel, self._target, positions))
        self.evaluations += count_chains(states)
        return states

    def place(self, states: Any) -> None:
        self.carry = self.carry._replace(states=states)

    def start_tuning(self, kernel: Kernel) -> None:
        """Go on with a kernel and a fresh adapter for it."""
        adapter, kernel = cast_floats(adapter_for(kernel, self.states), self.model.dtype)
        self.carry = self.carry._replace(kernel=kernel, adapter=adapter)

    def change_kernel(self, kernel: Kernel) -> None:
        """Go on with the same adapter and a kernel of the same structure, so the same program."""
        self._adopt(self.carry.adapter, kernel)

    def fork(self) -> Self:
        """A copy that can go on without changing this one."""
        twin = copy.copy(self)
        twin.seconds, twin._compiled = self.seconds.copy(), self._compiled.copy()
        return twin

    def begin(self, phase: Phase) -> None:
        self._adopt(*self.carry.adapter.begin(self.kernel, phase))

    def refit(self, window: Window) -> None:
        self._adopt(*self.carry.adapter.refit(self.kernel, window))

    def blocks(self, steps: int, stride: int, limit: float) -> Iterator[Stretch]:
        """Run `steps` transitions, or as many as keep the evaluations within `limit`."""
        capacity = int(np.clip(_VALUES_PER_BLOCK // (self.count * self.dimension), 1, _MOST_ROWS))
        while steps > 0 and (affordable := self.affordable_steps(limit) // stride * stride) > 0:
            length = int(min(steps, capacity * stride, affordable))
            arguments = self.seed, self._target, self.carry
            with self._compiling(jax.tree.structure(self.carry)) as is_first:
                if is_first:
                    _block(*arguments, np.int32(0), np.int32(1), capacity)
            output = _block(*arguments, np.int32(length), np.int32(stride), capacity)
            self.carry, rows, tally = jax.tree.map(np.asarray, output)
            self.evaluations += int(tally.evaluations) * self.count
            self.evaluations_per_step = max(int(tally.evaluations) / length, 1.0)
            steps -= length
            filled = slice(-(-length // stride))
            yield Stretch(*jax.tree.map(lambda leaf: leaf[filled], rows), tally, length)  # noqa: B023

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

    @contextlib.contextmanager
    def _compiling(self, program: Any) -> Iterator[bool]:
        is_first = program not in self._compiled
        self._compiled.add(program)
        with self.timing("compile") if is_first else contextlib.nullcontext():
            yield is_first

    def _adopt(self, adapter: Adapter, kernel: Kernel) -> None:
        adapter, kernel = like((adapter, kernel), (self.carry.adapter, self.kernel))
        self.carry = self.carry._replace(kernel=kernel, adapter=adapter)


def join(stretches: list[Stretch]) -> Stretch:
    """Consecutive stretches as one."""
    if len(stretches) == 1:
        return stretches[0]
    states, infos, tallies, steps = zip(*stretches, strict=True)
    rows = (jax.tree.map(lambda *parts: np.concatenate(parts), *part) for part in (states, infos))
    return Stretch(*rows, jax.tree.map(lambda *parts: sum(parts), *tallies), sum(steps))
