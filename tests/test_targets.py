"""Each target's density, draws and moments describe one distribution."""

import jax
import numpy as np
import pytest

import mcmcjax as mj
from mcmcjax import targets

DRAWS = 40_000
TARGETS = [
    targets.Gaussian(3),
    targets.Quartic(3),
    targets.Logistic(3),
    targets.Student(3, degrees_of_freedom=9),
    targets.IllConditionedGaussian(3),
    targets.CorrelatedGaussian(3, smallest=0.1, largest=3),
    targets.NarrowGaussian(3),
    targets.Banana(3),
    targets.Funnel(3, scale=0.5),
    targets.Mixture(3),
]
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda t: type(t).__name__)


def largest_z(values, expected):
    return np.max(np.abs(values.mean(0) - expected) / values.std(0) * len(values) ** 0.5)


def stein_z(density, draws):
    """Integration by parts gives E[xᵢ ∂ⱼ log π] = −δᵢⱼ for draws from π."""
    gradients = jax.jit(lambda t, x: jax.vmap(jax.grad(t))(x))(density, draws)
    return largest_z(draws[:, :, None] * np.asarray(gradients)[:, None], -np.eye(3))


@each_target
def test_draws_have_the_stated_moments(target):
    draws = target.sample(jax.random.key(0), DRAWS)
    assert draws.shape == (DRAWS, 3)
    assert largest_z(draws, target.mean) < 4.5
    assert largest_z((draws - target.mean) ** 2, target.variance) < 4.5


@each_target
def test_draws_follow_the_density(target):
    draws = target.sample(jax.random.key(1), DRAWS)
    assert stein_z(target, draws) < 4.5
    assert stein_z(target, 1.1 * draws) > 4.5


def test_covariance_matrix_matches_the_draws():
    target = targets.CorrelatedGaussian(3, smallest=0.1, largest=3, correlation=-0.5)
    draws = target.sample(jax.random.key(2), DRAWS)
    assert largest_z(draws[:, :, None] * draws[:, None], target.covariance) < 4.5


@pytest.mark.parametrize("family", [targets.Gaussian, targets.Student, targets.Logistic])
def test_float32_keeps_its_digits_in_a_million_dimensions(family):
    target = family(1_000_000)
    (x,) = target.sample(jax.random.key(3), 1)
    y = x + 1e-3 * np.roll(x, 1)

    def ratio():
        evaluate = jax.jit(mj.Target.of(target))
        return float(evaluate(y)) - float(evaluate(x))

    single = ratio()
    with jax.enable_x64(True):
        assert single == pytest.approx(ratio(), abs=0.005)


def test_takes_input_as_users_write_it():
    assert targets.Gaussian(2.0)([1, 2]) == targets.Gaussian(np.int64(2))(np.array([1.0, 2.0]))
    with pytest.raises(ValueError, match="vector of 3"):
        targets.Gaussian(3)(np.zeros(2))
    with pytest.raises(ValueError, match="at least 2"):
        targets.Funnel(1)
    with pytest.raises(ValueError, match="correlation"):
        targets.CorrelatedGaussian(3, correlation=1)
