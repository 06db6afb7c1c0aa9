"""Learning a triangular map from draws and gradients, in NumPy: scales first, then their groups."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mcmcjax.adaptation import any_priors, normal_priors
from mcmcjax.adaptation.scales import DENSE_LIMIT, Group, Scale, find_scales
from mcmcjax.adaptation.skew import fit_warp
from mcmcjax.adaptation.training import (
    Gradients,
    Points,
    is_relief,
    spread,
    stiffness,
)
from mcmcjax.core.arrays import Array
from mcmcjax.core.preconditioner import Preconditioner
from mcmcjax.core.transform import Composed, Transform
from mcmcjax.core.triangular import Leading

MOST_COORDINATES = 20_000  # the regressions hold thousands of numbers for each
_LEAST_MISFIT, _LEAST_POINTS, _NESTED_STIFFNESS = 0.8, 64, 1.8
_FEW = {False: 2, True: 16}  # members, by whether the model is large
# A wall is the first of these distances, in sd, at which the gradient times the sd is this steep.
_DISTANCES, _STEEP = np.array([2.5, 3, 3.5, 4, 5, 6, 8]), 15


class Learned(NamedTuple):
    transform: Composed
    groups: list[Group]


def may_have_scales(x: Array, gradient: Array, covariance: Preconditioner) -> bool:
    """Whether some whitened direction is as far from normal as a funnel would make it."""
    misfit = covariance.inverse(x - x.mean(0)) + covariance.pull(gradient)
    return bool(misfit.var(0).max() > _LEAST_MISFIT)


def cost(dimension: int) -> int:
    """About how many gradients `learn` takes."""
    return 12 * dimension * (dimension <= DENSE_LIMIT) + 1000


def learn(
    gradients: Gradients,
    x: Array,
    known: Sequence[Group],
    is_needed: bool,
    rng: np.random.Generator,
) -> Learned | None:
    """The map for draws in order of their chains, if one helps. `known` are a former one's groups.

    If it `is_needed`, as after divergences, a map for normal priors must only do no harm: draws
    that missed a neck cannot show its gain.
    """
    dtype, x = x.dtype, np.asarray(x, float)
    is_large = x.shape[1] > DENSE_LIMIT
    x = x[:: 1 + is_large]
    draws = Points.at(gradients, x, np.arange(len(x)) >= len(x) // 2)
    if len(draws.x) < _LEAST_POINTS or not spread(draws.x).all():
        return None
    with contextlib.suppress(np.linalg.LinAlgError):
        scales = find_scales(gradients, draws)
        learned = _for_normal_priors(gradients, draws, scales, is_needed, dtype, rng)
        groups = [
            *(scale.group() for scale in scales if len(scale.members) > _FEW[is_large]),
            *known,
        ]
        if not learned and (found := any_priors.fit(gradients, draws, groups, rng)):
            learned = _with_warp(*found, draws)
        if (
            learned
            and np.isfinite(
                learned.transform.log_jacobian(learned.transform.inverse(draws.x))
            ).all()
        ):
            return learned
    return None


def _with_warp(layers: Composed, groups: list[Group], draws: Points) -> Learned:
    scales = np.unique(np.concatenate([group.scales(group.members).ravel() for group in groups]))
    warp = fit_warp(np.asarray(layers.inverse(draws.x))[:, scales], scales)
    return Learned(Composed((warp, *layers.layers)), groups)


def _for_normal_priors(
    gradients: Gradients,
    draws: Points,
    candidates: list[Scale],
    is_needed: bool,
    dtype: np.dtype,
    rng: np.random.Generator,
) -> Learned | None:
    if draws.x.shape[1] > DENSE_LIMIT:
        return None
    if not (found := normal_priors.fit(gradients, draws, candidates, dtype)):
        return None
    (layers, groups), z = found, np.asarray(found[0].inverse(draws.x))
    count, indices = len(groups), np.arange(len(groups), dtype=np.int32)
    linear, forces = _forces(layers, z, draws.gradient, count)
    before, after = (stiffness(each * spread(z[:, :count])) for each in (linear, forces))
    if not (is_relief(before, after) or (is_needed and is_relief(2 * before.max(), after.max()))):
        return None

    def of_scales(t: np.ndarray) -> np.ndarray:
        """The scales' own gradient, which under a good map hardly depends on the other z."""
        points = np.column_stack([t, z[np.full(len(t), len(z) // 2), count:]])
        return _forces(layers, points, gradients(np.asarray(layers.forward(points))), count)[1]

    scales = Points(z[:, :count], forces, draws.is_held_out)
    if (
        count > 1
        and after.max() > _NESTED_STIFFNESS
        and (nested := any_priors.fit(of_scales, scales, (), rng))
    ):
        names = np.array([group.scale for group in groups])
        first: Transform = Leading(_with_warp(*nested, scales).transform, indices)
        groups = groups + [
            Group(names[g.members], int(names[g.scales(g.members)[0, 0]]), None, (1.0,))
            for g in nested[1]
        ]
    else:
        first = fit_warp(scales.x, indices, _walls(of_scales, scales.x))
    return Learned(Composed((first, *layers.layers)), [g for g in groups if len(g.members)])


def _forces(
    transform: Transform, z: np.ndarray, gradient: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The log density's slopes in the first z: under the map's mean slope, and under the map."""
    (x, log_jacobian), linear, exact = transform.push(z), [], []
    for step in 1e-6 * np.eye(count, z.shape[1]):
        moved, changed = transform.push(z + step)
        linear.append(gradient @ (moved - x).mean(0) / 1e-6)
        exact.append((np.vecdot(gradient, moved - x) + changed - log_jacobian) / 1e-6)
    return np.transpose(linear), np.transpose(exact)


def _walls(gradients: Gradients, x: np.ndarray) -> np.ndarray:
    """For each coordinate, the values below and above which the density falls steeply."""
    centre, sd = np.median(x, 0), spread(x)
    distances = np.multiply.outer([-1, 1], _DISTANCES)
    points = centre + np.multiply.outer(distances, np.diag(sd))
    slopes = gradients(points.reshape(-1, len(sd))).reshape(points.shape).diagonal(0, -2, -1)
    nearest = np.where(abs(slopes * sd) < _STEEP, np.inf, _DISTANCES[:, None]).min(1)
    return np.asarray(centre + sd * nearest * [[-1], [1]])
