"""Exact curves on the standard normal, in any finite dimension. Each takes the step size σ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import betainc, stdtr

from mcmcjax.adaptation.trajectory import QUARTER_PERIOD
from mcmcjax.core.arguments import check_between, whole_number


class Exact(NamedTuple):
    """A kernel in equilibrium. The squared jump is the mean for one coordinate and one step."""

    step_size: Any
    acceptance: Any
    squared_jump: Any
    gradients_per_step: Any = 1.0

    @property
    def efficiency(self) -> Any:
        """Independent draws for each evaluation, by squared jump."""
        return self.squared_jump / (4 * self.gradients_per_step)


def random_walk(step_size: Any, dimension: int) -> Exact:
    """a = 2T_d(−ℓ/2) and jump² = 2σ²·T_{d+2}(−(ℓ/2)√(1 + 2/d)), for ℓ = σ√d and Student's T."""
    sigma, d = _checked(step_size, dimension, np.inf)
    jump = 2 * sigma**2 * stdtr(d + 2, -sigma * (d + 2) ** 0.5 / 2)
    return Exact(sigma, 2 * stdtr(d, -sigma * d**0.5 / 2), jump)


def mala(step_size: Any, dimension: int) -> Exact:
    """MALA is one leapfrog step. σ must be below 2, where that is stable."""
    sigma, d = _checked(step_size, dimension, 2)
    return _leapfrog(sigma, 1.0, d)


def hmc(step_size: Any, dimension: int, trajectory_length: float = QUARTER_PERIOD) -> Exact:
    """T/σ leapfrog steps, a count that may be fractional. σ must be below 2."""
    check_between("trajectory_length", trajectory_length, 0, np.inf)
    sigma, d = _checked(step_size, dimension, 2)
    return _leapfrog(sigma, np.maximum(trajectory_length / sigma, 1.0), d)


def optimum(curve: Callable[[Any, int], Exact], dimension: int) -> Exact:
    """The most efficient point of one of these curves."""
    grid = np.geomspace(0.1 / dimension**0.5, 10 if curve is random_walk else 1.999, 400)
    best = np.clip(curve(grid, dimension).efficiency.argmax(), 1, len(grid) - 2)
    found = minimize_scalar(
        lambda sigma: -curve(sigma, dimension).efficiency,
        bounds=(grid[best - 1], grid[best + 1]),
        options={"xatol": 1e-12},
    )
    return Exact(*map(float, curve(found.x, dimension)))


def _leapfrog(sigma: np.ndarray, count: Any, d: int) -> Exact:
    """Leapfrog steps map each (x, p) by one matrix M, of determinant 1.

    If MᵀM has eigenvalues s ≥ 1/s, then 2ΔH = (s − 1)A + (1/s − 1)B with A and B independent χ²_d.
    By reversibility, a mean over accepted moves is twice that over the moves with ΔH < 0.
    """
    angle, squeeze = 2 * count * np.arcsin(sigma / 2), np.sqrt(1 - sigma**2 / 4)
    cos, sin = np.cos(angle), np.sin(angle)
    matrix = np.moveaxis(np.array([[cos, sin / squeeze], [-sin * squeeze, cos]]), (0, 1), (-2, -1))
    _, singular, axes = np.linalg.svd(matrix)
    threshold = 1 / (1 + singular[..., 0] ** 2)
    reach = np.einsum("...ij,...j->i...", axes, matrix[..., 0, :] - [1, 0]) ** 2
    jump = reach[0] * betainc(d / 2 + 1, d / 2, threshold)
    jump += reach[1] * betainc(d / 2, d / 2 + 1, threshold)
    return Exact(sigma, 2 * betainc(d / 2, d / 2, threshold), 2 * jump, count)


def _checked(step_size: Any, dimension: int, largest: float) -> tuple[np.ndarray, int]:
    check_between("step_size", step_size, 0, largest)
    return np.asarray(step_size, float), whole_number("dimension", dimension, minimum=1)
