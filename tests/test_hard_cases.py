"""Right or loud: inputs on which other samplers come back wrong in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import assert_mean, assert_normal, assert_same, normal, normal_data, raises_problem

import mcmcjax as mj
from mcmcjax.core import precision

SEEDS = range(1, 6)
SHAPES = {
    "offset": {"constant": 1e8},
    "far": {"mean": 1e6, "sd": 0.01},
    "scales": {"sd": np.array([1e-6, 1e6])},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_extreme_numbers_are_right(shape):
    data = normal_data(**SHAPES[shape])
    for seed in SEEDS:
        fit = mj.sample(normal, np.zeros(2, np.float32), data=data, seed=seed)
        assert_normal(fit.draws, data["mean"], data["sd"])


@pytest.mark.parametrize("shape", ["offset", "far"])
def test_pinned_float32_raises_where_round_off_matters(shape):
    for seed in SEEDS:
        with raises_problem("round_off", "float32"):
            mj.sample(normal, [0, 0], data=normal_data(**SHAPES[shape]), dtype="float32", seed=seed)


def test_pinned_float32_notices_cancellation_inside_the_density():
    def log_density(x, big):
        return (big - x**2 / 2) - big

    with raises_problem("round_off"):
        mj.sample(log_density, 0, data=1e8, dtype="float32", draws=500, seed=1)


@pytest.mark.slow
def test_an_accelerator_moves_to_float64_only_if_it_must(monkeypatch):
    monkeypatch.setattr(precision, "platform", lambda: "gpu")
    for shape, dtype in ("scales", np.float32), ("offset", np.float64), ("far", np.float64):
        data = normal_data(**SHAPES[shape])
        fit = mj.sample(normal, [0, 0], data=data, chains=16, seed=1)
        assert fit.draws.dtype == dtype
        assert_normal(fit.draws, data["mean"], data["sd"])


def test_a_density_written_for_float32_runs():
    def log_density(x):
        total, _ = jax.lax.scan(lambda total, v: (total - v**2 / 2, None), jnp.float32(0), x)
        return total

    assert_normal(mj.sample(log_density, jnp.zeros(2), seed=1).draws)


def test_the_units_and_the_constant_change_neither_the_answer_nor_the_cost_much():
    rng, costs = np.random.default_rng(0), []
    for seed in range(12):
        sd = 10.0 ** rng.uniform(-5, 5, 2) if seed else 1.0
        data = normal_data(sd * rng.normal(0, 30, 2), sd, rng.normal(0, 1e6))
        fit = mj.sample(normal, [0, 0], data=data, seed=seed)
        assert_normal(fit.draws, data["mean"], data["sd"])
        costs.append(fit.cost.warmup_gradients + fit.cost.sampling_gradients)
    assert max(costs) < 4 * min(costs)


@pytest.mark.slow
def test_the_funnel_is_right_even_without_a_map():
    fit = mj.sample(mj.targets.Funnel(10), np.zeros(10), reparameterize=False, seed=1)
    assert isinstance(fit.kernel, mj.HalvingHMC)
    assert_normal(fit.draws[..., 0], sd=3)
    assert_mean(fit.draws[..., 0] < -4.5, 0.0668)


def gamma(p):
    return 2 * jnp.log(p["rate"]) - p["rate"]


def test_our_own_bad_starts_are_redrawn_and_the_users_are_named():
    for seed in SEEDS:
        assert_mean(mj.sample(gamma, {"rate": 0.5}, seed=seed).draws["rate"], 3)
    with pytest.raises(ValueError, match=r"NaN at the start of chain 2: rate=-1"):
        mj.sample(gamma, starts={"rate": [1, 2, -1, 3]})


def where_root(p):
    return -(p["x"] ** 2) / 2 + jnp.where(p["x"] > 0, 0 * jnp.sqrt(p["x"]), 0)


def infinite_region(p):
    return jnp.where(p["x"] > 2.5, jnp.inf, -(p["x"] ** 2) / 2)


@pytest.mark.parametrize(
    ("log_density", "kind", "message"),
    [
        (where_root, "nan_gradient", r"x=-\d.*jnp\.where"),
        (infinite_region, "infinite_density", r"\+inf at x=\d"),
        (lambda p: 0.0, "improper", "run away in x"),
        (lambda p: p["x"], "improper", "run away in x"),
        (lambda p: p["x"] ** 2, "improper", "run away in x"),
    ],
    ids=["nan_gradient", "infinite", "flat", "linear", "upside_down"],
)
def test_a_fault_of_the_density_is_named(log_density, kind, message):
    for seed in SEEDS:
        with raises_problem(kind, message):
            mj.sample(log_density, {"x": 0.1}, seed=seed)


def test_an_ignored_parameter_is_named():
    def log_density(p):
        return -(p["used"] ** 2)

    for seed in SEEDS:
        with raises_problem("improper", "run away in ignored:"):
            mj.sample(log_density, {"used": 0, "ignored": 0}, seed=seed)


def two_modes(x, data):
    light = data["log_weight"] - jnp.log(data["sd"]) - ((x + 15) / data["sd"]) ** 2 / 2
    return jnp.logaddexp(light, -((x - 15) ** 2) / 2)


@pytest.mark.parametrize("sd", [1.0, 0.01])
def test_far_modes_are_named_if_the_kernel_cannot_jump(sd):
    for seed in SEEDS:
        with raises_problem("multimodal", r"2 separate modes.*x=-1[45].*Tempering"):
            data = {"log_weight": np.log(0.25), "sd": sd}
            starts = np.repeat([-15.0, 15.0], 8)
            mj.sample(two_modes, starts=starts, data=data, kernel=mj.HarmonicHMC(), seed=seed)


def test_chains_in_a_negligible_mode_are_recovered():
    data = {"log_weight": -40.0, "sd": 1.0}
    fit = mj.sample(two_modes, starts=np.repeat([-15.0, 15.0], [10, 6]), data=data, seed=1)
    assert_normal(fit.draws, 15)
    assert "negligible mass" in fit.tuning.events[0]


def test_a_hard_boundary_is_right_and_no_alarm():
    def half_normal(x):
        return jnp.where(x > 0, -(x**2) / 2, -jnp.inf)

    for seed in SEEDS:
        fit = mj.sample(half_normal, 1, seed=seed)
        assert_mean(fit.draws, (2 / np.pi) ** 0.5)
        assert not fit.stats["diverging"].any()
        assert fit.rejections["boundary"] > 0


def test_a_kernel_that_cannot_move_is_stuck():
    with raises_problem("stuck", r"never moved in x\[0\]"):
        kernel = mj.RandomWalk(step_size=1e9)
        mj.sample(normal, [0, 0], data=normal_data(), kernel=kernel, warmup=0, seed=1)


def test_starts_of_mixed_types(x64):
    def log_density(p):
        return -sum((leaf**2).sum() for leaf in jax.tree.leaves(p)) / 2

    init = {"a": 0, "b": [[1, 2]], "c": np.float32(1), "d": (np.int8([1]), np.zeros((0, 3)))}
    draws = mj.sample(log_density, init, seed=1).draws
    assert draws["d"][1].shape[2:] == (0, 3)
    for leaf in draws["a"], draws["b"], draws["c"], draws["d"][0]:
        assert_normal(leaf)


def line(beta, data):
    table = data["table"]
    assert data["label"] == "heights"
    return -((table["y"][: data["n"]] - beta * table["x"][: data["n"]]) ** 2).sum() / 2


def test_data_as_users_hold_them_give_the_same_draws():
    columns = {"x": [1.0, 2.0, 3.0, 4.0], "y": [2.1, 3.9, 6.2, 8.0]}
    frame = pd.DataFrame({**columns, "name": list("abcd")}, index=[9, 7, 5, 3])
    clean, *others = (
        mj.sample(line, 0, data={"table": table, "n": 3, "label": "heights"}, seed=1).draws
        for table in (
            jax.tree.map(np.array, columns, is_leaf=lambda v: isinstance(v, list)),
            columns,
            frame,
            dict(frame),
        )
    )
    for draws in others:
        assert_same(draws, clean)
    frame.loc[7, "y"] = None
    with pytest.raises(ValueError, match=r"NaN or infinity in data\.table\.y \(1 of 4"):
        mj.sample(line, 0, data={"table": frame, "n": 3, "label": "heights"})


@pytest.mark.parametrize(
    ("log_density", "advice"),
    [
        (lambda x: -np.sum(np.log1p(x**2)), "jax.numpy"),
        (lambda x: -x[0] if x[0] > 0 else x[0], "jnp.where"),
        (lambda x: -(x**2), r"\.sum\(\)"),
        (lambda x: None, "one number"),
        (lambda x: jnp.arange(3.0)[x[0]], "mj.constraints.integer"),
    ],
)
def test_a_density_that_cannot_work_gets_advice(log_density, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        mj.sample(log_density, [0, 0])


def grouped(means, data):
    terms = (data["y"] - means[data["group"]]) ** 2
    return -jnp.where(data["counts"], terms, 0).sum() / 2


def test_an_index_out_of_range_is_refused_unless_it_is_masked():
    data = {"y": [0.0, 5.0, 9.0], "group": pd.Categorical([1, 0, 2]), "counts": [True] * 3}
    with pytest.raises(ValueError, match="length 2 with 2"):
        mj.sample(grouped, [0, 0], data=data)
    fit = mj.sample(grouped, [0, 0], data={**data, "counts": [True, True, False]}, seed=1)
    assert_normal(fit.draws, np.array([5, 0]))
    with pytest.raises(ValueError, match="length 3 with 3"):
        mj.sample(lambda z: jnp.arange(3.0)[z], 0, constraints=mj.constraints.integer(0, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": pd.Series(list("abb"), dtype="category")}, r"column of text.*cat\.codes"),
        ({"y": [0.0, None, 1.0]}, r"NaN or infinity in data\.y"),
    ],
)
def test_text_and_gaps_in_the_data_are_named(change, message):
    data = {"y": [0.0, 5.0, 9.0], "group": [0, 1, 1], "counts": [True] * 3}
    with pytest.raises((TypeError, ValueError), match=message):
        mj.sample(grouped, [0, 0], data={**data, **change})


def test_forgotten_declarations_are_named():
    with pytest.raises(TypeError, match="`data=`"):
        mj.sample(grouped, [0, 0])
    with pytest.raises(ValueError, match=r"mj\.constraints\.integer"):
        mj.sample(lambda n: jnp.where(n == jnp.round(n), -(n**2), -jnp.inf), 3, seed=1)


def test_a_column_of_text_compares_as_it_does_in_pandas():
    frame = pd.DataFrame({"sex": list("FMF"), "y": [1.0, 50.0, 2.0]})
    target = mj.Target(lambda x, data: x * (data.y * (data.sex == "F")).sum(), data=frame)
    assert jax.jit(lambda target: target(1.0))(target) == 3


def test_a_scale_without_its_constraint_is_named_as_the_likely_cause():
    def log_density(p):
        return -((p["effects"] / p["tau"]) ** 2).sum() / 2 - 9 * jnp.log(p["tau"]) - p["tau"]

    with pytest.warns(mj.SamplingWarning, match="does not declare"):
        init = {"tau": 1.0, "effects": np.zeros(9)}
        mj.sample(log_density, init, kernel=mj.RandomWalk(), draws=100, seed=1)
