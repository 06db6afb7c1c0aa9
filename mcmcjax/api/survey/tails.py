"""Mass that lies around the draws but far below their density: a wide component, or a power law."""

from typing import NamedTuple, Self

import numpy as np

from mcmcjax.adaptation.window import typical_drop
from mcmcjax.api.survey.peaks import LEAST_SEPARATION, Evaluate, laplace, separations
from mcmcjax.core.arrays import log_sum
from mcmcjax.core.mixture import Mixture
from mcmcjax.engine.landmarks import Landmarks

_STRETCHES = np.geomspace(2, 256, 32)
_LEAST_DEEP_MASS = 5e-4  # an exponential tail has a third of this
_LEAST_WIDTH = 1.4  # a normal fitted in a skewed tail is narrower, and chains reach it unaided
_MOST_RUNGS, _MOST_FAILURES, _POINTS = 8, 3, 32
UNEXPLAINED = 2.0  # how far a log density lies above what is known of it


class Probe(NamedTuple):
    """The density at draws that are stretched away from the centre, at z = 0."""

    z: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray
    deep_mass: np.ndarray  # each point's estimate, relative to the mass that the draws cover

    @classmethod
    def of(cls, evaluate: Evaluate, draws: Landmarks) -> Self:
        z, log_density = map(np.asarray, draws)
        # A draw near the centre would give a far noisier estimate.
        outer = np.resize(np.sort(np.argsort(np.vecdot(z, z))[len(z) // 2 :]), len(_STRETCHES))
        stretched = _STRETCHES[:, None] * z[outer]
        values, gradients = evaluate(stretched)
        usual = np.median(log_density)
        drop = max(typical_drop(z.shape[1]), 9 * np.median(np.abs(log_density - usual)))
        ratios = np.exp(
            np.minimum(z.shape[1] * np.log(_STRETCHES) + values - log_density[outer], 10)
        )
        return cls(stretched, values, gradients, np.where(values < usual - drop, ratios, 0.0))

    def ladder(self, bulk: Mixture, known: Mixture) -> list[Mixture]:
        """Ever wider copies of the bulk, if enough of the deep mass is still unexplained."""
        deep_mass = self.deep_mass * (self.log_density > known.log_density(self.z) + UNEXPLAINED)
        if deep_mass.mean() < _LEAST_DEEP_MASS:
            return []
        widest = 2 * _STRETCHES[deep_mass > _LEAST_DEEP_MASS].max()
        count = min(np.ceil(np.log(widest) / np.log(1 + 2 / self.z.shape[1] ** 0.5)), _MOST_RUNGS)
        # The weights are those of a Cauchy tail, and only decide which rung a point belongs to.
        return [
            Mixture.normal(
                bulk.log_masses[0] - np.log(scale), bulk.means[0], scale * bulk.factors[0]
            )
            for scale in widest ** (np.arange(1, count + 1) / count)
        ]


def wide_components(
    evaluate: Evaluate,
    known: Mixture,
    points: tuple[np.ndarray, ...],
    rng: np.random.Generator,
) -> list[Mixture]:
    """Normals for mass with no peak of its own, from points with their log densities and gradients.

    Each is fitted at the unexplained point that would stand for the most mass.
    """
    z, values, gradients = points
    found: list[Mixture] = []
    is_open, failures = np.isfinite(values), 0
    while is_open.any() and failures < _MOST_FAILURES and len(found) < _MOST_RUNGS:
        # As if each point lay in a scaled copy of the component that is nearest to it.
        nearest = known.log_parts(z).argmax(-1)
        u = known.whitened(z)[np.arange(len(z)), nearest]
        pull = -np.vecdot(gradients, z - known.means[nearest])
        log_scales = np.log(np.vecdot(u, u) / pull) / 2
        log_volumes = z.shape[1] * log_scales + known.log_determinants[nearest]
        is_open &= values > known.log_density(z) + UNEXPLAINED
        is_unlike = z.shape[1] * np.log(np.cosh(log_scales)) / 2 > LEAST_SEPARATION / 2
        least = known.log_determinants.min() + z.shape[1] * np.log(_LEAST_WIDTH)
        is_wide = is_unlike & (log_volumes > least)
        log_masses = np.where(is_open & is_wide, values + pull / 2 + log_volumes, -np.inf)
        best = log_masses.argmax()
        if not log_masses[best] > log_sum(known.log_masses, 0) - 7 - z.shape[1] / 2:
            break
        is_open[best] = False
        fitted = laplace(evaluate, z[best], np.exp(log_volumes[best] / z.shape[1]))
        if (
            fitted
            and fitted.log_determinants[0] > least
            and separations(known, fitted).min() > LEAST_SEPARATION
        ):
            fitted = _weighed(evaluate, known, fitted, rng)
            # A fit that holds far less mass than it claims is of no real region.
            if fitted.log_density(z[best]) > values[best] - 2 * UNEXPLAINED:
                found.append(fitted)
                known = Mixture.of([known, fitted])
                continue
        failures += 1
    return found


def _weighed(
    evaluate: Evaluate, known: Mixture, normal: Mixture, rng: np.random.Generator
) -> Mixture:
    """The normal with no more mass than `known` leaves unexplained, by importance sampling."""
    z = normal.means + rng.standard_normal((_POINTS, normal.means.shape[1])) @ normal.factors[0].T
    values, _ = evaluate(z)
    unexplained = values + np.log1p(-np.exp(np.fmin(known.log_density(z) - values, 0)))
    log_ratio = log_sum(unexplained - normal.log_density(z), 0) - np.log(_POINTS)
    return normal._replace(log_masses=normal.log_masses + min(log_ratio, 0))
