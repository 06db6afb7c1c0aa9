"""Seeing a run through to a `Fit`: with its bar and checkpoints, and loudly if it falls short."""

import contextlib
import functools
import sys
import traceback
import warnings
from pathlib import Path

from mcmcjax.sampling.fit import Fit
from mcmcjax.sampling.inputs.captures import Captures
from mcmcjax.sampling.inputs.model import working_precision
from mcmcjax.sampling.problems import Interrupted, SamplingError, SamplingWarning
from mcmcjax.sampling.progress import Progress
from mcmcjax.sampling.run import Run
from mcmcjax.sampling.settings import Length
from mcmcjax.sampling.storage import Storage


def conduct(run: Run, progress: Progress, storage: Storage | None, captures: Captures) -> None:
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
        raise Interrupted(_fit(run, storage, captures)) from None


def right_or_loud(run: Run, storage: Storage | None, captures: Captures) -> Fit:
    """The fit of a run. Its problems are raised, or are warnings if it has the length asked for."""
    fit = _fit(run, storage, captures)
    if fit.problems and run.record.length != run.goal.wanted.draws:
        raise SamplingError("\n".join(map(str, fit.problems)), fit)
    for problem in fit.problems:
        warnings.warn(str(problem), SamplingWarning, stacklevel=_depth_in_library())
    return fit


def _fit(run: Run, storage: Storage | None, captures: Captures) -> Fit:
    return Fit.of(run, functools.partial(_extend, run, storage and storage.bookmark(), captures))


def _extend(run: Run, storage: Storage | None, captures: Captures, wanted: Length) -> Fit:
    if run.stage == "warmup":
        raise ValueError("The run was stopped before its kernel was tuned. Call sample again.")
    earlier, captures = captures, captures.now()
    if captures.has_changed_since(earlier):
        raise ValueError(
            "A global or captured value that the model reads has changed since this fit was made, "
            "so more draws would be from another posterior. Pass such values in `data`."
        )
    storage = storage and storage.bookmark()
    with (
        captures.compiling_afresh_if_changed(),
        working_precision(run.chains.model.dtype, captures),
        Progress(run.settings.progress) as progress,
        storage.continuing() if storage else contextlib.nullcontext(),
    ):
        run = run.extended(wanted)
        conduct(run, progress, storage, captures)
    return right_or_loud(run, storage, captures)


def _depth_in_library() -> int:
    """The stack level of the user's call, for a warning to point at."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + next(i for i, file in enumerate(files) if Path(file).parent != Path(__file__).parent)
