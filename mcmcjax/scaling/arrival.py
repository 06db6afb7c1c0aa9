"""How long a kernel takes to arrive from a cold start, against the dimension."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from mcmcjax.core.arguments import check_between
from mcmcjax.core.precision import working_precision
from mcmcjax.scaling import measures
from mcmcjax.scaling.experiment import Experiment, checked_effort, entropy
from mcmcjax.scaling.growth import Growth
from mcmcjax.scaling.measurement import Measurement, replicates
from mcmcjax.scaling.meter import Meter
from mcmcjax.scaling.observable import LOG_DENSITY, observable_name
from mcmcjax.scaling.optimum import Found, optimise
from mcmcjax.scaling.plan import Plan, progress_bar
from mcmcjax.scaling.result import kernel_name
from mcmcjax.scaling.settings import STEP_SIZE
from mcmcjax.scaling.sweep import BLOCKS, Group, sweep
from mcmcjax.targets import Gaussian

_DIMENSIONS = (16, 64, 256, 1024)
_PILOT_CHAINS = 16
# A row that takes this many times as long as the quickest is not followed to its end.
_PATIENCE = 3
_PILOT_STEPS, _MOST_STEPS = 2**12, 2**20
_BALL = 1e-3  # how near together the walkers of a population start, in units of the target's width


@dataclasses.dataclass(frozen=True, repr=False)
class Transient(Growth):
    """A kernel from a cold start, at the settings that arrive soonest. See `Growth` too.

    A chain has arrived once the observable has gone `share` of the way to its mean. The acceptance
    is that on the way.
    """

    steps_to_arrive: np.ndarray
    gradients_to_arrive: np.ndarray
    share: float

    COSTS: ClassVar = {"steps_to_arrive": "steps", "gradients_to_arrive": "gradients"}

    def __repr__(self) -> str:
        rule = f"To arrive, {self.observable} must go {self.share:.0%} of the way to its mean."
        return "\n".join([self._table({}), rule, *self.notes])


def transient(
    kernel: Any,
    target: Any = Gaussian,
    dims: Iterable[int] | None = None,
    *,
    start: Any = 0.0,
    tune: Any = STEP_SIZE,
    observable: Any = LOG_DENSITY,
    share: float = 0.9,
    chains: int | None = None,
    seed: Any = None,
    progress: bool | None = None,
) -> Transient:
    """Find the settings that arrive soonest from a cold start, and fit how that cost grows with d.

    kernel, target, tune: as for `study`. To test a rule for the step size, give a function from d
        to a kernel, and `tune=None`.
    start: a number for every coordinate, or a function from d to a position.
    observable: one number, whose way from the start to its mean is followed.
    share: how much of that way counts as arriving.
    """
    chains, _ = checked_effort(chains, None)
    check_between("share", share, 0, 1)
    if kernel is None:
        raise TypeError("transient takes a kernel: the automatic one is tuned in equilibrium.")
    observable = LOG_DENSITY if observable is None else observable
    dims = (
        _DIMENSIONS[: 2 if getattr(kernel, "couples_chains", False) else None]
        if dims is None
        else dims
    )
    plan = Plan.of(kernel, target, dims, tune, observable, chains, entropy(seed))
    found: dict[int, Found] = {}
    guess: dict[str, Any] = {}
    with progress_bar(len(plan.dims), progress) as bar:
        for d, settled in plan.experiments(lambda d: int(np.clip(2**17 // d, 32, 2048)), bar):
            experiment, origin = _started_cold(settled, start)
            meter_for = functools.partial(ArrivalMeter, origin=origin, share=float(share))
            found[d] = optimise(experiment, meter_for, guess)
            guess = found[d].values
    ordered = [found[d] for d in plan.dims]
    measures.warn(doubts := measures.by_dimension(plan.dims, [each.doubts for each in ordered]))
    optima, freedom = [each.optimum for each in ordered], min(each.freedom for each in ordered)
    return Transient(
        kernel=kernel_name(ordered[0].meter.experiment.kernel),
        **Transient.fields_of(plan.dims, optima, freedom),
        observable=observable_name(observable),
        notes=doubts,
        seed=plan.seed,
        share=float(share),
    )


class ArrivalMeter(Meter):
    """The mean steps until a chain first arrives. A population arrives as its mean does."""

    def __init__(self, experiment: Experiment, origin: float, share: float) -> None:
        super().__init__(experiment, 1, None)
        # A series holds the observable less its mean, so a chain's way leads from this to zero.
        self._way, self._share = origin - experiment.observable.mean[0], share
        self._soonest = math.inf

    def pilot(self, rows: np.ndarray) -> Measurement:
        return self._run(rows, self.experiment.seeds[0], _PILOT_CHAINS, _PILOT_STEPS)[0]

    def measure(self, rows: np.ndarray) -> Measurement:
        self._soonest = math.inf
        measured, arrived = self._run(rows, self.seed, None, _MOST_STEPS)
        if arrived[np.nan_to_num(measured.efficiency[0]).argmax()] < 0.95:
            raise ValueError(
                f"At d = {self.experiment.dimension} the chains do not arrive: they stand still, "
                f"or take over {_MOST_STEPS:,} steps. Try a smaller step size or a nearer start."
            )
        return measured

    def _run(
        self, rows: np.ndarray, seed: np.ndarray, chains: int | None, most: int
    ) -> tuple[Measurement, np.ndarray]:
        """Also gives the share of the chains that arrived in each row."""
        follow = functools.partial(self._follow, most=most)
        steps, accepted, gradients, arrived = np.moveaxis(
            replicates(sweep(self.experiment, rows, seed, follow, chains, width=math.inf)), -1, 0
        )
        self._soonest = gradients[0, arrived[0] == 1].min(initial=self._soonest)
        draws = np.where(steps < _MOST_STEPS**2, 1 / steps, 0)
        return Measurement(rows, accepted / steps, draws, gradients / steps), arrived[0]

    def _follow(self, group: Group, most: int) -> np.ndarray:
        """By row and chain: the steps, acceptances and evaluations, and whether it arrived."""
        sums: Any = 0.0
        gone: Any = np.zeros(())
        while True:
            # The blocks lengthen with the clock, and stay within 1% of it.
            gap = 2 ** int(math.log2(max(group.clock // (4 * BLOCKS), 1)))
            totals, _, means = group.record(gap)
            way = 1 - means.sum(-1) / means.shape[-1] ** 0.5 / self._way
            way = np.fmax.accumulate(np.fmax(way, gone[..., None]), axis=-1)
            before = np.concatenate([gone[..., None] + 0 * way[..., :1], way[..., :-1]], axis=-1)
            # A block's mean stands for its middle, so on average the crossing is at its first step.
            counts = (before < self._share) * np.where(way < self._share, 1, 1 / gap)
            each = np.stack([np.full_like(way, gap), totals.acceptance, totals.gradients], axis=-1)
            sums, gone = sums + (counts[..., None] * each).sum(2), way[..., -1]
            arrived, costs = gone >= self._share, sums[..., 2].mean(1)
            soonest = costs[arrived.all(1)].min(initial=self._soonest)
            is_stuck = (totals.squared_jump.sum((1, 2)) == 0) & (group.clock >= _PILOT_STEPS / 16)
            is_over = arrived.all(1) | (costs > _PATIENCE * soonest)
            is_over |= is_stuck & (totals.acceptance.sum((1, 2)) < 1e-3)
            if is_over.all() or group.clock >= most:
                # A chain that is still on its way is taken to go on at its pace so far.
                stretch = self._share / np.clip(gone, 1 / _MOST_STEPS**2, self._share)
                return np.concatenate([sums * stretch[..., None], arrived[..., None]], axis=-1)


def _started_cold(experiment: Experiment, start: Any) -> tuple[Experiment, float]:
    """The experiment with every chain at the start, and the observable there."""
    ensemble, observable, d = experiment.ensemble, experiment.observable, experiment.dimension
    if observable.mean.size != 1:
        raise ValueError(f"observable must give one number, but gives {observable.mean.size}.")
    point = start(d) if callable(start) else start
    point = ensemble.layout.ravel(point) if isinstance(point, dict) else point
    check_between("start", point, -np.inf, np.inf)
    if np.shape(point) not in ((), (d,)):
        raise ValueError(
            f"start must be a number, or a function from d to a position. At d = {d} it has shape "
            f"{np.shape(point)}."
        )
    point = np.broadcast_to(np.asarray(point, ensemble.dtype), d)
    assert observable.program is not None
    with working_precision(ensemble.dtype):
        position = ensemble.layout.unravel(point)
        origin, level = float(observable.program(position)[0]), float(ensemble.target(position))
    if not math.isfinite(origin + level):
        raise ValueError(f"At d = {d}, the log density or the observable is not finite at start.")
    if abs(origin - observable.mean[0]) < observable.variance[0] ** 0.5:
        raise ValueError(
            f"At d = {d} the start is not cold: the observable there is within a standard "
            "deviation of its mean. Give a start further out, or larger dims."
        )
    spread = _BALL * (ensemble.starts - ensemble.starts.mean(0)) * (experiment.walkers > 1)
    return dataclasses.replace(
        experiment, ensemble=ensemble._replace(starts=point + spread)
    ), origin
