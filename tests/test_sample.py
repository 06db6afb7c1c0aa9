"""`sample` and `Fit` on posteriors that give no trouble."""

import pickle

import arviz_stats
import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import (
    assert_mean,
    assert_normal,
    assert_same,
    counting_compilations,
    normal,
    normal_data,
    raises_problem,
    standard_normal,
)
from jax.scipy.stats import norm

import mcmcjax as mj

Y = np.random.default_rng(0).normal(3, 2, 40)
SIGMA = {"sigma": mj.constraints.positive}


def regression(p, y):
    return norm.logpdf(y, p["mu"], p["sigma"]).sum() - jnp.log(p["sigma"])


def fit_regression(**options):
    return mj.sample(regression, {"mu": 0, "sigma": 1}, data=Y, constraints=SIGMA, **options)


def fit_normal(**options):
    return mj.sample(normal, [0, 0], data=normal_data(), **options)


@pytest.fixture(scope="module")
def fit():
    return fit_regression(seed=1)


def test_a_conjugate_posterior_is_right_and_converged(fit):
    assert_mean(fit.draws["mu"], Y.mean())
    assert_mean(fit.draws["sigma"] ** -2, 1 / Y.var(ddof=1))
    summary = fit.summary()
    assert fit.problems == []
    assert summary["rhat"].max() < 1.01
    assert min(summary["ess_bulk"].min(), summary["ess_tail"].min()) >= 1000
    assert fit.cost.sampling_gradients == fit.stats["n_steps"].sum()
    assert (fit.tuning.phase[0], "tune" in fit.tuning.phase) == ("burn_in", True)


def test_new_data_compile_nothing():
    def log_density(x, y):
        return -((y - x) ** 2).sum() / 2

    mj.sample(log_density, 0, data=Y, seed=1)
    with counting_compilations() as compilations:
        fit = mj.sample(log_density, 0, data=(Y + 50).tolist(), seed=2)
    assert compilations == []
    assert_normal(fit.draws, Y.mean() + 50, 40**-0.5)


def test_tuning_does_not_recompile_a_step():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(kernel, state):
        return kernel.step(jax.random.key(0), standard_normal, state)[1].acceptance_rate

    state = mj.MALA().init(standard_normal, np.ones(3))
    assert step(mj.MALA(step_size=0.01), state) > step(mj.MALA(step_size=30), state)


def test_a_changed_closure_is_not_sampled_from_the_old_program():
    centre, settings = np.zeros(1), {"sd": 1.0}

    def log_density(x):
        return -(((x - centre[0]) / settings["sd"]) ** 2) / 2

    first = mj.sample(log_density, 0, seed=1)
    centre[0], settings["sd"] = 20, 3
    assert_normal(mj.sample(log_density, 0, seed=1).draws, 20, 3)
    with pytest.raises(ValueError, match="has changed"):
        first.extend(draws=10)


def test_the_seed_decides_the_draws_with_or_without_the_bar(fit, capsys):
    assert_same(fit_regression(seed=1, progress=True).draws, fit.draws)
    assert "sampling" in capsys.readouterr().err
    fresh = fit_regression()
    assert capsys.readouterr() == ("", "")
    assert_same(fit_regression(seed=fresh.seed).draws, fresh.draws)
    assert fresh.draws["mu"][0, 0] != fit.draws["mu"][0, 0]
    assert_same(*(fit_regression(seed=jax.random.key(5)).draws for _ in range(2)))


def test_global_settings_are_left_alone(fit):
    assert fit.draws["mu"].dtype == np.float64
    assert jnp.zeros(()).dtype == np.float32


def test_a_captured_array_serves_both_precisions():
    centre = np.array([1e6 + 0.01])

    def log_density(x, sd):
        return -(((x - centre) / sd) ** 2).sum() / 2

    in_float32 = jax.jit(log_density)
    assert in_float32(0.0, 1.0).dtype == np.float32
    assert_normal(mj.sample(log_density, 0, data=1e-3, seed=1).draws, centre[0], 1e-3)
    with counting_compilations() as compilations:
        mj.sample(log_density, 0, data=2e-3, seed=1)
    assert compilations == []
    assert in_float32(0.0, 1.0).dtype == jnp.sum(centre).dtype == np.float32


def test_extend_goes_on_as_one_longer_run_would():
    options = {"kernel": mj.MALA(step_size=1.3), "warmup": 0, "seed": 1}
    short, long = fit_normal(draws=600, **options), fit_normal(draws=900, **options)
    for _ in range(2):
        assert_same(short.extend(draws=300).draws, long.draws)
    assert short.draws.shape == (16, 600, 2)
    assert short.extend(ess=20_000).summary()["ess_bulk"].min() >= 20_000
    assert_same(fit_normal(draws=300, thin=3, **options).draws, long.draws[:, 2::3])


def test_extend_keeps_to_the_data_that_the_fit_was_made_with():
    # On a CPU, JAX shares the memory of an array that starts on a 64-byte boundary.
    memory = np.zeros(16)
    mean = memory[-memory.ctypes.data % 64 // 8 :][:2]
    fit = mj.sample(normal, [0, 0], data={**normal_data(), "mean": mean}, seed=1)
    mean += 1
    assert_normal(fit.extend(draws=500).draws)


def test_run_goes_on_from_a_fit(fit):
    _, draws, stats = mj.run(jax.random.key(0), fit.kernel, fit.target, fit.states, 300)
    chex.assert_shape([stats["acceptance_rate"], draws["mu"]], (16, 300))
    assert draws["mu"].dtype == np.float64
    assert_mean(fit.target.constrain(draws)["sigma"] ** -2, 1 / Y.var(ddof=1))


def test_observe_records_derived_quantities_only():
    fit = fit_normal(observe=lambda x: {"radius": (x**2).sum(), "up": x[0] > 0}, seed=1)
    assert fit.summary().names == ["radius", "up"]
    assert_mean(fit.draws["radius"], 2)
    assert_mean(fit.draws["up"], 0.5)


def test_a_single_chain_learns_its_shape():
    target = mj.targets.CorrelatedGaussian(5, smallest=0.01, largest=10)
    fit = mj.sample(target, np.zeros(5), chains=1, seed=1)
    assert_mean(fit.draws**2, target.variance)
    assert fit.draws.shape[1] < 10_000


def test_many_chains_stop_after_a_few_draws_each():
    fit = mj.sample(normal, [0, 0], data=normal_data(mean=5, sd=0.1), chains=2048, seed=1)
    assert fit.draws.shape[1] <= 20
    assert fit.superchains.max() + 1 == 32
    z = (fit.draws[:, -1] - 5) / 0.1
    assert np.abs(z.mean(0)).max() < 5 / 2048**0.5
    assert np.abs(z.var(0) - 1).max() < 5 * (2 / 2048) ** 0.5


def test_a_short_run_warns_and_a_spent_budget_raises():
    with pytest.warns(mj.SamplingWarning, match="not_converged") as caught:
        assert fit_normal(draws=10, seed=1).draws.shape == (16, 10, 2)
    assert caught[0].filename == __file__
    with raises_problem("not_converged", "max_evaluations") as raised:
        fit_normal(ess=1e6, max_evaluations=20_000, seed=1)
    cost = raised.value.fit.cost
    assert cost.warmup_gradients + cost.sampling_gradients <= 21_000


def test_arviz_gets_the_same_values(fit):
    tree = fit.to_arviz(log_likelihood=lambda p, y: norm.logpdf(y, p["mu"], p["sigma"]))
    mu, sigma = fit.draws["mu"], fit.draws["sigma"]
    pointwise = -(((Y - mu[..., None]) / sigma[..., None]) ** 2) / 2
    pointwise -= np.log(sigma[..., None] * (2 * np.pi) ** 0.5)
    np.testing.assert_allclose(tree["log_likelihood"]["y"], pointwise)
    # The Jacobian of log sigma cancels the prior.
    np.testing.assert_allclose(tree["sample_stats"]["lp"], pointwise.sum(-1))
    assert (tree["sample_stats"]["energy"] >= -tree["sample_stats"]["lp"]).all()
    theirs, ours = arviz_stats.summary(tree, round_to="none"), fit.summary().to_pandas()
    # Some releases of ArviZ divide the variance by n, and others by n - 1.
    for column in "mean", "sd", "ess_bulk":
        np.testing.assert_allclose(theirs[column].astype(float), ours[column], rtol=1e-3)
    assert 1 < arviz_stats.loo(tree).p < 3.5


def test_the_summary_escapes_names_in_html():
    name = "<script>$x$"
    fit = mj.sample(lambda p: standard_normal(p[name]), {name: 0}, seed=1)
    assert "&lt;script&gt;$x$" in fit.summary()._repr_html_()
    assert name in str(fit.summary())


def test_a_fit_pickles(fit):
    assert str(pickle.loads(pickle.dumps(fit)).summary()) == str(fit.summary())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"draws": 0}, ValueError, "draws"),
        ({"draws": 10, "ess": 50}, ValueError, "not both"),
        ({"chains": 2.5}, ValueError, "chains"),
        ({"thin": "2"}, TypeError, "thin"),
        ({"kernel": mj.HMC}, TypeError, r"HMC\(\)"),
        ({"seed": "one"}, TypeError, "seed"),
        ({"dtype": "float16"}, ValueError, "dtype"),
        ({"keep": "all"}, ValueError, "keep"),
        ({"devices": 99}, ValueError, "devices"),
        ({"starts": np.zeros((4, 2))}, ValueError, "either init"),
        ({"draws": 10**12}, ValueError, r"GB.*thin=.*moments"),
        ({"chains": 10**12}, ValueError, r"GB.*fewer chains"),
    ],
)
def test_a_wrong_call_is_named(options, error, message):
    with pytest.raises(error, match=message):
        fit_normal(**options)
