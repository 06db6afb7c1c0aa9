"""Groups with a heavy-tailed prior, or a scale for each member, from third derivatives.

A second difference of the gradient along coordinate i gives ∂Hᵢᵢ/∂xⱼ for every j at once. So 2d
gradients show what each curvature depends on, whether or not the chains have mixed.
"""

from typing import NamedTuple

import numpy as np

from mcmcjax.adaptation.scales import Group
from mcmcjax.adaptation.training import Gradients
from mcmcjax.core.arrays import take

_PARENTS, _FEW = 4, 3
_LEAST_EFFECT = 0.1


class _Links(NamedTuple):
    """The few strongest dependences of each coordinate's log curvature, as flat arrays."""

    child: np.ndarray
    parent: np.ndarray
    slope: np.ndarray
    effect: np.ndarray  # the slope times the parent's sd
    like_a_shift: np.ndarray  # the share of base points at which the parent acts as the child does


def groups_by_curvature(
    gradients: Gradients,
    bases: np.ndarray,
    widths: np.ndarray,
    sd: np.ndarray,
) -> list[Group]:
    """`bases` are a few typical points, and `widths` each coordinate's sd given the others."""
    return _groups(*_links(gradients, bases, widths, sd))


def _links(
    gradients: Gradients, x: np.ndarray, widths: np.ndarray, sd: np.ndarray
) -> tuple[_Links, np.ndarray]:
    """Also gives which pairs of coordinates meet in some term of the density."""
    coordinates, steps = np.arange(x.shape[1]), widths[:, None]
    own = ..., coordinates, coordinates, None
    points = x[:, None] + np.multiply.outer([1, -1], np.diag(widths))[:, None]
    above, below = gradients(points.reshape(-1, len(widths))).reshape(points.shape)
    hessian = (below - above) / (2 * steps)
    curvature = np.where(hessian[own] > 0, hessian[own], np.inf)
    slopes = np.nan_to_num((2 * gradients(x)[:, None] - above - below) / steps**2 / curvature)
    as_a_shift = slopes[own] * np.nan_to_num(hessian / curvature)
    slope = np.median(slopes, 0) * (abs(np.sign(slopes).sum(0)) >= len(x) / 2)
    np.fill_diagonal(slope, 0)
    parent = np.argsort(-np.abs(slope) * sd)[:, :_PARENTS]
    child, parent = coordinates.repeat(parent.shape[1]), parent.ravel()
    values = slope, slope * sd, (slopes * as_a_shift > 0).mean(0)
    links = _Links(child, parent, *(each[child, parent] for each in values))
    return take(links, np.abs(links.effect) > 1e-4), (np.abs(hessian) > 0).any(0)


def _groups(links: _Links, meets: np.ndarray) -> list[Group]:
    is_lone = np.bincount(links.parent, links.effect**2 > 0.25, len(meets)) < _FEW
    lone = take(links, is_lone[links.parent] & (links.effect**2 > 0.25))
    local = _families(lone, lone.parent - lone.child, _FEW)
    offsets: dict[int, int | None] = {}
    own_scales: set[int] = set()
    for offset, own in sorted(local.items(), key=lambda item: -len(item[1].child)):
        children = _run_of_pairs(own.child, offset, meets)
        if own_scales.union(offsets).isdisjoint([*children, *(children + offset)]):
            offsets |= dict.fromkeys(children.tolist(), offset)
            own_scales.update((children + offset).tolist())

    rest = take(links, ~np.isin([links.child, links.parent], list(own_scales)).any(0))
    # A slope or two arise by chance among many coordinates.
    shared = {
        scale: own
        for scale, own in _families(rest, rest.parent, 1).items()
        if len(own.child) >= _FEW or meets[scale].sum() <= 2 * _FEW
    }
    effects = sorted(
        (abs(effect), child, scale)
        for scale, own in shared.items()
        for effect, child in zip(own.effect, own.child.tolist(), strict=True)
    )
    scales: dict[int, int | None] = {child: scale for _, child, scale in effects}
    # The scale of a prior meets little but its members, so it takes in those that were missed.
    for scale, own in shared.items():
        if len(near := np.flatnonzero(meets[scale])) <= 4 * len(own.child):
            scales = dict.fromkeys(set(near.tolist()) - own_scales - shared.keys(), scale) | scales

    keys = {
        child: (scales.get(child), offsets.get(child)) for child in scales.keys() | offsets.keys()
    }
    exponents = {
        key: tuple(
            _exponent(kind[name])
            for kind, name in zip((shared, local), key, strict=True)
            if name is not None
        )
        for key in set(keys.values())
    }
    return [
        Group(np.array(sorted(c for c in keys if keys[c] == key), int), *key, exponents[key])
        for key in dict.fromkeys(keys[child] for child in sorted(keys))
    ]


def _run_of_pairs(children: np.ndarray, offset: int, meets: np.ndarray) -> np.ndarray:
    """The children, with their neighbours that likewise meet a coordinate at the offset."""
    first, last = children.min(), children.max()
    near = np.arange(
        max(last - abs(offset) + 1, 0, -offset),
        min(first + abs(offset), len(meets), len(meets) - offset),
    )
    degree = meets.sum(1)
    is_alike = meets[near, near + offset] & (
        degree[near + offset] == np.median(degree[children + offset])
    )
    return np.union1d(children, near[is_alike])


def _families(links: _Links, labels: np.ndarray, least: int) -> dict[int, _Links]:
    """The links with each label, if they mostly have one sign, without those of the other.

    The offset of a log rate changes curvatures too, but only as a shift of the children would.
    """
    order, families = np.argsort(labels, kind="stable"), {}
    names, firsts = np.unique(labels[order], return_index=True)
    for name, chosen in zip(names.tolist(), np.split(order, firsts)[1:], strict=True):
        own = take(links, chosen)
        weights = np.minimum(np.abs(own.effect), np.quantile(np.abs(own.effect), 0.8))
        agreement = np.average(np.sign(own.effect), weights=weights)
        is_shift = len(chosen) > 1 and np.average(own.like_a_shift, weights=weights) > 0.9
        own = take(own, own.effect * agreement > 0)
        is_strong = (
            len(own.child) >= least
            and np.quantile(np.append(abs(own.effect), 0), 0.8) > _LEAST_EFFECT
        )
        if is_strong and abs(agreement) > 0.7 and not is_shift:
            families[name] = own
    return families


def _exponent(links: _Links) -> float:
    """That of a log sd or of a log variance, unless the slopes are too steep for either."""
    steep = np.quantile(np.abs(links.slope), 0.7) / 2
    size = 0.5 if 0.4 < steep < 0.52 else 1.0 if steep < 1.5 else steep
    return float(np.sign(links.slope[0]) * size)
