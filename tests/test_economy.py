"""The savings in work: each must save, and must hide nothing. Nothing here is timed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, assert_normal, standard_normal

import mcmcjax as mj
from mcmcjax.adaptation import frequency
from mcmcjax.api import goal, settings
from mcmcjax.api.survey import survey
from mcmcjax.core.euclidean import Point
from mcmcjax.core.layout import Layout
from mcmcjax.core.preconditioner import Dense
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.evidence import Block


def test_near_a_normal_one_gradient_gives_about_one_draw():
    target = mj.targets.CorrelatedGaussian(20, smallest=0.01, largest=100)
    fit = mj.sample(target, np.zeros(20), draws=500, seed=1)
    assert_mean(fit.draws**2, target.variance)
    assert fit.stats["n_steps"].mean() < 1.05
    assert np.median(fit.summary()["ess_tail"]) > 0.7 * fit.cost.sampling_gradients
    assert "settle" not in fit.tuning.phase


def test_a_heavy_tail_lowers_the_frequency():
    fit = mj.sample(mj.targets.Student(2), np.zeros(2), seed=1)
    assert fit.kernel.frequency < 0.9
    assert fit.kernel.fine_share > 0.04


@pytest.mark.parametrize("is_along_an_axis", [True, False])
def test_a_heavy_tail_behind_a_normal_core_is_not_missed(is_along_an_axis):
    direction = np.eye(10)[0] if is_along_an_axis else np.full(10, 10**-0.5)

    def log_density(x):
        """Along one direction, a twentieth of the mass has an sd of 4."""
        u = x @ direction
        return jnp.logaddexp(np.log(0.95), np.log(0.05 / 4) + u**2 * 15 / 32) - (x**2).sum() / 2

    fits = [mj.sample(log_density, np.zeros(10), seed=seed) for seed in range(20)]
    variances = np.array([(fit.draws @ direction).var() for fit in fits])
    assert abs(variances.mean() - 1.75) < 4 * variances.std() / len(fits) ** 0.5
    assert all(fit.kernel.frequency == 0 for fit in fits)


def test_the_longer_run_for_a_heavy_tail_stays_within_memory(monkeypatch):
    monkeypatch.setattr(frequency, "probe_tails", lambda *_: True)
    roomy = mj.sample(standard_normal, np.zeros(3), seed=1)
    assert roomy.draws.shape[1] >= 600

    size = sum(leaf.nbytes for leaf in (roomy.draws, *roomy.stats.values()))
    monkeypatch.setattr(goal, "host_memory", lambda: 3 * size)
    assert mj.sample(standard_normal, np.zeros(3), seed=1).draws.shape[1] < 600


def test_burn_in_ends_though_some_of_many_chains_keep_arriving():
    def log_density(x):
        """A negligible ledge, from which chains leak slowly to the mode."""
        return jnp.logaddexp(-(((x + 8) / 0.5) ** 2).sum() / 2, -40 - (x**2).sum() / 18)

    starts = np.random.default_rng(0).uniform(-9, 3, (1024, 2))
    fit = mj.sample(log_density, starts=starts, draws=200, seed=1)
    assert_normal(fit.draws, -8, 0.5)
    assert fit.tuning.transitions[fit.tuning.phase == "burn_in"].sum() < 150


@pytest.mark.slow
def test_a_costly_model_gets_fewer_chains_unless_cores_are_spare(monkeypatch):
    def log_density(x, y):
        return -((y - x) ** 2).sum() / 2

    for cores, rows, chains in (2, 100, 16), (2, 40_000, 8), (8, 40_000, 16):
        monkeypatch.setattr(settings, "count_cores", lambda cores=cores: cores)
        fit = mj.sample(log_density, 0, data=np.zeros(rows), seed=1)
        assert len(fit.draws) == chains
        assert_normal(fit.draws, 0, rows**-0.5)


class Scripted(mj.Kernel):
    """Independent draws, from a law that may depend on the whole part of the last coordinate."""

    draw: object

    def memory(self, dimension):
        return 1.0

    def step(self, key, target, state):
        own, label = jax.random.split(key), jnp.floor(state.position[-1])
        x = jnp.append(self.draw(own[0], label), label + jax.random.uniform(own[1]) / 2)
        return mj.State(x, state.log_density), mj.Info(jnp.ones(()))


def unlabelled(x):
    return x[:-1]


def scripted(draw, chains, observe=unlabelled, **length):
    starts = np.column_stack([np.zeros((chains, 8)), np.arange(chains)])
    options = {"kernel": Scripted(draw), "observe": observe, "warmup": 0, "seed": 1}
    return mj.sample(standard_normal, starts=starts, **options, **length)


# The first size is judged by ranks once the moments fail. The second is judged by moments alone.
@pytest.mark.parametrize(("chains", "draws"), [(8, 2000), (64, 9000)])
def test_the_screen_of_a_long_run_passes_heavy_tails_and_sees_through_them(chains, draws):
    def cauchy(key, label):
        return jax.random.cauchy(key, (8,))

    def apart(key, label):
        return cauchy(key, label).at[5].add(4 * (label % 2))

    def overflowing(x):
        return jnp.where(jnp.abs(x[:-1]) > 3000, jnp.inf, x[:-1])

    assert scripted(cauchy, chains, draws=draws).problems == []
    with pytest.warns(mj.SamplingWarning, match=r"Not converged in x\[5\] within"):
        scripted(apart, chains, draws=draws)
    with pytest.warns(mj.SamplingWarning, match="non_finite"):
        scripted(cauchy, chains, overflowing, draws=draws)


def test_a_run_goes_on_while_an_sd_is_unsure_but_not_for_ever():
    def lengthened(law):
        fit = scripted(lambda key, _: law(key, (8,)), chains=8)
        return min(fit.summary()["ess_bulk"].min(), fit.summary()["ess_tail"].min()) / 1000

    assert 1 <= lengthened(jax.random.normal) < 2
    assert 3 <= lengthened(jax.random.cauchy) < 6


def test_the_search_for_modes_is_centred_on_a_narrow_ridge():
    rng = np.random.default_rng(0)
    factor = np.linalg.qr(rng.normal(size=(12, 12)))[0] * np.geomspace(1e-4, 1, 12)
    x = rng.normal(size=(64, 16, 12)) @ factor.T
    rows = Rows(Point(x, np.zeros((64, 16)), None, Layout.of(x[0, 0])), mj.Info(x[..., 0]))
    centre = survey._centre(Block(rows, 64), Dense(factor))
    # The median of 512 standard normals has a standard error of 0.055.
    assert np.abs(np.linalg.solve(factor, centre)).max() < 5 * 0.055
