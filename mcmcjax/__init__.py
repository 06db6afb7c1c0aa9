"""Markov chain Monte Carlo on JAX: give `sample` a log density, get many chains."""

import importlib
from typing import TYPE_CHECKING, Any

from mcmcjax import constraints, diagnostics, targets
from mcmcjax.core.kernel import Info, Kernel, State, accept
from mcmcjax.core.target import Target
from mcmcjax.driver.pure import run, warmup
from mcmcjax.kernels.barker import Barker
from mcmcjax.kernels.halving import HalvingHMC
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.mala import MALA
from mcmcjax.kernels.nuts import NUTS
from mcmcjax.kernels.random_walk import RandomWalk
from mcmcjax.sampling.fit import Fit
from mcmcjax.sampling.problems import Problem, SamplingError, SamplingWarning
from mcmcjax.sampling.sample import sample

if TYPE_CHECKING:
    from mcmcjax import plot, scaling

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "Barker",
    "Fit",
    "HalvingHMC",
    "Info",
    "Kernel",
    "Problem",
    "RandomWalk",
    "SamplingError",
    "SamplingWarning",
    "State",
    "Target",
    "accept",
    "constraints",
    "diagnostics",
    "plot",
    "run",
    "sample",
    "scaling",
    "targets",
    "warmup",
]


def __getattr__(name: str) -> Any:
    # These two import much of SciPy, so they load on first use.
    if name in ("plot", "scaling"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
