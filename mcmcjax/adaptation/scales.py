"""Which coordinates are the scales of which others, from the density's third derivatives.

A second difference of the gradient along coordinate i gives ∂Hᵢᵢ/∂xⱼ for every j at once. So 2d
gradients show what each curvature depends on, whether or not the chains have mixed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

type Gradients = Callable[[np.ndarray], np.ndarray]  # NaN where there is none

_BASES, _SCREENED_FROM, _VALUES_AT_ONCE = 4, 64, 1 << 19
_PARENTS, _MOST_GROUPS, _FEW = 4, 8, 3
# A scale's strength is the precision that its group adds to it, over its marginal precision.
LEAST_STRENGTH = 0.8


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


class _Links(NamedTuple):
    """The few strongest dependences of each coordinate's log curvature, as flat arrays."""

    child: np.ndarray
    parent: np.ndarray
    slope: np.ndarray
    effect: np.ndarray  # the slope times the parent's sd
    steadiness: np.ndarray  # the least slope at any base point, over the greatest


def find_groups(gradients: Gradients, x: np.ndarray, g: np.ndarray) -> list[Group]:
    """The groups, in an order in which each one's scales belong to no later one."""
    bases = np.linspace(0, len(x) - 1, 2 * _BASES + 1, dtype=int)[1::2]
    sd, widths = x.std(0), 0.67 / np.median(np.abs(g - np.median(g, 0)), 0)
    widths = np.fmin(widths, sd) / 2
    if x.shape[1] > _SCREENED_FROM:
        links = _links(gradients, x[bases[:1]], g[bases[:1]], widths, sd)
        if np.bincount(links.parent, links.effect**2 / 2).max(initial=0) < LEAST_STRENGTH / 2:
            return []
    return _ordered(_groups(_links(gradients, x[bases], g[bases], widths, sd)))


def _links(
    gradients: Gradients, x: np.ndarray, g: np.ndarray, widths: np.ndarray, sd: np.ndarray
) -> _Links:
    size, parts = x.shape[1], []
    for child in np.array_split(np.arange(size), 1 + len(x) * size**2 // _VALUES_AT_ONCE):
        rows = np.arange(len(child))
        steps = (child[:, None] == np.arange(size)) * widths
        points = x[:, None] + np.stack([steps, -steps])[:, None]
        above, below = gradients(points.reshape(-1, size)).reshape(points.shape)
        hessian = (below - above) / (2 * widths[child, None])
        curvature = hessian[:, rows, child, None]
        slopes = (2 * g[:, None] - above - below) / widths[child, None] ** 2 / curvature
        # Following the conditional mode takes out what an offset of a log rate would show.
        slopes = slopes - slopes[:, rows, child, None] * hessian / curvature
        slopes = np.where((curvature > 0) & np.isfinite(slopes), slopes, np.nan)
        least, most = np.fmin.reduce(slopes), np.fmax.reduce(slopes)
        is_steady = (least * most > 0) & (2 * (curvature > 0).sum(0) >= len(x))
        slope = np.where(is_steady, np.nansum(slopes, 0) / (curvature > 0).sum(0), 0.0)
        parent = np.argsort(-np.abs(slope) * sd)[:, :_PARENTS]
        found = child[:, None] + 0 * parent, parent
        values = slope, slope * sd, np.fmin(least / most, most / least)
        parts.append((*found, *(np.take_along_axis(v, parent, 1) for v in values)))
    links = _Links(*(np.concatenate(column).ravel() for column in zip(*parts, strict=True)))
    return _some(links, np.abs(links.effect) > 1e-4)


def _some(links: _Links, chosen: np.ndarray) -> _Links:
    return _Links(*(column[chosen] for column in links))


def _groups(links: _Links) -> list[Group]:
    shared, local = _families(links, links.parent), _families(links, links.parent - links.child)
    # A scale with few members is hard to tell from a member, so its slope must hold steady.
    shared = {
        scale: own
        for scale, own in shared.items()
        if (own.effect**2).sum() / 2 > LEAST_STRENGTH
        and (len(own.child) >= _FEW or own.steadiness.max() > 0.5)
    }
    is_lone = np.bincount(links.parent, links.effect**2 > 0.1) < _FEW
    local = {
        offset: own
        for offset, own in local.items()
        if len(own.child) >= _FEW
        and np.median(own.effect**2 * is_lone[own.parent]) / 2 > LEAST_STRENGTH / 2
        and np.median(own.steadiness) > 0.5
    }
    own_scales = {parent for own in local.values() for parent in own.parent}
    shared = {scale: own for scale, own in shared.items() if scale not in own_scales}

    scales, offsets, members = _strongest(shared), _strongest(local), {}  # type: ignore[var-annotated]
    for child in sorted(scales.keys() | offsets.keys()):
        members.setdefault((scales.get(child), offsets.get(child)), []).append(child)
    groups = []
    for (scale, offset), children in members.items():
        own = [family for family in (shared.get(scale), local.get(offset)) if family]
        exponents = tuple(_exponent(family.slope) for family in own)
        groups.append(Group(np.array(children), scale, offset, exponents))
    return sorted(groups, key=lambda group: len(group.members))[-_MOST_GROUPS:]


def _families(links: _Links, labels: np.ndarray) -> dict[int | None, _Links]:
    """The links with each label, if they mostly have one sign, without those of the other."""
    order, families = np.argsort(labels, kind="stable"), {}
    names, firsts = np.unique(labels[order], return_index=True)
    for name, chosen in zip(names.tolist(), np.split(order, firsts)[1:], strict=True):
        effect = links.effect[chosen]
        total = (effect * np.abs(effect)).sum()
        if abs(total) > max(0.6 * (effect**2).sum(), LEAST_STRENGTH):
            families[name] = _some(links, chosen[effect * total > 0])
    return families


def _strongest(families: dict[int | None, _Links]) -> dict[int, int | None]:
    """For each child, the family that has the most effect on it."""
    effects = sorted(
        (abs(effect), child, name)
        for name, own in families.items()
        for effect, child in zip(own.effect, own.child.tolist(), strict=True)
    )
    return {child: name for _, child, name in effects}


def _exponent(slopes: np.ndarray) -> float:
    """That of a log sd or of a log variance, unless the slopes are too steep for either."""
    steep = np.quantile(np.abs(slopes), 0.8) / 2
    return float(
        np.sign(slopes[0]) * (0.5 if 0.4 < steep < 0.52 else 1.0 if steep < 1.3 else steep)
    )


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
