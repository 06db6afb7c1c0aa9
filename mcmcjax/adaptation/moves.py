"""What each move of a kernel without gradients achieves, and how often to make it."""

import enum
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation.autoregressive import Training, refit
from mcmcjax.adaptation.covariance import Covariance
from mcmcjax.adaptation.step_size import robbins_monro
from mcmcjax.adaptation.window import Phase, Window, typical_drop
from mcmcjax.core.arrays import LARGEST, take
from mcmcjax.core.kernel import left_support

_POINTS = 4096
_RETAINED = 0.8  # of the earlier points, at each refit
_AIM, _MOST_REACH = 0.27, 0.7
_LEAST_SHARE = 0.04
_AT_WALLS = 0.1  # of the independent proposals
_SETTLED_GAIN = 0.1  # in divergence


class Move(enum.IntEnum):
    INDEPENDENT = 0
    CRANK_NICOLSON = 1
    DIFFERENTIAL = 2
    RANDOM_WALK = 3


class History(NamedTuple):
    """Recent states and rejected proposals. A row with a log density of -inf is empty."""

    x: np.ndarray
    log_density: np.ndarray
    draws: np.ndarray  # how many independent ones a state is worth, and zero for a proposal

    @classmethod
    def empty(cls, dimension: int) -> Self:
        return cls(np.zeros((_POINTS, dimension)), np.full(_POINTS, -np.inf), np.zeros(_POINTS))

    def plus(self, window: Window, rng: np.random.Generator) -> Self:
        states, infos, is_fit = window.states, window.infos, window.weights > 0
        rejected = is_fit & ~infos.accepted
        new = type(self)(
            np.concatenate([states.x[is_fit], (states.x + infos.displacement)[rejected]]),
            np.concatenate([states.log_density[is_fit], infos.lp_proposal[rejected]]),
            np.repeat([window.draws_per_row, 0.0], [is_fit.sum(), rejected.sum()]),
        )
        lowest = np.quantile(states.log_density[is_fit], 0.02) - 3
        floor = min(
            lowest, np.median(states.log_density[is_fit]) - typical_drop(self.x.shape[1]) / 2
        )
        earlier = take(self, rng.random(_POINTS) < _RETAINED)
        both = type(self)(*map(np.concatenate, zip(new, earlier, strict=True)))
        both = take(both, (both.log_density > floor) & (both.log_density < np.inf))
        kept = take(both, rng.permutation(len(both.x))[:_POINTS])
        blank = take(self.empty(self.x.shape[1]), slice(len(kept.x), None))
        return type(self)(*map(np.concatenate, zip(kept, blank, strict=True)))

    def training(self) -> Training:
        """Several points for each parameter of a map. More would only slow the fit."""
        rows = np.flatnonzero(self.log_density > -np.inf)[: 1500 + 3 * self.x.shape[1] ** 2]
        x, log_density, draws = take(self, rows)
        # Thinned states are each worth more.
        worth = min(self.draws.sum(), np.count_nonzero(is_state := draws > 0))
        distinct = len(np.unique(x[:, 0]))
        return Training(
            x.astype(float), log_density.astype(float), is_state, float(worth), distinct
        )


class MoveChoice(Covariance):
    """Tunes each move's step, refits the map, and favours the moves that jump furthest.

    It refits in NumPy, so only `sample` can use it.
    """

    history: Any = None
    counts: Any = None  # of each move in this window. Infinity stops the tuning
    gain: float | Any = LARGEST  # in divergence, by the last refit of the map
    local_share: float | Any = 1.0  # of the moves that do not use the map

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        counts = np.full(len(Move), np.inf if phase == Phase.SAMPLE else 10.0)
        return self.with_arrays(counts=counts), kernel

    def update(self, kernel: Any, infos: Any) -> tuple[Self, Any]:
        made = infos.move[:, None] == jnp.arange(len(Move))
        counts = self.counts + made.sum(0)
        excess = (made * (infos.acceptance_rate[:, None] - _AIM)).sum(0)
        steps = jnp.array([1.0, kernel.reach, kernel.gamma, kernel.step_size])
        _, reach, gamma, step_size = robbins_monro(steps, excess, counts**-0.6)
        return self.with_arrays(counts=counts), kernel.with_arrays(
            reach=jnp.clip(reach, 0.01, _MOST_REACH),
            gamma=jnp.clip(gamma, 1e-3, 2.0),
            step_size=step_size,
        )

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        adapter, kernel = super().refit(kernel, window)
        rng = np.random.default_rng(0)
        history = self.history.plus(window, rng)
        points, size = history.training(), self.history.x.shape[1]
        transform, gain = kernel.transform, LARGEST
        states = points.x[points.is_state]
        if points.distinct > 2 * size + 4:
            factor = np.asarray(kernel.covariance.factor, float)
            independent = window._replace(
                weights=window.weights * (window.infos.move == Move.INDEPENDENT)
            )
            acceptance = float(independent.mean(window.infos.acceptance_rate))
            has_walls = bool(independent.mean(left_support(window.infos.fault)) > _AT_WALLS)
            transform, gain = refit(kernel.transform, points, factor, acceptance, has_walls)

        jumps = _jumps(kernel, window)
        shares = (jumps / jumps.max()) ** 3
        shares = _LEAST_SHARE + (1 - len(Move) * _LEAST_SHARE) * shares / shares.sum()
        adapter = adapter.with_arrays(
            history=history,
            gain=np.nan_to_num(gain, nan=LARGEST),
            local_share=shares[Move.DIFFERENTIAL :].sum(),
        )
        return adapter, kernel.with_arrays(
            transform=transform,
            archive=np.resize(states, kernel.archive.shape) if len(states) else kernel.archive,
            shares=shares,
            autocorrelation_time=np.clip(2 / (shares @ jumps) - 1, 1.5, 3.0 * size),
        )

    def settled(self, tolerance: float) -> Any:
        has_covariance = super().settled(tolerance) or self.local_share < 0.5
        return has_covariance and self.gain < _SETTLED_GAIN * tolerance

    def is_ideal(self) -> Any:
        return True


def _jumps(kernel: Any, window: Window) -> np.ndarray:
    """Each move's expected squared jump, as a share of that between independent draws."""
    infos, weights = window.infos, window.weights
    origin = window.states.x - np.where(infos.accepted[..., None], infos.displacement, 0.0)
    # Bounded coordinates keep a few long jumps in a tail from deciding.
    here, there = (
        np.tanh(kernel.covariance.inverse(x - window.mean(origin)) / 2)
        for x in (origin, origin + infos.displacement)
    )
    spread = 2 * window.mean((here - window.mean(here)) ** 2).sum()
    squares = np.nan_to_num(infos.acceptance_rate * ((there - here) ** 2).sum(-1) / spread)
    totals, counts = (
        np.bincount(infos.move.ravel(), v.ravel(), len(Move)) for v in (weights * squares, weights)
    )
    return np.clip(totals / (counts + 1), 1e-6, 1.0)
