"""Sequential Monte Carlo gives the evidence and the modes' weights within its errors, or raises."""

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import SIGMAS, assert_same, raises_problem
from jax.scipy.stats import gamma, norm, poisson
from scipy.special import gammaln

import mcmcjax as mj
from mcmcjax.engine import annealing


def assert_evidence(fit, expected):
    assert 0 < fit.log_evidence_error < 0.15
    assert abs(fit.log_evidence - expected) < SIGMAS * fit.log_evidence_error


def assert_row(fit, name, expected):
    row = fit.summary().row(name)
    assert abs(row["mean"] - expected) < SIGMAS * row["mcse"]


def two_modes(x, width=0.5):
    narrow = jnp.log(0.8) + norm.logpdf(x, 10, width).sum()
    return 3 + jnp.logaddexp(narrow, jnp.log(0.2) + norm.logpdf(x, -10).sum())


@pytest.mark.slow
def test_a_mode_that_only_fine_steps_can_move_in():
    def log_density(x):
        narrow = jnp.log(0.3) + norm.logpdf(x, -15, 0.5).sum()
        return jnp.logaddexp(narrow, jnp.log(0.7) + norm.logpdf(x, 15, 1.5).sum())

    fit = mj.smc(log_density, [15, 15, 15], seed=1)
    assert_evidence(fit, 0)
    assert_row(fit, "x[0]", 6)


def test_far_modes_get_their_weights_and_the_evidence():
    def run(**options):
        return mj.smc(two_modes, [-10, -10], seed=1, **options)

    fit = run()
    assert fit.draws.shape == (16, 256, 2)
    assert_evidence(fit, 3)
    assert_row(fit, "x[0]", 6)
    assert fit.tempering.ladder[-1] == 1
    assert "log evidence" in str(fit.summary())
    assert_same(run().draws, fit.draws)


COUNTS = np.array([3, 5, 4, 7, 2])


def prior(p):
    return gamma.logpdf(p["rate"], 2.0)


def counts(p, y):
    return prior(p) + poisson.logpmf(y, p["rate"]).sum()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"reference": prior}, {"kernel": mj.Slice()}])
def test_a_conjugate_model_with_data_and_a_constraint(options, tmp_path):
    positive = {"rate": mj.constraints.positive}
    fit = mj.smc(
        counts, {"rate": 1}, data=COUNTS, constraints=positive, particles=1000, seed=1, **options
    )
    shape, rate = 2 + COUNTS.sum(), 1 + len(COUNTS)
    assert fit.draws["rate"].size == 1000
    assert_evidence(fit, gammaln(shape) - shape * np.log(rate) - gammaln(COUNTS + 1).sum())
    assert_row(fit, "rate", shape / rate)
    fit.save(tmp_path / "fit")
    assert str(mj.load(tmp_path / "fit").summary()) == str(fit.summary())


@pytest.mark.slow
def test_a_box_that_the_broad_normal_misses_and_a_discrete_parameter():
    def log_density(p):
        inside = (abs(p["x"]) < 1).all()
        return jnp.where(inside, -(p["x"] ** 2).sum() / 0.5 + p["up"] * jnp.log(3.0), -jnp.inf)

    fit = mj.smc(log_density, {"x": np.zeros(4), "up": False}, seed=1)
    assert_evidence(fit, np.log(4) + 4 * np.log((np.pi / 2) ** 0.5 * (1 - 2 * norm.cdf(-2.0))))
    assert_row(fit, "up", 0.75)


@pytest.mark.slow
def test_a_narrow_mode_that_tempering_passes_over_is_named():
    def wide_prior(x):
        return norm.logpdf(x, 0, 10).sum()

    with raises_problem("multimodal", match="No particle reached"):
        mj.smc(lambda x: two_modes(x, 0.2), np.full(10, 10), reference=wide_prior, seed=1)


@pytest.mark.slow
def test_a_reference_that_does_not_cover_the_target_is_named():
    def box(x):
        return jnp.where(abs(x) < 1, -np.log(2), -jnp.inf)

    with raises_problem("multimodal", match="reference is zero"):
        mj.smc(norm.logpdf, 0, reference=box, seed=1)


@pytest.mark.slow
def test_a_funnel_goes_through_the_learned_map():
    def funnel(x):
        return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()

    fit = mj.smc(funnel, np.zeros(6), seed=1)
    assert_evidence(fit, 0)
    assert_row(fit, "x[0]", 0)


def test_resampling_gives_each_its_due_within_one():
    rng = np.random.default_rng(0)
    log_weights = np.where(rng.random((3, 50)) < 0.3, -np.inf, rng.normal(0, 2, (3, 50)))
    due = 20 * np.exp(log_weights) / np.exp(log_weights).sum(1, keepdims=True)
    picks = [annealing.systematic(log_weights, 20, rng) for _ in range(400)]
    counts = np.array([np.bincount(each, minlength=150).reshape(3, 50) for each in picks])
    assert abs(counts - due).max() < 1
    assert abs(counts.mean(0) - due).max() < SIGMAS * 0.5 / 400**0.5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"particles": 3}, ValueError, "particles"),
        ({"reference": 1.0}, TypeError, "reference"),
        ({"reference": lambda x: jnp.ones(2) * x}, ValueError, "scalar"),
        ({"kernel": mj.Tempering()}, TypeError, "one temperature"),
        ({"constraints": mj.constraints.integer()}, ValueError, "unbounded integer"),
    ],
)
def test_a_wrong_call_is_named(options, error, message):
    with pytest.raises(error, match=message):
        mj.smc(lambda x: -(x**2) / 2, 0, **options)
