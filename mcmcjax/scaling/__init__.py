"""Find how any kernel's cost grows with the dimension, beside the limits of theory."""

from mcmcjax.scaling import theory
from mcmcjax.scaling.arrival import Transient, transient
from mcmcjax.scaling.comparison import Comparison, compare
from mcmcjax.scaling.correlation import Autocorrelation, autocorrelation
from mcmcjax.scaling.curves import Curve, Placement, curve
from mcmcjax.scaling.files import load
from mcmcjax.scaling.product import Product
from mcmcjax.scaling.search import NoPeak
from mcmcjax.scaling.studies import Study, study
from mcmcjax.scaling.tempering import Swaps, swaps

__all__ = [
    "Autocorrelation",
    "Comparison",
    "Curve",
    "NoPeak",
    "Placement",
    "Product",
    "Study",
    "Swaps",
    "Transient",
    "autocorrelation",
    "compare",
    "curve",
    "load",
    "study",
    "swaps",
    "theory",
    "transient",
]
