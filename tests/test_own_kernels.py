"""What a user's kernel gets: a fair test of invariance, safe tuning and the learned transform."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, assert_normal, standard_normal

import mcmcjax as mj
from mcmcjax.core.kernel import Population
from mcmcjax.testing import check_invariance


class Moving(NamedTuple):
    position: Any
    log_density: Any
    momentum: Any


class Horowitz(mj.Kernel):
    """One leapfrog step with a momentum that starts at rest, and is refreshed slowly."""

    step_size: float = 0.4
    target_acceptance: float = 0.9
    on_rejection: float = -1.0

    def init(self, target, position):
        return Moving(position, target(position), jnp.zeros_like(position))

    def resume(self, target, position, state):
        return Moving(position, target(position), state.momentum)

    def step(self, key, target, state):
        for_momentum, for_test = jax.random.split(key)
        x, h = state.position, self.step_size
        p = 0.98 * state.momentum + (1 - 0.98**2) ** 0.5 * jax.random.normal(for_momentum, x.shape)
        half = p + h / 2 * jax.grad(target)(x)
        y = x + h * half
        end = Moving(y, target(y), half + h / 2 * jax.grad(target)(y))
        log_ratio = end.log_density - state.log_density + (p**2 - end.momentum**2).sum() / 2
        return mj.accept(for_test, log_ratio, end, state._replace(momentum=self.on_rejection * p))


@pytest.mark.slow
def test_a_momentum_that_starts_at_rest_passes_and_one_that_is_not_reversed_fails():
    check_invariance(Horowitz(step_size=0.7), chains=3000, steps=20)
    with pytest.raises(AssertionError, match="invariant"):
        check_invariance(Horowitz(step_size=0.7, on_rejection=1.0), chains=3000, steps=20)


class Differences(Population):
    """Half of the chains, in turn, step by the difference of two others."""

    step_size: float = 0.7
    drift: float = 0.0

    def step(self, key, target, states):
        x, half, rates = states.position, len(states.position) // 2, []
        for turn in jax.random.split(key):
            for_pairs, for_tests = jax.random.split(turn)
            a, b = x[half:][jax.random.randint(for_pairs, (2, half), 0, half)]
            y = x[:half] + self.step_size * (a - b) + self.drift * (x.mean(0) - x[half:].mean(0))
            old, new = (mj.State(v, jax.vmap(target)(v)) for v in (x[:half], y))
            keys = jax.random.split(for_tests, half)
            moved, info = jax.vmap(mj.accept)(keys, new.log_density - old.log_density, new, old)
            x = jnp.concatenate([x[half:], moved.position])
            rates.append(info.acceptance_rate)
        return mj.State(x, jax.vmap(target)(x)), mj.Info(jnp.concatenate(rates))


@pytest.mark.slow
def test_a_population_is_tested_in_small_groups():
    check_invariance(Differences(), chains=4000, steps=20)
    # The drift vanishes in a large population.
    with pytest.raises(AssertionError, match="invariant"):
        check_invariance(Differences(drift=3.0), chains=4000, steps=20)


@pytest.mark.slow
def test_the_step_size_of_a_population_is_tuned():
    fit = mj.sample(standard_normal, np.zeros(3), kernel=Differences(step_size=50.0), seed=1)
    assert_normal(fit.draws)
    assert 0.15 < fit.stats["acceptance_rate"].mean() < 0.35


class Rotation(mj.Kernel):
    """Exact for a standard normal at any angle, so it never rejects."""

    step_size: float = 1.2

    def step(self, key, target, state):
        noise = jax.random.normal(key, state.position.shape)
        y = jnp.cos(self.step_size) * state.position + jnp.sin(self.step_size) * noise
        return mj.State(y, target(y)), mj.Info(1.0)


def test_a_kernel_that_never_rejects_keeps_its_step_size():
    fit = mj.sample(standard_normal, [0, 0], kernel=Rotation(), seed=1)
    assert fit.kernel.step_size == 1.2
    assert fit.tuning.transitions[fit.tuning.phase == "burn_in"].sum() < 500
    assert_normal(fit.draws)


class Walk(mj.Kernel):
    step_size: float = 0.1
    step_size_bounds: Any = None

    def step(self, key, target, state):
        for_jump, for_test = jax.random.split(key)
        y = state.position + self.step_size * jax.random.normal(for_jump, state.position.shape)
        proposal = mj.State(y, target(y))
        return mj.accept(for_test, proposal.log_density - state.log_density, proposal, state)


@pytest.mark.parametrize(("bounds", "nearest"), [((0.0, 0.8), 0.8), ((6.0, np.inf), 6.0)])
@pytest.mark.slow
def test_the_step_size_stays_within_its_bounds(bounds, nearest):
    fit = mj.sample(standard_normal, [0, 0], kernel=Walk(step_size_bounds=bounds), seed=1)
    assert fit.kernel.step_size == pytest.approx(nearest, rel=0.02)
    assert np.all((bounds[0] <= fit.tuning.step_size) & (fit.tuning.step_size <= bounds[1]))
    assert fit.tuning.transitions[fit.tuning.phase == "burn_in"].sum() < 1000


@pytest.mark.slow
def test_a_preconditioned_kernel_learns_the_covariance():
    target = mj.targets.CorrelatedGaussian(4, smallest=1e-4, largest=1e4)
    fit = mj.sample(target, np.zeros(4), kernel=mj.Preconditioned(Walk()), seed=1)
    assert_mean(fit.draws**2, target.variance)
    whitened = np.linalg.solve(target.covariance, np.asarray(fit.kernel.covariance))
    assert np.abs(np.log(np.linalg.eigvals(whitened).real)).max() < np.log(2)


@pytest.mark.slow
def test_a_preconditioned_momentum_is_invariant_and_gets_the_map_of_a_funnel():
    covariance = [[1.0, 0.3, -0.2], [0.3, 1.5, 0.1], [-0.2, 0.1, 0.8]]
    check_invariance(mj.Preconditioned(Horowitz(), covariance=covariance), chains=3000, steps=20)
    kernel = mj.Preconditioned(Horowitz(), gradient=True)
    fit = mj.sample(mj.targets.Funnel(6), np.zeros(6), kernel=kernel, seed=1)
    assert any("map" in event for event in fit.tuning.events)
    assert_normal(fit.draws[..., 0], sd=3)


def test_bad_bounds_are_named():
    with pytest.raises(ValueError, match="step_size_bounds"):
        mj.sample(standard_normal, [0, 0], kernel=Walk(step_size_bounds=(2.0, 1.0)))
