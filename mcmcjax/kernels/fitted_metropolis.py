"""The automatic sampler for a density without a gradient."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.moves import History, Move, MoveChoice
from mcmcjax.core.arrays import Array, cast_floats, log_sum
from mcmcjax.core.autoregressive import Autoregressive
from mcmcjax.core.euclidean import Point
from mcmcjax.core.kernel import Kernel, metropolis
from mcmcjax.core.noise import Noise
from mcmcjax.core.preconditioner import Dense
from mcmcjax.core.target import LogDensity
from mcmcjax.kernels.random_walk import RandomWalk

_ARCHIVE = 256
_FIRST_SHARES = 0.4, 0.3, 0.1, 0.2
_WIDTH_SHARES = 0.88, 0.09, 0.03


class MoveInfo(NamedTuple):
    acceptance_rate: Array
    accepted: Array
    fault: Array
    displacement: Array
    move: Array  # which `Move` was made
    lp_proposal: Array
    n_steps: Array | None = None


class FittedMetropolis(RandomWalk):
    """Metropolis–Hastings with one of four proposals, each with the share that it has earned.

    With z the preimage of x under the fitted `transform`, and ξ normal:
    - independent: z′ = ξ;
    - Crank–Nicolson: z′ = √(1 − reach²)·z + reach·ξ (Cotter, Roberts, Stuart, White 2013);
    - differential evolution: x′ = x + γ(a − b), for a and b from an `archive` of the warm-up's
      states (ter Braak and Vrugt 2008). The archive is then fixed, so the chains are independent;
    - random walk: x′ = x + σLξ.

    The first two leave a mixture of three widths invariant, so that no tail goes unproposed.
    """

    transform: Any = None
    archive: Any = None
    shares: Any = None
    reach: float | Any = 0.5
    gamma: float | Any = None
    autocorrelation_time: float | Any = 3.0

    uses_only_normals = can_stand_still = False

    def memory(self, dimension: int) -> float:
        return self.autocorrelation_time

    def completed(self, dimension: int) -> Self:
        kernel = super().completed(dimension)
        if self.transform is not None:
            return kernel
        return kernel.around(np.zeros(dimension), np.eye(dimension))

    def around(self, mean: np.ndarray, factor: np.ndarray) -> Self:
        """The kernel as it starts on a target that is near the normal x = mean + factor·z."""
        normals = np.random.default_rng(0).standard_normal((_ARCHIVE, len(mean)))
        return self.with_arrays(
            covariance=Dense(factor),
            transform=Autoregressive.normal(mean, factor),
            archive=mean + normals @ factor.T,
            shares=np.array(_FIRST_SHARES),
            gamma=2.38 / (2 * len(mean)) ** 0.5,
        )

    def move(self, noise: Noise, target: LogDensity, state: Point) -> tuple[Point, Any]:
        x, size = state.x, state.x.size
        normals, log_uniform = noise.normals(like=jnp.zeros(size + 4, x.dtype))
        xi, uniforms = normals[:size], jax.scipy.special.ndtr(normals[size:])
        move = _pick(uniforms[0], self.shares)

        widths = jnp.array([1, 1 + 1.2 / size**0.5, 1 + 5 / size**0.5], x.dtype)
        width_shares = jnp.array(_WIDTH_SHARES, x.dtype)

        def log_parts(z: Array) -> Array:
            return jnp.log(width_shares) - size * jnp.log(widths) - z @ z / (2 * widths**2)

        z, log_jacobian = self.transform.pull(x)
        is_independent = move == int(Move.INDEPENDENT)
        reach = jnp.where(is_independent, 1.0, self.reach)
        parts = jax.nn.softmax(log_parts(z))
        width = widths[_pick(uniforms[1], jnp.where(is_independent, width_shares, parts))]
        new_z = jnp.sqrt(1 - reach**2) * z + reach * width * xi
        mapped, new_log_jacobian = self.transform.push(new_z)
        log_hastings = log_sum(log_parts(z), 0) - log_sum(log_parts(new_z), 0)
        log_hastings += new_log_jacobian - log_jacobian

        archive = jnp.asarray(self.archive)
        a, b = archive[(uniforms[2:] * len(archive)).astype(int) % len(archive)]
        walk = self.step_size * self.covariance.forward(xi)
        local = jnp.where(move == int(Move.DIFFERENTIAL), self.gamma * (a - b), walk)

        is_mapped = move <= int(Move.CRANK_NICOLSON)
        proposal = state.moved_to(target, jnp.where(is_mapped, mapped, x + local))
        log_ratio = proposal.log_density - state.log_density + jnp.where(is_mapped, log_hastings, 0)
        moved, info = metropolis(log_uniform, log_ratio, proposal, state)
        return moved, MoveInfo(*info[:3], proposal.x - x, move, proposal.log_density)


def _pick(uniform: Array, shares: Array) -> Array:
    return (jnp.cumsum(shares)[:-1] < uniform).sum().astype(np.int8)


@adapter_for.register
def _move_choice(kernel: FittedMetropolis, states: Point) -> tuple[Adapter, Kernel]:
    size = states.x.shape[-1]
    adapter = MoveChoice(history=History.empty(size), counts=np.zeros(len(Move)))
    return adapter, cast_floats(kernel.completed(size), float)
