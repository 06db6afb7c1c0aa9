"""The user's proposals, discrete states and Gibbs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, assert_normal, raises_problem, standard_normal
from jax.scipy.stats import norm
from scipy import stats

import mcmcjax as mj
from mcmcjax.constraints import integer, ordered, positive, simplex
from mcmcjax.testing import check_invariance

Y = np.random.default_rng(0).normal(1.5, 2, 40)


def test_two_states_count_their_rejections():
    kernel = mj.MetropolisHastings(lambda key, up: ~up)
    fit = mj.sample(lambda up: -2.0 * up, False, kernel=kernel, seed=1)
    assert fit.draws.dtype == bool
    assert_mean(fit.draws, 1 / (1 + np.e**2))


@pytest.mark.parametrize("beta", [0.5, 2.0])
def test_a_ring_with_two_wells(beta):
    energy = np.array([0.0, 1.5, 2.0, 0.3, 1.8, 2.2, 1.0])
    kernel = mj.MetropolisHastings(ring_move)
    fit = mj.sample(ring, 0, data=beta * energy, constraints=integer(0, 6), kernel=kernel, seed=1)
    weights = np.exp(-beta * energy)
    assert_mean(fit.draws[..., None] == np.arange(7), weights / weights.sum())


def ring(state, energy):
    return -energy[state]


def ring_move(key, state):
    return (state + jax.random.rademacher(key, ())) % 7


def test_a_normal_mean_and_the_acceptance_of_its_walk():
    def log_density(mu):
        return norm.logpdf(mu, 0, 5) + norm.logpdf(Y, mu, 2).sum()

    kernel = mj.MetropolisHastings(lambda key, mu: mu + 0.35 * jax.random.normal(key))
    fit = mj.sample(log_density, 0, kernel=kernel, seed=1)
    precision = 40 / 4 + 1 / 25
    assert_normal(fit.draws, Y.sum() / 4 / precision, precision**-0.5)
    assert_mean(fit.stats["acceptance_rate"], 2 / np.pi * np.arctan(2 / 0.35 / precision**0.5))


def normal_gamma(p, y):
    """mu ~ N(0, 1/tau) and tau ~ Gamma(2, 1)."""
    squares = ((y - p["mu"]) ** 2).sum() + p["mu"] ** 2
    return (1 + (len(y) + 1) / 2) * jnp.log(p["tau"]) - p["tau"] * (1 + squares / 2)


def draw_mu(key, p, y):
    return y.sum() / (len(y) + 1) + jax.random.normal(key) / jnp.sqrt((len(y) + 1) * p["tau"])


def draw_tau(key, p, y):
    squares = ((y - p["mu"]) ** 2).sum() + p["mu"] ** 2
    return jax.random.gamma(key, 2 + (len(y) + 1) / 2) / (1 + squares / 2)


def scale_move(key, tau):
    return tau * jnp.exp(0.5 * jax.random.normal(key))


SHAPE, RATE = 2 + 20, 1 + (Y @ Y - Y.sum() ** 2 / 41) / 2
NORMAL_GAMMA = mj.Target(normal_gamma, data=Y, constraints={"tau": positive})
CONDITIONALS = {"mu": mj.Conditional(draw_mu), "tau": mj.Conditional(draw_tau)}
SCALE = mj.MetropolisHastings(scale_move, lambda y, x: -jnp.log(y))


def exact_normal_gamma(count=4000):
    rng = np.random.default_rng(1)
    tau = rng.gamma(SHAPE, 1 / RATE, count)
    return {"mu": rng.normal(Y.sum() / 41, (41 * tau) ** -0.5), "tau": tau}


@pytest.mark.parametrize(
    "kernel",
    [
        mj.Gibbs(CONDITIONALS),
        mj.Gibbs({"mu": mj.HMC(), "tau": SCALE, ("mu", "tau"): mj.RandomWalk()}, order="random"),
    ],
    ids=["conditionals", "overlapping"],
)
def test_normal_gamma(kernel):
    draws = mj.sample(NORMAL_GAMMA, {"mu": 0, "tau": 1}, kernel=kernel, seed=1).draws
    assert_mean(draws["tau"], SHAPE / RATE)
    assert_normal((draws["mu"] - Y.sum() / 41) * np.sqrt(41 * draws["tau"]))


def test_gibbs_is_invariant_and_a_wrong_conditional_is_caught():
    kernel = mj.Gibbs({"tau": SCALE, "mu": mj.MALA(step_size=0.4)})
    check_invariance(kernel, NORMAL_GAMMA, draws=exact_normal_gamma(), steps=20)
    wrong = mj.Gibbs({"tau": SCALE, "mu": mj.Conditional(lambda *a: 1.05 * draw_mu(*a))})
    with pytest.raises(AssertionError, match="of mu"):
        check_invariance(wrong, NORMAL_GAMMA, draws=exact_normal_gamma(), steps=20)


def test_each_block_is_tuned_apart():
    def log_density(p):
        return standard_normal(p["a"] * 1e3) + standard_normal(p["b"]["c"] / 50)

    kernel = mj.Gibbs({"a": mj.RandomWalk(), "b": mj.MALA()})
    fit = mj.sample(log_density, {"a": 0, "b": {"c": [0, 0, 0]}}, kernel=kernel, seed=1)
    assert_normal(fit.draws["a"], sd=1e-3)
    assert_normal(fit.draws["b"]["c"], sd=50)
    assert fit.stats["acceptance_rate.a"].mean() < 0.5 < fit.stats["acceptance_rate.b"].mean()
    assert np.asarray(fit.kernel["b"].covariance)[0, 0] == pytest.approx(2500, rel=0.01)


def test_a_proposal_on_a_simplex():
    alpha = np.array([2.0, 3.0, 5.0])
    kernel = mj.Independence(
        lambda key: jax.random.dirichlet(key, alpha / 2), lambda x: (alpha / 2 - 1) * jnp.log(x)
    )
    target = mj.Target(lambda x: ((alpha - 1) * jnp.log(x)).sum(), constraints=simplex)
    check_invariance(
        kernel, target, draws=np.random.default_rng(0).dirichlet(alpha, 2000), steps=10
    )


def test_the_fitted_independence_sampler_finds_a_far_target():
    target = mj.targets.CorrelatedGaussian(3, smallest=0.1, largest=10)
    fit = mj.sample(lambda x: target(x - 30), np.zeros(3), kernel=mj.Independence(), seed=1)
    assert_mean((fit.draws - 30) ** 2, target.variance)
    assert fit.stats["acceptance_rate"].mean() > 0.5


def test_enumeration_whole_swept_and_unbounded():
    coupling = np.random.default_rng(0).normal(0, 0.5, (6, 6))

    def log_density(p):
        z = p["swept"] - 1.0
        poisson = p["count"] * jnp.log(1000.0) - jax.scipy.special.gammaln(p["count"] + 1.0)
        return z @ coupling @ z + poisson + 3.0 * (p["pair"][0] == p["pair"][1])

    init = {"swept": np.zeros(6), "count": 0, "pair": [True, False], "certain": 4}
    constraints = {"swept": integer(0, 2), "count": integer(0), "certain": integer(4, 4)}
    draws = mj.sample(log_density, init, constraints=constraints, seed=1).draws
    states = np.array(list(itertools.product([-1, 0, 1], repeat=6)))
    weights = np.exp(np.einsum("ni,ij,nj->n", states, coupling, states))
    products = (draws["swept"] - 1) * (draws["swept"][..., :1] - 1)
    assert_mean(products, weights @ (states * states[:, :1]) / weights.sum())
    assert_normal(draws["count"], 1000, 1000**0.5)
    assert_mean(draws["pair"][..., 0] == draws["pair"][..., 1], 1 / (1 + np.exp(-3)))
    assert draws["count"].dtype.kind == "i"


def ising_energy(up):
    spins = 2.0 * up - 1
    return -(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1))).sum()


def exact_ising_energy(beta, size):
    """−d log Z/dβ on a torus, from the partition function of Kaufman (1949)."""

    def log_z(beta):
        cosines = np.cos(np.pi * np.arange(2 * size) / size)
        gamma = np.arccosh(np.cosh(2 * beta) / np.tanh(2 * beta) - cosines)
        gamma[0] = 2 * beta + np.log(np.tanh(beta))
        halves = size * gamma[::2] / 2, size * gamma[1::2] / 2
        products = sum(np.prod(2 * f(half)) for f in (np.cosh, np.sinh) for half in halves)
        return size**2 / 2 * np.log(2 * np.sinh(2 * beta)) + np.log(products)

    return (log_z(beta - 1e-5) - log_z(beta + 1e-5)) / 2e-5


def test_the_ising_model_has_its_exact_energy():
    def log_density(up):
        return -0.35 * ising_energy(up)

    fit = mj.sample(log_density, np.ones((16, 16), bool), observe=ising_energy, chains=8, seed=1)
    assert_mean(fit.draws, exact_ising_energy(0.35, 16))


POINTS = np.concatenate([np.random.default_rng(2).normal(m, 1, 15) for m in (-1.5, 1.5)])


def test_a_mixture_with_labels_agrees_with_its_marginal_form():
    def labelled(p):
        return norm.logpdf(p["mu"], 0, 3).sum() + norm.logpdf(POINTS, p["mu"][p["z"]]).sum()

    grid = np.stack(np.meshgrid(*[np.linspace(-5, 5, 301)] * 2), -1).reshape(-1, 2)
    likelihood = stats.norm.pdf(POINTS[:, None, None], grid).sum(-1).prod(0)
    weights = (grid[:, 0] < grid[:, 1]) * stats.norm.pdf(grid, 0, 3).prod(1) * likelihood
    fit = mj.sample(
        labelled,
        {"mu": [-1, 1], "z": np.zeros(30)},
        constraints={"mu": ordered, "z": integer(0, 1)},
        kernel=mj.Gibbs({"z": mj.Enumerate(), "mu": mj.HMC()}),
        seed=1,
    )
    assert_mean(fit.draws["mu"], weights @ grid / weights.sum())
    assert_mean(fit.draws["mu"] ** 2, weights @ grid**2 / weights.sum())


def pair(p):
    return standard_normal(p["a"]) + standard_normal(p["b"])


@pytest.mark.parametrize(
    ("blocks", "error", "message"),
    [
        ({}, ValueError, "No block of Gibbs updates b"),
        ({"b": mj.HMC(), "c": mj.HMC()}, ValueError, "'c'"),
        ({"b": mj.Enumerate()}, TypeError, "b is real"),
        ({"b": mj.MetropolisHastings(lambda key, b: b[:1])}, ValueError, r"shape of b, \(2,\)"),
        ({"b": mj.MetropolisHastings(lambda key, b: b > 0)}, TypeError, "dtype of b"),
        ({"b": mj.Conditional(lambda key, p: p)}, TypeError, "value for b"),
        ({"b": mj.MetropolisHastings(lambda key, b: jnp.log(b))}, mj.SamplingError, "block 'b'"),
    ],
)
def test_a_faulty_block_is_named(blocks, error, message):
    with pytest.raises(error, match=message):
        kernel = mj.Gibbs({"a": mj.RandomWalk(), **blocks})
        mj.sample(pair, {"a": 0, "b": [0, 0]}, kernel=kernel, draws=100, seed=1)


def test_a_gradient_kernel_refuses_a_discrete_parameter():
    with pytest.raises(TypeError, match="b is discrete"):
        mj.sample(pair, {"a": 0, "b": 0}, constraints={"b": integer()}, kernel=mj.HMC())


def test_a_nan_gradient_in_a_block_is_named():
    def log_density(p):
        return pair(p) + jnp.where(p["b"] > 0, 0 * jnp.sqrt(p["b"]), 0)

    with raises_problem("nan_gradient", "block 'b'"):
        kernel = mj.Gibbs({"a": mj.RandomWalk(), "b": mj.MALA()})
        mj.sample(log_density, {"a": 0, "b": 1}, kernel=kernel, seed=1)


def test_discrete_chains_that_never_move_are_stuck():
    with raises_problem("stuck"):
        mj.sample(lambda up: 0.0, True, kernel=mj.MetropolisHastings(lambda key, up: up), seed=1)
