"""Discrete variables are summed out exactly and drawn again, or else left to Gibbs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import SIGMAS, assert_mean
from scipy import special, stats

import mcmcjax as mj

numpyro = pytest.importorskip("numpyro")
dist, sample, plate = numpyro.distributions, numpyro.sample, numpyro.plate
scan = pytest.importorskip("numpyro.contrib.control_flow").scan

Y = np.array([0.3, 1.9, -0.4, 1.2])
GROUP = np.array([1, 0, 1, 1])
MOVES = np.array([[0.7, 0.2, 0.1], [0.1, 0.5, 0.4], [0.0, 0.3, 0.7]])
MARKED = {"enumerate": "parallel"}
slow = pytest.mark.slow


def mixture(y):
    shift = sample("shift", dist.Normal())
    with plate("row", len(y)):
        z = sample("z", dist.Categorical(np.array([0.2, 0.5, 0.3])), infer=MARKED)
        numpyro.deterministic("double", 2 * z)
        sample("y", dist.Normal((shift + jnp.arange(3))[z]), obs=y)


def vector_mixture(y):
    shift = sample("shift", dist.Normal())
    factors = jnp.array([[[1, 0], [0.5, 1]], [[2, 0], [-1, 1]]])
    z = sample("z", dist.Bernoulli(0.4).expand([2]))
    mean = jax.nn.one_hot(z, 2) @ (shift * jnp.eye(2))
    sample("y", dist.MultivariateNormal(mean, scale_tril=factors[z]), obs=y.reshape(2, 2))


def two_levels(y):
    shift = sample("shift", dist.Normal())
    kind = sample("kind", dist.Bernoulli(0.3).expand([2]))
    z = sample("z", dist.Bernoulli(logits=shift + 2 * kind[GROUP] - 1))
    sample("y", dist.Normal(z + shift), obs=y)


def hidden_markov(y):
    shift = sample("shift", dist.Normal())

    def step(state, value):
        state = sample("z", dist.Categorical(logits=jnp.log(MOVES)[state]), infer=MARKED)
        sample("y", dist.Normal(shift + state), obs=value)
        return state, None

    scan(step, 0, y)


def two_chains(y):
    shift = sample("shift", dist.Normal())
    z = sample("z", dist.Bernoulli(0.4).expand([2, 3]))
    numpyro.factor("pull", shift * (z[:, 1:] == z[:, :-1]))
    sample("y", dist.Normal(z[:, :2] + shift), obs=y.reshape(2, 2))


def by_brute_force(target, params):
    """Every value of the discrete variables, with the density and the pointwise likelihood."""
    names = [name for name in target.init if name not in params]
    options = [
        itertools.product(range(target.constraints[name].count), repeat=target.init[name].size)
        for name in names
    ]
    rows = zip(*itertools.product(*options), strict=True)
    values = {
        name: np.reshape(row, (-1, *target.init[name].shape))
        for name, row in zip(names, rows, strict=True)
    }
    joint = target.log_density
    at = jax.jit(jax.vmap(lambda z: (joint(params | z), joint.terms(params | z)["y"])))
    return values, *jax.device_get(at(values))


def assert_exact(target):
    summed, params = target.marginal(), {"shift": 0.4}
    assert list(summed.init) == ["shift"]
    values, densities, scores = by_brute_force(target, params)
    total = special.logsumexp(densities)
    density, pointwise = jax.jit(lambda p: (summed(p), summed.log_likelihood(p)["y"]))(params)
    assert density == pytest.approx(total, rel=1e-12)
    is_possible = np.isfinite(densities)
    rest = densities[is_possible] - scores[is_possible].T
    if np.isfinite(scores).all():
        np.testing.assert_allclose(pointwise, total - special.logsumexp(rest.T, axis=0), rtol=1e-7)

    # Positions that differ only in their last digits still get independent draws.
    count = 20_000
    drawn = jax.jit(jax.vmap(summed.derive))({"shift": 0.4 + 1e-13 * np.arange(count)})
    matches = np.ones((count, len(densities)), bool)
    for name, options in values.items():
        matches &= (np.asarray(drawn[name])[:, None] == options).reshape(*matches.shape, -1).all(-1)
    expected = count * np.exp(densities - total)
    assert not matches[:, ~is_possible].any() and matches.sum() == count
    assert (np.abs(matches.sum(0) - expected) < SIGMAS * np.sqrt(expected + 1)).all()
    return pointwise


@pytest.mark.parametrize(
    "model",
    [
        mixture,
        hidden_markov,
        *(pytest.param(model, marks=slow) for model in (vector_mixture, two_levels, two_chains)),
    ],
)
def test_sums_draws_and_likelihoods_are_those_of_brute_force(model, x64):
    assert_exact(mj.from_numpyro(model, Y))


@slow
def test_an_occupancy_model_of_pymc_with_impossible_values(x64):
    pm = pytest.importorskip("pymc")
    seen = np.array([[0, 0], [1, 0], [0, 0]])
    with pm.Model():
        chance = pm.math.sigmoid(pm.Normal("shift"))
        present = pm.Bernoulli("z", 0.6, shape=3)
        pm.Bernoulli("y", present[:, None] * chance, observed=seen)
        pointwise = assert_exact(mj.from_pymc())
    p = special.expit(0.4)
    assert pointwise[1, 0] == pytest.approx(np.log(0.6 * (1 - p) * p / (0.6 * (1 - p) + 0.4)))


@slow
def test_a_pymc_mixture_whose_parameters_are_checked(x64):
    pm = pytest.importorskip("pymc")
    with pm.Model():
        shift, kind = pm.Normal("shift"), pm.Bernoulli("kind", 0.3)
        weights = pm.math.constant([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3]])
        z = pm.Categorical("z", weights[kind], shape=4)
        pm.Normal("y", shift + z, pm.math.exp(shift * np.arange(3))[z], observed=Y)
        assert_exact(mj.from_pymc())


@pytest.mark.parametrize(
    "mean",
    [
        pytest.param(lambda z, shift: shift * z.sum(), marks=slow),
        pytest.param(lambda z, shift: z + z[::-1], marks=slow),
        # At the start this picks each row's own label.
        lambda z, shift: z[(jnp.arange(4) + (shift > 3)) % 4],
        pytest.param(lambda z, shift: jax.lax.cond(shift > 3, jnp.sort, abs, z), marks=slow),
    ],
)
def test_labels_that_are_tied_together_are_left_to_gibbs(mean):
    def model(y):
        shift = sample("shift", dist.Normal())
        sample("y", dist.Normal(mean(sample("z", dist.Bernoulli(0.5).expand([4])), shift)), obs=y)

    target = mj.from_numpyro(model, Y)
    assert target.marginal() is target


def test_a_sampled_mixture_has_its_labels():
    fit = mj.sample(mj.from_numpyro(mixture, Y), seed=0)
    assert not isinstance(fit.kernel, mj.Gibbs)
    shifts = np.linspace(-6, 6, 601)
    parts = [0.2, 0.5, 0.3] * stats.norm.pdf(Y[:, None], shifts[:, None, None] + np.arange(3))
    weights = stats.norm.pdf(shifts) * parts.sum(-1).prod(-1)
    assert_mean(fit.draws["shift"], np.average(shifts, weights=weights))
    assert_mean(fit.draws["z"], np.average(parts @ np.arange(3) / parts.sum(-1), 0, weights))
    assert (fit.draws["double"] == 2 * fit.draws["z"]).all()


@slow
def test_a_kernel_that_moves_the_labels_keeps_them():
    kernel = mj.Gibbs({"z": mj.Enumerate(), "shift": mj.HMC()})
    fit = mj.sample(mj.from_numpyro(mixture, Y), kernel=kernel, seed=0)
    assert set(fit.states.position) == {"shift", "z"}
