"""Sums and draws over the paths of discrete Markov chains (Rabiner 1989).

A table has axes (pair, ...), and steps along one of the rest. Its entry at a step is the log weight
of that step, when the even steps have the pair's first value and the odd steps its second.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mcmcjax.core.arrays import Array

# This stands for -inf, since a logsumexp of only -inf has a NaN gradient.
_IMPOSSIBLE = -1e30


def choice(log_weights: Array, uniforms: Array) -> Array:
    """Draws of an index along the first axis, by inverting the distribution function."""
    totals = jnp.exp(log_weights - log_weights.max(0)).cumsum(0)
    return (totals < uniforms * totals[-1]).sum(0)


def log_total(table: Array, axis: int) -> Array:
    """The log of the sum over all paths, for each chain."""
    total = jax.nn.logsumexp(_forward(_steps(table, axis))[-1], 0)
    return jnp.where(total > _IMPOSSIBLE / 2, total, -jnp.inf)


def marginals(table: Array, axis: int) -> Array:
    """In place of each step's weight, that of all paths that take the step, up to a factor."""
    steps = _steps(table, axis)
    before = _forward(steps)[:-1, :, None]
    after = _forward(steps[::-1].swapaxes(1, 2))[:-1][::-1, None]
    weights = _alternated(before + steps + after)
    return jnp.moveaxis(weights.reshape(len(steps), len(table), *steps.shape[3:]), 0, axis + 1)


def path(table: Array, uniforms: Array, axis: int) -> Array:
    """A draw of each chain's path, by sampling backwards from the forward sums."""
    steps, uniforms = _steps(table, axis), jnp.moveaxis(uniforms, axis, 0)
    sums = _forward(steps)[1:]

    def back(ahead: jax.Array, row: tuple[Array, Array, Array]) -> tuple[jax.Array, Array]:
        so_far, step, uniform = row
        drawn = choice(so_far + ahead, uniform)
        return jnp.take_along_axis(step, drawn[None, None], axis=1, mode="clip")[:, 0], drawn

    _, drawn = lax.scan(back, jnp.zeros_like(sums[0]), (sums, steps, uniforms), reverse=True)
    return jnp.moveaxis(drawn, 0, axis)


def _steps(table: Array, axis: int) -> Array:
    """The log weights of the transitions, with axes (step, previous value, value, ...)."""
    count, table = math.isqrt(len(table)), jnp.moveaxis(table, axis + 1, 0)
    pairs = table.reshape(len(table), count, count, *table.shape[2:])
    return _alternated(jnp.maximum(pairs, _IMPOSSIBLE))


def _alternated(pairs: Array) -> Array:
    is_odd = (np.arange(len(pairs)) % 2 == 1).reshape(-1, *[1] * (pairs.ndim - 1))
    return jnp.where(is_odd, pairs, pairs.swapaxes(1, 2))


def _forward(steps: Array) -> Array:
    """The log weight of all paths to each value, before the first step and after each."""

    def advance(sums: jax.Array, step: Array) -> tuple[jax.Array, jax.Array]:
        following = jax.nn.logsumexp(sums[:, None] + step, 0)
        return following, following

    # The first step does not depend on a value before it, so the weights of those add up to one.
    first = jnp.full(steps.shape[2:], -math.log(steps.shape[1]), steps.dtype)
    return jnp.concatenate([first[None], lax.scan(advance, first, steps)[1]])
