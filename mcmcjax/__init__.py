"""Markov chain Monte Carlo on JAX: give `sample` a log density, get many chains."""

from mcmcjax import constraints, diagnostics
from mcmcjax.api.fit import Fit
from mcmcjax.api.predictive import prior_predictive
from mcmcjax.api.problems import Interrupted, Problem, SamplingError, SamplingWarning
from mcmcjax.api.pure import run, warmup
from mcmcjax.api.sample import sample
from mcmcjax.api.storage import load
from mcmcjax.core.kernel import Info, Kernel, Population, State, accept
from mcmcjax.core.target import Target
from mcmcjax.core.version import VERSION as __version__
from mcmcjax.kernels.barker import Barker
from mcmcjax.kernels.choice import Choice
from mcmcjax.kernels.conditional import Conditional
from mcmcjax.kernels.crank_nicolson import CrankNicolson
from mcmcjax.kernels.cycle import Cycle
from mcmcjax.kernels.elliptical_slice import EllipticalSlice
from mcmcjax.kernels.ensemble import Ensemble
from mcmcjax.kernels.enumerate import Enumerate
from mcmcjax.kernels.gibbs import Gibbs
from mcmcjax.kernels.halving import HalvingHMC
from mcmcjax.kernels.harmonic import HarmonicHMC
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.independence import Independence
from mcmcjax.kernels.mala import MALA
from mcmcjax.kernels.metropolis_hastings import MetropolisHastings
from mcmcjax.kernels.multiple_try import MultipleTry
from mcmcjax.kernels.nuts import NUTS
from mcmcjax.kernels.preconditioned import Preconditioned
from mcmcjax.kernels.pseudo_marginal import PseudoMarginal
from mcmcjax.kernels.random_walk import RandomWalk
from mcmcjax.kernels.slice import Slice
from mcmcjax.kernels.tempering import Tempering
from mcmcjax.store import StoreError

# These load on first use, since imports are half of a small model's time.
lazy from mcmcjax import plot, scaling, targets, testing
lazy from mcmcjax.api.evidence import evidence
lazy from mcmcjax.api.many import sample_many
lazy from mcmcjax.api.smc import smc
lazy from mcmcjax.interop import from_function, from_numpyro, from_pymc

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "Barker",
    "Choice",
    "Conditional",
    "CrankNicolson",
    "Cycle",
    "EllipticalSlice",
    "Ensemble",
    "Enumerate",
    "Fit",
    "Gibbs",
    "HalvingHMC",
    "HarmonicHMC",
    "Independence",
    "Info",
    "Interrupted",
    "Kernel",
    "MetropolisHastings",
    "MultipleTry",
    "Population",
    "Preconditioned",
    "Problem",
    "PseudoMarginal",
    "RandomWalk",
    "SamplingError",
    "SamplingWarning",
    "Slice",
    "State",
    "StoreError",
    "Target",
    "Tempering",
    "__version__",
    "accept",
    "constraints",
    "diagnostics",
    "evidence",
    "from_function",
    "from_numpyro",
    "from_pymc",
    "load",
    "plot",
    "prior_predictive",
    "run",
    "sample",
    "sample_many",
    "scaling",
    "smc",
    "targets",
    "testing",
    "warmup",
]
