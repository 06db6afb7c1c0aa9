"""Markov chain Monte Carlo on JAX: give `sample` a log density, get many chains."""

from mcmcjax import constraints, diagnostics
from mcmcjax.core.kernel import Info, Kernel, State, accept
from mcmcjax.core.target import Target
from mcmcjax.driver.pure import run, warmup
from mcmcjax.kernels.halving import HalvingHMC
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.mala import MALA
from mcmcjax.kernels.nuts import NUTS
from mcmcjax.kernels.random_walk import RandomWalk
from mcmcjax.sampling.fit import Fit
from mcmcjax.sampling.problems import Problem, SamplingError, SamplingWarning
from mcmcjax.sampling.sample import sample

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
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
    "run",
    "sample",
    "warmup",
]
