"""Newton's method on differences, from the starts to a normal at each peak above them.

Chains without gradients take thousands of evaluations to find a narrow posterior, and this takes
hundreds. It only decides where the warm-up begins. Each function is a generator, which yields
batches of points and is sent their log densities, so that a run can pause between them.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from mcmcjax.core.mixture import Mixture

type Search[T] = Generator[np.ndarray, np.ndarray, T]

_STENCIL = 0.5  # sd
_MOST_STEPS, _PATIENCE, _LEAST_GAIN, _MOST_RESCALINGS = 60, 3, 0.05, 5
_STEP_LENGTHS = np.array([1 / 256, 1 / 32, 1 / 8, 1 / 2, 1, 2, 5, 16])
_ON_THE_WAY, _VALLEY = np.array([0.04, 0.15, 0.3, 0.5, 0.75]), 2.0
_MOST_PEAKS, _MOST_VAIN_CLIMBS, _LEAST_WEIGHT = 8, 2, 1e-4


class _Site(NamedTuple):
    """A point, and the normal x + factor·z that has the curvature there."""

    x: np.ndarray
    value: float
    factor: np.ndarray
    is_peak: bool = False

    @property
    def log_mass(self) -> float:
        return self.value + np.linalg.slogdet(self.factor)[1]


def ascend(x: np.ndarray, values: np.ndarray) -> Search[Mixture]:
    """Climb from the best start, and then from each that a valley parts from the peaks so far."""
    best = values.argmax()
    first = yield from _climb(x[best], values[best], [])
    assert first is not None
    sites, vain = [first], 0
    x, values = np.delete(x, best, 0), np.delete(values, best)
    for _ in range(2 * bool(len(x))):
        x, values = yield from _step_like(first, x, values)
    is_apart = yield from _are_apart(x, values, first)
    while is_apart.any() and vain < _MOST_VAIN_CLIMBS and len(sites) < _MOST_PEAKS:
        best = np.where(is_apart, values, -np.inf).argmax()
        site, is_apart[best] = (yield from _climb(x[best], values[best], sites)), False
        vain += not (site and site.is_peak)
        if site:
            sites.append(site)
            is_apart[is_apart] = yield from _are_apart(x[is_apart], values[is_apart], site)
    sites.sort(key=lambda site: -site.log_mass)
    sites = [sites[0], *(site for site in sites[1:] if site.is_peak and sites[0].is_peak)]
    kept = (site for site in sites if site.log_mass >= sites[0].log_mass + np.log(_LEAST_WEIGHT))
    return Mixture.of([Mixture.normal(site.log_mass, site.x, site.factor) for site in kept])


def _climb(x: np.ndarray, value: float, known: list[_Site]) -> Search[_Site | None]:
    """The peak, or the site of most mass on the way, as in a funnel. None if it is known."""
    factor, path = np.diag(0.1 * np.maximum(np.abs(x), 1)), []
    for _ in range(_MOST_STEPS):
        factor, gradient, is_resolved = yield from _curvature(x, value, factor)
        is_peak = bool(gradient @ gradient / 2 < _LEAST_GAIN)
        if is_peak and not is_resolved:
            factor, gradient, _ = yield from _curvature(x, value, factor)
        path.append(_Site(x, value, factor, is_peak))
        masses = [site.log_mass for site in path]
        if is_peak or len(path) - np.argmax(masses) > _PATIENCE:
            break
        ahead = x + _STEP_LENGTHS[:, None] * (factor @ gradient)
        values = yield ahead
        if not values.max() > value + _LEAST_GAIN / 10:
            path[-1] = path[-1]._replace(is_peak=bool(gradient @ gradient < len(x)))
            break
        x, value = ahead[values.argmax()], values.max()
        for site in known:
            if not (yield from _are_apart(x[None], np.array([value]), site)).all():
                return None
    # Near an inflection the normal is far too wide, so a peak may fall a little short of it.
    is_near_the_most = masses[-1] > max(masses) - 2 - len(x) ** 0.5
    return path[-1 if path[-1].is_peak and is_near_the_most else np.argmax(masses)]


def _curvature(x: np.ndarray, value: float, factor: np.ndarray) -> Search[tuple[Any, ...]]:
    """The factor that whitens the absolute Hessian, and the gradient in that space.

    Also whether the stencil was wide enough to resolve every direction.
    """
    size, axes = len(x), _STENCIL * factor.T
    # Far out, round-off calls for a wider stencil.
    unit = max(_STENCIL**2, 1e-9 * abs(value))
    sides, is_open = np.zeros((2, size)), np.ones(size, bool)
    for attempt in range(_MOST_RESCALINGS + 1):
        values = yield np.concatenate([x + axes[is_open], x - axes[is_open]])
        sides[:, is_open] = values.reshape(2, -1) - value
        bend, rise = np.abs(sides.sum(0)) / unit, np.abs(sides).max(0) / unit
        is_open = ~(bend < 30) | ((rise < 0.01) & (attempt < 2))
        if attempt == _MOST_RESCALINGS or not is_open.any():
            break
        axes[is_open] *= np.where(np.isfinite(bend), bend**-0.5, 0.2).clip(0.02, 10)[is_open, None]

    # An axis that ends at a wall has no known slope, and keeps its length.
    is_known = np.isfinite(sides).all(0)
    hessian = np.diag(np.where(is_known, -sides.sum(0), unit))
    i, j = np.tril_indices(size, -1)
    if size > 1:
        mixed = sides[0, i] + sides[0, j] - ((yield x + axes[i] + axes[j]) - value)
        hessian[i, j] = np.where(np.isfinite(mixed) & is_known[i] & is_known[j], mixed, 0.0)
    eigenvalues, vectors = np.linalg.eigh(hessian)
    root = vectors / np.sqrt(np.abs(eigenvalues).clip(unit / 1000))
    gradient = np.where(is_known, sides[0] - sides[1], 0.0) / 2 @ root
    return axes.T @ root, gradient, eigenvalues[0] > unit / 100


def _step_like(peak: _Site, x: np.ndarray, values: np.ndarray) -> Search[tuple[np.ndarray, ...]]:
    """One step from each point, with its own gradient and the Hessian of a peak."""
    delta, rows = 1e-3, np.arange(len(x))
    beside = yield (x[:, None] + delta * peak.factor.T).reshape(-1, x.shape[1])
    gradient = np.nan_to_num((beside.reshape(x.shape) - values[:, None]) / delta, neginf=0.0)
    distance = np.linalg.norm(np.linalg.solve(peak.factor, (x - peak.x).T), axis=0)
    gradient *= np.fmin(2 * distance / np.linalg.norm(gradient, axis=1), 1)[:, None]
    ahead = x + np.array([1, 0.2, 0.03])[:, None, None] * (gradient @ peak.factor.T)
    found = np.vstack([(yield np.concatenate(ahead)).reshape(3, -1), values])
    return np.vstack([ahead, x[None]])[found.argmax(0), rows], found.max(0)


def _are_apart(x: np.ndarray, values: np.ndarray, site: _Site) -> Search[np.ndarray]:
    """Whether the line from each point to a site passes through a valley."""
    is_far = np.linalg.norm(np.linalg.solve(site.factor, (x - site.x).T), axis=0) > 2
    if not is_far.any():
        return is_far
    line = x[is_far] + _ON_THE_WAY[:, None, None] * (site.x - x[is_far])
    between = (yield np.concatenate(line)).reshape(len(line), -1)
    profile = np.vstack([values[is_far], between, np.full(is_far.sum(), site.value)])
    rims = np.minimum(np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1])
    is_far[is_far] = (profile < rims - _VALLEY).any(0)
    return is_far
