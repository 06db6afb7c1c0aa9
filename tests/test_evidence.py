"""The evidence by bridge sampling: against known integrals, and where it must refuse."""

import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import SIGMAS, assert_mean, normal, normal_data
from scipy import signal, special

import mcmcjax as mj
from benchmarks.evidence import CASES
from mcmcjax.api.bridge.estimator import bridge
from mcmcjax.api.bridge.proposal import Learned, Proposal
from mcmcjax.core.transform import Composed
from mcmcjax.core.triangular import Affine

DATA = normal_data(mean=3.0, sd=0.01, constant=-5000.0)
TRUTH = np.log(2 * np.pi * 0.01**2) - 5000


def sample_normal(**options):
    return mj.sample(normal, np.zeros(2), data=DATA, seed=0, **options)


def assert_evidence(fit, truth):
    result = mj.evidence(fit, seed=1)
    assert abs(result.log_evidence - truth) < SIGMAS * result.error < 0.25


def test_the_error_of_a_bridge_is_calibrated_for_correlated_draws():
    rng, scores = np.random.default_rng(0), []
    for _ in range(200):
        noise = rng.normal(size=(8, 600)) * (1 - 0.9**2) ** 0.5
        draws = signal.lfilter([1], [1, -0.9], noise)[:, 100:]
        # The target is 7 times a standard normal, and the proposal is that normal shifted by 2.
        result = bridge(*(np.log(7) + 2 - 2 * x for x in (draws, rng.normal(2, 1, 4000))))
        scores.append((result.log_evidence - np.log(7)) / result.error)
    assert abs(np.mean(scores)) < SIGMAS / 200**0.5
    assert abs(np.std(scores) - 1) < SIGMAS / 400**0.5


def test_a_proposal_is_the_normalised_density_of_its_draws():
    rng, matrix = np.random.default_rng(0), np.array([[3.0, 0], [1, 2]])
    learned = Learned(
        Composed(
            (Affine(np.ones(2), matrix, np.linalg.inv(matrix), np.linalg.slogdet(matrix)[1]),)
        ),
        None,
        None,
    )
    points = rng.normal(size=(2000, 2)) + 5 * rng.integers(2, size=(2000, 1))
    proposal = Proposal.of(points, learned, rng)
    x = proposal.draw(rng, 20_000, 2)
    is_in_a_square = (np.abs(x) < 1).all(1)
    assert_mean((is_in_a_square * np.exp(-proposal.log_density(x)))[None], 4.0)


@pytest.mark.parametrize("options", [{}, {"keep": "moments"}, {"observe": jnp.exp, "thin": 2}])
def test_the_evidence_of_a_normal_whatever_was_kept(options):
    assert_evidence(sample_normal(**options), TRUTH)


def test_a_seed_gives_one_estimate():
    fit = sample_normal()
    assert mj.evidence(fit, seed=3) == mj.evidence(fit, seed=3) != mj.evidence(fit, seed=4)


def test_a_peak_at_half_a_turn_is_one_mode_with_the_right_integral():
    case = CASES["von_mises_1"]()
    fit = mj.sample(case.log_density, case.init, constraints=case.constraints, seed=0)
    assert np.abs(fit.draws).max() <= np.pi
    assert_mean(np.cos(fit.draws), -special.i1(3) / special.i0(3))
    assert_mean(np.sin(fit.draws), 0.0)
    assert_evidence(fit, case.log_evidence)
    row = fit.summary().row("x")
    assert np.pi - abs(row["mean"]) < SIGMAS * row["mcse"]
    assert row["sd"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two_modes_5", "funnel_10", "wishart_10"])
def test_the_evidence_through_modes_maps_and_constraints(name):
    case = CASES[name]()
    fit = mj.sample(case.log_density, case.init, constraints=case.constraints, seed=0)
    assert_evidence(fit, case.log_evidence)


@pytest.mark.slow
def test_discrete_parameters_are_summed_over():
    def log_density(p):
        return 0.5 * p["on"] - 0.3 * p["k"] - (p["x"] - p["k"]) ** 2 / 2

    init, constraints = {"on": True, "k": 0, "x": 0}, {"k": mj.constraints.integer(0, 2)}
    mass = (1 + np.exp(0.5)) * np.exp(-0.3 * np.arange(3)).sum() * (2 * np.pi) ** 0.5
    assert_evidence(mj.sample(log_density, init, constraints=constraints, seed=0), np.log(mass))


def test_draws_that_no_proposal_overlaps_are_refused():
    fit = sample_normal()
    # Two chains' worth of the target is far too little, however often each point is repeated.
    few = dataclasses.replace(fit, draws=np.repeat(fit.draws[:2, :6], 25, axis=1))
    with pytest.raises(mj.SamplingError, match="cannot be told"):
        mj.evidence(few, seed=0)


def test_what_is_no_sound_fit_is_refused():
    with pytest.warns(mj.SamplingWarning):
        short = sample_normal(draws=10)
    with pytest.raises(mj.SamplingError, match="not_converged"):
        mj.evidence(short)
    with pytest.raises(ValueError, match="no density"):
        mj.evidence(pickle.loads(pickle.dumps(sample_normal())))
    with pytest.raises(TypeError, match="takes a Fit"):
        mj.evidence(short.draws)
