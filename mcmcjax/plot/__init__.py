"""Pictures of scaling results. Each function returns the matplotlib axes that it drew on.

Each takes `ax=` to draw on, `labels=` for the legend, and `path=` to save the figure.
"""

from mcmcjax.plot.canvas import new_axes
from mcmcjax.plot.scaling import autocorrelation, cost, efficiency

__all__ = ["autocorrelation", "cost", "efficiency", "new_axes"]
