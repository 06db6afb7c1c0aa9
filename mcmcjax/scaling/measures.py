"""Which measure of efficiency a call uses: the squared jump only where it has passed a check."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator

from mcmcjax.api.problems import SamplingWarning
from mcmcjax.scaling.correlation_time import CorrelationMeter
from mcmcjax.scaling.experiment import Experiment
from mcmcjax.scaling.jump import JumpMeter, MeansMeter
from mcmcjax.scaling.measurement import Measurement
from mcmcjax.scaling.meter import Meter
from mcmcjax.scaling.search import NoPeak

METERS: dict[str, type[Meter]] = {
    "auto": JumpMeter,
    "autocorrelation": CorrelationMeter,
    "jump": JumpMeter,
    "means": MeansMeter,
}
_CHECKED, _UNCHECKED = "checked jump", "jump"
_OUT_OF_REACH = 10.0  # times the jump's steps to a draw
_DESCRIPTIONS = {
    _CHECKED: "A draw takes τ + 1 steps, by the squared jump, checked against the autocorrelation.",
    _UNCHECKED: "Steps to a draw are by the squared jump, which is right only for a diffusion.",
    "autocorrelation": "A draw takes τ steps, the integrated autocorrelation time.",
    "unrecorded": "The file does not say how steps to a draw were counted.",
    "means": "A draw takes τ steps, by the spread of the chains' means.",
}


class JumpMisleads(Exception):
    """The squared jump cannot stand in for the autocorrelation. Any arguments say why."""


def by_sound_measure[T](efficiency: str, attempt: Callable[[str, list[str]], T]) -> T:
    """`attempt(efficiency, notes)`, and once more by the autocorrelation if the jump misleads."""
    try:
        return attempt(efficiency, [])
    except JumpMisleads as reason:
        notes = list(reason.args)
    return attempt("autocorrelation", notes)


@contextlib.contextmanager
def trying_the_jump(efficiency: str, experiment: Experiment) -> Iterator[None]:
    """Under "auto", give the jump up where it could peak far from the autocorrelation's peak."""
    is_on_trial = efficiency == "auto" and experiment.observable.has_variance
    if is_on_trial and [setting.is_step_size for setting in experiment.settings] != [True]:
        raise JumpMisleads
    try:
        yield
    except NoPeak:
        if is_on_trial:
            raise JumpMisleads from None
        raise


def vouch(efficiency: str, meter: Meter, measured: Measurement) -> str:
    """The name of the measure. Under "auto", hold the jump against the autocorrelation first."""
    if efficiency != "auto":
        return efficiency
    if not meter.experiment.observable.has_variance:
        return _UNCHECKED
    check = CorrelationMeter(meter.experiment, meter.proposals, None)
    ratio = check.mismatch(measured)
    meter.doubts += check.doubts
    if ratio is None:
        meter.is_extrapolated = check.is_extrapolated
        return _CHECKED
    if ratio > _OUT_OF_REACH and check.is_extrapolated:
        meter.doubts.append(
            "Some direction hardly mixes within the run, as between far modes. The figures are by "
            "the squared jump, which is blind to that, and a draw really takes far longer."
        )
        return _UNCHECKED
    raise JumpMisleads(
        f"At d = {meter.experiment.dimension}, τ + 1 was {ratio:.2f} times the squared jump's "
        "figure, so the jump is not used."
    )


def weakest(names: Iterable[str]) -> str:
    """The measure of a whole study. A jump counts as checked only if it is in every dimension."""
    first, *others = names
    return _UNCHECKED if _UNCHECKED in others else first


def footnotes(measure: str, observable: str | None, notes: list[str]) -> list[str]:
    """The lines under a table."""
    return [
        _DESCRIPTIONS[measure] + (f" The observable is {observable}." if observable else ""),
        *notes,
    ]


def extrapolation_notes(dims: list[int]) -> list[str]:
    """What to say of the dimensions where no run saw the correlation out, if there are any."""
    note = (
        f"At d = {', '.join(map(str, dims))} the runs were shorter than the correlation, so the "
        "figures continue the decay that they showed."
    )
    return [note] if dims else []


def by_dimension(dims: list[int], doubts: list[list[str]]) -> list[str]:
    """Each doubt once, with the dimensions where it arose."""
    where: dict[str, list[str]] = {}
    for d, own in zip(dims, doubts, strict=True):
        for doubt in own:
            where.setdefault(doubt, []).append(str(d))
    return [f"d = {', '.join(dims)}: {doubt}" for doubt, dims in where.items()]


def warn(doubts: Iterable[str]) -> None:
    """Raise one warning, at the caller's own line."""
    if message := "\n".join(doubts):
        package = __file__.rpartition("scaling")[0]
        warnings.warn(message, SamplingWarning, skip_file_prefixes=(package,))
