"""The one peak of each member, found by climbing from all its starts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.api.batch.programs import Programs
from mcmcjax.api.survey.peaks import Peaks, climb
from mcmcjax.core.arrays import select

# Differences this far apart, in units of the last fit, give the curvature. The first has no unit.
_DIFFERENCES = (1e-4, 0.5)
_SAME_PEAK = 1.0  # sd


class Normals(NamedTuple):
    """For each member, x = centre + factor·z. Points have axes (member, point, coordinate)."""

    centres: np.ndarray
    factors: np.ndarray

    def forward(self, z: np.ndarray) -> np.ndarray:
        return np.asarray(self.centres[:, None] + z @ self.factors.mT)

    def inverse(self, x: np.ndarray) -> np.ndarray:
        # Rows of equal length keep the inverse accurate whatever the parameters' units.
        scale = np.abs(self.factors).max(-1, keepdims=True)
        inverses = np.linalg.inv(self.factors / scale)
        return np.asarray((x - self.centres[:, None]) / scale.mT @ inverses.mT)

    def times(self, roots: np.ndarray) -> Self:
        """With a further map of z, for the members where that is finite."""
        factors = self.factors @ roots
        is_usable = np.isfinite(np.linalg.slogdet(factors)[1])[:, None, None]
        return self._replace(factors=np.where(is_usable, factors, self.factors))


def power(matrices: np.ndarray, exponent: float, least: float) -> np.ndarray:
    """A power of symmetric matrices, with the sizes of their eigenvalues, and `least` at least."""
    values, vectors = np.linalg.eigh(np.nan_to_num(matrices, posinf=0.0, neginf=0.0))
    return np.asarray(vectors * np.maximum(abs(values), least)[:, None] ** exponent @ vectors.mT)


def find_peaks(programs: Programs, starts: np.ndarray) -> tuple[Normals, np.ndarray]:
    """The normal at each member's highest peak, and whether all its usable starts led there."""
    count, _, size = starts.shape
    members = np.arange(count)
    normals = Normals(np.zeros((count, size)), np.tile(np.eye(size), (count, 1, 1)))
    x, is_single = starts, np.zeros(count, bool)
    # The second climb is whitened, and finishes what the first could not.
    for _ in range(2):
        is_open = np.broadcast_to(~is_single[:, None], x.shape[:2])
        peaks = climbed(programs, normals, normals.inverse(x), is_open)
        x, is_usable = normals.forward(peaks.z), np.isfinite(peaks.log_density)
        highest = normals._replace(centres=x[members, peaks.log_density.argmax(1)])
        normals = select(is_single, normals, _laplace(programs, highest, members[~is_single]))
        is_near = np.linalg.norm(normals.inverse(x), axis=-1) < _SAME_PEAK
        is_single |= is_usable.any(1) & ((peaks.is_reached & is_near) | ~is_usable).all(1)
    return normals, is_single


def climbed(
    programs: Programs,
    normals: Normals,
    z: np.ndarray,
    is_open: np.ndarray,
    gives_up: Callable[..., np.ndarray] | None = None,
) -> Peaks:
    """`climb` from the open ones of some whitened points (member, point, coordinate)."""
    owners = np.nonzero(is_open)[0]
    peaks = Peaks(z.copy(), np.full(is_open.shape, -np.inf), np.ones(is_open.shape), ~is_open)

    # Each point carries its member in a last coordinate, which has no slope and so never moves.
    def evaluate(points: Any) -> tuple[np.ndarray, np.ndarray]:
        own = points[:, -1].astype(int)
        factors = normals.factors[own]
        x = normals.centres[own] + np.matvec(factors, points[:, :-1])
        values, gradients = programs.slopes(own, x)
        return values, np.column_stack([np.vecmat(gradients, factors), np.zeros(len(x))])

    def stops(points: np.ndarray, values: np.ndarray, gradients: np.ndarray) -> np.ndarray | bool:
        return gives_up is not None and gives_up(points[:, :-1], values, gradients[:, :-1])

    if len(owners):
        found = climb(evaluate, np.column_stack([z[is_open], owners]), stops)
        for whole, part in zip(peaks, found._replace(z=found.z[:, :-1]), strict=True):
            whole[is_open] = part
    return peaks


def _laplace(programs: Programs, normals: Normals, members: np.ndarray) -> Normals:
    """With the curvature at the centres of some members."""
    count, size = normals.centres.shape
    for width in _DIFFERENCES:
        steps = width * np.concatenate([np.eye(size), -np.eye(size)])
        gradients = np.zeros((count, 2 * size, size))
        gradients[members] = programs.points(members, normals.forward(steps)[members]).gradient
        curvature = (gradients[:, size:] - gradients[:, :size]) @ normals.factors / (2 * width)
        normals = normals.times(power((curvature + curvature.mT) / 2, -0.5, width**2 / 25))
    return normals
