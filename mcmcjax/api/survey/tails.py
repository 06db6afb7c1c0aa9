"""Mass that lies around the draws but far below their density: a wide component, or a power law."""

from typing import NamedTuple, Self

import numpy as np

from mcmcjax.adaptation.window import typical_drop
from mcmcjax.api.survey.peaks import Evaluate
from mcmcjax.core.arrays import log_sum
from mcmcjax.core.mixture import Mixture

_STRETCHES = np.geomspace(2, 256, 32)
_LEAST_DEEP_MASS = 5e-4  # an exponential tail has a third of this
_MOST_RUNGS, _POINTS, _ROUNDS = 8, 32, 3
_UNEXPLAINED = 2.0  # how far a log density lies above what is known of it


class Probe(NamedTuple):
    """The density at draws that are stretched away from the centre, at z = 0."""

    z: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray
    deep_mass: np.ndarray  # each point's estimate, relative to the mass that the draws cover

    @classmethod
    def of(cls, evaluate: Evaluate, z: np.ndarray, log_density: np.ndarray) -> Self:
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

    def ladder(self, bulk: Mixture) -> list[Mixture]:
        """Ever wider copies of the bulk, if the tail holds enough mass to need them."""
        if self.deep_mass.mean() < _LEAST_DEEP_MASS:
            return []
        widest = 2 * _STRETCHES[self.deep_mass > _LEAST_DEEP_MASS].max()
        count = min(np.ceil(np.log(widest) / np.log(1 + 2 / self.z.shape[1] ** 0.5)), _MOST_RUNGS)
        # The weights are those of a Cauchy tail, and only decide which rung a point belongs to.
        return [
            Mixture.normal(
                bulk.log_masses[0] - np.log(scale), bulk.means[0], scale * bulk.factors[0]
            )
            for scale in widest ** (np.arange(1, count + 1) / count)
        ]


def wide_component(
    evaluate: Evaluate,
    known: Mixture,
    points: tuple[np.ndarray, np.ndarray, np.ndarray],
    rng: np.random.Generator,
) -> Mixture | None:
    """A normal for the mass that some points hint at, with their log densities and gradients.

    It starts as the wider copy of a known component that would best explain one of them.
    """
    z, values, gradients = points
    size, nearest = z.shape[1], known.log_parts(z).argmax(-1)
    u = known.whitened(z)[np.arange(len(z)), nearest]
    pull = -np.vecdot(gradients, z - known.means[nearest])
    scales = np.sqrt(np.vecdot(u, u) / pull)
    log_masses = values + pull / 2 + size * np.log(scales) + known.log_determinants[nearest]
    is_wide = (scales > 1.3) & (values > known.log_density(z) + _UNEXPLAINED)
    best = np.argmax(log_masses := np.where(is_wide, log_masses, -np.inf))
    if not log_masses[best] > log_sum(known.log_masses, 0) - 7 - size / 2:
        return None

    origin, factor = known.means[nearest[best]], known.factors[nearest[best]]
    mean, scale = np.zeros(size), np.full(size, scales[best])
    for refits_left in reversed(range(_ROUNDS)):
        u = mean + scale * (normals := rng.standard_normal((_POINTS, size)))
        values, gradients = evaluate(z := origin + u @ factor.T)
        excess = values - known.log_density(z)
        if (is_new := excess > _UNEXPLAINED).sum() < _POINTS / 4:
            return None
        if refits_left:
            u, pulls = u[is_new], gradients[is_new] @ factor
            scale = np.sqrt(u.std(0) / pulls.std(0))
            mean = u.mean(0) + scale**2 * pulls.mean(0)
            if not np.isfinite([scale, mean]).all():
                return None
    # Importance sampling, of only the density that the known components leave unexplained.
    factor = factor * scale
    log_weights = values + np.log1p(-np.exp(-excess.clip(0))) + np.vecdot(normals, normals) / 2
    log_mass = log_sum(log_weights, 0) - np.log(_POINTS) + np.linalg.slogdet(factor)[1]
    return Mixture.normal(log_mass, origin + factor / scale @ mean, factor)
