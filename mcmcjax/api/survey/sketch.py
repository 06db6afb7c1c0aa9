"""The regions that hold a target's mass, from its draws and from the points on record.

All is in the space that the tuned kernel whitens, where the draws are roughly a standard normal.
"""

import numpy as np

from mcmcjax.api.survey.peaks import Evaluate, Peaks, climb, laplace, separations
from mcmcjax.api.survey.tails import Probe, wide_component
from mcmcjax.core.arrays import evenly_spaced, take
from mcmcjax.core.mixture import Mixture
from mcmcjax.engine.landmarks import NEGLIGIBLE, Landmarks, log_mass_bound

MOST_COMPONENTS = 32
_LEAST_WEIGHT = 1e-3
# Two unit normals are this far apart at 2.4 sd, where their mixture has just two peaks.
_LEAST_SEPARATION = 0.7
_MOST_CLIMBERS, _RESTARTS = 24, 48


def sketch(
    evaluate: Evaluate,
    draws: Landmarks,
    seen: Landmarks,
    is_thorough: bool,
    rng: np.random.Generator,
) -> Mixture | None:
    """Components for every region that has mass or chains, or None if one normal will do.

    Unless it `is_thorough`, the draws themselves are taken to lie in one mode.
    """
    size, squares = draws.x.shape[1], np.vecdot(draws.x, draws.x)
    heights = draws.log_density + squares / 2
    bulk = Mixture.normal(np.median(heights), np.zeros(size), np.eye(size))
    margin = 2 + 4 * np.median(np.abs(heights - bulk.log_masses))

    def surprise(z: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        return log_density - bulk.log_density(z)

    points = seen.plus(draws)
    usual = np.median(log_mass_bound(draws.log_density, squares, size))
    bounds = log_mass_bound(points.log_density, np.vecdot(points.x, points.x), size)
    odd = take(points, (bounds > usual - NEGLIGIBLE) & (surprise(*points) > margin))
    peaks = climb(evaluate, _diverse(odd), lambda *at: surprise(*at) < margin / 2)

    known = bulk
    if is_thorough or peaks.is_reached.any():
        own = climb(evaluate, _diverse(draws), lambda z, _: np.zeros(len(z), bool))
        modes = _modes(evaluate, [], Peaks(*map(np.concatenate, zip(peaks, own, strict=True))))
        # Where three modes were found, there may be more, as when labels can be swapped.
        while len(_significant(modes)) > 2 and len(modes) <= MOST_COMPONENTS:
            count, modes = len(_significant(modes)), _restarted(evaluate, modes, rng)
            if len(_significant(modes)) == count:
                break
        known = _with_bulk(modes, bulk, draws)

    probe = Probe.of(evaluate, *draws)
    hints = _diverse(take(points, surprise(*points) > margin) if known is bulk else points)[:8]
    evaluated = zip((hints, *evaluate(hints)), probe[:3], strict=True)
    parts = [take(known, slice(k, k + 1)) for k in range(len(known.means))]
    wide = wide_component(evaluate, known, tuple(map(np.concatenate, evaluated)), rng)  # type: ignore[arg-type]
    if wide is not None and separations(known, wide).min() > _LEAST_SEPARATION:
        parts.append(wide)
    mixture = Mixture.of(parts)
    is_occupied = np.bincount(mixture.log_parts(draws.x).argmax(-1), minlength=len(parts)) > 0
    mixture = take(mixture, (mixture.weights > _LEAST_WEIGHT) | is_occupied)
    if len(mixture.means) > 1 and (wide is None or len(known.means) > 1):
        return mixture
    # A power law has no one width, so a normal that is fitted to it needs the ladder too.
    parts = [mixture if len(mixture.means) > 1 else bulk, *probe.ladder(bulk)]
    return mixture if len((mixture := Mixture.of(parts)).means) > 1 else None


def _diverse(points: Landmarks) -> np.ndarray:
    """The highest point, and then each that is furthest from those before it."""
    if len(points.x) <= _MOST_CLIMBERS:
        return points.x
    chosen, distances = [int(points.log_density.argmax())], np.full(len(points.x), np.inf)
    while len(chosen) < _MOST_CLIMBERS * 2 // 3:
        distances = np.minimum(distances, ((points.x - points.x[chosen[-1]]) ** 2).sum(-1))
        chosen.append(int(distances.argmax()))
    return np.concatenate([points.x[chosen], evenly_spaced(points.x, _MOST_CLIMBERS // 3)])


def _modes(evaluate: Evaluate, modes: list[Mixture], peaks: Peaks) -> list[Mixture]:
    """The modes, and one more for each peak that none of them accounts for."""
    modes, failed = list(modes), []
    for z, log_density, scale, is_reached in _highest_first(peaks):
        if not is_reached or len(modes) > MOST_COMPONENTS:
            continue
        is_known = any(
            (mode.whitened(z) ** 2).sum() < 1 and abs(mode.log_density(z) - log_density) < 1
            for mode in modes
        )
        if (
            is_known
            or any(np.linalg.norm(z - other) < scale for other in failed)
            or len(failed) > 2
        ):
            continue
        if (mode := laplace(evaluate, z, scale)) is None:
            failed.append(z)
        elif not modes or separations(Mixture.of(modes), mode).min() > _LEAST_SEPARATION:
            modes.append(mode)
    return modes


def _highest_first(peaks: Peaks) -> list[Peaks]:
    return [take(peaks, index) for index in np.argsort(-peaks.log_density)]


def _significant(modes: list[Mixture]) -> list[Mixture]:
    weights = Mixture.of(modes).weights if modes else []
    return [mode for mode, weight in zip(modes, weights, strict=True) if weight > _LEAST_WEIGHT]


def _restarted(evaluate: Evaluate, modes: list[Mixture], rng: np.random.Generator) -> list[Mixture]:
    """The modes after more climbs, from a normal that covers those which are known."""
    means = Mixture.of(_significant(modes)).means
    mixing = rng.standard_normal((_RESTARTS, len(means))) * 1.5 / len(means) ** 0.5
    starts = means.mean(0) + mixing @ (means - means.mean(0))
    return _modes(evaluate, modes, climb(evaluate, starts, lambda z, _: np.zeros(len(z), bool)))


def _with_bulk(modes: list[Mixture], bulk: Mixture, draws: Landmarks) -> Mixture:
    """The modes, with the draws' own normal in place of one like it, or beside any unlike it."""
    if not modes:
        return bulk
    mixture = Mixture.of(modes)
    excess = draws.log_density - mixture.log_density(draws.x)
    if np.median(excess) < 2 + draws.x.shape[1] / 4:
        return mixture if len(modes) > 1 else bulk
    others = take(mixture, separations(mixture, bulk) > _LEAST_SEPARATION)
    return Mixture.of([bulk, others]) if len(others.means) else bulk
