"""Sequential Monte Carlo: draws and the evidence, by way of tempered densities."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mcmcjax.api.checks.islands import island_problems, island_table
from mcmcjax.api.fit import Cost, Fit, axes_of
from mcmcjax.api.generative import summed_out
from mcmcjax.api.model import Source, traceable_models
from mcmcjax.api.particles import Particles, particle_kernel
from mcmcjax.api.problems import SamplingError, warn
from mcmcjax.api.progress import Progress
from mcmcjax.api.reference import Reference
from mcmcjax.api.sample import as_target
from mcmcjax.api.settings import Length, Settings
from mcmcjax.api.starts import Starts
from mcmcjax.api.tuning import Tuning
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import PyTree, take
from mcmcjax.core.kernel import Fault, Kernel, check_exact_density, check_kernel
from mcmcjax.core.layout import Layout
from mcmcjax.kernels.reparameterized import Reparameterized
from mcmcjax.tracing.advice import explaining_runtime_errors

# With no count given, a run whose islands disagree is repeated with the next of these.
_PARTICLES, _PARTICLES_FOR_PYTHON = (4096, 16384, 65536), (1024, 4096, 16384)
_ISLANDS, _LEAST_PARTICLES = range(16, 26), 64


def smc(
    log_density: Callable[..., Any],
    init: PyTree = None,
    *,
    data: PyTree = None,
    constraints: PyTree = None,
    reference: Callable[[PyTree], Any] | None = None,
    particles: int | None = None,
    kernel: Kernel | None = None,
    seed: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Carry particles from a reference to the density, and estimate its integral on the way.

    Returns a `Fit` of equally weighted draws, with `log_evidence` and `log_evidence_error`.

    Args:
        log_density, init, data, constraints, seed, progress: as in `sample`. The density is the
            whole one, with its prior.
        reference: `params -> log density` of a normalised distribution that covers every mode,
            such as the prior. None for a normal 50 times as wide as a short run's draws.
        particles: how many draws. None for as many as give an error of 0.1 in the log evidence and
            an ESS of 400, or else `SamplingError`. With a count, problems are warnings.
        kernel: the move at each temperature, tuned as it goes. None for HMC, or for a random walk
            if there is no gradient.
    """
    counts, began = _checked(particles, reference, kernel), time.perf_counter()
    target = summed_out(as_target(log_density, data, constraints), kernel)
    settings = Settings(Length(None, None, None), None, seed, 1, "draws", progress, 1, True)
    starts = Starts.of(target, init, None, max(counts, default=1))
    source = Source(target, kernel, None, take(starts.positions, 0))
    rng = settings.generator()
    with explaining_runtime_errors(), Progress(progress) as bar:
        # The weights are differences of large log densities, so any device takes the wider type.
        model = max(traceable_models(source, None), key=lambda model: model.dtype.itemsize)
        counts = counts or (_PARTICLES_FOR_PYTHON if model.functions else _PARTICLES)
        islands = next((k for k in _ISLANDS if counts[0] % k == 0), _ISLANDS[0])
        with settings.scope(model.dtype):
            start = Reference.of(model, init, reference, islands, rng)
            earlier, move = start.costs, kernel or particle_kernel(model)
            move = Reparameterized(move, start.transform) if start.transform else move
            for count in counts:
                since, size = time.perf_counter(), math.ceil(count / islands) * islands
                run = Particles(model, move, size, islands, rng)
                start.place(run, rng)
                for step in run.steps():
                    bar.show(step)
                fit = _fit(run, settings.seed, _cost(run, earlier, began, since), rng)
                problems = island_problems(run, fit, start.visited, is_fixed=particles is not None)
                if [problem.kind for problem in problems] != ["not_converged"]:
                    break
                earlier = [fit.cost]
    fit = dataclasses.replace(fit, problems=problems)
    if problems and (particles is None or run.beta < 1):
        raise SamplingError("\n".join(map(str, problems)), fit)
    for problem in problems:
        warn(str(problem))
    return fit


def _checked(particles: Any, reference: Any, kernel: Any) -> tuple[int, ...]:
    if not (reference is None or callable(reference)):
        raise TypeError(f"reference must be a function of the parameters, got {reference!r}.")
    if kernel is not None:
        check_kernel(kernel)
        check_exact_density("smc", kernel)
        if kernel.couples_chains or hasattr(kernel, "ladder"):
            raise TypeError(
                f"smc takes a kernel of one chain at one temperature, got {type(kernel).__name__}."
            )
    return () if particles is None else (whole_number("particles", particles, _LEAST_PARTICLES),)


def _fit(run: Particles, seed: Any, cost: Cost, rng: np.random.Generator) -> Fit:
    """The particles as chains of draws, about one for each island."""
    model, count = run.model, run.size // run.islands
    # Resampling has left relatives side by side.
    order = rng.permuted(np.arange(run.size).reshape(run.islands, count), axis=1)
    values = model.target.constrain(take(run.rows.position, np.s_[:, -1]))
    values = jax.device_get(model.recorded.each(values)) if model.recorded else values
    draws, stats = take((values, run.stats), order)
    axes, (_, tally), kernel = axes_of(model.source), run.stages[-1], run.chains.kernel
    return Fit(
        draws=draws,
        stats=stats,
        problems=[],
        rejections={fault.name.lower(): int(tally.faults[fault]) for fault in Fault if fault},
        superchains=None,
        tempering=run.annealing(),
        seed=seed,
        tuning=Tuning.of((), ()),
        cost=cost,
        headline=f"{run.islands} islands × {count} particles of SMC with {type(kernel).__name__}",
        axes=axes,
        _layout=Layout.of(draws, batch_axes=2),
        _table=island_table(draws, axes.get("angles", ()), run.origins[order]),
        target=model.target,
        _length=count,
    )


def _cost(run: Particles, earlier: list[Cost], began: float, since: float) -> Cost:
    """All that came before the last run of the particles counts as warm-up."""
    compiling = sum(cost.compile_seconds for cost in earlier)
    return Cost(
        sum(cost.warmup_gradients + cost.sampling_gradients for cost in earlier),
        run.evaluations,
        compiling + run.executor.compile_seconds,
        since - began - compiling,
        time.perf_counter() - since - run.executor.compile_seconds,
    )
