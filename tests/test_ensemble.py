"""Ensemble moves, and the diagnostics of chains that are coupled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_normal, assert_same, raises_problem, standard_normal

import mcmcjax as mj
from mcmcjax.kernels.ensemble import MOVES


class WithoutHastings(mj.Ensemble):
    def _log_hastings(self, z, dimension):
        return dimension * jnp.log(z)


@pytest.mark.parametrize("moves", [MOVES, pytest.param("stretch", marks=pytest.mark.slow)])
def test_the_moves_leave_a_banana_invariant(moves):
    mj.testing.check_invariance(mj.Ensemble(moves), chains=4000, steps=60)


@pytest.mark.slow
def test_a_stretch_with_the_wrong_power_does_not():
    with pytest.raises(AssertionError, match="does not leave the target invariant"):
        mj.testing.check_invariance(WithoutHastings(), chains=4000, steps=60)


def test_it_finds_a_narrow_ridge_and_reports_a_coupled_ess():
    def ridge(x):
        return standard_normal(jnp.array([x[0] - 50, (x[1] - 3 * x[0]) / 1e-3]))

    fit = mj.sample(ridge, [0, 0], kernel=mj.Ensemble(), seed=1)
    x, y = np.moveaxis(fit.draws, -1, 0)
    assert_normal(np.stack([x - 50, (y - 3 * x) / 1e-3], -1))
    assert len(x) == 32 and not fit.superchains.any()
    assert (fit.summary()["ess_bulk"] <= mj.diagnostics.ess_bulk(fit.draws) + 1e-6).all()


def test_what_all_chains_do_together_lowers_the_ess():
    rng = np.random.default_rng(0)
    common = np.repeat(rng.standard_normal(400), 5)
    draws = rng.standard_normal((32, 2000)) + 0.5 * common
    # The mean has a variance near 0.25/400 + 1/64,000, which 1,950 independent draws would give.
    assert mj.diagnostics.converged(draws, ess=10_000)
    assert mj.diagnostics.converged(draws, ess=1000, superchains=np.zeros(32))
    assert not mj.diagnostics.converged(draws, ess=3000, superchains=np.zeros(32))


def test_wrong_calls_are_refused():
    line = np.outer(np.arange(16), [1, 2])
    for message, options in {
        "at least 6 chains": {"init": [0, 0], "chains": 5},
        "subspace": {"starts": line},
    }.items():
        with pytest.raises(ValueError, match=message):
            mj.sample(standard_normal, kernel=mj.Ensemble(), **options)
    with pytest.raises(TypeError, match="moves all chains"):
        mj.sample(lambda p: -(p["x"] ** 2), {"x": 0}, kernel=mj.Gibbs({"x": mj.Ensemble()}))
    for moves in "snooker", [], {"side": -1}, 3:
        with pytest.raises(ValueError, match="moves"):
            mj.Ensemble(moves)


@pytest.mark.slow
def test_it_runs_under_jit():
    @jax.jit
    def draws(key):
        starts = jax.random.normal(key, (24, 3))
        kernel, states = mj.warmup(key, mj.Ensemble(), standard_normal, starts, 200)
        return mj.run(jax.random.key(1), kernel, standard_normal, states, 1000)[1]

    assert_normal(draws(jax.random.key(0)))


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["draws", "moments"])
def test_a_stopped_run_resumes_to_the_same_end(tmp_path, keep):
    def run(**options):
        return mj.sample(
            standard_normal, [0, 0], kernel=mj.Ensemble(), seed=1, keep=keep, **options
        )

    for _ in range(6):
        with raises_problem("out_of_time"):
            run(store=tmp_path, max_seconds=1e-9)
    assert_same(run(store=tmp_path).moments, run().moments)
    assert_same(mj.load(tmp_path).summary()["ess_bulk"], run().summary()["ess_bulk"])
