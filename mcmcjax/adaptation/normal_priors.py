"""The map for effects with normal priors, from Hessians. It is exact if the likelihood is normal.

Each prior is exp(−c²|r|²/2), where r is linear in the other coordinates and log c in the scale. So
r may be effects less their mean, or the steps of a random walk. The map draws each prior's r given
those before it, in the basis in which the data's precision is diagonal, and then all the rest.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from mcmcjax.adaptation.scales import Gradients, Group
from mcmcjax.core.transform import Composed, Transform
from mcmcjax.core.triangular import Affine, Effects, Scaled

MOST_COORDINATES = 500  # the map is dense
_SHIFTS = np.array([[5.0, 6.0], [-5.0, -6.0]])  # of a log scale, far enough for a prior to rule
_LEAST_SD, _MOST_SCALES, _POINTS = 0.03, 12, 128
_TOLERANCE = 0.05


class _Candidate(NamedTuple):
    scale: int
    exponent: float
    scaled: np.ndarray  # the standard normals that the scale multiplies, if it is non-centred


class _Prior(NamedTuple):
    """r = matrix·u − offset, where u is in sd from the mean, and c = 1 at the scale's mean."""

    candidate: _Candidate
    matrix: np.ndarray
    offset: np.ndarray


class _Frame(NamedTuple):
    """The density with every group centred, in sd from the mean."""

    gradients: Gradients
    centring: Composed
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, gradients: Gradients, candidates: list[_Candidate], x: np.ndarray) -> Self:
        layers = (
            Scaled(np.int32([scale]), exponent * np.isin(np.arange(x.shape[1]), scaled), x[:, scale].mean(keepdims=True))
            for scale, exponent, scaled in candidates
            if len(scaled)
        )
        centred = (centring := Composed(tuple(layers))).inverse(x)
        return cls(gradients, centring, centred.mean(0), centred.std(0))

    def standardised(self, x: np.ndarray) -> np.ndarray:
        return np.asarray((self.centring.inverse(x) - self.mean) / self.sd)

    def __call__(self, u: np.ndarray) -> np.ndarray:
        """The gradient in all but the scales."""
        v, stretch = self.mean + self.sd * u, self.sd
        for layer in self.centring.layers:
            stretch = stretch * layer.stretch(v)  # type: ignore[attr-defined]
        return np.asarray(self.gradients(np.asarray(self.centring.forward(v))) * stretch)

    def hessian(self, at: np.ndarray, widths: np.ndarray) -> np.ndarray:
        above, below = np.split(self(at + np.concatenate([np.diag(widths), -np.diag(widths)])), 2)
        return (below - above) / (2 * widths[:, None])


def fit(gradients: Gradients, x: np.ndarray, g: np.ndarray) -> tuple[Transform, list[Group]] | None:
    """The map and its groups, if any scale has a normal prior. The first z are those scales."""
    candidates = _candidates(gradients, x)
    # Centring by a false candidate would spoil the others, so each is first tried alone.
    candidates = [c for c in candidates if _is_normal(_Frame.of(gradients, [c], x), c, x)]
    if not candidates:
        return None
    frame = _Frame.of(gradients, candidates, x)
    widths = np.fmin(1 / (g.std(0) * x.std(0)), 0.3)
    hessian = frame.hessian(0 * widths, widths)
    priors = _independent([_prior(frame, c, hessian, widths) for c in candidates], frame.sd)
    if not (priors and np.isfinite(hessian).all()):
        return None

    scales = [prior.candidate.scale for prior in priors]
    u = frame.standardised(x[:: max(len(x) // _POINTS, 1)])
    u[:, scales] = 0
    pull = np.nanmean(frame(u) + u @ hessian, 0)
    groups = [
        Group(np.flatnonzero(np.abs(matrix).max(0) > 1e-3 * np.abs(matrix).max()), c.scale, None, (c.exponent,))
        for c, matrix, _ in priors
    ]
    return Composed((*_layers(priors, hessian, pull, frame), *frame.centring.layers)), groups


def _candidates(gradients: Gradients, x: np.ndarray) -> list[_Candidate]:
    """Coordinates that act as scales when they are shifted far one way.

    A centred prior's gradients then grow as c². Non-centred effects keep only their prior's
    gradient, −z, and the rest falls as 1/c.
    """
    base, sd = x[len(x) // 2], x.std(0)
    tried = np.flatnonzero(sd > _LEAST_SD)
    is_own = tried[:, None] == np.arange(len(base))
    points = base + np.multiply.outer(_SHIFTS, is_own)
    values = gradients(np.concatenate([[base], points.reshape(-1, len(base))]))
    usual, shifted = values[0], values[1:].reshape(points.shape)
    found = []
    for sign, (near, far) in zip(np.sign(_SHIFTS[:, 0]), shifted, strict=True):
        before, after = (np.where(is_own, 0, each - usual) for each in (near, far))
        growth = np.log(np.vecdot(before, after) / np.vecdot(before, before)) / 2
        fall = np.log((near + base) / (far + base))
        for row, scale in enumerate(tried.tolist()):
            for size in 1.0, 0.5:
                scaled = np.flatnonzero((abs(fall[row] - size) < 0.15) & ~is_own[row])
                if abs(growth[row] - size) < _TOLERANCE:
                    found.append(_Candidate(scale, sign * size, scaled[:0]))
                elif len(scaled) and np.median(abs(far[row] + base)[scaled] / abs(usual + base)[scaled]) < 0.5:
                    found.append(_Candidate(scale, sign * size, scaled))
    return sorted(found, key=lambda c: -sd[c.scale])[: 4 * _MOST_SCALES]


def _is_normal(frame: _Frame, candidate: _Candidate, x: np.ndarray) -> bool:
    """Whether the part of the gradient that the scale changes is linear, along some lines."""
    u = frame.standardised(x[np.linspace(0, len(x) - 1, 4, dtype=int)])
    u = np.concatenate([u, (u[:2] + u[2:]) / 2])
    u[:, candidate.scale] = 0
    change = np.subtract(*np.split(frame(np.concatenate([u + _neck(candidate, frame), u])), 2))
    change[:, candidate.scale] = 0
    bend = change[4:] - (change[:2] + change[2:4]) / 2
    return bool(np.linalg.norm(bend) < _TOLERANCE / 5 * np.linalg.norm(change[:2] - change[2:4]))


def _neck(candidate: _Candidate, frame: _Frame) -> np.ndarray:
    """The step in u that multiplies c by e²."""
    return (np.arange(len(frame.sd)) == candidate.scale) * 2 / candidate.exponent / frame.sd


def _prior(frame: _Frame, candidate: _Candidate, hessian: np.ndarray, widths: np.ndarray) -> _Prior:
    step = _neck(candidate, frame)
    keeps = step == 0
    precision = (frame.hessian(step, widths) - hessian) * np.outer(keeps, keeps) / np.expm1(4)
    pull = np.subtract(*frame(np.array([step, 0 * step]))) * keeps / np.expm1(4)
    return _Prior(candidate, np.nan_to_num(precision), np.nan_to_num(pull))


def _independent(priors: list[_Prior], sd: np.ndarray) -> list[_Prior]:
    """The priors as square roots, smallest first, without one whose r follows from the others'.

    That is the scale of the data's noise, which is known far better and so comes after them.
    """
    is_other = ~np.isin(np.arange(len(sd)), [prior.candidate.scale for prior in priors])
    kept: list[_Prior] = []
    for candidate, precision, pull in priors:
        precision = precision * np.outer(is_other, is_other)
        noise = np.abs(precision - precision.T).max() + 1e-10 * np.abs(precision).max()
        values, vectors = np.linalg.eigh((precision + precision.T) / 2)
        has_mass = values > 10 * max(noise, -values[0])
        roots, directions = np.sqrt(values[has_mass]), vectors[:, has_mass].T
        rows = np.concatenate([directions, *(p.matrix / np.linalg.norm(p.matrix, axis=1, keepdims=True) for p in kept)])
        if len(roots) and len(kept) < _MOST_SCALES and np.linalg.matrix_rank(rows, 1e-4) == len(rows):
            kept.append(_Prior(candidate, roots[:, None] * directions, directions @ pull / roots))
    return sorted(kept, key=lambda prior: len(prior.offset))


def _layers(
    priors: list[_Prior], hessian: np.ndarray, pull: np.ndarray, frame: _Frame
) -> list[Transform]:
    """Gaussian elimination of the rest, and then of each r from the last to the first."""
    scales = [prior.candidate.scale for prior in priors]
    picks, count = np.eye(len(pull))[scales], len(priors)
    matrix, offset = (np.concatenate(column) for column in list(zip(*priors, strict=True))[1:])
    others = np.eye(len(pull)) - picks.T @ picks
    values, vectors = np.linalg.eigh(others @ ((hessian + hessian.T) / 2 - matrix.T @ matrix) @ others)
    data = vectors * values.clip(0) @ vectors.T
    pull = pull - matrix.T @ offset

    # u = origin + basis·r + rest·z, where z is standard normal given r.
    rest = linalg.null_space(np.concatenate([picks, matrix]))
    values, vectors = np.linalg.eigh(rest.T @ data @ rest)
    rest = rest @ vectors / np.sqrt(values.clip(0.01))
    basis = np.linalg.pinv(matrix)
    basis = basis - rest @ (rest.T @ data @ basis)
    origin = basis @ offset + rest @ (rest.T @ pull)
    precision, pull = basis.T @ data @ basis, basis.T @ (pull - data @ origin)

    steps, end = [], len(offset)
    for prior in reversed(priors):
        start = end - len(prior.offset)
        values, rotation = np.linalg.eigh(precision[start:end, start:end])
        coupling, own = -rotation.T @ precision[start:end, :start], rotation.T @ pull[start:end]
        steps.insert(0, (rotation, values.clip(0), own, coupling))
        weighted = coupling.T / (1 + values.clip(0))
        precision, pull, end = precision[:start, :start] - weighted @ coupling, pull[:start] + weighted @ own, start

    rotations = linalg.block_diag(*(rotation for rotation, *_ in steps))
    layers: list[Transform] = []
    for index, (prior, (_, values, own, coupling)) in enumerate(zip(priors, steps, strict=True)):
        start, scale = coupling.shape[1], prior.candidate.scale
        exponents = (np.arange(count) == index) * prior.candidate.exponent * frame.sd[scale]
        layers.append(Effects(exponents, values, own, coupling @ rotations[:start, :start]))
    columns = np.concatenate([picks.T, basis @ rotations, rest], axis=1)
    inverse = np.linalg.inv(columns) / frame.sd
    return [*layers, Affine(frame.mean + frame.sd * origin, frame.sd[:, None] * columns, inverse)]
