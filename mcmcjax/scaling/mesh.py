"""An adaptive mesh of the real line, for a density of unknown location, scale and support."""

from collections.abc import Callable

import numpy as np

SMALLEST, LARGEST = 1e-60, 1e60
_TOLERANCE = 1e-10
_LARGEST_CELL_MASS = 1e-3
_MOST_CELLS = 500_000
_MOST_MODES = 8

type Vectorised = Callable[[np.ndarray], np.ndarray]


def mesh(log_f: Vectorised) -> np.ndarray:
    """Edges of cells, across each of which f is nearly constant or has next to no mass."""
    sizes = np.union1d(np.geomspace(SMALLEST, LARGEST, 3000), np.geomspace(1e-2, 1e6, 5000))
    edges = np.concatenate([-sizes[::-1], sizes])
    values = log_f(edges)
    if np.isposinf(values).sum() > _MOST_MODES:
        raise ValueError("log_f cannot be normalised: it reaches +inf.")
    if not np.isfinite(values).any():
        raise ValueError(
            "log_f is -inf or NaN wherever it was tried. If its support is a short interval far "
            "from zero, shift it."
        )
    edges = np.union1d(edges, _modes(log_f, edges, finite_or_zero(values)))
    return _refined(log_f, edges, finite_or_zero(log_f(edges)))


def finite_or_zero(log_values: np.ndarray) -> np.ndarray:
    """Log values with a density of zero where it is undefined, or at a pole."""
    return np.where(np.isfinite(log_values), log_values, -np.inf)


def _modes(log_f: Vectorised, edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The highest local maxima, which may be far narrower than the cells that hide them."""
    (peaks,) = np.nonzero((values[1:-1] > values[:-2]) & (values[1:-1] >= values[2:]))
    peaks = peaks[np.argsort(-values[peaks + 1])[:_MOST_MODES]] + 1
    centres, widths = edges[peaks], edges[peaks + 1] - edges[peaks - 1]
    for _ in range(7):
        points = centres[:, None] + widths[:, None] * np.linspace(-1, 1, 201)
        best = finite_or_zero(log_f(points.ravel())).reshape(points.shape).argmax(1)
        centres, widths = points[np.arange(len(points)), best], widths / 100
    return centres


def _refined(log_f: Vectorised, edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    while len(edges) < _MOST_CELLS:
        widths, middles = np.diff(edges), (edges[:-1] + edges[1:]) / 2
        mass = widths * np.exp(np.maximum(values[:-1], values[1:]) - values.max())
        mass /= mass.sum()
        with np.errstate(invalid="ignore"):
            change = np.fmin(np.abs(np.diff(values)), 1.0)
        on_boundary = np.diff(np.isfinite(values))
        coarse = (mass * change**2 > _TOLERANCE) | (mass > _LARGEST_CELL_MASS) | on_boundary
        divisible = widths > 8 * np.maximum(np.spacing(np.abs(middles)), SMALLEST)
        (cells,) = np.nonzero(coarse & divisible)
        if not len(cells):
            break
        edges = np.insert(edges, cells + 1, middles[cells])
        values = np.insert(values, cells + 1, finite_or_zero(log_f(middles[cells])))
    return edges
