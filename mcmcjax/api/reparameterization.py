"""When a run looks for the scales of a hierarchical model, and what it says of them."""

from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.adaptation.scales import Group
from mcmcjax.adaptation.triangular import MOST_COORDINATES, cost, learn, may_have_scales
from mcmcjax.adaptation.window import Phase
from mcmcjax.api.backend import Backend
from mcmcjax.api.describe import listing
from mcmcjax.api.settings import Settings
from mcmcjax.core.arrays import cast_floats, evenly_spaced, namespace, take
from mcmcjax.core.euclidean import EuclideanKernel, MappedPoint, Point
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import fetch, one_blas_thread
from mcmcjax.core.preconditioner import Preconditioner
from mcmcjax.core.transform import Composed
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block
from mcmcjax.engine.schedule import Schedule

_MOST_MAPS, _MOST_FAILURES = 4, 4
_LONG_BURN_IN = _LEAST_WARM_UP = 100  # transitions
_LONG_TRAJECTORY = 50  # evaluations
_POINTS, _MOST_CHAINS = 512, 64


class Searches(NamedTuple):
    """How many searches for scales led to a map, and how many did not."""

    maps: int = 0
    failures: int = _MOST_FAILURES
    groups: tuple[Group, ...] = ()  # of the latest map

    @classmethod
    def of(cls, kernel: Kernel | None, states: Any, settings: Settings) -> Self:
        """A named kernel gets no map if its covariance or the length of its warm-up is given."""
        is_open = settings.warmup is None or (kernel is None and settings.warmup >= _LEAST_WARM_UP)
        may_search = settings.reparameterize and is_open and can_be_mapped(kernel, states)
        return cls(failures=0) if may_search else cls()

    def is_due(self, ended: Schedule, following: Schedule, evaluations_per_step: float) -> bool:
        """Once the chains have burnt in, or cannot. The draws of the first map then train another."""
        if self.maps:
            return self.maps == 1 and ended.phase == Phase.TUNE and following.tuned == 2
        if ended.is_burning_in:
            return any(ended.elapsed < _LONG_BURN_IN << k <= following.elapsed for k in range(4))
        is_slow = evaluations_per_step > _LONG_TRAJECTORY
        return bool(ended.phase == Phase.TUNE and (following.tuned == 1 or is_slow))

    def allow(self, backend: Backend, limit: float) -> bool:
        spent = backend.evaluations + cost(Layout.of(backend.model.source.position).size)
        return self.maps < _MOST_MAPS and self.failures < _MOST_FAILURES and 2 * spent < limit

    def after(
        self, backend: Backend, chains: Chains, block: Block
    ) -> tuple[Self, tuple[Composed, str] | None]:
        """Search in a block's draws. Also gives the map, if any, and that event in words."""
        draws, layout = backend.get(some_draws, block), chains.states.layout

        def gradients(x: np.ndarray) -> np.ndarray:
            points = backend.points_at(chains, layout.unravel(x), None)
            return np.where(np.isfinite(points.log_density)[:, None], points.gradient, np.nan)

        draws = without_lost_chains(draws)
        if not is_worth_a_search(draws, fetch(chains.kernel.covariance)):
            return self, None
        rng = np.random.default_rng([*fetch(chains.seed).tolist(), int(fetch(chains.clock))])
        with one_blas_thread():
            learned = learn(gradients, draws.x.astype(float), self.groups, backend.model.dtype, rng)
        if learned is None:
            return self._replace(failures=self.failures + 1), None
        groups = listing([_in_words(group, layout.labels()) for group in learned.groups])
        event = f"{'refitted the map' if self.maps else 'learned a map'} that rescales {groups}."
        return self._replace(maps=self.maps + 1, groups=tuple(learned.groups)), (
            learned.transform,
            event,
        )


def can_be_mapped(kernel: Kernel | None, states: Any) -> bool:
    is_open = kernel is None or (
        isinstance(kernel, EuclideanKernel) and not isinstance(kernel.covariance, Preconditioner)
    )
    has_gradient = isinstance(states, Point) and states.gradient is not None
    return is_open and has_gradient and 1 < states.x.shape[-1] <= MOST_COORDINATES


def is_worth_a_search(draws: Point, covariance: Preconditioner) -> bool:
    if isinstance(draws, MappedPoint) or draws.gradient is None:
        return True
    return may_have_scales(*cast_floats((draws.x, draws.gradient, covariance), float))


def some_draws(block: Block) -> Point:
    """States from a block, chain after chain."""
    states = evenly_spaced(block.rows.states, _MOST_CHAINS, axis=1)
    xp, chains = namespace(block), states.x.shape[1]
    each = _POINTS // chains
    rows = xp.arange(each) * block.steps // each
    return take(states, (xp.tile(rows, chains), np.repeat(np.arange(chains), each)))


def without_lost_chains(draws: Point) -> Point:
    """A funnel spreads the log density by a few units a coordinate, and these lie further below."""
    floor = np.quantile(draws.log_density, 0.9) - 20 - 8 * draws.x.shape[1]
    return take(draws, draws.log_density > floor)


def _in_words(group: Group, labels: list[str]) -> str:
    def variables(indices: np.ndarray) -> str:
        names = [labels[index] for index in np.unique(indices)]
        if len(names) <= 2:
            return listing(names)
        whole = listing(list(dict.fromkeys(name.partition("[")[0] for name in names)))
        return f"{len(names)} entries of {whole}"

    scales = " and ".join(map(variables, group.scales(group.members)))
    return f"{variables(group.members)} by {scales}"
