"""Learning a triangular map from draws and gradients, in NumPy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from mcmcjax.adaptation import normal_priors
from mcmcjax.adaptation.conditionals import Form, Points
from mcmcjax.adaptation.scales import Gradients, Group, find_groups
from mcmcjax.core.arrays import take
from mcmcjax.core.preconditioner import Preconditioner
from mcmcjax.core.transform import Composed, Transform
from mcmcjax.core.triangular import Conditional, Warp

MOST_COORDINATES = 5000  # the search for scales takes 8d gradients
_EXTRAPOLATED, _REACH = 192, 1.5  # points, and their spread in each scale, in its sd
_BASE_QUANTILES = np.array([0.5, 0.35, 0.65, 0.45])
_LEAST_MISFIT, _LEAST_RELIEF = 0.8, 1.5
DEBUG = __import__("os").environ.get("D")
_LEVELS = np.array([0.02, 0.05, 0.12, 0.25, 0.5, 0.75, 0.88, 0.95, 0.98])
_SKEWS, _TAILS = (
    v.ravel() for v in np.meshgrid(np.linspace(-0.6, 0.6, 13), [1, 1.1, 1.2, 1.35, 1.5])
)


class Learned(NamedTuple):
    transform: Composed
    groups: list[Group]


def may_have_scales(x: np.ndarray, gradient: np.ndarray, covariance: Preconditioner) -> bool:
    """Whether some whitened direction is as far from normal as a funnel would make it."""
    misfit = covariance.inverse(x - x.mean(0)) + covariance.pull(gradient)
    return bool(misfit.var(0).max() > _LEAST_MISFIT)


def cost(dimension: int) -> int:
    """About the most gradients that `learn` takes."""
    return 10 * dimension + 1000


def learn(
    gradients: Gradients, x: np.ndarray, known: Sequence[Group], rng: np.random.Generator
) -> Learned | None:
    """The map for draws in order of their chains, with each layer that wins on held-out ones.

    The `known` groups of an earlier map are tried again.
    """
    draws = _usable(gradients, x, np.arange(len(x)) >= len(x) // 2)
    if len(draws.x) < 64:
        return None
    sd = np.subtract(*np.quantile(draws.x, [0.9, 0.1], axis=0)) / 2.56
    normal = len(sd) <= normal_priors.MOST_COORDINATES and normal_priors.fit(gradients, *draws[:2])
    if normal:
        transform, groups = normal
        scales = np.arange(len(groups))
        before, after = _stiffnesses(transform, scales, draws)
        if DEBUG: print('normal', [(len(g.members), *g[1:]) for g in groups], before, after)
        if (before / after).prod() > _LEAST_RELIEF:
            return Learned(Composed((_warp(transform.inverse(draws.x), scales), *transform.layers)), groups)
    spread = np.median(np.abs(draws.gradient - np.median(draws.gradient, 0)), 0) / 0.67
    # The base points have gradients of a usual size, so that the widths suit them.
    order = np.argsort(np.log1p((draws.gradient / spread) ** 2).sum(1))
    bases = draws.x[order[(len(order) * _BASE_QUANTILES).astype(int)]]
    groups = find_groups(gradients, bases, np.fmin(1 / spread, sd), sd, known)
    if not groups:
        return None

    # The draws may have missed a neck, so the map is corrected where it predicts one.
    points = _extrapolated(gradients, _best_forms(groups, draws, sd), draws, draws, rng)
    forms = [form for form in _best_forms(groups, points, sd) if _wins(form, points, len(draws.x), sd)]
    if not forms:
        return None
    points = _extrapolated(gradients, forms, points, draws, rng)
    layers = Composed(tuple(form.fitted(points) for form in forms))
    scales = np.unique(np.concatenate([f.group.scales(f.group.members).ravel() for f in forms]))
    warp = _warp(layers.inverse(draws.x), scales)
    return Learned(Composed((warp, *layers.layers)), [form.group for form in forms])


def _usable(gradients: Gradients, x: np.ndarray, is_held_out: np.ndarray) -> Points:
    points = Points(x, gradients(x), is_held_out)
    return take(points, np.isfinite(points.x + points.gradient).all(1))


def _best_forms(groups: list[Group], points: Points, sd: np.ndarray) -> list[Form]:
    """From the last group back, since a member that becomes a hub can serve earlier groups too."""
    forms, is_earlier = [], np.ones(points.x.shape[1], bool)
    trained, held_out = take(points, ~points.is_held_out), take(points, points.is_held_out)

    def loss(form: Form) -> float:
        layer = form.fitted(trained)
        misfit = _misfit(layer, form.group, held_out) + 1e-6
        return np.log(misfit) + np.log(_stiffness(layer, form.group, held_out, sd)) - form.is_pinned / 10

    for group in reversed(groups):
        is_earlier[group.members] = False
        # A scale may be a log sd or a log variance.
        other = np.multiply(group.exponents, 2 if np.abs(group.exponents).max() < 1 else 0.5)
        free = [
            Form(each).with_hubs(points, is_earlier)
            for each in (group, group._replace(exponents=tuple(other.tolist())))
        ]
        forms.append(form := min([*free, *(form.pinned() for form in free)], key=loss))
        is_earlier[np.setdiff1d(group.members, form.group.members)] = True
    return forms[::-1]


def _wins(form: Form, points: Points, draws: int, sd: np.ndarray) -> bool:
    """Whether the layer makes the scales clearly less stiff than a linear map does."""
    group, held_out = form.group, take(points, np.flatnonzero(points.is_held_out[:draws]))
    trained, own = (take(points, np.flatnonzero(~points.is_held_out[:n])) for n in (None, draws))
    hubs = {hub for _, hub in form.terms} | ({group.scale} if group.offset is None else set())
    linear = Form(group._replace(exponents=(0.0,) * len(group.exponents)), tuple((0, hub) for hub in hubs))
    before = _stiffness(linear.fitted(own), group, held_out, sd)
    after = _stiffness(form.fitted(trained), group, held_out, sd)
    if DEBUG: print('  ', len(group.members), group[1:], form[1:], before, after)
    return _LEAST_RELIEF * after < before


def _stiffnesses(transform: Transform, scales: np.ndarray, draws: Points) -> np.ndarray:
    """Each scale's variance times that of its gradient, under the map linearised and as it is."""
    z, forces = transform.inverse(draws.x), []
    x, log_jacobian = transform.push(z)
    for scale in scales:
        step = 1e-5 * z[:, scale].std() * (np.arange(z.shape[1]) == scale)
        moved, changed = transform.push(z + step)
        linear = draws.gradient @ (moved - x).mean(0)
        forces.append([linear, np.vecdot(draws.gradient, moved - x) + changed - log_jacobian])
    spread = np.abs(forces - np.median(forces, -1, keepdims=True)) / 1e-5
    return np.maximum(np.quantile(spread, 0.9, axis=-1).T / 1.64, 1) ** 2


def _stiffness(layer: Conditional, group: Group, points: Points, sd: np.ndarray) -> float:
    """A scale's variance times that of its gradient at a fixed z. It is 1 for a normal."""
    z, members, scales = layer.inverse(points.x), group.members, group.scales(group.members)[-1]
    step = np.zeros_like(sd)
    step[scales] = 1e-5 * sd[scales]
    (mean, precision), (moved, changed) = layer.moments(z), layer.moments(z + step)
    shift = moved - mean + z * (changed**-0.5 - precision**-0.5)
    parts = (points.gradient * shift - np.log(changed / precision) / 2)[:, members] / 1e-5
    force = points.gradient[:, scales] * sd[scales]
    force = force + (parts.sum(1, keepdims=True) if group.offset is None else parts)
    return max(np.quantile(np.abs(force - np.median(force, 0)), 0.9, axis=0).mean() / 1.64, 1) ** 2


def _misfit(layer: Conditional, group: Group, tested: Points) -> float:
    """The members' Fisher divergence from a standard normal, with outliers on a log scale."""
    (mean, precision), members = layer.moments(tested.x), group.members
    root = np.sqrt(precision[:, members])
    misfit = (tested.x - mean)[:, members] * root + tested.gradient[:, members] / root
    return float(np.nan_to_num(4 * np.log1p(misfit**2 / 4), nan=1e3).mean(0).sum())


def _extrapolated(
    gradients: Gradients, forms: list[Form], points: Points, draws: Points, rng: np.random.Generator
) -> Points:
    """The draws, and where a map fitted to `points` puts some of them at other scales."""
    layers = Composed(tuple(form.fitted(points) for form in forms))
    z = layers.inverse(draws.x)
    reach = np.zeros(z.shape[1])
    for form in forms:
        scales = form.group.scales(form.group.members)
        reach[scales] = _REACH * z[:, scales].std(0)
    some = rng.integers(len(z), size=_EXTRAPOLATED)
    x = layers.forward(z[some] + reach * rng.standard_normal(z[some].shape))
    far = _usable(gradients, x, draws.is_held_out[some])
    return Points(*map(np.concatenate, zip(draws, far, strict=True)))


def _warp(z: np.ndarray, indices: np.ndarray) -> Warp:
    """For each of some coordinates, the warp of a normal whose quantiles are nearest to its own."""
    own = np.quantile(z[:, indices], _LEVELS, axis=0)
    shapes = np.sinh(_TAILS[:, None] * np.arcsinh(special.ndtri(_LEVELS)) + _SKEWS[:, None])
    centred = shapes - shapes.mean(1, keepdims=True)
    best = (centred / np.linalg.norm(centred, axis=1, keepdims=True) @ own).argmax(0)
    width = np.vecdot(centred[best], own.T) / np.vecdot(centred[best], centred[best])
    centre = own.mean(0) - width * shapes[best].mean(1)
    return Warp(indices.astype(np.int32), centre, width, _SKEWS[best], _TAILS[best])
