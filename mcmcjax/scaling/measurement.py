"""Figures at each row of settings, with a jackknife over the independent chains."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from mcmcjax.scaling.result import with_margin

MOST_FOLDS = 64


class Estimate(NamedTuple):
    """A value with its standard error and 95% interval."""

    value: np.ndarray
    error: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def around(cls, value: np.ndarray, error: np.ndarray, degrees_of_freedom: float) -> Self:
        margin = stdtrit(degrees_of_freedom, 0.975) * error
        return cls(value, error, value - margin, value + margin)

    @classmethod
    def jackknife(cls, values: np.ndarray) -> Self:
        """From the value for all chains, followed by those that each leave one fold out."""
        freedom = len(values) - 2
        with np.errstate(invalid="ignore"):
            return cls.around(values[0], values[1:].std(0) * freedom**0.5, freedom)

    @classmethod
    def given(cls, value: float | None) -> Self:
        """A figure that was not measured, and so has no error. None is one that does not exist."""
        number = np.nan if value is None else value
        return cls(*np.array([number, 0 * number, number, number], float))

    def times(self, factor: Estimate, degrees_of_freedom: float) -> Self:
        """The product with an independent estimate."""
        error = np.hypot(self.error * factor.value, self.value * factor.error)
        return self.around(self.value * factor.value, error, degrees_of_freedom)

    def __str__(self) -> str:
        return ", ".join(map(with_margin, np.ravel(self.value), np.ravel(self.high - self.value)))


class Measurement(NamedTuple):
    """`rows` of settings, and arrays with axes (replicate, row) as `Estimate.jackknife` takes."""

    rows: np.ndarray
    acceptance: np.ndarray
    draws_per_step: np.ndarray
    gradients_per_step: np.ndarray

    @property
    def efficiency(self) -> np.ndarray:
        """Independent draws for each evaluation of the gradient, or of the density."""
        return self.draws_per_step / self.gradients_per_step


def replicates(values: np.ndarray) -> np.ndarray:
    """The means over all chains, then over all but each fold, of an array (row, chain, ...)."""
    chains = np.arange(values.shape[1])
    folds = min(len(chains), MOST_FOLDS)
    kept = chains % folds != np.arange(-1, folds)[:, None]
    return np.tensordot(kept / kept.sum(1, keepdims=True), values, (1, 1))
