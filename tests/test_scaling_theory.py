"""The limits against published figures, closed forms and the kernels themselves."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import mcmcjax as mj
from mcmcjax.scaling import Product, theory
from mcmcjax.scaling.theory import gaussian
from mcmcjax.targets import Logistic, Quartic, Student


@pytest.mark.parametrize(
    ("law", "acceptance", "exponent"),
    [
        (theory.random_walk, 0.23381, 1),
        (theory.mala, 0.57424, 1 / 3),
        (theory.barker, 0.57424, 1 / 3),
        (theory.hmc, 0.65126, 1 / 4),
        (lambda f: theory.hmc(f, order=4), 0.79642, 1 / 8),
        (theory.swaps, 0.23381, 1),
        (theory.round_trips, 0.38745, 1),
    ],
)
def test_optimum_is_the_published_one_for_any_density(law, acceptance, exponent):
    for limit in law(None), law(Quartic):
        assert limit.optimal_acceptance == pytest.approx(acceptance, abs=1e-5)
        assert limit.exponent == pytest.approx(exponent)


@pytest.mark.parametrize(
    ("constant", "f", "expected"),
    [
        (theory.fisher_information, None, 1),
        (theory.fisher_information, Quartic, 2.02793),
        (theory.fisher_information, Logistic, 1 / 3),
        (theory.fisher_information, Student(3, degrees_of_freedom=1), 1 / 2),
        (theory.fisher_information, lambda x: -abs(x), 1),
        (theory.fisher_information, lambda x: 8 * jnp.log(x) - x, 1 / 7),
        (theory.fisher_information, lambda x: -((x - 1000) ** 2) / 2e-4, 1e4),
        (theory.langevin_constant, None, 1 / 16),
        (theory.langevin_constant, Quartic, 5.95706),
        (theory.barker_constant, None, 15 / 16),
        (theory.barker_constant, Quartic, 99.50),
        (theory.energy_variance, None, 1 / 16),
        (lambda f: theory.energy_variance(f, 1.0), None, math.sin(1) ** 2 / 16),
    ],
)
def test_constants(constant, f, expected):
    assert constant(f) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kernel", [mj.MALA(), mj.Barker(), mj.HMC(trajectory_length=1.0, order=4)])
def test_roughness_is_that_of_the_kernels_own_log_ratio(kernel):
    """For one coordinate and a small step, the log ratio is symmetric with sd c·σᵏ."""
    target, size, count = Logistic(1), 1 / 16, 100_000
    limit, kernel = theory.limit_of(kernel, target), kernel.replace(step_size=size)

    def acceptance(key, x):
        return kernel.step(key, target, kernel.init(target, x))[1].acceptance_rate

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(0), count)
        rates = jax.jit(jax.vmap(acceptance))(keys, target.sample(jax.random.key(1), count))
    squares = 2 * (np.log(np.asarray(rates)) / size**limit.acceptance_power) ** 2
    assert abs(squares.mean() - limit.roughness**2) < 4.5 * stats.sem(squares)


def test_price_of_a_wrong_acceptance_rate():
    prices = theory.random_walk().price([0.05, 0.1, 0.33, 0.7, 0.9, 0.95])
    assert prices == pytest.approx([1.73, 1.23, 1.06, 3.19, 23.3, 88.7], rel=0.005)


def test_diffusion_on_the_gaussian_has_its_closed_form():
    limit, ell, d, lags = theory.random_walk(), 1.5, 500, np.array([0, 100, 1000])
    h = limit.speed(ell)
    assert limit.autocorrelation(ell, d, lags) == pytest.approx(np.exp(-h * lags / d / 2), abs=1e-4)
    assert limit.draws_per_step(ell, d) == pytest.approx(h / (4 * d), rel=1e-3)


def test_diffusion_on_the_logistic_has_its_closed_form():
    """The correlation time is 4·∫(∫x·f)²/f dx/(h·Var x), with the inner integral an entropy."""
    limit, p = theory.random_walk(Logistic), (np.arange(200_000) + 0.5) / 200_000
    entropy = stats.bernoulli.entropy(p)
    time = 4 * np.mean((entropy / (p * (1 - p))) ** 2) / (limit.speed(1.0) * math.pi**2 / 3)
    assert 1 / limit.draws_per_step(1.0, 1) == pytest.approx(time, rel=2e-3)


@pytest.mark.parametrize(
    ("curve", "dims", "expected", "tolerance"),
    [
        (
            gaussian.random_walk,
            [1, 2, 5, 20, 100],
            [0.43886, 0.3507, 0.28391, 0.24665, 0.23639],
            1e-5,
        ),
        (gaussian.mala, [64, 1024, 16384], [0.538, 0.556, 0.567], 0.002),
        (gaussian.hmc, [64, 1024, 16384], [0.627, 0.645, 0.649], 0.002),
    ],
)
def test_exact_optima_in_finite_dimensions(curve, dims, expected, tolerance):
    found = [gaussian.optimum(curve, d).acceptance for d in dims]
    assert found == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("log_f", "distribution"),
    [
        (lambda x: -jnp.log1p(x**2), stats.cauchy()),
        (lambda x: -jnp.log(x) / 2 - x, stats.gamma(0.5)),
        (lambda x: jnp.where((x > 2) & (x < 5), 0, -jnp.inf), stats.uniform(2, 3)),
    ],
)
def test_product_draws_follow_any_density(log_f, distribution):
    draws = Product(log_f)(10).sample(jax.random.key(0), 10_000)
    assert stats.kstest(draws.ravel(), distribution.cdf).pvalue > 1e-5


@pytest.mark.parametrize(
    ("log_f", "cause"),
    [
        (lambda x: 0, "diverges towards"),
        (lambda x: x, r"diverges towards \+inf"),
        (lambda x: -jnp.log1p(x**2) / 2, "diverges towards"),
        (lambda x: -jnp.log(abs(x)) - x**2, "diverges near x = 0"),
        (lambda x: jnp.nan * x, "-inf or NaN wherever"),
    ],
)
def test_a_density_that_cannot_be_normalised_is_refused(log_f, cause):
    with pytest.raises(ValueError, match=cause):
        Product(log_f)


@pytest.mark.parametrize(
    ("law", "log_f", "cause"),
    [
        (theory.random_walk, lambda x: jnp.where(x > 0, -x, -jnp.inf), "the density jumps"),
        (theory.random_walk, lambda x: jnp.log(x) - x, "is infinite"),
        (theory.mala, lambda x: -abs(x), "derivative 1 jumps .* near x = 0"),
        (theory.barker, lambda x: -(x**2) - x * abs(x) / 2, "derivative 2 jumps"),
        (theory.hmc, lambda x: -abs(x), "Σ needs 3 derivative"),
        (lambda f: theory.hmc(f, math.pi), None, "resonates"),
        (theory.swaps, lambda x: jnp.where(abs(x) < 1, 0, -jnp.inf), "Var g must be positive"),
    ],
)
def test_a_constant_that_does_not_exist_is_refused(law, log_f, cause):
    with pytest.raises(ValueError, match=cause):
        law(log_f)
