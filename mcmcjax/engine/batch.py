"""Transitions and gradients of one model on several data sets, along a leading axis of each leaf.

An accelerator takes all `at_once`. A CPU takes them in turn, so that none waits for another.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mcmcjax.core.arrays import Array, PyTree
from mcmcjax.core.layout import Layout
from mcmcjax.engine.blocks import Rows, blank_rows, tuning_block
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.compiling import compiled
from mcmcjax.tracing.target import TracedTarget

ROWS = 32


@compiled(static_argnames="at_once")
def transitions(
    chains: Chains, targets: TracedTarget, steps: Array, drawn: Any, at_once: bool
) -> tuple[Any, Rows]:
    """The states after each member's own count of `steps`, up to `ROWS`, and the rows of those."""

    def one(chains: Chains, target: TracedTarget, steps: Array, drawn: Any) -> tuple[Any, Rows]:
        blank = blank_rows(chains, target, jax.tree.map(lambda v: v[0], drawn))
        rows = jax.tree.map(lambda v: jnp.zeros((ROWS, *v.shape[1:]), v.dtype), blank)
        chains, rows = tuning_block(chains, target, rows, steps, drawn)
        return chains.states, rows

    return _each(one, at_once, chains, targets, steps, drawn)


@compiled(static_argnames="at_once")
def slopes(
    targets: TracedTarget, layout: Layout, x: Array, is_wanted: Array, at_once: bool
) -> tuple[Array, Array]:
    """The log densities and gradients at flat positions with axes (member, point, coordinate)."""

    def one(target: TracedTarget, x: Array, is_wanted: Array) -> tuple[Array, Array]:
        slope = jax.value_and_grad(lambda point: target(layout.unravel(point)).astype(x.dtype))
        return lax.cond(is_wanted, jax.vmap(slope), lambda x: (x[:, 0], x), x)

    return _each(one, at_once, targets, x, is_wanted)


def _each(function: Callable[..., Any], at_once: bool, *arguments: PyTree) -> Any:
    if at_once:
        return jax.vmap(function)(*arguments)
    return lax.map(lambda own: function(*own), arguments)
