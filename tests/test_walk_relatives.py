"""Multiple-try and pseudo-marginal Metropolis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, assert_normal, assert_resumes, standard_normal
from test_samplers import TARGET

import mcmcjax as mj
from mcmcjax.kernels import multiple_try
from mcmcjax.testing import check_invariance


def noisy_likelihood(key, x):
    """N(2; x, 1), with noise that grows with x, so that estimating both ends afresh is biased."""
    sd = 1.5 * jax.nn.sigmoid(2 * (x.sum() - 2))
    return standard_normal(x - 2) + sd * jax.random.normal(key) - sd**2 / 2


CASES = {
    "multiple_try": (
        mj.MultipleTry(tries=3),
        lambda x: standard_normal(x) + standard_normal(x - 2),
    ),
    "pseudo_marginal": (mj.PseudoMarginal(noisy_likelihood), standard_normal),
}


def assert_posterior(draws):
    assert_normal(draws, 1.0, 0.5**0.5)


@pytest.mark.parametrize("tries", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_multiple_try_keeps_its_target(tries):
    check_invariance(mj.MultipleTry(tries), TARGET, chains=4000, steps=20)


@pytest.mark.slow
def test_multiple_try_fails_without_its_proposals_from_the_pick(monkeypatch):
    class Broken(mj.MultipleTry):
        """A class of its own, so that no compiled program is reused."""

    monkeypatch.setattr(multiple_try, "logsumexp", lambda weights: weights[0])
    with pytest.raises(AssertionError, match="invariant"):
        check_invariance(Broken(3), TARGET, chains=4000, steps=20)


class Forgetful(mj.PseudoMarginal):
    """Estimates its own density afresh before each step, which is not exact."""

    def move(self, noise, target, state):
        fresh = self.init(target, state.position, noise.stream(2).key())
        return super().move(noise, target, fresh)


def draws_of(kernel, target):
    keys = jax.random.split(jax.random.key(0))
    kernel, states = mj.warmup(keys[0], kernel, target, np.zeros((64, 2)), 600)
    return np.asarray(mj.run(keys[1], kernel, target, states, 4000)[1])


@pytest.mark.parametrize(
    "name", [pytest.param("multiple_try", marks=pytest.mark.slow), "pseudo_marginal"]
)
def test_the_pure_functions_draw_the_posterior(name):
    assert_posterior(draws_of(*CASES[name]))


@pytest.mark.slow
def test_an_estimate_that_is_not_kept_gives_another_posterior():
    with pytest.raises(AssertionError, match="standard errors"):
        assert_posterior(draws_of(Forgetful(noisy_likelihood), standard_normal))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_sample_draws_the_posterior_and_resumes(name, tmp_path, monkeypatch):
    kernel, target = CASES[name]

    def sample(**options):
        return mj.sample(target, [0, 0], kernel=kernel, seed=1, **options)

    whole = sample()
    assert_posterior(whole.draws)
    assert_resumes(sample, whole, tmp_path, monkeypatch)


@pytest.mark.slow
def test_noise_that_rejects_most_proposals_does_not_shrink_the_step():
    def log_estimate(key, params):
        return -params["rate"] + 1.8 * jax.random.normal(key)

    options = {"constraints": {"rate": mj.constraints.positive}, "seed": 0}
    fit = mj.sample(lambda p: 0.0, {"rate": 1}, kernel=mj.PseudoMarginal(log_estimate), **options)
    assert_mean(fit.draws["rate"], 1.0)
    assert fit.stats["acceptance_rate"].mean() < 0.2
    assert not fit.stats["stood"].any()
    assert fit.kernel.step_size > 1
    with pytest.raises(TypeError, match="needs the whole density"):
        mj.evidence(fit)


ESTIMATING = CASES["pseudo_marginal"][0]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: mj.MultipleTry(tries=0), ValueError, "at least 1"),
        (lambda: mj.MultipleTry(tries=2.5), ValueError, "whole number"),
        (lambda: mj.PseudoMarginal(lambda x: x), TypeError, r"log_estimate\(key, x\)"),
        (lambda: mj.PseudoMarginal(1.0), TypeError, "must be a function"),
        (
            lambda: mj.PseudoMarginal(lambda key, x: x).init(jnp.sum, [0, 0]),
            ValueError,
            "one number",
        ),
        (lambda: mj.Cycle([ESTIMATING, mj.MALA()]), TypeError, "needs the whole density"),
        (lambda: mj.Tempering(kernel=ESTIMATING), TypeError, "needs the whole density"),
        (
            lambda: mj.smc(standard_normal, 0, kernel=ESTIMATING),
            TypeError,
            "needs the whole density",
        ),
    ],
)
def test_a_wrong_call_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()
