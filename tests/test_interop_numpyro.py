"""NumPyro models keep their density, names and axes, or are refused with the cause."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, assert_normal, counting_compilations
from interop_checks import assert_integral, blame_at, log_density_at
from scipy import special, stats

import mcmcjax as mj

numpyro = pytest.importorskip("numpyro")
dist, sample = numpyro.distributions, numpyro.sample
scan = pytest.importorskip("numpyro.contrib.control_flow").scan

Y = np.array([0.3, 1.9, -0.4, 1.2])
SHIFT = {"value": 0.0}


@dataclasses.dataclass
class Measurements:
    values: np.ndarray


def location(y, *, centre=0.0):
    mu = sample("mu", dist.Normal(centre + SHIFT["value"], 1))
    with numpyro.plate("unit", len(y)):
        numpyro.deterministic("residual", y - mu)
        sample("y", dist.Normal(mu, 1), obs=y)
    numpyro.factor("constant", 0.5)


def assert_location(fit, y, centre=0.0):
    assert_normal(fit.draws["mu"], (centre + y.sum()) / (len(y) + 1), (len(y) + 1) ** -0.5)


def dependent():
    scale = sample("scale", dist.Gamma(3, 1))
    sample("x", dist.Uniform(0, scale))


def test_a_fit_has_the_posterior_with_its_names_axes_and_likelihood():
    pytest.importorskip("arviz_base")
    target = mj.from_numpyro(location, Y, centre=2.0)
    fit = mj.sample(target, seed=0)
    assert_location(fit, Y, centre=2.0)
    mu = fit.draws["mu"][..., None]
    np.testing.assert_allclose(fit.draws["residual"], Y - mu)
    tree = fit.to_arviz(log_likelihood=target.log_likelihood)
    assert tree["posterior"]["residual"].dims == ("chain", "draw", "unit")
    assert list(tree["log_likelihood"]) == ["y"]
    np.testing.assert_allclose(tree["log_likelihood"]["y"], stats.norm.logpdf(Y, mu))


def test_new_data_compile_nothing_and_are_not_rounded():
    mj.sample(mj.from_numpyro(location, Y, centre=np.zeros(1)), seed=1)
    far = 1e9 + Y  # in float32 these are all one number
    with counting_compilations() as compilations:
        fit = mj.sample(
            mj.from_numpyro(location, far, centre=np.full(1, 1e9)), {"mu": [1e9]}, seed=1
        )
    assert not compilations and not jax.config.jax_enable_x64
    assert_location(fit, far, centre=1e9)


def test_a_changed_global_is_noticed(monkeypatch):
    mj.sample(mj.from_numpyro(location, Y, centre=0.0), seed=2)
    monkeypatch.setitem(SHIFT, "value", 5.0)
    assert_location(mj.sample(mj.from_numpyro(location, Y, centre=0.0), seed=2), Y, centre=5.0)


def test_a_support_that_depends_on_a_parameter():
    fit = mj.sample(mj.from_numpyro(dependent), seed=3)
    assert set(fit.draws) == {"scale", "x"}
    share = fit.draws["x"] / fit.draws["scale"]
    assert_mean(np.stack([fit.draws["scale"], share, share**2], -1), [3, 1 / 2, 1 / 3])


def test_discrete_sites_are_sampled():
    def model(y):
        count = sample("count", dist.Poisson(3))
        sample("kept", dist.Binomial(count, 0.5))
        label = sample("label", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(sample("mu", dist.Normal(label, 1)), 1), obs=y)

    draws = mj.sample(mj.from_numpyro(model, 2.0), seed=4).draws
    assert (draws["kept"] <= draws["count"]).all()
    assert_mean(draws["kept"], 1.5)
    assert_mean(draws["label"], 1 / (1 + np.exp(-0.75)))


def bounded(y):
    sample("a", dist.Uniform(y.min(), y.max()))
    sample("b", dist.TruncatedNormal(0, 1, high=y[:2]))
    sample("c", dist.VonMises(1, 2))
    sample("d", dist.DiscreteUniform(y.argmax(), y.argmax() + 2))


def shaped(_):
    sample("weights", dist.Dirichlet(np.array([2.0, 3, 4])))
    sample("factor", dist.LKJCholesky(3, 2))


def exotic(_):
    sample("effects", dist.ZeroSumNormal(1.0, (3,)))
    sample("correlation", dist.LKJ(2, 2))


def looped(y):
    def step(level, _):
        return sample("level", dist.Uniform(level, 2 * level + 1)), None

    scan(step, sample("first", dist.Exponential(1)), y[:2])


def masked(y):
    with numpyro.plate("unit", 2):
        sample(
            "y", dist.Gamma(2, 1), obs=jnp.array([y[1], np.nan]), obs_mask=np.array([True, False])
        )
    with numpyro.handlers.mask(mask=False):
        sample("ignored", dist.Normal(), obs=y)
    numpyro.factor("undo", -dist.Gamma(2, 1).log_prob(y[1]))


def spherical(_):
    sample("direction", dist.ProjectedNormal(np.array([1.0, -0.5, 0.2])))


@pytest.mark.parametrize("model", [bounded, shaped, exotic, looped, masked, spherical])
def test_the_density_is_normalised(model):
    assert_integral(mj.from_numpyro(model, Y))


def test_a_peak_at_the_ends_of_the_circle_is_one_mode():
    fit = mj.sample(mj.from_numpyro(lambda: sample("angle", dist.VonMises(np.pi, 20))), seed=9)
    angle = fit.draws["angle"]
    assert_mean(np.stack([angle > 0, np.cos(angle)], -1), [0.5, -special.i1(20) / special.i0(20)])
    assert fit.summary().row("angle")["sd"] < 0.3 and not any(
        "jumps" in e for e in fit.tuning.events
    )


def test_bounds_from_the_data_become_constraints():
    target = mj.from_numpyro(bounded, Y)
    assert set(target.init) == set("abcd") and not target.derives
    assert (target.constraints["d"].lower, target.constraints["d"].upper) == (1, 3)


def test_tempering_gives_the_evidence():
    fit = mj.sample(mj.from_numpyro(location, Y), kernel=mj.Tempering(), seed=5)
    exact = 0.5 + stats.multivariate_normal(cov=np.eye(4) + 1).logpdf(Y)
    assert abs(fit.log_evidence - exact) < 5 * fit.tempering.log_evidence_error


@pytest.mark.parametrize(
    ("summarise", "wrap"),
    [
        (lambda y: np.unique(y)[0], np.array),
        (lambda y: y[y > 0].sum(), np.array),
        (lambda y: y.std(), lambda y: pytest.importorskip("pandas").Series(y)),
        (lambda y: len(y + y), list),
        (lambda y: y if type(y) is float else -1.0, lambda y: float(y[0])),
        (lambda y: 3.0 if y is True else -1.0, lambda y: bool(y[0] > 0.5)),
        (lambda y: y[0] if isinstance(y, np.ndarray) else -1.0, np.array),
        (lambda y: (y * y).max(), lambda y: (50 * y).astype(np.uint8)),
        (lambda y: y.mean(), lambda y: np.ma.masked_less(y, 0)),
        (lambda y: np.median(y.values), lambda y: Measurements(y)),
        (lambda y: next(iter(y.values())), lambda y: {"b": y[0], "a": y[1]}),
    ],
)
def test_arguments_behave_as_in_numpyro(summarise, wrap):
    def model(y):
        sample("mu", dist.Normal(summarise(y), 1))

    for y in (wrap(Y), wrap(2 * Y)):
        value = log_density_at(mj.from_numpyro(model, y), {"mu": 0.0})
        assert value == pytest.approx(stats.norm.logpdf(summarise(y)), rel=1e-12)


def test_an_index_out_of_range_raises_as_in_numpy():
    with pytest.raises(IndexError, match="out of bounds"):
        mj.from_numpyro(lambda y: sample("mu", dist.Normal(y[4])), Y)


def test_a_latent_integer_indexes_an_argument_that_is_still_numpy():
    def model(table):
        row = sample("row", dist.DiscreteUniform(0, 3))
        scale = len(np.unique(table)) if isinstance(table, np.ndarray) else 1
        sample("y", dist.Normal((2 * table)[row], scale), obs=table.at[0].set(1.0)[0])

    value = log_density_at(mj.from_numpyro(model, Y), {"row": 1})
    assert value == pytest.approx(np.log(1 / 4) + stats.norm.logpdf(1, 2 * Y[1], 4))


def test_arguments_are_fixed_at_the_import_and_markers_keep_their_identity():
    marker = object()

    def model(first, second, mode):
        first *= 2
        sample("mu", dist.Normal(first[0] + second.values[0] + (mode is marker)))

    first, second = Y.copy(), Measurements(Y.copy())
    target = mj.from_numpyro(model, first, second, marker)
    assert first[0] == Y[0]
    first[0] = second.values[0] = 50.0
    assert log_density_at(target, {"mu": 0.0}) == pytest.approx(stats.norm.logpdf(3 * Y[0] + 1))


def test_importing_new_data_compiles_nothing():
    def model(y):
        sample("y", dist.Normal(sample("a", dist.Uniform(jnp.min(y), jnp.max(y)))), obs=y)

    mj.from_numpyro(model, Y)
    with counting_compilations() as compilations:
        target = mj.from_numpyro(model, 3 * Y)
    assert not compilations and target.constraints["a"].upper == pytest.approx(3 * Y.max())


def test_a_start_comes_from_the_prior_where_zero_is_impossible():
    def model():
        # A fifth of each prior is impossible, so no plain draw of all 60 would do.
        edges = sample("edges", dist.Normal(100, 6).expand([60]))
        sample("y", dist.Uniform(0, edges), obs=95.0)

    assert (mj.from_numpyro(model).init["edges"] > 95).all()

    def thinned():
        sample("seen", dist.Binomial(sample("count", dist.Poisson(20)), 0.6), obs=22)

    assert_mean(mj.sample(mj.from_numpyro(thinned), seed=6).draws["count"], 22 + 20 * 0.4)


def test_a_start_from_the_prior_inside_a_scan():
    def step(level, count):
        level = sample("level", dist.Uniform(level - 50, level + 150))
        rate = sample("rate", dist.Normal(level + 40, 1)) - 20
        return level, sample("count", dist.Poisson(rate), obs=count)

    target = mj.from_numpyro(lambda y: scan(step, 0.0, y), np.array([70, 120]))
    assert np.isfinite(log_density_at(target, target.init))


def regression(x, y=None, weights=None):
    slope = sample("slope", dist.Normal())
    with numpyro.plate("unit", len(x)):
        sample("response", dist.Normal(slope * x, 1 if weights is None else weights), obs=y)


@pytest.mark.parametrize(
    ("x", "y"), [(Y, Y[:, None]), (Y[:, None], Y), (Y[:, None], Y[:, None])], ids=str
)
def test_a_column_against_a_vector_is_refused(x, y):
    with pytest.raises(ValueError, match=r"'response'.*\(4, 4\).*broadcast_to"):
        mj.from_numpyro(regression, x, y)


def test_a_square_that_is_spelled_out_is_accepted():
    target = mj.from_numpyro(regression, Y, np.broadcast_to(Y[:, None], (4, 4)))
    expected = stats.norm.logpdf(1) + stats.norm.logpdf(Y[:, None], Y).sum()
    assert log_density_at(target, {"slope": 1.0}) == pytest.approx(expected)


@pytest.mark.parametrize(
    "model",
    [
        lambda: regression(Y),
        lambda: sample("response", dist.Normal(), {}.get("misspelt")),
        lambda: scan(lambda c, y: (c, sample("response", dist.Normal(), obs=y)), 0, None, 2),
    ],
)
def test_missing_observations_are_announced(model):
    with pytest.warns(UserWarning, match="obs is None for 'response',") as caught:
        assert "response" in mj.from_numpyro(model).init
    assert caught[0].filename == __file__


def test_none_that_hides_no_observation_is_silent():
    with warnings.catch_warnings(action="error"):
        given = mj.from_numpyro(regression, Y, Y, None)
        conditioned = mj.from_numpyro(numpyro.handlers.condition(regression, {"response": Y}), Y)
    assert list(given.init) == list(conditioned.init) == ["slope"]


def test_blame_names_the_site_and_the_data():
    spoiled = np.array([1, np.nan, 2, 3])
    target = mj.from_numpyro(regression, spoiled, Y)
    assert blame_at(target, {"slope": 1.0}) == (
        " The log density of 'response' is NaN (1 of 4 values)."
        " There is NaN or infinity in the data 'x' (1 of 4 values)."
    )

    def kinked():
        x = sample("x", dist.Normal())
        numpyro.factor("root", jnp.where(x > 0, jnp.sqrt(x), 0))

    target = mj.from_numpyro(kinked)
    assert blame_at(target, {"x": -1.0}) == " The log density of 'root' has no finite gradient."
    assert blame_at(target, {"x": 1.0}) == ""


@pytest.mark.filterwarnings("ignore:Out-of-support values")
def test_a_failed_start_names_the_site():
    with pytest.raises(ValueError, match="data 'response'"):
        mj.sample(mj.from_numpyro(regression, Y, np.array([1, np.nan, 2, 3])), seed=7)


def scoped(y):
    with numpyro.handlers.scope(prefix="left"):
        location(y)


def test_scoped_axes_and_likelihood_have_the_names_of_the_draws():
    target = mj.from_numpyro(scoped, Y)
    assert target.axes()["dims"] == {"left/residual": ["left/unit"], "left/y": ["left/unit"]}
    assert list(target.log_likelihood(target.derive(target.init))) == ["left/y"]


def test_scoped_names_reach_arviz():
    pytest.importorskip("arviz_base")
    target = mj.from_numpyro(scoped, Y)
    tree = mj.sample(target, seed=8).to_arviz(log_likelihood=target.log_likelihood)
    assert tree["posterior"]["left.residual"].dims == ("chain", "draw", "left.unit")
    assert tree["log_likelihood"]["left.y"].dims == ("chain", "draw", "left.unit")


def test_starts_are_named_as_in_the_model():
    target = mj.from_numpyro(dependent)
    position = target.unconstrain({"scale": [2.0, 4.0], "x": [1.0, 3.0]})
    np.testing.assert_allclose(position["x_unconstrained__"], [0, np.log(3)])
    assert target.unconstrain({"scale": 2.0})["x_unconstrained__"] == 0


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ({"scale": 1.0, "x": 2.0}, "x must be inside its support"),
        ({"scales": 1.0}, "none of the latent variables"),
        ({"scale": [1.0, 2.0]}, r"scale has shape \(\) in the model"),
    ],
)
def test_a_bad_start_is_refused(init, message):
    with pytest.raises(ValueError, match=message):
        mj.sample(mj.from_numpyro(dependent), init)


def subsampled(carry=None, _=None):
    with numpyro.plate("unit", 10, subsample_size=3):
        sample("x", dist.Normal())
    return carry, None


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsampled, "'unit' subsamples"),
        (lambda: scan(subsampled, 0.0, Y), "subsamples"),
        (lambda: sample("x", dist.Multinomial(5, np.ones(2) / 2)), "fixed total"),
        (lambda: sample("x", dist.Delta(1.0).expand([2])), "Delta"),
        (lambda: sample("depth", dist.Normal(0, -1)), "invalid scale.*depth"),
        (lambda: regression(Y, Y[:3]), r"'response' have shape \(3,\)"),
        (lambda: regression(Y, np.ma.masked_less(Y, 0)), "'response' are a masked array"),
        (lambda: sample("x", dist.Normal(), infer={"event_dims": ["a"]}), "'x' has event_dims"),
        (lambda: sample("x", dist.Normal(), obs=1.0), "no latent"),
    ],
)
def test_what_is_unsupported_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        mj.from_numpyro(model)
