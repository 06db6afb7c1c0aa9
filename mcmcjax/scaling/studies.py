"""The best step size in each dimension, and how its cost grows."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from tqdm import tqdm

from mcmcjax.core.arguments import whole_number
from mcmcjax.core.kernel import Kernel
from mcmcjax.sampling.progress import is_watched
from mcmcjax.scaling.curves import Curve, enough_steps
from mcmcjax.scaling.ensemble import LEAST_CHAINS
from mcmcjax.scaling.experiment import Experiment, check_size, checked_effort, entropy, limit_on
from mcmcjax.scaling.measurement import Estimate, Measurement, measure
from mcmcjax.scaling.peak import Optimum, fit_peak
from mcmcjax.scaling.result import Result, kernel_name, table, with_margin
from mcmcjax.scaling.search import search
from mcmcjax.scaling.sweep import check_sweepable
from mcmcjax.targets import Gaussian

DIMENSIONS = (64, 256, 1024, 4096, 16384)
_STEPS = 256
_ATTEMPTS = 4
# For each dimension, its name in an `Optimum`; and each exponent, with what it is fitted to.
_OPTIMA = {
    "optimal_step_size": "step_size",
    "optimal_acceptance": "acceptance",
    "steps_per_draw": "steps_per_draw",
    "gradients_per_draw": "gradients_per_draw",
}
_EXPONENTS = {
    "step_size_exponent": "optimal_step_size",
    "steps_exponent": "steps_per_draw",
    "exponent": "gradients_per_draw",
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
    predictions: dict[str, np.ndarray]
    limit: Any
    curves: list[Curve]
    seed: int

    def __repr__(self) -> str:
        def cells(name: str | None, index: Any = ()) -> list[str]:
            if name is None:
                return [""] * (1 + bool(self.predictions))
            low, high = self.intervals[name][index]
            measured = with_margin((low + high) / 2, (high - low) / 2)
            if not self.predictions:
                return [measured]
            return [measured, with_margin(float(f"{self.predictions[name][index]:.4g}"), 0)]

        titles = "step size", "acceptance", "steps/draw", "gradients/draw"
        header = [c for title in titles for c in (title, "limit")[: 1 + bool(self.predictions)]]
        rows = [
            [str(d), *(cell for name in _OPTIMA for cell in cells(name, index))]
            for index, d in enumerate(self.dims)
        ]
        if len(self.dims) > 1:
            names = "step_size_exponent", None, "steps_exponent", "exponent"
            rows.append(["exponent", *(cell for name in names for cell in cells(name))])
        title = f"{self.kernel} at its best step size, with 95% intervals"
        return f"{title}\n{table(['d', *header], rows)}"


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
    chains, steps: the effort at each step size. By default, acceptance has an error near 0.003.
    """
    check_sweepable(kernel)
    chains, steps = checked_effort(chains, steps, efficiency)
    dimensions, seed = checked_dimensions(dims, chains), entropy(seed)
    members = [_member(target, d) for d in dimensions]
    curves, guess = [], None
    hidden = not (is_watched() if progress is None else progress)
    # The work is in proportion to the dimension, so that is what the bar counts.
    shown = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
    with tqdm(total=sum(dimensions), leave=False, disable=hidden, bar_format=shown) as bar:
        for d, member in zip(dimensions, members, strict=True):
            bar.set_description_str(f"{kernel_name(kernel)}, d = {d}")
            proposals = int(np.clip(2**24 // d, 2**14, 2**17))
            experiment = Experiment.of(kernel, member, None, chains, [seed, d], proposals // _STEPS)
            guess = guess or experiment.step_size or 1.0
            grid = search(kernel, experiment.ensemble, guess, experiment.seed()).around_peak()
            length = steps or enough_steps(experiment, grid, efficiency, proposals)
            measured, optimum = _optimise(experiment, grid, length, efficiency)
            more = {"limit": limit_on(kernel, member), "steps": length, "seed": seed}
            curves.append(Curve.of(experiment, measured, optimum, kernel_step_size=None, **more))
            guess = float(optimum.step_size.value)
            bar.update(d)
    return _summary(np.array(dimensions), curves)


def _optimise(
    experiment: Experiment, grid: np.ndarray, steps: int, efficiency: str
) -> tuple[Measurement, Optimum]:
    """Measure the top of the curve, and move the grid if the pilot missed its middle."""
    kernel, ensemble, seed = experiment.kernel, experiment.ensemble, experiment.seed()
    for _ in range(_ATTEMPTS):
        measured = measure(kernel, ensemble, grid, steps, seed, efficiency)
        optimum = fit_peak(measured, everywhere=True)
        if optimum is not None:
            return measured, optimum
        if np.isnan(measured.efficiency[0]).sum() > len(grid) / 3:
            break
        grid = grid * grid[np.nanargmax(measured.efficiency[0])] / np.sqrt(grid[0] * grid[-1])
    raise ValueError(
        f"At d = {experiment.dimension}, {experiment.chains} chains of {steps} steps are too few to "
        "locate the best step size. Raise chains or steps."
    )


def _summary(dims: np.ndarray, curves: list[Curve]) -> Study:
    estimates = {
        name: Estimate(*np.transpose([getattr(curve.optimum, field) for curve in curves]))
        for name, field in _OPTIMA.items()
    }
    predictions = {}
    if all(curve.limit for curve in curves):
        rows = [_predicted(curve.limit, curve.dimension) for curve in curves]
        predictions = dict(zip(_OPTIMA, np.transpose(rows), strict=True))
    freedom = min(curve.chains for curve in curves) - 1
    for name, fitted in _EXPONENTS.items():
        estimates[name] = _power_law(dims, estimates[fitted], freedom)
        if predictions:
            limit = Estimate(*[predictions[fitted]] * 4)
            predictions[name] = _power_law(dims, limit, freedom).value.round(12) + 0
    return Study(
        kernel=curves[0].kernel,
        dims=dims,
        **{name: e.value if name in _OPTIMA else float(e.value) for name, e in estimates.items()},
        intervals={name: np.stack([e.low, e.high], axis=-1) for name, e in estimates.items()},
        errors={name: e.error for name, e in estimates.items()},
        predictions=predictions,
        limit=curves[-1].limit,
        curves=curves,
        seed=curves[0].seed,
    )


def _predicted(limit: Any, dimension: int) -> list[float]:
    ell = limit.optimal_ell
    steps = limit.steps_per_draw(ell, dimension)
    gradients = steps * limit.gradients_per_step(ell, dimension)
    return [limit.step_size(ell, dimension), limit.optimal_acceptance, steps, gradients]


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
