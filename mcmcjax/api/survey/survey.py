"""The record of where a run has been, and whether its draws agree with it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from mcmcjax.api.backend import Backend
from mcmcjax.api.checks.health import Health
from mcmcjax.api.describe import describe_point
from mcmcjax.api.problems import Problem
from mcmcjax.api.survey.sketch import Sketch
from mcmcjax.core.arrays import Array, cast_floats, evenly_spaced, namespace, rebuild, take
from mcmcjax.core.euclidean import Point
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import fetch, one_blas_thread
from mcmcjax.core.mixture import Mixture
from mcmcjax.core.preconditioner import Dense, Preconditioner
from mcmcjax.core.target import Target
from mcmcjax.core.transform import Composed, Transform
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block
from mcmcjax.engine.landmarks import Landmarks, best_of_each, has_odd_slope
from mcmcjax.kernels.jumps import JumpState

# Each mode takes a Hessian, and without gradients that takes 2d² evaluations.
_MOST_COORDINATES, _MOST_DIFFERENCED, _DIFFERENCE = 1000, 30, 1e-7
_MOST_UNREAD = 400  # in a longer run, a visit is repeated or shows in R-hat
_MOST_STARTS, _DRAWS, _MOST_LABELS = 256, 64, 8
_CENTRE_DRAWS = 512  # an error of the centre lowers the normal's peak by half its squared length
# A region is missed if it has less than a share of its rough weight, where ten effective draws were
# due. Jumps that reach it at all know its weight better than the sketch does.
_LEAST_SHARE, _LEAST_EXPECTED = {False: 0.25, True: 0.01}, 10


class Survey(NamedTuple):
    """What a run has seen, and the sketch of the target that this led to, if it needs one."""

    seen: Landmarks | None = None  # None where the kernel or the dimension allows no survey
    depth: int = 0  # of the last look at these draws: 1 for a quick one, and 2 for a thorough one
    sketch: Sketch | None = None
    visits: Any = 0.0  # of the draws, to each of its components
    unread: int = 0  # how many of the last points in `seen` came after that look
    transform: Transform | None = None  # if the kernel moves z, where all these points then lie

    @classmethod
    def start(cls, backend: Backend, chains: Chains, init: Any) -> Self:
        """With the starts on record, and the point that they were dispersed around."""
        states = chains.states
        if not (isinstance(states, Point) and hasattr(chains.kernel, "covariance")):
            return cls()
        if chains.kernel.estimates_density:
            return cls()
        can_difference = states.x.dtype == np.float64 and chains.dimension <= _MOST_DIFFERENCED
        if chains.dimension > _MOST_COORDINATES or (states.gradient is None and not can_difference):
            return cls()
        if init is None:
            return cls(backend.get(_some_starts, states))
        at_init = backend.evaluate(chains, take(init, None))
        # Dispersed starts are shared by whole superchains, of which there are at most 64.
        return cls(
            Landmarks(at_init.x, at_init.log_density).plus(backend.get(_some_states, states))
        )

    def with_landmarks(self, landmarks: Landmarks | None) -> Self:
        if not (self.seen and landmarks):
            return self
        return self._replace(seen=self.seen.plus(landmarks), unread=self.unread + len(landmarks.x))

    def noting(self, backend: Backend, chains: Chains, block: Block) -> Self:
        """With the least expected points of a block on record."""
        if self.seen is None or self.unread > _MOST_UNREAD:
            return self
        if self.sketch:
            return self.with_landmarks(
                backend.get(_unexplained, block.inner(), self.sketch.mixture)
            )
        return self.with_landmarks(
            backend.get(Landmarks.of, block.inner(), chains.kernel.covariance)
        )

    def through(self, transform: Transform) -> Self:
        """The same record, for a kernel that moves the z of another transform."""
        # Beyond the draws, a local map makes peaks that are no modes.
        if self.seen is None or transform.is_local:
            return type(self)(transform=transform)
        x, before = (self.transform or Composed()).push(self.seen.x.astype(float))
        z = transform.inverse(x)
        seen = Landmarks(z, self.seen.log_density - before + transform.log_jacobian(z))
        return type(self)(take(seen, np.isfinite(z).all(1)), transform=transform)

    def after(self, backend: Backend, chains: Chains, block: Block, depth: int) -> Self:
        """Weigh the record against a block. After a thorough look, its draws replace the record."""
        if self.seen is None:
            return self
        earlier, layout = self.sketch, Layout.of(backend.model.source.position)
        block, transform = block.inner(), self.transform or Composed()
        draws = backend.get(_some_draws, block)
        if earlier:
            heaviest = take(earlier.mixture, earlier.mixture.log_masses.argmax())
            centre, covariance = heaviest.means, Dense(heaviest.factors)
        else:
            covariance = cast_floats(fetch(chains.kernel.covariance), float)
            centre = backend.get(_centre, block, chains.kernel.covariance).astype(float)
        frame = _Frame(centre, covariance)

        evaluate = functools.partial(
            frame.evaluate, lambda x: backend.points_at(chains, layout.unravel(x), self.transform)
        )

        def relabel(z: np.ndarray) -> np.ndarray:
            x = transform.forward(centre + covariance.forward(z))
            swapped = transform.inverse(_relabelled(backend.model.target, layout, x))
            return np.asarray(covariance.inverse(swapped - centre))

        rng = np.random.default_rng([*fetch(chains.seed).tolist(), int(fetch(chains.clock))])
        with one_blas_thread():
            # A second quick look is at the latest points only.
            is_first = depth > self.depth or depth > 1
            points = (
                frame.whitened(draws),
                frame.whitened(
                    take(self.seen, slice(0 if is_first else len(self.seen.x) - self.unread, None))
                ),
            )
            found = Sketch.of(
                evaluate, relabel, *points, earlier and frame.inward(earlier), depth * is_first, rng
            )
        seen = take(draws, slice(_DRAWS // 4))
        surveyed = self._replace(
            seen=seen if found or depth > 1 else self.seen.plus(seen),
            depth=max(depth, self.depth),
            unread=0,
        )
        return surveyed._replace(sketch=frame.outward(found), visits=0.0) if found else surveyed

    def counting(self, backend: Backend, block: Block) -> Self:
        """With a block of draws among the visits."""
        if self.sketch is None:
            return self
        return self._replace(
            visits=self.visits + backend.get(_visits, block.inner(), self.sketch.mixture)
        )

    def problem(self, health: Health, jumps: bool, has_failed: bool) -> Problem | None:
        """Name a region whose mass the draws lack, or on which a run without jumps failed."""
        if self.sketch is None or not np.any(self.visits):
            return None
        (mixture, rungs), record = self.sketch, health.record
        counted = health.ess * self.visits.sum() / (record.tally.steps * record.chains)
        weights, shares = np.asarray(mixture.weights), self.visits / self.visits.sum()
        is_missed = (shares < _LEAST_SHARE[jumps] * weights) & (counted * weights > _LEAST_EXPECTED)
        if has_failed and not jumps and len(weights) - rungs > 1:
            is_missed = shares < weights
        if not is_missed[: len(weights) - rungs].any():
            return None
        missed, model = (
            np.argmax((is_missed * weights)[: len(weights) - rungs]),
            record.backend.model,
        )
        x = (self.transform or Composed()).forward(mixture.means[missed])
        position = Layout.of(model.source.position).unravel(x)
        return Problem(
            "multimodal",
            f"A separate mode or a wide tail holds about {weights[missed]:.0%} of the mass, and "
            f"{shares[missed]:.1%} of the draws. It lies around "
            f"{describe_point(model.target, position)}.",
            "Use kernel=mj.Tempering()."
            if jumps
            else "Leave `kernel` out, since the automatic sampler jumps between modes.",
        )


class _Frame(NamedTuple):
    """The whitened space z, where x = centre + covariance.forward(z)."""

    centre: Array
    covariance: Preconditioner

    def evaluate(
        self, points_at: Callable[[Array], Point], z: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log densities and gradients. They are -inf and zero where either is not finite."""
        if not len(z):
            return np.empty(0), np.empty(z.shape)
        states = points_at(self.centre + self.covariance.forward(z))
        values = states.log_density.astype(float)
        if states.gradient is None:
            beside = (z[:, None] + _DIFFERENCE * np.eye(z.shape[1])).reshape(-1, z.shape[1])
            others = points_at(self.centre + self.covariance.forward(beside)).log_density
            gradients = (others.reshape(z.shape) - values[:, None]) / _DIFFERENCE
        else:
            gradients = self.covariance.pull(states.gradient.astype(float))
        is_finite = np.isfinite(values + gradients.sum(-1))
        return np.where(is_finite, values, -np.inf), np.where(is_finite[:, None], gradients, 0.0)

    def whitened(self, points: Landmarks) -> Landmarks:
        z = self.covariance.inverse(points.x - self.centre)
        return Landmarks(z, points.log_density.astype(float))

    def inward(self, sketch: Sketch) -> Sketch:
        means = self.covariance.inverse(sketch.mixture.means - self.centre)
        return _mapped(sketch, means, self.covariance.inverse(sketch.mixture.factors.mT).mT)

    def outward(self, sketch: Sketch) -> Sketch:
        means = self.centre + self.covariance.forward(sketch.mixture.means)
        return _mapped(sketch, means, self.covariance.forward(sketch.mixture.factors.mT).mT)


def _mapped(sketch: Sketch, means: Array, factors: Array) -> Sketch:
    """The sketch after a linear map, with the same density at the same points."""
    heights = sketch.mixture.log_masses - sketch.mixture.log_determinants
    parts = map(Mixture.normal, (heights + np.linalg.slogdet(factors)[1]).tolist(), means, factors)
    return sketch._replace(mixture=Mixture.of(list(parts)))


def _relabelled(target: Target, layout: Layout, x: Array) -> Array:
    """Some points with two entries swapped at once in all parameters that have that many."""
    params, swapped = target.constrain(layout.unravel(x)), [x[:0]]
    counts = {leaf.shape[1] for leaf in jax.tree.leaves(params) if leaf.ndim > 1}
    for count in sorted(counts & set(range(2, _MOST_LABELS + 1))):
        for pair in map(list, itertools.combinations(range(count), 2)):
            order = np.arange(count)
            order[pair] = pair[::-1]
            leaves = (
                constraint.unconstrain(leaf[:, order] if leaf.shape[1:2] == (count,) else leaf)
                for _, constraint, leaf in target.parameters(params)
            )
            swapped.append(layout.ravel(rebuild(params, leaves)))
    points = np.concatenate(swapped)
    return points[np.isfinite(points).all(1)]


def _some_starts(states: Point) -> Landmarks:
    return evenly_spaced(Landmarks(states.x, states.log_density), _MOST_STARTS)


def _some_states(states: Point) -> Landmarks:
    return evenly_spaced(Landmarks(states.x, states.log_density), _DRAWS)


def _unexplained(block: Block, mixture: Mixture) -> Landmarks:
    points, xp = _points(block), namespace(block)
    excess = xp.where(block.filled, points.log_density - mixture.log_density(points.x), -np.inf)
    highest, states = take(points, best_of_each(excess, _DRAWS // 8)), block.rows.states
    if not isinstance(states, JumpState) or states.inner.gradient is None:
        return highest
    is_odd = block.filled & has_odd_slope(states.inner.x, states.inner.gradient)
    return highest.plus(points.marked(is_odd, excess))


def _centre(block: Block, covariance: Preconditioner) -> Array:
    """The median of the whitened draws. That of correlated coordinates may lie off their ridge."""
    x = _some_draws(block, _CENTRE_DRAWS).x
    return x[0] + covariance.forward(namespace(x).median(covariance.inverse(x - x[0]), 0))


def _some_draws(block: Block, count: int = _DRAWS) -> Landmarks:
    chains = block.rows.infos.acceptance_rate.shape[1]
    rows = namespace(block).arange(count) * block.steps // count
    return take(_points(block), (rows, np.arange(count) * max(chains // count, 1) % chains))


def _points(block: Block) -> Landmarks:
    states = block.rows.states
    x = (
        states.x
        if isinstance(states, Point)
        else Layout.of(states.position, 2).ravel(states.position)
    )
    return Landmarks(x, states.log_density)


def _visits(block: Block, mixture: Mixture) -> Array:
    xp, x = namespace(block), _points(block).x
    return xp.where(block.filled[..., None], xp.exp(mixture.log_shares(x)), 0.0).sum((0, 1))
