"""The best step size in each dimension, and how its cost grows."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from tqdm import tqdm

from mcmcjax.api.progress import is_watched
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.kernel import Kernel
from mcmcjax.scaling.curves import Curve, enough_steps
from mcmcjax.scaling.ensemble import LEAST_CHAINS
from mcmcjax.scaling.experiment import Experiment, check_size, checked_effort, entropy, limit_on
from mcmcjax.scaling.measurement import MOST_FOLDS, Estimate, Measurement, measure
from mcmcjax.scaling.peak import Optimum, fit_peak
from mcmcjax.scaling.result import Result, kernel_name, rounded, table, with_margin
from mcmcjax.scaling.search import search
from mcmcjax.scaling.sweep import check_sweepable
from mcmcjax.targets import Gaussian

DIMENSIONS = (64, 256, 1024, 4096, 16384)
_STEPS = 256
_ATTEMPTS, _WIDENING = 4, 1.5
# The figures of an `Optimum`, in its order: their names in a `Study`, and their headings.
_FIGURES = {
    "optimal_step_size": "step size",
    "optimal_acceptance": "acceptance",
    "steps_per_draw": "steps/draw",
    "gradients_per_draw": "gradients/draw",
}
_EXPONENT_OF = {
    "optimal_step_size": "step_size_exponent",
    "steps_per_draw": "steps_exponent",
    "gradients_per_draw": "exponent",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Study(Result):
    """A kernel at its best step size. Each array has an entry for each of `dims`.

    exponent: gradients_per_draw ∝ d^exponent, by least squares on log axes; likewise the other two.
    intervals, errors: by name, each figure's 95% interval (low, high) and its standard error.
    predictions: by name, each figure in the `limit`. Empty where no theorem applies.
    """

    kernel: str
    dims: np.ndarray
    optimal_step_size: np.ndarray
    optimal_acceptance: np.ndarray
    steps_per_draw: np.ndarray
    gradients_per_draw: np.ndarray
    step_size_exponent: float
    steps_exponent: float
    exponent: float
    intervals: dict[str, np.ndarray]
    errors: dict[str, np.ndarray]
    predictions: dict[str, Any]
    limit: Any
    curves: list[Curve]
    seed: int

    def __repr__(self) -> str:
        exponents = _EXPONENT_OF if len(self.dims) > 1 else {}
        columns = [["d", *map(rounded, self.dims), *["exponent"] * bool(exponents)]]
        for figure, heading in _FIGURES.items():
            names = [figure, exponents[figure]] if figure in exponents else [figure]
            low, high = np.vstack([self.intervals[name] for name in names]).T
            columns.append([heading, *map(with_margin, (high + low) / 2, (high - low) / 2)])
            if self.predictions:
                predicted = np.hstack([self.predictions[name] for name in names])
                columns.append(["limit", *map(rounded, predicted)])
        return f"{self.kernel} at its best step size, with 95% intervals\n{table(columns)}"


def study(
    kernel: Kernel,
    target: Callable[[int], Any] = Gaussian,
    dims: Iterable[int] = DIMENSIONS,
    *,
    efficiency: str = "jump",
    chains: int | None = None,
    steps: int | None = None,
    seed: Any = None,
    progress: bool | None = None,
) -> Study:
    """Find a kernel's best step size in each dimension, and fit how its cost grows.

    target: maps d to a log density with `.sample(key, n)`, as `Product(log_f)` and the classes
        in `mcmcjax.targets` do.
    efficiency: as for `curve`.
    chains, steps: the effort at each step size. By default, acceptance has an error near 0.004.
    """
    check_sweepable(kernel)
    chains, steps = checked_effort(chains, steps, efficiency)
    dimensions, seed = checked_dimensions(dims, chains), entropy(seed)
    members = [_member(target, d) for d in dimensions]
    curves: list[Curve] = []
    with _progress_bar(sum(dimensions), progress) as bar:
        for d, member in zip(dimensions, members, strict=True):
            bar.set_description_str(f"{kernel_name(kernel)}, d = {d}")
            # Small dimensions are cheap, so they get more.
            proposals = int(np.clip(2**24 // d, 2**14, 2**17))
            experiment = Experiment.of(kernel, member, None, chains, [seed, d], proposals // _STEPS)
            guess = np.median(curves[-1].step_sizes) if curves else experiment.step_size or 1.0
            pilot = search(kernel, experiment.ensemble, guess, proposals // 32, experiment.seed())
            grid = pilot.around_peak()
            length = steps or enough_steps(experiment, grid, efficiency, proposals)
            measured, optimum = _optimise(experiment, grid, length, efficiency)
            limit = limit_on(kernel, member)
            curves.append(Curve.of(experiment, measured, optimum, limit, length, seed))
            bar.update(d)
    return _summary(np.array(dimensions), curves)


def _progress_bar(coordinates: int, progress: bool | None) -> tqdm:
    """The work is in proportion to the dimension, so that is what the bar counts."""
    shown = is_watched() if progress is None else progress
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
    return tqdm(total=coordinates, leave=False, disable=not shown, bar_format=layout)


def _optimise(
    experiment: Experiment, grid: np.ndarray, steps: int, efficiency: str
) -> tuple[Measurement, Optimum]:
    """Measure the top of the curve, and move and widen the grid if the pilot missed it."""
    kernel, ensemble, seed = experiment.kernel, experiment.ensemble, experiment.seed()
    for _ in range(_ATTEMPTS):
        measured = measure(kernel, ensemble, grid, steps, seed, efficiency)
        optimum = fit_peak(measured, everywhere=True)
        if optimum is not None:
            return measured, optimum
        if np.isnan(measured.efficiency[0]).sum() > len(grid) / 3:
            break
        best = grid[np.nanargmax(measured.efficiency[0])]
        grid = best * (grid / np.sqrt(grid[0] * grid[-1])) ** _WIDENING
    raise ValueError(
        f"At d = {experiment.dimension}, {experiment.chains} chains of {steps} steps are too few "
        "to locate the best step size. Raise chains or steps."
    )


def _summary(dims: np.ndarray, curves: list[Curve]) -> Study:
    by_figure = np.array([curve.optimum for curve in curves]).transpose(1, 2, 0)
    estimates = {name: Estimate(*rows) for name, rows in zip(_FIGURES, by_figure, strict=True)}
    freedom = min(MOST_FOLDS, *(curve.chains for curve in curves)) - 1
    for figure, name in _EXPONENT_OF.items():
        estimates[name] = _power_law(dims, estimates[figure], freedom)
    values: dict[str, Any] = {name: estimate.value for name, estimate in estimates.items()}
    return Study(
        kernel=curves[0].kernel,
        dims=dims,
        **values,
        intervals={name: np.stack([e.low, e.high], axis=-1) for name, e in estimates.items()},
        errors={name: e.error for name, e in estimates.items()},
        predictions=_predictions(curves) if all(curve.limit for curve in curves) else {},
        limit=curves[-1].limit,
        curves=curves,
        seed=curves[0].seed,
    )


def _predictions(curves: list[Curve]) -> dict[str, Any]:
    rows = []
    for curve in curves:
        limit, d, ell = curve.limit, curve.dimension, curve.limit.optimal_ell
        steps = limit.steps_per_draw(ell, d)
        gradients = steps * limit.gradients_per_step(ell, d)
        rows.append([limit.step_size(ell, d), limit.optimal_acceptance, steps, gradients])
    figures = dict(zip(_FIGURES, np.transpose(rows), strict=True))
    return figures | {name: getattr(limit, name) for name in _EXPONENT_OF.values()}


def _power_law(dims: np.ndarray, figure: Estimate, degrees_of_freedom: int) -> Estimate:
    """The slope on log axes. Its error is the Monte Carlo error, not the bend of the line."""
    centred = np.log(dims) - np.log(dims).mean()
    with np.errstate(invalid="ignore"):
        weights = centred / (centred**2).sum()
        error = np.linalg.norm(weights * figure.error / figure.value)
        return Estimate.around(weights @ np.log(figure.value), error, degrees_of_freedom)


def checked_dimensions(dims: Any, chains: int | None = None) -> list[int]:
    """The dimensions as ints, if they are distinct and within the limit on size."""
    listed = list(dims) if np.iterable(dims) else [dims]
    dimensions = [whole_number("Each of dims", d, minimum=1) for d in listed]
    if not dimensions or len(set(dimensions)) < len(dimensions):
        raise ValueError(f"dims must list one or more different dimensions, got {dimensions}.")
    check_size(chains or 2 * LEAST_CHAINS, max(dimensions))
    return dimensions


def _member(family: Any, dimension: int) -> Any:
    advice = (
        "target must map a dimension to a log density with .sample(key, n): pass a class such as "
        "mj.targets.Gaussian, or mj.scaling.Product(log_f) for a one-dimensional log density."
    )
    if not callable(family) or (hasattr(family, "sample") and not isinstance(family, type)):
        raise TypeError(advice)
    member = family(dimension)
    if not (callable(member) and hasattr(member, "sample")):
        raise TypeError(advice)
    return member
