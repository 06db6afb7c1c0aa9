"""A kernel, a target and chains in equilibrium: what every measurement starts from."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from mcmcjax.api.fit import Fit
from mcmcjax.api.pure import run
from mcmcjax.api.settings import checked_seed
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import PyTree
from mcmcjax.core.kernel import Kernel, check_kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.noise import seed_of
from mcmcjax.core.precision import working_precision
from mcmcjax.scaling.ensemble import LEAST_CHAINS, Ensemble, exact_draws, seed_words
from mcmcjax.scaling.observable import Observable, check_observable, more_draws
from mcmcjax.scaling.settings import Setting, settings_of, with_settings
from mcmcjax.tracing.advice import explaining
from mcmcjax.tracing.target import TracedTarget, least_chains

# Chains times coordinates. Beyond it, the counters that address the noise could collide.
MOST_NUMBERS = 2**28
_MOST_STEPS = 2**31
_LEAST_WALKERS = 16
EFFICIENCIES = ("auto", "autocorrelation", "jump", "means")


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The chains of a `Population` form several populations, each of which counts as one chain.

    settings: the fields of the kernel that vary. A row of values has an entry for each.
    most_rows: how many rows a measurement is expected to have at most.
    """

    kernel: Any
    settings: tuple[Setting, ...]
    ensemble: Ensemble
    observable: Observable
    seeds: tuple[np.ndarray, ...]  # for pilot runs, for the check of the jump, and for results
    most_rows: int = 1

    @classmethod
    def of(
        cls,
        kernel: Any,
        target: Any,
        starts: PyTree,
        chains: int | None,
        seed: Any,
        usual: int,
        tune: Any = None,
        observable: Any = None,
    ) -> Self:
        """`usual` is the number of chains to aim for, if the caller named none."""
        if isinstance(kernel, Fit) and target is None:
            kernel, target = kernel.kernel, kernel
        if isinstance(target, Fit) and target.target is None:
            raise ValueError("A fit that was loaded or unpickled has no log density to run on.")
        settings = settings_of(kernel, tune)
        check_observable(observable)
        generator = np.random.default_rng(seed)
        seeds = tuple(seed_words(generator) for _ in range(3))

        def shape(dimension: int) -> tuple[int, ...]:
            return chain_shape(kernel, chains, usual, dimension)

        is_exact = starts is None and hasattr(target, "sample") and not isinstance(target, type)
        if starts is not None:
            ensemble = Ensemble.at(target.target if isinstance(target, Fit) else target, starts)
        elif isinstance(target, Fit):
            size = Layout.of(target.states.position, batch_axes=1).size
            ensemble = _continued(target, math.prod(shape(size)), generator)
        elif is_exact:
            size = getattr(target, "dimension", 0)
            size = size or Layout.of(exact_draws(target, 1, generator), batch_axes=1).size
            ensemble = Ensemble.at(target, exact_draws(target, math.prod(shape(size)), generator))
        else:
            raise TypeError(
                "The chains must start in equilibrium. Pass a target with exact draws, such as "
                "mj.targets.Gaussian(10) or Product(log_f)(10); or the fit from mj.sample; or a "
                f"log density with starts= draws from it. Got {target!r}."
            )
        chosen = _spread_out(ensemble.starts, shape(ensemble.layout.size), chains)
        if observable is None:
            observed = Observable.of_position(target, ensemble.starts, len(chosen))
        else:
            draws: Any = [ensemble.starts]
            if is_exact:
                draws = more_draws(target, ensemble.layout, len(chosen), generator)
            observed = Observable.of_function(observable, ensemble, draws, len(chosen))
        return cls(kernel, settings, ensemble._replace(starts=chosen), observed, seeds)

    @property
    def chains(self) -> int:
        return self.ensemble.starts.shape[0]

    @property
    def walkers(self) -> int:
        """The size of a population, or 1."""
        return math.prod(self.ensemble.starts.shape[1:-1])

    @property
    def dimension(self) -> int:
        return self.ensemble.starts.shape[-1]

    @property
    def features(self) -> int:
        """The size of the observable, for all the walkers."""
        return self.walkers * self.observable.mean.size

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(setting.name for setting in self.settings)

    def fixing(self, values: Mapping[str, Any]) -> Self:
        """The experiment with some settings written into the kernel, where they no longer vary."""
        rest = tuple(setting for setting in self.settings if setting.name not in values)
        return dataclasses.replace(self, kernel=with_settings(self.kernel, values), settings=rest)

    @functools.cached_property
    def traced(self) -> tuple[Kernel, TracedTarget]:
        """The kernel with a number in each field that varies, and the target, on the device."""
        kernel = with_settings(self.kernel, {s.name: s.start for s in self.settings})
        target, position = self.ensemble.target, self.ensemble.position
        with explaining("The kernel or the log density"), working_precision(self.ensemble.dtype):
            density = TracedTarget.of(target, position).for_kernel(kernel, target, position)
            return jax.device_put((kernel, density))


def entropy(seed: Any) -> int:
    """An int, a JAX key or None, as an int that repeats the run."""
    seed = checked_seed(seed)
    return seed if isinstance(seed, int) else int.from_bytes(np.asarray(seed_of(seed)).tobytes())


def checked_effort(chains: Any, steps: Any, efficiency: Any = "auto") -> tuple[Any, Any]:
    """`chains` and `steps` as ints, or None."""
    if not isinstance(efficiency, str) or efficiency not in EFFICIENCIES:
        raise ValueError(f"efficiency must be one of {list(EFFICIENCIES)}, got {efficiency!r}.")
    chains = None if chains is None else whole_number("chains", chains, LEAST_CHAINS)
    steps = None if steps is None else whole_number("steps", steps, minimum=1)
    if (steps or 0) > _MOST_STEPS:
        raise ValueError(f"steps can be at most {_MOST_STEPS:,}, got {steps:,}.")
    return chains, steps


def check_size(chains: int, dimension: int) -> None:
    """Refuse more chains and coordinates than `MOST_NUMBERS`."""
    if chains * dimension > MOST_NUMBERS:
        raise ValueError(
            f"{chains:,} chains of {dimension:,} coordinates exceed the limit of "
            f"{MOST_NUMBERS:,} numbers."
        )


def chain_shape(kernel: Kernel, chains: int | None, usual: int, dimension: int) -> tuple[int, ...]:
    """(chains,), or (populations, walkers) where each half of the walkers spans the space."""
    check_kernel(kernel)
    shape: tuple[int, ...] = (chains or min(usual, max(2 * LEAST_CHAINS, 2**24 // dimension)),)
    if kernel.couples_chains:
        walkers = max(_LEAST_WALKERS, 2 * dimension + 2, least_chains(kernel, np.zeros(dimension)))
        shape = max(LEAST_CHAINS, shape[0] // walkers), walkers
    check_size(math.prod(shape), dimension)
    return shape


def _spread_out(draws: np.ndarray, shape: tuple[int, ...], chains: int | None) -> np.ndarray:
    """Evenly spaced draws in this shape. Unless `chains` was given, fewer will do."""
    walkers = math.prod(shape[1:])
    count = min(shape[0], len(draws) // walkers)
    if count < (LEAST_CHAINS if chains is None else shape[0]):
        needed = f"chains={chains}" if walkers == 1 else f"{shape[0]} populations of {walkers}"
        raise ValueError(f"{needed} needs as many starts, but there are {len(draws)}.")
    index = np.linspace(0, len(draws), count * walkers, endpoint=False, dtype=int)
    return draws[index].reshape(count, *shape[1:], -1)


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
