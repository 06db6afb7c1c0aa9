"""The spectrum of the Langevin diffusion dU = g′(U)dt + √2 dB."""

import functools

import numpy as np
from scipy.linalg import eigh_tridiagonal
from scipy.special import ndtri

from mcmcjax.scaling.marginal import Marginal

_SCORE_RANGE, _SCORE_STEP = 6.0, 0.02


@functools.lru_cache(maxsize=16)
def relaxation(density: Marginal) -> tuple[np.ndarray, np.ndarray]:
    """Rates λ and shares w such that the autocorrelation of U at time t is Σ w·exp(−λt).

    The line is cut into bins that exchange mass through the resistance ∫dx/f between them.
    """
    if not np.isfinite(density.variance):
        raise ValueError("An autocorrelation needs a finite variance, and this density has none.")
    scores = ndtri(np.cumsum(density.weights) - density.weights / 2)
    inside = (np.abs(scores) < _SCORE_RANGE) & (density.weights > 0)
    x, weights, heights = (v[inside] for v in (density.nodes, density.weights, density.heights))
    _, bins = np.unique(scores[inside] // _SCORE_STEP, return_inverse=True)
    mass = np.bincount(bins, weights)
    centres = np.bincount(bins, weights * x) / mass

    # Summing each gap on its own keeps a deep valley from swamping the gaps after it.
    points = np.union1d(x, centres)
    middles = (points[:-1] + points[1:]) / 2
    pieces = np.diff(points) / np.interp(middles, x, heights)
    conductance = 1 / np.add.reduceat(np.append(pieces, 0), np.searchsorted(points, centres))[:-1]

    outflow = (np.append(conductance, 0) + np.append(0, conductance)) / mass
    rates, modes = eigh_tridiagonal(outflow, -conductance / np.sqrt(mass[:-1] * mass[1:]))
    shares = (np.sqrt(mass) * (centres - np.average(centres, weights=mass)) @ modes) ** 2
    return np.maximum(rates, 0)[1:], shares[1:] / shares[1:].sum()
