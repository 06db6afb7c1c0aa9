"""The progress bar. It only reads the run, so it cannot change the draws."""

import sys
from typing import Any, NamedTuple, Self

from tqdm import tqdm

from mcmcjax.adaptation.window import Phase
from mcmcjax.core.kernel import Fault
from mcmcjax.engine.evidence import Tally

_TITLES = ("burn-in", "tuning", "tuning", "sampling")
_OPEN_ENDED = "{desc}, {n_fmt} steps in {elapsed}{postfix}"
_BOUNDED = "{desc} {percentage:2.0f}% {bar} {remaining} left{postfix}"


class Step(NamedTuple):
    """One block, as a run reports it. `expected` is None while the end is open."""

    phase: Phase
    tally: Tally
    done: int
    expected: int | None
    convergence: str = ""


def is_watched() -> bool:
    """Whether output goes to a terminal or a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """A bar that is gone when the run ends. With None, it shows only if someone is watching."""

    def __init__(self, show: bool | None) -> None:
        self._bar: Any = None
        if is_watched() if show is None else show:
            self._bar = tqdm(desc="compiling", bar_format="{desc}", leave=False, dynamic_ncols=True)
        self._divergences = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, step: Step) -> None:
        bar, tally = self._bar, step.tally
        if bar is None:
            return
        bar.total, bar.bar_format = step.expected, _BOUNDED if step.expected else _OPEN_ENDED
        if is_new := bar.desc != _TITLES[step.phase]:
            self._divergences = 0
            bar.set_description_str(_TITLES[step.phase], refresh=False)
            bar.reset()
            bar.n = bar.initial = bar.last_print_n = step.done - tally.steps if step.expected else 0
        self._divergences += tally.faults[Fault.ENERGY_ERROR]
        if not tally.steps:
            bar.set_postfix_str("climbing")
            return
        acceptance = tally.acceptance / tally.steps
        parts = f"accept {acceptance:.2f}", f"diverged {self._divergences}", step.convergence
        bar.set_postfix_str(", ".join(filter(None, parts)), refresh=is_new)
        bar.update(tally.steps)
