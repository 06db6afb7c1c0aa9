"""One model on many data sets."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from mcmcjax.api.batch.batch import Batch, batch_width
from mcmcjax.api.batch.member import Member
from mcmcjax.api.batch.models import Models, can_share, form_of
from mcmcjax.api.deadline import Deadline
from mcmcjax.api.describe import listing
from mcmcjax.api.executor import Executor
from mcmcjax.api.fit import UNFINISHED, Cost, Fit
from mcmcjax.api.generative import summed_out
from mcmcjax.api.model import Model, Source
from mcmcjax.api.problems import Interrupted, Problem, SamplingError, SamplingWarning
from mcmcjax.api.progress import Progress, is_watched
from mcmcjax.api.sample import DEFAULT_ESS, as_target, extendable_fit, run_to_the_end, sample
from mcmcjax.api.settings import CPU_CHAINS, Length, Settings
from mcmcjax.api.starts import Starts, UnusableStart
from mcmcjax.api.tuning import Tuning
from mcmcjax.core.arrays import PyTree, is_continuous, take
from mcmcjax.core.euclidean import EuclideanKernel
from mcmcjax.core.kernel import Kernel, check_kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import one_blas_thread
from mcmcjax.core.noise import seed_of
from mcmcjax.core.target import Target
from mcmcjax.tracing.advice import explaining_runtime_errors

_LEAST_FOR_A_BATCH = 8  # fewer run sooner one by one than a batch compiles
_SEED_STRIDE = 0x9E3779B97F4A7C15
_SHOWN = 3  # members whose problems the warning spells out
_OUT_OF_TIME = Problem(
    "out_of_time", "max_seconds ran out before this member had finished.", "Allow more time."
)


def sample_many(
    log_density: Callable[..., Any] | Sequence[Target],
    init: PyTree = None,
    *,
    data: Sequence[PyTree] | None = None,
    starts: PyTree = None,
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
    progress: bool | None = None,
    dtype: Any = None,
    reparameterize: bool = True,
) -> list[Fit]:
    """A fit for each data set, or for each of a list of targets. Those of one shape run together.

    Each member has its own tuning, length and verdict. One that fails has `problems` and stops no
    other, and there is one `SamplingWarning` for all. The other arguments are those of `sample`,
    and hold for each member.

    Args:
        log_density: `(params, data) -> scalar`, or a list of targets, such as imported models.
        data: a list with one data set for each member.
        max_seconds: for the whole call. The members that are left then have `out_of_time`.
        seed: an int or a JAX key. None for fresh entropy, recorded as the first fit's `seed`.
    """
    deadline = Deadline(max_seconds)
    if draws is not None and ess not in (DEFAULT_ESS, None):
        raise ValueError("Give ess or draws, not both.")
    if kernel is not None:
        check_kernel(kernel)
    length = Length.checked(ess, draws, max_evaluations)
    settings = Settings(length, warmup, seed, thin, keep, progress, 1, reparameterize)
    alone = functools.partial(
        sample,
        **{"init": init, "starts": starts, "kernel": kernel, "chains": chains, "ess": ess},
        **{"draws": draws, "warmup": warmup, "max_evaluations": max_evaluations, "thin": thin},
        **{"observe": observe, "keep": keep, "dtype": dtype, "reparameterize": reparameterize},
        progress=False,
    )
    members, models, jobs = _members(log_density, data), Models(dtype), []
    with settings.scope(), explaining_runtime_errors(), one_blas_thread():
        for index, (function, own) in enumerate(members):
            with _naming(index):
                target = summed_out(as_target(function, own, constraints), kernel)
                points = Starts.of(
                    target, init, starts, CPU_CHAINS if chains is starts is None else chains
                )
                model = models.of(Source(target, kernel, observe, take(points.positions, 0)))
            own_settings = dataclasses.replace(settings, seed=_seed(settings.seed, index))
            jobs.append(_Job(index, target, model, points, own_settings))
        fits = _run(jobs, alone, deadline, is_watched() if progress is None else progress)
    _warn(fits)
    return fits


class _Job(NamedTuple):
    number: int
    target: Target
    model: Model
    starts: Starts
    settings: Settings

    @property
    def form(self) -> Hashable:
        """The same for jobs that can share a batch, and None for one that cannot."""
        model, kernel = self.model, self.model.source.kernel
        is_smooth = all(map(is_continuous, jax.tree.leaves(model.source.position))) and (
            kernel is None or (isinstance(kernel, EuclideanKernel) and kernel.uses_gradient)
        )
        is_usual = self.settings.warmup != 0 and self.starts.superchains is None
        if not (is_smooth and is_usual and can_share(model)):
            return None
        return model.traced.density.code, form_of((model.traced, model.source.position))

    def without_draws(self, problem: Problem) -> Fit:
        model = self.model
        with self.settings.scope(model.dtype):
            values = model.target.constrain(model.source.position)
            values = jax.eval_shape(lambda p: model.recorded(p) if model.recorded else p, values)
        return Fit(
            draws=jax.tree.map(
                lambda v: np.empty((self.starts.count, 0, *v.shape), v.dtype), values
            ),
            stats={},
            problems=[problem],
            rejections={},
            superchains=None,
            tempering=None,
            seed=self.settings.seed,
            tuning=Tuning.of((), ()),
            cost=Cost(0, 0, 0.0, 0.0, 0.0),
            headline="no draws",
            axes=model.target.axes(),
            _layout=Layout.of(values),
            _table=None,
            target=model.target,
        )


def _run(jobs: list[_Job], alone: Callable[..., Fit], deadline: Deadline, shows: bool) -> list[Fit]:
    """Check every job, and then run the batches, and at last those that join none."""
    fits: dict[int, Fit] = {}
    batches, others = _plan(jobs, fits)
    executor = Executor(jax.devices()[:1], uses_numpy=False)

    def with_the_rest(problem: Problem) -> list[Fit]:
        return [fits.get(job.number) or job.without_draws(problem) for job in jobs]

    def finish(job: _Job, run: Callable[[], Fit]) -> None:
        try:
            if not deadline.has_passed():
                fits[job.number] = run()
        except SamplingError as error:
            fits[job.number] = error.fit
        except ValueError as error:
            fits[job.number] = job.without_draws(_as_problem(error))
        bar.update(len(fits) - bar.n)

    try:
        with tqdm(total=len(jobs), unit="fit", leave=False, disable=not shows) as bar:
            for width, batch in batches:
                first, members = batch[0][0], [member for _, member in batch]
                with first.settings.scope(first.model.dtype):
                    for _ in Batch(members, width, executor).steps():
                        if deadline.has_passed():
                            break
                    for job, member in batch:
                        if member.status.stage == "done":
                            fits[job.number] = extendable_fit(member, None)
                        else:
                            finish(job, functools.partial(_go_on_alone, member, deadline))
                bar.update(len(fits) - bar.n)
                if deadline.has_passed():
                    break
            with warnings.catch_warnings(action="ignore", category=SamplingWarning):
                for job in others:
                    options = {"seed": job.settings.seed, "max_seconds": deadline.left()}
                    finish(job, functools.partial(alone, job.target, **options))
    except KeyboardInterrupt:
        raise Interrupted(with_the_rest(UNFINISHED)) from None
    return with_the_rest(_OUT_OF_TIME)


def _plan(
    jobs: list[_Job], fits: dict[int, Fit]
) -> tuple[list[tuple[int, Sequence[tuple[_Job, Member]]]], list[_Job]]:
    """The batches with their widths, and the other jobs. One that cannot start gets its fit."""
    groups: dict[Hashable, list[_Job]] = {}
    for job in jobs:
        groups.setdefault(job.form, []).append(job)
    batches: list[tuple[int, Sequence[tuple[_Job, Member]]]] = []
    others = []
    for form, group in groups.items():
        (_, _, model, starts, settings), count = group[0], len(group)
        width = batch_width(model, starts.count, count, settings.devices[0])
        is_batched = form is not None and count >= _LEAST_FOR_A_BATCH and width > 0
        started: list[tuple[_Job, Member]] = []
        for job in group:
            with settings.scope(job.model.dtype), _naming(job.number):
                if not is_batched:
                    job.model.check()
                    others.append(job)
                    continue
                try:
                    peer = started[0][1] if started else None
                    started.append((job, Member(job.model, job.starts, job.settings, peer)))
                except UnusableStart as error:
                    fits[job.number] = job.without_draws(_as_problem(error))
        batches += [(width, some) for some in itertools.batched(started, width or 1, strict=False)]
    return batches, others


def _go_on_alone(member: Member, deadline: Deadline) -> Fit:
    run_to_the_end(member, Progress(False), None, deadline)
    return extendable_fit(member, None)


def _members(log_density: Any, data: Any) -> list[tuple[Any, PyTree]]:
    """The function or target of each member, with its data."""
    if isinstance(log_density, list | tuple):
        if data is not None:
            raise ValueError("Give a list of targets, or one log density and a list of data sets.")
        return [(target, None) for target in log_density]
    if not isinstance(data, list | tuple | Iterator | np.ndarray | jax.Array):
        raise TypeError(
            f"data must be a list with one data set for each member, got a {type(data).__name__}."
        )
    return [(log_density, own) for own in data]


def _seed(seed: Any, index: int) -> int:
    """The first member has the call's seed, and no two calls are likely to share another's."""
    if not isinstance(seed, int):
        seed = int(np.asarray(seed_of(seed)).view(np.uint64)[0])
    return (seed + index * _SEED_STRIDE) % 2**63 if index else seed


@contextlib.contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was in member {index} of sample_many.")
        raise


def _as_problem(error: ValueError) -> Problem:
    kind: Any = "non_finite" if isinstance(error, UnusableStart) else "unfinished"
    return Problem(kind, str(error), "This member has no draws.")


def _warn(fits: list[Fit]) -> None:
    if failed := [index for index, fit in enumerate(fits) if fit.problems]:
        lines = [f"{len(failed)} of {len(fits)} members have problems: {listing(failed, 20)}."]
        lines += (f"Member {index}: {fits[index].problems[0]}" for index in failed[:_SHOWN])
        package = str(Path(__file__).parent)
        warnings.warn("\n".join(lines), SamplingWarning, skip_file_prefixes=(package,))
