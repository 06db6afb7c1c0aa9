"""A whole warm-up and a whole sampling phase, each as one compiled program."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mcmcjax.adaptation.window import Phase
from mcmcjax.core.arrays import Array, PyTree, count_values, like, take
from mcmcjax.core.kernel import Fault, fault_of, statistics
from mcmcjax.engine.blocks import (
    Rows,
    blank_rows,
    block_length,
    cached_rows,
    lean,
    noise_form,
    sampling_block,
)
from mcmcjax.engine.burn_in import move_chains
from mcmcjax.engine.chains import Chains, evaluator, initial_states
from mcmcjax.engine.compiling import compiled
from mcmcjax.engine.evidence import Block
from mcmcjax.engine.run import Run, advance, end_window, start_warm_up, window_block, with_adapter
from mcmcjax.engine.schedule import Schedule
from mcmcjax.tracing.program import Program
from mcmcjax.tracing.target import TracedTarget

_MOST_TUNING_ROWS, _VALUES_PER_TUNING_BLOCK = 32, 1 << 20
_ACCELERATOR_ROWS, _VALUES_PER_BLOCK = 256, 1 << 24


@compiled()
def warm_up(
    chains: Chains, target: TracedTarget, starts: PyTree, schedule: Schedule
) -> tuple[Chains, Block]:
    """The chains after a warm-up, and its last window. An unusable start is replaced by another."""
    states = initial_states(chains, target, starts)
    chains = chains._replace(states=states)
    is_usable = jnp.broadcast_to(fault_of(states) == int(Fault.NONE), chains.size)
    states, _ = move_chains(states, ~is_usable, is_usable, chains, None)
    chains = jax.tree.map(jnp.asarray, with_adapter(chains._replace(states=states)))
    blank = blank_rows(chains, target)
    size = int(np.clip(_VALUES_PER_TUNING_BLOCK // count_values(states), 1, _MOST_TUNING_ROWS))

    def left(run: Any) -> Array:
        return run.warm_up.schedule.length - run.warm_up.schedule.done

    def one_block(loop: tuple[Run, Rows]) -> tuple[Run, Rows]:
        run, rows = loop
        return advance(run, target, rows, jnp.minimum(left(run), size).astype(np.uint32))

    def one_window(loop: tuple[Run, Rows, Array]) -> tuple[Run, Rows, Array]:
        run, rows = lax.while_loop(lambda loop: left(loop[0]) > 0, one_block, loop[:2])
        following = like(end_window(run, evaluator(run.chains, target))[0], run)
        return following, rows, window_block(run).steps

    def is_under_way(loop: Any) -> Array:
        return loop[0].warm_up.schedule.phase < int(Phase.SAMPLE)

    rows = jax.tree.map(lambda v: jnp.zeros((size, *v.shape[1:]), v.dtype), blank)
    first: Any = start_warm_up(Run(chains), schedule, blank), rows, np.int32(0)
    run, _, steps = lax.while_loop(is_under_way, one_window, first)
    return run.chains.placed(), window_block(run)._replace(steps=steps)


@compiled(static_argnames=("draws", "thin", "on_accelerator"))
def draw(
    chains: Chains,
    target: TracedTarget,
    recorded: Program | None,
    draws: int,
    thin: int,
    on_accelerator: bool,
) -> tuple[Any, PyTree, dict[str, Array]]:
    """The last states, and the positions or `recorded` values and the statistics of each draw."""
    values = max(
        count_values(chains.states.position), chains.size * (recorded.size if recorded else 1)
    )
    most = min(
        _ACCELERATOR_ROWS if on_accelerator else cached_rows(chains), _VALUES_PER_BLOCK // values
    )
    length = block_length(max(draws, 1), thin, max(most, 1))
    # A block ends on a kept draw, or several blocks lead up to one.
    period = draws * thin if length >= thin else thin

    def kept(rows: Rows) -> PyTree:
        values = rows.states.position
        if recorded is not None:
            values = jax.vmap(jax.vmap(recorded))(target.constrain(values))
        return jax.tree.map(lambda v: v.swapaxes(0, 1), (values, statistics(*rows)))

    def one_block(_: Array, loop: tuple[Chains, PyTree]) -> tuple[Chains, PyTree]:
        (chains, record), done = loop, loop[0].clock
        # The first block of a period may be short, and the next overwrites its spare rows.
        steps = (period - 1 - done % period) % length + 1 if period % length else None
        chains, rows = sampling_block(chains, target, steps, length=length, fuses=on_accelerator)
        values, stats = new = kept(take(rows, slice(min(thin, length) - 1, None, thin)))
        if thin > 1 and "diverging" in stats:
            diverged = _any_diverged(Block(rows, length if steps is None else steps), thin, length)
            if length < thin:
                diverged |= (done % thin > 0) & record[1]["diverging"][:, done // thin, None]
            new = values, stats | {"diverging": diverged}
        record = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, done // thin, 1), record, new
        )
        return chains, chains.sharding.place(record, 0)

    chains = jax.tree.map(jnp.asarray, chains).placed()
    forms = jax.eval_shape(kept, lean(blank_rows(chains, target, noise_form(chains, np.float32))))
    record = jax.tree.map(lambda v: jnp.empty((len(v), draws, *v.shape[2:]), v.dtype), forms)
    if draws:
        blocks = math.ceil(period / length) * (draws * thin // period)
        chains, record = lax.fori_loop(
            0, blocks, one_block, (chains, chains.sharding.place(record, 0))
        )
    return chains.states, *record


def _any_diverged(block: Block, thin: int, length: int) -> Array:
    """For each chain and kept draw, whether any of the block's transitions up to it diverged."""
    diverged = (block.faults() == int(Fault.ENERGY_ERROR))[:length]
    return diverged.reshape(-1, min(thin, length), diverged.shape[1]).any(1).T
