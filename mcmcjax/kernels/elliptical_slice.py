"""Elliptical slice sampling."""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Combined
from mcmcjax.core.arrays import Array, select
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Fault, fault_of
from mcmcjax.core.lockstep import any_chain
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.ellipse import EllipticalKernel, elliptical_adapter
from mcmcjax.kernels.shrinkage import MOST_TRIES, Bracket, BracketWidth, SliceInfo


class _Search(NamedTuple):
    """The last point that a chain tried, and what is left of its bracket."""

    point: Point
    angle: Array
    bracket: Bracket
    tries: Array
    has_hit: Array
    fault: Array


class EllipticalSlice(EllipticalKernel):
    """Slice sampling of π/N(m, Σ) along the ellipse m + (x − m)·cos θ + Lz·sin θ.

    Murray, Adams and MacKay (2010). It needs no gradient and never rejects. The bracket of θ is σ
    wide: the whole 2π, unless the warm-up narrows it so that `target_acceptance` of the first
    tries hit.
    """

    step_size_bounds: ClassVar[tuple[float, float]] = 0.0, 2 * math.pi

    def optimum(self, dimension: int) -> tuple[float, float]:
        return 2 * math.pi, 0.125

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, SliceInfo]:
        dtype, (ellipse, depth) = state.x.dtype, self.ellipse(noise, state.x)

        # A chain that has hit tries the same angle again, which saves a select of its position.
        def one_try(loop: tuple[Any, _Search]) -> tuple[Any, _Search]:
            passes, search = loop
            (uniform,) = noise.stream(2 + passes).uniforms(1, dtype)
            angle = jnp.where(search.has_hit, search.angle, search.bracket.point(uniform))
            x, log_reference_ratio = ellipse.at(jnp.sin(angle), jnp.cos(angle))
            tried = state.moved_to(target, x)
            fault = fault_of(tried)
            is_above = tried.log_density - state.log_density + log_reference_ratio > depth
            return passes + 1, _Search(
                tried,
                angle,
                search.bracket.shrunk_to(angle),
                search.tries + ~search.has_hit,
                search.has_hit | (is_above & (fault == int(Fault.NONE))),
                jnp.maximum(search.fault, fault),
            )

        (offset,), none = noise.stream(1).uniforms(1, dtype), jnp.int32(0)
        bracket = Bracket.placed(self.step_size, offset)
        passes, end = jax.lax.while_loop(
            lambda loop: any_chain(~loop[1].has_hit) & (loop[0] < MOST_TRIES),
            one_try,
            (none, _Search(state, offset, bracket, none, jnp.array(False), jnp.int8(Fault.NONE))),
        )
        rate, first_try_rate = end.has_hit.astype(dtype), (end.tries == 1).astype(dtype)
        info = SliceInfo(rate, end.has_hit, end.fault, passes, first_try_rate)
        return select(end.has_hit, end.point, state), info


@adapter_for.register
def _elliptical_slice_adapter(kernel: EllipticalSlice, states: Point) -> tuple[Combined, Any]:
    return elliptical_adapter(kernel, states, BracketWidth)
