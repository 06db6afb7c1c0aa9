"""Laplace's approximation of many latents given a few hyperparameters, from gradients alone.

The latents' precision is a sparse matrix if the Hessian is one, or else a diagonal one. The
most extreme remaining directions then get scales of their own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
lazy from scipy import sparse

from mcmcjax.adaptation.covariance import principal_directions
from mcmcjax.adaptation.dissection import sparse_root
from mcmcjax.adaptation.training import Gradients, Points, spread, stiffness
from mcmcjax.core.arrays import evenly_spaced
from mcmcjax.core.field import Field, monomials
from mcmcjax.core.preconditioner import Diagonal, LowRank, Preconditioner
from mcmcjax.core.transform import Transform

type _Columns = Callable[[np.ndarray], sparse.csr_array]

_MOST_HYPERPARAMETERS, _LONGEST_STEP = 6, 0.3
_PROBES, _MOST_RANK, _DIFFERENCE = 16, 64, 0.03
# A direction gets a scale of its own if its eigenvalue lies outside the first two of these.
_STIFF, _WIDE, _WIDEST = 2.5, 0.6, 0.04
_GAIN = 10  # in the condition number, which pays for the cost of applying the map
_USUAL_CONDITION = 1000.0  # under a nonlinear map, where it is not measured
_MOST_MISFIT = 30  # a squared whitened gradient, where the map puts the latents' mode
# In a Hessian with a unit diagonal: a link, how many a usual coordinate may have, and the least
# eigenvalue that comes from a dense term such as a soft sum to zero.
_LEAST_LINK, _MOST_LINKS, _DENSE_TERM = 0.005, 32, 16
_VALUES_AT_ONCE, _POWERS, _STEPS_TO_A_MODE = 1 << 20, 6, 24


class _Latents(NamedTuple):
    """The gradient in w at some hyperparameters, where the latents are centre + root·w."""

    gradients: Gradients
    order: np.ndarray  # the hyperparameters' indices, and then the latents'
    centre: np.ndarray  # in that order, with any batch axes
    size: int
    roots: tuple[Any, ...]  # linear maps, from w outwards

    def at(self, w: np.ndarray) -> np.ndarray:
        for root in self.roots:
            w = root.forward(w)
        return self.centre + np.pad(w, [(0, 0)] * (w.ndim - 1) + [(len(self.order) - self.size, 0)])

    def __call__(self, w: np.ndarray) -> np.ndarray:
        x = self.at(w)
        gradient = self.gradients(x.reshape(-1, x.shape[-1])[:, np.argsort(self.order)])
        gradient = np.nan_to_num(gradient[:, self.order[-self.size :]])
        for root in reversed(self.roots):
            gradient = root.pull(gradient)
        return gradient.reshape(*x.shape[:-1], self.size)

    def curvature(self, vectors: np.ndarray) -> np.ndarray:
        """The negative Hessian times vectors of about unit length."""
        return np.subtract(*self(np.multiply.outer([-1, 1], vectors) * _DIFFERENCE)) / (
            2 * _DIFFERENCE
        )

    def moved_to(self, centre: Any) -> Self:
        return self._replace(centre=centre)


def fit(
    gradients: Gradients,
    draws: Points,
    is_scalar: np.ndarray,
    present: Transform,
    rng: np.random.Generator,
) -> Field | None:
    """The map, if on held-out chains it is far less stiff than the `present` one."""
    if isinstance(present, Field) and _still_fits(present, draws):
        return None
    sd = spread(draws.x)
    count = min(is_scalar.sum() or _MOST_HYPERPARAMETERS, _MOST_HYPERPARAMETERS)
    ranked = np.lexsort([-stiffness(draws.gradient * sd), ~is_scalar])
    order = np.concatenate([ranked[:count], np.sort(ranked[count:])])
    size, held_out = len(order) - count, evenly_spaced(draws.x[draws.is_held_out], 8)
    before = _USUAL_CONDITION
    if isinstance(present, Preconditioner):
        whole = _Latents(gradients, np.arange(len(sd)), held_out, len(sd), (present,))
        before = _largest_eigenvalue(whole, rng) * _largest_variance(draws, order[count:], present)
    if before < _GAIN * _STIFF:
        return None

    centre = _central_mean(draws.x[~draws.is_held_out], order[:count])[order]
    widths = np.fmin(1 / spread(draws.gradient), sd)[order[count:]]
    latents = _Latents(gradients, order, centre, size, (Diagonal(widths),))
    columns = _hessian_columns(latents, rng)
    links = np.quantile(np.diff(columns(rng.choice(size, 2 * _PROBES)).indptr), 0.75)
    if links <= 1:
        return None
    found = _through_sparse_root(latents, columns) if links <= _MOST_LINKS else None
    latents = found or latents._replace(roots=(Diagonal(sd[order[count:]]),))
    rank = _PROBES if found else min(_MOST_RANK, size // 4)
    values, directions = _extreme_directions(latents, rank, rng)
    is_off = (values > _STIFF) | (values < _WIDE)
    low_rank = LowRank(np.ones(size), directions[:, is_off], values[is_off].clip(_WIDEST) ** -0.5)
    latents = latents._replace(roots=(low_rank, *latents.roots))
    if before < _GAIN * _largest_eigenvalue(latents.moved_to(held_out[:, latents.order]), rng):
        return None
    field = _field(latents, np.fmin(sd[order[:count]], _LONGEST_STEP), rng)
    return field if _misfit(field, latents, draws) < _MOST_MISFIT else None


def _misfit(field: Field, latents: _Latents, draws: Points) -> float:
    """How far the map misses the latents' mode at the most extreme hyperparameters of the draws.

    A chain that is far from where the map holds would stick there.
    """
    t = field.inverse(draws.x)[:, : len(field.log_scales)]
    modes = monomials(t[[*t.argmin(0), *t.argmax(0)]]) @ field.means
    gradient = latents.moved_to(modes)(np.zeros(latents.size))
    return float(np.vecdot(gradient, gradient).max())


def _still_fits(field: Field, draws: Points) -> bool:
    """Whether the hyperparameters lie about where the map was fitted."""
    t = np.asarray(field.inverse(draws.x))[:, : len(field.log_scales)]
    return bool((np.abs(np.median(t, 0)) < 1 + 2 * spread(t)).all())


def _central_mean(x: np.ndarray, hyperparameters: np.ndarray) -> np.ndarray:
    """The mean of the draws whose hyperparameters are most usual."""
    own = x[:, hyperparameters]
    distances = (((own - np.median(own, 0)) / spread(own)) ** 2).sum(1)
    return np.asarray(x[np.argsort(distances)[: len(x) // 4]].mean(0))


def _largest_variance(draws: Points, latents: np.ndarray, covariance: Preconditioner) -> float:
    """That of the whitened latents of held-out chains, along the others' widest direction."""
    is_latent = np.isin(np.arange(draws.x.shape[1]), latents)
    z = covariance.inverse((draws.x - draws.x.mean(0)) * is_latent)
    direction = principal_directions(z[~draws.is_held_out], 1)
    return max(float((z[draws.is_held_out] @ direction).var()), 1.0)


def _largest_eigenvalue(latents: _Latents, rng: np.random.Generator) -> float:
    """Its median over a batch of centres, by power iteration."""
    vectors = rng.standard_normal((len(latents.centre), latents.size))
    for _ in range(_POWERS):
        vectors = latents.curvature(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    return float(np.median(np.linalg.norm(vectors, axis=1)))


def _extreme_directions(
    latents: _Latents, rank: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """About those eigenvalues of the Hessian that are furthest from one, with their vectors."""
    basis = rng.standard_normal((latents.size, rank)) / latents.size**0.5
    for _ in range(2):
        basis = np.linalg.qr(latents.curvature(basis.T).T - basis)[0]
    projected = latents.curvature(basis.T) @ basis
    values, vectors = np.linalg.eigh((projected + projected.T) / 2)
    return values, basis @ vectors


def _hessian_columns(latents: _Latents, rng: np.random.Generator) -> _Columns:
    """A function from indices to those columns, without small entries and a few dense terms."""
    size, slope = latents.size, latents(np.zeros(latents.size))
    values, vectors = _extreme_directions(latents, _PROBES, rng)
    values, dense = values[values > _DENSE_TERM], vectors[:, values > _DENSE_TERM]

    def columns(indices: np.ndarray) -> sparse.csr_array:
        steps = 3 * _DIFFERENCE * (indices[:, None] == np.arange(size))
        hessian = (slope - latents(steps)) / (3 * _DIFFERENCE)
        hessian -= dense[indices] * (values - 1) @ dense.T
        return sparse.csr_array(np.where(np.abs(hessian) > _LEAST_LINK, hessian, 0))

    return columns


def _through_sparse_root(latents: _Latents, columns: _Columns) -> _Latents | None:
    size = latents.size
    batches = np.array_split(np.arange(size), 1 + size**2 // _VALUES_AT_ONCE)
    hessian = sparse.vstack([columns(indices) for indices in batches], "csr")
    scale = sparse.diags_array(np.abs(hessian.diagonal()).clip(_LEAST_LINK) ** -0.5)
    widths = latents.roots[0].scale * scale.diagonal()
    if not (found := sparse_root((scale @ (hessian + hessian.T) @ scale / 2).tocsr(), widths)):
        return None
    count = len(latents.order) - size
    places = np.concatenate([np.arange(count), count + found[1]])
    return latents._replace(
        order=latents.order[places], centre=latents.centre[places], roots=found[:1]
    )


def _field(latents: _Latents, steps: np.ndarray, rng: np.random.Generator) -> Field:
    """The map through the latents' modes and curvatures at a few steps of the hyperparameters."""
    count, (low_rank, root) = len(steps), latents.roots
    axes, (first, second) = np.eye(count), np.triu_indices(count, 1)
    t = np.concatenate([axes, -axes, np.zeros((1, count)), axes[first] + axes[second]])
    modes = _modes(
        latents.moved_to(latents.centre + np.pad(t * steps, [(0, 0), (0, latents.size)]))
    )

    # Random signs times the change of the curvature along them estimate that change's diagonal.
    directions = low_rank.directions
    across = rng.choice([-1.0, 1.0], (_PROBES, latents.size))
    along = rng.choice([-1.0, 1.0], (_PROBES, directions.shape[1]))
    probes = across + (along - across @ directions) @ directions.T
    sides = latents.moved_to(modes[: 2 * count].reshape(2, count, 1, -1))
    length = latents.size**0.5
    change = -np.subtract(*sides.curvature(probes[None, None] / length)) * length / 4
    log_stretches = (change @ directions * along).mean(1)
    log_scales = ((change - change @ directions @ directions.T) * across).mean(1)
    return Field(
        np.linalg.solve(monomials(t), modes),
        directions,
        np.vstack([np.log(low_rank.stretch), log_stretches - log_scales @ directions**2]),
        log_scales,
        root,
        np.argsort(latents.order).astype(np.int32),
    )


def _modes(latents: _Latents) -> np.ndarray:
    """The latents' mode at each centre, by gradient steps of Barzilai and Borwein's length."""
    w = np.zeros((len(latents.centre), latents.size))
    gradient, rate = latents(w), np.full((len(w), 1), 1 / _STIFF)
    for _ in range(_STEPS_TO_A_MODE):
        step = rate * gradient
        w, change = w + step, gradient - (gradient := latents(w + step))
        rate = np.nan_to_num(np.vecdot(step, change) / np.vecdot(change, change))
        rate = np.abs(rate).clip(0.01, 4)[:, None]
    return latents.at(w)
