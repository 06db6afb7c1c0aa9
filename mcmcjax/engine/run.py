"""A run as one pytree, and the pure functions that move it on.

Only `advance` holds the model's loop. The rest is written against `namespace`, so `sample` can
evaluate it in NumPy or compile it, and `warmup` traces it.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.window import Phase, Window
from mcmcjax.core.arrays import (
    Array,
    PyTree,
    cast_floats,
    count_values,
    is_continuous,
    like,
    namespace,
    select,
    take,
    when,
)
from mcmcjax.core.euclidean import inner_states
from mcmcjax.diagnostics.superchains import Superchains, independent
from mcmcjax.engine.blocks import Rows, tuning_block
from mcmcjax.engine.burn_in import BurnIn, move_chains
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block, Evidence, Tally
from mcmcjax.engine.schedule import Schedule
from mcmcjax.tracing.target import TracedTarget

# A window keeps at most this many points and values. A longer one is thinned.
_MOST_POINTS, _MOST_VALUES = 1 << 12, 1 << 24


class WarmUp(NamedTuple):
    schedule: Schedule
    burn_in: BurnIn
    rows: Rows  # of the current window


class Run(NamedTuple):
    """The chains, with either the warm-up under way or the evidence of the sampling phase."""

    chains: Chains
    superchains: Superchains | None = None
    origin: PyTree = None  # where the chains started
    warm_up: WarmUp | None = None
    evidence: Evidence | None = None

    def placed(self) -> Self:
        """With each chain's values on its own device, and the rest on all."""
        place, warm_up, evidence = self.chains.sharding.place, self.warm_up, self.evidence
        if warm_up:
            warm_up = WarmUp(*place(warm_up[:2]), place(warm_up.rows, 1))
        if evidence:
            evidence = Evidence(*place(evidence[:3], 0), place(evidence.swaps))
        return type(self)(
            self.chains.placed(), place(self.superchains), place(self.origin, 0), warm_up, evidence
        )


def with_adapter(chains: Chains) -> Chains:
    """The chains with a fresh adapter for their kernel, and the kernel as it enters the warm-up."""
    dtype = jnp.result_type(1.0, *filter(is_continuous, jax.tree.leaves(chains.states.position)))
    adapter, kernel = cast_floats(adapter_for(chains.kernel, chains.states), dtype)
    return chains._replace(kernel=kernel, adapter=adapter).placed()


def start_warm_up(run: Run, schedule: Schedule, blank: Rows) -> Run:
    """The run at the start of its first window."""
    chains, xp = run.chains, namespace(run.chains.states)
    # NumPy's arrays grow with the window, and traced ones have their full size at once.
    size = 0 if xp is np else _window_rows(chains)
    rows = jax.tree.map(lambda v: xp.zeros((size, *v.shape[1:]), v.dtype), blank)
    burn_in = BurnIn.start(chains.size, jnp.result_type(1.0, blank.infos.acceptance_rate))
    return _next_window(run._replace(warm_up=WarmUp(schedule, burn_in, rows), evidence=None))


def start_sampling(run: Run, blank: Rows, follows_streaks: bool = False) -> Run:
    """The run with its kernel as tuned so far, and no warm-up."""
    evidence = Evidence.start(run.chains, blank, follows_streaks)
    return run._replace(
        chains=_begin(run.chains, int(Phase.SAMPLE)), warm_up=None, evidence=evidence
    ).placed()


def advance(run: Run, target: TracedTarget, rows: Rows, steps: Array) -> tuple[Run, Rows]:
    """Make `steps` transitions, which are written into `rows`, and take them in."""
    chains, rows = tuning_block(run.chains, target, rows, steps, None)
    return absorb(run._replace(chains=chains), Block(rows, steps))[0], rows


def absorb(run: Run, block: Block) -> tuple[Run, Tally]:
    """Take in the block that led to the chains: into the window, or else into the evidence."""
    if run.evidence is not None:
        evidence, tally = run.evidence.add(block)
        return run._replace(evidence=evidence).placed(), tally
    assert run.warm_up is not None
    schedule, burn_in, rows = run.warm_up
    stride = _stride(run.chains, schedule)
    if namespace(block) is np:
        new = take(block.rows, slice(-(schedule.done + 1) % stride, None, stride))
        rows = jax.tree.map(lambda *parts: np.concatenate(parts), rows, new)
    else:
        step = (jnp.arange(_window_rows(run.chains)) + 1) * stride - 1 - schedule.done
        is_new = (step >= 0) & (step < block.steps)
        rows = select(is_new, take(block.rows, jnp.where(is_new, step, 0)), rows)
    schedule = like(schedule._replace(done=schedule.done + block.steps), schedule)
    return run._replace(warm_up=WarmUp(schedule, burn_in, rows)).placed(), Tally.of(block)


def window_block(run: Run) -> Block:
    """The rows of the current window."""
    assert run.warm_up is not None
    schedule = run.warm_up.schedule
    return Block(run.warm_up.rows, schedule.done // _stride(run.chains, schedule))


def _window(run: Run) -> Window:
    assert run.warm_up is not None
    (schedule, _, rows), chains = run.warm_up, run.chains
    xp, stride = namespace(rows), _stride(chains, schedule)
    filled = xp.arange(len(rows.infos.acceptance_rate)) < schedule.done // stride
    worth = xp.minimum(stride / chains.kernel.memory(chains.dimension), 1.0)
    rows = cast_floats(rows, float) if xp is np else rows
    window = Window.of(inner_states(rows.states), rows.infos, filled, schedule.is_burning_in, worth)
    return window._replace(states=rows.states)


def end_window(run: Run, evaluate: Callable[[PyTree], Any]) -> tuple[Run, Array]:
    """Learn from a full window, and begin the next. Also gives which chains were moved."""
    assert run.warm_up is not None
    (schedule, burn_in, rows), chains = run.warm_up, run.chains
    window, tuning = _window(run)._replace(evaluate=evaluate), (chains.adapter, chains.kernel)
    # Where NumPy raises for a singular fit, JAX gives NaN. Either way the last fit stays.
    with contextlib.suppress(np.linalg.LinAlgError):
        learns = schedule.phase < int(Phase.SETTLE)
        tuning = when(
            learns, lambda: like(chains.adapter.refit(chains.kernel, window), tuning), tuning
        )
    chains = chains._replace(adapter=tuning[0], kernel=tuning[1])
    xp, dimension = namespace(window), chains.dimension

    def follow_burn_in() -> tuple[BurnIn, Any, Array]:
        memory = chains.kernel.memory(dimension)
        inner = window._replace(states=inner_states(window.states))
        new, stalled, steady = burn_in.observe(inner, chains.kernel, schedule, memory, dimension)
        if chains.kernel.couples_chains:
            # Copies of too few walkers would span a subspace, which an ensemble never leaves.
            stalled &= steady.sum() > dimension
        own = new.level, chains.states
        (level, states), moved = when(
            stalled.any(),
            lambda: move_chains(own, stalled, steady, chains, independent(run.superchains)),
            (own, stalled),
        )
        return new._replace(level=level), states, moved

    unchanged = burn_in, chains.states, xp.zeros(chains.size, bool)
    burn_in, states, moved = when(schedule.is_burning_in, follow_burn_in, unchanged)
    warm_up = WarmUp(schedule, burn_in, take(rows, slice(0)) if xp is np else rows)
    return _next_window(run._replace(chains=chains._replace(states=states), warm_up=warm_up)), moved


def _next_window(run: Run) -> Run:
    assert run.warm_up is not None
    (schedule, burn_in, rows), chains = run.warm_up, run.chains
    memory = chains.kernel.memory(chains.dimension)
    schedule = schedule.following(chains.adapter, burn_in.is_over, memory, chains.size)
    return run._replace(
        chains=_begin(chains, schedule.phase), warm_up=WarmUp(schedule, burn_in, rows)
    ).placed()


def _begin(chains: Chains, phase: Any) -> Chains:
    tuning = chains.adapter, chains.kernel
    adapter, kernel = like(chains.adapter.begin(chains.kernel, phase), tuning)
    return chains._replace(kernel=kernel, adapter=adapter)


def _window_rows(chains: Chains) -> int:
    return max(4, min(_MOST_POINTS // chains.size, _MOST_VALUES // count_values(chains.states)))


def _stride(chains: Chains, schedule: Schedule) -> Array:
    return (schedule.length - 1) // _window_rows(chains) + 1
