"""Parallel tempering: the weights of far modes, and the evidence."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean
from jax.scipy.stats import norm
from scipy import special
from test_metropolis import CONDITIONALS, NORMAL_GAMMA, RATE, SHAPE

import mcmcjax as mj
from mcmcjax.testing import check_invariance


def assert_evidence(fit, expected):
    assert fit.tempering.log_evidence_error < 0.035
    assert abs(fit.log_evidence - expected) < 5 * fit.tempering.log_evidence_error


def test_far_modes_get_their_weights_with_no_setting():
    offset = np.full(10, 10 / 10**0.5)

    def log_density(x):
        heavy, light = (norm.logpdf(x, centre).sum() for centre in (offset, -offset))
        return 7 + jnp.logaddexp(np.log(0.8) + heavy, np.log(0.2) + light)

    fit = mj.sample(log_density, -offset, kernel=mj.Tempering(), seed=1)
    assert_mean(fit.draws.sum(-1) > 0, 0.8)
    assert_evidence(fit, 7)
    assert fit.tempering.round_trips >= 500
    assert np.ptp(fit.tempering.swap_rates) < 0.25


def test_a_reference_with_a_constraint_and_a_wall():
    def log_density(x):
        return jnp.where(x < 3, 2 * jnp.log(x) - x, -jnp.inf)

    kernel = mj.Tempering(kernel=mj.RandomWalk(), reference=lambda x: -x / 10 - np.log(10))
    fit = mj.sample(log_density, 1, constraints=mj.constraints.positive, kernel=kernel, seed=1)
    assert_evidence(fit, np.log(2 * special.gammainc(3, 3)))
    assert_mean(fit.draws, 3 * special.gammainc(4, 3) / special.gammainc(3, 3))


def test_tempering_around_exact_conditionals():
    kernel = mj.Tempering(kernel=mj.Gibbs(CONDITIONALS))
    fit = mj.sample(NORMAL_GAMMA, {"mu": 0, "tau": 1}, kernel=kernel, seed=1)
    assert_mean(fit.draws["tau"], SHAPE / RATE)
    assert_evidence(fit, special.gammaln(SHAPE) - SHAPE * np.log(RATE) + np.log(2 * np.pi / 41) / 2)


def test_discrete_modes_that_no_single_flip_connects():
    def log_density(up):
        count = up.sum()
        return 0.6 * (count - 6.0) ** 2 + 0.1 * count

    fit = mj.sample(log_density, np.zeros(12, bool), kernel=mj.Tempering(), seed=1)
    count = np.arange(13)
    weights = special.comb(12, count) * np.exp(0.6 * (count - 6) ** 2 + 0.1 * count)
    assert_mean(fit.draws.sum(-1), weights @ count / weights.sum())
    assert_evidence(fit, np.log(weights.sum()))


def test_invariance():
    check_invariance(mj.Tempering(), chains=1500, steps=60)


def test_tempering_cannot_be_a_block():
    with pytest.raises(TypeError, match="cannot be a block"):
        mj.Gibbs({"x": mj.Tempering()})
