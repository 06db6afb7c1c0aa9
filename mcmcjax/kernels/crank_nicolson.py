"""The preconditioned Crank–Nicolson algorithm."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Combined
from mcmcjax.adaptation.step_size import StepSize
from mcmcjax.core.arrays import is_traced
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Info, metropolis
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.ellipse import EllipticalKernel, elliptical_adapter


class CrankNicolson(EllipticalKernel):
    """Propose y = m + √(1 − σ²)·(x − m) + σLz, and accept by the ratio of π/N(m, Σ).

    Cotter, Roberts, Stuart and White (2013). With a normal prior as the reference, that is the
    ratio of likelihoods, so a finer grid costs no acceptance. σ is at most 1. Needs no gradient.
    """

    step_size_bounds: ClassVar[tuple[float, float]] = 0.0, 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.step_size is None or is_traced(self.step_size) or np.all(self.step_size <= 1)):
            raise ValueError(f"step_size must be at most 1, got {self.step_size!r}.")

    def optimum(self, dimension: int) -> tuple[float, float]:
        return 0.5, 0.3

    def static_evaluations(self) -> int:
        return 1

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Info]:
        ellipse, log_uniform = self.ellipse(noise, state.x)
        y, log_reference_ratio = ellipse.at(self.step_size, jnp.sqrt(1 - self.step_size**2))
        proposal = state.moved_to(target, y)
        log_ratio = proposal.log_density - state.log_density + log_reference_ratio
        moved, info = metropolis(log_uniform, log_ratio, proposal, state)
        return moved, info._replace(displacement=y - state.x)


@adapter_for.register
def _crank_nicolson_adapter(kernel: CrankNicolson, states: Point) -> tuple[Combined, Any]:
    return elliptical_adapter(kernel, states, StepSize)
