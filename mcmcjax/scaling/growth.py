"""A kernel at its best settings in each of several dimensions, and power laws through them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from mcmcjax.scaling.measurement import Estimate
from mcmcjax.scaling.optimum import Optimum
from mcmcjax.scaling.result import Result, heading, rounded, table, with_margin
from mcmcjax.scaling.settings import STEP_SIZE

_EXPONENTS = "step_size_exponent", None, "steps_exponent", "exponent"


@dataclasses.dataclass(frozen=True, repr=False)
class Growth(Result):
    """The base of `Study` and `Transient`. Each array has an entry for each of `dims`.

    optimal: by name, the best values of each setting that was tuned. NaN where the best lies at
        the edge of the range, which a note then says.
    exponent: the evaluations ∝ d^exponent, by least squares on log axes; likewise the other two.
    intervals, errors: each figure's 95% interval (low, high) and its standard error, by its name.
        That of a setting is "optimal_" and the field's name.
    """

    kernel: str
    dims: np.ndarray
    optimal: dict[str, np.ndarray]
    optimal_step_size: np.ndarray
    optimal_acceptance: np.ndarray
    step_size_exponent: float
    steps_exponent: float
    exponent: float
    intervals: dict[str, np.ndarray]
    errors: dict[str, np.ndarray]
    observable: str | None
    notes: list[str]
    seed: int

    # The fields that hold the cost in steps and in evaluations, and their headings.
    COSTS: ClassVar[dict[str, str]]

    @classmethod
    def figures(cls) -> list[str]:
        """The fields that hold the figures of an `Optimum`, in its order."""
        return ["optimal_step_size", "optimal_acceptance", *cls.COSTS]

    @classmethod
    def fields_of(cls, dims: Sequence[int], optima: list[Optimum], freedom: int) -> dict[str, Any]:
        """The fields that follow from the optimum in each dimension."""

        def across(pick: Callable[[Optimum], Estimate]) -> Estimate:
            return Estimate(*np.array([pick(optimum) for optimum in optima], float).T)

        estimates = {name: across(lambda o, i=i: o[i]) for i, name in enumerate(cls.figures())}  # type: ignore[misc]
        for figure, name in zip(cls.figures(), _EXPONENTS, strict=True):
            if name:
                estimates[name] = power_law(dims, estimates[figure], freedom)
        values = {name: estimate.value for name, estimate in estimates.items()}
        tuned = {name: across(lambda o, n=name: o.settings[n]) for name in optima[0].settings}  # type: ignore[misc]
        estimates |= {f"optimal_{name}": estimate for name, estimate in tuned.items()}
        return values | {
            "dims": np.array(dims),
            "optimal": {name: estimate.value for name, estimate in tuned.items()},
            "intervals": {name: np.stack([e.low, e.high], -1) for name, e in estimates.items()},
            "errors": {name: estimate.error for name, estimate in estimates.items()},
        }

    def cells(self, name: str) -> list[str]:
        """A figure in each dimension with its margin, and then its exponent if it has one."""
        exponent = dict(zip(self.figures(), _EXPONENTS, strict=True)).get(name)
        names = [name, exponent] if exponent and len(self.dims) > 1 else [name]
        low, high = np.vstack([self.intervals[name] for name in names]).T
        return list(map(with_margin, (high + low) / 2, (high - low) / 2))

    def dimension_cells(self) -> list[str]:
        return [*map(rounded, self.dims), *["exponent"] * (len(self.dims) > 1)]

    def _table(self, predictions: dict[str, Any]) -> str:
        tuned = " and ".join(map(heading, self.optimal))
        title = f"{self.kernel} {f'at its best {tuned}' if tuned else 'as it is'}"
        return f"{title}, with 95% intervals\n{table(list(self._columns(predictions)))}"

    def _columns(self, predictions: dict[str, Any]) -> Iterator[list[str]]:
        yield ["d", *self.dimension_cells()]
        has_step_size = STEP_SIZE in self.optimal or np.isfinite(self.optimal_step_size).any()
        settings = dict.fromkeys([*[STEP_SIZE] * bool(has_step_size), *self.optimal])
        headings = {f"optimal_{name}": heading(name) for name in settings}
        exponents = dict(zip(self.figures(), _EXPONENTS, strict=True))
        for name, title in (headings | {"optimal_acceptance": "acceptance"} | self.COSTS).items():
            yield [title, *(cells := self.cells(name))]
            if name in predictions:
                predicted = [*predictions[name], predictions.get(exponents[name] or "", np.nan)]
                yield ["limit", *map(rounded, predicted[: len(cells)])]


def power_law(dims: Sequence[int], figure: Estimate, degrees_of_freedom: int) -> Estimate:
    """The slope on log axes. Its error is the Monte Carlo error, not the bend of the line."""
    centred = np.log(dims) - np.log(dims).mean()
    with np.errstate(invalid="ignore"):
        weights = centred / (centred**2).sum()
        error = np.linalg.norm(weights * figure.error / figure.value)
        return Estimate.around(weights @ np.log(figure.value), error, degrees_of_freedom)
