"""The arguments of a call over several dimensions, checked before any long work."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from tqdm import tqdm

from mcmcjax.api.progress import is_watched
from mcmcjax.api.pure import warmup
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.kernel import Kernel
from mcmcjax.scaling.ensemble import LEAST_CHAINS, exact_draws, seed_words
from mcmcjax.scaling.experiment import Experiment, chain_shape, check_size
from mcmcjax.scaling.observable import check_observable
from mcmcjax.scaling.optimum import rows_of_a_fit
from mcmcjax.scaling.result import kernel_name
from mcmcjax.scaling.settings import STEP_SIZE, settings_of
from mcmcjax.scaling.sweep import compile_ahead

DIMENSIONS = (64, 256, 1024, 4096, 16384)
# A population has 2d walkers of d coordinates.
_POPULATION_DIMENSIONS = (16, 32, 64, 128)
_TUNING_CHAINS = 16


class Plan(NamedTuple):
    """By dimension, in the caller's order, the kernel and the target. No kernel is automatic."""

    kernels: dict[int, Kernel | None]
    targets: dict[int, Any]
    tune: Any
    observable: Any
    chains: int | None
    seed: int

    @classmethod
    def of(
        cls,
        kernel: Any,
        target: Any,
        dims: Any,
        tune: Any,
        observable: Any,
        chains: int | None,
        seed: int,
    ) -> Self:
        check_observable(observable)
        dimensions = checked_dimensions(usual_dimensions(kernel) if dims is None else dims, chains)
        is_family = callable(kernel) and not isinstance(kernel, Kernel | type)
        kernels = {d: kernel(d) if is_family else kernel for d in dimensions}
        if kernel is None and tune not in (STEP_SIZE, None):
            raise ValueError("The automatic sampler tunes itself. Name a kernel to use tune=.")
        for d, each in kernels.items() if kernel is not None else ():
            settings_of(each, tune)
            chain_shape(each, chains, LEAST_CHAINS, d)
        targets = {d: _member(target, d) for d in dimensions}
        return cls(kernels, targets, None if kernel is None else tune, observable, chains, seed)

    @property
    def dims(self) -> list[int]:
        return list(self.targets)

    def experiments(
        self, usual_chains: Callable[[int], int], bar: tqdm, label: str | None = None
    ) -> Iterator[tuple[int, Experiment]]:
        """From the smallest dimension up. While one runs, the next one's loop is compiled."""
        dims = sorted(self.dims)
        each = (self._experiment(d, usual_chains(d)) for d in dims)
        bar.set_description_str(f"{label or 'starting'}, d = {dims[0]}")
        with ThreadPoolExecutor(1) as pool:
            pairs = itertools.pairwise(itertools.chain(each, [None]))
            for d, (experiment, following) in zip(dims, pairs, strict=True):
                assert experiment is not None
                if following is not None and not any(s.is_count for s in following.settings):
                    pool.submit(compile_ahead, following)
                name = label or kernel_name(experiment.kernel)
                bar.set_description_str(f"{name}, d = {d}")
                yield d, experiment
                bar.update()

    def _experiment(self, d: int, usual_chains: int) -> Experiment:
        """Every kernel gets the same starts and the same random numbers from one seed."""
        target = self.targets[d]
        if self.kernels[d] is None:
            generator = np.random.default_rng([self.seed, d, 1])
            starts = exact_draws(target, _TUNING_CHAINS, generator)
            tuned, _ = warmup(seed_words(generator), None, target, starts, None)
            self.kernels[d] = jax.device_get(tuned)
        options = self.chains, [self.seed, d], usual_chains, self.tune, self.observable
        experiment = Experiment.of(self.kernels[d], target, None, *options)
        return dataclasses.replace(experiment, most_rows=rows_of_a_fit(len(experiment.settings)))


def progress_bar(total: int, progress: bool | None) -> tqdm:
    """With None, it shows only if someone is watching."""
    shown = is_watched() if progress is None else progress
    layout = "{desc}: {n_fmt}/{total_fmt} |{bar}| {elapsed}"
    return tqdm(total=total, leave=False, disable=not shown, bar_format=layout)


def usual_dimensions(*kernels: Any) -> tuple[int, ...]:
    has_population = any(getattr(kernel, "couples_chains", False) for kernel in kernels)
    return _POPULATION_DIMENSIONS if has_population else DIMENSIONS


def checked_dimensions(dims: Any, chains: int | None = None) -> list[int]:
    """The dimensions as ints, if they are distinct and within the limit on size."""
    listed = list(dims) if np.iterable(dims) else [dims]
    dimensions = [whole_number("Each of dims", d, minimum=1) for d in listed]
    if not dimensions or len(set(dimensions)) < len(dimensions):
        raise ValueError(f"dims must list one or more different dimensions, got {dimensions}.")
    check_size(chains or 2 * LEAST_CHAINS, max(dimensions))
    return dimensions


def _member(family: Any, dimension: int) -> Any:
    advice = (
        "target must map a dimension to a log density with .sample(key, n): pass a class such as "
        "mj.targets.Gaussian, or mj.scaling.Product(log_f) for a one-dimensional log density."
    )
    if not callable(family) or (hasattr(family, "sample") and not isinstance(family, type)):
        raise TypeError(advice)
    try:
        member = family(dimension)
    except (AttributeError, IndexError, TypeError) as error:
        # This is how a log density fails when it is given a dimension.
        raise TypeError(f"{advice} Given {dimension}, it raised {error!r}.") from error
    if not (callable(member) and hasattr(member, "sample")):
        raise TypeError(f"The chains must start at exact draws, so {advice}")
    return member
