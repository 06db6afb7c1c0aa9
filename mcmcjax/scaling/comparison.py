"""Several kernels on the same starts and random numbers, in steps, evaluations and seconds."""

import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from mcmcjax.api.pure import run, warmup
from mcmcjax.core.precision import working_precision
from mcmcjax.scaling import measures
from mcmcjax.scaling.experiment import checked_effort, entropy
from mcmcjax.scaling.growth import power_law
from mcmcjax.scaling.measurement import Estimate
from mcmcjax.scaling.optimum import Found
from mcmcjax.scaling.plan import Plan, progress_bar, usual_dimensions
from mcmcjax.scaling.result import Result, heading, rounded, table
from mcmcjax.scaling.settings import STEP_SIZE, with_settings
from mcmcjax.scaling.studies import Study, optima, summary
from mcmcjax.targets import Gaussian

_TIMED_CHAINS, _TIMED_NUMBERS, _TIMINGS = 64, 2**25, 3
_TIMED_STEPS = 16, 4096


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Result):
    """By name, each kernel's `Study`, which `comparison[name]` gives too.

    seconds_per_draw: in each dimension, the time of `mj.run` for an independent draw, compiled.
    """

    studies: dict[str, Study]
    seconds_per_draw: dict[str, np.ndarray]

    def __getitem__(self, name: str) -> Study:
        return self.studies[name]

    def seconds_exponent(self, name: str) -> float:
        """A kernel's seconds for a draw grow as d to this power."""
        seconds = self.seconds_per_draw[name]
        figure = Estimate(seconds, 0 * seconds, seconds, seconds)
        return float(power_law(self[name].dims.tolist(), figure, 1).value)

    def __repr__(self) -> str:
        studies = self.studies.values()
        settings = dict.fromkeys([STEP_SIZE, *(name for s in studies for name in s.optimal)])
        figures = {f"optimal_{name}": heading(name) for name in settings}
        figures |= {"optimal_acceptance": "acceptance"} | Study.COSTS
        rows = [("kernel", "d", *figures.values(), "seconds/draw")]
        for name, found in self.studies.items():
            count = len(dimensions := found.dimension_cells())
            cells = [found.cells(f) if f in found.intervals else [] for f in figures]
            seconds = [f"{value:.2e}" for value in self.seconds_per_draw[name]]
            seconds.append(rounded(round(self.seconds_exponent(name), 2)))
            columns = [[name], dimensions, *cells, seconds]
            rows += zip(*([*column, *[""] * count][:count] for column in columns), strict=True)
        first = next(iter(studies))
        notes = [f"{name}: {note}" for name, s in self.studies.items() for note in s.notes]
        title = "Each kernel at its best, on common random numbers, with 95% intervals"
        footnotes = measures.footnotes(first.measure, first.observable, notes)
        return "\n".join([title, table(list(zip(*rows, strict=True))), *footnotes])


def compare(
    kernels: Mapping[str, Any],
    target: Any = Gaussian,
    dims: Iterable[int] | None = None,
    *,
    tune: Any = STEP_SIZE,
    observable: Any = None,
    efficiency: str = "auto",
    chains: int | None = None,
    steps: int | None = None,
    seed: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """`study` several kernels by one measure, and time each at its best settings.

    kernels: by name, a kernel as `study` takes it, or a pair (kernel, tune) with its own `tune`.
        One with no `step_size` is measured as it is.
    """
    if not (isinstance(kernels, Mapping) and kernels):
        raise TypeError(
            'compare takes kernels by name, as in {"walk": mj.RandomWalk(), "MALA": mj.MALA()}, '
            f"got {kernels!r}."
        )
    if len({str(name) for name in kernels}) < len(kernels):
        raise ValueError(f"The names must differ as text, got {list(kernels)}.")
    chains, steps = checked_effort(chains, steps, efficiency)
    pairs, seed = (
        {str(name): _with_tune(each, tune) for name, each in kernels.items()},
        entropy(seed),
    )
    dims = usual_dimensions(*(kernel for kernel, _ in pairs.values())) if dims is None else dims
    dims = list(dims) if np.iterable(dims) else dims
    plans = {
        name: Plan.of(kernel, target, dims, own, observable, chains, seed)
        for name, (kernel, own) in pairs.items()
    }
    with progress_bar(sum(len(plan.dims) for plan in plans.values()), progress) as bar:

        def attempt(efficiency: str, _: list[str]) -> Comparison:
            bar.reset()
            results = {
                name: dict(optima(plan, efficiency, steps, bar, name))
                for name, plan in plans.items()
            }
            bar.set_description_str("timing")
            studies = {name: summary(plans[name], results[name], []) for name in plans}
            seconds = {
                name: found.steps_per_draw
                * [_seconds_per_step(results[name][d][0]) for d in plans[name].dims]
                for name, found in studies.items()
            }
            return Comparison(studies, seconds)

        return measures.by_sound_measure(efficiency, attempt)


def _with_tune(entry: Any, tune: Any) -> tuple[Any, Any]:
    if isinstance(entry, tuple | list) and len(entry) == 2:
        return entry[0], entry[1]
    has_none = tune == STEP_SIZE and not (callable(entry) or hasattr(entry, STEP_SIZE))
    return entry, None if has_none else tune


def _seconds_per_step(found: Found) -> float:
    """For one chain of many, in the library's own loop, as the least of a few timings."""
    experiment = found.meter.experiment
    ensemble, key = experiment.ensemble, experiment.seeds[2]
    kernel = with_settings(experiment.kernel, {n: found.values[n] for n in experiment.names})
    flat = ensemble.starts[0] if kernel.couples_chains else ensemble.starts[:_TIMED_CHAINS]
    work = flat.size * found.measured.gradients_per_step[0].mean()
    steps = int(np.clip(_TIMED_NUMBERS / work, *_TIMED_STEPS))
    with working_precision(ensemble.dtype):
        starts = ensemble.layout.unravel(flat.astype(ensemble.dtype))
        states = warmup(key, kernel, ensemble.target, starts, 0)[1]
        # Under jit, the model is traced once and not in each timing.
        advance = jax.jit(
            lambda states: run(key, kernel, ensemble.target, states, 1, thin=steps)[0]
        )
        least = math.inf
        for _ in range(1 + _TIMINGS):
            began = time.perf_counter()
            jax.block_until_ready(advance(states))
            least = min(least, time.perf_counter() - began)
    return least / (steps * len(flat))
