"""Which coordinates are the scales of which others, from gradients far along each of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcmcjax.adaptation.training import Gradients, Points, spread, stiffness

MOST_SEARCHED = 500  # coordinates, up to which a search may cost d² and a map may be dense
_SHIFTS = np.array([6.0, 7, 8, 16]) * [[1], [-1]]  # of a log scale, far enough for a prior to rule
_LEAST_SD, _TOLERANCE = 0.03, 0.05
_TRIED_OF_MANY, _STIFF, _MOST_GROUPS, _MANY_MEMBERS = 16, 3, 8, 16


class Group(NamedTuple):
    """Coordinates whose curvature grows with exp(2·Σ exponent·scale)."""

    members: np.ndarray
    scale: int | None  # that all members share
    offset: int | None  # from each member to a scale of its own
    exponents: tuple[float, ...]  # a first guess, for each of those two that there is

    def scales(self, members: np.ndarray) -> np.ndarray:
        """The indices of the members' scales, with axes (scale, member)."""
        shared = [] if self.scale is None else [np.full(len(members), self.scale)]
        return np.array(shared + ([] if self.offset is None else [members + self.offset]))


class Scale(NamedTuple):
    """A coordinate t, whose effects have a prior sd of 1/c or are multiplied by it, for c = eᵃᵗ."""

    scale: int
    exponent: float
    members: np.ndarray
    is_centred: bool

    def group(self) -> Group:
        return Group(self.members, self.scale, None, (self.exponent * (2 * self.is_centred - 1),))


def find_scales(gradients: Gradients, draws: Points, least_sd: float) -> list[Scale]:
    """Coordinates that act as scales when they are shifted far one way, the least known first.

    A centred prior's gradients then grow as c². Non-centred effects keep only their prior's
    gradient, −z, and the rest falls as 1/c. Of many coordinates, only the stiffest are tried.
    """
    base, sd = draws.x[len(draws.x) // 2], spread(draws.x)
    stiff = stiffness(draws.gradient * sd) * (sd > max(least_sd, _LEAST_SD))
    tried = np.flatnonzero(stiff)
    if len(sd) > MOST_SEARCHED:
        tried = np.argsort(-stiff)[: min(np.count_nonzero(stiff > _STIFF), _TRIED_OF_MANY)]
    if not len(tried):
        return []
    is_own = tried[:, None] == np.arange(len(base))
    points = base + np.multiply.outer(_SHIFTS, is_own)
    values = gradients(np.concatenate([[base], points.reshape(-1, len(base))]))
    usual, shifted, found = values[0], values[1:].reshape(points.shape), []
    for sign, (*near, far) in zip((1.0, -1.0), shifted, strict=True):
        changes, rest = np.where(is_own, 0, near - usual), near + base
        growth = np.log(np.vecdot(changes[:-1], changes[1:]) / np.vecdot(changes, changes)[:-1]) / 2
        fall = np.log(rest[:-1] / rest[1:])
        fades = (abs(far + base) < abs(rest[0]) / 30) & ~is_own
        is_changed = abs(changes[-1]) > 1e-5 * abs(changes[-1]).max(1, keepdims=True)
        # The offset of a log rate pushes all its effects the same way.
        same_way = abs((np.sign(changes[-1]) * is_changed).sum(1))
        is_offset = (same_way > _MANY_MEMBERS) & (same_way > 0.9 * is_changed.sum(1))
        for size in 1.0, 0.5:
            grows = (abs(growth - size) < _TOLERANCE).all(0) & ~(is_offset & (size < 1))
            falls = (abs(fall - size) < 2 * _TOLERANCE).all(0) & fades
            falls = falls.any(1, keepdims=True) & fades
            # An effect that happens to be near its mean changes little, but grows at the same rate.
            keeps_pace = (abs(np.log(changes[1:] / changes[:-1]) / 2 - size) < _TOLERANCE).all(0)
            members = np.where(grows[:, None], is_changed | keeps_pace, falls)
            found += [
                Scale(int(tried[row]), sign * size, np.flatnonzero(members[row]), bool(grows[row]))
                for row in np.flatnonzero(members.any(1))
            ]
    # Under a normal likelihood a non-centred scale passes both tests.
    by_index = {s.scale: s for s in sorted(found, key=lambda s: not s.is_centred)}
    return sorted(by_index.values(), key=lambda scale: -sd[scale.scale])


def merged(groups: Sequence[Group]) -> list[Group]:
    """The groups, with each coordinate in the first that has it, and each after its scales."""
    whole: dict[tuple[int | None, int | None], Group] = {}
    taken = np.zeros(0, int)
    for group in groups:
        members, taken = np.setdiff1d(group.members, taken), np.union1d(taken, group.members)
        earlier = whole.get(key := (group.scale, group.offset), group._replace(members=members))
        whole[key] = earlier._replace(members=np.union1d(earlier.members, members))
    by_size = sorted(whole.values(), key=lambda group: len(group.members))[-_MOST_GROUPS:]
    return _ordered([group for group in by_size if len(group.members)])


def _ordered(groups: list[Group]) -> list[Group]:
    """Small groups first, but each after those that hold its scales. A cycle is cut."""
    ordered: list[Group] = []
    while groups:
        pending = np.concatenate([group.members for group in groups])
        is_free = [not np.isin(g.scales(g.members), pending).any() for g in groups]
        first = groups.pop(is_free.index(True) if any(is_free) else -1)
        read = first.scales(first.members)
        first, *groups = (
            group._replace(members=np.setdiff1d(group.members, read)) for group in (first, *groups)
        )
        ordered += [first] * bool(len(first.members))
        groups = [group for group in groups if len(group.members)]
    return ordered
