"""The record of where a run has been, and whether its draws agree with it."""

from typing import Any, NamedTuple, Self

import numpy as np

from mcmcjax.api.backend import Backend
from mcmcjax.api.checks.health import Health
from mcmcjax.api.describe import describe_point
from mcmcjax.api.problems import Problem
from mcmcjax.api.survey.sketch import sketch
from mcmcjax.core.arrays import Array, cast_floats, evenly_spaced, namespace, take
from mcmcjax.core.euclidean import Point
from mcmcjax.core.layout import Layout
from mcmcjax.core.machine import fetch, one_blas_thread
from mcmcjax.core.mixture import Mixture
from mcmcjax.engine.chains import Chains
from mcmcjax.engine.evidence import Block
from mcmcjax.engine.landmarks import Landmarks

MOST_COORDINATES = 1000  # since each mode takes a Hessian
_MOST_STARTS, _DRAWS = 256, 64
# A region is missed if it has under a quarter of its weight, where ten effective draws were due.
_LEAST_SHARE, _LEAST_EXPECTED = 0.25, 10


class Survey(NamedTuple):
    """What a run has seen, and the sketch of the target that this led to, if it needs one."""

    seen: Landmarks | None = None  # None where the kernel or the dimension allows no survey
    depth: int = 0  # of the last look at these draws: 1 for a quick one, and 2 for a thorough one
    mixture: Mixture | None = None
    visits: Any = 0.0  # of the draws, to each of its components

    @classmethod
    def start(cls, backend: Backend, chains: Chains, init: Any) -> Self:
        """With the starts on record, and the point that they were dispersed around."""
        states = chains.states
        can_climb = isinstance(states, Point) and states.gradient is not None
        if not (can_climb and chains.dimension <= MOST_COORDINATES):
            return cls()
        if init is None:
            return cls(backend.get(_some_starts, states))
        at_init = backend.evaluate(chains, take(init, None))
        # Dispersed starts are shared by whole superchains, of which there are at most 64.
        return cls(
            Landmarks(at_init.x, at_init.log_density).plus(backend.get(_some_states, states))
        )

    def with_landmarks(self, landmarks: Landmarks | None) -> Self:
        return self._replace(seen=self.seen.plus(landmarks)) if self.seen and landmarks else self

    def after(self, backend: Backend, chains: Chains, block: Block, depth: int) -> Self:
        """Weigh what has been seen against a block of draws. Those then stand for all of it."""
        if self.seen is None or self.mixture is not None:
            return self
        draws, latest = backend.get(_draws_and_landmarks, block, chains.kernel.covariance)
        covariance = cast_floats(fetch(chains.kernel.covariance), float)
        centre, layout = np.median(draws.x, 0).astype(float), chains.states.layout

        def evaluate(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if not len(z):
                return np.empty(0), np.empty(z.shape)
            states = backend.evaluate(chains, layout.unravel(centre + covariance.forward(z)))
            gradients = covariance.pull(states.gradient.astype(float))
            is_finite = np.isfinite(states.log_density + gradients.sum(-1))
            values = np.where(is_finite, states.log_density.astype(float), -np.inf)
            return values, np.where(is_finite[:, None], gradients, 0.0)

        def whitened(points: Landmarks) -> Landmarks:
            return Landmarks(
                covariance.inverse(points.x - centre), points.log_density.astype(float)
            )

        rng = np.random.default_rng([*fetch(chains.seed).tolist(), int(fetch(chains.clock))])
        with one_blas_thread():
            found = sketch(
                evaluate, whitened(draws), whitened(self.seen.plus(latest)), depth > 1, rng
            )
        if found is None:
            return type(self)(evenly_spaced(draws, 16), depth)
        factors = covariance.forward(found.factors.mT).mT
        parts = map(
            Mixture.normal,
            found.log_masses + covariance.log_jacobian(centre),
            centre + covariance.forward(found.means),
            factors,
        )
        return type(self)(self.seen, depth, Mixture.of(list(parts)))

    def counting(self, backend: Backend, block: Block) -> Self:
        """With a block of draws among the visits."""
        if self.mixture is None:
            return self
        return self._replace(visits=self.visits + backend.get(_visits, block, self.mixture))

    def problem(self, health: Health) -> Problem | None:
        """Name a region whose mass the draws lack."""
        if self.mixture is None or not np.any(self.visits):
            return None
        record, weights = health.record, self.mixture.weights
        counted = health.ess * self.visits.sum() / (record.tally.steps * record.chains)
        shares = self.visits / self.visits.sum()
        is_missed = (shares < _LEAST_SHARE * weights) & (counted * weights > _LEAST_EXPECTED)
        if not is_missed.any():
            return None
        missed, model = np.argmax(is_missed * weights), record.backend.model
        position = Layout.of(model.source.position).unravel(self.mixture.means[missed])
        widest = np.abs(self.mixture.factors[missed]).max()
        return Problem(
            "multimodal",
            f"A separate mode or a wide tail holds about {weights[missed]:.0%} of the mass, and "
            f"only {shares[missed]:.1%} of the draws. It lies around "
            f"{describe_point(model.target, position)}, and spreads by up to {widest:.2g} in the "
            "unconstrained space.",
            "Use the automatic sampler, which jumps between modes, or kernel=mj.Tempering().",
        )


def _some_starts(states: Point) -> Landmarks:
    return evenly_spaced(Landmarks(states.x, states.log_density), _MOST_STARTS)


def _some_states(states: Point) -> Landmarks:
    return evenly_spaced(Landmarks(states.x, states.log_density), _DRAWS)


def _draws_and_landmarks(block: Block, covariance: Any) -> tuple[Landmarks, Landmarks]:
    xp, states = namespace(block), block.rows.states
    chains = states.x.shape[1]
    rows = xp.arange(_DRAWS) * block.steps // _DRAWS
    index = rows, np.arange(_DRAWS) * max(chains // _DRAWS, 1) % chains
    return Landmarks(states.x[index], states.log_density[index]), Landmarks.of(block, covariance)


def _visits(block: Block, mixture: Mixture) -> Array:
    position = block.positions()
    x = Layout.of(position, batch_axes=2).ravel(position)
    return (block.filled[..., None] * namespace(x).exp(mixture.log_shares(x))).sum((0, 1))
