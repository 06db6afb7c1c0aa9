"""The compiled loop that moves every chain at every row of settings, and keeps only sums.

A chain draws the same random numbers in each row, so the noise is made once and a measured curve is
smooth. An accelerator takes the whole batch at once. A CPU takes it in groups of chains that fit its
cache, one group to a core; the grouping does not change the random numbers.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mcmcjax.core.arrays import Array, cast_floats, like
from mcmcjax.core.kernel import Kernel, evaluations
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import count_cores
from mcmcjax.core.module import Module
from mcmcjax.core.noise import Noise
from mcmcjax.core.precision import platform, working_precision
from mcmcjax.engine.compiling import compiled
from mcmcjax.scaling.experiment import Experiment
from mcmcjax.scaling.settings import with_settings
from mcmcjax.tracing.advice import explaining
from mcmcjax.tracing.program import Program
from mcmcjax.tracing.target import TracedTarget

BLOCKS = 32  # in a `Series`
SKETCH_WIDTH = 1024
# Totals stay accurate in float32 for this many steps. The host adds blocks up in float64.
_LONGEST_BLOCK = 4096
# How many coordinates move in one operation.
_CPU_NUMBERS, _ACCELERATOR_NUMBERS = 2**12, 2**27
_BEFORE_THE_FIRST = np.uint32(2**32 - 1)
_FIELDS_OF_THE_POSITION = {"position", "x", "layout", "log_density", "gradient"}


class Totals(NamedTuple):
    """Sums over transitions, with axes (row, chain). A population's are means over its walkers."""

    acceptance: Any
    moves: Any
    squared_jump: Any
    gradients: Any


class Series(NamedTuple):
    """Successive blocks of transitions, with axes (row, chain, block, ...).

    means: of the centred observable over each block, as a sketch.
    squares: the squared length of that sketch at the end of each block.
    """

    totals: Totals
    means: Any
    squares: Any


class _Model(Module):
    """All that the loop reads but never changes."""

    kernel: Kernel
    target: TracedTarget
    layout: Layout
    names: tuple[str, ...]
    observable: Program | None
    centre: Array
    signs: Array | None

    def kernel_at(self, row: Array) -> Any:
        return with_settings(self.kernel, dict(zip(self.names, row, strict=True)))

    def features(self, state: Any) -> Array:
        if self.observable is None:
            return self.layout.ravel(state.position).astype(self.centre.dtype)
        observe = jax.vmap(self.observable) if self.kernel.couples_chains else self.observable
        return observe(state.position)

    def sketch(self, features: Array) -> Array:
        """Features added up with random signs, which keeps the mean of every inner product."""
        flat = features.reshape(*features.shape[:2], -1)
        if self.signs is None:
            return flat
        flat = jnp.pad(flat, [(0, 0), (0, 0), (0, self.signs.size - flat.shape[-1])])
        return (flat.reshape(*flat.shape[:2], *self.signs.shape) * self.signs).sum(-2)


class Group:
    """Some of the chains, at every row of settings."""

    def __init__(
        self, model: _Model, rows: Array, seed: Array, chains: Array, starts: Array, at_once: bool
    ) -> None:
        self.clock, self._at_once = 0, at_once
        self._fixed = model, *jax.device_put((rows, seed, chains))
        self._states = _initial_states(*self._fixed, starts)

    @property
    def positions(self) -> np.ndarray:
        """Flat, with axes (row, chain, ...)."""
        return self._fixed[0].layout.ravel(jax.device_get(self._states).position)

    def burn_in(self, steps: int) -> None:
        """Let a variable such as a momentum settle, if the state has one that may start off."""
        state, kernel = self._states, self._fixed[0].kernel
        fields = getattr(state, "_fields", None) or getattr(state, "__dataclass_fields__", [None])
        if not (set(fields) <= _FIELDS_OF_THE_POSITION or hasattr(kernel, "equilibrated")):
            self.advance(steps)

    def advance(self, steps: int) -> Totals:
        """Make this many transitions."""
        return self.average(steps)[0]

    def average(self, steps: int) -> tuple[Totals, np.ndarray]:
        """`advance`, which also gives each chain's mean as in a `Series`."""
        totals: Any = 0.0
        means: Any = 0.0
        for length in np.diff([*range(0, steps, _LONGEST_BLOCK), steps]).tolist():
            series = jax.device_get(self._run(1, length))
            totals = totals + np.array([total[0] for total in series.totals], float)
            means = means + series.means[0] * np.float64(length / steps)
        return Totals(*totals), means

    def record(self, gap: int) -> Series:
        """Make `BLOCKS` blocks of `gap` transitions."""
        series = cast_floats(jax.device_get(self._run(BLOCKS, gap)), np.float64)
        return jax.tree.map(lambda values: np.moveaxis(values, 0, 2), series)

    def _run(self, blocks: int, gap: int) -> Series:
        # One program serves every length on a CPU. An accelerator would wait for the host in it.
        lengths = (blocks, gap) if self._at_once else np.array([blocks, gap], np.uint32)
        advance = _advance_at_once if self._at_once else _advance_in_turn
        self._states, series = advance(*self._fixed, self._states, np.uint32(self.clock), lengths)
        self.clock += blocks * gap
        return series


def sweep[T](
    experiment: Experiment,
    rows: np.ndarray,
    seed: np.ndarray,
    work: Callable[[Group], T],
    chains: int | None = None,
    width: float = SKETCH_WIDTH,
) -> T:
    """What `work` makes of each group of chains, as arrays with axes (row, chain, ...).

    chains: run only the first groups, which hold at least this many.
    width: of the sketch. An observable that is no wider is recorded as it is.
    """
    ensemble, observable, count = experiment.ensemble, experiment.observable, experiment.chains
    at_once, rows = platform() != "cpu", np.asarray(rows, ensemble.dtype)
    size = _group_size(count, ensemble.starts[0].size, len(rows), at_once)
    features, signs = experiment.walkers * observable.mean.size, None
    if features > width:
        shape = math.ceil(features / width), int(width)
        signs = np.random.default_rng(seed).choice(np.array([-1, 1], ensemble.dtype), shape)
    centre = observable.mean.astype(ensemble.dtype)
    fields = *experiment.traced, ensemble.layout, experiment.names, observable.program
    with working_precision(ensemble.dtype):
        model = jax.device_put(_Model(*fields, centre, signs))

    def run_group(first: int) -> T:
        # The last group may wrap around, which keeps every group the same shape.
        numbers = np.arange(first, first + size, dtype=np.uint32)
        starts = ensemble.starts[numbers % count].astype(ensemble.dtype)
        with explaining("The kernel or the log density"), working_precision(ensemble.dtype):
            return work(Group(model, rows, seed, numbers, starts, at_once))

    with ThreadPoolExecutor(1 if at_once else count_cores()) as pool:
        groups = list(pool.map(run_group, range(0, min(chains or count, count), size)))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[:, :count], *groups)


def _group_size(chains: int, numbers: int, rows: int, at_once: bool) -> int:
    """The chains in each of some nearly equal groups."""
    if at_once:
        room = _ACCELERATOR_NUMBERS // (rows * (numbers + BLOCKS * min(numbers, SKETCH_WIDTH)))
    else:
        # Several groups keep every core busy, and let a pilot run just one of them.
        room = min(_CPU_NUMBERS // numbers, max(chains // 8, min(chains // 2, 32)))
    return math.ceil(chains / math.ceil(chains / max(room, 1)))


@compiled()
def _initial_states(model: _Model, rows: Array, seed: Array, chains: Array, starts: Array) -> Any:
    def start(row: Array, chain: Array, x: Array) -> Any:
        if x.ndim > 1:
            walkers = chain * np.uint32(len(x)) + lax.iota(np.uint32, len(x))
            return jax.vmap(start, (None, 0, 0))(row, walkers, x)
        kernel, noise = model.kernel_at(row), Noise(seed, _BEFORE_THE_FIRST, chain)
        state = kernel.init_with_noise(noise, model.target, model.layout.unravel(x))
        if hasattr(kernel, "equilibrated"):
            return kernel.equilibrated(noise.stream(0).key(), model.target, state)
        return state

    each = jax.vmap(jax.vmap(start, (None, 0, 0)), (0, None, None))
    return model.target.run_kernel(each, rows, chains, starts)


def _advance(
    mapped: Callable[..., Any],
    model: _Model,
    rows: Array,
    seed: Array,
    chains: Array,
    states: Any,
    first: Array,
    lengths: Any,
) -> tuple[Any, Series]:
    blocks, gap = lengths
    features = jax.vmap(jax.vmap(model.features))
    form = jax.eval_shape(features, states)
    walkers = math.prod(form.shape[2:-1])

    def transition(clock: Array, row: Array, carry: tuple[Any, Totals, Array]) -> Any:
        (states, *sums), noise = carry, Noise(seed, clock)
        shared = model.kernel_at(row).share(noise.shared_uniform())

        def move(chain: Array, state: Any) -> tuple[Any, list[Any]]:
            moved, info = shared.step_with_noise(noise._replace(chain=chain), model.target, state)
            after = model.features(moved)
            # On a CPU, a product with ones is quicker than a sum.
            jump = (after - model.features(state)) ** 2 @ jnp.ones(after.shape[-1], after.dtype)
            each = info.acceptance_rate, jump > 0, jump, evaluations(info)
            totals = Totals(*(jnp.asarray(value, after.dtype).mean() for value in each))
            return moved, [totals, after - model.centre]

        moved, added = jax.vmap(move)(chains, states)
        return like((moved, *jax.tree.map(jnp.add, sums, added)), carry)

    def block(index: Array, states: Any) -> tuple[Any, Series]:
        def step(i: Array, carry: Any) -> Any:
            clock = first + jnp.uint32(index * gap + i)
            return mapped(functools.partial(transition, clock))(rows, carry)

        zeros = jnp.zeros(form.shape[:2], form.dtype)
        start = states, Totals(zeros, zeros, zeros, zeros), jnp.zeros_like(form)
        states, totals, sums = lax.fori_loop(0 * gap, gap, step, start)
        squares = (model.sketch(features(states) - model.centre) ** 2).sum(-1) / walkers
        means = model.sketch(sums) / (jnp.asarray(gap, form.dtype) * walkers**0.5)
        return states, Series(totals, means, squares)

    def all_blocks(states: Any) -> tuple[Any, Series]:
        if isinstance(blocks, int):
            return lax.scan(lambda states, i: block(i, states), states, np.arange(blocks))

        def record(index: Array, carry: tuple[Any, Series]) -> tuple[Any, Series]:
            states, series = block(index, carry[0])
            return states, _updated(carry[1], series, index)

        zeros = jnp.zeros((BLOCKS, *form.shape[:2]), form.dtype)
        sketch = jax.eval_shape(model.sketch, form)
        means = lax.empty((BLOCKS, *sketch.shape), form.dtype)
        series = Series(Totals(zeros, zeros, zeros, zeros), means, zeros)
        return lax.fori_loop(np.uint32(0), blocks, record, (states, series))

    return model.target.run_kernel(all_blocks, states)


def _in_turn[T](update: Callable[[Array, T], T]) -> Callable[[Array, T], T]:
    """`vmap(update)` as a loop in place. On a CPU, `vmap` would remake the noise for each row."""

    def mapped(rows: Array, carry: T) -> T:
        def update_row(i: Array, carry: T) -> T:
            return _updated(carry, update(rows[i], jax.tree.map(lambda leaf: leaf[i], carry)), i)

        return lax.fori_loop(0, len(rows), update_row, carry)

    return mapped


def _updated[T](tree: T, entry: T, index: Array) -> T:
    return jax.tree.map(lambda a, b: lax.dynamic_update_index_in_dim(a, b, index, 0), tree, entry)


_advance_in_turn = compiled()(functools.partial(_advance, _in_turn))
_advance_at_once = compiled(static_argnames="lengths")(functools.partial(_advance, jax.vmap))
