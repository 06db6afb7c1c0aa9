"""Ensemble moves: each walker steps along a line that other walkers give it."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter, Combined
from mcmcjax.adaptation.covariance import Covariance, fit
from mcmcjax.adaptation.step_size import StepSize
from mcmcjax.adaptation.window import Window
from mcmcjax.core.arrays import Array, namespace, select, take
from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.kernel import Info, Kernel, Population, metropolis
from mcmcjax.core.target import LogDensity

MOVES = ("stretch", "differential", "side")
STRETCH_UNIT, SIDE_UNIT = 2.0, 1.687  # √d times each move's size, at a step_size of 1
_LEAPS = 0.05  # of the differential moves, which take the whole difference to cross between modes


class Ensemble(Population, EuclideanKernel):
    """Affine-invariant moves without gradients. Each half of the chains moves given the other.

    With a and b from the other half, and σ = `step_size`, a walker at x proposes
    - "stretch": a + z(x − a), with z ∝ 1/√z from 1/(1 + 2σ/√d) to 1 + 2σ/√d (Goodman, Weare 2010);
    - "differential": x + σ·2.38/√(2d)·(a − b) (ter Braak 2006);
    - "side": x + σ·1.687/√d·ξ·(a − b), with ξ standard normal (Chen 2025).

    moves: one name, several, or a dict of their weights.
    step_size: σ, from 1, which the warm-up tunes towards a `target_acceptance` of 0.3.

    No move reads the `covariance`, which the warm-up measures for the checks.
    """

    moves: Any = MOVES
    _: dataclasses.KW_ONLY
    step_size: float | Any = None
    target_acceptance: float | Any = None
    covariance: Any = None

    step_size_bounds = (1e-3, 2.0)
    uses_gradient = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("moves", _weights(self.moves))

    def least_chains(self, dimension: int) -> int:
        """So that each half can span the space."""
        return 2 * dimension + 2

    def memory(self, dimension: int) -> float:
        return 4.0 * dimension

    def static_evaluations(self) -> int:
        return 1

    def optimum(self, dimension: int) -> tuple[float, float]:
        return 1.0, 0.3

    def step(self, key: Array, target: LogDensity, state: Point) -> tuple[Point, Info]:
        if state.x.ndim != 2:
            raise TypeError(
                "Ensemble moves all chains at once, so it cannot be part of another kernel. Pass "
                "it as kernel= itself, or use mj.RandomWalk() or mj.Slice() there."
            )
        if len(state.x) < (least := self.least_chains(size := state.x.shape[1])):
            raise ValueError(
                f"Ensemble needs at least {least} chains in {size} dimensions, got {len(state.x)}."
            )
        for_order, *keys = jax.random.split(key, 3)
        # New halves in each transition let every walker guide every other.
        order = jax.random.permutation(for_order, len(state.x))
        first, second = (take(state, half) for half in jnp.split(order, [len(order) // 2]))
        first, first_info = self._move_half(keys[0], target, first, second.x)
        second, second_info = self._move_half(keys[1], target, second, first.x)
        both = (first, first_info), (second, second_info)
        return take(jax.tree.map(lambda *parts: jnp.concatenate(parts), *both), order.argsort())

    def _move_half(
        self, key: Array, target: LogDensity, walkers: Point, others: Array
    ) -> tuple[Point, Info]:
        (count, size), dtype = walkers.x.shape, walkers.x.dtype
        uniforms = jax.random.uniform(key, (5, count), dtype)
        for_move, for_a, for_b, u, for_test = uniforms.clip(jnp.finfo(dtype).eps / 2)
        index = (for_a * len(others)).astype(int)
        a = others[index % len(others)]
        b = others[(index + 1 + (for_b * (len(others) - 1)).astype(int)) % len(others)]

        sigma = self.completed(size).step_size
        reach = 1 + STRETCH_UNIT * sigma / size**0.5
        z = ((reach - 1) * u + 1) ** 2 / reach
        gamma = jnp.where(u < _LEAPS, 1.0, sigma * 2.38 / (2 * size) ** 0.5)
        sideways = sigma * SIDE_UNIT / size**0.5 * jax.scipy.special.ndtri(u)
        totals = jnp.cumsum(jnp.array([self.moves.get(name, 0.0) for name in MOVES]))
        stretches, differs = for_move * totals[-1] < totals[:2, None]
        along = jnp.where(differs, gamma, sideways)[:, None] * (a - b)
        displacement = select(stretches, (z - 1)[:, None] * (walkers.x - a), along).astype(dtype)

        proposals = jax.vmap(lambda w, step: w.moved_to(target, w.x + step))(walkers, displacement)
        log_ratio = proposals.log_density - walkers.log_density
        log_ratio += jnp.where(stretches, self._log_hastings(z, size), 0.0).astype(dtype)
        walkers, info = metropolis(jnp.log(for_test), log_ratio, proposals, walkers)
        return walkers, info._replace(displacement=displacement)

    def _log_hastings(self, z: Array, dimension: int) -> Array:
        return (dimension - 1) * jnp.log(z)


def _weights(moves: Any) -> dict[str, Any]:
    names = [moves] if isinstance(moves, str) else moves
    is_named = isinstance(names, Mapping | list | tuple) and all(n in MOVES for n in names)
    if not (is_named and names):
        raise ValueError(f"moves must be some of {MOVES}, got {moves!r}.")
    weights = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, 1.0)
    if all(isinstance(weight, numbers.Real) for weight in weights.values()):
        weights = {name: float(weight) for name, weight in weights.items()}
        if not (min(weights.values()) >= 0 and 0 < sum(weights.values()) < np.inf):
            raise ValueError(f"The weights of moves must be positive, got {moves!r}.")
    return weights


class _Spread(Adapter):
    """Follows the walkers' covariance. While that still changes, they have not burnt in."""

    is_steady: float | Any = 0.0

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        xp, old = namespace(window), kernel.covariance
        new = fit(old, window.of_some_chains()._replace(burning_in=window.burning_in & False))
        growth = xp.log(xp.abs(old.inverse(new.forward(xp.eye(*old.shape)))).max(0))
        covariance = select(xp.isfinite(growth).all(), new, old)
        return (
            self.with_arrays(is_steady=1.0 * (xp.abs(growth).max() < 0.7)),
            kernel.with_arrays(covariance=covariance),
        )

    def settled(self, tolerance: float) -> Any:
        return self.is_steady > 0

    def is_ideal(self) -> Any:
        return True


@adapter_for.register
def _ensemble_adapter(kernel: Ensemble, states: Point) -> tuple[Adapter, Kernel]:
    _, kernel = Covariance.start(kernel.completed(states.x.shape[-1]), None, states)
    return Combined((StepSize.start(states), _Spread())), kernel
