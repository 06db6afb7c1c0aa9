"""What `sample` returns."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import PyTree
from mcmcjax.core.kernel import Fault, Kernel
from mcmcjax.core.layout import named_leaves
from mcmcjax.core.target import Target
from mcmcjax.sampling.model import working_precision
from mcmcjax.sampling.problems import Problem, SamplingError, SamplingWarning
from mcmcjax.sampling.progress import progress_bar
from mcmcjax.sampling.run import Run
from mcmcjax.sampling.summary import Summary
from mcmcjax.sampling.warm_up import Tuning


@dataclasses.dataclass(frozen=True)
class Cost:
    """Evaluations over all chains, padded work included, and wall-clock seconds.

    A kernel without gradients counts densities. Draws discarded for a retuning count as warm-up.
    """

    warmup_gradients: int
    sampling_gradients: int
    compile_seconds: float
    warmup_seconds: float
    sampling_seconds: float


class Fit:
    """The draws of a run, with their diagnostics and all that is needed to go on."""

    draws: PyTree
    """Shaped like `init`, or like the result of `observe`, with axes (chain, draw, ...)."""
    stats: dict[str, np.ndarray]
    """Arrays (chain, draw) under ArviZ's names. `lp` is the unconstrained log density."""
    problems: list[Problem]
    """Empty when the run is sound."""
    rejections: dict[str, int]
    """How many proposals of the sampling phase had each kind of fault."""
    superchains: np.ndarray | None
    """Each chain's superchain, if the run was judged by nested R-hat."""
    target: Target
    kernel: Kernel
    states: Any
    seed: Any
    tuning: Tuning
    cost: Cost

    def __init__(self, run: Run) -> None:
        chains, record, self._run = run.chains, run.record, run
        self.draws, self.stats, self.problems = record.draws, record.stats, run.problems
        self.rejections = {f.name.lower(): int(record.tally.faults[f]) for f in Fault if f}
        self.target, self.kernel, self.states = chains.model.target, chains.kernel, chains.states
        self.seed, self.superchains = run.settings.seed, run.superchains
        self.tuning = run.warm_up.report()
        self.cost = Cost(
            chains.evaluations - record.evaluations,
            record.evaluations,
            *(float(chains.seconds[activity]) for activity in ("compile", "warmup", "sampling")),
        )

    def __repr__(self) -> str:
        verdict = ", ".join(problem.kind for problem in self.problems) or "no problems"
        return f"<Fit: {self._headline()}; {verdict}>"

    def summary(self) -> Summary:
        """Mean, sd, quantiles, MCSE, bulk and tail ESS, and R-hat of each scalar quantity."""
        notes = [f"{self._headline()}."]
        if self.superchains is not None:
            notes.append(f"R-hat is nested, over {self.superchains.max() + 1} superchains.")
        if faults := [f"{count} {cause}" for cause, count in self.rejections.items() if count]:
            notes.append(f"Rejected by cause: {', '.join(faults)}.")
        notes += [*self.tuning.events, *map(str, self.problems)]
        summary = Summary.of(*self._run.record.columns(), self.superchains)
        return dataclasses.replace(summary, notes=tuple(notes))

    def extend(
        self,
        *,
        draws: int | None = None,
        ess: float | None = None,
        max_evaluations: int | None = None,
    ) -> "Fit":
        """A new fit with `draws` more draws a chain, or with as many as reach `ess` in all."""
        if (draws is None) == (ess is None):
            raise ValueError("Give either draws or ess.")
        run = self._run
        total = None if draws is None else run.record.length + whole_number("draws", draws, 1)
        settings = dataclasses.replace(
            run.settings, draws=total, ess=ess, max_evaluations=max_evaluations
        )
        with working_precision(run.chains.model.dtype), progress_bar(settings.progress) as progress:
            run = run.extended(settings, progress)
        return right_or_loud(run)

    def to_arviz(self, **options: Any) -> Any:
        """An `xarray.DataTree` for ArviZ. `coords`, `dims` and other options go to `from_dict`."""
        try:
            import arviz_base
        except ImportError as error:
            raise ImportError('to_arviz needs an extra: pip install ".[arviz]"') from error
        groups = {"posterior": named_leaves(self.draws), "sample_stats": self.stats}
        return arviz_base.from_dict(groups, check_conventions=False, **options)

    def _headline(self) -> str:
        chains, draws = jax.tree.leaves(self.draws)[0].shape[:2]
        return f"{chains} chains × {draws} draws of {type(self.kernel).__name__}"


def right_or_loud(run: Run) -> Fit:
    """The fit of a run. Its problems are raised, or are warnings if it has the length asked for."""
    fit = Fit(run)
    if run.problems and (run.record.length != run.settings.draws or run.has_round_off):
        raise SamplingError("\n".join(map(str, run.problems)), fit)
    for problem in run.problems:
        warnings.warn(str(problem), SamplingWarning, stacklevel=3)
    return fit
