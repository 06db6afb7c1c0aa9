"""The quick survey of many members at once. It only tells which of them need their own."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from mcmcjax.api.batch.member import Member
from mcmcjax.api.survey.peaks import climb
from mcmcjax.api.survey.tails import UNEXPLAINED, Probe
from mcmcjax.core.arrays import take
from mcmcjax.core.mixture import Mixture
from mcmcjax.engine.evidence import Block
from mcmcjax.engine.landmarks import NEGLIGIBLE, Landmarks, has_odd_slope, log_mass_bound

# From each point's member and its flat position, to log densities and gradients.
type Slopes = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_DRAWS, _INNER = 64, np.linspace(0, 0.5, 4)[:, None]


class _Bulk(NamedTuple):
    """The normal that a member's draws follow, and the points that it may not explain."""

    height: float
    margin: float
    least_log_mass: float
    draws: Landmarks
    odd: np.ndarray

    @classmethod
    def of(cls, draws: Landmarks, seen: Landmarks) -> Self:
        size, squares = draws.x.shape[1], np.vecdot(draws.x, draws.x)
        heights = draws.log_density + squares / 2
        height = np.median(heights)
        margin = UNEXPLAINED + min(4 * np.median(np.abs(heights - height)), 2 * size**0.5)
        least = np.median(log_mass_bound(draws.log_density, squares, size)) - NEGLIGIBLE
        points = seen.plus(draws)
        is_explained = points.log_density + np.vecdot(points.x, points.x) / 2 < height + margin
        # In many dimensions, no draw comes near a narrow component at the centre of a wide one.
        inner = _INNER * draws.x[: len(_INNER)]
        return cls(height, margin, least, draws, np.concatenate([points.x[~is_explained], inner]))


def screen(members: Sequence[Member], blocks: Sequence[Block], slopes: Slopes) -> None:
    """A member stays plain if it has no heavy tail, and every climb leads back to its draws."""
    frames, bulks = zip(*map(_whitened, members, blocks), strict=True)
    centres, covariances = zip(*frames, strict=True)

    def evaluate(owners: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, groups = np.empty(z.shape), [(i, owners == i) for i in np.unique(owners)]
        for i, own in groups:
            x[own] = centres[i] + covariances[i].forward(z[own])
        values, gradients = slopes(owners, x)
        for i, own in groups:
            gradients[own] = covariances[i].pull(gradients[own])
        is_finite = np.isfinite(values + gradients.sum(-1))
        return np.where(is_finite, values, -np.inf), np.where(is_finite[:, None], gradients, 0.0)

    def of_member(index: int, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return evaluate(np.full(len(z), index), z)

    doubtful = _with_other_peaks(evaluate, bulks)
    for index, (member, bulk) in enumerate(zip(members, bulks, strict=True)):
        member.is_plain = not (index in doubtful or member.run.chains.adapter.has_heavy_tail())
        if member.is_plain and not member.screened:
            size = bulk.odd.shape[1]
            normal = Mixture.normal(bulk.height, np.zeros(size), np.eye(size))
            probe = Probe.of(functools.partial(of_member, index), bulk.draws)
            member.is_plain = not probe.ladder(normal, normal)
        if member.is_plain and (seen := member.status.survey.seen):
            member.screened = len(seen.x)
            member.status.survey = member.status.survey._replace(unread=0)


def _whitened(member: Member, block: Block) -> tuple[tuple[np.ndarray, object], _Bulk]:
    states, covariance = block.rows.states, member.run.chains.kernel.covariance
    index = np.arange(_DRAWS) * block.steps // _DRAWS, np.arange(_DRAWS) % states.x.shape[1]
    draws = Landmarks(states.x[index], states.log_density[index])
    seen, centre = (
        take(member.status.survey.seen, slice(member.screened, None)),
        np.median(draws.x, 0),
    )
    points = (each._replace(x=covariance.inverse(each.x - centre)) for each in (draws, seen))
    return (centre, covariance), _Bulk.of(*points)


def _with_other_peaks(evaluate: Slopes, bulks: Sequence[_Bulk]) -> np.ndarray:
    """The members from one of whose points a climb does not end in the bulk."""
    owners = np.repeat(np.arange(len(bulks)), [len(bulk.odd) for bulk in bulks])
    height, margin, least = np.array([bulk[:3] for bulk in bulks])[owners].T
    is_settled = np.zeros(len(owners), bool)

    # Each point carries its member in a last coordinate, which has no slope and so never moves.
    def with_owners(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = evaluate(points[:, -1].astype(int), points[:, :-1])
        return values, np.pad(gradients, [(0, 0), (0, 1)])

    def settles(points: np.ndarray, values: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        z = points[:, :-1]
        squares, is_odd = np.vecdot(z, z), has_odd_slope(z, gradients[:, :-1])
        excess = values + squares / 2 - height
        is_negligible = ~(log_mass_bound(values, squares, z.shape[1]) > least)
        is_settled[is_negligible | (~is_odd & (excess < margin))] = True
        return is_settled

    climb(with_owners, np.column_stack([np.concatenate([b.odd for b in bulks]), owners]), settles)
    return np.unique(owners[~is_settled])
