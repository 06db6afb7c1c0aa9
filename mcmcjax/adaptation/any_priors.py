"""The map for groups with any prior and of any size, one coordinate at a time, by regression."""

import itertools
from collections.abc import Sequence

import numpy as np

from mcmcjax.adaptation.conditionals import Form
from mcmcjax.adaptation.curvature import groups_by_curvature
from mcmcjax.adaptation.scales import MOST_SEARCHED, Group, merged
from mcmcjax.adaptation.training import Gradients, Points, is_relief, spread, stiffness
from mcmcjax.core.arrays import evenly_spaced, take
from mcmcjax.core.transform import Composed
from mcmcjax.core.triangular import Conditional

_EXTRAPOLATED, _REACH = 192, 1.5  # points, and their spread in each scale, in its sd
_MEMBERS_FOR_A_CHOICE, _TRIALS = 128, 48
_BASE_QUANTILES = np.array([0.5, 0.35, 0.65, 0.45])


def fit(
    gradients: Gradients, draws: Points, known: Sequence[Group], rng: np.random.Generator
) -> tuple[Composed, list[Group]] | None:
    """The layers that win on held-out chains, and their groups. Some may be `known` already."""
    sd, steepness = spread(draws.x), spread(draws.gradient, 0.5)
    groups = list(known)
    if len(sd) <= MOST_SEARCHED:
        # The base points have gradients of a usual size, so that the widths suit them.
        order = np.argsort(np.log1p((draws.gradient / steepness) ** 2).sum(1))
        bases = draws.x[order[(len(order) * _BASE_QUANTILES).astype(int)]]
        found = groups_by_curvature(gradients, bases, np.fmin(1 / steepness, sd), sd)
        groups = sorted(groups + found, key=lambda group: group.offset is None)
    groups, points = merged(groups), draws
    forms = _best_forms(groups, draws, sd)
    is_causal = [_is_causal(gradients, form, draws, sd) for form in forms]
    groups = list(itertools.compress(groups, is_causal))
    forms = list(itertools.compress(forms, is_causal))
    if forms and len(sd) <= MOST_SEARCHED:
        points = _extrapolated(gradients, forms, draws, draws, rng)
        forms = _best_forms(groups, points, sd)
    if not (forms := [form for form in forms if _wins(form, points, len(draws.x), sd)]):
        return None
    points = _extrapolated(gradients, forms, points, draws, rng)
    return Composed(tuple(form.fitted(points) for form in forms)), [form.group for form in forms]


def _best_forms(groups: list[Group], points: Points, sd: np.ndarray) -> list[Form]:
    """From the last group back, since a member that becomes a hub can serve earlier groups too."""
    forms, is_earlier = [], np.ones(points.x.shape[1], bool)
    trained, held_out = take(points, ~points.is_held_out), take(points, points.is_held_out)

    def loss(form: Form) -> float:
        group = form.group._replace(
            members=evenly_spaced(form.group.members, _MEMBERS_FOR_A_CHOICE)
        )
        layer = form._replace(group=group).fitted(trained)
        stiff = (
            _stiffness(layer, group, held_out, sd)
            if len(group.members) == len(form.group.members)
            else 1
        )
        return float(np.log((_misfit(layer, group, held_out) + 1e-6) * stiff) - form.is_pinned / 10)

    for group in reversed(groups):
        is_earlier[group.members] = False
        # A scale may be a log sd or a log variance.
        other = np.multiply(group.exponents, 2 if np.abs(group.exponents).max() < 1 else 0.5)
        # The mean of a prior has the steepest gradient, since it is the sum of the members'.
        steepest = int(group.members[spread(points.gradient[:, group.members]).argmax()])
        free = [
            Form(each).with_hubs(points, is_earlier)
            for each in (group, group._replace(exponents=tuple(other.tolist())))
        ]
        pinned = [each for form in free for each in (form.pinned(), form.around(steepest))]
        forms.append(form := min(free + pinned, key=loss))
        is_earlier[np.setdiff1d(group.members, form.group.members)] = True
    return forms[::-1]


def _is_causal(gradients: Gradients, form: Form, draws: Points, sd: np.ndarray) -> bool:
    """Whether moving the scales alone changes the members' gradients as the fit says it will.

    A coordinate that only tells separate modes apart predicts their widths, but does not set them.
    """
    layer, members = form.fitted(draws), form.group.members
    x, before, _ = evenly_spaced(draws, _TRIALS)
    moved = x + 0.3 * sd * np.isin(np.arange(len(sd)), form.group.scales(members)[-1])
    (mean, precision), (new_mean, new_precision) = layer.moments(x), layer.moments(moved)
    expected = ((new_mean - x) * new_precision - (mean - x) * precision)[:, members]
    actual, weighted = (gradients(moved) - before)[:, members], expected / precision[:, members]
    return bool(np.median(np.vecdot(actual, weighted) / np.vecdot(expected, weighted)) > 0.3)


def _wins(form: Form, points: Points, draws: int, sd: np.ndarray) -> bool:
    """Whether the layer makes the scales clearly less stiff than a linear map does."""
    group, held_out = form.group, take(points, np.flatnonzero(points.is_held_out[:draws]))
    trained, own = (take(points, np.flatnonzero(~points.is_held_out[:n])) for n in (None, draws))
    hubs = {hub for _, hub in form.terms} | {
        int(s) for s in group.scales(group.members)[: group.offset is None, 0]
    }
    linear = Form(
        group._replace(exponents=(0.0,) * len(group.exponents)), tuple((0, hub) for hub in hubs)
    )
    before = _stiffness(linear.fitted(own), group, held_out, sd)
    after = _stiffness(form.fitted(trained), group, held_out, sd)
    return is_relief(before, after)


def _stiffness(layer: Conditional, group: Group, points: Points, sd: np.ndarray) -> float:
    """The stiffness of the group's scale, times on average that of its members' own scales."""
    z, members, product = layer.inverse(points.x), group.members, 1.0
    mean, precision = layer.moments(z)
    for scales in group.scales(members):
        moved, changed = layer.moments(z + 1e-5 * sd * np.isin(np.arange(len(sd)), scales))
        shift = moved - mean + z * (changed**-0.5 - precision**-0.5)
        parts = (points.gradient * shift - np.log(changed / precision) / 2)[:, members] / 1e-5
        if scales[0] == scales[-1]:
            scales, parts = scales[:1], parts.sum(1, keepdims=True)
        product *= stiffness(points.gradient[:, scales] * sd[scales] + parts).mean()
    return product


def _misfit(layer: Conditional, group: Group, tested: Points) -> float:
    """The members' Fisher divergence from a standard normal, with outliers on a log scale."""
    (mean, precision), members = layer.moments(tested.x), group.members
    root = np.sqrt(precision[:, members])
    misfit = (tested.x - mean)[:, members] * root + tested.gradient[:, members] / root
    return float(np.nan_to_num(4 * np.log1p(misfit**2 / 4), nan=1e3).mean(0).sum())


def _extrapolated(
    gradients: Gradients, forms: list[Form], points: Points, draws: Points, rng: np.random.Generator
) -> Points:
    """The draws, and where a map fitted to `points` puts some of them at other scales.

    The draws may have missed a neck, so this corrects the map where it predicts one.
    """
    layers = Composed(tuple(form.fitted(points) for form in forms))
    z = layers.inverse(draws.x)
    reach = np.zeros(z.shape[1])
    for form in forms:
        scales = form.group.scales(form.group.members)
        reach[scales] = _REACH * z[:, scales].std(0)
    some = rng.integers(len(z), size=_EXTRAPOLATED)
    x = np.asarray(layers.forward(z[some] + reach * rng.standard_normal(z[some].shape)))
    far = Points.at(gradients, x, draws.is_held_out[some])
    return Points(*map(np.concatenate, zip(draws, far, strict=True)))
