"""The learned map: hierarchical models as written are right, down to their scales' lower tails."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, assert_normal, assert_same, standard_normal
from jax.scipy.stats import norm
from jax.scipy.stats import t as student
from scipy import stats

import mcmcjax as mj
from mcmcjax.adaptation import field
from mcmcjax.adaptation.scales import find_scales
from mcmcjax.adaptation.training import Points
from mcmcjax.adaptation.triangular import Learned, Need, learn
from mcmcjax.adaptation.window import Phase
from mcmcjax.api.reparameterization import Searches
from mcmcjax.core.preconditioner import Diagonal
from mcmcjax.engine.schedule import Schedule
from mcmcjax.kernels.reparameterized import Reparameterized

POSITIVE = {"s": mj.constraints.positive}
LOG_SCALES = np.linspace(-14, 3, 3000)


def funnel(x):
    return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()


def gradients(fit):
    return fit.cost.warmup_gradients + fit.cost.sampling_gradients


def assert_scale(draws, y, covariance):
    """The scale has a half-normal prior, and y is normal with a covariance that it sets."""
    scales = np.exp(LOG_SCALES)
    log_density = [stats.multivariate_normal.logpdf(y, cov=covariance(s)) for s in scales]
    log_density = log_density - scales**2 / 2 + LOG_SCALES
    cdf = np.cumsum(np.exp(log_density - log_density.max()))
    for level in 0.01, 0.05, 0.5, 0.95:
        assert_mean(draws < np.interp(level, cdf / cdf[-1], scales), level)


def centred(p, data):
    effects = norm.logpdf(p["theta"], p["mu"], p["s"]).sum()
    return effects + one_way(p, p["theta"], data)


def non_centred(p, data):
    return norm.logpdf(p["theta"]).sum() + one_way(p, p["mu"] + p["s"] * p["theta"], data)


def one_way(p, theta, data):
    prior = norm.logpdf(p["s"]) + norm.logpdf(p["mu"], 0, 5)
    return prior + norm.logpdf(data["y"], theta, data["error"]).sum()


@pytest.mark.parametrize(("form", "error"), [(centred, 3.0), (centred, 1.0), (non_centred, 0.1)])
def test_groups_that_the_data_inform_unequally(form, error):
    rng = np.random.default_rng(0)
    errors = error * np.exp(rng.normal(size=20))
    data = {"y": rng.normal(2, np.hypot(0.5, errors)), "error": errors}
    init = {"mu": 0, "s": 1, "theta": np.zeros(20)}
    fit = mj.sample(form, init, data=data, constraints=POSITIVE, ess=5000, seed=1)
    assert_scale(fit.draws["s"], data["y"], lambda s: np.diag(s**2 + errors**2) + 25)
    assert "entries of" in (events := " ".join(fit.tuning.events)) and "theta by s" in events
    assert gradients(fit) < 150_000
    last = jax.tree.map(lambda v: v[0, -1], fit.draws)
    assert fit.stats["lp"][0, -1] == pytest.approx(
        float(form(last, data)) + np.log(last["s"]), 1e-4
    )


def test_a_neck_that_the_first_draws_do_not_show_is_mapped():
    errors = np.full(20, 0.6)
    data = {"y": 0.85 * stats.norm.ppf((np.arange(20) + 0.5) / 20), "error": errors}
    init = {"mu": 0, "s": 1, "theta": np.zeros(20)}
    fits = [mj.sample(centred, init, data=data, constraints=POSITIVE, seed=s) for s in range(12)]
    assert all(isinstance(fit.kernel, Reparameterized) for fit in fits)
    draws = np.concatenate([fit.draws["s"][:, :150] for fit in fits])
    assert_scale(draws, data["y"], lambda s: np.diag(s**2 + errors**2) + 25)


def test_a_random_walk_in_its_centred_form():
    y, times = np.random.default_rng(0).normal(size=30), np.arange(30)
    init, walk = {"s": 1, "x": 0 * y}, np.minimum.outer(times, times)
    fits = [mj.sample(local_level, init, data=y, constraints=POSITIVE, seed=s) for s in range(1, 9)]
    draws = np.concatenate([fit.draws["s"][:, :150] for fit in fits])
    assert_scale(draws, y, lambda s: 4 + s**2 * walk + np.eye(30))
    assert max(map(gradients, fits)) < 150_000


def test_a_scale_for_each_coordinate_under_a_shared_one():
    def log_density(x):
        shared, own, effects = x[0], x[1:9], x[9:]
        scales = norm.logpdf(shared) + norm.logpdf(own, 0, 1.5).sum()
        return scales + norm.logpdf(effects, 0, jnp.exp(shared + own)).sum()

    fit = mj.sample(log_density, np.zeros(17), seed=1)
    assert_normal(fit.draws[..., :9], 0, [1, *[1.5] * 8])
    assert gradients(fit) < 150_000


def test_effects_with_heavy_tails():
    def log_density(x):
        effects = student.logpdf(x[2:], 5, x[1], jnp.exp(x[0])).sum()
        return norm.logpdf(x[0], 0, 1.5) + norm.logpdf(x[1]) + effects

    fit = mj.sample(log_density, np.zeros(14), seed=1)
    assert_normal(fit.draws[..., :2], 0, [1.5, 1])
    assert isinstance(fit.kernel, Reparameterized)


def test_a_named_kernel_keeps_its_settings_and_can_run_on():
    fit = mj.sample(funnel, np.zeros(6), kernel=mj.MALA(), seed=1)
    assert_normal(fit.draws[..., 0], 0, 3)
    assert isinstance(fit.kernel.kernel, mj.MALA)
    kernel = fit.kernel.replace(step_size=fit.kernel.step_size / 2)
    _, draws, _ = mj.run(jax.random.key(0), kernel, funnel, fit.states, 2000)
    assert_normal(draws[..., 0], 0, 3)


def test_the_pure_warm_up_learns_it_in_float32():
    keys = jax.random.split(jax.random.key(0), 3)
    starts = jax.random.uniform(keys[0], (32, 6), minval=-2, maxval=2)
    kernel, states = mj.warmup(keys[1], None, funnel, starts, 200)
    _, draws, _ = mj.run(keys[2], kernel, funnel, states, 300)
    assert mj.diagnostics.converged(draws)
    assert_normal(draws[..., 0], 0, 3)


@pytest.mark.slow
def test_many_short_chains_in_float32():
    fit = mj.sample(funnel, np.zeros(6), chains=2048, dtype="float32", seed=1)
    assert isinstance(fit.kernel, Reparameterized)
    assert_normal(fit.draws[..., 0], 0, 3)


def test_no_map_unless_it_is_wanted_and_of_use():
    assert not mj.sample(standard_normal, np.zeros(5), seed=1).tuning.events
    with pytest.warns(mj.SamplingWarning):
        fit = mj.sample(
            funnel, np.zeros(11), kernel=mj.MALA(), draws=50, reparameterize=False, seed=1
        )
    assert type(fit.kernel) is mj.MALA
    with pytest.raises(TypeError, match="True or False"):
        mj.sample(funnel, np.zeros(3), reparameterize="no")


def test_a_run_resumes_with_its_map(tmp_path):
    whole = mj.sample(funnel, np.zeros(6), seed=1)
    for stops in range(200):  # noqa: B007
        try:
            fit = mj.sample(funnel, np.zeros(6), seed=1, store=tmp_path / "run", max_seconds=1e-9)
            break
        except mj.SamplingError:
            continue
    assert stops > 5 and "learned a map" in whole.tuning.events[0]
    assert_same((fit.draws, fit.tuning.events), (whole.draws, whole.tuning.events))


@pytest.mark.parametrize("dimension", [8, 600])
def test_a_map_from_draws_that_missed_the_neck_holds_there(dimension, x64):
    rng = np.random.default_rng(0)
    v = rng.uniform(0, 4, (512, 1))
    x = np.hstack([v, np.exp(v / 2) * rng.normal(size=(512, dimension - 1))])
    slopes = jax.jit(jax.vmap(jax.grad(funnel)))
    nothing_known = Learned(Diagonal(np.ones(dimension)), []), np.zeros(dimension, bool)
    with np.errstate(all="ignore"):
        transform, _ = learn(
            lambda x: np.asarray(slopes(x)), x, None, *nothing_known, Need.SUSPECTED, rng
        )
    deep = np.hstack([v - 12, np.exp(v / 2 - 6) * rng.normal(size=(512, dimension - 1))])
    z = transform.inverse(deep)
    assert z[:, 1:].std() == pytest.approx(1, abs=5 / (2 * z[:, 1:].size) ** 0.5)
    np.testing.assert_allclose(transform.forward(z), deep, atol=1e-9)
    volumes = [np.linalg.slogdet(jax.jacobian(transform.forward)(each))[1] for each in z[:2]]
    assert transform.log_jacobian(z[:2]) == pytest.approx(volumes)


def local_level(p, y):
    steps = norm.logpdf(p["x"][0], 0, 2) + norm.logpdf(jnp.diff(p["x"]), 0, p["s"]).sum()
    return norm.logpdf(p["s"]) + steps + norm.logpdf(y, p["x"]).sum()


@pytest.mark.slow
def test_a_long_random_walk_is_whitened_given_its_scale_and_stored(tmp_path):
    rng, size = np.random.default_rng(0), 600
    y = np.cumsum(0.3 * rng.normal(size=size)) + rng.normal(size=size)
    call = functools.partial(
        mj.sample, local_level, {"s": 1, "x": 0 * y}, data=y, constraints=POSITIVE, seed=1
    )
    fit = call(store=tmp_path / "run")
    assert "whitens 600 entries of x given s" in " ".join(fit.tuning.events)
    assert gradients(fit) < 100_000
    found = mj.evidence(fit, seed=0)

    def log_likelihood(s):
        mean, variance, total = 0.0, 4.0, 0.0
        for value in y:
            total += stats.norm.logpdf(value, mean, np.sqrt(variance + 1))
            gain = variance / (variance + 1)
            mean, variance = mean + gain * (value - mean), gain + s**2
        return total

    scales = np.linspace(0.05, 1, 2000)
    log_density = log_likelihood(scales) - scales**2 / 2
    cdf = np.cumsum(np.exp(log_density - log_density.max()))
    for level in 0.01, 0.05, 0.5, 0.95:
        assert_mean(fit.draws["s"] < np.interp(level, cdf / cdf[-1], scales), level)
    exact = np.log(np.trapezoid(stats.norm.pdf(0) * np.exp(log_density + 1000), scales)) - 1000
    assert found.log_evidence == pytest.approx(exact, abs=5 * found.error)
    assert_same(*(jax.tree.leaves(each.kernel) for each in (call(store=tmp_path / "run"), fit)))


def test_the_map_of_a_spatial_field_with_a_soft_sum_to_zero(x64):
    """The field is normal given its log scale, so the exact draws come from its precision."""
    side, rng = 20, np.random.default_rng(0)
    differences = np.diff(np.eye(side), axis=0)
    links = np.vstack([np.kron(differences, np.eye(side)), np.kron(np.eye(side), differences)])
    precision = links.T @ links + 1.0

    def log_density(x):
        u = x[1:] * jnp.exp(-x[0])
        return norm.logpdf(x[0], 0, 0.1) - u @ precision @ u / 2 - u.size * x[0]

    log_scale = rng.normal(0, 0.1, (256, 1))
    fields = rng.multivariate_normal(np.zeros(side**2), np.linalg.inv(precision), 256)
    x = np.hstack([log_scale, np.exp(log_scale) * fields])
    slopes = functools.partial(in_batches, jax.jit(jax.vmap(jax.grad(log_density))))
    draws = Points.at(slopes, x, np.arange(256) >= 128)
    with np.errstate(all="ignore"):
        found = field.fit(slopes, draws, np.arange(len(x.T)) == 0, Diagonal(x.std(0)), rng)
    assert len(found.root.levels) > 1
    z = found.inverse(x)
    np.testing.assert_allclose(found.forward(z), x, atol=1e-9)
    jacobians = [
        (found.forward(each + 1e-6 * np.eye(len(each))) - found.forward(each)).T / 1e-6
        for each in z[:2]
    ]
    volumes = np.linalg.slogdet(jacobians)[1]
    assert found.log_jacobian(z[:2]) == pytest.approx(volumes, abs=1e-3)
    for each, jacobian in zip(log_scale, jacobians, strict=False):
        root = np.asarray(jacobian)[1:, 1:] / np.exp(each)
        values = np.linalg.eigvalsh(root.T @ precision @ root)
        assert values[0] > 0.5 and values[-1] < 3


def in_batches(function, x):
    """With one shape, so that it compiles once."""
    padded = np.resize(x, (-(-len(x) // 64), 64, x.shape[1]))
    return np.concatenate([function(batch) for batch in padded])[: len(x)]


def test_no_field_map_where_trajectories_are_short_anyway():
    def log_density(p):
        effects = p["mean"] + p["effects"]
        return standard_normal(p["effects"]) + norm.logpdf(p["mean"]) + standard_normal(effects)

    fit = mj.sample(log_density, {"mean": 0.0, "effects": np.zeros(300)}, seed=1)
    assert_normal(fit.draws["mean"], 0, (1 + 300 / 2) ** -0.5)
    assert not isinstance(fit.kernel, Reparameterized)


def test_an_effect_that_lies_at_its_mean_still_joins_its_group(x64):
    rng = np.random.default_rng(0)
    x = np.hstack([v := rng.normal(size=(128, 1)), np.exp(v / 2) * rng.normal(size=(128, 9))])
    x[:, 3] *= 1e-9
    slopes = jax.jit(jax.vmap(jax.grad(funnel)))
    draws = Points(x, np.asarray(slopes(x)), np.arange(128) > 63)
    with np.errstate(all="ignore"):
        (scale,) = find_scales(lambda x: np.asarray(slopes(x)), draws, 0.0)
    assert (scale.scale, scale.members.tolist()) == (0, list(range(1, 10)))


def test_a_long_burn_in_replaces_its_map_and_the_new_one_is_still_refitted():
    start = Schedule.of(None)
    burning_in = start._replace(elapsed=np.int32(90)), start._replace(elapsed=np.int32(108))
    tuning = start._replace(phase=np.int32(Phase.TUNE))
    assert Searches(maps=1, failures=0).is_due(*burning_in, 4.0)
    replaced = Searches(maps=2, failures=0).as_if_first()
    assert replaced.failures == 1
    assert replaced.is_due(tuning, tuning._replace(tuned=np.int32(2)), 4.0)
