"""Exact updates of discrete parameters, by evaluating the density at each of their values."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, is_continuous, like, map_at_most
from mcmcjax.core.constraint import Integer
from mcmcjax.core.kernel import Fault, Info, Kernel, State
from mcmcjax.core.layout import Layout
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import Density, LogDensity, Target

MOST_VALUES = 256  # that are all tried at once
WINDOW = 16


class Enumerate(Kernel):
    """Draw boolean and integer parameters from their exact conditional distribution.

    A block with up to 256 joint values is drawn whole. A larger one is swept one entry at a time,
    by Liu's (1996) rule, which leaves the current value more often than a fresh draw would. An
    entry with more values, or without bounds, is drawn among 16 evenly spaced ones around it.
    """

    def memory(self, dimension: int) -> float:
        return 1.0

    def evaluations_at_once(self, target: Density, position: PyTree) -> int:
        _, counts = _ranges(target, position)
        if _is_drawn_whole(counts):
            return int(counts.prod())
        return int(np.where(counts > MOST_VALUES, WINDOW, counts).max()) - 1 or 1

    def init(self, target: LogDensity, position: PyTree) -> State:
        state = super().init(target, position)
        for name, _, leaf in Target.of(target).parameters(state.position):
            if is_continuous(leaf):
                raise TypeError(
                    f"Enumerate draws discrete values, but {name} is real. Declare it "
                    "mj.constraints.integer(lo, hi), or start it at a boolean."
                )
        return state

    def step(self, key: Array, target: LogDensity, state: State) -> tuple[State, Info]:
        layout, dtype = Layout.of(state.position), state.log_density.dtype
        lowest, counts = _ranges(Target.of(target), state.position)

        def position_of(z: Array) -> PyTree:
            return like(layout.unravel(z), state.position)

        def log_densities(candidates: Array) -> Array:
            most = Target.of(target).most_at_once()
            return map_at_most(most, lambda z: target(position_of(z)), candidates).astype(dtype)

        z: Array = jnp.asarray(layout.ravel(state.position), int)
        update = _draw_whole if _is_drawn_whole(counts) else _sweep
        z, log_density, worst, n_steps = update(
            Noise.of(key), log_densities, z, state.log_density, lowest, counts
        )
        fault = jnp.where(worst == jnp.inf, np.int8(Fault.INFINITE_DENSITY), np.int8(Fault.NONE))
        info = Info(jnp.ones((), dtype), jnp.array(True), fault, jnp.int32(n_steps))
        return State(position_of(z), log_density), info


def _ranges(target: Density, position: PyTree) -> tuple[np.ndarray, np.ndarray]:
    """The lowest value and the count of values of each entry. The count may be infinite."""
    ranges, sizes = [], []
    for _, constraint, leaf in target.parameters(position):
        if leaf.dtype == bool:
            constraint = Integer(0, 1)
        is_finite = isinstance(constraint, Integer) and constraint.count
        ranges.append((constraint.lower, constraint.count) if is_finite else (0, np.inf))  # type: ignore[attr-defined]
        sizes.append(leaf.size)
    lowest, counts = np.repeat(ranges, sizes, axis=0).T
    return lowest.astype(int), counts


def _is_drawn_whole(counts: np.ndarray) -> bool:
    return np.log(counts).sum() <= math.log(MOST_VALUES + 0.5)


def pick(uniform: Array, log_weights: Array) -> tuple[Array, Array]:
    """An index drawn in proportion to the weights, and the log of their sum."""
    top = log_weights.max()
    totals = jnp.exp(log_weights - top).cumsum()
    return (totals[:-1] < uniform * totals[-1]).sum(), top + jnp.log(totals[-1])


def _usable(log_densities: Array) -> Array:
    return jnp.where(jnp.isfinite(log_densities), log_densities, -jnp.inf)


def _draw_whole(
    noise: Noise, evaluate: Callable[..., Array], z: Array, current: Array, lowest: Any, counts: Any
) -> tuple[Array, Array, Array, int]:
    candidates = jnp.asarray(lowest + np.array(list(np.ndindex(*counts.astype(int)))), z.dtype)
    values = evaluate(candidates)
    index, _ = pick(noise.uniforms(1, current.dtype)[0], _usable(values))
    return candidates[index], values[index], jnp.nanmax(values), len(candidates)


def _sweep(
    noise: Noise, evaluate: Callable[..., Array], z: Array, current: Array, lowest: Any, counts: Any
) -> tuple[Array, Array, Array, int]:
    is_wide = counts > MOST_VALUES
    counts = np.where(is_wide, WINDOW, counts).astype(int)
    shifts = np.arange(1, max(counts.max(), 2))
    uniforms = noise.uniforms(4 * len(z), current.dtype).reshape(-1, 4)

    def update(loop: tuple[Any, ...], entry: tuple[Array, ...]) -> tuple[Any, None]:
        (z, current, worst), (site, low, count, wide, uniform) = loop, entry
        spacing: Any = 1
        if is_wide.any():
            # The window is placed at random, so that each of its values would choose it as often.
            spacing = jnp.where(wide, 4 ** jnp.minimum(-jnp.log2(uniform[2]), 10).astype(int), 1)
            low = jnp.where(wide, z[site] - spacing * (uniform[3] * WINDOW).astype(int), low)
        others = low + spacing * (((z[site] - low) // spacing + shifts) % count)
        values = evaluate(jnp.where(jnp.arange(len(z)) == site, others[:, None], z))
        log_weights = jnp.where(shifts < count, _usable(values), -jnp.inf)

        # Propose one of the other values by its weight, and compare the weights left behind.
        index, log_there = pick(uniform[0], log_weights)
        _, log_back = pick(uniform[0], jnp.where(shifts == index + 1, current, log_weights))
        # Equal weights must not always swap, or a sweep would cycle.
        log_ratio = log_there - log_back
        moves = jnp.log(uniform[1]) < jnp.minimum(log_ratio, log_ratio / 2 + math.log(0.75))
        z = z.at[site].set(jnp.where(moves, others[index], z[site]))
        current = jnp.where(moves, values[index], current)
        return (z, current, jnp.fmax(worst, jnp.nanmax(values))), None

    entries = np.arange(len(z)), lowest, counts, is_wide, uniforms
    (z, current, worst), _ = jax.lax.scan(update, (z, current, current), entries)
    return z, current, worst, len(z) * len(shifts)
