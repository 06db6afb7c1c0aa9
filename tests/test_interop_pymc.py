"""PyMC models keep their density, names and axes, or are refused with the cause."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import assert_mean, assert_normal
from interop_checks import assert_gradient, assert_integral, blame_at, log_density_at
from scipy import integrate, special, stats

import mcmcjax as mj

pm = pytest.importorskip("pymc")
pytensor = pytest.importorskip("pytensor")
pt = pytest.importorskip("pytensor.tensor")

Y = np.array([0.3, 1.9, -0.4, 1.2])


def imported(build):
    with pm.Model():
        build()
        return mj.from_pymc()


def test_a_fit_has_the_posterior_with_its_names_axes_and_likelihood():
    pytest.importorskip("arviz_base")
    far = 1e9 + Y  # in float32 these are all one number
    with pm.Model(coords={"unit": list("abcd")}) as model:
        y = pm.Data("data", far, dims="unit")
        mu = pm.Normal("mu", 1e9, 1)
        pm.Deterministic("residual", y - mu, dims="unit")
        pm.Normal("y", mu, 1, observed=y, dims="unit")
        scale = pm.Gamma("scale", 3, 1, initval=2.0)
        pm.Uniform("x", 0, scale)
    target = mj.from_pymc(model)
    pm.set_data({"data": Y}, model=model)
    assert target.init["scale"] == pytest.approx(2.0)

    fit = mj.sample(target, seed=0)
    assert set(fit.draws) == {"mu", "residual", "scale", "x"}
    assert_normal(fit.draws["mu"], 1e9 + Y.sum() / 5, 5**-0.5)
    share = fit.draws["x"] / fit.draws["scale"]
    assert_mean(np.stack([fit.draws["scale"], share, share**2], -1), [3, 1 / 2, 1 / 3])
    tree = fit.to_arviz(log_likelihood=target.log_likelihood)
    residual = far - fit.draws["mu"][..., None]
    np.testing.assert_allclose(tree["posterior"]["residual"].sel(unit="b"), residual[..., 1])
    np.testing.assert_allclose(tree["log_likelihood"]["y"], stats.norm.logpdf(residual))
    position = target.unconstrain({"scale": 4.0, "x": 3.0})
    assert position["x_unconstrained__"] == pytest.approx(np.log(3))


@pytest.mark.filterwarnings("ignore:Data in .* contains missing values")
def test_discrete_variables_and_missing_data_in_float32():
    def build():
        label = pm.Categorical("label", [0.5, 0.5])
        counts = np.ma.masked_equal([3, -1], -1)
        pm.Poisson("y", pt.as_tensor([2.0, 4.0])[label], observed=counts)
        pm.Normal("x", label, 1)

    draws = mj.sample(imported(build), dtype="float32", seed=1).draws
    chance = 1 / (1 + stats.poisson.pmf(3, 2) / stats.poisson.pmf(3, 4))
    assert (draws["y"][..., 0] == 3).all() and draws["x"].dtype == np.float32
    assert_mean(np.stack([draws["x"], draws["y"][..., 1]], -1), [chance, 2 + 2 * chance])


def bounded():
    pm.Uniform("a", pm.Data("lower", -1.0), [1, 2])
    pm.Beta("b", 2, 3)
    pm.VonMises("c", 1, 2)
    pm.DiscreteUniform("d", 3, 5)


def dependent():
    scale = pm.HalfNormal("scale")
    pm.Pareto("tail", 2, scale)
    pm.Binomial("kept", pm.Poisson("count", 2), 0.5)


def shaped():
    pm.Dirichlet("weights", [2.0, 3, 4])
    pm.Normal("cuts", shape=2, transform=pm.distributions.transforms.ordered)
    pm.Potential("orderings", pt.log(2.0))


def exotic():
    pm.ZeroSumNormal("effects", shape=3)
    pm.HalfNormal("soft", default_transform=pm.distributions.transforms.log_exp_m1)


@pytest.mark.parametrize("build", [bounded, dependent, shaped, exotic])
def test_the_density_is_normalised(build):
    assert_integral(imported(build))


def test_a_covariance_has_the_density_that_pymc_gives_it():
    with pm.Model() as model:
        scales = pm.Exponential.dist(1, size=2)
        factor, *_ = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=scales)
        pm.MvNormal("y", np.zeros(2), chol=factor, observed=Y.reshape(2, 2))
    u = np.array([0.3, -0.5, 0.8])
    expected = model.compile_logp(mode="FAST_COMPILE")({model.value_vars[0].name: u})
    value = log_density_at(mj.from_pymc(model), {"factor_unconstrained__": u})
    assert value == pytest.approx(expected)


def test_fixed_supports_become_constraints():
    target = imported(bounded)
    assert set(target.init) == set("abcd") and not target.derives
    assert (target.constraints["d"].lower, target.constraints["d"].upper) == (3, 5)


def test_invalid_parameters_have_zero_density():
    target = imported(lambda: pm.Bernoulli("y", pm.Normal("p", 0.5), observed=1))
    assert log_density_at(target, {"p": 0.5}) == pytest.approx(np.log(stats.norm.pdf(0) / 2))
    assert log_density_at(target, {"p": 1.5}) == -np.inf


COUNTS = np.array([0, 3, 0, 5])
EXPOSURE = np.array([0.0, 1, 2, 3])


def truncated(distribution, observed, **bounds):
    return pm.Truncated("y", distribution, observed=observed, **bounds)


def between(family, y, lower=-np.inf, upper=np.inf):
    return family.logpdf(y) - np.log(family.sf(lower) - family.sf(upper))


def hurdle(family, chance):
    positive = np.log(chance) + family.logpmf(COUNTS) - family.logsf(0)
    return np.where(COUNTS, positive, np.log1p(-chance))


def inflated(family, chance):
    return np.log(chance * family.pmf(COUNTS) + (1 - chance) * (COUNTS == 0))


def recursion(a, b):
    def step(exposure, level, total, a, b):
        return pt.switch(exposure > 0, pt.sqrt(a * exposure), 0) + b * level, total + level

    start = [pt.zeros((), "float64")] * 2
    _, totals = pytensor.scan(step, [pt.as_tensor(EXPOSURE)], start, [a, b], return_updates=False)
    pm.Normal("y", totals[-1], observed=1.0)


# Each model, with its log likelihood at a = 2 and b = 3.
HARD_DENSITIES = {
    "normal with far bounds": (
        lambda a, b: pm.TruncatedNormal("y", a, b, lower=-200, upper=200, observed=Y),
        stats.norm.logpdf(Y, 2, 3),
    ),
    "student with unknown degrees": (
        lambda a, b: truncated(pm.StudentT.dist(a, sigma=b), Y, lower=-1),
        between(stats.t(2, scale=3), Y, -1),
    ),
    "gamma in its tail": (
        lambda a, b: truncated(pm.Gamma.dist(a, b), Y + 401, lower=400, upper=500),
        stats.gamma.logpdf(Y + 401, 2, scale=1 / 3) + 1200 - np.log(1201),
    ),
    "log-normal in its tail": (
        lambda a, b: truncated(pm.LogNormal.dist(a, b / 30), Y + 1001, lower=1000, upper=2000),
        stats.lognorm.logpdf(Y + 1001, 0.1, scale=np.e**2) - stats.norm.logsf(np.log(1000), 2, 0.1),
    ),
    "weibull censored in its tail": (
        lambda a, b: pm.Censored("y", pm.Weibull.dist(a, b), 0, 120, observed=[1.0, 120]),
        stats.weibull_min.logpdf(1, 2, scale=3) - 1600,
    ),
    "hurdle with unknown dispersion": (
        lambda a, b: pm.HurdleNegativeBinomial("y", 0.7, mu=a, alpha=b, observed=COUNTS),
        hurdle(stats.nbinom(3, 3 / 5), 0.7),
    ),
    "zero exposure": (
        lambda a, b: pm.Poisson("y", (a * EXPOSURE) ** (1 / b), observed=COUNTS),
        stats.poisson.logpmf(COUNTS, (2 * EXPOSURE) ** (1 / 3)),
    ),
    "inflated zero exposure": (
        lambda a, b: pm.ZeroInflatedPoisson("y", 1 / b, a * EXPOSURE, observed=COUNTS),
        inflated(stats.poisson(2 * EXPOSURE), 1 / 3),
    ),
    "mixture outside one support": (
        lambda a, b: pm.Mixture(
            "y", [0.5, 0.5], [pm.Normal.dist(a), pm.LogNormal.dist(a, b)], observed=Y
        ),
        np.log(stats.norm.pdf(Y, 2) / 2 + stats.lognorm.pdf(Y, 3, scale=np.e**2) / 2),
    ),
    "betainc at its ends": (
        lambda a, b: pm.Normal("y", pt.betainc(a, b, EXPOSURE / 3), observed=Y),
        stats.norm.logpdf(Y, special.betainc(2, 3, EXPOSURE / 3)),
    ),
    "switch inside a scan": (recursion, stats.norm.logpdf(1, 4 * 2**0.5 + 2)),
}


@pytest.mark.parametrize("name", HARD_DENSITIES)
def test_hard_densities_and_their_gradients(name):
    build, expected = HARD_DENSITIES[name]
    target = imported(lambda: build(pm.HalfFlat("a"), pm.HalfFlat("b")))
    assert assert_gradient(target, {"a": 2.0, "b": 3.0}) == pytest.approx(np.sum(expected))


def test_a_tabulated_prior_with_zero_exposure():
    knots, heights = np.array([0.5, 1, 4]), np.array([0, 2, 0.5])

    def density(rate):
        return np.interp(rate, knots, heights) * stats.poisson.pmf(COUNTS, rate * EXPOSURE).prod()

    def build():
        pm.Poisson("y", pm.Interpolated("rate", knots, heights) * EXPOSURE, observed=COUNTS)

    mass, moment = (integrate.quad(lambda x, k=k: x**k * density(x), 0.5, 4)[0] for k in (0, 1))
    assert_mean(mj.sample(imported(build), seed=2).draws["rate"], moment / mass)


def test_a_latent_scan_with_several_outputs():
    def drifting(pull, size):
        def step(level, drift, rng, pull):
            rng, level = pm.Normal.dist(pull * level + drift, rng=rng, return_next_rng=True)
            return level, drift + 1, rng

        start = [*[pt.zeros((), "float64")] * 2, pytensor.shared(np.random.default_rng(0))]
        return pytensor.scan(step, None, start, [pull], n_steps=4, return_updates=False)[0]

    target = imported(lambda: pm.CustomDist("path", 0.5, dist=drifting))
    expected = stats.norm.logpdf(Y, 0.5 * np.r_[0, Y[:-1]] + np.arange(4)).sum()
    assert assert_gradient(target, {"path": Y}) == pytest.approx(expected)


def test_a_start_comes_from_the_prior_where_the_initial_point_is_impossible():
    target = imported(lambda: pm.Binomial("seen", pm.Poisson("count", 20), 0.6, observed=24))
    assert target.init["count"] >= 24


def spoiled():
    pm.Normal("sound", observed=Y)
    pm.Normal("weight", pm.Normal("slope") * pm.Data("dose", [1, np.inf, 2, 3]), observed=Y)


def test_blame_names_the_variable_and_the_data():
    assert blame_at(imported(spoiled), {"slope": 0.0}) == (
        " The log density of 'weight' is NaN (1 of 4 values)."
        " There is NaN or infinity in the data 'dose' (1 of 4 values)."
    )


def test_a_failed_start_names_the_variable():
    with pytest.raises(ValueError, match="density of 'weight'"):
        mj.sample(imported(spoiled), seed=3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pm.Normal("x", shape=4, dims="arm"),
        lambda: pm.Deterministic("x", pm.Normal("b") * Y, dims="arm"),
        lambda: pm.Normal("x", pm.Normal("b"), observed=Y, dims="arm"),
        lambda: pm.Normal("b", pm.Data("x", Y, dims="arm")),
    ],
)
def test_dims_of_the_wrong_length_are_refused(build):
    with pm.Model(coords={"arm": range(3)}) as model:
        build()
    with pytest.raises(ValueError, match=r"'x'.*dim"):
        mj.from_pymc(model)


def test_a_nested_model_with_a_vector_likelihood_reaches_arviz():
    pytest.importorskip("arviz_base")
    y = Y.reshape(2, 2)
    with pm.Model(coords={"row": [1, 2], "side": ["l", "r"]}) as model, pm.Model("inner"):
        mu = pm.Normal("mu", dims="side")
        pm.MvNormal("y", mu, np.eye(2), observed=y, dims=("row", "side"))
    target = mj.from_pymc(model)
    fit = mj.sample(target, seed=4)
    tree = fit.to_arviz(log_likelihood=target.log_likelihood)
    assert tree["posterior"]["inner::mu"].dims == ("chain", "draw", "side")
    pointwise = tree["log_likelihood"]["inner::y"]
    assert pointwise.dims == ("chain", "draw", "row")
    expected = stats.norm.logpdf(y, fit.draws["inner::mu"][..., None, :]).sum(-1)
    np.testing.assert_allclose(pointwise, expected)


def test_coordinates_are_json():
    days = np.array(["2020-01-01", "2020-01-02"], "datetime64[D]")
    with pm.Model(coords={"day": days, "dose": np.array([1, 2])}) as model:
        pm.Normal("x", dims=("day", "dose"))
    assert json.loads(json.dumps(mj.from_pymc(model).axes())) == {
        "dims": {"x": ["day", "dose"]},
        "coords": {"day": ["2020-01-01", "2020-01-02"], "dose": [1, 2]},
    }


def minibatch():
    pm.Normal("y", pm.Normal("mu"), observed=pm.Minibatch(Y, batch_size=2), total_size=len(Y))


def black_box():
    from pytensor.compile.ops import wrap_py

    pm.Potential("outside", wrap_py([pt.dscalar], [pt.dscalar])(np.sin)(pm.Normal("mu")))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (minibatch, "'y'.*Minibatch"),
        (black_box, "cannot express this model in JAX.*'outside'.*sin"),
        (lambda: pm.Normal("y", pm.Normal("b") * Y, observed=Y[:, None]), "'y'.*column"),
        (
            lambda: pm.CustomDist("y", pm.Normal("b") * Y, logp=pt.mul, observed=Y[:, None]),
            r"'y'.*\(4, 4\)",
        ),
        (lambda: pm.Multinomial("x", 5, [0.5, 0.5]), "fixed total"),
        (lambda: pm.Normal("y", observed=Y), "no latent"),
    ],
)
def test_what_is_unsupported_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        imported(build)


def test_the_settings_of_jax_are_left_alone_until_pytensor_needs_them():
    script = """
import os, sys, jax, mcmcjax as mj
assert not {"numpyro", "pymc", "pytensor"} & set(sys.modules)
import pymc as pm
flags = os.environ.get("XLA_FLAGS")
with pm.Model(), jax.enable_x64(True):
    pm.Normal("x")
    mj.from_pymc()
assert not jax.config.jax_enable_x64 and os.environ.get("XLA_FLAGS") == flags
import pytensor
x = pytensor.tensor.dscalar()
assert pytensor.function([x], x + 1, mode="JAX")(1e-10) > 1
"""
    environment = os.environ | {"JAX_ENABLE_X64": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


@pytest.mark.parametrize(
    "indexed",
    [lambda: pm.Data("weight", np.ones(2)), lambda: pm.Normal("level", shape=2)],
    ids=["data", "latent"],
)
def test_an_index_out_of_range_gives_one_message_and_no_logged_tracebacks(indexed, caplog):
    def in_a_prior():
        pm.Normal("y", pm.Normal("mean", indexed()[[1, 2, 1, 2]]), observed=Y)

    def in_the_likelihood():
        pm.Normal("y", pm.Normal("mean") * indexed()[[1, 2, 1, 2]], observed=Y)

    for model in in_a_prior, in_the_likelihood:
        with pytest.raises(ValueError, match="Indices count from 0"):
            mj.sample(imported(model))
    assert "Traceback" not in caplog.text


@pytest.mark.filterwarnings("ignore:Data in .* contains missing values")
def test_imputed_values_keep_their_dates():
    pytest.importorskip("arviz_base")
    days = pytest.importorskip("pandas").date_range("2024-03-29", periods=4, tz="Europe/Paris")
    is_missing = np.array([False, True, False, True])
    with pm.Model(coords={"day": days}) as model:
        pm.Normal("y", pm.Normal("mu"), observed=np.where(is_missing, np.nan, Y), dims="day")
    tree = mj.sample(mj.from_pymc(model), seed=0).to_arviz()
    assert tree["posterior"]["y"].indexes["day"].equals(days)
    assert tree["posterior"].indexes["y_unobserved_dim_0"].equals(days[is_missing])
    for group in "observed_data", "log_likelihood":
        assert tree[group].indexes["y_observed_dim_0"].equals(days[~is_missing])
