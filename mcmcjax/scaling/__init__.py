"""Measure any kernel against the limits of optimal-scaling theory."""

from mcmcjax.scaling import theory
from mcmcjax.scaling.correlation import Autocorrelation, autocorrelation
from mcmcjax.scaling.curves import Curve, Placement, curve
from mcmcjax.scaling.product import Product
from mcmcjax.scaling.studies import Study, study
from mcmcjax.scaling.tempering import Swaps, swaps

__all__ = [
    "Autocorrelation",
    "Curve",
    "Placement",
    "Product",
    "Study",
    "Swaps",
    "autocorrelation",
    "curve",
    "study",
    "swaps",
    "theory",
]
