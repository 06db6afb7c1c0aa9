"""The preconditioner, from positions x and gradients g pooled over chains.

It minimises the Fisher divergence from a standard normal, by solving Σ·Cov(g)·Σ = Cov(x)
(Seyboldt, Carlson, Carpenter, arXiv:2603.18845). For a Gaussian target that is exact from any cloud
of more than d points, in equilibrium or not. Without gradients, Σ = Cov(x).

Each fit works in the space that the last one whitened. That makes it independent of the
parameters' units, keeps its matrices well conditioned in float32, and leaves the directions that
a window did not explore as they were.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.step_size import bounded
from mcmcjax.adaptation.window import Window
from mcmcjax.core.arrays import LARGEST, SMALLEST, Array, evenly_spaced, namespace, select
from mcmcjax.core.euclidean import DenseWithInverse, Point, with_inverse
from mcmcjax.core.preconditioner import FORMS, Dense, Diagonal, LowRank, Preconditioner

DENSE_LIMIT = 200
LOW_RANK_LIMIT = 20_000
# In equilibrium sd(x)·sd(g) ≥ 1, unless a wall does the confining. Floors on that product stop a
# flat or linear direction from getting an infinite scale. That of burn-in lets scales grow fast.
PRODUCT_FLOOR, BURN_IN_PRODUCT_FLOOR = 0.25, 1e-3
RIDGE = 1e-4
_STARTS_FOR_A_FIT = 128


class Cloud(NamedTuple):
    """Centred positions and gradients with axes (row, chain, d), scaled so that sums are means."""

    x: Array
    gradient: Any

    @classmethod
    def of(cls, window: Window, covariance: Preconditioner) -> Self:
        """The window's points, with those that would outweigh the rest pulled in."""
        xp, states = namespace(window), window.states
        gradient = None if states.gradient is None else window.centred(states.gradient)
        cloud = cls(window.centred(states.x), gradient)
        tamed = [window.tamed_weights(v) for v in cloud.whitened(covariance) if v is not None]
        weights = xp.minimum(tamed[0], tamed[-1])
        # Scaling x and g alike keeps the linear relation that a Gaussian gives them.
        return cloud.apply(lambda v: v * xp.sqrt(weights / window.weights.sum())[..., None])

    def apply(self, to_x: Any, to_gradient: Any = None) -> Self:
        gradient = None if self.gradient is None else (to_gradient or to_x)(self.gradient)
        return type(self)(to_x(self.x), gradient)

    def whitened(self, covariance: Preconditioner) -> Self:
        return self.apply(covariance.inverse, covariance.pull)

    def halves(self) -> tuple[Self, Self]:
        """Two clouds of different chains, or of different times if there is one chain."""
        rows, chains = self.x.shape[:2]
        axis = np.s_[:,] if chains > 1 else ()
        middle = (chains if chains > 1 else rows) // 2
        first, second = (*axis, slice(middle)), (*axis, slice(middle, None))
        return self.apply(lambda v: v[first] * 2**0.5), self.apply(lambda v: v[second] * 2**0.5)


class Covariance(Adapter):
    """Refits `kernel.covariance` after each window, and carries the step size over to it."""

    change: float | Any = LARGEST  # in the last refit, over what is usual, on a log scale

    @classmethod
    def start(cls, kernel: Any, form: str | None, states: Point) -> tuple[Self, Any]:
        dimension = states.x.shape[-1]
        form = form or _automatic_form(dimension, states.gradient is not None)
        return cls(), kernel.replace(covariance=FORMS[form].from_scale(_first_scale(states)))

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        xp, old = namespace(window), kernel.covariance
        new = fit(old, window.of_some_chains())

        # Taking the new fit as the truth, this is how much stiffer the old one made the target.
        probes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (32, *old.shape))
        shrinkage = xp.sqrt((new.inverse(old.forward(probes)) ** 2).mean(0))
        growth = xp.sqrt((old.inverse(new.forward(probes)) ** 2).mean(0))
        stiffness = xp.sqrt((shrinkage**2).mean())
        usable = xp.isfinite(stiffness * growth.max()) & (stiffness > 0)
        change = xp.maximum(shrinkage.max(), growth.max())
        largest_step = 2 * kernel.optimum(*old.shape)[0]
        step_size = bounded(kernel, xp.clip(kernel.step_size * stiffness, SMALLEST, largest_step))
        adapter = self.with_arrays(
            change=xp.log(change) / xp.log(xp.where(window.burning_in, 3.0, 1.6))
        )
        return adapter, kernel.with_arrays(
            covariance=select(usable, new, old),
            step_size=xp.where(usable, step_size, kernel.step_size),
        )

    def settled(self, tolerance: float) -> Any:
        return self.change < tolerance


def fit(old: Preconditioner, window: Window) -> Preconditioner:
    """The preconditioner, of the same form as `old`, that suits the window."""
    xp = namespace(window)
    cloud = Cloud.of(window, old)
    white = cloud.whitened(old)
    scale = _diagonal_fit(white, xp.where(window.burning_in, BURN_IN_PRODUCT_FLOOR, PRODUCT_FLOOR))
    if isinstance(old, Dense):
        root = _dense_fit(white.whitened(Diagonal(scale)), window, window.independent_draws)
        new = Dense(old.factor * scale @ root)
        return with_inverse(new) if isinstance(old, DenseWithInverse) else new
    if isinstance(old, LowRank):
        scale = old.scale * scale
        found, held_out = cloud.whitened(Diagonal(scale)).halves()
        return LowRank(scale, *_low_rank_fit(found, held_out, len(old.stretch), window))
    return Diagonal(old.forward(scale))


def principal_directions(vectors: Array, count: int) -> Array:
    """About the `count` orthonormal directions in which vectors spread most, by power iteration."""
    xp = namespace(vectors)
    rows = vectors.reshape(-1, vectors.shape[-1])
    rows = rows / xp.maximum(xp.abs(rows).max(), SMALLEST)
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], count), np.float32)
    for _ in range(4):
        basis, _ = xp.linalg.qr(rows.T @ (rows @ basis))
    return basis


def _automatic_form(dimension: int, has_gradient: bool) -> str:
    if 1 < dimension <= DENSE_LIMIT:
        return "dense"
    return "low_rank" if has_gradient and 1 < dimension <= LOW_RANK_LIMIT else "diagonal"


def _first_scale(states: Point) -> Array:
    """The diagonal fit to the starts, with medians so that no wild start decides it."""
    xp, states = namespace(states), evenly_spaced(states, _STARTS_FOR_A_FIT)
    if states.gradient is None:
        return xp.ones_like(states.x[0])
    x, g = (xp.median(xp.abs(v - xp.median(v, 0)), 0) for v in (states.x, states.gradient))
    known = (x > 0) & (g > 0) & xp.isfinite(g)
    variance = xp.where(known, x, 1.0) / xp.where(known, g, 1.0)
    return xp.sqrt(xp.clip(variance, SMALLEST, 1.0))


def _diagonal_fit(cloud: Cloud, floor: Array) -> Array:
    xp = namespace(cloud)
    sd = cloud.apply(lambda v: xp.sqrt((v**2).sum((0, 1))))
    product = 1.0 if sd.gradient is None else xp.maximum(sd.x * sd.gradient, floor)
    # A coordinate that stood still while others moved took steps below its own round-off.
    unmoved = xp.where((sd.x > 0).any(), BURN_IN_PRODUCT_FLOOR**-0.5, 1.0)
    return xp.where(sd.x > 0, xp.minimum(sd.x / xp.sqrt(product), LARGEST), unmoved)


def _dense_fit(cloud: Cloud, window: Window, draws: Array) -> Array:
    """The symmetric square root of Σ, for a cloud whose coordinates are standardised."""
    xp, dimension = namespace(cloud), cloud.x.shape[-1]
    x, gradient = cloud.apply(lambda v: v.reshape(-1, dimension).T @ v.reshape(-1, dimension))
    if gradient is None:
        trust = draws / (draws + dimension)
        return _power(trust * x + (1 - trust) * xp.eye(dimension), 0.5, RIDGE)

    ridge = RIDGE * xp.maximum(xp.trace(x) / dimension, SMALLEST)
    root_x = _power(x + ridge * xp.eye(dimension), 0.5, ridge)
    squared_product = root_x @ (gradient + ridge * xp.eye(dimension)) @ root_x
    # The least eigenvalue that sampling error alone would give a standard normal.
    edge = xp.maximum(1 - xp.sqrt(dimension / draws), 0.0) ** 2
    floor = xp.maximum(xp.where(window.burning_in, 0.0, PRODUCT_FLOOR * edge), ridge)
    return _power(root_x @ _power(squared_product, -0.5, floor**2) @ root_x, 0.5, RIDGE)


def _low_rank_fit(found: Cloud, held_out: Cloud, rank: int, window: Window) -> tuple[Array, Array]:
    """The widest and stiffest directions of some chains, with their scales in the other chains.

    A direction that stood out by chance gets a scale near one there, and so does no harm.
    """
    xp = namespace(found)
    if found.gradient is None:
        basis = principal_directions(found.x, rank)
    else:
        wide = principal_directions(found.x, rank - rank // 2)
        stiff = principal_directions(found.gradient, rank // 2)
        basis, _ = xp.linalg.qr(xp.concatenate([stiff, wide], axis=1))
    root = _dense_fit(held_out.apply(lambda v: v @ basis), window, window.independent_draws / 2)
    stretch, rotation = _eigh(root)
    return basis @ rotation, stretch


def _eigh(matrix: Array) -> tuple[Array, Array]:
    # NumPy raises on NaN, where JAX would pass it on for `refit` to turn down.
    xp = namespace(matrix)
    finite = xp.isfinite(matrix).all()
    values, vectors = xp.linalg.eigh(xp.where(finite, matrix, 0.0))
    return xp.where(finite, values, xp.nan), vectors


def _power(matrix: Array, exponent: float, least_eigenvalue: Any) -> Array:
    values, vectors = _eigh(matrix)
    return vectors * namespace(values).maximum(values, least_eigenvalue) ** exponent @ vectors.T
