"""The compiled loop that moves a group of chains at every row of settings, and keeps only sums.

A chain draws the same random numbers in each row, so the noise is made once and a measured curve is
smooth. An accelerator moves all the rows at once, in loops of static length. A CPU takes one row at
a time, which stays in its cache, with lengths that are traced so that one program serves every run.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mcmcjax.core.arrays import Array, like, take
from mcmcjax.core.kernel import Kernel, evaluations
from mcmcjax.core.layout import Layout
from mcmcjax.core.module import Module
from mcmcjax.core.noise import Noise
from mcmcjax.engine.compiling import compiled
from mcmcjax.scaling.settings import with_settings
from mcmcjax.tracing.program import Program
from mcmcjax.tracing.target import TracedTarget

_UNROLLED = 32  # The CPU's compiler writes out an axis this short, and then cannot vectorise it.
_NOISE_NUMBERS, _NOISE_STEPS = 2**17, (8, 32)
_BEFORE_THE_FIRST = np.uint32(2**32 - 1)


class Model(Module):
    """All that the loop reads but never changes.

    names: of the kernel's fields that a row sets.
    centre: the observable's mean, roughly.
    signs: those of the sketch, or None if the observable is recorded whole.
    """

    kernel: Kernel
    target: TracedTarget
    layout: Layout
    names: tuple[str, ...]
    observable: Program | None
    centre: Array
    signs: Array | None
    rows: Array
    seed: Array

    def kernel_at(self, row: Array) -> Any:
        return with_settings(self.kernel, dict(zip(self.names, row, strict=True)))

    def features(self, state: Any) -> Array:
        if self.observable is None:
            return self.layout.ravel(state.position).astype(self.centre.dtype)
        observe = jax.vmap(self.observable) if self.kernel.couples_chains else self.observable
        return observe(state.position)

    def sketch(self, features: Array) -> Array:
        """Features added up with random signs, which keeps the mean of every inner product."""
        flat = features.ravel() * math.prod(features.shape[:-1]) ** -0.5
        if self.signs is None:
            return flat
        flat = jnp.pad(flat, (0, self.signs.size - flat.size))
        return (flat.reshape(self.signs.shape) * self.signs).sum(0)

    def with_no_sums(self, state: Any) -> tuple[Any, Sums]:
        zeros = jnp.zeros_like(self.features(state))
        return state, Sums(jnp.zeros(3, zeros.dtype), zeros, zeros)

    def reduced(self, sums: Sums) -> Sums:
        """With the jumps of all features as one, and the features as a sketch."""
        return Sums(sums.totals, sums.squared_jumps.sum(-1).mean(), self.sketch(sums.features))

    def summary(self, state: Any, reduced: Sums) -> Summary:
        square = (self.sketch(self.features(state) - self.centre) ** 2).sum()
        last = jnp.stack([reduced.squared_jumps, square])
        return Summary(jnp.concatenate([reduced.totals, last]), reduced.features)


class Sums(NamedTuple):
    """One chain's, over the transitions of a block so far."""

    totals: Array  # of the acceptance, the moves and the evaluations
    squared_jumps: Array  # of each feature
    features: Array


class Summary(NamedTuple):
    """One chain's block. A population's figures are means over its walkers.

    scalars: the sums of the acceptance, the moves, the evaluations and the squared jumps, and the
        squared length of the centred observable's sketch at the end.
    sums: of that sketch.
    """

    scalars: Array
    sums: Array


@compiled()
def initial_states(model: Model, chains: Array, starts: Array) -> Any:
    """With axes (row, chain, ...)."""

    def start(row: Array, chain: Array, x: Array) -> Any:
        if x.ndim > 1:
            walkers = chain * np.uint32(len(x)) + lax.iota(np.uint32, len(x))
            return jax.vmap(start, (None, 0, 0))(row, walkers, x)
        kernel, noise = model.kernel_at(row), Noise(model.seed, _BEFORE_THE_FIRST, chain)
        state = kernel.init_with_noise(noise, model.target, model.layout.unravel(x))
        if hasattr(kernel, "equilibrated"):
            return kernel.equilibrated(noise.stream(0).key(), model.target, state)
        return state

    each = jax.vmap(jax.vmap(start, (None, 0, 0)), (0, None, None))
    return model.target.run_kernel(each, model.rows, chains, starts)


@compiled(static_argnames=("blocks", "gap"))
def advance_at_once(
    model: Model, chains: Array, states: Any, first: Array, blocks: int, gap: int
) -> tuple[Any, Summary]:
    """`blocks` blocks of `gap` transitions. The summaries have axes (block, row, chain, ...)."""

    def step(carry: Any, clock: Array) -> tuple[Any, None]:
        each_row = jax.vmap(lambda row, own: _transition(model, row, clock, chains, None, own, 0))
        return each_row(model.rows, carry), None

    def block(states: Any, clock: Array) -> tuple[Any, Summary]:
        carry = jax.vmap(jax.vmap(model.with_no_sums))(states)
        (states, sums), _ = lax.scan(step, carry, clock + lax.iota(np.uint32, gap))
        summarise = jax.vmap(jax.vmap(model.summary))
        return states, summarise(states, jax.vmap(jax.vmap(model.reduced))(sums))

    clocks = first + np.uint32(gap) * lax.iota(np.uint32, blocks)
    return model.target.run_kernel(lambda states: lax.scan(block, states, clocks), states)


@compiled(donate_argnames="record")
def advance_in_turn(
    model: Model, chains: Array, states: Any, record: Summary, counts: tuple[Array, ...]
) -> tuple[Any, Summary]:
    """`advance_at_once` for some first rows, which writes over the first blocks of a `record`.

    counts: the first transition, and how many rows, blocks and transitions in a block.
    """
    first, rows, blocks, gap = counts
    size = model.kernel.normals_per_step(take(states, 0)) or 0
    # With the chains along the last axis, a sum over coordinates fills the CPU's vectors. JAX moves
    # them to the front again for a gradient.
    is_across = size and len(chains) > _UNROLLED and getattr(states, "gradient", None) is None
    axis = -1 if is_across else 0
    span = int(np.clip(_NOISE_NUMBERS // (size * len(chains)), *_NOISE_STEPS)) if size else 1

    def draw(clock: Array) -> Any:
        return jax.vmap(lambda chain: Noise(model.seed, clock, chain).draw(size), 0, axis)(chains)

    def some_steps(index: Array, carry: Any, clock: Array) -> Any:
        clock, count = clock + index * span, jnp.minimum(span, gap - index * span)
        carry, drawn = carry
        if size:
            drawn = _loop(count, lambda i, drawn: _updated(drawn, draw(clock + i), i), drawn)

        def in_row(r: Array, carry: Any) -> Any:
            def step(i: Any, own: Any) -> Any:
                row, noise = _entry(model.rows, r), _entry(drawn, i)
                return _transition(model, row, clock + i, chains, noise, own, axis)

            states, before = _entry(carry, r)
            own = jax.vmap(model.with_no_sums, axis, axis)(states)
            # XLA moves a kernel's own noise out of the loop over rows only if no loop lies between.
            states, sums = _loop(count, step, own) if size else step(np.uint32(0), own)
            added = jax.vmap(model.reduced, axis, axis)(sums)
            return _updated(carry, (states, jax.tree.map(jnp.add, before, added)), r)

        return _loop(rows, in_row, carry), drawn

    def block(index: Array, carry: tuple[Any, Summary, Any]) -> tuple[Any, Summary, Any]:
        states, record, drawn = carry
        form = jax.eval_shape(lambda s: each(model.reduced)(each(model.with_no_sums)(s)[1]), states)
        steps = functools.partial(some_steps, clock=first + index * gap)
        start = (states, jax.tree.map(jnp.zeros_like, form)), drawn
        (states, sums), drawn = _loop((gap + span - 1) // span, steps, start)
        return states, _updated(record, each(model.summary, 0)(states, sums), index), drawn

    def each(function: Any, result_axis: int = axis) -> Any:
        return jax.vmap(jax.vmap(function, axis, result_axis))

    def all_blocks(states: Any, record: Summary) -> tuple[Any, Summary]:
        form = jax.eval_shape(draw, first) if size else None
        drawn = jax.tree.map(lambda leaf: jnp.zeros((span, *leaf.shape), leaf.dtype), form)
        states = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 1, axis or 1), states)
        states, record, _ = _loop(blocks, block, (states, record, drawn))
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis or 1, 1), states), record

    return model.target.run_kernel(all_blocks, states, record)


def _transition(
    model: Model, row: Array, clock: Array, chains: Array, drawn: Any, carry: Any, axis: int
) -> Any:
    """Move the chains of one row, which lie along `axis`, and add to their sums."""
    shared = model.kernel_at(row).share(Noise(model.seed, clock).shared_uniform())

    def move(chain: Array, drawn: Any, carry: tuple[Any, Sums]) -> tuple[Any, Sums]:
        state, sums = carry
        noise = Noise(model.seed, clock, chain, drawn)
        moved, info = shared.step_with_noise(noise, model.target, state)
        after, accepted = model.features(moved), getattr(info, "accepted", None)
        rate = info.acceptance_rate
        scalars = rate, rate if accepted is None else accepted, evaluations(info)
        totals = jnp.stack([jnp.asarray(value, after.dtype).mean() for value in scalars])
        added = Sums(totals, (after - model.features(state)) ** 2, after - model.centre)
        return moved, jax.tree.map(jnp.add, sums, added)

    return like(jax.vmap(move, axis, axis)(chains, drawn, carry), carry)


def _loop[T](count: Array, body: Any, carry: T) -> T:
    return lax.fori_loop(np.uint32(0), count, body, carry)


def _entry[T](tree: T, index: Array) -> T:
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, 0, False), tree)


def _updated[T](tree: T, entry: T, index: Array) -> T:
    return jax.tree.map(lambda a, b: lax.dynamic_update_index_in_dim(a, b, index, 0), tree, entry)
