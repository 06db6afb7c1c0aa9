"""One model on many data sets."""

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from mcmcjax.api.batch.batch import LEAST_WARM_UP, Batch
from mcmcjax.api.batch.member import Member
from mcmcjax.api.batch.models import Models, alike, can_share
from mcmcjax.api.batch.programs import Compiler, Programs, batch_width
from mcmcjax.api.deadline import Deadline
from mcmcjax.api.describe import listing
from mcmcjax.api.fit import UNFINISHED, Fit
from mcmcjax.api.generative import summed_out
from mcmcjax.api.model import Source
from mcmcjax.api.problems import Interrupted, Kind, Problem, SamplingError, SamplingWarning, warn
from mcmcjax.api.progress import is_watched
from mcmcjax.api.sample import as_target, sample
from mcmcjax.api.settings import CPU_CHAINS, DEFAULT_ESS, Length, Settings
from mcmcjax.api.starts import MANY_CHAINS, Starts, UnusableStart
from mcmcjax.core.arrays import PyTree, count_values, is_continuous, take
from mcmcjax.core.kernel import Kernel, check_kernel
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import count_cores, one_blas_thread
from mcmcjax.core.noise import seed_of
from mcmcjax.core.precision import platform
from mcmcjax.core.target import Target
from mcmcjax.tracing.advice import explaining_runtime_errors

_LEAST_FOR_A_BATCH = 4  # fewer gain nothing, and risk compiling twice
_MOST_COORDINATES, _CHAINS = 100, range(4, MANY_CHAINS)  # that a batch's short windows can tune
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
    if kernel is not None:
        check_kernel(kernel)
    length = Length.checked(ess, draws, max_evaluations)
    settings = Settings(length, warmup, seed, thin, keep, progress, 1, reparameterize)
    alone = functools.partial(
        sample,
        init=init,
        starts=starts,
        kernel=kernel,
        chains=chains,
        ess=ess,
        draws=draws,
        warmup=warmup,
        max_evaluations=max_evaluations,
        thin=thin,
        observe=observe,
        keep=keep,
        dtype=dtype,
        reparameterize=reparameterize,
        progress=False,
    )
    models, members = Models(dtype), []
    with settings.scope(), explaining_runtime_errors():
        for index, (function, own) in enumerate(_members(log_density, data)):
            with _naming(index):
                target = summed_out(as_target(function, own, constraints), kernel)
                if data is None or not index:  # since only a target has a start of its own
                    count = CPU_CHAINS if chains is None and starts is None else chains
                    points = Starts.of(target, init, starts, count)
                source = Source(target, kernel, observe, take(points.positions, 0))
                model, has_open_indices = models.checked(source)
            own_settings = dataclasses.replace(settings, seed=_seed(settings.seed, index))
            members.append(Member(target, model, points, own_settings, has_open_indices))

    fits: dict[int, Fit] = {}

    def with_the_rest(problem: Problem) -> list[Fit]:
        return [fits.get(index) or member.failed(problem) for index, member in enumerate(members)]

    shows = is_watched() if progress is None else progress
    try:
        with (
            tqdm(total=len(members), unit="fit", leave=False, disable=not shows) as bar,
            contextlib.closing(_in_batches(members, deadline)) as batches,
        ):
            for finished in batches:
                fits |= finished
                bar.update(len(finished))
            for index, member in enumerate(members):
                if index not in fits and not deadline.has_passed():
                    with _naming(index):
                        fits[index] = _on_its_own(member, alone, deadline, is_first=not fits)
                    bar.update()
    except KeyboardInterrupt:
        raise Interrupted(with_the_rest(UNFINISHED)) from None
    _warn(results := with_the_rest(_OUT_OF_TIME))
    return results


def _in_batches(members: list[Member], deadline: Deadline) -> Generator[dict[int, Fit]]:
    """The fits that each batch finishes. On a CPU, each core takes a batch at a time."""
    models = {i: own.model for i, own in enumerate(members) if _can_join_a_batch(own)}
    threads, is_over = count_cores() if platform() == "cpu" else 1, threading.Event()

    def run(some: Sequence[tuple[int, Any]], width: int, compiler: Compiler) -> dict[int, Fit]:
        indices, traced = zip(*some, strict=True)
        own = [members[index] for index in indices]
        with own[0].settings.scope(own[0].model.dtype), explaining_runtime_errors():
            rngs = [member.settings.generator() for member in own]
            programs = Programs(
                traced, Layout.of(own[0].model.source.position), rngs, width, compiler
            )
            batch = Batch(own, programs, lambda: is_over.is_set() or deadline.has_passed())
            # If one member's fit is singular, all run by themselves.
            with contextlib.suppress(np.linalg.LinAlgError):
                return {indices[place]: fit for place, fit in batch.run().items()}
        return {}

    with one_blas_thread(), ThreadPoolExecutor(threads) as pool:
        tasks = []
        for group in alike(models, _LEAST_FOR_A_BATCH):
            first, compiler = members[min(group)], Compiler()
            width = batch_width(
                first.model, first.starts.count, len(group), first.settings.devices[0]
            )
            if width:
                count = threads * math.ceil(len(group) / width / threads)
                batches = itertools.batched(
                    group.items(), math.ceil(len(group) / count), strict=False
                )
                tasks += [pool.submit(run, some, width, compiler) for some in batches]
        try:
            yield from (task.result() for task in tasks)
        finally:
            is_over.set()


def _can_join_a_batch(member: Member) -> bool:
    model, warmup = member.model, member.settings.warmup
    position = model.source.position
    is_real = all(map(is_continuous, jax.tree.leaves(position)))
    is_automatic = model.source.kernel is None and (warmup is None or warmup >= LEAST_WARM_UP)
    is_small = count_values(position) <= _MOST_COORDINATES and member.starts.count in _CHAINS
    needs_checks = member.has_open_indices or model.rounded
    return is_real and is_automatic and is_small and can_share(model) and not needs_checks


def _on_its_own(
    member: Member, alone: Callable[..., Fit], deadline: Deadline, is_first: bool
) -> Fit:
    try:
        with warnings.catch_warnings(action="ignore", category=SamplingWarning):
            return alone(member.target, seed=member.settings.seed, max_seconds=deadline.left())
    except SamplingError as error:
        return error.fit
    except ValueError as error:
        kind: Kind = "non_finite" if isinstance(error, UnusableStart) else "unfinished"
        # Until there is a fit to lose, any other error is taken for that of a wrong call.
        if is_first and kind == "unfinished":
            raise
        return member.failed(Problem(kind, str(error), "This member has no draws."))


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


def _warn(fits: list[Fit]) -> None:
    if failed := [index for index, fit in enumerate(fits) if fit.problems]:
        lines = [f"{len(failed)} of {len(fits)} members have problems: {listing(failed, 20)}."]
        lines += (f"Member {index}: {fits[index].problems[0]}" for index in failed[:_SHOWN])
        warn("\n".join(lines))
