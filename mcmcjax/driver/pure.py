"""Many chains as pure functions, which work under the caller's own `jit` and `vmap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.schedule import fixed_schedule, window_rows
from mcmcjax.adaptation.window import Phase, Window, count_chains
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import (
    Array,
    PyTree,
    cast_floats,
    count_values,
    is_continuous,
    is_traced,
    like,
    when,
)
from mcmcjax.core.data import as_array, is_number_list
from mcmcjax.core.kernel import Kernel, check_kernel, statistics
from mcmcjax.core.layout import Layout
from mcmcjax.core.noise import seed_of
from mcmcjax.core.precision import full_matmul_precision
from mcmcjax.core.target import LogDensity, Target
from mcmcjax.driver.block import Carry, Setting, block, empty_rows, initial_states
from mcmcjax.driver.compiling import compiled
from mcmcjax.driver.spread import Spread
from mcmcjax.driver.tracing import check_model, traced
from mcmcjax.tracing.target import TracedTarget

# A block holds about this many values of each chain, and at most this many of all.
_RUN_LENGTH, _VALUES_PER_BLOCK = 512, 1 << 19


def warmup(
    key: Array, kernel: Kernel, target: LogDensity, starts: PyTree, steps: int
) -> tuple[Any, Any]:
    """Tune a kernel over `steps` transitions, pooling all chains. Returns it and their states.

    `starts` holds an unconstrained position for each chain, along a leading axis. With
    `steps=0` the kernel comes back as it is, with the states at `starts`.
    """
    check_kernel(kernel)
    starts = jax.tree.map(as_array, starts, is_leaf=is_number_list)
    leading = {leaf.shape[:1] for leaf in jax.tree.leaves(starts)}
    if len(leading) != 1 or leading & {(), (0,)}:
        shapes = jax.tree.map(np.shape, starts)
        raise ValueError(f"starts must share a leading axis of chains, got shapes {shapes}.")
    steps = whole_number("steps", steps, minimum=0)
    with full_matmul_precision():
        density = traced(target, kernel, _as_held(kernel, target, starts))
        if steps:
            kernel, states = _warmup(seed_of(key), kernel, density, starts, steps)
        else:
            states = initial_states(kernel, density, starts, Spread())
        check_model(target, density, states.position)
        return kernel, states


def _as_held(kernel: Kernel, target: LogDensity, starts: PyTree) -> PyTree:
    """The starts in the dtypes of the kernel's states, which may hold integers as floats."""
    if all(map(is_continuous, jax.tree.leaves(starts))):
        return starts
    start = jax.vmap(lambda position: kernel.init(Target.of(target), position).position)
    return jax.eval_shape(start, starts)


def run(
    key: Array, kernel: Kernel, target: LogDensity, states: Any, steps: int
) -> tuple[Any, PyTree, dict[str, Array]]:
    """Run each chain for `steps` transitions. Returns the last states, the draws and the stats.

    Draws are unconstrained positions with axes (chain, draw, ...); `target.constrain` maps them.
    """
    check_kernel(kernel)
    if not hasattr(states, "position"):
        raise TypeError(
            "run takes states, not positions. Get them from mj.warmup, with steps=0 for no tuning."
        )
    steps = whole_number("steps", steps, minimum=0)
    seed = seed_of(key)
    # Such states come from a fit, which float32 might not resolve, whatever JAX is set to.
    is_from_fit = not is_traced(seed, kernel, target, states) and _are_float64_on_host(states)
    with full_matmul_precision(), jax.enable_x64(is_from_fit or jax.enable_x64.value):
        density = traced(target, kernel, states.position)
        check_model(target, density, states.position)
        result = _run(seed, kernel, density, states, steps)
        return jax.device_get(result) if is_from_fit else result


def _are_float64_on_host(states: Any) -> bool:
    leaves = jax.tree.leaves(states)
    return any(isinstance(leaf, np.ndarray) and leaf.dtype == np.float64 for leaf in leaves)


@compiled("steps")
def _run(seed: Array, kernel: Kernel, target: TracedTarget, states: Any, steps: int) -> Any:
    """Blocks that fit in the cache are turned to (chain, draw, ...) and written down once."""
    setting, start = Setting(seed, target), Carry(kernel, Adapter(), states, jnp.uint32(0))
    values = max(count_values(states.position), 1)
    capacity = min(steps, _VALUES_PER_BLOCK // values, _RUN_LENGTH * count_chains(states) // values)
    capacity = max(capacity, 1)
    rows = empty_rows(setting, start, capacity, jnp.zeros, None, lean=True)

    def by_chain(rows: tuple[Any, Any]) -> Any:
        return jax.tree.map(lambda v: v.swapaxes(0, 1), (rows[0].position, statistics(*rows)))

    def body(index: Array, loop: tuple[Any, ...]) -> tuple[Any, ...]:
        carry, rows, record = loop
        # Only the first block is short, and the next one overwrites its spare rows.
        done, length = carry.clock, (steps - 1 - carry.clock) % capacity + 1
        carry, rows = block(setting, carry, rows, length, lean=True)
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=done, axis=1)
        return carry, rows, jax.tree.map(write, record, by_chain(rows))

    record = jax.tree.map(
        lambda v: jnp.empty((len(v), steps, *v.shape[2:]), v.dtype), by_chain(rows)
    )
    if not steps:
        return states, *record
    end, _, record = jax.lax.fori_loop(0, -(-steps // capacity), body, (start, rows, record))
    return end.states, *record


@compiled("steps")
def _warmup(seed: Array, kernel: Kernel, target: TracedTarget, starts: PyTree, steps: int) -> Any:
    setting, states = Setting(seed, target), initial_states(kernel, target, starts, Spread())
    dtype = jnp.result_type(1.0, *filter(is_continuous, jax.tree.leaves(states.position)))
    adapter, kernel = cast_floats(adapter_for(kernel, states), dtype)
    memory = kernel.memory(Layout.of(starts, batch_axes=1).size)
    phases, lengths = np.array(fixed_schedule(steps, memory), np.uint32).T
    capacity = min(window_rows(count_chains(states), count_values(states)), int(lengths.max()))

    def stage(carry: Carry, plan: tuple[Array, Array]) -> tuple[Carry, None]:
        phase, length = plan
        stride = (length + capacity - 1) // capacity
        rows = empty_rows(setting, carry, capacity, jnp.zeros, None, lean=False)
        carry, (states, infos) = block(setting, _begin(carry, phase), rows, length, stride)
        filled = jnp.arange(capacity) * stride < length
        window = Window.of(states, infos, filled, phase, jnp.minimum(stride / memory, 1.0))
        adapter, kernel = when(
            phase < int(Phase.SETTLE),
            lambda: carry.adapter.refit(carry.kernel, window),
            (carry.adapter, carry.kernel),
        )
        return carry._replace(kernel=kernel, adapter=adapter), None

    end, _ = jax.lax.scan(stage, Carry(kernel, adapter, states, jnp.uint32(0)), (phases, lengths))
    return end.kernel, end.states


def _begin(carry: Carry, phase: Array) -> Carry:
    adapter, kernel = carry.adapter.begin(carry.kernel, phase)
    return like(carry._replace(kernel=kernel, adapter=adapter), carry)
