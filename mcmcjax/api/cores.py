"""`run` on all cores of a CPU, which JAX sees as one device and would leave mostly idle."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from mcmcjax.api.model import work_of
from mcmcjax.api.placement import count_threads
from mcmcjax.api.pure_model import one_of
from mcmcjax.api.slices import Slices
from mcmcjax.core.arrays import PyTree, count_values
from mcmcjax.core.machine import count_cores
from mcmcjax.engine.chains import Chains
from mcmcjax.tracing.target import TracedTarget
from mcmcjax.tracing.threads import in_thread

# A slice's draws should fit in memory that the allocator reuses, since fresh pages are slow.
_VALUES_PER_SLICE = 1 << 21
_LEAST_WORK = 1 << 24  # of a whole run, for the threads and the copy to pay
_ALIGNMENT = 64  # bytes, at which JAX takes over a NumPy array without a copy


def slices_for(chains: Chains, target: TracedTarget, draws: int, thin: int) -> Slices:
    """How to cut the chains of a run. A small one stays whole, as do chains that interact."""
    position = one_of(chains.states.position)
    work = chains.size * work_of(target, position)
    threads, is_small = count_threads(chains.size, work), work * draws * thin < _LEAST_WORK
    if is_small or threads == 1 or not _are_separable(chains, target):
        return Slices(chains.size, chains.size)
    wanted = math.ceil(chains.size * draws * count_values(position) / _VALUES_PER_SLICE / threads)
    turns = max(min(wanted, count_threads(chains.size, work, math.inf) // threads), 1)
    return Slices(chains.size, math.ceil(chains.size / (threads * turns)))


def over_cores(draw: Callable[[Chains], PyTree], chains: Chains, slices: Slices) -> PyTree:
    """`draw(chains)`, whose results have a leading axis of chains, computed slice by slice."""
    parts = [part for part, _ in slices.split(jax.device_get(chains), None)]
    # The first call compiles, and returns while its slice still runs.
    first = draw(parts[0])
    whole = jax.tree.map(lambda v: _aligned((slices.chains, *v.shape[1:]), v.dtype), first)

    def fill(indices: range) -> None:
        for index in indices:
            results, start = draw(parts[index]) if index else first, index * slices.width
            for array, rows in zip(*map(jax.tree.leaves, (whole, results)), strict=True):
                array[start : start + slices.width] = np.asarray(rows)[start - parts[index].first :]

    threads = min(count_cores(), len(parts))
    shares = [range(i, len(parts), threads) for i in range(threads)]
    for task in [in_thread(functools.partial(fill, share)) for share in shares]:
        task.result()
    return jax.device_put(whole, jax.tree.leaves(first)[0].device, may_alias=True)


def _are_separable(chains: Chains, target: TracedTarget) -> bool:
    """A callback may not be safe in threads, and NumPy cannot hold a state with a JAX key."""
    dtypes = (leaf.dtype for leaf in jax.tree.leaves(chains.states))
    has_key = any(jax.dtypes.issubdtype(dtype, jax.dtypes.extended) for dtype in dtypes)
    is_shared = chains.kernel.couples_chains or chains.sharding.mesh is not None
    return not (has_key or is_shared or target.density.has_callback())


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
