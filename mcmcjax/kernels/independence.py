"""The independence sampler."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for, euclidean_adapter
from mcmcjax.adaptation.adapter import Adapter, Combined
from mcmcjax.adaptation.window import Phase, Window
from mcmcjax.core.arrays import Array, PyTree
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Info, Kernel, metropolis
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.metropolis_hastings import MetropolisHastings
from mcmcjax.kernels.proposal import check_function
from mcmcjax.kernels.random_walk import RandomWalk


class _Student(RandomWalk):
    """Proposes from a Student t with the kernel's covariance. While `walking`, it is a random walk.

    Independent proposals cannot find the mass from afar, so the warm-up walks until it has a fit.
    """

    mean: Any = None
    walking: float | Any = 0.0

    uses_only_normals = can_stand_still = False

    def completed(self, dimension: int) -> Self:
        mean = np.zeros(dimension) if self.mean is None else self.mean
        return super().completed(dimension).replace(mean=mean)

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Info]:
        dimension = state.x.size
        # With ν = d, the proposal's radius spreads about as much again as a normal's.
        nu = max(4, dimension)
        z, log_uniform = noise.normals(like=jnp.zeros(dimension + nu, state.x.dtype))
        z, t = z[:dimension], z[:dimension] / jnp.sqrt((z[dimension:] ** 2).mean())

        def log_proposal(white: Array) -> Array:
            return -(nu + dimension) / 2 * jnp.log1p((white**2).sum() / nu)

        walks = self.walking > 0
        origin, jump = jnp.where(walks, state.x, self.mean), jnp.where(walks, self.step_size * z, t)
        proposal = state.moved_to(target, origin + self.covariance.forward(jump))
        log_hastings = log_proposal(self.covariance.inverse(state.x - self.mean)) - log_proposal(t)
        log_ratio = proposal.log_density - state.log_density + jnp.where(walks, 0, log_hastings)
        moved, info = metropolis(log_uniform, log_ratio, proposal, state)
        return moved, info._replace(displacement=proposal.x - state.x)


class Independence(Kernel):
    """Metropolis–Hastings with a proposal that ignores where the chain is (Tierney 1994).

    With no argument, the warm-up fits a Student t with max(4, d) degrees of freedom to the
    unconstrained space. Otherwise give `propose(key) -> y` and `log_proposal(y)`, for parameters as
    the log density sees them. The proposal's tails must be at least as heavy as the target's.
    """

    propose: Callable[[Array], PyTree] | None = None
    log_proposal: Callable[[PyTree], Any] | None = None
    fitted: _Student = _Student()

    def __post_init__(self) -> None:
        if self.propose is not None or self.log_proposal is not None:
            check_function("propose", self.propose, "key -> y")
            check_function("log_proposal", self.log_proposal, "y -> log q(y)")

    def init(self, target: LogDensity, position: PyTree) -> Any:
        return self._kernel().init(target, position)

    def step(self, key: Array, target: LogDensity, state: Any) -> tuple[Any, Info]:
        return self._kernel().step(key, target, state)

    def memory(self, dimension: int) -> float:
        return self._kernel().memory(dimension)

    @property
    def covariance(self) -> Any:
        """That of the fitted proposal."""
        return self.fitted.covariance

    def _kernel(self) -> Kernel:
        propose, log_proposal = self.propose, self.log_proposal
        if propose is None or log_proposal is None:
            return self.fitted
        return MetropolisHastings(lambda key, _: propose(key), lambda y, _: log_proposal(y))


class _Location(Adapter):
    """Walks while the shape is learned, and centres the proposal where the chains have been."""

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        return self, kernel.replace(walking=1.0 * (phase < int(Phase.SAMPLE)))

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        return self, kernel.replace(mean=window.mean(window.states.x))


class _Fitted(Combined):
    """Tunes the fitted proposal inside an `Independence`."""

    def for_chain(self, kernel: Any, own: PyTree) -> Any:
        return kernel.replace(fitted=super().for_chain(kernel.fitted, own))

    def _each(self, kernel: Any, rule: Any) -> tuple[Self, Any]:
        adapter, fitted = super()._each(kernel.fitted, rule)
        return adapter, kernel.replace(fitted=fitted)


@adapter_for.register
def _independence_adapter(kernel: Independence, states: Any) -> tuple[Adapter, Kernel]:
    if kernel.propose is not None:
        return Adapter(), kernel
    adapter, fitted = euclidean_adapter(kernel.fitted, states)
    fitted = fitted.replace(mean=states.x.mean(0))
    return _Fitted((*adapter.parts, _Location())), kernel.replace(fitted=fitted)
