"""What a target can do beyond its density, if it knows how its data arise."""

from typing import Any, NamedTuple

import numpy as np

from mcmcjax.core.euclidean import EuclideanKernel
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.target import Target

type Values = dict[str, Any]


class Data(NamedTuple):
    """A model's data by name."""

    observed: Values
    constant: Values
    masks: dict[str, np.ndarray]  # which entries of an observed variable count, unless all do


class GenerativeTarget(Target):
    """A target with named variables that can be simulated, as an imported model is."""

    @property
    def observed(self) -> tuple[str, ...]:
        """The names of the variables that have data."""
        raise NotImplementedError

    def named_data(self) -> Data:
        raise NotImplementedError

    def log_likelihood(self, values: Values) -> Values:
        """The pointwise log likelihood of one draw."""
        raise NotImplementedError

    def predict(
        self,
        rng: np.random.Generator,
        draws: Values,
        fitted: Target | None,
        axes: dict[str, Any],
        whole: bool,
    ) -> Values:
        """New observations at each of the draws, or if `whole` every variable.

        `fitted` is the target that the draws are from, if it is known. It may be this one.
        `axes` are the labels of the draws.
        """
        raise NotImplementedError

    def prior(self, rng: np.random.Generator, count: int) -> Values:
        """Draws of every variable that no data inform, with axes (1, count, ...)."""
        raise NotImplementedError

    def time_types(self) -> dict[str, str]:
        """The pandas dtype of each coordinate in `axes` whose text stands for dates or times."""
        return {}

    def marginal(self) -> Target:
        """The target with those discrete variables summed out that can be. Its draws have them."""
        return self


def summed_out(target: Target, kernel: Kernel | None) -> Target:
    """The target to run a kernel on. One that may move discrete variables itself keeps them."""
    is_wanted = kernel is None or isinstance(kernel, EuclideanKernel)
    return target.marginal() if is_wanted and isinstance(target, GenerativeTarget) else target
