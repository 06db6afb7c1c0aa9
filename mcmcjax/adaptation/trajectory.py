"""The length of HMC's trajectories.

On a Gaussian, a quarter period of the widest whitened direction decorrelates both x and x² at the
least cost, so the length starts from that. Where curvature slows the dynamics down, Adam stretches
it by the SNAPER criterion (Sountsov and Hoffman, arXiv:2110.11576): the squared jump of x² along
that direction, per unit of time. Where trajectories leave the support, it is cut back.
"""

import math
from typing import Any, Self

import jax
import numpy as np
import optax

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.covariance import Cloud, principal_directions
from mcmcjax.adaptation.window import Phase, Window
from mcmcjax.core.arrays import SMALLEST, Array, namespace, when
from mcmcjax.core.kernel import left_support

QUARTER_PERIOD = math.pi / 2
MAX_STEPS = 1024
_OPTIMISER = optax.adam(learning_rate=0.5, b1=0.0, b2=0.9)


class TrajectoryLength(Adapter):
    """Tunes `kernel.trajectory_length`, and its `jitter` if that is open, after each window."""

    optimiser_state: Any
    most_burn_in_steps: float | Any
    tunes_jitter: bool
    log_stretch: float | Any = 0.0
    boundary_cut: float | Any = 1.0
    length: float | Any = QUARTER_PERIOD
    log_change: float | Any = 0.0

    @classmethod
    def start(cls, dimension: int, tunes_jitter: bool) -> Self:
        shapes = jax.eval_shape(_OPTIMISER.init, 0.0)
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        # Until the covariance fits, long trajectories gain less than frequent refits do.
        return cls(state, max(4.0, 1.5 * dimension**0.25), tunes_jitter)

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        xp = namespace(self, kernel, phase)
        most_steps = xp.where(phase == int(Phase.BURN_IN), self.most_burn_in_steps, MAX_STEPS)
        length = xp.minimum(self.length, most_steps * kernel.step_size)
        if not self.tunes_jitter:
            return self, kernel.with_arrays(trajectory_length=length)
        # Near a half period, x² of the narrower directions moves only if the times spread widely.
        jitter = xp.clip(length / (4 * QUARTER_PERIOD), 0.25, 0.5)
        return self, kernel.with_arrays(trajectory_length=length, jitter=jitter)

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        xp, window = namespace(window), window.of_some_chains()
        x = kernel.covariance.inverse(window.centred(window.states.x))
        inliers = window._replace(weights=window.tamed_weights(x))
        direction, variance = _widest_direction(x, inliers)
        slope = _snaper_slope(kernel, inliers, x @ direction, direction)
        log_stretch, optimiser_state = when(
            xp.logical_not(window.burning_in) & ((slope > 0) | (self.log_stretch > 0)),
            lambda: jax.tree.map(
                xp.asarray, _ascend(slope, self.log_stretch, self.optimiser_state)
            ),
            (self.log_stretch, self.optimiser_state),
        )

        # The chance of staying inside falls about exponentially with time. Aim to lose half.
        lost = xp.clip(window.mean(1.0 * left_support(window.infos.fault)), 0.1, 0.95)
        boundary_cut = xp.minimum(self.boundary_cut * math.log(0.5) / xp.log1p(-lost), 1.0)

        length = QUARTER_PERIOD * xp.sqrt(variance) * xp.exp(log_stretch) * boundary_cut
        length = xp.where(xp.isfinite(length) & (length > 0), length, self.length)
        length = xp.where(window.burning_in, xp.maximum(length, QUARTER_PERIOD), length)
        return self.with_arrays(
            optimiser_state=optimiser_state,
            log_stretch=log_stretch,
            boundary_cut=xp.where(window.burning_in, 1.0, boundary_cut),
            length=length,
            log_change=xp.where(window.burning_in, 0.0, xp.log(length / self.length)),
        ), kernel

    def settled(self, tolerance: float) -> Any:
        return abs(self.log_change) < 0.4 * tolerance


def _widest_direction(x: Array, window: Window) -> tuple[Array, Array]:
    """The widest whitened direction and its variance: a coordinate, or a principal component."""
    xp = namespace(window)
    cloud = Cloud(x * xp.sqrt(window.weights / window.weights.sum())[..., None], None)
    found, held_out = cloud.halves()
    component = principal_directions(found.x, 1)[:, 0]
    along_component = ((held_out.x @ component) ** 2).sum()
    along_axes = (cloud.x**2).sum((0, 1))
    axis = xp.arange(len(along_axes)) == along_axes.argmax()
    direction = xp.where(along_component > along_axes.max(), component, axis)
    return direction, xp.maximum(along_component, along_axes.max())


def _snaper_slope(kernel: Any, window: Window, end: Array, direction: Array) -> Array:
    """d log(criterion)/d log(time), which is 1 for short times and −1 at a quarter period."""
    xp, infos = namespace(window), window.infos
    moved = infos.accepted[..., None]
    travelled = kernel.covariance.inverse(xp.where(moved, infos.displacement, 0.0)) @ direction
    velocity = xp.where(moved, infos.momentum, 0.0) @ direction
    # The criterion is quartic in x, so outliers are weighted down twice.
    squares = end**2 - (end - travelled) ** 2
    jump = window.weights * squares
    jump_slope = 2 * end * velocity * xp.maximum(kernel.trajectory_length, kernel.step_size)
    slope = (
        2 * window.mean(jump * jump_slope) / xp.maximum(window.mean(jump * squares), SMALLEST) - 1
    )
    # Fourth moments are noisy. While x itself decorrelates in one move, longer is not better.
    correlation = window.mean(end * (end - travelled) * infos.accepted) / xp.maximum(
        window.mean(end**2 * infos.accepted), SMALLEST
    )
    return xp.clip(xp.nan_to_num(xp.minimum(slope, 4 * (correlation - 0.5))), -1.0, 1.0)


@jax.jit
def _ascend(slope: Array, log_stretch: Array, state: Any) -> tuple[Array, Any]:
    step, state = _OPTIMISER.update(-slope, state)
    return jax.numpy.maximum(log_stretch + step, 0.0), state
