"""The function that most users call."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from mcmcjax.api.checks.changes import find_changed_function
from mcmcjax.api.deadline import Deadline
from mcmcjax.api.fit import Fit
from mcmcjax.api.generative import summed_out
from mcmcjax.api.identity import identity
from mcmcjax.api.model import Model, Source, traceable_models
from mcmcjax.api.problems import Interrupted, SamplingError, warn
from mcmcjax.api.progress import Progress
from mcmcjax.api.sampler import Sampler
from mcmcjax.api.settings import DEFAULT_ESS, Length, Settings, default_chains
from mcmcjax.api.starts import Starts, UnusableStart
from mcmcjax.api.storage import Storage
from mcmcjax.core.arrays import PyTree, take
from mcmcjax.core.kernel import Kernel, check_kernel
from mcmcjax.core.target import Target
from mcmcjax.store import StoreError
from mcmcjax.tracing.advice import explaining_runtime_errors, is_from_python_function
from mcmcjax.tracing.target import least_chains


def sample(
    log_density: Callable[..., Any],
    init: PyTree = None,
    *,
    starts: PyTree = None,
    data: PyTree = None,
    constraints: PyTree = None,
    kernel: Kernel | None = None,
    chains: int | None = None,
    ess: float = DEFAULT_ESS,
    draws: int | None = None,
    warmup: int | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    seed: Any = None,
    thin: int = 1,
    observe: Callable[[PyTree], PyTree] | None = None,
    keep: str = "draws",
    store: Any = None,
    progress: bool | None = None,
    dtype: Any = None,
    devices: Any = None,
    reparameterize: bool = True,
) -> Fit:
    """Draw from a density until the chains have converged, or raise `SamplingError`.

    >>> fit = sample(lambda x: -(x - 3) ** 2 / 2, init=0, seed=1)
    >>> round(fit.draws.mean())
    3

    Args:
        log_density: `params -> scalar`, or `(params, data) -> scalar` with `data`, or a `Target`.
            For one in plain Python or NumPy, pass `from_function(f)`.
        init: one point: a number, an array or a pytree. Chains start within ±2 of it in the
            unconstrained space.
        starts: instead of `init`, one point for each chain along a leading axis, used as given.
        data: any pytree. Its arrays are traced, so new data of the same shape compile nothing.
        constraints: such as `{"sigma": mj.constraints.positive}`. The Jacobian is added for you.
        kernel: None for the automatic sampler.
        chains: None for 16 on a CPU (8 for a costly model), and up to 2,048 on an accelerator.
        ess: run until R-hat < 1.01, with this bulk and tail ESS, for every quantity.
        draws: instead of `ess`, exactly this many draws a chain. Problems are then warnings.
        warmup: transitions of warm-up. None for as many as it takes; 0 runs the kernel as given.
        max_evaluations: the budget of density or gradient evaluations over all chains. None for
            10¹¹/(200 + the count of parameters and data), and at least 100,000 a chain.
        max_seconds: after this long, compiling included, stop at the end of a block and raise
            `SamplingError`. A store can then be resumed.
        seed: an int or a JAX key. None for fresh entropy, recorded as `fit.seed`.
        thin: keep one draw in this many.
        observe: `params -> pytree`, the quantities to record and judge in place of the parameters.
        keep: "draws", or "moments" for only the means and variances, with their diagnostics.
        store: a directory to stream the run to. The same call resumes it, and `load` reads it.
        progress: whether to show a bar. None shows one in a terminal or a notebook.
        dtype: "float32" or "float64". None is float64 on a CPU; an accelerator starts in float32
            and moves to float64 if round-off matters.
        devices: some of `jax.devices()`, or how many of them, to share the chains. None for all.
        reparameterize: whether the warm-up may learn a nonlinear map, as for a hierarchical model.
    """
    deadline = Deadline(max_seconds)
    if kernel is not None:
        check_kernel(kernel)
    target = summed_out(as_target(log_density, data, constraints), kernel)
    storage = None if store is None else Storage(store)
    if storage:
        seed = storage.stored_seed() if seed is None else seed
        chains = storage.stored("chains") if chains is None and starts is None else chains
    length = Length.checked(ess, draws, max_evaluations)
    settings = Settings(length, warmup, seed, thin, keep, progress, devices, reparameterize)
    first_points = Starts.of(target, init, starts, chains)

    source = Source(target, kernel, observe, take(first_points.positions, 0))
    with (
        settings.scope(),
        explaining_runtime_errors(),
        Progress(progress) as bar,
        contextlib.ExitStack() as held,
    ):
        *_, last = models = traceable_models(source, dtype)
        if last.functions:
            # The chains stay beside a Python function, where float64 costs nothing.
            settings = dataclasses.replace(settings, devices=jax.local_devices(backend="cpu")[:1])
            held.enter_context(settings.scope())
            models = models if dtype else [last]
        if chains is None and starts is None:
            least = least_chains(kernel, source.position)
            first_points = first_points.repeated(
                default_chains(last.footprint, len(settings.devices), least)
            )
        for model in models:
            with settings.scope(model.dtype):
                try:
                    sampler = Sampler(model, first_points, settings)
                except UnusableStart:
                    if model is last:
                        raise
                    continue
                identify = functools.partial(identity, model, first_points, settings)
                if storage and not storage.resume(sampler, identify, held):
                    continue
                if storage and (
                    cause := find_changed_function(sampler.backend, sampler.run.chains)
                ):
                    raise StoreError(f"{store} holds a run of another model: {cause}")
                run_to_the_end(sampler, bar, storage, deadline)
                # What looks like a fault of the density in float32 may be none in float64.
                if model is last or not sampler.status.fault:
                    fit = extendable_fit(sampler, storage)
                    break
    return _right_or_loud(fit, sampler)


def run_to_the_end(
    sampler: Sampler, progress: Progress, storage: Storage | None, deadline: Deadline
) -> None:
    """On Ctrl-C or at the deadline, raise an error that holds what was drawn."""
    if sampler.status.stage == "done":
        return
    offer = storage.offer if storage else lambda *_, **__: None
    try:
        offer(sampler, urgent=True)
        for step in sampler.steps():
            progress.show(step)
            offer(sampler, urgent=(is_late := deadline.has_passed()))
            if is_late:
                problem = deadline.problem(step)
                raise SamplingError(
                    str(problem),
                    dataclasses.replace(extendable_fit(sampler, storage), problems=[problem]),
                )
        offer(sampler, urgent=True)
    except KeyboardInterrupt:
        # Writing takes all processes, and the others may not have been stopped.
        if storage and jax.process_count() == 1:
            storage.flush()
        raise Interrupted(extendable_fit(sampler, storage)) from None
    except Exception as error:
        if storage and is_from_python_function(error):
            storage.flush()
        raise


def extendable_fit(sampler: Sampler, storage: Storage | None) -> Fit:
    """The sampler's fit so far, with the means to draw more."""
    return Fit.of(sampler, functools.partial(_extend, sampler, storage and storage.bookmark()))


def _right_or_loud(fit: Fit, sampler: Sampler) -> Fit:
    """Raise the fit's problems, or warn of them if it has the length that was asked for."""
    if jax.process_count() > 1:
        _ = fit.states  # which no process could fetch alone
    if fit.problems and sampler.record.length != sampler.status.goal.wanted.draws:
        raise SamplingError("\n".join(map(str, fit.problems)), fit)
    for problem in fit.problems:
        warn(str(problem))
    return fit


def _extend(sampler: Sampler, storage: Storage | None, wanted: Length, deadline: Deadline) -> Fit:
    if sampler.status.stage == "warmup":
        raise ValueError("The run was stopped before its kernel was tuned. Call sample again.")
    model, settings, storage = sampler.model, sampler.settings, storage and storage.bookmark()
    with settings.scope(model.dtype):
        has_changed = Model.of(model.source, model.dtype).digests() != model.digests()
        if has_changed or find_changed_function(sampler.backend, sampler.run.chains):
            raise ValueError(
                "A global or captured value that the model reads has changed since this fit was "
                "made, so more draws would be from another posterior. Pass such values in `data`."
            )
        with (
            explaining_runtime_errors(),
            Progress(settings.progress) as progress,
            storage.continuing() if storage else contextlib.nullcontext(),
        ):
            sampler = sampler.extended(wanted)
            run_to_the_end(sampler, progress, storage, deadline)
        fit = extendable_fit(sampler, storage)
    return _right_or_loud(fit, sampler)


def as_target(log_density: Any, data: PyTree, constraints: PyTree) -> Target:
    if not isinstance(log_density, Target):
        return Target(log_density, data, constraints)
    if data is not None or constraints is not None:
        raise ValueError("A Target has its own data and constraints; give them to mj.Target.")
    return log_density
