"""The limit of each kernel."""

from typing import Any

import numpy as np

from mcmcjax.adaptation.trajectory import QUARTER_PERIOD
from mcmcjax.core.kernel import Kernel
from mcmcjax.kernels.barker import Barker
from mcmcjax.kernels.dynamics import INTEGRATORS
from mcmcjax.kernels.ensemble import Ensemble
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.mala import MALA
from mcmcjax.kernels.multiple_try import MultipleTry
from mcmcjax.kernels.random_walk import RandomWalk
from mcmcjax.scaling.product import marginal_of
from mcmcjax.scaling.theory.constants import barker_constant, fisher_information, langevin_constant
from mcmcjax.scaling.theory.flow import follow
from mcmcjax.scaling.theory.limit import DiffusionLimit, Limit, RoundTripLimit, TrajectoryLimit
from mcmcjax.scaling.theory.walks import multiple_try, side_move, stretch_move
from mcmcjax.targets import ProductTarget


def random_walk(log_f: Any = None) -> DiffusionLimit:
    """σ = ℓ·d^(−1/2), a = 2Φ(−ℓ√I/2), speed ℓ²a (Roberts, Gelman and Gilks 1997)."""
    f = marginal_of(log_f)
    return DiffusionLimit("random walk", fisher_information(f) ** 0.5, 1, 2, f)


def mala(log_f: Any = None) -> DiffusionLimit:
    """σ = ℓ·d^(−1/6), a = 2Φ(−Kℓ³/2), speed ℓ²a (Roberts and Rosenthal 1998)."""
    f = marginal_of(log_f)
    return DiffusionLimit("MALA", langevin_constant(f) ** 0.5, 3, 2, f)


def barker(log_f: Any = None) -> DiffusionLimit:
    """σ = ℓ·d^(−1/6), a = 2Φ(−θℓ³/2), speed ℓ²a (Vogrinc, Livingstone and Zanella 2023)."""
    f = marginal_of(log_f)
    return DiffusionLimit("Barker", barker_constant(f) ** 0.5, 3, 2, f)


def hmc(
    log_f: Any = None, trajectory_length: float = QUARTER_PERIOD, order: int = 2
) -> TrajectoryLimit:
    """σ = ℓ·d^(−1/2k), a = 2Φ(−ℓᵏ√Σ/2), speed ℓa, for order k (Beskos et al. 2013)."""
    f = marginal_of(log_f)
    flow = follow(f, trajectory_length, order)
    if flow.energy_variance == 0:
        raise ValueError(
            f"Σ is zero at trajectory_length={trajectory_length:g}: the trajectory resonates with "
            "the density, and the limit does not apply."
        )
    return TrajectoryLimit(
        "HMC" if order == 2 else f"HMC of order {order}",
        flow.energy_variance**0.5,
        order,
        1,
        gradients_per_length=INTEGRATORS[order][1] * float(trajectory_length),
        steps_if_accepted=4 * f.variance / flow.squared_jump,
    )


def swaps(log_f: Any = None) -> Limit:
    """Tempering, Δβ = ℓ·d^(−1/2): a = 2Φ(−ℓ√(Var g/2)), speed ℓ²a."""
    return Limit("tempering swaps", _swap_roughness(log_f), 1, 2)


def round_trips(log_f: Any = None) -> RoundTripLimit:
    """The same swaps, made non-reversibly and judged by round trips: speed ℓ²a/(1 − a)."""
    return RoundTripLimit("tempering round trips", _swap_roughness(log_f), 1, 2)


def limit_of(kernel: Kernel, log_f: Any = None) -> DiffusionLimit | TrajectoryLimit | None:
    """The limit of a kernel, or None if no theorem covers it. A subclass is another kernel.

    HMC's is that of its mean trajectory length, whatever the jitter.
    """
    if type(kernel) is MultipleTry:
        return multiple_try(log_f, kernel.tries)
    if type(kernel) is Ensemble:
        moves = tuple(name for name, weight in kernel.moves.items() if weight)
        law = {("stretch",): stretch_move, ("side",): side_move}.get(moves)  # type: ignore[arg-type]
        return law(log_f) if law else None
    if type(kernel) is HMC and kernel.num_steps is None and not kernel.persistence:
        length = QUARTER_PERIOD if kernel.trajectory_length is None else kernel.trajectory_length
        return hmc(log_f, length, kernel.order)
    diffusions: dict[type, Any] = {RandomWalk: random_walk, MALA: mala, Barker: barker}
    return diffusions[type(kernel)](log_f) if type(kernel) in diffusions else None


def limit_on(kernel: Kernel, target: Any) -> Any:
    """The kernel's limit, if the target is a product that meets the theorem's conditions."""
    is_isotropic = isinstance(getattr(kernel, "covariance", None), str | None)
    if not (isinstance(target, ProductTarget) and is_isotropic):
        return None
    try:
        return limit_of(kernel, target)
    except ValueError:
        return None


def _swap_roughness(log_f: Any) -> float:
    f = marginal_of(log_f)
    variance = f.variance_of(f.log_values)
    if not 1e-12 < variance < np.inf:
        raise ValueError(f"Var g must be positive and finite, but is {variance:.3g} for log_f.")
    return (2 * variance) ** 0.5
