"""The regions that hold a target's mass, from its draws and from the points on record.

All is in a whitened space, where the draws or their heaviest component are near a standard normal.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from mcmcjax.api.survey.peaks import LEAST_SEPARATION, Evaluate, Peaks, climb, laplace, separations
from mcmcjax.api.survey.tails import UNEXPLAINED, Probe, wide_components
from mcmcjax.core.arrays import take
from mcmcjax.core.mixture import Mixture
from mcmcjax.engine.landmarks import NEGLIGIBLE, Landmarks, has_odd_slope, log_mass_bound

type Relabel = Callable[[np.ndarray], np.ndarray]  # points, with pairs of labels swapped

MOST_COMPONENTS = 32
_LEAST_WEIGHT, _LEAST_SPIKE = 1e-3, 0.05
_INNER = 4
_FLAT_TOP = 3  # sd, within which two peaks of one height count as one
_MOST_CLIMBERS, _MOST_HINTS, _RESTARTS, _MOST_ROUNDS = 16, 48, 24, 10


class Sketch(NamedTuple):
    """A mixture. Its last components may be the `rungs` of a tail, whose weights are guesses."""

    mixture: Mixture
    rungs: int = 0

    @classmethod
    def of(
        cls,
        evaluate: Evaluate,
        relabel: Relabel,
        draws: Landmarks,
        seen: Landmarks,
        earlier: Self | None,
        depth: int,
        rng: np.random.Generator,
    ) -> Self | None:
        """Components for each region that has mass or chains. None if there is no new one.

        At a `depth` of 0 it climbs from the points that one normal for all draws does not explain,
        at 1 it probes the tails too, and at 2 it doubts that one normal.
        """
        size, squares = draws.x.shape[1], np.vecdot(draws.x, draws.x)
        heights = draws.log_density + squares / 2
        bulk = Mixture.normal(np.median(heights), np.zeros(size), np.eye(size))
        known = earlier.mixture if earlier else bulk
        margin = UNEXPLAINED + min(4 * np.median(np.abs(heights - bulk.log_masses)), 2 * size**0.5)

        points = seen.plus(draws)
        if depth and not earlier:
            # In many dimensions, no draw comes near a narrow component at the centre of a wide one.
            points = points.plus(
                Landmarks(
                    draws.x[:_INNER] * np.linspace(0, 0.5, _INNER)[:, None], np.full(_INNER, np.nan)
                )
            )
        is_marked = np.isnan(points.log_density)
        points.log_density[is_marked] = evaluate(points.x[is_marked])[0]
        usual = np.median(log_mass_bound(draws.log_density, squares, size))
        matters = (
            log_mass_bound(points.log_density, np.vecdot(points.x, points.x), size)
            > usual - NEGLIGIBLE
        )
        is_marked[len(seen.x) :] = False
        odd = take(points, matters & (is_marked | (_excess(points, known) > margin)))
        peaks = _climb(evaluate, odd, known, margin / 2)
        if not (depth or peaks.is_reached.any()):
            return None

        parts = [known]
        if not earlier and (depth > 1 or peaks.is_reached.any()):
            own = _modes(evaluate, [], climb(evaluate, _diverse(draws)))
            parts = _modes(evaluate, own, peaks)
            if own and _is_ridge(Mixture.of(parts), len(own), bulk, draws):
                # Or else the peak is a spike, inside a wide component that holds the draws.
                widened = _explaining(evaluate, parts, draws, None, rng, None)
                has_mass = depth > 1 or widened.weights[: len(own)].max() > _LEAST_SPIKE / 5
                parts = parts if has_mass and _explains_most(widened, draws) else []
            odd, parts = (take(points, matters), parts) if parts else (odd, [bulk])
        elif earlier:
            parts = _modes(evaluate, parts, peaks)
        probe = None if earlier else Probe.of(evaluate, draws)
        mixture = _explaining(
            evaluate, parts, odd, probe, rng, None if parts[0] is bulk else relabel
        )

        is_wider = len(mixture.means) > 1 or (probe and probe.ladder(bulk, mixture))
        if parts[0] is bulk and depth < 2 and is_wider:
            return cls.of(evaluate, relabel, draws, seen, earlier, 2, rng)
        mixture = mixture if earlier else _with_bulk(mixture, bulk, draws)
        is_kept = (mixture.weights > _LEAST_WEIGHT) | _holds_chains(mixture, draws)
        if earlier:
            new = take(mixture, is_kept & (np.arange(len(is_kept)) >= len(known.means)))
            return cls(Mixture.of([new, known]), earlier.rungs) if len(new.means) else None
        mixture = take(mixture, is_kept)
        rungs = probe.ladder(bulk, mixture) if probe else []
        mixture = Mixture.of([mixture if len(mixture.means) > 1 else bulk, *rungs])
        return cls(mixture, len(rungs)) if len(mixture.means) > 1 else None


def _explaining(
    evaluate: Evaluate,
    parts: list[Mixture],
    points: Landmarks,
    probe: Probe | None,
    rng: np.random.Generator,
    relabel: Relabel | None,
) -> Mixture:
    """The parts, with more components while those explain more of the points.

    Without `relabel` it looks for wide ones only.
    """
    for _ in range(_MOST_ROUNDS):
        count, known = len(parts), Mixture.of(parts)
        left = take(points, _excess(points, known) > UNEXPLAINED)
        if relabel:
            parts = _modes(evaluate, parts, _climb(evaluate, left, known, UNEXPLAINED / 2))
        if len(parts) == count:
            z = _diverse(left, _MOST_HINTS)
            hints = tuple(
                map(
                    np.concatenate,
                    zip((z, *evaluate(z)), *[probe[:3]] if probe else [], strict=True),
                )
            )
            parts = parts + wide_components(evaluate, known, hints, rng)
        # Where two modes were found, there may be more.
        if len(parts) == count and relabel and (known.weights > _LEAST_WEIGHT).sum() > 1:
            restarts = _restarts(known, relabel, rng)
            parts = _modes(
                evaluate, parts, climb(evaluate, restarts, functools.partial(_is_at_a_mean, known))
            )
        if len(parts) == count or len(parts) > MOST_COMPONENTS:
            break
    return Mixture.of(parts)


def _excess(points: Landmarks, known: Mixture) -> np.ndarray:
    return np.asarray(points.log_density - known.log_density(points.x))


def _climb(evaluate: Evaluate, points: Landmarks, known: Mixture, margin: float) -> Peaks:
    """Climb from some of the points, each until `known` explains its height and its slope."""

    def is_explained(z: np.ndarray, log_density: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        nearest = known.log_parts(z).argmax(-1)
        u = known.whitened(z)[np.arange(len(z)), nearest]
        is_odd = has_odd_slope(u, np.vecmat(gradient, known.factors[nearest]))
        return ~is_odd & (log_density - known.log_density(z) < margin)

    return climb(evaluate, _diverse(points), is_explained)


def _diverse(points: Landmarks, most: int = _MOST_CLIMBERS) -> np.ndarray:
    """Points from the highest to the lowest, and as many that lie furthest from those."""
    if len(points.x) <= most:
        return np.asarray(points.x)
    ranks = np.arange(most // 2) * len(points.x) // (most // 2)
    chosen, distances = (
        np.argsort(-points.log_density)[ranks].tolist(),
        np.full(len(points.x), np.inf),
    )
    for done in range(most - 1):
        distances = np.minimum(distances, ((points.x - points.x[chosen[done]]) ** 2).sum(-1))
        if done == len(chosen) - 1:
            chosen.append(distances.argmax())
    return np.asarray(points.x[chosen])


def _modes(evaluate: Evaluate, known: list[Mixture], peaks: Peaks) -> list[Mixture]:
    """The known components, and one more for each peak that none of them accounts for."""
    known, failures = list(known), 0
    tried: list[np.ndarray] = []
    for index in np.argsort(-peaks.log_density):
        z, log_density, scale, is_reached = take(peaks, index)
        if not is_reached or any(np.linalg.norm(z - other) < scale for other in tried):
            continue
        if known:
            mixture = Mixture.of(known)
            is_near = (mixture.whitened(z) ** 2).sum(-1) < _FLAT_TOP**2
            heights = mixture.log_masses - mixture.log_determinants
            if (is_near & (np.abs(heights - log_density) < 1)).any():
                continue
        tried.append(z)
        if (mode := laplace(evaluate, z, float(scale))) is None or (
            mode.whitened(z) ** 2
        ).sum() > 4:
            failures += 1
        elif not known or separations(mixture, mode).min() > LEAST_SEPARATION:
            known.append(mode)
        if failures > 2 or len(known) > MOST_COMPONENTS:
            break
    return known


def _restarts(known: Mixture, relabel: Relabel, rng: np.random.Generator) -> np.ndarray:
    """Points between and beyond the means that have mass, and those means relabelled."""
    means = np.asarray(known.means[known.weights > _LEAST_WEIGHT])
    mixing = rng.standard_normal((_RESTARTS, len(means))) * 1.5 / len(means) ** 0.5
    between = means.mean(0) + mixing @ (means - means.mean(0))
    # A periodic density repeats the step from a mode's nearest neighbour.
    gaps = np.linalg.norm(means[:, None] - means, axis=-1) + np.diag(np.full(len(means), np.inf))
    points = np.concatenate([between, 2 * means - means[gaps.argmin(1)], relabel(means)])
    return points[~_is_at_a_mean(known, points)]


def _is_at_a_mean(known: Mixture, z: np.ndarray, *_: np.ndarray) -> np.ndarray:
    return np.asarray((known.whitened(z) ** 2).sum(-1).min(-1) < 1)


def _holds_chains(mixture: Mixture, draws: Landmarks) -> np.ndarray:
    """Which components some of the draws lie in, at the density that they predict."""
    is_inside = np.abs(_excess(draws, mixture)) < UNEXPLAINED + draws.x.shape[1] ** 0.5 / 2
    nearest = mixture.log_parts(draws.x).argmax(-1)
    return np.bincount(nearest[is_inside], minlength=len(mixture.means)) > 2


def _with_bulk(mixture: Mixture, bulk: Mixture, draws: Landmarks) -> Mixture:
    """If most draws lie in no component, their own normal beside those that are unlike it."""
    if _explains_most(mixture, draws):
        return mixture
    return Mixture.of([bulk, take(mixture, separations(mixture, bulk) > LEAST_SEPARATION)])


def _is_ridge(modes: Mixture, own: int, bulk: Mixture, draws: Landmarks) -> bool:
    """Whether the draws lie far below their `own` peaks, as in a funnel, with no like one apart."""
    is_light = modes.log_masses.max() < bulk.log_masses[0] + np.log(_LEAST_SPIKE)
    is_apart = np.vecdot(modes.means, modes.means) > 2 * np.vecdot(draws.x, draws.x).max()
    is_alone = (modes.weights * is_apart)[own:].sum() < modes.weights[:own].max() / 2
    return bool(is_light and is_alone and not _explains_most(modes, draws))


def _explains_most(mixture: Mixture, draws: Landmarks) -> bool:
    return bool(np.median(_excess(draws, mixture)) < UNEXPLAINED + draws.x.shape[1] / 4)
