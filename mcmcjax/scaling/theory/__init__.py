"""The limits of optimal-scaling theory, for a product of d copies of any density f.

Wherever a function takes `log_f`, a `Product` or a product target from `mcmcjax.targets` will do,
and the default is the standard normal.
"""

from mcmcjax.scaling.theory import gaussian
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
    mala,
    random_walk,
    round_trips,
    swaps,
)
from mcmcjax.scaling.theory.limit import DiffusionLimit, Limit, TrajectoryLimit

__all__ = [
    "DiffusionLimit",
    "Limit",
    "TrajectoryLimit",
    "barker",
    "barker_constant",
    "energy_variance",
    "fisher_information",
    "gaussian",
    "hmc",
    "langevin_constant",
    "limit_of",
    "mala",
    "random_walk",
    "round_trips",
    "swaps",
]
