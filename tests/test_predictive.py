"""Predictions from the prior and the posterior, and the groups that ArviZ gets."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, assert_normal, assert_same, standard_normal
from scipy import stats

import mcmcjax as mj
from mcmcjax.api import arviz_tree, each_draw

numpyro = pytest.importorskip("numpyro")
arviz_stats = pytest.importorskip("arviz_stats")
pd = pytest.importorskip("pandas")
dist, sample, plate = numpyro.distributions, numpyro.sample, numpyro.plate
scan = pytest.importorskip("numpyro.contrib.control_flow").scan

GROUP = np.array([0, 1, 0, 1, 1, 0])
Y = np.array([0.3, 1.9, -0.4, 1.2, 2.2, 0.1])
SEEN = np.array([True, True, False, True, False, True])
slow = pytest.mark.slow


def levels(group, y=None, seen=None, groups=2):
    level = sample("level", dist.Normal(0, 2).expand([groups]))
    with plate("row", len(group)):
        mean = numpyro.deterministic("mean", level[group])
        sample("y", dist.Normal(mean, 1), obs=y, obs_mask=seen)


def log_density(level, data):
    return -(level**2).sum() / 8 - ((data["y"] - level[data["group"]]) ** 2).sum() / 2


def replicate(key, level, data):
    return level[data["group"]] + jax.random.normal(key, data["group"].shape)


def exact_loo(group, y):
    """Each row given the others of its group, under the conjugate prior."""
    others = (group[:, None] == group) & ~np.eye(len(y), dtype=bool)
    variance = 1 / (1 / 4 + others.sum(1))
    return stats.norm.logpdf(y, variance * (others @ y), np.sqrt(1 + variance))


def assert_loo(tree, group, y):
    """To five standard errors of plain importance sampling, which smoothing only lowers."""
    ((name, scores),) = tree["log_likelihood"].items()
    np.testing.assert_array_equal(tree["observed_data"][name], y)
    assert scores.dims[2:] == tree["observed_data"][name].dims
    weights = np.exp(-scores.to_numpy())
    error = mj.diagnostics.mcse(weights) / weights.mean((0, 1))
    found = arviz_stats.loo(tree, pointwise=True).elpd_i.to_numpy()
    assert (np.abs(found - exact_loo(group, y)) < 5 * error).all()


@pytest.fixture(scope="module")
def plain():
    return mj.sample(log_density, [0, 0], data={"group": GROUP, "y": Y}, seed=0)


@pytest.fixture(scope="module")
def imported():
    return mj.sample(mj.from_numpyro(levels, GROUP, Y), seed=0)


def test_a_function_at_the_fitted_inputs_and_at_new_ones(plain, monkeypatch):
    drawn = plain.predict(replicate, seed=1)
    assert_normal(drawn - plain.draws[..., GROUP])
    assert len(np.unique(drawn - plain.draws[..., GROUP])) == drawn.size
    new = plain.predict(replicate, data=pd.DataFrame({"group": [1, 1, 0]}))
    assert_normal(new - plain.draws[..., [1, 1, 0]])
    assert_same(plain.predict(lambda key, level, by=2: {"a": by * level}), {"a": 2 * plain.draws})
    monkeypatch.setattr(each_draw, "_MOST_DRAWS_PER_BATCH", 64)
    np.testing.assert_allclose(plain.predict(replicate, seed=1), drawn, rtol=1e-12, atol=1e-12)


def test_an_imported_model_at_the_fitted_inputs_and_at_new_ones(imported):
    level = imported.draws["level"]
    drawn = imported.predict(seed=1)
    assert list(drawn) == ["y"]
    assert_normal(drawn["y"] - level[..., GROUP])
    assert_same(imported.predict(seed=1), drawn)
    assert not np.isin(imported.predict(seed=2)["y"], drawn["y"]).any()
    with warnings.catch_warnings(action="error"):
        new = mj.from_numpyro(levels, np.array([1, 1, 0]))
        assert_normal(imported.predict(target=new, seed=3)["y"] - level[..., [1, 1, 0]])
    assert_same(imported.predict(lambda key, v: v["mean"], target=new), level[..., [1, 1, 0]])


def test_the_prior_has_every_variable():
    drawn = mj.prior_predictive(mj.from_numpyro(levels, GROUP, Y), 4000, seed=0)
    assert {name: value.shape for name, value in drawn.items()} == {
        "level": (1, 4000, 2),
        "mean": (1, 4000, 6),
        "y": (1, 4000, 6),
    }
    assert_normal(drawn["level"], sd=2)
    assert_normal(drawn["y"] - drawn["level"][..., GROUP])


@slow
def test_counts_without_a_plate_take_the_shape_of_their_data():
    def model(counts):
        sample("counts", dist.Poisson(sample("rate", dist.Gamma(6, 2))), obs=counts)
        numpyro.factor("penalty", 0.0)

    with pytest.warns(UserWarning, match="ignore the factor 'penalty'"):
        counts = mj.prior_predictive(mj.from_numpyro(model, GROUP), 4000, seed=0)["counts"]
    assert_mean(counts, 3)
    assert_mean((counts[..., 0] - 3) * (counts[..., 1] - 3), 6 / 4)


def test_arviz_gets_every_group(imported):
    assert_loo(tree := imported.to_arviz(), GROUP, Y)
    assert list(tree["constant_data"]) == ["group"]
    tree = imported.to_arviz(
        log_likelihood=False,
        posterior_predictive=imported.predict(),
        prior=mj.prior_predictive(imported.target, 4000),
        predictions={"y": imported.draws["mean"][..., :2]},
        coords={"row": list("abcdef")},
    )
    assert "log_likelihood" not in tree and set(tree["prior"]) == {"level", "mean"}
    for group in "posterior_predictive", "prior_predictive", "predictions":
        assert tree[group]["y"].dims == ("chain", "draw", "row")


def test_a_likelihood_too_large_for_memory_is_left_out_or_refused(imported, monkeypatch):
    monkeypatch.setattr(arviz_tree, "host_memory", lambda: 1000)
    monkeypatch.setattr(each_draw, "host_memory", lambda: 1000)
    with pytest.warns(UserWarning, match="left out"):
        assert "log_likelihood" not in imported.to_arviz()
    with pytest.raises(ValueError, match="GB"):
        imported.predict()


def test_loo_counts_only_what_was_observed():
    fit = mj.sample(mj.from_numpyro(levels, GROUP, np.where(SEEN, Y, np.nan), SEEN), seed=0)
    tree = fit.to_arviz(posterior_predictive=fit.predict(), coords={"row": list("abcdef")})
    assert_loo(tree, GROUP[SEEN], Y[SEEN])
    assert list(tree["posterior_predictive"]) == ["y_observed"]
    labels = tree["posterior_predictive"]["y_observed"]["y_observed_entry"]
    assert labels.to_numpy().tolist() == list("abdf")
    new = fit.predict(target=mj.from_numpyro(levels, 1 - GROUP), seed=0)
    assert_normal(new["y"] - fit.draws["level"][..., 1 - GROUP])


@slow
def test_a_series_goes_on_from_its_fitted_steps():
    def walk(steps, y=None):
        def step(level, value):
            level = sample("level", dist.Normal(level, 1))
            sample("y", dist.Normal(level, 1), obs=value)
            return level, None

        scan(step, 0.0, y, length=steps)

    fit = mj.sample(mj.from_numpyro(walk, 6, Y), seed=0)
    level = fit.draws["level"]
    assert_normal(fit.predict(seed=1)["y"] - level)
    ahead = fit.predict(target=mj.from_numpyro(walk, 9), seed=1)["y"]
    assert_normal(ahead[..., :6] - level)
    assert_normal(ahead[..., 6:] - level[..., -1:], sd=np.sqrt([2, 3, 4]))


@slow
def test_vectors_of_counts_with_arguments_of_every_kind():
    def model(table, total, counts=None):
        shares = sample("shares", dist.Dirichlet(np.ones(3)))
        with plate("day", len(table)):
            sample("counts", dist.Multinomial(total, shares), obs=counts)
        if counts is not None:
            numpyro.deterministic("excess", counts - total * shares)

    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=2), "town": ["Ely", "Ayr"]})
    wrapped = numpyro.handlers.scale(model, 1.0)
    fit = mj.sample(mj.from_numpyro(wrapped, table, 5, np.array([[1, 4, 0], [2, 2, 1]])), seed=0)
    tree = fit.to_arviz()
    assert set(tree["constant_data"]) == {"table.day", "table.town", "total"}
    assert tree["constant_data"]["table.day"].dtype.kind == "M"
    assert tree["log_likelihood"]["counts"].dims == ("chain", "draw", "day")
    new = mj.from_numpyro(model, table[:1], 8)
    assert_mean(fit.predict(target=new, seed=0)["counts"], 8 * np.array([4, 7, 2]) / 13)
    with pytest.raises(ValueError, match="fixed total"):
        mj.sample(new)


@slow
def test_new_rows_get_new_labels():
    def model(y):
        chance = sample("chance", dist.Beta(2, 2))
        sample("y", dist.Normal(2 * sample("z", dist.Bernoulli(chance).expand([6])), 0.3), obs=y)

    fit = mj.sample(mj.from_numpyro(model, Y), seed=0)
    assert_normal(fit.predict(seed=1)["y"] - 2 * fit.draws["z"], sd=0.3)
    new = fit.predict(target=mj.from_numpyro(model, None), seed=1)["y"]
    assert_mean(new - 2 * fit.draws["chance"][..., None], 0)


@slow
@pytest.mark.filterwarnings("ignore:Data in .* contains missing values")
def test_pymc_with_dates_missing_values_and_new_inputs():
    pm = pytest.importorskip("pymc")
    days = pd.date_range("2024-03-29", periods=6, tz="Europe/Paris")

    def build(y):
        with pm.Model(coords={"day": days}) as model:
            level = pm.Normal("level", 0, 2, shape=2)
            pm.Normal("y", level[pm.Data("group", GROUP, dims="day")], 1, observed=y, dims="day")
        return model

    fit = mj.sample(mj.from_pymc(model := build(Y)), seed=0)
    level, tree = fit.draws["level"], fit.to_arviz()
    assert_loo(tree, GROUP, Y)
    assert tree["constant_data"]["group"].indexes["day"].equals(days)
    assert_normal(fit.predict(seed=1)["y"] - level[..., GROUP])
    assert_same(fit.predict(seed=1), fit.predict(seed=1))
    prior = mj.prior_predictive(fit.target, 4000, seed=0)
    assert_normal(prior["y"] - prior["level"][..., GROUP])

    pm.set_data({"group": [1, 1, 0]}, coords={"day": days[:3]}, model=model)
    new = mj.from_pymc(model)
    assert_normal(fit.predict(target=new, seed=1)["y"] - level[..., [1, 1, 0]])
    with pytest.raises(ValueError, match=r"'y' have shape \(6,\).*fit.predict"):
        mj.sample(new)
    pm.set_data({"group": [2]}, coords={"day": days[:1]}, model=model)
    with pytest.raises(ValueError, match=r"[Ii]ndex"):
        fit.predict(target=mj.from_pymc(model))

    fit = mj.sample(mj.from_pymc(build(np.where(SEEN, Y, np.nan))), seed=0)
    assert_loo(fit.to_arviz(posterior_predictive=fit.predict()), GROUP[SEEN], Y[SEEN])


@slow
@pytest.mark.filterwarnings("ignore:.*experimental")
def test_pymc_with_named_dimensions():
    pm, pmd = pytest.importorskip("pymc"), pytest.importorskip("pymc.dims")
    with pm.Model(coords={"row": range(6)}):
        mean = pmd.Normal("slope") * pmd.Data("x", 1.0 * GROUP, dims="row")
        pmd.Normal("y", mean, 1, observed=pmd.Data("values", Y, dims="row"))
        fit = mj.sample(mj.from_pymc(), seed=0)
    tree = fit.to_arviz()
    assert_same((tree["observed_data"]["y"].data, tree["constant_data"]["x"].data), (Y, GROUP))
    assert_normal(fit.predict(seed=0)["y"] - fit.draws["slope"][..., None] * GROUP)


def other(y):
    sample("y", dist.Normal(sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))), y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plain, _: plain.predict(), "no imported model"),
        (lambda plain, _: plain.predict("y"), "must be a function"),
        (lambda plain, _: plain.predict(lambda level: level), r"must take \(key, params, data\)"),
        (lambda plain, _: plain.predict(replicate, data={"group": [2]}), "length 2 with 2"),
        (lambda plain, _: plain.predict(lambda key, level: np.exp(level)), "jax.numpy"),
        (lambda plain, _: mj.prior_predictive(plain.target), "from_numpyro"),
        (lambda _, fit: mj.prior_predictive(fit.target, draws=0), "draws"),
        (lambda _, fit: mj.prior_predictive(mj.from_numpyro(other, Y)), "'mu' cannot be drawn"),
        (lambda _, fit: fit.predict(data={"group": GROUP}), "target="),
        (lambda _, fit: fit.predict(fit.target), "target="),
        (lambda _, fit: fit.predict(target=levels), "from_numpyro"),
        (lambda _, fit: fit.predict(target=mj.from_numpyro(other, Y)), "another model"),
        (lambda _, fit: fit.predict(target=mj.from_numpyro(levels, GROUP + 1)), "length 2 with 2"),
        (lambda _, fit: fit.predict(target=mj.from_numpyro(levels, GROUP, groups=3)), r"\(3,\)"),
        (lambda _, fit: fit.to_arviz(posterior_predictive={"y": Y}), r"\(chain, draw\)"),
        (lambda _, f: f.to_arviz(posterior_predictive={"y": f.draws["level"]}), "predictions="),
    ],
)
def test_a_wrong_call_is_named(call, message, plain, imported):
    with pytest.raises((TypeError, ValueError), match=message):
        call(plain, imported)


@slow
def test_observed_quantities_are_not_taken_for_the_variables():
    target = mj.from_numpyro(levels, GROUP, Y)
    fit = mj.sample(target, observe=lambda v: {"level": jnp.exp(v["level"] / 4)}, seed=0)
    assert "log_likelihood" not in fit.to_arviz()
    with pytest.raises(ValueError, match="observe="):
        fit.predict()


def test_noise_that_does_not_come_from_the_key_is_refused():
    fit, rng = mj.sample(standard_normal, np.zeros(2), seed=1), np.random.default_rng(0)
    for size in None, 2, (500, 2):
        with pytest.raises(ValueError, match="from the key"):
            fit.predict(lambda key, x, size=size: x + rng.normal(size=size))
    with pytest.raises(TypeError, match="from_numpyro"):
        fit.predict(lambda key, x: sample("y", dist.Normal(x)))
    with pytest.raises(ValueError, match="coords names 'rows'"):
        fit.to_arviz(coords={"rows": [1, 2]})
    with pytest.raises(ValueError, match=r"x\[0\] to x\[1\]"):
        fit.summary("x[2]")


def test_new_groups_must_keep_the_fitted_codes():
    def model(frame):
        levels(frame.group.cat.codes.to_numpy(), frame.y.to_numpy())

    def density(level, frame):
        return log_density(level, {"y": frame.y, "group": frame.group.cat.codes})

    def level_of(key, level, data):
        return level[data.group.cat.codes]

    frame = pd.DataFrame({"group": pd.Categorical(np.array(["a", "b"])[GROUP]), "y": Y})
    new = pd.DataFrame({"group": pd.Categorical(["b"]), "y": 0.0})
    imported = mj.sample(mj.from_numpyro(model, frame), seed=1)
    with pytest.raises(ValueError, match="group has the categories b, but had a, b"):
        imported.predict(target=mj.from_numpyro(model, new))
    fit = mj.sample(density, np.zeros(2), data=frame, seed=1)
    with pytest.raises(ValueError, match="set_categories"):
        fit.predict(level_of, data=new)
    new["group"] = new.group.cat.set_categories(frame.group.cat.categories)
    np.testing.assert_array_equal(fit.predict(level_of, data=new), fit.draws[..., 1:])


@slow
def test_new_groups_must_keep_the_fitted_labels():
    pm = pytest.importorskip("pymc")

    def model(sites):
        with pm.Model(coords={"site": sites}):
            pm.Normal("y", pm.Normal("level", dims="site")[GROUP], observed=Y)
            return mj.from_pymc()

    with pytest.raises(ValueError, match="labels a, b in the fit, but b, a"):
        mj.sample(model(["a", "b"]), seed=1).predict(target=model(["b", "a"]))


def test_a_column_of_new_inputs_is_refused_where_the_fit_had_a_vector(imported):
    for column in GROUP[:, None], pd.DataFrame({"group": GROUP}):
        new = mj.from_numpyro(lambda group: levels(np.asarray(group)), column)
        with pytest.raises(ValueError, match=r"'group' is a column of shape \(6, 1\)"):
            imported.predict(target=new)
