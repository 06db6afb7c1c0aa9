"""Independent copies of the box, run from the lattice and measured as they go."""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

import mcmcjax as mj
from mcmcjax.examples.hard_disks import box, inputs
from mcmcjax.examples.hard_disks.kernel import Sweep
from mcmcjax.examples.hard_disks.observables import Observables, measure

CYCLES_PER_MEASUREMENT = 4
CYCLES_PER_BLOCK = 16
TUNING_CYCLES = 128
# Enough replicas to hide the cost of a loop pass, and few enough to stay in a core's cache.
GROUP_SIZE = 32


class _Group(NamedTuple):
    rng: np.random.Generator
    kernel: Sweep
    states: mj.State


class Replicas:
    """Copies of the box that start on the lattice. Each group of them gets a thread.

    Args:
        packing_fraction: the share of the box that the disks cover.
        count: how many copies.
        seed: an int or a JAX key. The draws do not depend on the number of cores.
        tune: whether to spend 128 cycles on tuning the step. Otherwise it is the paper's, d − d₀.
    """

    def __init__(
        self, packing_fraction: float, count: int = 64, *, seed: Any = None, tune: bool = True
    ) -> None:
        self.target = box.target(packing_fraction)
        self.cycles = TUNING_CYCLES if tune else 0
        count = inputs.whole_number("replicas", count, minimum=1)
        papers_kernel = Sweep(step_size=box.SPACING - box.diameter_at(packing_fraction))

        def start(rng: np.random.Generator, starts: np.ndarray) -> _Group:
            kernel, states = mj.warmup(_key(rng), papers_kernel, self.target, starts, self.cycles)
            # One type for tuned and untuned kernels, so that they share a compiled block.
            return _Group(rng, jax.tree.map(np.float32, kernel), states)

        shares = np.array_split(box.lattice(count), math.ceil(count / GROUP_SIZE))
        self._groups = list(map(start, inputs.generator_from(seed).spawn(len(shares)), shares))

    @property
    def centres(self) -> np.ndarray:
        """Where the disks are now, with axes (replica, disk, coordinate)."""
        return np.concatenate([group.states.position for group in self._groups])

    def run(self, cycles: int) -> Observables:
        """Go on for `cycles`, rounded up to a multiple of 16, and measure after every fourth.

        The arrays have axes (replica, measurement).
        """
        blocks = math.ceil(inputs.whole_number("cycles", cycles, minimum=1) / CYCLES_PER_BLOCK)
        interrupted = threading.Event()

        def advance(group: _Group) -> tuple[_Group, Observables]:
            rng, kernel, states = group
            measured: list[Observables] = []
            while len(measured) < blocks and not interrupted.is_set():
                states, observables = _block(_key(rng), kernel, self.target, states)
                measured.append(jax.device_get(observables))
            return _Group(rng, kernel, states), _join(measured, axis=1)

        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            try:
                groups, measured = zip(*pool.map(advance, self._groups), strict=True)
            finally:
                interrupted.set()
        self._groups = list(groups)
        self.cycles += blocks * CYCLES_PER_BLOCK
        return _join(measured, axis=0)


@jax.jit
def _block(
    key: jax.Array, kernel: Sweep, target: mj.Target, states: mj.State
) -> tuple[mj.State, Observables]:
    states, draws, _ = mj.run(key, kernel, target, states, CYCLES_PER_BLOCK)
    kept = draws[:, CYCLES_PER_MEASUREMENT - 1 :: CYCLES_PER_MEASUREMENT]
    return states, jax.vmap(jax.vmap(lambda centres: measure(centres, target.data)))(kept)


def _key(rng: np.random.Generator) -> jax.Array:
    # Drawn on the host, where splitting a key would compile a program for each new count.
    words: Any = rng.integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _join(parts: Any, axis: int) -> Observables:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis, dtype=float), *parts)
