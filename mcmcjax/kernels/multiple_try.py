"""Multiple-try Metropolis."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import Array, PyTree, take
from mcmcjax.core.euclidean import EuclideanKernel, Point
from mcmcjax.core.kernel import Info, fault_of, metropolis
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import Density, LogDensity


class MultipleTry(EuclideanKernel):
    """Make several random-walk proposals at once, and pick one in proportion to its density.

    Liu, Liang and Wong (2000). The pick y is accepted by the ratio of the tries' total density to
    that of x and `tries` − 1 proposals from y, so a transition takes 2·`tries` − 1 evaluations.
    The default step size and acceptance follow Bédard, Douc and Moulines (2012).
    """

    tries: int = 2
    _: dataclasses.KW_ONLY
    step_size: float | Any = None
    target_acceptance: float | Any = None
    covariance: Any = None

    uses_gradient = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("tries", whole_number("tries", self.tries, minimum=1))

    def optimum(self, dimension: int) -> tuple[float, float]:
        limit = min(0.234 + 0.115 * math.log(self.tries), 0.5)
        return 2.38 * self.tries**0.16 / dimension**0.5, limit + 0.206 / dimension

    def memory(self, dimension: int) -> float:
        return 3.0 * dimension / self.tries**0.5

    def static_evaluations(self) -> int:
        return 2 * self.tries - 1

    def evaluations_at_once(self, target: Density, position: PyTree) -> int:
        return self.tries

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Info]:
        count = self.static_evaluations()
        z, log_uniform = noise.normals(like=jnp.tile(state.x, count))
        steps = self.step_size * jax.vmap(self.covariance.forward)(z.reshape(count, -1))
        evaluate = jax.vmap(lambda x: state.moved_to(target, x))

        tried = evaluate(state.x + steps[: self.tries])
        weights = _log_weights(tried)
        gumbels = -jnp.log(-jnp.log(noise.stream(0).uniforms(self.tries, state.x.dtype)))
        pick = jnp.argmax(weights - weights.max() + gumbels)
        proposal = take(tried, pick)
        back = state.log_density[None]
        if self.tries > 1:
            back = jnp.append(back, _log_weights(evaluate(proposal.x + steps[self.tries :])))
        # Measured from the chain's own density, the sums keep their digits.
        log_ratio = logsumexp(weights - state.log_density) - logsumexp(back - state.log_density)
        moved, info = metropolis(log_uniform, log_ratio, proposal, state)

        # A try with a fault is never picked, so a rejection reports the worst one in its place.
        faults = fault_of(tried)
        shown = jnp.where(info.accepted | (faults.max() == 0), pick, faults.argmax())
        n_steps = jnp.asarray(count, jnp.int32)
        return moved, info._replace(fault=faults[shown], n_steps=n_steps, displacement=steps[shown])


def _log_weights(points: Point) -> Array:
    return jnp.where(jnp.isfinite(points.log_density), points.log_density, -np.inf)
