"""Densities in plain Python, and the automatic sampler without gradients."""

import math
import multiprocessing
import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import assert_mean, assert_normal, assert_same, raises_problem

import mcmcjax as mj
from mcmcjax.core.autoregressive import Autoregressive
from mcmcjax.kernels.fitted_metropolis import FittedMetropolis

slow = pytest.mark.slow


def normal(x):
    return -np.sum(x**2, axis=-1) / 2


def fails_in_a_tail(x):
    if x[0] > 3:
        raise KeyError("no such table")
    return normal(x)


class CountingPool:
    def __init__(self):
        self.batches = []

    def map(self, function, items):
        self.batches.append(len(items))
        return map(function, items)


def test_a_regression_far_from_its_start_takes_few_evaluations():
    rng, pool, seen = np.random.default_rng(0), CountingPool(), []
    frame = pd.DataFrame({"x": rng.normal(70, 4, 200)})
    frame["y"] = 1000 * frame.x + rng.normal(0, 2e4, 200)

    def log_density(p, data):
        seen.append((threading.current_thread(), type(data), p["beta"].dtype, type(p["sigma"])))
        residuals = data.y.values - p["beta"][0] - p["beta"][1] * data.x.values
        return normal(residuals / p["sigma"]) - (len(data) + 1) * np.log(p["sigma"])

    fit = mj.sample(
        mj.from_function(log_density, pool=pool),
        {"beta": [0, 0], "sigma": 1},
        data=frame,
        constraints={"sigma": mj.constraints.positive},
        seed=1,
    )
    beta, (squares,), *_ = np.linalg.lstsq(np.vander(frame.x, 2, True), frame.y)
    assert_mean(fit.draws["beta"], beta)
    assert_mean(fit.draws["sigma"] ** 2, squares / (200 - 4))
    assert set(seen) == {(threading.current_thread(), pd.DataFrame, np.dtype(float), np.float64)}
    assert len(seen) == fit.cost.warmup_gradients + fit.cost.sampling_gradients < 10_000
    assert np.mean(pool.batches) > 12


@slow
def test_it_follows_a_curved_ridge():
    def banana(x):
        return normal(np.column_stack([x[:, 0] - x[:, 3] ** 2, x[:, 1:]]))

    fit = mj.sample(mj.from_function(banana, vectorized=True), np.zeros(4), seed=1)
    x = fit.draws
    assert_normal(np.dstack([x[..., 0] - x[..., 3] ** 2, x[..., 1:]]))
    assert fit.stats["accepted"].mean() > 0.6


def bent_kernel(shares):
    """With a map that has every kind of term, and fits the target poorly."""
    plain = Autoregressive.normal(np.full(3, 0.2), np.tri(3) + np.eye(3) / 4, np.array([2, 0, 1]))
    transform = plain.with_arrays(
        products=np.outer([0, 0.3, -0.2], [1, 0, 0, 0]),
        log_scales=plain.log_scales + np.outer([0, 0.2, -0.1], [0, 1, 0, 0]),
        skew=np.array([0.2, 0, -0.3]),
        log_tail=np.array([0, 0.3, -0.2]),
    )
    return FittedMetropolis().completed(3).with_arrays(transform=transform, shares=np.array(shares))


def test_the_moves_leave_a_banana_invariant():
    mj.testing.check_invariance(bent_kernel([0.3, 0.5, 0.1, 0.1]))


@slow
def test_they_do_not_without_the_jacobian(monkeypatch):
    pull = Autoregressive.pull
    monkeypatch.setattr(Autoregressive, "pull", lambda self, x: (pull(self, x)[0], 0 * x.sum(-1)))
    with pytest.raises(AssertionError, match="does not leave the target invariant"):
        mj.testing.check_invariance(bent_kernel([0.3, 0.5, 0.1, 0.1]), chains=7000)


def test_an_exception_keeps_its_type_its_traceback_and_its_point():
    with pytest.raises(KeyError, match=r"In the log density, at x=\[") as raised:
        mj.sample(mj.from_function(fails_in_a_tail), [0, 0], seed=1)
    assert traceback.extract_tb(raised.tb)[-1].name == "fails_in_a_tail"


@slow
def test_a_pool_of_processes_changes_nothing():
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        shared = mj.sample(mj.from_function(normal, pool=pool), [0, 0], seed=1)
        with pytest.raises(KeyError, match="In the log density, at x=") as raised:
            mj.sample(mj.from_function(fails_in_a_tail, pool=pool), [0, 0], seed=1)
    assert "fails_in_a_tail" in str(raised.value.__cause__)
    assert_same(shared.draws, mj.sample(mj.from_function(normal), [0, 0], seed=1).draws)


@pytest.mark.slow
def test_a_store_resumes_after_ctrl_c_unless_the_function_has_changed(tmp_path):
    settings = {"calls": 0, "stop_at": 0, "bump": 0.0}

    def log_density(x):
        settings["calls"] += 1
        if settings["calls"] == settings["stop_at"]:
            raise KeyboardInterrupt
        return normal(x - 30) + settings["bump"] * (x[0] > 20)

    def another(x):
        return normal(x - 30) if x[0] < 33 else -np.inf

    function = mj.from_function(log_density)
    whole = mj.sample(function, [0, 0], seed=1)
    for stop_at in 200, 700, 2000:
        settings.update(calls=0, stop_at=stop_at)
        with pytest.raises(mj.Interrupted):
            mj.sample(function, [0, 0], seed=1, store=tmp_path)
    with pytest.raises(mj.StoreError, match="differs in model"):
        mj.sample(mj.from_function(another), [0, 0], store=tmp_path)
    settings["bump"] = 0.1
    with pytest.raises(mj.StoreError, match="another model"):
        mj.sample(function, [0, 0], store=tmp_path)
    with pytest.raises(ValueError, match="has changed"):
        whole.extend(draws=10)
    settings["bump"] = 0.0
    assert_same(mj.sample(function, [0, 0], store=tmp_path).draws, whole.draws)


@slow
@pytest.mark.parametrize("is_paired", [False, True])
def test_a_gradient_brings_trajectories(is_paired):
    def log_density(p):
        return normal(p["x"]) + 2 * np.log(p["rate"]) - p["rate"]

    def gradient(p):
        return {"x": list(-p["x"]), "rate": 2 / p["rate"] - 1}

    function = mj.from_function(log_density, gradient=gradient)
    if is_paired:
        function = mj.from_function(lambda p: (log_density(p), gradient(p)), gradient=True)
    constraints = {"rate": mj.constraints.positive}
    fit = mj.sample(function, {"x": [0, 0], "rate": 1}, constraints=constraints, seed=1)
    assert isinstance(fit.kernel, mj.HarmonicHMC)
    assert_normal(fit.draws["x"])
    assert_mean(fit.draws["rate"], 3)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: None, {}, "must return a real number"),
        (lambda x: -(x**2), {}, "Add up its terms"),
        (lambda x: -np.sum(x**2), {"vectorized": True}, "one number for each"),
        pytest.param(normal, {"gradient": lambda x: 0.0}, "shaped like the param", marks=slow),
        pytest.param(normal, {"gradient": lambda x: x}, "a finite difference", marks=slow),
        (normal, {"pool": 4}, "must have a `map`"),
    ],
)
def test_a_wrong_function_is_named(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mj.sample(mj.from_function(function, **options), [0, 0])


def assigns(x):
    x[0] = 0


def fills(x):
    np.zeros(2)[0] = x[0]


@pytest.mark.parametrize(
    "function",
    [np.linalg.norm, lambda x: math.exp(x[0]), lambda x: 0 if x[0] else 1, assigns, fills],
)
def test_a_function_that_jax_cannot_trace_is_shown_the_call(function):
    with pytest.raises(TypeError, match=r"mj\.from_function\(log_density\)"):
        mj.sample(function, [0, 0])


@slow
def test_it_keeps_every_digit_and_may_use_jax():
    def log_density(x, data):
        assert np.float64(1e-300) * 1e-10 > 0
        return float(-(((jnp.asarray(x) - data["date"]) / 1e-5) ** 2) / 2)

    data = {"date": 2_460_000.123456}
    fit = mj.sample(mj.from_function(log_density), 2_460_000, data=data, seed=1)
    assert_normal(fit.draws, data["date"], 1e-5)


@slow
def test_tempering_needs_no_gradient():
    function = mj.from_function(normal, vectorized=True)
    fit = mj.sample(function, [0], kernel=mj.Tempering(), seed=1)
    assert isinstance(fit.kernel.kernel, mj.RandomWalk)
    assert_normal(fit.draws)


@slow
def test_separate_modes_get_their_weights():
    def log_density(x):
        return np.logaddexp(normal((x - 2) / 0.1), normal((x + 2) / 0.1) + np.log(3))

    function = mj.from_function(log_density, vectorized=True)
    fit = mj.sample(function, np.zeros(2), seed=1)
    assert_mean(fit.draws[..., 0] > 0, 0.25)


@slow
def test_walls_and_discrete_parameters():
    def log_density(p):
        assert p["k"].dtype.kind == "i"
        return [0, np.log(3)][p["k"]] if 0 < p["x"] < 1 else -np.inf

    constraints = {"k": mj.constraints.integer(0, 1)}
    fit = mj.sample(
        mj.from_function(log_density), {"k": 0, "x": 0.5}, constraints=constraints, seed=1
    )
    assert_mean(fit.draws["k"], 0.75)
    assert_mean(fit.draws["x"] ** 2, 1 / 3)


@slow
@pytest.mark.parametrize("function", [lambda x: -(x[0] ** 2), lambda x: x[1] - x[0] ** 2])
def test_an_improper_density_is_named(function):
    with raises_problem("improper"):
        mj.sample(mj.from_function(function), [0, 0], seed=1)


@slow
def test_it_works_inside_jax_code():
    function = mj.from_function(lambda x, mean: normal(x - mean))
    x, means = np.arange(6.0).reshape(3, 2), np.array([0.0, 1.0])
    values = jax.jit(jax.vmap(jax.vmap(function, (0, None)), (None, 0)))(x, means)
    np.testing.assert_allclose(values, normal(x - means[:, None, None]))
    assert function([1, 2], 1.0) == -0.5
    assert_normal(mj.sample(lambda p: function(p["x"], 3.0), {"x": [0]}, seed=1).draws["x"], 3)


@pytest.mark.slow
@pytest.mark.parametrize("mean", [[3e30, 2459000.5], [3e-15, 2459000.5]])
def test_a_box_prior_in_physical_units(mean):
    sd = np.array([mean[0] / 10, 1e-3])

    def log_density(x):
        is_inside = 0 < x[0] < 3 * mean[0] and abs(x[1] - mean[1]) < 0.5
        return -np.sum(((x - mean) / sd) ** 2) / 2 if is_inside else -np.inf

    assert_normal(mj.sample(mj.from_function(log_density), mean + sd, seed=1).draws, mean, sd)


@pytest.mark.slow
def test_an_excluded_point_needs_no_gradient():
    def with_gradient(x):
        return -np.inf if (x <= 0).any() else (np.sum(4 * np.log(x) - x), 4 / x - 1)

    assert_mean(mj.sample(mj.from_function(with_gradient, gradient=True), [1, 1], seed=1).draws, 5)
