"""The Barker proposal."""

import jax
import jax.numpy as jnp

from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.kernel import Info, metropolis
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import LogDensity


class Barker(EuclideanKernel):
    """Move each whitened coordinate by ±σ|z|, upwards with probability sigmoid(σ|z|·∂log π).

    The gradient picks only the signs, so a steep one cannot throw the chain far (Livingstone and
    Zanella 2022). The defaults σ = 1.05·d^(−1/6) and acceptance 0.574 are from Vogrinc,
    Livingstone and Zanella (2023).
    """

    def optimum(self, dimension: int) -> tuple[float, float]:
        return 1.05 * dimension ** (-1 / 6), 0.574

    def memory(self, dimension: int) -> float:
        return 5 * dimension ** (1 / 3)

    def static_evaluations(self) -> int:
        return 1

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Info]:
        uniforms = noise.uniforms(2 * state.x.size + 1, state.x.dtype).astype(state.x.dtype)
        for_length, for_sign = uniforms[:-1].reshape(2, -1)
        length = self.step_size * 2**0.5 * jax.lax.erf_inv(for_length)
        slope = self.covariance.pull(state.gradient)
        jump = jnp.where(for_sign < jax.nn.sigmoid(length * slope), length, -length)
        displacement = self.covariance.forward(jump)
        proposal = state.moved_to(target, state.x + displacement)

        log_there = jax.nn.log_sigmoid(jump * slope)
        log_back = jax.nn.log_sigmoid(-jump * self.covariance.pull(proposal.gradient))
        log_ratio = proposal.log_density - state.log_density + (log_back - log_there).sum()
        state, info = metropolis(jnp.log(uniforms[-1]), log_ratio, proposal, state)
        return state, info._replace(displacement=displacement)
