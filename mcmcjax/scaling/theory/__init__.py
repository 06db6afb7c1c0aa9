"""The limits of optimal-scaling theory, for a product of d copies of any density f.

Wherever a function takes `log_f`, a `Product` or a product target from `mcmcjax.targets` will do,
and the default is the standard normal.
"""

from mcmcjax.scaling.theory import gaussian
from mcmcjax.scaling.theory.arrival import mala_from_the_mode
from mcmcjax.scaling.theory.constants import (
    barker_constant,
    energy_variance,
    fisher_information,
    langevin_constant,
)
from mcmcjax.scaling.theory.kernels import (
    barker,
    hmc,
    limit_of,
    limit_on,
    mala,
    random_walk,
    round_trips,
    swaps,
)
from mcmcjax.scaling.theory.limit import DiffusionLimit, Limit, TabulatedLimit, TrajectoryLimit
from mcmcjax.scaling.theory.walks import (
    best_noise_variance,
    multiple_try,
    pseudo_marginal,
    side_move,
    stretch_move,
    within_gibbs,
)

__all__ = [
    "DiffusionLimit",
    "Limit",
    "TabulatedLimit",
    "TrajectoryLimit",
    "barker",
    "barker_constant",
    "best_noise_variance",
    "energy_variance",
    "fisher_information",
    "gaussian",
    "hmc",
    "langevin_constant",
    "limit_of",
    "limit_on",
    "mala",
    "mala_from_the_mode",
    "multiple_try",
    "pseudo_marginal",
    "random_walk",
    "round_trips",
    "side_move",
    "stretch_move",
    "swaps",
    "within_gibbs",
]
