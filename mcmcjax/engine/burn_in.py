"""When burn-in is over, and what becomes of the chains that never found the mass."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mcmcjax.adaptation.window import Window, typical_drop
from mcmcjax.core.arrays import (
    LARGEST,
    Array,
    Scalar,
    is_continuous,
    namespace,
    reduce_by,
    select,
    take,
    when,
)
from mcmcjax.core.euclidean import Point
from mcmcjax.core.layout import Layout
from mcmcjax.diagnostics.superchains import Superchains
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.schedule import Schedule

_DONORS = 64  # the most chains whose states are copied at once, unless each superchain needs one
_GOLDEN_RATIO = 0.6180339887


class BurnIn(NamedTuple):
    """Follows each chain's level, its mean log density, from one window to the next."""

    level: Array
    steady_since: Array
    is_over: Array

    @classmethod
    def start(cls, chains: int, dtype: Any) -> Self:
        return cls(np.full(chains, np.nan, dtype), np.zeros((), np.int32), np.zeros((), bool))

    def observe(
        self, window: Window, kernel: Any, schedule: Schedule, memory: Scalar, dimension: int
    ) -> tuple[Self, Array, Array]:
        """Take in a window. Also gives the chains that stalled far out, and the steady ones."""
        xp, elapsed = namespace(window), schedule.elapsed + schedule.length
        if not hasattr(window.states, "log_density"):
            nobody = xp.zeros(len(self.level), bool)
            return self._replace(is_over=elapsed >= 50 * memory), nobody, nobody
        level = window.levels()
        climb, shortfall = level - self.level, _mass_shortfall(window, level, kernel)
        lost = shortfall > 0

        # Among many chains, some arrive in every window, and the rest need not wait for them.
        arriving = ~lost & ~(climb < typical_drop(dimension))
        steady = ~lost & ~arriving
        noise = (dimension / 2) ** 0.5 * xp.maximum(0.5, 2 / steady.sum() ** 0.5)
        drift = xp.where(steady, climb, 0.0).sum() / steady.sum()
        is_level = (arriving.sum() <= 0.05 * steady.sum()) & (abs(drift) < noise)
        since = xp.where(is_level & (self.steady_since == 0), elapsed, self.steady_since)

        # A chain that still climbs may be on its way to another mode, so it gets time.
        is_late = (elapsed > 3 * since + 30 * memory) | schedule.is_running_out
        may_move = is_level | (schedule.is_running_out & steady.any())
        stalled = may_move & lost & ((climb < 0.02 * shortfall) | is_late)
        is_over = is_level & ~lost.any() & (arriving.mean() < 0.002)
        return type(self)(level, since, is_over), stalled, steady


def move_chains[T](
    values: T, stalled: Array, good: Array, chains: Chains, superchains: Superchains | None
) -> tuple[T, Array]:
    """Each chain's values, with those of good chains in place of the stalled, and which moved."""
    xp, size = namespace(stalled, good), len(good)
    count = min(size, _DONORS) if superchains is None else superchains.count
    labels = np.arange(size) % count if superchains is None else superchains.labels
    spread = (xp.arange(count) + chains.clock % 1024) * _GOLDEN_RATIO % 1
    donors = xp.minimum(xp.searchsorted(good.cumsum(), spread * good.sum(), side="right"), size - 1)
    moved = stalled & good.any()
    if superchains is not None:
        own = reduce_by("maximum", labels, good * xp.arange(1, size + 1), count) - 1
        donors = xp.where(own >= 0, own, donors)
        # With no good chain of its own, a whole superchain starts again, as nested R-hat requires.
        restarts = reduce_by("add", labels, xp.where(moved, 1, -1), count) > 0
        moved = xp.where(own[labels] >= 0, moved, restarts[labels])
    return select(moved, take(take(values, donors), labels), values), moved


def _mass_shortfall(window: Window, level: Array, kernel: Any) -> Array:
    """By how much each chain's region falls short, in log mass, of mattering at all.

    Low density is not low mass: a wide mode or the mouth of a funnel makes up for it in volume. So
    each chain gets a generous estimate of its log volume, and is compared with the best chain's
    modest estimate, less a margin of e¹⁰ and the estimates' noise.
    """
    xp, states = namespace(window), window.states
    outside = xp.where(level > -LARGEST, 0 * level, LARGEST)
    reals = [
        u.reshape(*u.shape[:2], -1)
        for u in jax.tree.leaves(states.position)
        if is_continuous(u) and u.size
    ]
    # Chains that can jump need no moving.
    if not reals or hasattr(states, "level"):
        return outside
    dimension = Layout.of(states.position, batch_axes=2).size
    is_whitened = isinstance(states, Point) and hasattr(kernel, "covariance")
    has_gradient = is_whitened and states.gradient is not None

    def shortfall() -> Array:
        z = (x := xp.concatenate(reals, -1)) - x[0]
        z = kernel.covariance.inverse(z) if is_whitened else z
        modest = explored = xp.sqrt(window.over_time((z - window.over_time(z)) ** 2))
        if has_gradient:
            modest = window.over_time(kernel.covariance.pull(states.gradient) ** 2) ** -0.5
        generous = level + xp.log(xp.maximum(modest, explored)).sum(-1)
        # A flat direction has no curvature to give its width.
        best = xp.nanmax(level + xp.log(xp.minimum(modest, 10 * explored)).sum(-1))
        is_known = (explored > 0).all(-1) | has_gradient
        return xp.fmax(
            xp.where(is_known, best - generous - (10 + 3 * dimension**0.5), 0.0), outside
        )

    return when(xp.ptp(level) >= typical_drop(dimension), shortfall, outside)
