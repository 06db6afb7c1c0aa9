"""One group's normal given its scales and hubs, by regressing gradients on positions.

A normal's gradient η − τx is linear in the coefficients, so the fit is least squares. It is exact
from any points if the conditional is normal, and matches its mean and variance from draws if not.
"""

from typing import NamedTuple, Self

import numpy as np

from mcmcjax.adaptation.scales import Group
from mcmcjax.adaptation.training import Points
from mcmcjax.core.triangular import Conditional, bounded_exp

_HUBS, _MOST_TERMS, _CANDIDATES, _MEMBERS_FOR_A_CHOICE = 6, 10, 24, 32
# The share of the members' unexplained gradients that a term must explain. A member that becomes
# a hub loses its own scale, so it must explain more.
_LEAST_GAIN, _LEAST_GAIN_OF_A_MEMBER = 0.03, 0.25
_RIDGE = 1e-11


class Form(NamedTuple):
    """A group, with the terms cᵏ·hub of its η as pairs (k, hub).

    If it `is_pinned`, the prior's mean is exactly zero, or the hub of the one term in c². Any error
    in that mean would be many sd deep in a neck.
    """

    group: Group
    terms: tuple[tuple[int, int], ...] = ()
    is_pinned: bool = False

    def pinned(self) -> Self:
        first = [term for term in self.terms if term[0] == 2][:1]
        return type(self)(self.group, (*first, *(t for t in self.terms if t[0] < 2)), True)

    def around(self, hub: int) -> Self:
        """Pinned, with a member as the mean of the others' prior."""
        if len(members := self.group.members[self.group.members != hub]) < 2:
            return self.pinned()
        return type(self)(self.group._replace(members=members), ((2, hub),), True)

    def prior_means(self) -> list[int]:
        return [hub for power, hub in self.terms if power == 2 and self.is_pinned]

    def with_hubs(self, points: Points, is_earlier: np.ndarray) -> Self:
        """With terms added one by one, each the best for the members together."""
        form, x = self, points.x - np.median(points.x, 0)
        while self.group.offset is None and len(form.terms) < _MOST_TERMS:
            members = form.group.members
            some = members[:: -(-len(members) // _MEMBERS_FOR_A_CHOICE)]
            is_member = np.isin(np.arange(x.shape[1]), members) & (len(members) > 1)
            is_allowed = np.array([is_earlier, is_earlier, is_earlier | is_member])
            is_allowed[:, form.group.scale] = False
            if len(hubs := {hub for _, hub in form.terms}) == _HUBS:
                is_allowed &= np.isin(np.arange(x.shape[1]), list(hubs))
            gains, terms = _Regression.of(form, points, some).gains(
                x, points.is_held_out, is_allowed
            )
            gains = gains - np.where(is_member[terms[1]], _LEAST_GAIN_OF_A_MEMBER, _LEAST_GAIN)
            if not gains.max(initial=0) > 0:
                break
            power, hub = (int(column[gains.argmax()]) for column in terms)
            group = form.group._replace(members=members[members != hub])
            form = type(self)(group, (*form.terms, (power, hub)))
            is_earlier = is_earlier | (np.arange(x.shape[1]) == hub)
        return form

    def fitted(self, points: Points) -> Conditional:
        members, size = self.group.members, points.x.shape[1]
        regression = _Regression.of(self, points, members)
        precisions, pulls = regression.solution()
        hubs = list(dict.fromkeys(hub for _, hub in self.terms))
        slopes, centre = np.zeros((1 + max(_HUBS, len(hubs)), 3, size)), np.median(points.x, 0)
        slopes[0][:, members] = pulls[:3]
        for (power, hub), pull in zip(self.terms, pulls[3:], strict=True):
            slopes[1 + hubs.index(hub), power, members] = pull
            slopes[0, power, members] -= pull * centre[hub]
        if self.is_pinned:
            slopes[0, 2, members] = -precisions[1] * centre[members]
            slopes[1 : 1 + len(self.prior_means()), 2, members] = precisions[1]

        def spread(values: np.ndarray, outside: np.ndarray | float) -> np.ndarray:
            whole = np.zeros((*values.shape[:-1], size), values.dtype) + outside
            whole[..., members] = values
            return whole

        scales, exponents = self.group.scales(members), np.array(self.group.exponents)[:, None]
        scales = scales[:, :1] if self.group.offset is None else spread(scales, scales[:, :1])
        return Conditional(
            scales.astype(np.int32),
            exponents,
            -(exponents * centre[scales]).sum(0),
            np.array(hubs + [scales[0, 0]] * (_HUBS - len(hubs)), np.int32),
            spread(centre[members], 0.0),
            spread(precisions, np.array([[1.0], [0.0]])),
            slopes,
        )


class _Regression(NamedTuple):
    """Each member's least squares, with axes (member, point, ...). τ's two features come first."""

    features: np.ndarray
    gradient: np.ndarray
    factor: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, form: Form, points: Points, members: np.ndarray) -> Self:
        """Weighted by one over the precision of a first fit, and less where that fit is far off."""
        x = (points.x - np.median(points.x, 0)).T
        log_factor = np.tensordot(form.group.exponents, x[form.group.scales(members)], 1)
        c, own = np.asarray(bounded_exp(log_factor)), x[members]
        free = 0.0 if form.is_pinned else c**2
        powers = c**0, c, free * c**0
        residual = (
            points.x.T[members] - points.x.T[form.prior_means()].sum(0) if form.is_pinned else own
        )
        columns = -own, -residual * c**2, *powers, *(powers[k] * x[hub] for k, hub in form.terms)
        gradient = points.gradient.T[members]
        first = cls(np.stack(columns, -1), gradient, c, 1 / (1 + c**2))
        first = first._replace(weights=first.weights * _tamed(first.weights * gradient**2))
        coefficients = _solve(first.features, gradient, first.weights)
        precisions = _positive(coefficients[:, :2], first)
        weights = 1 / (precisions[:, :1] + precisions[:, 1:] * c**2)
        residuals = gradient - np.matvec(first.features, coefficients)
        return first._replace(weights=weights * _tamed(weights * residuals**2))

    def solution(self) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients of τ and of η, with axes (coefficient, member)."""
        precisions = _positive(_solve(self.features, self.gradient, self.weights)[:, :2], self)
        rest = self.gradient - np.matvec(self.features[..., :2], precisions)
        return precisions.T, _solve(self.features[..., 2:], rest, self.weights).T

    def gains(
        self, x: np.ndarray, is_held_out: np.ndarray, is_allowed: np.ndarray
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Some promising terms, each with the mean share of the residuals that it would explain.

        A term counts only as far as both halves of the chains agree on it.
        """
        coefficients = _solve(self.features, self.gradient, self.weights)
        residuals = self.gradient - np.matvec(self.features, coefficients)
        left = np.vecdot(self.weights, residuals**2 + 1e-8 * self.gradient**2)[:, None]
        powers = self.factor[0] ** np.arange(3)[:, None, None]
        overlaps = (powers * self.weights * residuals) @ x
        norms = (powers**2 * self.weights) @ x**2
        promise = np.nan_to_num((overlaps**2 / norms / left).mean(1)) * is_allowed
        best = np.argsort(-promise, None)[: min(_CANDIDATES, np.count_nonzero(promise))]
        k, hubs = np.unravel_index(best, promise.shape)
        overlaps, norms = overlaps[k, :, hubs].T, norms[k, :, hubs].T
        terms = powers[k, 0].T * x[:, hubs]
        cross = (self.features * self.weights[..., None]).mT @ terms
        explained = _normal_equations(self.features, self.weights, cross)
        new, some = norms - (cross * explained).sum(1), self.weights * residuals * is_held_out
        part = some @ terms - np.vecmat(np.vecmat(some, self.features), explained)
        shares = np.where(new > 1e-9 * norms, 4 * part * (overlaps - part) / new / left, 0.0)
        return shares.clip(-1, 1).mean(0), (k, hubs)


def _solve(features: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _normal_equations(features, weights, features.mT @ (weights * values)[..., None])[..., 0]


def _normal_equations(features: np.ndarray, weights: np.ndarray, right: np.ndarray) -> np.ndarray:
    gram = (features * weights[..., None]).mT @ features
    norms = np.sqrt(np.einsum("...ii->...i", gram))[..., None] + 1e-150
    gram = gram / norms / norms.mT + _RIDGE * np.eye(gram.shape[-1])
    return np.linalg.solve(gram, right / norms) / norms


def _positive(precisions: np.ndarray, regression: _Regression) -> np.ndarray:
    """τ₀ and τ₁, neither negative. Where both were, τ is one over the variance."""
    precisions = np.fmax(precisions, 0)
    precisions[:, 0] += ~precisions.any(1) / regression.features[..., 0].var(1)
    return precisions


def _tamed(squares: np.ndarray) -> np.ndarray:
    """Weights that keep a few wild values from deciding a fit."""
    limit = 50 * np.median(squares, -1, keepdims=True) + 1e-150
    return limit / np.maximum(squares, limit)
