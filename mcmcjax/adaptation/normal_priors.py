"""The map for effects with normal priors, from Hessians. It is exact if the likelihood is normal.

Each prior is exp(−c²|r|²/2), where r is linear in the other coordinates and log c in the scale. So
r may be effects less their mean, or the steps of a random walk. The map draws each prior's r given
those before it, in the basis in which the data's precision is diagonal, and then all the rest.
"""

from typing import NamedTuple, Self

import numpy as np

from mcmcjax.adaptation.scales import Group, Scale
from mcmcjax.adaptation.training import Gradients, Points
from mcmcjax.core.transform import Composed, Transform
from mcmcjax.core.triangular import Affine, Effects, Scaled

_MOST_SCALES, _POINTS = 12, 128
_MOST_BEND = 1e-3


class _Quadratic(NamedTuple):
    """A prior's term in the log density, pull·u − uᵀ·precision·u/2, at the scale's mean."""

    candidate: Scale
    precision: np.ndarray
    pull: np.ndarray


class _Prior(NamedTuple):
    """r = matrix·u − offset, where u is in sd from the mean, and c = 1 at the scale's mean."""

    candidate: Scale
    matrix: np.ndarray
    offset: np.ndarray


class _Frame(NamedTuple):
    """The density with every group centred, in sd from the mean."""

    gradients: Gradients
    centring: Composed
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, gradients: Gradients, candidates: list[Scale], x: np.ndarray) -> Self:
        layers = (
            Scaled(
                np.array([scale], np.int32),
                exponent * np.isin(np.arange(x.shape[1]), scaled),
                x[:, scale].mean(keepdims=True),
            )
            for scale, exponent, scaled, is_centred in candidates
            if not is_centred
        )
        centred = np.asarray((centring := Composed(tuple(layers))).inverse(x))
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


def fit(
    gradients: Gradients, draws: Points, untested: list[Scale], dtype: np.dtype
) -> tuple[Composed, list[Group]] | None:
    """The map and its groups, if any scale has a normal prior. The first z are those scales."""
    x, g, _ = draws
    candidates: list[Scale] = []
    # A prior's scale may itself be an effect, so each round holds the scales of earlier ones.
    while passed := [c for c in untested if _is_normal(gradients, c, x, candidates)]:
        candidates += passed
        untested = [c for c in untested if all(c.scale != other.scale for other in passed)]
    if not candidates:
        return None
    candidates = candidates[: 2 * _MOST_SCALES]
    frame = _Frame.of(gradients, candidates, x)
    widths = np.fmin(1 / (g.std(0) * x.std(0)), 0.3) * (1.0 if dtype == np.float32 else 0.01)
    hessian = frame.hessian(0 * widths, widths)
    priors = _independent([_quadratic(frame, c, hessian, widths) for c in candidates], frame.sd)
    if not (any(len(prior.offset) for prior in priors) and np.isfinite(hessian).all()):
        return None

    scales = [prior.candidate.scale for prior in priors]
    u = frame.standardised(x[:: max(len(x) // _POINTS, 1)])
    u[:, scales] = 0
    pull = np.nanmean(frame(u) + u @ hessian, 0)
    groups = [
        Group(
            np.flatnonzero((matrix**2).sum(0) > 1e-7 * (matrix**2).sum()),
            c.scale,
            None,
            c.group().exponents,
        )
        for c, matrix, _ in priors
    ]
    return Composed((*_layers(priors, hessian, pull, frame), *frame.centring.layers)), groups


def _is_normal(gradients: Gradients, candidate: Scale, x: np.ndarray, others: list[Scale]) -> bool:
    """Whether the part of the gradient that the scale changes is linear, at fixed other scales."""
    frame, held = _Frame.of(gradients, [candidate], x), [c.scale for c in (candidate, *others)]
    u = 2 * frame.standardised(x[np.linspace(0, len(x) - 1, 4, dtype=int)])
    u = np.concatenate([u, (u[:2] + u[2:]) / 2])
    u[:, held] = 0
    change = np.subtract(*np.split(frame(np.concatenate([u + _neck(candidate, frame), u])), 2))
    change[:, held] = 0
    bend = change[4:] - (change[:2] + change[2:4]) / 2
    return bool(np.linalg.norm(bend) < _MOST_BEND * np.linalg.norm(change[:2] - change[2:4]))


def _neck(candidate: Scale, frame: _Frame) -> np.ndarray:
    """The step in u that multiplies c by e²."""
    return (np.arange(len(frame.sd)) == candidate.scale) * 2 / candidate.exponent / frame.sd


def _quadratic(
    frame: _Frame, candidate: Scale, hessian: np.ndarray, widths: np.ndarray
) -> _Quadratic:
    step = _neck(candidate, frame)
    keeps = step == 0
    precision = (frame.hessian(step, widths) - hessian) * np.outer(keeps, keeps) / np.expm1(4)
    pull = np.subtract(*frame(np.array([step, 0 * step]))) * keeps / np.expm1(4)
    return _Quadratic(candidate, np.nan_to_num(precision), np.nan_to_num(pull))


def _independent(priors: list[_Quadratic], sd: np.ndarray) -> list[_Prior]:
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
        rows = np.concatenate(
            [
                directions,
                *(p.matrix / np.linalg.norm(p.matrix, axis=1, keepdims=True) for p in kept),
            ]
        )
        if len(kept) < _MOST_SCALES and (np.linalg.svdvals(rows) > 1e-4).sum() == len(rows):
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
    values, vectors = np.linalg.eigh(
        others @ ((hessian + hessian.T) / 2 - matrix.T @ matrix) @ others
    )
    data = vectors * values.clip(0) @ vectors.T
    pull = pull - matrix.T @ offset

    # u = origin + basis·r + rest·z, where z is standard normal given r.
    rest = np.linalg.qr(np.concatenate([picks, matrix]).T, "complete")[0][:, count + len(offset) :]
    values, vectors = np.linalg.eigh(rest.T @ data @ rest)
    rest = rest @ vectors / np.sqrt(values.clip(0.01))
    basis = np.linalg.pinv(matrix)
    basis = basis - rest @ (rest.T @ data @ basis)
    origin = basis @ offset + rest @ (rest.T @ pull)
    precision, pull = basis.T @ data @ basis, basis.T @ (pull - data @ origin)

    steps: list[tuple[np.ndarray, ...]] = []
    end, rotations = len(offset), np.zeros((len(offset), len(offset)))
    for prior in reversed(priors):
        start = end - len(prior.offset)
        values, rotation = np.linalg.eigh(precision[start:end, start:end])
        coupling, own = -rotation.T @ precision[start:end, :start], rotation.T @ pull[start:end]
        steps.insert(0, (values.clip(0), own, coupling))
        rotations[start:end, start:end] = rotation
        weighted = coupling.T / (1 + values.clip(0))
        precision, pull, end = (
            precision[:start, :start] - weighted @ coupling,
            pull[:start] + weighted @ own,
            start,
        )

    layers: list[Transform] = []
    for index, (prior, (values, own, coupling)) in enumerate(zip(priors, steps, strict=True)):
        start, scale = coupling.shape[1], prior.candidate.scale
        exponents = (np.arange(count) == index) * prior.candidate.exponent * frame.sd[scale]
        if len(values):  # none for a scale of other scales
            layers.append(Effects(exponents, values, own, coupling @ rotations[:start, :start]))
    columns = np.concatenate([picks.T, basis @ rotations, rest], axis=1)
    inverse = np.linalg.inv(columns) / frame.sd
    matrix = frame.sd[:, None] * columns
    volume = np.array(np.linalg.slogdet(matrix)[1])
    return [*layers, Affine(frame.mean + frame.sd * origin, matrix, inverse, volume)]
