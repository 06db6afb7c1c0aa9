"""The progress bar. It only reads the run, so it cannot change the draws."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from mcmcjax.adaptation.window import Phase
from mcmcjax.core.kernel import Fault
from mcmcjax.sampling.record import Record
from mcmcjax.sampling.stretch import Tally

_TITLES = ("burn-in", "tuning", "tuning", "sampling")


def is_watched() -> bool:
    """Whether output goes to a terminal or a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """Shows the phase, its transitions, the acceptance, the divergences and the convergence."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar
        self._title = ""
        self._divergences = 0
        self._convergence = ""

    def expect(self, record: Record, transitions: int, convergence: str) -> None:
        """Set how many transitions sampling is now expected to take in all."""
        self._enter(Phase.SAMPLE)
        self._bar.total, self._bar.n = transitions, record.tally.steps
        self._convergence = convergence

    def advance(self, phase: Phase, tally: Tally) -> None:
        if self._bar.disable:
            return
        self._enter(phase)
        self._divergences += tally.faults[Fault.ENERGY_ERROR]
        parts = [f"acceptance {tally.acceptance.mean() / tally.steps:.2f}"]
        if phase == Phase.SAMPLE:
            parts += [f"divergences {self._divergences}", self._convergence]
        self._bar.set_postfix_str(", ".join(filter(None, parts)), refresh=False)
        self._bar.update(tally.steps)

    def _enter(self, phase: Phase) -> None:
        if _TITLES[phase] != self._title and not self._bar.disable:
            self._title, self._divergences, self._convergence = _TITLES[phase], 0, ""
            self._bar.total = None
            self._bar.set_description_str(self._title, refresh=False)
            self._bar.reset()


@contextlib.contextmanager
def progress_bar(show: bool | None) -> Iterator[Progress]:
    """A bar that is gone when the run ends. With None, it shows only if someone is watching."""
    hidden = not (is_watched() if show is None else show)
    with tqdm(
        desc="compiling", unit=" steps", leave=False, disable=hidden, dynamic_ncols=True
    ) as bar:
        yield Progress(bar)
