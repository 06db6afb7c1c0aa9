"""Modules, noise, constraints and preconditioners."""

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

import mcmcjax as mj
from mcmcjax import constraints
from mcmcjax.core.module import Module
from mcmcjax.core.noise import Noise, box_muller, threefry
from mcmcjax.core.preconditioner import Dense, Diagonal, LowRank


def test_classes_of_one_shape_do_not_share_a_program():
    apply = jax.jit(lambda module: module.apply())
    for offset in range(60):

        class Shifted(Module):
            value: float

            def apply(self, offset=offset):
                return self.value + offset

        assert apply(Shifted(1)) == 1 + offset


def test_threefry_is_that_of_jax():
    seed, counters = np.uint32([123, 456]), np.arange(20, dtype=np.uint32) * 77777
    ours = jnp.concatenate(threefry(seed, counters[:10], counters[10:]))
    np.testing.assert_array_equal(ours, jax.extend.random.threefry_2x32(seed, counters))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_noise_is_normal_and_independent_between_chains_and_transitions(dtype, x64):
    def draw(transition, chain):
        z, log_uniform = Noise(np.uint32([1, 2]), transition, chain).normals(np.zeros(3, dtype))
        return jnp.append(stats_normal_cdf(z), jnp.exp(log_uniform))

    stats_normal_cdf = jax.scipy.stats.norm.cdf
    index = np.arange(200, dtype=np.uint32)
    u = np.asarray(jax.jit(jax.vmap(jax.vmap(draw, (None, 0)), (0, None)))(index, index))
    assert stats.kstest(u.ravel(), "uniform").pvalue > 1e-5
    neighbours = np.concatenate([u[1:, 1:], u[:-1, 1:], u[1:, :-1]], -1).reshape(-1, 12)
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(12)).max() < 5 / len(neighbours) ** 0.5


def test_box_muller_is_exact_to_float32_out_to_the_last_word():
    high, low = np.random.default_rng(0).integers(2**32, size=(2, 10_000), dtype=np.uint32)
    high[:2], low[:2] = (0, 7), (0, 2**32 - 1)
    radius = np.sqrt(-2 * np.log((high // 2 + 0.5) / 2**31))
    angle = ((low // 512 + 0.5) / 2**23 - 0.5) * np.pi
    exact = radius * (np.where(low % 2, 1, -1) * np.cos(angle) + 1j * np.sin(angle))
    np.testing.assert_allclose(jax.jit(box_muller)(high, low), exact, rtol=1e-6, atol=1e-5)


def test_a_chain_gets_the_same_noise_alone_and_in_a_batch():
    def draw(chain):
        return Noise(np.uint32([1, 2]), np.uint32(3), chain).normals(np.zeros(5, np.float32))

    batch = jax.jit(jax.vmap(draw))(np.arange(9, dtype=np.uint32))
    for together, alone in zip(batch, jax.jit(draw)(np.uint32(7)), strict=True):
        np.testing.assert_allclose(together[7], alone, rtol=1e-6)


def below_diagonal(x):
    return x[np.tril_indices(len(x), -1)]


# The constraint, its unconstrained shape, and the coordinates that its density is over.
CONSTRAINTS = {
    "positive": (constraints.positive, (3,), jnp.ravel),
    "greater_than": (constraints.greater_than([-1, 0, 5]), (3,), jnp.ravel),
    "less_than": (constraints.less_than(2), (2, 2), jnp.ravel),
    "interval": (constraints.interval(-3, [0, 1, 9]), (3,), jnp.ravel),
    "simplex": (constraints.simplex, (2, 3), lambda x: x[:, :-1].ravel()),
    "ordered": (constraints.ordered, (4,), jnp.ravel),
    "positive_ordered": (constraints.positive_ordered, (4,), jnp.ravel),
    "cholesky_correlation": (constraints.cholesky_correlation, (6,), below_diagonal),
    "cholesky_covariance": (constraints.cholesky_covariance, (6,), lambda x: x[np.tril_indices(3)]),
    "correlation": (constraints.correlation, (6,), below_diagonal),
    "covariance": (constraints.covariance, (6,), lambda x: x[np.tril_indices(3)]),
    "sum_to_zero": (constraints.sum_to_zero, (3,), lambda x: linalg.helmert(4) @ x),
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_a_constraint_round_trips_and_its_jacobian_matches_autodiff(name, x64):
    constraint, shape, free = CONSTRAINTS[name]
    target = mj.Target(lambda x: 0.0, constraints=constraint)
    jacobian = jax.jit(jax.jacfwd(lambda u: free(target.constrain(u.reshape(shape)))))
    for u in np.random.default_rng(0).normal(0, 1.5, (10, *shape)):
        np.testing.assert_allclose(target.unconstrain(target.constrain(u)), u, atol=1e-7)
        np.testing.assert_allclose(target(u), np.linalg.slogdet(jacobian(u.ravel()))[1], atol=1e-7)


@pytest.mark.parametrize(
    ("constraint", "value"),
    [
        (constraints.positive, 0),
        (constraints.interval(0, 1), 1.5),
        (constraints.simplex, [0.5, 0.7]),
        (constraints.ordered, [2, 1]),
        (constraints.cholesky_correlation, [[1, 0], [3, 1]]),
        (constraints.cholesky_covariance, [[1, 2], [0, 1]]),
        (constraints.correlation, [[2, 0], [0, 2]]),
        (constraints.covariance, [[1, 2], [2, 1]]),
        (constraints.covariance, [[1, 0.5], [0, 1]]),
        (constraints.unit_vector, [0, 0, 0]),
        (constraints.unit_vector, [1, 1]),
        (constraints.sum_to_zero, [1, 1, 1]),
        (constraints.integer(0, 3), 4),
        (constraints.integer(), 0.5),
    ],
)
def test_a_start_outside_its_constraint_is_named(constraint, value):
    with pytest.raises(ValueError, match="theta must be"):
        mj.sample(lambda p: 0.0, {"theta": value}, constraints={"theta": constraint})


@pytest.mark.parametrize(
    ("constraint", "size", "area"),
    [(constraints.circular, 2, 2 * np.pi), (constraints.unit_vector, 3, 4 * np.pi)],
)
def test_the_jacobian_of_a_direction_integrates_to_the_area_of_its_sphere(constraint, size, area):
    step = 0.15
    grid = np.stack(np.meshgrid(*[np.arange(-2, 2, step)] * size), -1).reshape(-1, size)
    log_jacobians = jax.jit(jax.vmap(lambda u: constraint.constrain(u)[1]))(grid)
    np.testing.assert_allclose(np.exp(log_jacobians).sum() * step**size, area, rtol=1e-3)


def test_an_angle_starts_anywhere_and_comes_back_within_half_a_turn():
    target = mj.Target(lambda x: 0.0, constraints=constraints.circular)
    angles = target.constrain(target.unconstrain([-np.pi, np.pi, 0, 7, -4]))
    np.testing.assert_allclose(angles, [np.pi, np.pi, 0, 7 - 2 * np.pi, 2 * np.pi - 4], atol=1e-12)


def test_a_constraint_on_no_parameter_is_refused():
    with pytest.raises(ValueError, match=r"'sigam'.*sigma"):
        mj.sample(lambda p: 0.0, {"sigma": 1}, constraints={"sigam": constraints.positive})


def test_the_maps_of_a_preconditioner_agree():
    rng = np.random.default_rng(0)
    scale, (x, g) = np.exp(rng.normal(size=5)), rng.normal(size=(2, 5))
    directions = np.linalg.qr(rng.normal(size=(5, 2)))[0]
    low_rank = LowRank(scale, directions, np.array([0.1, 7.0]))
    for covariance in Diagonal(scale), low_rank, Dense(rng.normal(size=(5, 5))):
        np.testing.assert_allclose(covariance.inverse(covariance.forward(x)), x)
        np.testing.assert_allclose(covariance.pull(g) @ x, g @ covariance.forward(x))
        np.testing.assert_allclose(
            np.asarray(covariance) @ g, covariance.forward(covariance.pull(g))
        )
