"""The way from the mode of a standard normal (Christensen, Roberts and Rosenthal 2005)."""

import dataclasses
import functools
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import roots_legendre

from mcmcjax.core.arguments import check_between


@dataclasses.dataclass(frozen=True)
class LangevinArrival:
    """MALA at σ = ℓ·d^(−1/4). In units of √d steps, w = |x|²/d follows dw/dt = ℓ²(1 − w)·a.

    The acceptance is a = exp(−ℓ⁴(1 − w)/8). A chain has arrived once w is `share`.
    """

    share: float

    step_size_exponent = -0.25
    exponent = 0.5

    def step_size(self, ell: Any, dimension: Any) -> Any:
        return np.asarray(ell) * np.asarray(dimension, float) ** self.step_size_exponent

    def steps(self, ell: Any, dimension: Any) -> Any:
        """Until the chain arrives."""
        check_between("ell", ell, 0, np.inf)
        nodes, weights = roots_legendre(64)
        span, ell = -np.log1p(-self.share), np.asarray(ell, float)
        remaining = np.exp(-span * (nodes + 1) / 2)
        waits = np.exp(np.multiply.outer(ell**4 / 8, remaining)) @ weights * span / 2
        return waits / ell**2 * np.asarray(dimension, float) ** self.exponent

    @functools.cached_property
    def optimal_ell(self) -> float:
        return float(minimize_scalar(lambda ell: self.steps(ell, 1), bounds=(0.5, 4)).x)


def mala_from_the_mode(share: float = 0.9) -> LangevinArrival:
    """The limit of `transient` for MALA on the standard normal, from the origin."""
    check_between("share", share, 0, 1)
    return LangevinArrival(float(share))
