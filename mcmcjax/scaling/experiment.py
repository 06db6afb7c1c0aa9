"""The arguments that `study`, `curve` and `autocorrelation` have in common."""

import math
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mcmcjax.api.fit import Fit
from mcmcjax.api.pure import run
from mcmcjax.api.settings import checked_seed
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import PyTree
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.noise import seed_of
from mcmcjax.core.precision import working_precision
from mcmcjax.scaling import theory
from mcmcjax.scaling.ensemble import LEAST_CHAINS, Ensemble, seed_words
from mcmcjax.scaling.measurement import EFFICIENCIES
from mcmcjax.scaling.sweep import check_sweepable
from mcmcjax.targets import ProductTarget

# Chains times coordinates. Beyond it, the counters that address the noise could collide.
MOST_NUMBERS = 2**28
_MOST_STEPS = 2**31


class Experiment(NamedTuple):
    """A kernel, chains in equilibrium, and the source of all further randomness."""

    kernel: Any
    ensemble: Ensemble
    generator: np.random.Generator

    @classmethod
    def of(
        cls, kernel: Any, target: Any, starts: PyTree, chains: int | None, seed: Any, usual: int
    ) -> Self:
        """`usual` is the number of chains to aim for, if the caller named none."""
        if isinstance(kernel, Fit) and target is None:
            kernel, target = kernel.kernel, kernel
        if isinstance(target, Fit) and target.target is None:
            raise ValueError("A fit that was loaded or unpickled has no log density to run on.")
        check_sweepable(kernel)
        generator = np.random.default_rng(seed)
        if starts is not None:
            ensemble = Ensemble.at(target.target if isinstance(target, Fit) else target, starts)
        elif isinstance(target, Fit):
            ensemble = _continued(target, chains or usual, generator)
        elif hasattr(target, "sample") and not isinstance(target, type):
            count = _chain_count(chains, usual, getattr(target, "dimension", 1))
            ensemble = Ensemble.drawn(target, count, generator)
        else:
            raise TypeError(
                "The chains must start in equilibrium. Pass a target with exact draws, such as "
                "mj.targets.Gaussian(10) or Product(log_f)(10); or the fit from mj.sample; or a "
                f"log density with starts= draws from it. Got {target!r}."
            )
        available, dimension = ensemble.starts.shape
        if chains is not None and chains > available:
            raise ValueError(f"chains={chains} needs as many starts, but there are {available}.")
        count = _chain_count(chains, usual, dimension)
        spread_out = np.linspace(0, available, min(count, available), endpoint=False, dtype=int)
        return cls(kernel, ensemble._replace(starts=ensemble.starts[spread_out]), generator)

    @property
    def chains(self) -> int:
        return self.ensemble.starts.shape[0]

    @property
    def dimension(self) -> int:
        return self.ensemble.starts.shape[1]

    @property
    def step_size(self) -> float | None:
        """The kernel's own, if it has one."""
        if np.ndim(self.kernel.step_size):
            raise ValueError("step_size must be one number. Put unequal scales in covariance.")
        return None if self.kernel.step_size is None else float(self.kernel.step_size)

    def seed(self) -> np.ndarray:
        return seed_words(self.generator)


def entropy(seed: Any) -> int:
    """An int, a JAX key or None, as an int that repeats the run."""
    seed = checked_seed(seed)
    return seed if isinstance(seed, int) else int.from_bytes(np.asarray(seed_of(seed)).tobytes())


def checked_effort(chains: Any, steps: Any, efficiency: Any = "jump") -> tuple[Any, Any]:
    """`chains` and `steps` as ints, or None."""
    if not isinstance(efficiency, str) or efficiency not in EFFICIENCIES:
        raise ValueError(f"efficiency must be one of {list(EFFICIENCIES)}, got {efficiency!r}.")
    chains = None if chains is None else whole_number("chains", chains, LEAST_CHAINS)
    steps = None if steps is None else whole_number("steps", steps, minimum=1)
    if (steps or 0) > _MOST_STEPS:
        raise ValueError(f"steps can be at most {_MOST_STEPS:,}, got {steps:,}.")
    return chains, steps


def limit_on(kernel: Kernel, target: Any) -> Any:
    """The kernel's limit, if the target is a product that meets the theorem's conditions."""
    if not isinstance(target, ProductTarget) or not _is_isotropic(kernel):
        return None
    try:
        return theory.limit_of(kernel, target)
    except ValueError:
        return None


def check_size(chains: int, dimension: int) -> None:
    """Refuse more chains and coordinates than `MOST_NUMBERS`."""
    if chains * dimension > MOST_NUMBERS:
        raise ValueError(
            f"{chains:,} chains of {dimension:,} coordinates exceed the limit of "
            f"{MOST_NUMBERS:,} numbers."
        )


def _chain_count(chains: int | None, usual: int, dimension: int) -> int:
    count = chains or min(usual, max(2 * LEAST_CHAINS, 2**24 // dimension))
    check_size(count, dimension)
    return count


def _is_isotropic(kernel: Any) -> bool:
    return isinstance(getattr(kernel, "covariance", None), str | None)


def _continued(fit: Fit, count: int, generator: np.random.Generator) -> Ensemble:
    """Starts from further along the fit's own chains, enough of them to measure the variance."""
    states, kernel = fit.states, fit.kernel
    layout = Layout.of(states.position, batch_axes=1)
    ends = layout.ravel(states.position)
    rounds = math.ceil(max(count, 2**12 // layout.size) / len(ends))
    gap, visited = math.ceil(3 * kernel.memory(layout.size)), []
    # A new function for each fit, so that the target is traced as it is now. Under jit, the draws
    # that nobody reads are never stored.
    later = jax.jit(lambda key, kernel, target, states: run(key, kernel, target, states, gap)[0])
    with working_precision(ends.dtype):
        for _ in range(rounds):
            states = later(seed_words(generator), kernel, fit.target, states)
            visited.append(layout.ravel(jax.device_get(states).position))
    return Ensemble.at(fit.target, layout.unravel(np.concatenate(visited)))
