"""A normalised density near some draws, which can be drawn from exactly."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
lazy from scipy.cluster import vq

from mcmcjax.adaptation.skew import LEVELS, fit_warp
from mcmcjax.core.arrays import Array, Scalar, cast_floats, evenly_spaced, log_sum
from mcmcjax.core.mixture import Mixture
from mcmcjax.core.preconditioner import Dense, Diagonal, Preconditioner
from mcmcjax.core.transform import Composed, Transform
from mcmcjax.kernels.jumps import ModeJumps
from mcmcjax.kernels.reparameterized import Reparameterized

_MOST_DENSE, _MOST_CLUSTERED = 1000, 100  # coordinates
_CLUSTERS = (2, 4, 8, 16)
_WIDE_SHARE = 0.2
_LEAST_POINTS = 20  # of a component
_MOST_POINTS_FOR_A_CHOICE = 6000


class Learned(NamedTuple):
    """What a warm-up found out about the target. The last two are in the space of the map's z."""

    transform: Composed
    modes: Mixture | None
    covariance: Preconditioner | None

    @classmethod
    def of(cls, kernel: Any) -> Self:
        kernel, transform = cast_floats(kernel, float), Composed()
        if isinstance(kernel, Reparameterized):
            kernel, transform = kernel.kernel, Composed((kernel.transform,))
        if isinstance(kernel, ModeJumps):
            return cls(transform, kernel.mixture, None)
        covariance = getattr(kernel, "covariance", None)
        return cls(transform, None, covariance if isinstance(covariance, Preconditioner) else None)


class Proposal(NamedTuple):
    """x = outer(partₖ(z)) with probability weightsₖ, for a standard normal z."""

    outer: Composed
    parts: list[Composed]
    weights: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, learned: Learned, rng: np.random.Generator) -> Self:
        """Of several forms, the one that best predicts the last of the points from the first."""
        z = np.asarray(learned.transform.inverse(x))
        some = evenly_spaced(z, _MOST_POINTS_FOR_A_CHOICE)
        fitted, held_out = np.split(some, [2 * len(some) // 3])
        best, highest = _Form(), -math.inf
        for form in _forms(fitted, learned, rng):
            with contextlib.suppress(np.linalg.LinAlgError):
                score = cls(Composed(), *form.fit(fitted)).log_density(held_out).mean()
                best, highest = (form, score) if score > highest else (best, highest)
        parts, weights = best.fit(z)
        # Wider copies reach into tails that the draws have visited too rarely, and weigh them.
        wider = Diagonal(np.array(1 + 2 / z.shape[1] ** 0.5))
        parts += [Composed((wider, part)) for part in parts]
        return cls(
            learned.transform, parts, np.outer([1 - _WIDE_SHARE, _WIDE_SHARE], weights).ravel()
        )

    def draw(self, rng: np.random.Generator, count: int, dimension: int) -> np.ndarray:
        z = rng.standard_normal((count, dimension))
        labels = rng.choice(len(self.parts), count, p=self.weights)
        for label, part in enumerate(self.parts):
            z[labels == label] = part.forward(z[labels == label])
        return np.asarray(self.outer.forward(z))

    def log_density(self, x: np.ndarray) -> np.ndarray:
        y, terms = self.outer.inverse(x), []
        for weight, part in zip(self.weights, self.parts, strict=True):
            z = part.inverse(y)
            terms.append(math.log(weight) - np.vecdot(z, z) / 2 - part.log_jacobian(z))
        constant = x.shape[1] * math.log(2 * math.pi) / 2
        return np.asarray(log_sum(np.array(terms), 0) - self.outer.log_jacobian(y) - constant)


class _Form(NamedTuple):
    """How to fit points: in which clusters, and through what."""

    clusters: Mixture | None = None
    frame: Transform = Composed()  # in which correlations shrink towards zero
    shrinks: bool = True
    warps: bool = False

    def fit(self, z: np.ndarray) -> tuple[list[Composed], np.ndarray]:
        if self.clusters is None:
            return [self._part(z, self.frame)], np.ones(1)
        labels = self.clusters.log_parts(z).argmax(-1)
        counts = np.bincount(labels)
        kept = np.flatnonzero(counts >= min(_LEAST_POINTS, int(counts.max())))
        parts = [self._part(z[labels == k], Dense(self.clusters.factors[k])) for k in kept]
        return parts, counts[kept] / counts[kept].sum()

    def _part(self, points: np.ndarray, frame: Transform) -> Composed:
        y, size, layers = np.asarray(frame.inverse(points)), points.shape[1], [frame]
        if self.warps:
            layers.insert(0, fit_warp(np.quantile(y, LEVELS, axis=0), np.arange(size)))
            y = np.asarray(layers[0].inverse(y))
        layers.insert(0, _Standardised(y.mean(0), y.std(0)))
        if size <= _MOST_DENSE:
            correlation = _correlation(np.asarray(layers[0].inverse(y)), self.shrinks)
            layers.insert(0, Dense(np.linalg.cholesky(correlation)))
        return Composed(tuple(layers))


class _Standardised(Transform):
    mean: Array
    sd: Array

    def push(self, z: Array) -> tuple[Array, Scalar]:
        return self.mean + self.sd * z, np.log(self.sd).sum()

    def inverse(self, x: Array) -> Array:
        return (x - self.mean) / self.sd


def _forms(z: np.ndarray, learned: Learned, rng: np.random.Generator) -> Iterator[_Form]:
    for warps in False, True:
        yield _Form(warps=warps)
        if z.shape[1] <= _MOST_DENSE:
            yield _Form(shrinks=False, warps=warps)
        if learned.covariance:
            yield _Form(frame=learned.covariance, warps=warps)
        if learned.modes:
            yield _Form(learned.modes, warps=warps)
    # Clusters follow a curved ridge or a ring, and the modes that tempering crosses.
    sd = z.std(0)
    if z.shape[1] > _MOST_CLUSTERED or not (sd > 0).all():
        return
    for count in (count for count in _CLUSTERS if len(z) >= 4 * _LEAST_POINTS * count):
        means = vq.kmeans(z / sd, count, iter=1, thresh=1e-3, rng=rng)[0] * sd
        yield _Form(Mixture.of([Mixture.normal(0.0, mean, np.diag(sd)) for mean in means]))


def _correlation(standardised: np.ndarray, shrinks: bool) -> np.ndarray:
    """It shrinks by the share of its entries on which the two halves of the points disagree."""
    first, second = (half.T @ half / len(half) for half in np.array_split(standardised, 2))
    identity, whole = np.eye(len(first)), (first + second) / 2
    if not shrinks or len(whole) == 1:
        return whole
    agreed, total = (((1 - identity) * each).sum() for each in (first * second, whole**2))
    trust = np.clip(agreed / total, 0, 1 - 1 / len(standardised))
    return trust * whole + (1 - trust) * identity
