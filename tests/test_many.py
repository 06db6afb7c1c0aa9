"""Many data sets in one call: each member is right or has problems, whatever the others do."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from conftest import (
    SIGMAS,
    assert_mean,
    assert_normal,
    assert_same,
    normal,
    normal_data,
)
from jax.scipy.stats import norm

import mcmcjax as mj
from benchmarks import many

INIT = np.zeros(2)
DATA = [normal_data(mean=30.0 * k, sd=10.0 ** (k - 3)) for k in range(6)]


def was_batched(fit):
    """A batch starts its chains in the mass, and so has no burn-in."""
    return "burn_in" not in fit.tuning.phase


def mixture(x, data):
    weight, mean, sd = data
    other = jnp.log(weight) + norm.logpdf(x, mean, sd).sum()
    return jnp.logaddexp(jnp.log1p(-weight) + norm.logpdf(x, -mean).sum(), other)


@pytest.fixture(scope="module")
def fits():
    return mj.sample_many(normal, INIT, data=DATA, seed=0)


def test_each_member_draws_from_its_own_posterior(fits):
    for fit, data in zip(fits, DATA, strict=True):
        assert was_batched(fit)
        assert mj.diagnostics.converged(fit.draws)
        assert_normal(fit.draws, data["mean"], data["sd"])
    first, second = (fit.draws[..., :150, 0].ravel() for fit in fits[:2])
    assert abs(np.corrcoef(first, second)[0, 1]) < SIGMAS / len(first) ** 0.5


def test_a_member_is_a_whole_fit(fits):
    fit, data = fits[1], DATA[1]
    longer = fit.extend(draws=200)
    assert_same(longer.draws[:, :-200], fit.draws)
    assert_normal(longer.draws[:, -200:], data["mean"], data["sd"])
    assert_same(longer.kernel, fit.kernel)
    assert_same(fit.states.position, fit.draws[:, -1])
    assert_same(pickle.loads(pickle.dumps(fit)).draws, fit.draws)
    result = mj.evidence(fit, seed=0)
    assert abs(result.log_evidence - np.log(2 * np.pi * 1e-4)) < SIGMAS * result.error


def test_bad_members_neither_stop_nor_change_the_others(fits):
    data = [*DATA[:2], normal_data(mean=np.nan), normal_data(sd=np.inf), *DATA[4:]]
    with pytest.warns(mj.SamplingWarning, match="2 of 6 members have problems: 2, 3") as caught:
        mixed = mj.sample_many(normal, INIT, data=data, seed=0)
    assert len(caught) == 1
    assert [fit.problems[0].kind for fit in mixed[2:4]] == ["non_finite", "improper"]
    assert "non_finite" in str(mixed[2].summary())
    for index in 0, 1, 4, 5:
        assert_same(mixed[index].draws, fits[index].draws)


def test_fixed_lengths_and_what_is_kept():
    options = {"data": DATA, "seed": 1, "draws": 250, "warmup": 100, "thin": 2}
    whole = mj.sample_many(normal, INIT, observe=lambda x: {"sum": x.sum()}, **options)
    moments = mj.sample_many(normal, INIT, keep="moments", **options)
    for fit, other in zip(whole, moments, strict=True):
        assert was_batched(fit)
        assert (fit.draws["sum"].shape, fit.tuning.transitions.sum()) == ((16, 250), 100)
        np.testing.assert_allclose(other.moments.mean.sum(), fit.draws["sum"].mean(), atol=1e-9)


def test_too_few_draws_are_kept_with_their_problem():
    with pytest.warns(mj.SamplingWarning, match="not_converged"):
        short = mj.sample_many(normal, INIT, data=DATA, draws=16, seed=0)
    assert all(was_batched(fit) and fit.problems for fit in short)
    assert not short[0].extend(ess=500).problems


def test_members_that_are_left_when_time_runs_out_say_so():
    with pytest.warns(mj.SamplingWarning, match="6 of 6"):
        late = mj.sample_many(normal, INIT, data=DATA, max_seconds=1e-6)
    assert {fit.problems[0].kind for fit in late} == {"out_of_time"}


def test_a_wrong_call_names_its_member():
    with pytest.raises(TypeError, match="one data set for each member"):
        mj.sample_many(normal, INIT, data=DATA[0])
    with pytest.raises(KeyError, match="member 1"):
        mj.sample_many(normal, INIT, data=[DATA[0], {"mean": 0.0}])
    with pytest.raises(ValueError, match=r"(?s)axis of length 2.*member 1"):
        mj.sample_many(lambda x, i: -(x[i] ** 2).sum(), INIT, data=[[0, 1], [1, 2]])
    with pytest.raises(ValueError, match="covariance is for 3 coordinates"):
        mj.sample_many(normal, INIT, data=DATA, kernel=mj.HMC(covariance=np.eye(3)))
    assert mj.sample_many(normal, INIT, data=[]) == []


@pytest.mark.slow
def test_members_with_two_modes_or_a_wide_tail_get_the_full_survey():
    data = [(0.3, 0.0, 1.0), (0.3, 4.0, 1.0), (0.3, 0.0, 1.0), (0.1, 0.0, 30.0)]
    fits = mj.sample_many(mixture, INIT, data=data, seed=0)
    assert list(map(was_batched, fits)) == [True, False, True, False]
    assert_mean(fits[1].draws[..., 0] > 0, 0.3)
    assert_mean(fits[3].draws ** 2, 0.9 + 0.1 * 30**2)


@pytest.mark.slow
def test_data_sets_of_unequal_sizes_keep_their_order():
    rng = np.random.default_rng(0)
    data = [rng.normal(k, 1, size) for k, size in enumerate([5, 5, 9, 5, 5])]
    fits = mj.sample_many(lambda mu, y: norm.logpdf(y, mu).sum(), 0, data=data, seed=0)
    for fit, y in zip(fits, data, strict=True):
        assert_normal(fit.draws, y.mean(), len(y) ** -0.5)
    assert_normal(fits[0].extend(draws=100).draws, data[0].mean(), 5**-0.5)


@pytest.mark.slow
def test_imported_targets_share_a_batch(tmp_path):
    import numpyro
    from numpyro.distributions import Normal

    def model(y):
        mu = numpyro.sample("mu", Normal())
        numpyro.deterministic("gap", mu - y[0])
        numpyro.sample("y", Normal(mu), obs=y)

    data = np.random.default_rng(0).normal(0, 3, (4, 3))
    targets = [mj.from_numpyro(model, y) for y in data]
    fits = mj.sample_many(targets, seed=0)
    for fit, y in zip(fits, data, strict=True):
        assert was_batched(fit)
        assert_normal(fit.draws["gap"], y.sum() / 4 - y[0], 0.5)
    fits[2].save(tmp_path / "member")
    longer = mj.load(tmp_path / "member", target=targets[2]).extend(draws=100)
    assert_normal(longer.draws["mu"], data[2].sum() / 4, 0.5)


@pytest.mark.slow
def test_the_ranks_of_true_parameters_are_uniform():
    data, truths = many.simulate(seed=0, count=200, rows=20)
    assert many.uniformity(many.batched()(data), truths) > 1e-4
