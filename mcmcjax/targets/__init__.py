"""Targets with exact draws and known moments, each built from its dimension alone."""

from mcmcjax.targets.dependent import Banana, Funnel, Mixture
from mcmcjax.targets.exact import ExactTarget
from mcmcjax.targets.gaussians import CorrelatedGaussian, IllConditionedGaussian, NarrowGaussian
from mcmcjax.targets.products import Gaussian, Logistic, ProductTarget, Quartic, Student

__all__ = [
    "Banana",
    "CorrelatedGaussian",
    "ExactTarget",
    "Funnel",
    "Gaussian",
    "IllConditionedGaussian",
    "Logistic",
    "Mixture",
    "NarrowGaussian",
    "ProductTarget",
    "Quartic",
    "Student",
]
