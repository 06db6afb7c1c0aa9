"""Every kernel leaves its target invariant, and kernels broken on purpose do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, standard_normal

import mcmcjax as mj
from mcmcjax.core.preconditioner import Diagonal, LowRank
from mcmcjax.kernels.dynamics import INTEGRATORS, Particle, energy_error
from mcmcjax.testing import check_invariance

BANANA = mj.targets.Banana(3, curvature=0.5)
KERNELS = [mj.RandomWalk, mj.MALA, mj.Barker, mj.HMC, mj.NUTS, mj.HalvingHMC, mj.HarmonicHMC]
COVARIANCES = {
    "diagonal": [1.0, 1.8, 0.6],
    "low_rank": LowRank(np.array([1, 1.3, 0.8]), np.array([[0.6], [0.8], [0]]), np.array([1.4])),
    "dense": [[1.0, 0.3, -0.2], [0.3, 1.5, 0.1], [-0.2, 0.1, 0.8]],
}


@pytest.mark.parametrize("form", COVARIANCES)
@pytest.mark.parametrize("kind", KERNELS)
def test_invariance(kind, form):
    check_invariance(kind(step_size=0.7, covariance=COVARIANCES[form]), chains=4000, steps=20)


@pytest.mark.parametrize("form", COVARIANCES)
@pytest.mark.parametrize("kind", KERNELS)
def test_convergence_from_dispersed_starts(kind, form):
    """One long chain says little about a banana's tails, so this compares many short ones."""
    kernel = kind(covariance=form)
    starts = np.random.default_rng(0).uniform(-4, 4, (256, 3))
    with pytest.warns(mj.SamplingWarning):  # too short to be judged
        fit = mj.sample(BANANA, starts=starts, kernel=kernel, warmup=800, draws=1, seed=1)
    x = fit.draws[:, 0]
    # These are independent standard normals under the target.
    z = np.column_stack([x[:, 0], x[:, 1] - 0.5 * (x[:, 0] ** 2 - 1), x[:, 2]])
    assert np.abs(z.mean(0)).max() < 5 / len(z) ** 0.5
    assert np.abs((z**2).mean(0) - 1).max() < 5 * (2 / len(z)) ** 0.5


@pytest.mark.parametrize(
    "kernel",
    [
        mj.HMC(step_size=0.8, num_steps=3, order=4),
        mj.HarmonicHMC(step_size=1.5, frequency=0.8, fine_share=0.3),
        mj.Independence(),
    ],
    ids=["fourth_order", "fine_steps", "independence"],
)
def test_invariance_of_variants(kernel):
    check_invariance(kernel, chains=4000, steps=40)


@pytest.mark.parametrize("steps", [1, 3])
def test_harmonic_steps_of_any_size_are_exact_on_a_normal(steps, x64):
    kernel = mj.HarmonicHMC(step_size=1.4, num_steps=steps).completed(50)
    x, momentum = np.random.default_rng(0).normal(size=(2, 50))
    start = Particle.at(kernel.init(standard_normal, x), momentum, kernel.covariance)
    end, time = kernel.integrate(standard_normal, start), 1.4 * steps
    np.testing.assert_allclose(end.point.x, x * np.cos(time) + momentum * np.sin(time), atol=1e-12)
    assert abs(energy_error(start, end)) < 1e-10


@pytest.mark.parametrize("steps", [0, 1, 51, 130])
def test_run_records_every_transition_in_order(steps):
    class Counter(mj.Kernel):
        def step(self, key, target, state):
            return state._replace(position=state.position + 1), mj.Info(state.position[0])

    key, starts = jax.random.key(0), 1000.0 * np.arange(3)[:, None] * np.ones(10)
    kernel, states = mj.warmup(key, Counter(), standard_normal, starts, 0)
    states, draws, stats = mj.run(key, kernel, standard_normal, states, steps)
    np.testing.assert_array_equal(draws, starts[:, None] + np.arange(1, steps + 1)[:, None])
    np.testing.assert_array_equal(stats["acceptance_rate"], draws[..., 0] - 1)
    np.testing.assert_array_equal(states.position, starts + steps)


def test_halving_is_exact_in_a_funnel():
    check_invariance(mj.HalvingHMC(step_size=0.8), mj.targets.Funnel(3), chains=3000, steps=10)


class NoHastings(mj.Kernel):
    def step(self, key, target, state):
        noise, test = jax.random.split(key)
        x = state.position
        y = x + 0.3 * jax.grad(target)(x) + 0.6**0.5 * jax.random.normal(noise, x.shape)
        proposal = mj.State(y, target(y))
        return mj.accept(test, proposal.log_density - state.log_density, proposal, state)


class Still(mj.Kernel):
    def step(self, key, target, state):
        return state, mj.Info(jnp.ones(()))


def scale_and_shift(key, x):
    scale, shift = jax.random.split(key)
    return x * jnp.exp(0.3 * jax.random.normal(scale)) + 0.5 * jax.random.normal(shift, x.shape)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (NoHastings(), "does not leave the target invariant"),
        (mj.MetropolisHastings(scale_and_shift), "Jacobian"),
        (Still(), r"never moves x\[0\]"),
    ],
    ids=["hastings", "jacobian", "still"],
)
def test_a_broken_kernel_fails(kernel, message):
    with pytest.raises(AssertionError, match=message):
        check_invariance(kernel, chains=4000, steps=20)


@pytest.mark.parametrize("order", INTEGRATORS)
def test_an_integrator_is_reversible_and_of_its_order(order, x64):
    covariance, (integrate, _) = Diagonal(np.array([1.0, 0.7, 1.2])), INTEGRATORS[order]
    point = mj.HMC().init(BANANA, np.array([0.3, -0.8, 1.1]))
    start = Particle.at(point, jnp.array([0.5, 1.0, -0.4]), covariance)

    @jax.jit
    def follow(particle, steps):
        step = lambda _, p: integrate(BANANA, covariance, 1.0 / steps, p)  # noqa: E731
        return jax.lax.fori_loop(0, steps, step, particle)

    end = follow(start, 10)
    back = follow(end._replace(momentum=-end.momentum), 10)
    np.testing.assert_allclose(back.point.x, start.point.x, atol=1e-12)
    np.testing.assert_allclose(back.momentum, -start.momentum, atol=1e-12)
    coarse, fine = (energy_error(start, follow(start, steps)) for steps in (40, 80))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.05)


@pytest.mark.parametrize(
    ("kernel", "dimension", "rate"),
    [
        (mj.RandomWalk(), 1, 0.44),
        (mj.RandomWalk(covariance=1.0), 50, 0.238),
        (mj.MALA(), 20, 0.574),
        (mj.HMC(), 20, 0.651),
        (mj.MALA(target_acceptance=0.9), 20, 0.9),
    ],
)
def test_the_warm_up_reaches_its_aim(kernel, dimension, rate):
    target, (first, second) = mj.targets.Gaussian(dimension), jax.random.split(jax.random.key(0))
    kernel, states = mj.warmup(first, kernel, target, target.sample(first, 64), 600)
    _, _, stats = mj.run(second, kernel, target, states, 200)
    # The step size is tuned on the last 90 transitions of 64 chains, and judged on 200.
    error = stats["acceptance_rate"].std() * (1 / 90 + 1 / 200) ** 0.5 / 8
    assert abs(stats["acceptance_rate"].mean() - rate) < 5 * 2**0.5 * error


def test_the_random_walk_needs_no_gradient_and_learns_the_covariance():
    target = mj.targets.CorrelatedGaussian(4, smallest=0.01, largest=100)

    @jax.custom_jvp
    def log_density(x):
        return target(x)

    log_density.defjvp(lambda *_: 1 / 0)
    fit = mj.sample(log_density, np.zeros(4), kernel=mj.RandomWalk(), seed=1)
    assert_mean(fit.draws**2, target.variance)
    whitened = np.linalg.solve(target.covariance, np.asarray(fit.kernel.covariance))
    assert np.abs(np.log(np.linalg.eigvals(whitened).real)).max() < np.log(2)
    assert 2.38 / 2 / 1.3 < fit.kernel.step_size < 2.38 / 2 * 1.3


def test_one_chain_steps_over_a_pytree_with_ints_and_lists():
    def log_density(p):
        return -(p["a"] ** 2 + (p["b"]["c"] ** 2).sum()) / 2

    state = mj.HMC().init(log_density, {"a": 0, "b": {"c": [1, 2]}})
    step = jax.jit(lambda key, state: mj.HMC(step_size=0.1).step(key, log_density, state))
    moved, info = step(jax.random.key(0), state)
    assert moved.position["b"]["c"].shape == (2,)
    assert moved.position["a"] != 0
    assert info.acceptance_rate > 0.9


def test_warmup_and_run_map_over_data_sets():
    def log_density(p, y):
        return -((y - p["mu"]) ** 2).sum() / 2

    def posterior(key, y):
        target, (first, second) = mj.Target(log_density, data=y), jax.random.split(key)
        kernel, states = mj.warmup(first, mj.HMC(), target, {"mu": jnp.zeros((8, 2))}, 150)
        return mj.run(second, kernel, target, states, 200)[1]["mu"]

    rng = np.random.default_rng(0)
    ys = rng.normal(rng.normal(0, 30, (100, 1, 2)), 1, (100, 25, 2))
    draws = jax.jit(jax.vmap(posterior))(jax.random.split(jax.random.key(0), 100), ys)
    z = np.moveaxis(5 * (draws - ys.mean(1)[:, None, None]), 0, 2)
    assert_mean(z, 0)
    assert_mean((z**2).mean((2, 3)), 1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mj.HMC(step_size=-1), "step_size"),
        (lambda: mj.MALA(target_acceptance=57), "target_acceptance"),
        (lambda: mj.HMC(num_steps=2, trajectory_length=1), "not both"),
        (lambda: mj.NUTS(covariance=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: mj.RandomWalk(covariance="full"), "dense"),
    ],
)
def test_a_bad_setting_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
