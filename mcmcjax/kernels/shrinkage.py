"""What the slice samplers share: a bracket that shrinks towards the chain, and its tuning."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from mcmcjax.adaptation.step_size import StepSize
from mcmcjax.adaptation.window import Window
from mcmcjax.core.arrays import Array, Scalar

# A bracket is then under 10⁻¹⁶ of its first width, and to stay put after a set count is reversible.
MOST_TRIES = 100


class SliceInfo(NamedTuple):
    """What a slice sampler reports."""

    acceptance_rate: Array
    accepted: Array
    fault: Array  # the gravest of the points that were tried
    n_steps: Array
    first_try_rate: Array  # the share of brackets whose first point lay on the slice


class Bracket(NamedTuple):
    """An interval around zero, where the chain is (Neal 2003, figure 5)."""

    lower: Array
    upper: Array

    @classmethod
    def placed(cls, width: Scalar, uniform: Array) -> Self:
        return cls(-uniform * width, (1 - uniform) * width)

    def point(self, uniform: Array) -> Array:
        return self.lower + uniform * (self.upper - self.lower)

    def shrunk_to(self, point: Array) -> Self:
        is_below = point < 0
        return type(self)(
            jnp.where(is_below, point, self.lower), jnp.where(is_below, self.upper, point)
        )


class BracketWidth(StepSize):
    """A slice sampler never rejects, so its `target_acceptance` is that of a first try."""

    def update(self, kernel: Any, infos: SliceInfo) -> tuple[Self, Any]:
        return super().update(kernel, _of_first_tries(infos))

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        return super().refit(kernel, window._replace(infos=_of_first_tries(window.infos)))


def _of_first_tries(infos: SliceInfo) -> SliceInfo:
    return infos._replace(acceptance_rate=infos.first_try_rate)
