"""Pictures of fits and of scaling results. Each function returns the axes that it drew on.

Each takes `path=` to save the figure. Those for scaling also take `ax=` and `labels=`.
"""

from mcmcjax.plot.canvas import new_axes
from mcmcjax.plot.fits import overview, warm_up
from mcmcjax.plot.scaling import autocorrelation, comparison, cost, efficiency, setting

__all__ = [
    "autocorrelation",
    "comparison",
    "cost",
    "efficiency",
    "new_axes",
    "overview",
    "setting",
    "warm_up",
]
