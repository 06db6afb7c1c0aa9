"""Where the chains run: on which devices, in how many groups, and on how many cores."""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mcmcjax.adaptation.adapter import PerChain
from mcmcjax.core.arrays import PyTree, is_continuous, take
from mcmcjax.core.machine import count_cores, working_memory
from mcmcjax.driver.block import Carry, Setting, block
from mcmcjax.driver.spread import AXIS, Spread
from mcmcjax.sampling.inputs.model import Model

# A core gets a slice of its own if that has this many numbers to compute in each evaluation.
_LEAST_WORK_FOR_A_CORE = 1 << 16
_LEAST_CHAINS_FOR_A_CORE = 2


class Placement:
    """Runs blocks over several devices, or, on a single CPU device, over threads.

    JAX sees all cores as one device, which runs a loop of small operations on one of them. So each
    thread takes an equal slice of the chains, and their tuning is pooled after every block.
    """

    def __init__(
        self, model: Model, chains: int, repeats: int, width: int, devices: Sequence[Any]
    ) -> None:
        """In place of one evaluation, the kernel makes about `repeats`, and `width` at a time."""
        self.on_cpu = devices[0].platform == "cpu"
        is_default = list(devices) == jax.devices()[:1]
        mesh = None if is_default else Mesh(np.array(devices), (AXIS,))
        threads = min(
            count_cores() if is_default and self.on_cpu else 1,
            chains * repeats * model.work // _LEAST_WORK_FOR_A_CORE,
            chains // _LEAST_CHAINS_FOR_A_CORE,
        )
        self.width = math.ceil(chains / max(threads, 1))
        # The last slice repeats some chains of the one before, so that all share one program.
        self._firsts = [min(c, chains - self.width) for c in range(0, chains, self.width)]
        self._chains = chains

        # CPU devices and threads all draw on the same memory.
        sharers = len(self._firsts) * (len(devices) if self.on_cpu else 1)
        room = working_memory(devices[0]) // sharers // (model.footprint * model.dtype.itemsize)
        # XLA gives each of the several evaluations in a composite kernel its own memory.
        room //= 1 if width == 1 else 4
        own = math.ceil(self.width / len(devices))
        self.spread = Spread(mesh, math.ceil(own / max(room // width, 1)))
        # If even one chain is too wide, it takes its evaluations in turns.
        self.at_once = max(room, 1) if width > max(room, 1) else None

    def put(self, tree: PyTree) -> PyTree:
        """Arrays that every process holds, on all of the devices."""
        if self.spread.mesh is None:
            return jax.device_put(tree)
        everywhere = NamedSharding(self.spread.mesh, PartitionSpec())

        def put_leaf(leaf: Any) -> jax.Array:
            if getattr(leaf, "sharding", None) == everywhere:
                return leaf
            return jax.make_array_from_callback(
                np.shape(leaf), everywhere, np.asarray(leaf).__getitem__
            )

        return jax.tree.map(put_leaf, tree)

    def shares(self, setting: Setting, carry: Carry, normals: Any) -> list[tuple[Any, ...]]:
        """The setting, carry and normals of each thread."""
        if len(self._firsts) == 1:
            return [
                (setting, carry, normals)
                if self.spread.mesh is None
                else self.put((setting, carry, normals))
            ]
        return [self._share(first, setting, carry, normals) for first in self._firsts]

    def launch(self, shares: list[tuple[Any, ...]], rows: Any, steps: int, lean: bool) -> Launch:
        """Start a block, without waiting for it."""

        def run(setting: Setting, carry: Carry, normals: Any) -> Any:
            return block(setting, carry, rows, np.uint32(steps), None, normals, lean=lean)

        if len(shares) == 1 or steps == 0:
            result = run(*shares[0])
            return Launch(lambda: [jax.block_until_ready(result)], steps, self._joined)
        settings = jax.config.values  # each thread has its own

        def run_in_thread(share: tuple[Any, ...]) -> Any:
            precision = jax.default_matmul_precision(settings["jax_default_matmul_precision"])
            with jax.enable_x64(settings["jax_enable_x64"]), precision:
                return jax.device_get(run(*share))

        futures = [_threads().submit(run_in_thread, share) for share in shares]
        return Launch(lambda: [future.result() for future in futures], steps, self._joined)

    def _share(self, first: int, setting: Setting, carry: Carry, normals: Any) -> tuple[Any, ...]:
        own = slice(first, first + self.width)
        adapter = jax.tree.map(
            lambda node: take(node, (..., own)) if _is_per_chain(node) else node,
            carry.adapter,
            is_leaf=_is_per_chain,
        )
        return (
            setting._replace(first_chain=np.uint32(first)),
            carry._replace(adapter=adapter, states=take(carry.states, own)),
            None if normals is None else normals[:, own],
        )

    def _joined(self, parts: Sequence[PyTree], axis: int) -> PyTree:
        """The threads' slices along an axis of chains, without those that were repeated."""
        if len(parts) == 1:
            return parts[0]
        repeated = len(parts) * self.width - self._chains

        def join(*leaves: np.ndarray) -> np.ndarray:
            last = np.split(leaves[-1], [repeated], axis)[1]
            return np.concatenate([*leaves[:-1], last], axis)

        return jax.tree.map(join, *parts)


class Launch:
    """A block under way. Asking for a result waits for it."""

    def __init__(self, wait: Callable[[], list[Any]], steps: int, joined: Any) -> None:
        self._wait, self.steps, self._joined = wait, steps, joined

    def carry(self) -> Carry:
        """The carry at its end, left on the device if there is a single one of it."""
        carries = [carry for carry, _ in self._wait()]
        if len(carries) == 1:
            return carries[0]

        def pool(first: Any, *others: Any) -> Any:
            if _is_per_chain(first):
                return self._joined([first, *others], -1)
            if not is_continuous(first) or all((other == first).all() for other in others):
                return first
            return np.mean([first, *others], axis=0, dtype=first.dtype)

        tuning = (carry._replace(states=None) for carry in carries)
        pooled = jax.tree.map(pool, *tuning, is_leaf=_is_per_chain)
        return pooled._replace(states=self._joined([carry.states for carry in carries], 0))

    def rows(self, choose: Callable[[Any], Any] = lambda rows: rows) -> Any:
        """Its states and infos on the host, or a part of them."""
        filled = (
            jax.tree.map(lambda leaf: np.asarray(leaf)[: self.steps], choose(rows))
            for _, rows in self._wait()
        )
        return self._joined(list(filled), 1)


def _is_per_chain(node: Any) -> bool:
    return isinstance(node, PerChain)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_cores(), thread_name_prefix="mcmcjax")
