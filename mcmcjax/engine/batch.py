"""The engine's steps for several runs at once. Every leaf has a leading axis of runs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mcmcjax.core.arrays import Array, like, select, take
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.chains import Chains, evaluator, transition
from mcmcjax.engine.compiling import compiled
from mcmcjax.engine.evidence import Block, Tally
from mcmcjax.engine.landmarks import Landmarks
from mcmcjax.engine.run import Run, end_window
from mcmcjax.tracing.target import TracedTarget


@compiled(donate_argnames="rows")
def transitions(
    chains: Chains, targets: TracedTarget, rows: Rows, steps: Array
) -> tuple[Chains, Rows, Tally]:
    """Each run makes its own count of transitions, into its first rows, and then waits."""

    def body(step: Array, loop: tuple[Chains, Rows]) -> tuple[Chains, Rows]:
        moved, infos = jax.vmap(transition)(loop[0], targets, None)
        old = jax.tree.map(lambda v: lax.dynamic_index_in_dim(v, step, 1, False), loop[1])
        chains, row = select(step < steps, (moved, Rows(moved.states, infos)), (loop[0], old))
        rows = jax.tree.map(
            lambda v, new: lax.dynamic_update_index_in_dim(v, new, step, 1), loop[1], row
        )
        return chains, rows

    chains, rows = lax.fori_loop(np.int32(0), steps.max(), body, (chains, rows))
    return chains, rows, jax.vmap(Tally.of)(Block(rows, steps))


def end_windows(runs: Run, targets: TracedTarget) -> tuple[Run, Array, Landmarks]:
    """`end_window` and the window's landmarks. The rows hold its last transitions."""

    def one(run: Run, target: TracedTarget) -> tuple[Run, Array, Landmarks]:
        assert run.warm_up is not None
        schedule, _, rows = run.warm_up
        run = run._replace(
            warm_up=run.warm_up._replace(schedule=schedule._replace(done=schedule.length))
        )
        following, moved = end_window(run, evaluator(run.chains, target))
        block = Block(rows, jnp.minimum(schedule.length, len(rows.infos.acceptance_rate)))
        landmarks = Landmarks.of(block, following.chains.kernel.covariance)
        return with_rows(like(following, run), None), moved, landmarks

    return jax.vmap(one)(runs, targets)


def with_rows(run: Run, rows: Rows | None) -> Run:
    assert run.warm_up is not None
    return run._replace(warm_up=run.warm_up._replace(rows=rows))  # type: ignore[arg-type]


def slopes(chains: Chains, targets: TracedTarget, x: Array) -> tuple[Array, Array]:
    """The log densities and gradients at flat positions with axes (run, point, coordinate)."""

    def one(chains: Chains, target: TracedTarget, x: Array) -> tuple[Array, Array]:
        like = take(chains.states, 0)
        points = jax.vmap(lambda each: like.moved_to(target, each))(x)
        return points.log_density, points.gradient

    return jax.vmap(one)(chains, targets, x)
