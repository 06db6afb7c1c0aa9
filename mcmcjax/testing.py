"""A test, in one line, that a kernel leaves its target invariant."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

import chex
import jax
import numpy as np

from mcmcjax.api.pure import run, warmup
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import Array, PyTree, count_chains, take
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Kernel, State, check_kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.noise import seed_of
from mcmcjax.core.target import Target
from mcmcjax.targets import Banana
from mcmcjax.tracing.target import TracedTarget

FALSE_ALARMS = 1e-5  # the chance that a correct kernel fails
_LEAST_CHAINS = 200
_STEPS_AT_A_TIME = 20
_LONGER_TO_FORGET = 20
# Some faults of a population, such as a chain that is its own partner, fade as it grows.
_LEAST_POPULATION = 16


def check_invariance(
    kernel: Kernel,
    target: Any = None,
    *,
    draws: PyTree = None,
    chains: int = 8000,
    steps: int = 100,
    seed: int = 0,
) -> None:
    """Start chains at exact draws, run them, and raise `AssertionError` if the distribution moved.

    It compares the two ends of each chain in the ranks of each coordinate and of the log density,
    their tails, and the products of neighbours. A coordinate that no chain moves fails too.
    If the state holds more, such as a momentum, a change must last for 20 times as many steps.
    The chains of a `Population` run in many small populations.

    Args:
        kernel: runs as given, with no tuning.
        target: one of `mj.targets`, or any log density with `sample(key, n)` or with `draws`.
            None for a banana in three dimensions.
        draws: independent, exact draws of the parameters along a leading axis, one for each chain.
        chains: how many to draw from the target. More find smaller faults.
        steps: transitions of each chain. A slow kernel needs more to show its fault.
        seed: an int.
    """
    check_kernel(kernel)
    target = Banana(3, curvature=0.5) if target is None else target
    key = jax.random.key(whole_number("seed", seed, minimum=0))
    for_draws, for_steps, for_more = jax.random.split(key, 3)
    if draws is None:
        if not hasattr(target, "sample"):
            raise TypeError("Give exact draws from the target as draws=, or use one of mj.targets.")
        draws = target.sample(for_draws, whole_number("chains", chains, _LEAST_CHAINS))
    density, steps = Target.of(target), whole_number("steps", steps, minimum=1)
    starts = density.redrawn(
        density.unconstrain(draws), np.random.default_rng(np.asarray(seed_of(key)))
    )
    if (count := count_chains(starts)) < _LEAST_CHAINS:
        raise ValueError(f"The test needs at least {_LEAST_CHAINS} draws, got {count}.")
    layout = Layout.of(starts, batch_axes=1)
    size = min(max(_LEAST_POPULATION, 4 * layout.size), count) if kernel.couples_chains else count
    _, states = warmup(for_steps, kernel, density, take(starts, slice(count - count % size)), 0)
    before = _columns(density, states.position)

    moved, batches = np.zeros(layout.size, bool), math.ceil(steps / _STEPS_AT_A_TIME)
    for key in jax.random.split(for_steps, batches):
        states, visited = _run(key, kernel, density, states, size, math.ceil(steps / batches))
        moved |= (layout.ravel(visited) != before[:, None, :-1]).any((0, 1))

    name, labels = type(kernel).__name__, [*layout.labels(), "the log density"]

    def find_change(states: Any) -> str | None:
        after = _columns(density, states.position)
        lost = f"{name} moved chains to where the density is zero or undefined"
        chex.assert_tree_all_finite(after, custom_message=lost, include_default_message=False)
        scores = dict(_scores(before, after, labels, is_paired=not kernel.couples_chains))
        worst = max(scores, key=scores.__getitem__)
        limit = -statistics.NormalDist().inv_cdf(FALSE_ALARMS / 2 / len(scores))
        if scores[worst] <= limit:
            return None
        return (
            f"{worst} is off by {scores[worst]:.1f} standard errors, where {limit:.1f} is the limit"
        )

    change = find_change(states)
    # A rare value of a discrete coordinate may just not have come up.
    varies = np.mean(before[:, :-1] != np.median(before[:, :-1], 0), 0) > 0.01
    if (frozen := np.flatnonzero(varies & ~moved)).size:
        raise AssertionError(
            f"{name} never moves {labels[frozen[0]]}, in {steps} steps of any chain."
        )
    if change and type(states) not in (State, Point):
        # A momentum that `init` set to zero is not a draw, so the chains get time to forget it.
        more = _LONGER_TO_FORGET * max(steps, _STEPS_AT_A_TIME)
        states, _ = _run(for_more, kernel, density, states, size, 1, thin=more)
        change, steps = find_change(states), steps + more
    if change:
        raise AssertionError(
            f"{name} does not leave the target invariant: after {steps} steps from exact draws, "
            f"{change}. Look for a missing Hastings term or Jacobian, or a stale log density."
        )


def _run(
    key: Array, kernel: Kernel, density: Target, states: Any, size: int, steps: int, thin: int = 1
) -> tuple[Any, PyTree]:
    """The last states and the draws, of chains in separate populations of some size."""

    def one_population(key: Array, states: Any) -> tuple[Any, PyTree]:
        return run(key, kernel, density, states, steps, thin=thin)[:2]

    if (count := count_chains(states) // size) == 1:
        return jax.device_get(one_population(key, states))
    apart = jax.tree.map(
        lambda v: np.reshape(v, (count, size, *v.shape[1:])), jax.device_get(states)
    )
    results = jax.device_get(jax.vmap(one_population)(jax.random.split(key, count), apart))
    return jax.tree.map(lambda v: v.reshape(count * size, *v.shape[2:]), results)


def _columns(density: Target, positions: PyTree) -> np.ndarray:
    """Each chain's coordinates, and then its log density."""
    positions = jax.device_get(positions)
    flat = Layout.of(positions, batch_axes=1).ravel(positions)
    program = TracedTarget.of(density, take(positions, 0)).density
    return np.column_stack([flat, program.each(positions)]).astype(float)


def _scores(
    before: np.ndarray, after: np.ndarray, labels: list[str], is_paired: bool
) -> Iterator[tuple[str, float]]:
    """For each of some bounded features, how many standard errors its mean changed by."""

    def score(feature: np.ndarray) -> float:
        change = feature[len(before) :] * 1.0 - feature[: len(before)]
        # Coupled chains get an unpaired test, since one's end depends on the others' starts.
        variance = (change**2).sum() if is_paired else len(feature) * feature.var()
        return abs(change.sum()) / max(variance**0.5, 1e-9)

    ranks = []
    for label, column in zip(labels, np.concatenate([before, after]).T, strict=True):
        ordered = np.sort(column)
        rank = (ordered.searchsorted(column) + ordered.searchsorted(column, "right")) / len(
            column
        ) - 1
        ranks.append(rank)
        yield f"the location of {label}", score(rank)
        yield f"the spread of {label}", score(rank**2)
        for edge in -0.98, -0.9, -0.5, 0.0, 0.5, 0.9, 0.98:
            yield f"the {50 + 50 * edge:.0f}% quantile of {label}", score(rank < edge)
    for i in range(len(labels) - 2):
        a, b = ranks[i : i + 2]
        for kind, feature in ("", a * b), ("curved ", a**2 * b), ("scale ", a * b**2):
            yield f"the {kind}dependence of {labels[i]} and {labels[i + 1]}", score(feature)
