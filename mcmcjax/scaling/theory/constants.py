"""How rough a density is, as each kernel feels it. Throughout, g = log f."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mcmcjax.adaptation.trajectory import QUARTER_PERIOD
from mcmcjax.scaling.product import marginal_of
from mcmcjax.scaling.theory.flow import follow


def fisher_information(log_f: Any = None) -> float:
    """I = E[g′²], for the random walk (Roberts, Gelman and Gilks 1997)."""
    return _expectation("I = E[g′²]", log_f, 1, lambda g1: g1**2)


def langevin_constant(log_f: Any = None) -> float:
    """K² = E[5g‴² − 3g″³]/48, for MALA (Roberts and Rosenthal 1998)."""
    return _expectation("K²", log_f, 3, lambda _, g2, g3: (5 * g3**2 - 3 * g2**3) / 48)


def barker_constant(log_f: Any = None) -> float:
    """θ² = 15·E[(g‴ + 3g′g″)²]/144, for Barker (Vogrinc, Livingstone and Zanella 2023)."""
    return _expectation("θ²", log_f, 3, lambda g1, g2, g3: 15 * (g3 + 3 * g1 * g2) ** 2 / 144)


def energy_variance(
    log_f: Any = None, trajectory_length: float = QUARTER_PERIOD, order: int = 2
) -> float:
    """Σ = lim Var(ΔH)/σ^(2·order) for one coordinate, for HMC (Beskos et al. 2013)."""
    return follow(marginal_of(log_f), trajectory_length, order).energy_variance


def _expectation(name: str, log_f: Any, order: int, integrand: Callable[..., np.ndarray]) -> float:
    density = marginal_of(log_f)
    derivatives = density.derivatives(order, needed_by=name)
    with np.errstate(all="ignore"):
        value = density.mean_of(integrand(*derivatives))
    if not value > 0:
        raise ValueError(
            f"{name} is infinite for this log_f: its derivatives grow too fast near a pole, a "
            "boundary or in the tails."
        )
    return value
