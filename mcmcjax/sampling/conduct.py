"""Seeing a run through to a `Fit`: with its bar and checkpoints, and loudly if it falls short."""

import contextlib
import functools
import warnings
from pathlib import Path

from mcmcjax.core.precision import working_precision
from mcmcjax.sampling.fit import Fit
from mcmcjax.sampling.inputs.model import Model
from mcmcjax.sampling.problems import Interrupted, SamplingError, SamplingWarning
from mcmcjax.sampling.progress import Progress
from mcmcjax.sampling.run import Run
from mcmcjax.sampling.settings import Length
from mcmcjax.sampling.storage import Storage

_PACKAGE = str(Path(__file__).parent)


def conduct(run: Run, progress: Progress, storage: Storage | None) -> None:
    """Run to the end. On Ctrl-C, raise `Interrupted` with what was drawn."""
    if run.stage == "done":
        return
    try:
        if storage:
            storage.offer(run, urgent=True)
        for step in run.advance():
            progress.show(step)
            if storage:
                storage.offer(run)
        if storage:
            storage.offer(run, urgent=True)
    except KeyboardInterrupt:
        if storage:
            storage.flush()
        raise Interrupted(_fit(run, storage)) from None


def right_or_loud(run: Run, storage: Storage | None) -> Fit:
    """The fit of a run. Its problems are raised, or are warnings if it has the length asked for."""
    fit = _fit(run, storage)
    if fit.problems and run.record.length != run.goal.wanted.draws:
        raise SamplingError("\n".join(map(str, fit.problems)), fit)
    for problem in fit.problems:
        warnings.warn(str(problem), SamplingWarning, skip_file_prefixes=(_PACKAGE,))
    return fit


def _fit(run: Run, storage: Storage | None) -> Fit:
    return Fit.of(run, functools.partial(_extend, run, storage and storage.bookmark()))


def _extend(run: Run, storage: Storage | None, wanted: Length) -> Fit:
    if run.stage == "warmup":
        raise ValueError("The run was stopped before its kernel was tuned. Call sample again.")
    model = run.chains.model
    if Model.of(model.source, model.dtype).digests() != model.digests():
        raise ValueError(
            "A global or captured value that the model reads has changed since this fit was made, "
            "so more draws would be from another posterior. Pass such values in `data`."
        )
    storage = storage and storage.bookmark()
    with (
        working_precision(model.dtype),
        Progress(run.settings.progress) as progress,
        storage.continuing() if storage else contextlib.nullcontext(),
    ):
        run = run.extended(wanted)
        conduct(run, progress, storage)
    return right_or_loud(run, storage)
