"""Learning a triangular map from draws and gradients, in NumPy."""

from typing import NamedTuple

import numpy as np
from scipy import special

from mcmcjax.adaptation.conditionals import Form, Points
from mcmcjax.adaptation.scales import LEAST_STRENGTH, Gradients, Group, find_groups
from mcmcjax.core.arrays import take
from mcmcjax.core.preconditioner import Preconditioner
from mcmcjax.core.transform import Composed
from mcmcjax.core.triangular import Conditional, Warp

MOST_COORDINATES = 5000  # the search for scales takes 8d gradients
_EXTRAPOLATED, _REACH = 192, 1.5  # points, and their spread in each scale, in its sd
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
    return bool(misfit.var(0).max() > LEAST_STRENGTH)


def cost(dimension: int) -> int:
    """About the most gradients that `learn` takes."""
    return 10 * dimension + 1000


def learn(gradients: Gradients, x: np.ndarray, rng: np.random.Generator) -> Learned | None:
    """The map for draws in order of their chains, with each layer that wins on held-out ones."""
    draws = _usable(gradients, x)
    if len(draws.x) < 64 or not (groups := find_groups(gradients, *draws)):
        return None
    half = len(draws.x) // 2
    trained, held_out = take(draws, slice(half)), take(draws, slice(half, None))
    forms = _with_hubs(groups, draws)
    forms = [form for form in forms if _gain(form, trained, held_out) > LEAST_STRENGTH]
    if not forms:
        return None

    # The draws may have missed a neck, so the map is corrected where it predicts one.
    points = _extrapolated(gradients, forms, draws, draws, rng)
    forms = [min(_variants(form), key=lambda f: _misfit(f, points, points)) for form in forms]
    points = _extrapolated(gradients, forms, points, draws, rng)
    exponents = {form.group[1:3]: form.group.exponents for form in forms}
    groups = [g._replace(exponents=exponents[g[1:3]]) for g in groups if g[1:3] in exponents]
    forms = _with_hubs(groups, points)
    layers = Composed(tuple(form.fitted(points) for form in forms))
    scales = np.unique(np.concatenate([f.group.scales(f.group.members).ravel() for f in forms]))
    warp = _warp(layers.inverse(draws.x), scales)
    return Learned(Composed((warp, *layers.layers)), [form.group for form in forms])


def _usable(gradients: Gradients, x: np.ndarray) -> Points:
    points = Points(x, gradients(x))
    return take(points, np.isfinite(points.x + points.gradient).all(1))


def _with_hubs(groups: list[Group], points: Points) -> list[Form]:
    """From the last group back, since a member that becomes a hub can serve earlier groups too."""
    forms, is_earlier = [], np.ones(points.x.shape[1], bool)
    for group in reversed(groups):
        is_earlier[group.members] = False
        forms.append(form := Form(group).with_hubs(points, is_earlier))
        is_earlier[np.setdiff1d(group.members, form.group.members)] = True
    return forms[::-1]


def _variants(form: Form) -> list[Form]:
    """The form as it is, and with its scales read as log variances or as log sds instead."""
    exponents = np.array(form.group.exponents)
    other = exponents * (2 if np.abs(exponents).max() < 1 else 0.5)
    return [form, form._replace(group=form.group._replace(exponents=tuple(other)))]


def _gain(form: Form, trained: Points, held_out: Points) -> float:
    """How much less the members' misfit is than under a linear map."""
    linear = form.group._replace(exponents=(0.0,) * len(form.group.exponents))
    terms = tuple({(0, hub) for _, hub in form.terms})
    return _misfit(Form(linear, terms), trained, held_out) - _misfit(form, trained, held_out)


def _misfit(form: Form, trained: Points, tested: Points) -> float:
    """The members' Fisher divergence from a standard normal, with outliers on a log scale."""
    layer: Conditional = form.fitted(trained)
    (mean, precision), members = layer.moments(tested.x), form.group.members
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
    z = z[rng.integers(len(z), size=_EXTRAPOLATED)]
    far = _usable(gradients, layers.forward(z + reach * rng.standard_normal(z.shape)))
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
