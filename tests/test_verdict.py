"""What a run has seen stays on record, ordinary models come back, and no wait is silent."""

import copy

import arviz_stats
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_mean, assert_normal, assert_same, raises_problem, standard_normal
from jax.scipy.stats import norm

import mcmcjax as mj
from benchmarks import exact
from mcmcjax.api.progress import Progress
from mcmcjax.core.euclidean import Point
from mcmcjax.core.mixture import Mixture
from mcmcjax.core.preconditioner import Diagonal
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.evidence import Block
from mcmcjax.engine.landmarks import Landmarks
from mcmcjax.kernels.jumps import ModeJumps


def two_parts(size, weight, distance, sd):
    """A standard normal, and a second component along the first axis."""
    means = np.outer([0, distance], np.eye(size)[0])
    return {
        "log_weights": np.log([1 - weight, weight]),
        "means": means,
        "sds": np.outer([1, sd], np.ones(size)),
    }


def assert_weights(fit, data):
    shares = exact.responsibilities(
        np.asarray(fit.draws, float).reshape(-1, data["means"].shape[1]), data
    )
    assert_mean(shares[:, 1].reshape(fit.draws.shape[:2]), np.exp(data["log_weights"][1]))


@pytest.mark.parametrize(
    ("size", "weight", "distance", "sd", "init"),
    [
        (5, 0.9, 3, 0.002, 3),
        (5, 0.3, 0, 0.01, 0),
        (5, 0.1, 0, 10, 0),
        (5, 0.2, 5, 30, 0),
    ],
    ids=["init on a narrow peak", "init on a spike", "a wide component", "one off centre"],
)
def test_a_region_that_the_chains_leave_or_rarely_enter_gets_its_weight(
    size, weight, distance, sd, init
):
    data = two_parts(size, weight, distance, sd)
    assert_weights(mj.sample(exact.mixture, init * np.eye(size)[0], data=data, seed=1), data)


def test_the_slope_at_the_rim_of_a_mode_puts_it_on_record():
    # The point lies where the two components are equally dense, 3.4 sd from the chains' own.
    data = two_parts(2, 0.5, 6.8, 1)
    x = np.random.default_rng(0).normal(size=(8, 16, 2)).clip(-2, 2)
    x[3, 5] = 3.5, 0
    with jax.enable_x64(True):
        density = jax.vmap(jax.vmap(jax.value_and_grad(lambda x: exact.mixture(x, data))))
        states = Point(x, *map(np.asarray, density(x)), None)
    block = Block(Rows(states, mj.Info(np.ones((8, 16)))), 8)
    seen = Landmarks.of(block, Diagonal(np.ones(2)))
    np.testing.assert_array_equal(seen.x[np.isnan(seen.log_density)], [[3.5, 0]])


def test_modes_that_chains_start_in_are_weighed_and_the_run_resumes(tmp_path, monkeypatch):
    data = two_parts(5, 0.1, 12, 0.3)
    options = {"starts": np.repeat(data["means"], [12, 4], 0), "data": data, "seed": 1}
    whole = mj.sample(exact.mixture, **options)
    assert_weights(whole, data)
    assert "jumps between 2 modes" in whole.tuning.events[-1]

    def show(self, step):
        if step.tally.evaluations == 4 * step.tally.steps and step.expected:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(mj.Interrupted) as stopped:
        patch.setattr(Progress, "show", show)
        mj.sample(exact.mixture, **options, store=tmp_path)
    assert isinstance(stopped.value.fit.kernel, ModeJumps)
    assert_same(mj.sample(exact.mixture, **options, store=tmp_path).draws, whole.draws)


def test_many_short_chains_weigh_a_mode():
    data = two_parts(1, 0.2, 4, 0.3)
    assert_weights(mj.sample(exact.mixture, [0], data=data, chains=1024, seed=1), data)


@pytest.mark.parametrize("kernel", [mj.MALA(), mj.RandomWalk()], ids=["MALA", "RandomWalk"])
def test_a_named_kernel_is_told_of_the_mode_that_it_lost(kernel):
    with raises_problem("multimodal", r"about 90% of the mass.*x=\[ ?3\..*Leave `kernel` out"):
        mj.sample(
            exact.mixture,
            3 * np.eye(5)[0],
            data=two_parts(5, 0.9, 3, 0.002),
            kernel=kernel,
            seed=1,
        )


def test_chains_leave_a_mode_that_is_far_lighter():
    data = two_parts(5, np.exp(-15), 30, 1)
    assert_normal(
        mj.sample(exact.mixture, starts=np.repeat(data["means"], 8, 0), data=data, seed=1).draws
    )


def test_two_orders_of_three_labels_lead_to_all_six():
    y = np.repeat([-3.0, 0, 3], 10)

    def log_density(means):
        return jax.nn.logsumexp(norm.logpdf(y[:, None], means, 0.5), 1).sum() - means @ means / 50

    fit = mj.sample(log_density, starts=np.repeat([[-3.0, 0, 3], [0, -3, 3]], 8, 0), seed=1)
    assert_mean(fit.draws, 0)


def test_a_good_init_is_kept_where_no_survey_is_possible():
    data = two_parts(3, 1 - np.exp(-30), 5, 0.01)

    def log_density(p):
        return exact.mixture(p["x"], data) + 0.3 * p["z"]

    fit = mj.sample(log_density, {"x": data["means"][1], "z": True}, seed=1)
    assert_normal(fit.draws["x"], data["means"][1], 0.01)


def test_a_cauchy_tail_is_visited():
    draws = mj.sample(lambda x: -jnp.log1p(x**2), 0, ess=10_000, seed=1).draws
    assert_mean(np.abs(draws) > np.tan(0.495 * np.pi), 0.01)


def test_jumps_are_exact_under_a_poor_sketch():
    parts = [(0.0, [1.0, 0], np.eye(2)), (-1.0, [-1.0, 2], np.array([[3, 0], [1, 0.5]]))]
    mixture = Mixture.of([Mixture.normal(*part) for part in parts])
    mj.testing.check_invariance(
        ModeJumps(mj.HMC(step_size=0.3, num_steps=2), mixture),
        mj.targets.Banana(2),
        chains=4000,
        steps=40,
    )


@pytest.mark.parametrize(
    ("a", "b", "dtype"), [(100.5, 0.5, None), (0.2, 0.2, None), (0.9, 0.9, "float32")]
)
def test_a_pole_at_a_bound(a, b, dtype):
    fit = mj.sample(
        exact.beta,
        0.5,
        data={"a": a, "b": b},
        constraints=mj.constraints.unit_interval,
        dtype=dtype,
        seed=1,
    )
    assert_mean(fit.draws, a / (a + b))


@pytest.mark.parametrize(
    "constraint",
    [
        mj.constraints.positive,
        mj.constraints.greater_than(2),
        mj.constraints.less_than(-0.5),
        mj.constraints.interval(1, 4),
        mj.constraints.simplex,
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_puts_no_parameter_on_its_bound(constraint, dtype):
    with jax.enable_x64(dtype == "float64"):
        target = mj.Target(lambda x: 0.0, constraints=copy.deepcopy(constraint))
        x = jax.jit(target.constrain)(jnp.array([[-5000.0], [-80], [80]], dtype))
        assert np.isfinite(jax.jit(target.unconstrain)(x)).all()


def test_the_mass_lost_at_a_bound_stays_below_the_monte_carlo_error():
    options = {
        "data": {"a": 1.0, "b": 0.15},
        "constraints": mj.constraints.unit_interval,
        "seed": 1,
    }
    assert_mean(mj.sample(exact.beta, 0.5, **options).draws, 1 / 1.15)
    with raises_problem("round_off", "Underflow"):
        mj.sample(exact.beta, 0.5, ess=100_000, **options)


def test_a_sparse_dirichlet():
    alpha = np.array([20, 5, 0, 0]) + 0.05
    fit = mj.sample(
        lambda p: (alpha - 1) @ jnp.log(p),
        np.full(4, 0.25),
        constraints=mj.constraints.simplex,
        seed=1,
    )
    assert_mean(
        np.log(fit.draws), jax.scipy.special.digamma(alpha) - jax.scipy.special.digamma(alpha.sum())
    )


@pytest.mark.parametrize(
    ("a", "kind", "message"), [(0.001, "round_off", "Underflow.* x"), (-2.0, "improper", "x")]
)
def test_mass_beyond_the_last_number_is_named(a, kind, message):
    with raises_problem(kind, message):
        mj.sample(
            exact.gamma, 1, data={"a": a, "scale": 1.0}, constraints=mj.constraints.positive, seed=1
        )


@pytest.mark.parametrize(
    ("log_density", "init"),
    [
        (lambda x: norm.logpdf(x, 700, 10) + 0 * jnp.log(1 + jnp.exp(x)), 700),
        (lambda x: jnp.log(jnp.prod(norm.pdf(np.linspace(-1, 1, 651), x))), 0),
    ],
    ids=["overflow", "underflow"],
)
def test_mass_that_the_arithmetic_cuts_off_is_named(log_density, init):
    with raises_problem("round_off", "overflows or underflows"):
        mj.sample(log_density, init, seed=1)


def test_a_true_boundary_is_no_overflow():
    assert_mean(mj.sample(lambda x: 0 * jnp.sqrt(x) - jnp.log(jnp.exp(x)), 1, seed=1).draws, 1)


def test_scales_far_apart():
    data = {"mean": np.array([1e18, 1.0]), "sd": np.array([1e16, 0.1])}
    assert_normal(mj.sample(exact.normal, data["mean"], data=data, seed=1).draws, **data)


def test_a_long_harmonic_step_is_still_exact():
    kernel = mj.HarmonicHMC(step_size=10, trajectory_length=2.8)
    _, states = mj.warmup(None, kernel, standard_normal, np.ones((2, 1000)), 0)
    assert (
        mj.run(jax.random.key(0), kernel, standard_normal, states, 5)[2]["acceptance_rate"].min()
        > 0.99
    )


def test_a_run_out_of_time_says_how_far_it_got_and_resumes(tmp_path):
    options = {"ess": 30_000, "seed": 1}
    for _ in range(2):
        with raises_problem("out_of_time", r"max_seconds=1e-06 ran out in the warm-up"):
            mj.sample(standard_normal, [0, 0], max_seconds=1e-6, store=tmp_path, **options)
    fit = mj.sample(standard_normal, [0, 0], store=tmp_path, **options)
    assert_same(fit.draws, mj.sample(standard_normal, [0, 0], **options).draws)
    with raises_problem("out_of_time", "transitions of sampling") as raised:
        fit.extend(draws=100_000, max_seconds=1e-6)
    assert raised.value.fit.draws.shape[1] > fit.draws.shape[1]
    with pytest.raises(ValueError, match="max_seconds"):
        mj.sample(standard_normal, 0, max_seconds=0)


def test_a_wrong_gradient_is_named_and_a_rough_one_serves():
    def with_slope(factor):
        density = jax.custom_jvp(standard_normal)
        density.defjvp(lambda x, dx: (density(x[0]), -(factor * x[0]) @ dx[0]))
        return density

    with pytest.raises(ValueError, match=r"x\[1\].*finite difference"):
        mj.sample(with_slope(np.array([1, -1])), [0, 0], seed=1)
    assert_normal(mj.sample(with_slope(0.8), [0, 0], seed=1).draws)


def test_a_loop_without_a_gradient_and_a_call_without_vmap_get_their_remedy():
    with pytest.raises(TypeError, match=r"while_loop.*jax\.lax\.scan"):
        mj.sample(lambda x: -jax.lax.while_loop(lambda v: v < 1, lambda v: v + 1, x**2), 0)
    lonely = jax.extend.core.Primitive("lonely")
    lonely.def_abstract_eval(lambda x: x)
    with pytest.raises(TypeError, match="sequential_vmap"):
        mj.sample(lambda x: -(lonely.bind(x) ** 2), 0, kernel=mj.RandomWalk())


def test_a_solver_that_throws_gets_its_remedy():
    def log_density(x):
        return -(eqx.error_if(x, x > 1, "The maximum number of solver steps was reached.") ** 2)

    with pytest.raises(ValueError, match=r"solver steps.*throw=False"):
        mj.sample(log_density, starts=[0.0] * 4, seed=1)


def test_arviz_gets_the_superchains():
    tree = mj.sample(standard_normal, [0, 0], chains=512, seed=1).to_arviz()
    rhat = arviz_stats.rhat_nested(tree, superchain_ids=tree["posterior"]["superchain"].values)
    assert rhat["x"].max() < 1.01
