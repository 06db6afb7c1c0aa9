"""The regions that hold a target's mass, from its draws and from the points on record.

All is in the space that the tuned kernel whitens, where the draws are roughly a standard normal.
"""

import numpy as np

from mcmcjax.api.survey.peaks import LEAST_SEPARATION, Evaluate, Peaks, climb, laplace, separations
from mcmcjax.api.survey.tails import Probe, wide_components
from mcmcjax.core.arrays import evenly_spaced, take
from mcmcjax.core.mixture import Mixture
from mcmcjax.engine.landmarks import NEGLIGIBLE, Landmarks, log_mass_bound

MOST_COMPONENTS = 32
_LEAST_WEIGHT = 1e-3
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

    def is_explained(z: np.ndarray, log_density: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        is_gentle = np.vecdot(gradient, gradient) < 9 * (np.vecdot(z, z) + size)
        return is_gentle & (log_density - bulk.log_density(z) < margin / 2)

    points = seen.plus(draws)
    has_diverged = np.isnan(points.log_density)
    points.log_density[has_diverged] = evaluate(points.x[has_diverged])[0]
    usual = np.median(log_mass_bound(draws.log_density, squares, size))
    bounds = log_mass_bound(points.log_density, np.vecdot(points.x, points.x), size)
    is_odd = has_diverged | (points.log_density - bulk.log_density(points.x) > margin)
    odd = take(points, is_odd & (bounds > usual - NEGLIGIBLE))
    peaks = climb(evaluate, _diverse(odd), is_explained)

    modes: list[Mixture] = []
    if is_thorough or peaks.is_reached.any():
        own = climb(evaluate, _diverse(draws))
        modes = _modes(evaluate, [], Peaks(*map(np.concatenate, zip(peaks, own, strict=True))))
        # Where three modes were found, there may be more, as when labels can be swapped.
        while len(_significant(modes)) > 2 and len(modes) <= MOST_COMPONENTS:
            count, modes = len(_significant(modes)), _restarted(evaluate, modes, rng)
            if len(_significant(modes)) == count:
                break

    probe, parts = Probe.of(evaluate, *draws), modes or [bulk]
    hints = np.concatenate([_diverse(odd), _diverse(draws)[: _MOST_CLIMBERS * bool(modes)]])
    evaluated = zip((hints, *evaluate(hints)), probe[:3], strict=True)
    parts += wide_components(
        evaluate, Mixture.of(parts), tuple(map(np.concatenate, evaluated)), rng
    )
    mixture = _with_bulk(Mixture.of(parts), bulk, draws)
    is_occupied = np.isin(np.arange(len(mixture.means)), mixture.log_parts(draws.x).argmax(-1))
    mixture = take(mixture, (mixture.weights > _LEAST_WEIGHT) | is_occupied)
    mixture = Mixture.of(
        [mixture if len(mixture.means) > 1 else bulk, *probe.ladder(bulk, mixture)]
    )
    return mixture if len(mixture.means) > 1 else None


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
        if (mode := laplace(evaluate, z, scale)) is None or (mode.whitened(z) ** 2).sum() > 4:
            failed.append(z)
        elif not modes or separations(Mixture.of(modes), mode).min() > LEAST_SEPARATION:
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
    return _modes(evaluate, modes, climb(evaluate, starts))


def _with_bulk(mixture: Mixture, bulk: Mixture, draws: Landmarks) -> Mixture:
    """If most draws lie in no component, their own normal beside those that are unlike it."""
    excess = draws.log_density - mixture.log_density(draws.x)
    if np.median(excess) < 2 + draws.x.shape[1] / 4:
        return mixture
    return Mixture.of([bulk, take(mixture, separations(mixture, bulk) > LEAST_SEPARATION)])
