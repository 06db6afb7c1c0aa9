"""The best settings in each dimension, and how the cost of an independent draw grows."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
from tqdm import tqdm

from mcmcjax.scaling import measures, theory
from mcmcjax.scaling.curves import Curve
from mcmcjax.scaling.experiment import checked_effort, entropy
from mcmcjax.scaling.growth import Growth
from mcmcjax.scaling.observable import observable_name
from mcmcjax.scaling.optimum import Found, Optimum, optimise
from mcmcjax.scaling.plan import Plan, progress_bar
from mcmcjax.scaling.settings import STEP_SIZE
from mcmcjax.targets import Gaussian

_STEPS = 256
_LEAST_SHORTFALL = 0.02


@dataclasses.dataclass(frozen=True, repr=False)
class Study(Growth):
    """A kernel in equilibrium, at its best settings. See `Growth` for the shared fields.

    measure: how steps to a draw were counted, as `efficiency=` names it, or "checked jump".
    predictions: by name, each figure in the `limit`. Empty where no theorem applies.
    curves: the measurements around each optimum.
    """

    steps_per_draw: np.ndarray
    gradients_per_draw: np.ndarray
    measure: str
    predictions: dict[str, Any]
    limit: Any
    curves: list[Curve]

    COSTS: ClassVar = {"steps_per_draw": "steps/draw", "gradients_per_draw": "gradients/draw"}

    def __repr__(self) -> str:
        footnotes = measures.footnotes(self.measure, self.observable, self.notes)
        return "\n".join([self._table(self.predictions), *footnotes])


def study(
    kernel: Any,
    target: Any = Gaussian,
    dims: Iterable[int] | None = None,
    *,
    tune: Any = STEP_SIZE,
    observable: Any = None,
    efficiency: str = "auto",
    chains: int | None = None,
    steps: int | None = None,
    seed: Any = None,
    progress: bool | None = None,
) -> Study:
    """Find a kernel's best settings in each dimension, and fit how its cost grows.

    kernel: a kernel, a function from d to one, or None for the automatic sampler as tuned.
    target: maps d to a log density with `.sample(key, n)`, as `Product(log_f)` and the classes
        in `mcmcjax.targets` do.
    dims: by default from 64 to 16,384, or from 16 to 128 for a `Population`.
    tune: the name of a numeric field, two names, a dict of their ranges (low, high), or None.
    observable: a function of x, or "log_density", whose mixing counts in place of that of x.
    efficiency: "autocorrelation" counts τ steps to a draw, and "jump" 4·Var/E[jump²]. "auto" takes
        the jump if that is τ + 1 in every dimension. "means" finds τ from the chains' means.
    chains, steps: the effort at each point. By default, acceptance has an error near 0.004.
    """
    chains, steps = checked_effort(chains, steps, efficiency)
    plan = Plan.of(kernel, target, dims, tune, observable, chains, entropy(seed))
    with progress_bar(len(plan.dims), progress) as bar:

        def attempt(efficiency: str, notes: list[str]) -> Study:
            bar.reset()
            return summary(plan, dict(optima(plan, efficiency, steps, bar)), notes)

        return measures.by_sound_measure(efficiency, attempt)


def optima(
    plan: Plan, efficiency: str, steps: int | None, bar: tqdm, label: str | None = None
) -> Iterator[tuple[int, tuple[Found, str]]]:
    """For each of the rising dimensions, the optimum and the name of its measure."""
    guess: dict[str, Any] = {}
    seen = None
    for d, experiment in plan.experiments(lambda d: _proposals(d) // _STEPS, bar, label):
        meter_for = functools.partial(
            measures.METERS[efficiency], proposals=_proposals(d), steps=steps
        )
        with measures.trying_the_jump(efficiency, experiment):
            found = optimise(experiment, meter_for, guess)
        measure = measures.vouch(efficiency, found.meter, found.measured)
        if not found.meter.is_extrapolated:
            seen = found
        elif seen is not None and measure == "autocorrelation":
            found = found._replace(optimum=_with_the_tail_of(seen, found))
        guess = found.values
        yield d, (found, measure)


def _proposals(dimension: int) -> int:
    """Small dimensions are cheap, so they get more."""
    return int(np.clip(2**24 // dimension, 2**14, 2**17))


def _with_the_tail_of(seen: Found, found: Found) -> Optimum:
    """Costs that allow for a slow tail of the correlation, as a smaller dimension showed it whole.

    On the clock of its own correlation time, a diffusion's decay has one shape in every dimension.
    """
    factor, best = seen.meter.shortfall(found.meter.lags_per_draw), found.optimum
    if not abs(factor.value - 1) > _LEAST_SHORTFALL + (factor.high - factor.value):
        return best
    return best._replace(
        steps_per_draw=best.steps_per_draw.times(factor, found.freedom),
        gradients_per_draw=best.gradients_per_draw.times(factor, found.freedom),
    )


def summary(plan: Plan, results: dict[int, tuple[Found, str]], notes: list[str]) -> Study:
    """The study that the optima make. It warns of whatever is in doubt."""
    labels = {"observable": observable_name(plan.observable), "seed": plan.seed}
    found, curves = [], []
    for d in plan.dims:
        each, measure = results[d]
        fields = {"measure": measure, "notes": each.doubts, **labels}
        found.append(each)
        curves.append(Curve.of(each.meter, each.measured, each.optimum, **fields))
    doubts = measures.by_dimension(plan.dims, [each.doubts for each in found])
    measures.warn(doubts)
    beyond = [d for d, each in zip(plan.dims, found, strict=True) if each.meter.is_extrapolated]
    has_limit = all(curve.limit for curve in curves) and plan.tune is not None
    return Study(
        kernel=curves[0].kernel,
        **Study.fields_of(plan.dims, [f.optimum for f in found], min(f.freedom for f in found)),
        measure=measures.weakest(curve.measure for curve in curves),
        notes=[*notes, *measures.extrapolation_notes(beyond), *doubts],
        predictions=_predictions(curves) if has_limit else {},
        limit=curves[-1].limit,
        curves=curves,
        **labels,  # type: ignore[arg-type]
    )


def _predictions(curves: list[Curve]) -> dict[str, Any]:
    rows = []
    for curve in curves:
        limit, d, ell = curve.limit, curve.dimension, curve.limit.optimal_ell
        steps = limit.steps_per_draw(ell, d)
        if curve.measure in ("autocorrelation", "means") and isinstance(
            limit, theory.DiffusionLimit
        ):
            steps = 1 / limit.draws_per_step(ell, d)
        gradients = steps * limit.gradients_per_step(ell, d)
        rows.append([limit.step_size(ell, d), limit.optimal_acceptance, steps, gradients])
    figures = dict(zip(Study.figures(), np.transpose(rows), strict=True))
    exponents = "step_size_exponent", "steps_exponent", "exponent"
    return figures | {name: getattr(limit, name) for name in exponents}
