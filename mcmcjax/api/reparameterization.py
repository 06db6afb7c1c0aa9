"""When a run looks for the scales of a hierarchical model, and what it says of them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.adaptation.covariance import DENSE_LIMIT
from mcmcjax.adaptation.scales import Group
from mcmcjax.adaptation.triangular import (
    MOST_COORDINATES,
    Learned,
    Need,
    cost,
    learn,
    may_have_scales,
)
from mcmcjax.adaptation.window import Phase
from mcmcjax.api.describe import listing
from mcmcjax.core.arrays import PyTree, cast_floats, evenly_spaced, namespace, take
from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.field import Field
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import fetch, one_blas_thread
from mcmcjax.core.preconditioner import Preconditioner
from mcmcjax.core.transform import Transform
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block
from mcmcjax.engine.schedule import Schedule

_MOST_MAPS, _SEARCHES_IN_BURN_IN = 4, 5
# Searches far from equilibrium often fail, and must leave some for the tuning.
_MOST_FAILURES = _SEARCHES_IN_BURN_IN + 3
_LONG_BURN_IN = _LEAST_WARM_UP = 100  # transitions
_LONG_TRAJECTORY = 50  # evaluations
_STEPS_WITH_A_FIELD = 8  # a trajectory of fewer evaluations would not get cheaper through its map
_POINTS, _MOST_CHAINS = 512, 64
_FEW_ENTRIES = 4  # of a parameter that may be a field's hyperparameter


class Searches(NamedTuple):
    """How many searches for scales led to a map, and how many did not."""

    maps: int = 0
    failures: int = _MOST_FAILURES
    groups: tuple[Group, ...] = ()  # of the latest map

    @classmethod
    def of(cls, kernel: Kernel | None, states: Any, warmup: int | None) -> Self:
        """A named kernel gets no map if its covariance is given."""
        is_open = (warmup is None or warmup >= _LEAST_WARM_UP) and (
            kernel is None
            or (
                isinstance(kernel, EuclideanKernel)
                and not isinstance(kernel.covariance, Preconditioner)
            )
        )
        has_gradient = isinstance(states, Point) and states.gradient is not None
        return (
            cls(failures=0)
            if is_open and has_gradient and 1 < states.x.shape[-1] <= MOST_COORDINATES
            else cls()
        )

    def is_due(self, ended: Schedule, following: Schedule, evaluations_per_step: float) -> bool:
        """Once the chains have burnt in, or cannot. The first map's draws then train another."""
        # A map that was learned far from equilibrium may be wrong, and then burn-in drags on too.
        if ended.is_burning_in:
            marks = (_LONG_BURN_IN << k for k in range(_SEARCHES_IN_BURN_IN))
            return any(ended.elapsed < mark <= following.elapsed for mark in marks)
        if self.maps:
            is_last = following.tuned == 2 or (following.tuned, following.phase) == (
                1,
                Phase.SAMPLE,
            )
            return bool(self.maps == 1 and ended.phase == Phase.TUNE and is_last)
        is_slow = evaluations_per_step > _LONG_TRAJECTORY
        return bool(ended.phase == Phase.TUNE and (following.tuned == 1 or is_slow))

    def as_if_first(self) -> Self:
        """After a map from burn-in, which needs a refit later. One that it replaced has failed."""
        return self._replace(maps=1, failures=self.failures + (self.maps > 1))

    def allow(self, dimension: int, spent: int = 0, limit: float = math.inf) -> bool:
        is_affordable = 2 * (spent + cost(dimension)) < limit
        return self.maps < _MOST_MAPS and self.failures < _MOST_FAILURES and is_affordable

    def after(
        self,
        evaluate: Callable[[PyTree], Point],
        chains: Chains,
        draws: Point,
        need: Need | None = None,
    ) -> tuple[Self, Transform | None]:
        """Search in `some_draws`. `evaluate` gives the states of a plain kernel at positions."""

        def gradients(x: np.ndarray) -> np.ndarray:
            points = evaluate(draws.layout.unravel(x))
            return np.where(
                np.isfinite(points.log_density)[:, None], points.gradient, np.nan
            ).astype(float)

        draws = _without_lost_chains(draws)
        if need is None:
            need = Need.CLEAR if self.maps else _need(draws, chains.kernel)
        rng = np.random.default_rng([*fetch(chains.seed).tolist(), int(fetch(chains.clock))])
        present = chains.kernel.transform if self.maps else chains.kernel.covariance
        present = Learned(cast_floats(fetch(present), float), list(self.groups))
        sizes = [math.prod(shape) for shape in draws.layout.shapes]
        may_be_a_field = sum(sizes) > DENSE_LIMIT and (need == Need.CLEAR or _is_slow(chains))
        is_scalar = np.repeat(sizes, sizes) <= _FEW_ENTRIES if may_be_a_field else None
        with one_blas_thread(), np.errstate(all="ignore"):
            learned = learn(gradients, draws.x, draws.gradient, present, is_scalar, need, rng)
        if learned is None:
            return self._replace(failures=self.failures + bool(need)), None
        return type(self)(self.maps + 1, self.failures, tuple(learned.groups)), learned.transform

    def event(self, transform: Transform, position: PyTree) -> str:
        """What the latest map does, in words."""
        labels = Layout.of(position).labels()
        if isinstance(transform, Field):
            given = transform.hyperparameters
            latents = _variables(np.delete(np.arange(len(labels)), given), labels)
            action = f"whitens {latents} given {listing([labels[i] for i in np.sort(given)])}"
        else:
            action = f"rescales {listing([_in_words(group, labels) for group in self.groups])}"
        return f"{'learned a' if self.maps == 1 else 'refitted the'} map that {action}."


def _need(draws: Point, kernel: Any) -> Need:
    if draws.gradient is None:
        return Need.SUSPECTED
    return Need(
        may_have_scales(*cast_floats((draws.x, draws.gradient, fetch(kernel.covariance)), float))
    )


def _is_slow(chains: Chains) -> bool:
    """Whether the kernel has trajectories of many steps, or no time for them at all."""
    kernel = fetch(chains.kernel)
    time = getattr(kernel, "trajectory_length", None)
    return time is None or bool(time > _STEPS_WITH_A_FIELD * kernel.step_size)


def some_draws(block: Block) -> Point:
    """States from a block, chain after chain."""
    states = evenly_spaced(block.rows.states, _MOST_CHAINS, axis=1)
    xp, chains = namespace(block), states.x.shape[1]
    each = _POINTS // chains
    rows = xp.arange(each) * block.steps // each
    return take(states, (xp.tile(rows, chains), np.repeat(np.arange(chains), each)))


def _without_lost_chains(draws: Point) -> Point:
    """A funnel spreads the log density by a few units a coordinate, and these lie further below."""
    floor = np.quantile(draws.log_density, 0.9) - 20 - 8 * draws.x.shape[1]
    return take(draws, draws.log_density > floor)


def _in_words(group: Group, labels: list[str]) -> str:
    scales = " and ".join(_variables(each, labels) for each in group.scales(group.members))
    return f"{_variables(group.members, labels)} by {scales}"


def _variables(indices: np.ndarray, labels: list[str]) -> str:
    names = [labels[index] for index in np.unique(indices)]
    if len(names) <= 2:
        return listing(names)
    whole = listing(list(dict.fromkeys(name.partition("[")[0] for name in names)))
    return f"{len(names)} entries of {whole}"
