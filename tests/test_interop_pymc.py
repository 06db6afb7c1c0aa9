"""PyMC models keep their density, names and axes, or are refused with the cause."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import assert_mean, assert_normal
from interop_checks import assert_integral, log_density_at
from scipy import stats

import mcmcjax as mj

pm = pytest.importorskip("pymc")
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
        (minibatch, "Minibatch"),
        (black_box, "cannot express this model in JAX.*sin"),
        (lambda: pm.Multinomial("x", 5, [0.5, 0.5]), "fixed total"),
        (lambda: pm.Normal("y", observed=Y), "no latent"),
    ],
)
def test_what_is_unsupported_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        imported(build)


def test_the_settings_of_jax_are_left_alone():
    script = """
import os, sys, jax, mcmcjax as mj
assert not {"numpyro", "pymc", "pytensor"} & set(sys.modules)
import pymc as pm
flags = os.environ.get("XLA_FLAGS")
with pm.Model(), jax.enable_x64(True):
    pm.Normal("x")
    mj.from_pymc()
assert not jax.config.jax_enable_x64 and os.environ.get("XLA_FLAGS") == flags
"""
    environment = os.environ | {"JAX_ENABLE_X64": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
