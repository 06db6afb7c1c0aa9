"""The Metropolis-adjusted Langevin algorithm."""

from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.kernel import Info, metropolis
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import LogDensity


class MALA(EuclideanKernel):
    """Propose y = x + σ²Σ∇log π(x)/2 + σLz, with z standard normal and Σ = LLᵀ.

    The defaults σ = 1.65·d^(−1/6) and acceptance 0.574 are from Roberts and Rosenthal (1998).
    """

    uses_only_normals = can_stand_still = True

    def optimum(self, dimension: int) -> tuple[float, float]:
        return 1.65 * dimension ** (-1 / 6), 0.574

    def memory(self, dimension: int) -> float:
        return 2 * dimension ** (1 / 3)

    def static_evaluations(self) -> int:
        return 1

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Info]:
        z, log_uniform = noise.normals(like=state.x)
        drift = self.step_size / 2 * self.covariance.pull(state.gradient)
        displacement = self.step_size * self.covariance.forward(drift + z)
        proposal = state.moved_to(target, state.x + displacement)

        # The way back takes the noise −(z + drifts), which gives Hastings' term.
        drifts = drift + self.step_size / 2 * self.covariance.pull(proposal.gradient)
        log_hastings = -(drifts * (z + drifts / 2)).sum()
        log_ratio = proposal.log_density - state.log_density + log_hastings
        state, info = metropolis(log_uniform, log_ratio, proposal, state)
        return state, info._replace(displacement=displacement)
