"""Float32 and 32-bit integers never change the answer in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import assert_mean, assert_normal, raises_problem

import mcmcjax as mj
from mcmcjax.core import precision

NOISE = np.random.default_rng(0).normal(size=60)
STEPS = np.arange(60)


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(precision, "platform", lambda: "gpu")


def trend(slope, data):
    return -((data["y"] - slope * (data["t"] - data["t"][0])) ** 2).sum() / 2


def trend_data(t):
    elapsed = np.asarray(t - t[0], float)
    return {"t": t, "y": 20 * elapsed / elapsed[-1] + NOISE}


def assert_trend(fit, data):
    elapsed = np.asarray(data["t"] - data["t"][0], float)
    precision = elapsed @ elapsed
    assert_normal(fit.draws, elapsed @ data["y"] / precision, precision**-0.5)


TIMES = {
    "Julian dates": 2459000.3 + STEPS / 48,
    "Unix times": 1.7e9 + STEPS * 3.0,
    "all alike in float32": 1.7e9 + STEPS / 10,
    "large counts": 3 * 10**9 + STEPS,
}


@pytest.mark.parametrize("name", TIMES)
def test_an_accelerator_moves_to_float64_for_the_data(name, accelerator):
    data = trend_data(TIMES[name])
    assert_trend(mj.sample(trend, 0, data=data, chains=16, seed=1), data)


@pytest.mark.parametrize("name", TIMES)
@pytest.mark.parametrize("holder", [dict, pd.DataFrame])
def test_pinned_float32_names_the_entry(name, holder):
    def log_density(slope, data):
        return trend(slope, {"y": data["y"], "t": data["t"] * jnp.ones((), int)})

    with pytest.raises((mj.SamplingError, ValueError), match=r"data\.t\b"):
        mj.sample(log_density, 0, data=holder(trend_data(TIMES[name])), dtype="float32", seed=1)


def test_data_that_float32_serves_stay_in_it(accelerator):
    data = trend_data(2020.1 + STEPS / 12)
    fit = mj.sample(trend, 0, data=data, chains=16, seed=1)
    assert fit.draws.dtype == np.float32
    assert_trend(fit, data)


def test_captured_arrays_constants_and_overflow_count_too():
    t, y = trend_data(TIMES["Unix times"]).values()
    for log_density, data in [
        (lambda b: -((y - b * (jnp.asarray(t) - t[0])) ** 2).sum() / 2, None),
        (lambda b, t: -((b - (t - 1700000030.5)) ** 2) / 2, 1.7e9),
        (lambda b, n: -((b - (n * n).sum() / 1e9) ** 2) / 2, [100_000]),
    ]:
        with raises_problem("round_off", "float32"):
            mj.sample(log_density, 0, data=data, dtype="float32", seed=1)


def test_a_run_without_a_warm_up_is_checked():
    options = {"kernel": mj.MALA(step_size=0.001), "warmup": 0, "draws": 300, "dtype": "float32"}
    with pytest.warns(mj.SamplingWarning, match=r"round_off.*data\.t"):
        mj.sample(trend, starts=[0.11] * 8, data=trend_data(TIMES["Unix times"]), **options, seed=1)


def test_data_that_were_rounded_before_the_call_are_named():
    data = jax.tree.map(jnp.array, trend_data(TIMES["Unix times"]))
    with raises_problem("round_off", r"data\.t is in float32"):
        mj.sample(trend, 0, data=data, seed=1)
    years = trend_data(np.float32(2020.1 + STEPS / 12))
    assert_trend(mj.sample(trend, 0, data=years, seed=1), years)


def test_the_pure_functions_refuse_what_float32_changes():
    def start(t, jit=False):
        def call(starts):
            target = mj.Target(trend, trend_data(t))
            return mj.warmup(jax.random.key(0), mj.MALA(), target, starts, 0)

        return (jax.jit(call) if jit else call)(np.linspace(0.1, 0.11, 8))

    for name in "Unix times", "large counts":
        for jit in False, True:
            with pytest.raises(ValueError, match=r"data\.t\b"):
                start(TIMES[name], jit)
    start(2020.1 + STEPS / 12)


def gaussian_process(p, x):
    """The factor only has to exist, so the posterior is a standard normal."""
    covariance = jnp.exp(-(((x[:, None] - x) / jnp.exp(p - 2)) ** 2)) + 1e-9 * jnp.eye(len(x))
    return 0 * jnp.linalg.cholesky(covariance).sum() - p**2 / 2


@pytest.mark.parametrize("kernel", [None, mj.Gibbs({"x": mj.RandomWalk()})], ids=["own", "gibbs"])
@pytest.mark.parametrize("points", [6, 400], ids=["in a tail", "nearly everywhere"])
def test_a_nan_that_only_float32_causes(kernel, points, accelerator):
    x = np.linspace(0, 1, points)[:6]
    fit = mj.sample(gaussian_process, 0, data=x, kernel=kernel, chains=16, seed=1)
    assert fit.draws.dtype == np.float64
    assert_normal(fit.draws)
    with pytest.raises((mj.SamplingError, ValueError), match="float64"):
        mj.sample(gaussian_process, 0, data=x, kernel=kernel, dtype="float32", seed=1)


def test_a_true_boundary_keeps_float32(accelerator):
    fit = mj.sample(lambda x: jnp.log(x) - x, 1, chains=16, seed=1)
    assert fit.draws.dtype == np.float32
    assert_mean(fit.draws, 2)


@pytest.mark.parametrize(
    "value", [lambda n: (n**2).mean() / 1e9, lambda n: (n * 30_000).mean() / 1e9]
)
def test_integers_from_jnp_array_do_not_wrap_around(value):
    counts = np.array([50_000, 60_000, 90_000])
    narrow = jnp.array(counts)
    fit = mj.sample(lambda b, n: -((b - value(n)) ** 2) / 2, 0, data=narrow, seed=1)
    assert_normal(fit.draws, value(counts))
    with pytest.raises(ValueError, match="int32"):
        mj.sample(lambda b: -((b - value(narrow)) ** 2) / 2, 0, seed=1)
    assert_normal(mj.sample(lambda b: -((b - narrow[0] % 7) ** 2) / 2, 0, seed=1).draws, 6)
