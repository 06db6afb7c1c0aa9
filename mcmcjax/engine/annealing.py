"""Sequential Monte Carlo along a tempered path: the next β, resampling, and moving the particles.

Del Moral, Doucet and Jasra (2006). Each particle's chain leaves several rows, and all of them are
weighed, as in waste-free SMC (Dau and Chopin 2022). Weights have axes (island, particle, row).
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, PyTree, like, log_sum, take
from mcmcjax.core.kernel import statistics
from mcmcjax.core.tempered import Tempered, reference_density
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.chains import Chains, transition
from mcmcjax.engine.compiling import compiled
from mcmcjax.engine.evidence import Block, Tally

KEPT_SHARE = 0.6  # of the effective sample size, from one β to the next
_WEIGHTS_FOR_A_STEP, _BISECTIONS, _LEAST_LOG_STEP = 4096, 16, -600.0


@dataclasses.dataclass(frozen=True)
class Annealing:
    """The way that `smc` took from the reference to the target."""

    ladder: np.ndarray
    """β of each stage after the reference, rising to 1."""
    transitions: np.ndarray
    """Of each particle at each β."""
    acceptance_rates: np.ndarray
    log_evidence: float
    """The log of the target's integral over the reference's, which is 1 if that is normalised."""
    log_evidence_error: float
    """Its standard error, from the spread of the islands."""

    def __str__(self) -> str:
        return (
            f"{len(self.ladder)} temperatures, {self.transitions.sum()} transitions, log evidence "
            f"{self.log_evidence:.3f} ± {self.log_evidence_error:.3f}."
        )


class Path(Tempered):
    """A tempered `TracedTarget`, which the engine runs like the target itself."""

    target: Any

    def run_kernel[T](self, function: Callable[..., T], *arguments: PyTree) -> T:
        return self.target.run_kernel(function, *arguments)


class Row(NamedTuple):
    """Where the particles stand, with log π − log reference there."""

    position: PyTree
    log_ratio: Array


@compiled()
def move(chains: Chains, path: Any, steps: Array) -> tuple[Chains, Row, dict[str, Array], Tally]:
    """Make `steps` transitions. Also gives the last one's statistics, and the totals of all."""

    def one_step(chains: Chains) -> tuple[Chains, dict[str, Array], Tally]:
        chains, infos = transition(chains, path, None)
        tally = Tally.of(Block(Rows(None, take(infos, None)), 1))
        return chains, statistics(chains.states, infos), jax.tree.map(jnp.asarray, tally)

    def body(_: Array, loop: Any) -> Any:
        chains, stats, tally = one_step(loop[0])
        return like((chains, stats, jax.tree.map(jnp.add, loop[2], tally)), loop)

    def log_ratio(path: Path, u: PyTree) -> Array:
        return path.target(u) - reference_density(path.reference, path.target, u)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(one_step, chains)[1:])
    chains, stats, tally = jax.lax.fori_loop(0, steps, body, (chains, *blank))
    position = chains.states.position
    return chains, Row(position, chains.sharding.map(log_ratio, path, position)), stats, tally


def next_step(log_ratios: np.ndarray, largest: float) -> float:
    """The rise of β that keeps a set share of the effective sample size, found by bisection."""
    values = log_ratios[np.isfinite(log_ratios)]
    values = values[:: len(values) // _WEIGHTS_FOR_A_STEP | 1]
    values = values - values.max()

    def is_small(step: float) -> bool:
        weights = np.exp(step * values)
        return weights.sum() ** 2 >= KEPT_SHARE * len(weights) * (weights**2).sum()

    if is_small(largest):
        return largest
    low, high = _LEAST_LOG_STEP, np.log(largest)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if is_small(np.exp(middle)) else (low, middle)
    return float(np.exp(low))


def systematic(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """For each row of weights, `count` evenly spaced picks, as indices into the flattened array."""
    totals = np.exp(log_weights - log_weights.max(1, keepdims=True)).cumsum(1)
    offspring = np.floor(totals / totals[:, -1:] * count + rng.random((len(totals), 1)))
    offspring = np.diff(np.minimum(offspring, count), axis=1, prepend=0).astype(int)
    return np.repeat(np.arange(log_weights.size), offspring.ravel())


def pooled(log_evidences: np.ndarray) -> tuple[float, float]:
    """The log of the mean of the islands' evidence, and its standard error."""
    count = len(log_evidences)
    log_mean = log_sum(log_evidences, 0) - np.log(count)
    return float(log_mean), float(np.exp(log_evidences - log_mean).std(ddof=1) / count**0.5)
