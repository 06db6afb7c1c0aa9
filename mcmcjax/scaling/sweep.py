"""The compiled loop that moves every chain at every step size, and keeps only running totals.

A chain draws the same random numbers at each step size, so the noise is made once and a measured
curve is smooth. An accelerator takes the whole batch at once. A CPU takes it in groups of chains
that fit its cache, one group to a core; the grouping does not change the random numbers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mcmcjax.core.arrays import Array, cast_floats, like
from mcmcjax.core.kernel import Kernel, check_kernel, evaluations
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import count_cores
from mcmcjax.core.noise import Noise
from mcmcjax.core.precision import platform, working_precision
from mcmcjax.scaling.ensemble import Ensemble
from mcmcjax.tracing.advice import explaining
from mcmcjax.tracing.cache import per_model
from mcmcjax.tracing.target import TracedTarget

# Totals stay accurate in float32 for this many steps. The host adds blocks up in float64.
_LONGEST_BLOCK = 4096
# How many coordinates move in one operation.
_CPU_NUMBERS, _ACCELERATOR_NUMBERS = 2**12, 2**27


class Totals(NamedTuple):
    """Sums over transitions, with axes (step size, chain)."""

    acceptance: Any
    moves: Any
    squared_jump: Any
    gradients: Any
    offset: Any = None  # of the position from the start, for each coordinate


class Block(NamedTuple):
    """Where a group of chains started and now stands, flat, and its totals so far."""

    starts: np.ndarray
    positions: Array
    totals: Totals


def check_sweepable(kernel: Any) -> None:
    """Refuse a kernel that has no step size to vary."""
    check_kernel(kernel)
    if "step_size" not in {field.name for field in dataclasses.fields(kernel)}:
        raise TypeError(f"{type(kernel).__name__} needs a field named step_size to be studied.")


def sweep[T](
    kernel: Kernel,
    ensemble: Ensemble,
    step_sizes: np.ndarray,
    stops: Sequence[int],
    seed: np.ndarray,
    read: Callable[[Block], T],
    *,
    least_chains: int | None = None,
    offsets: bool = False,
) -> list[T]:
    """For each stop, what `read` makes of the chains after that many transitions.

    `read` returns arrays with axes (step size, chain, ...). With `least_chains`, only the first
    groups run.
    """
    chains, dimension = ensemble.starts.shape
    on_cpu = platform() == "cpu"
    size = _group_size(chains, dimension, len(step_sizes), on_cpu)
    kernel, step_sizes = kernel.replace(step_size=1.0), step_sizes.astype(ensemble.dtype)
    position = ensemble.layout.unravel(ensemble.starts[0].astype(ensemble.dtype))
    with explaining("The kernel or the log density"), working_precision(ensemble.dtype):
        target = TracedTarget.of(ensemble.target, position)
        target = jax.device_put(target.for_kernel(kernel, ensemble.target, position))

    def run_group(first: int) -> list[T]:
        # The last group may wrap around, which keeps every group the same shape.
        group = np.arange(first, first + size, dtype=np.uint32)
        with (
            explaining("The kernel or the log density"),
            working_precision(ensemble.dtype),
        ):
            blocks = _blocks(
                kernel, target, ensemble, step_sizes, stops, seed, group, offsets, not on_cpu
            )
            return [read(block) for block in blocks]

    with ThreadPoolExecutor(count_cores() if on_cpu else 1) as pool:
        groups = list(pool.map(run_group, range(0, min(least_chains or chains, chains), size)))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[:, :chains], *groups)


def _group_size(chains: int, dimension: int, step_sizes: int, on_cpu: bool) -> int:
    """The chains in each of some nearly equal groups."""
    if on_cpu:
        # Several groups keep every core busy, and let a pilot run just one of them.
        room = min(_CPU_NUMBERS // dimension, max(chains // 8, 32))
    else:
        room = _ACCELERATOR_NUMBERS // (dimension * step_sizes)
    return math.ceil(chains / math.ceil(chains / max(room, 1)))


def _blocks(
    kernel: Kernel,
    target: TracedTarget,
    ensemble: Ensemble,
    step_sizes: np.ndarray,
    stops: Sequence[int],
    seed: np.ndarray,
    chains: np.ndarray,
    offsets: bool,
    at_once: bool,
) -> Iterator[Block]:
    starts = ensemble.starts[chains % len(ensemble.starts)].astype(ensemble.dtype)
    fixed = kernel, target, ensemble.layout, step_sizes
    states, origin = _initial_states(*fixed, starts), starts if offsets else None
    totals: Any = None
    clock = 0
    for stop in stops:
        while clock < stop:
            end = min(stop, clock + _LONGEST_BLOCK)
            span = np.uint32(clock), np.uint32(end)
            states, added = _advance(*fixed, states, seed, chains, origin, span, at_once)
            added = cast_floats(jax.device_get(added), np.float64)
            totals, clock = added if totals is None else jax.tree.map(np.add, totals, added), end
        yield Block(starts, ensemble.layout.ravel(jax.device_get(states).position), totals)


@per_model
def _initial_states(
    kernel: Kernel, target: TracedTarget, layout: Layout, step_sizes: Array, starts: Array
) -> Any:
    def start(step_size: Array, x: Array) -> Any:
        return kernel.replace(step_size=step_size).init(target, layout.unravel(x))

    return target.run_kernel(jax.vmap(jax.vmap(start, (None, 0)), (0, None)), step_sizes, starts)


@functools.partial(per_model, static_argnames="at_once")
def _advance(
    kernel: Kernel,
    target: TracedTarget,
    layout: Layout,
    step_sizes: Array,
    states: Any,
    seed: Array,
    chains: Array,
    origin: Array | None,
    span: tuple[Array, Array],
    at_once: bool,
) -> tuple[Any, Totals]:
    def transition(clock: Array, step_size: Array, row: tuple[Any, Totals]) -> Any:
        (states, totals), noise = row, Noise(seed, clock)
        shared = kernel.replace(step_size=step_size).share(noise.shared_uniform())

        def move(chain: Array, state: Any, origin: Array | None) -> tuple[Any, Totals]:
            moved, info = shared.step_with_noise(noise._replace(chain=chain), target, state)
            x = layout.ravel(moved.position)
            # On a CPU, a product with ones is quicker than a sum.
            jump = (x - layout.ravel(state.position)) ** 2 @ jnp.ones_like(x)
            offset = None if origin is None else x - origin
            return moved, Totals(info.acceptance_rate, jump > 0, jump, evaluations(info), offset)

        moved, added = jax.vmap(move)(chains, states, origin)
        return like((moved, jax.tree.map(jnp.add, totals, added)), row)

    def each_step_size(clock: Array, rows: tuple[Any, Totals]) -> tuple[Any, Totals]:
        mapped = jax.vmap if at_once else _in_turn
        return mapped(functools.partial(transition, clock))(step_sizes, rows)

    zeros = jnp.zeros((len(step_sizes), len(chains)), step_sizes.dtype)
    offset = None if origin is None else zeros[..., None] * origin
    totals = Totals(zeros, zeros, zeros, zeros, offset)
    return target.run_kernel(
        lambda rows: lax.fori_loop(*span, each_step_size, rows), (states, totals)
    )


def _in_turn[T](update: Callable[[Array, T], T]) -> Callable[[Array, T], T]:
    """`vmap(update)` as a loop in place. On a CPU, `vmap` would remake the noise for each row."""

    def mapped(step_sizes: Array, rows: T) -> T:
        def update_row(i: Array, rows: T) -> T:
            row = update(step_sizes[i], jax.tree.map(lambda leaf: leaf[i], rows))
            return jax.tree.map(lambda a, b: lax.dynamic_update_index_in_dim(a, b, i, 0), rows, row)

        return lax.fori_loop(0, len(step_sizes), update_row, rows)

    return mapped
