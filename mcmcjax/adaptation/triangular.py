"""Learning a triangular map from draws and gradients, in NumPy: scales first, then their groups."""

import contextlib
import enum
import functools
from typing import NamedTuple

import numpy as np

from mcmcjax.adaptation import any_priors, field, normal_priors
from mcmcjax.adaptation.scales import MOST_SEARCHED, Group, Scale, find_scales
from mcmcjax.adaptation.skew import LEVELS, fit_warp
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
_LEAST_MISFIT, _LEAST_POINTS, _NESTED_STIFFNESS = 2.0, 64, 1.8
_LEAST_SD_OF_A_NECK, _WORTH_COMPILING = 0.15, 4  # the latter is a stiffness
# A neck matters if the prior's sd falls threefold before the scale's log density has fallen by 5.
_NECK, _DROP = np.log(3), 5
_FEW = {False: 2, True: 16}  # members, by whether the model is large
# A wall is the first of these distances, in sd, at which the gradient times the sd is this steep.
_DISTANCES, _STEEP = np.array([1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 8]), 15


class Need(enum.IntEnum):
    """What a run has shown of a funnel."""

    NONE = 0  # which leaves a neck that the chains never entered
    SUSPECTED = 1  # the draws are far from normal
    CLEAR = 2  # they diverged or mixed slowly, or needed a map before


class Learned(NamedTuple):
    transform: Transform
    groups: list[Group]


def may_have_scales(x: Array, gradient: Array, covariance: Preconditioner) -> bool:
    """Whether some whitened direction is as far from normal as a funnel would make it."""
    misfit = covariance.inverse(x - x.mean(0)) + covariance.pull(gradient)
    return bool(misfit.var(0).max() > _LEAST_MISFIT)


def cost(dimension: int) -> int:
    """About how many gradients `learn` takes."""
    return (12 if dimension <= MOST_SEARCHED else 1) * dimension + 1000


def learn(
    gradients: Gradients,
    x: Array,
    gradient: Array | None,
    present: Learned,
    is_scalar: np.ndarray | None,
    need: Need,
    rng: np.random.Generator,
) -> Learned | None:
    """The map for draws in order of chains, if one helps. The chains moved through `present`.

    `is_scalar` marks the coordinates that may be the hyperparameters of a latent field. It is None
    if the map of a field would not pay.
    """
    is_large, dtype = x.shape[1] > MOST_SEARCHED, x.dtype
    x, is_held_out = np.asarray(x, float), np.arange(len(x)) >= len(x) // 2
    some = slice(None, None, 1 + is_large)
    known_gradients = gradients if gradient is None else lambda _: np.asarray(gradient, float)[some]
    draws = Points.at(known_gradients, x[some], is_held_out[some])
    if len(draws.x) < _LEAST_POINTS or not spread(draws.x).all():
        return None
    scales, attempts = [], []
    if not present.transform.is_local and (need or not is_large):
        scales = find_scales(gradients, draws, 0.0 if need else _LEAST_SD_OF_A_NECK)
        attempts.append(functools.partial(_for_groups, scales, present.groups, need, dtype))
    if is_scalar is not None:
        # A field's map holds near the draws only, so it comes second if a group may have a neck.
        is_first = is_large and not _may_have_a_neck(scales, draws)
        attempt = functools.partial(_for_a_field, is_scalar, present.transform)
        attempts.insert(0 if is_first else len(attempts), attempt)
    for attempt in attempts:
        with contextlib.suppress(np.linalg.LinAlgError):
            learned = attempt(gradients, draws, rng)
            if learned and _is_finite(learned.transform, draws.x):
                return learned
    return None


def _may_have_a_neck(scales: list[Scale], draws: Points) -> bool:
    """Whether a poorly known scale has under half of the coordinates as its effects."""
    sd = spread(draws.x)
    return any(sd[s.scale] > _LEAST_SD_OF_A_NECK and 2 * len(s.members) < len(sd) for s in scales)


def _for_groups(
    scales: list[Scale],
    known: list[Group],
    need: Need,
    dtype: np.dtype,
    gradients: Gradients,
    draws: Points,
    rng: np.random.Generator,
) -> Learned | None:
    is_large = draws.x.shape[1] > MOST_SEARCHED
    is_worth_a_look = not is_large and (need or any(s.is_centred for s in scales))
    if is_worth_a_look and (new := _for_normal_priors(gradients, draws, scales, need, dtype, rng)):
        return new
    groups = [s.group() for s in scales if len(s.members) > _FEW[is_large]]
    found = need and any_priors.fit(gradients, draws, groups + known, rng)
    return _with_warp(*found, draws) if found else None


def _for_a_field(
    is_scalar: np.ndarray,
    present: Transform,
    gradients: Gradients,
    draws: Points,
    rng: np.random.Generator,
) -> Learned | None:
    found = field.fit(gradients, draws, is_scalar, present, rng)
    return Learned(found, []) if found else None


def _is_finite(transform: Transform, x: np.ndarray) -> bool:
    return bool(np.isfinite(transform.forward(transform.inverse(x))).all())


def _with_warp(layers: Composed, groups: list[Group], draws: Points) -> Learned:
    scales = np.unique(np.concatenate([group.scales(group.members).ravel() for group in groups]))
    warp = fit_warp(np.quantile(layers.inverse(draws.x)[:, scales], LEVELS, axis=0), scales)
    return Learned(Composed((warp, *layers.layers)), groups)


def _for_normal_priors(
    gradients: Gradients,
    draws: Points,
    candidates: list[Scale],
    need: Need,
    dtype: np.dtype,
    rng: np.random.Generator,
) -> Learned | None:
    if not (found := normal_priors.fit(gradients, draws, candidates, dtype)):
        return None
    (layers, groups), z = found, np.asarray(found[0].inverse(draws.x))
    count, indices = len(groups), np.arange(len(groups), dtype=np.int32)
    linear, forces = _forces(layers, z, draws.gradient, count)
    scales = Points(z[:, :count], forces, draws.is_held_out)

    def of_scales(t: np.ndarray) -> np.ndarray:
        """The scales' own gradient, which under a good map hardly depends on the other z."""
        points = np.column_stack([t, z[np.full(len(t), len(z) // 2), count:]])
        return _forces(layers, points, gradients(np.asarray(layers.forward(points))), count)[1]

    before, after = (stiffness(each * spread(scales.x)) for each in (linear, forces))
    drops = _drops(falls := _falls(of_scales, scales.x))
    centred = {candidate.scale for candidate in candidates if candidate.is_centred}
    has_neck = any(
        group.scale in centred and _depth(drops[..., index], group, draws) > _NECK
        for index, group in enumerate(groups)
    )
    # Draws that missed a neck cannot show the gain, so there a map must only do no harm.
    is_harmless = is_relief(2 * before.max(), after.max())
    is_better = is_relief(before, after) and before.max() > _WORTH_COMPILING
    if not (is_better or (is_harmless and (has_neck or need == Need.CLEAR))):
        return None

    may_be_nested = count > 1 and after.max() > _NESTED_STIFFNESS
    if may_be_nested and (nested := any_priors.fit(of_scales, scales, (), rng)):
        names = np.array([group.scale for group in groups])
        first: Transform = Leading(_with_warp(*nested, scales).transform, indices)
        groups = groups + [
            Group(names[g.members], int(names[g.scales(g.members)[0, 0]]), None, (1.0,))
            for g in nested[1]
        ]
    else:
        walls = np.where(falls < _STEEP, np.inf, _DISTANCES[:, None]).min(1) * [[-1], [1]]
        walls = np.median(scales.x, 0) + spread(scales.x) * walls
        first = fit_warp(_quantiles(scales.x, drops), indices, walls)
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


def _falls(gradients: Gradients, x: np.ndarray) -> np.ndarray:
    """How fast the log density falls, per sd, with axes (down or up, distance, coordinate)."""
    sd, signs = spread(x), np.array([-1, 1])
    points = np.median(x, 0) + np.multiply.outer(np.outer(signs, _DISTANCES), np.diag(sd))
    slopes = gradients(points.reshape(-1, len(sd))).reshape(points.shape).diagonal(0, -2, -1)
    return np.asarray(-signs[:, None, None] * slopes * sd)


def _drops(falls: np.ndarray) -> np.ndarray:
    """By how much the log density has fallen at each distance, along the second axis."""
    slopes = np.pad(np.nan_to_num(falls, nan=_STEEP), [(0, 0), (1, 0), (0, 0)])
    return np.maximum.accumulate(_running_integral(slopes, np.append(0, _DISTANCES))[:, 1:], 1)


def _running_integral(values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """By trapezoids, along the last axis but one. Importing SciPy's would slow a cold run."""
    areas = np.diff(grid)[:, None] * (values[..., 1:, :] + values[..., :-1, :]) / 2
    return np.asarray(np.cumulative_sum(areas, axis=-2, include_initial=True))


def _quantiles(x: np.ndarray, drops: np.ndarray) -> np.ndarray:
    """Those of the draws, or those that the slopes give where they lie further out.

    Chains without a map seldom enter a neck, so their draws make its tail look too light.
    """
    (down, up), grid = drops, np.array([*-_DISTANCES[::-1], 0, *_DISTANCES])
    masses = _running_integral(np.exp(-np.vstack([down[::-1], 0 * up[0], up]).clip(0)), grid)
    implied = np.transpose([np.interp(LEVELS * mass[-1], mass, grid) for mass in masses.T])
    own, implied = np.quantile(x, LEVELS, axis=0), np.median(x, 0) + spread(x) * implied
    sides = np.sign(LEVELS - 0.5)[:, None]
    return np.sort(np.where(sides * (implied - own) > 0, implied, own), 0)


def _depth(drops: np.ndarray, group: Group, draws: Points) -> float:
    """By how much log c grows on the way into the neck, while the scale still has mass."""
    (exponent,) = group.exponents
    distance = _DISTANCES[drops[int(exponent > 0)] < _DROP].max(initial=0)
    return float(abs(exponent) * distance * spread(draws.x[:, group.scale]))
