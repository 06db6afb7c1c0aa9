"""Random-walk Metropolis."""

from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.kernel import Info, metropolis
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import LogDensity


class RandomWalk(EuclideanKernel):
    """Propose y = x + σLz, with z standard normal and Σ = LLᵀ. Needs no gradient.

    The defaults σ = 2.38/√d and acceptance 0.234 are from Roberts, Gelman and Gilks (1997). With
    the Σ that the warm-up learns, this is adaptive Metropolis (Haario, Saksman, Tamminen 2001).
    """

    uses_gradient = False
    uses_only_normals = can_stand_still = True

    def optimum(self, dimension: int) -> tuple[float, float]:
        # Within 0.015 of the exact optimum at every d, from 0.44 at d = 1.
        return 2.38 / dimension**0.5, 0.234 + 0.206 / dimension

    def memory(self, dimension: int) -> float:
        return 3.0 * dimension

    def static_evaluations(self) -> int:
        return 1

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Info]:
        z, log_uniform = noise.normals(like=state.x)
        displacement = self.step_size * self.covariance.forward(z)
        proposal = state.moved_to(target, state.x + displacement)
        log_ratio = proposal.log_density - state.log_density
        state, info = metropolis(log_uniform, log_ratio, proposal, state)
        return state, info._replace(displacement=displacement)
