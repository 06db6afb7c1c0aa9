"""The autocorrelation of a kernel, across chains that start in equilibrium."""

import dataclasses
from typing import Any

import numpy as np

from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import PyTree
from mcmcjax.scaling.experiment import Experiment, checked_effort, entropy
from mcmcjax.scaling.meter import BURN_IN
from mcmcjax.scaling.result import Result, kernel_name, rounded, table, with_margin
from mcmcjax.scaling.settings import own_step_size
from mcmcjax.scaling.sweep import Group, sweep
from mcmcjax.scaling.theory import DiffusionLimit, limit_on

_CHAINS, _LAGS = 256, 40


@dataclasses.dataclass(frozen=True, repr=False)
class Autocorrelation(Result):
    """The correlation of the position with its start after `lags` steps, pooled over coordinates.

    predicted: that of the limiting diffusion, where there is one.
    """

    kernel: str
    dimension: int
    step_size: float
    acceptance: float
    lags: np.ndarray
    correlation: np.ndarray
    error: np.ndarray
    predicted: np.ndarray | None
    seed: int

    def __repr__(self) -> str:
        columns = [
            ["lag", *map(str, self.lags)],
            ["correlation", *map(with_margin, self.correlation, 1.96 * self.error)],
        ]
        if self.predicted is not None:
            columns.append(["diffusion", *map(rounded, self.predicted)])
        title = f"{self.kernel} in {self.dimension} dimensions, accepting {self.acceptance:.1%}"
        return f"{title}\n{table(columns)}"


def autocorrelation(
    kernel: Any,
    target: Any = None,
    starts: PyTree = None,
    *,
    steps: int,
    chains: int | None = None,
    seed: Any = None,
) -> Autocorrelation:
    """Measure a kernel at its own step size, at up to 40 lags as far as `steps`.

    The first three arguments are those of `curve`.
    """
    chains, steps = checked_effort(chains, whole_number("steps", steps, minimum=1))
    seed = entropy(seed)
    experiment = Experiment.of(kernel, target, starts, chains, seed, _CHAINS)
    kernel, step_size = experiment.kernel, own_step_size(experiment.kernel)
    if step_size is None and hasattr(kernel, "step_size"):
        raise ValueError("Give the kernel a step_size, such as mj.RandomWalk(step_size=0.1).")
    lags = np.unique(np.ceil(np.arange(1, _LAGS + 1) * steps / _LAGS).astype(int))
    count, centre = experiment.chains, experiment.ensemble.starts.mean(0)

    def read(group: Group) -> np.ndarray:
        def centred() -> np.ndarray:
            positions = group.positions - centre
            return positions.reshape(*positions.shape[:2], -1)

        group.burn_in(BURN_IN)
        before, readings = centred(), []
        for gap in np.diff(lags, prepend=0).tolist():
            accepted, after = group.advance(gap).acceptance, centred()
            readings.append(
                [np.vecdot(before, after), (before**2 + after**2).sum(-1) / 2, accepted]
            )
        return np.moveaxis(np.array(readings), (0, 1), (-1, -2))

    (readings,) = sweep(experiment, np.empty((1, 0)), experiment.seeds[2], read)
    products, lengths, accepted = np.moveaxis(readings, 0, -1)
    # Centring on the starts' own mean scales the products by 1 − 1/n, the lengths by 1 − ρ/n.
    correlation = products.sum(1) / lengths.sum(1)
    correlation = correlation * count / (count - 1 + correlation)
    residuals = (products - correlation[:, None] * lengths) / lengths.mean(1, keepdims=True)

    limit, predicted = limit_on(kernel, target), None
    if step_size and isinstance(limit, DiffusionLimit) and np.isfinite(limit.density.variance):
        ell = step_size / limit.step_size(1.0, experiment.dimension)
        predicted = limit.autocorrelation(ell, experiment.dimension, lags)
    return Autocorrelation(
        kernel_name(kernel),
        experiment.dimension,
        step_size or np.nan,
        float(accepted.sum(0).mean() / steps),
        lags,
        correlation,
        residuals.std(1, ddof=1) / count**0.5,
        predicted,
        seed,
    )
