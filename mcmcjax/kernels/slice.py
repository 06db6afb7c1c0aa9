"""Slice sampling along each whitened axis in turn."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for, euclidean_adapter
from mcmcjax.adaptation.adapter import Combined
from mcmcjax.core.arrays import Array, select
from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.kernel import Fault, fault_of
from mcmcjax.core.lockstep import any_chain
from mcmcjax.core.noise import Noise
from mcmcjax.core.preconditioner import Dense
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.shrinkage import MOST_TRIES, Bracket, BracketWidth, SliceInfo

_WIDEST = 100.0  # times the step size


class _Sweep(NamedTuple):
    """A chain on its way through the axes."""

    point: Point
    axis: Array
    tries: Array  # on this axis
    bracket: Bracket
    first_tries: Array  # that lay on their slices
    fault: Array


class Slice(EuclideanKernel):
    """Along each column of L, draw a height under π, then a point where π is above it (Neal 2003).

    It needs no gradient and never rejects. A bracket is σ/u wide for a uniform u, up to 100σ, and
    shrinks towards the chain after each miss. The wide ones do the work of stepping out, in far
    fewer evaluations. σ is tuned so that `target_acceptance` of the first tries hit.
    """

    uses_gradient = False

    def optimum(self, dimension: int) -> tuple[float, float]:
        return 5.5, 0.25

    def memory(self, dimension: int) -> float:
        return 2.0

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, SliceInfo]:
        dimension, dtype = state.x.size, state.x.dtype
        heights, widths, offsets = noise.uniforms(3 * dimension, dtype).reshape(3, -1)
        brackets = Bracket.placed(self.step_size / jnp.maximum(widths, 1 / _WIDEST), offsets)
        each_axis = jnp.stack([*brackets, jnp.log(heights)], -1)

        # One loop over single tries lets each chain go on to its next axis without waiting.
        def one_try(loop: tuple[Any, _Sweep]) -> tuple[Any, _Sweep]:
            passes, sweep = loop
            (place,) = noise.stream(passes).uniforms(1, dtype)
            lower, upper, depth = jnp.take(each_axis, sweep.axis, axis=0, mode="clip")
            is_first, is_running = sweep.tries == 0, sweep.axis < dimension
            bracket = select(is_first, Bracket(lower, upper), sweep.bracket)

            t = bracket.point(place) * is_running
            tried = state.moved_to(target, sweep.point.x + t * self._column(sweep.axis, state.x))
            fault = jnp.where(is_running, fault_of(tried), np.int8(Fault.NONE))
            is_above = tried.log_density - sweep.point.log_density > depth
            hits = is_running & is_above & (fault == int(Fault.NONE))
            is_over = hits | (sweep.tries + 1 == MOST_TRIES) | ~is_running
            return passes + 1, _Sweep(
                select(hits, tried, sweep.point),
                sweep.axis + (is_over & is_running),
                jnp.where(is_over, 0, sweep.tries + 1),
                bracket.shrunk_to(t),
                sweep.first_tries + (hits & is_first),
                jnp.maximum(sweep.fault, fault),
            )

        zero, none = jnp.zeros((), dtype), jnp.int32(0)
        start = _Sweep(state, none, none, Bracket(zero, zero), zero, jnp.int8(Fault.NONE))
        passes, end = jax.lax.while_loop(
            lambda loop: any_chain(loop[1].axis < dimension), one_try, (none, start)
        )
        moved = (end.point.x != state.x).any()
        rate = end.first_tries / dimension
        return end.point, SliceInfo(moved.astype(dtype), moved, end.fault, passes, rate)

    def _column(self, axis: Array, like: Array) -> Array:
        if isinstance(self.covariance, Dense):
            return jnp.take(self.covariance.factor.T, axis, axis=0, mode="clip")
        return self.covariance.forward(jax.nn.one_hot(axis, like.size, dtype=like.dtype))


@adapter_for.register
def _slice_adapter(kernel: Slice, states: Point) -> tuple[Combined, Any]:
    return euclidean_adapter(kernel, states, BracketWidth)
