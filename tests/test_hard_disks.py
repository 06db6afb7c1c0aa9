"""The hard-disk example. Statistical tests allow 4.5 standard errors, or p = 1e-5."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import mcmcjax as mj
from mcmcjax.examples import hard_disks
from mcmcjax.examples.hard_disks import __main__ as command
from mcmcjax.examples.hard_disks import box, estimators, published

SIGMAS, LEAST_P = 4.5, 1e-5
FEW, WIDE, CHAINS = 6, 0.22, 8000  # a system small enough to draw exactly, by rejection


def offsets(centres):
    """Each pair's nearest-image offset, in float64 and without the example's code."""
    i, j = np.triu_indices(centres.shape[-2], 1)
    difference = np.asarray(centres, float)[..., i, :] - np.asarray(centres, float)[..., j, :]
    return difference - difference.round()


def least_distance(centres):
    return np.linalg.norm(offsets(centres), axis=-1).min(-1)


@functools.cache
def exact_draws():
    centres = np.random.default_rng(1).random((25 * CHAINS, FEW, 2), np.float32)
    return centres[least_distance(centres) > WIDE][:CHAINS]


def few_disks_after(starts, diameter):
    key, target = jax.random.key(0), mj.Target(box.log_density, data=diameter)
    kernel, states = mj.warmup(key, hard_disks.Sweep(0.25), target, starts, 0)
    return np.asarray(mj.run(key, kernel, target, states, 40)[1])


@pytest.mark.parametrize(("diameter", "is_exact"), [(WIDE, True), (0.98 * WIDE, False)])
def test_chains_from_one_start_reach_the_exact_distribution(diameter, is_exact):
    exact = exact_draws()
    last = few_disks_after(np.tile(exact[0], (CHAINS, 1, 1)), diameter)[:, -1]
    statistics = least_distance, lambda c: c[:, 0, 0], lambda c: offsets(c)[:, -1, 1]
    p = min(scipy.stats.ks_2samp(f(last), f(exact)).pvalue for f in statistics)
    assert (p > LEAST_P) == is_exact


def test_free_disks_shift_uniformly_and_independently():
    starts = exact_draws()
    shifts = few_disks_after(starts, diameter=1e-6)[:, 0] - starts
    shifts = (shifts - shifts.round()).reshape(CHAINS, -1)
    assert scipy.stats.kstest(shifts.ravel(), scipy.stats.uniform(-0.25, 0.5).cdf).pvalue > LEAST_P
    assert np.abs(np.corrcoef(shifts.T) - np.eye(2 * FEW)).max() < 5 / np.sqrt(CHAINS)


@pytest.mark.parametrize("packing_fraction", [0.3, box.DENSEST])
def test_disks_move_and_never_overlap(packing_fraction):
    copies = hard_disks.Replicas(packing_fraction, 32, seed=3, tune=False)
    copies.run(128)
    assert (copies.centres != hard_disks.lattice()).any(-1).all()
    assert ((copies.centres >= 0) & (copies.centres < 1)).all()
    assert least_distance(copies.centres).min() > hard_disks.diameter_at(packing_fraction) - 1e-8


def test_the_density_sees_an_overlap_across_the_edge():
    target, centres = hard_disks.target(0.5), hard_disks.lattice()
    assert jax.jit(target)(centres) == 0
    centres[13, 0] = 0.99
    assert jax.jit(target)(centres) == -np.inf


def test_measurements_match_a_direct_sum_over_pairs():
    copies, diameter = hard_disks.Replicas(0.4, 32, seed=4), hard_disks.diameter_at(0.4)
    measured = jax.tree.map(lambda series: series[:, -1], copies.run(16))
    dx, dy = np.moveaxis(offsets(copies.centres), -1, 0)
    gaps = (dx**2 + dy**2) / diameter**2 - 1
    legendre = np.polynomial.Legendre([(2 * k + 1) * (-1) ** k for k in range(6)], domain=[0, 1])
    cosines = np.cos(6 * np.arctan2(dy, dx)) * (np.hypot(dx, dy) < 1.35 / 14)
    contact = 1 + np.sum(legendre(gaps) * (gaps < 1), -1) / 224
    np.testing.assert_allclose(measured.contact, contact, atol=1e-3)
    np.testing.assert_allclose(measured.smallest_gap, gaps.min(-1), atol=1e-6)
    np.testing.assert_allclose(measured.order, cosines.sum(-1) / (3 * 224), atol=1e-5)


@pytest.mark.parametrize(("packing_fraction", "cycles"), [(0.2, 512), (0.6, 4096)])
def test_both_estimators_match_the_equilibrium_table(packing_fraction, cycles):
    result = hard_disks.equation_of_state(packing_fraction, seed=5, replicas=32, cycles=cycles)
    table = published.EQUILIBRIUM[packing_fraction]
    assert result.equilibrated
    assert abs(result.compressibility - table) < SIGMAS * result.error < 0.02 * table
    assert abs(result.gap_compressibility - table) < SIGMAS * result.gap_error < 0.08 * table


@pytest.mark.parametrize("estimator", [estimators.from_pair_counts, estimators.from_smallest_gaps])
def test_error_bars_match_the_spread_of_correlated_runs(estimator):
    rng, runs, hazard, slope = np.random.default_rng(6), 400, 224.0, 1500.0
    waits = rng.exponential(size=(runs, 32, 200)).repeat(4, axis=-1)
    gaps = (np.sqrt(hazard**2 + 2 * slope * waits) - hazard) / slope
    values, errors = np.transpose(
        [
            estimator(hard_disks.Observables(1 + w, g, None))
            for w, g in zip(waits, gaps, strict=True)
        ]
    )
    assert abs(values.mean() - 2) < SIGMAS * scipy.stats.sem(values)
    assert abs(values.std() / np.sqrt(np.mean(errors**2)) - 1) < SIGMAS / np.sqrt(2 * runs)


def test_short_protocol_matches_an_independent_rerun_and_is_not_equilibrium():
    rerun = {2: 48.5, 5: 6.93, 5.5: 4.86}
    result = hard_disks.short_protocol(published.packing_fraction_at(list(rerun)), seed=7)
    np.testing.assert_allclose(result.compressibility - 1, list(rerun.values()), rtol=0.05)
    assert not result.equilibrated.any()


def test_a_crystal_is_reported_without_spending_the_budget():
    with pytest.warns(mj.SamplingWarning, match="Not equilibrated at packing fraction 0.85 "):
        result = hard_disks.equation_of_state(
            0.85, seed=8, replicas=32, cycles=256, max_cycles=9000
        )
    assert not result.equilibrated
    assert result.cycles < 1000
    assert "NO" in str(result)


def test_a_melt_that_is_cut_short_is_reported():
    with pytest.warns(mj.SamplingWarning, match="Raise max_cycles"):
        result = hard_disks.equation_of_state(0.64, seed=9, replicas=32, cycles=128, max_cycles=1)
    assert not result.equilibrated


@pytest.mark.parametrize(("common", "own"), [(0.05, 0.0), (0.0, 0.1)])
def test_a_common_memory_or_a_frozen_order_is_not_equilibrium(common, own):
    noise = np.random.default_rng(10).normal(0, 0.1, (32, 200))
    noise -= noise.mean()
    offset = common + own * np.tile([[1], [-1]], (16, 1))
    assert estimators.has_equilibrated(hard_disks.Observables(None, None, noise))
    assert not estimators.has_equilibrated(hard_disks.Observables(None, None, noise + offset))


def test_the_kernel_works_through_sample():
    diameter = hard_disks.diameter_at(0.3)
    fit = mj.sample(
        hard_disks.target(0.3),
        starts=hard_disks.lattice(16),
        kernel=hard_disks.Sweep(),
        observe=lambda centres: hard_disks.measure(centres, diameter).contact,
        warmup=100,
        draws=600,
        seed=11,
    )
    assert abs(fit.draws.mean() - published.EQUILIBRIUM[0.3]) < SIGMAS * mj.diagnostics.mcse(
        fit.draws
    )
    assert abs(fit.stats["acceptance_rate"].mean() - hard_disks.Sweep().target_acceptance) < 0.05


def test_the_kernel_refuses_another_target():
    with pytest.raises(TypeError, match="only hard disks"):
        few = mj.State(np.zeros((2, 2)), 0.0)
        hard_disks.Sweep().step(jax.random.key(0), lambda centres: 0.0, few)


def quick(packing_fractions, seed=0):
    return hard_disks.short_protocol(packing_fractions, seed=seed, replicas=32)


@pytest.mark.parametrize(
    "given",
    [0.25, np.float32(0.25), (0.25,), {0.25}, pd.Series([0.25], [7]), pd.DataFrame({"η": [0.25]})],
    ids=lambda given: type(given).__name__,
)
def test_results_are_shaped_like_the_input(given):
    result = quick(given)
    assert result.error.shape == (np.shape(given) if not isinstance(given, set) else (1,))
    assert np.ravel(result.compressibility) == quick([0.25]).compressibility


def test_seeds():
    seeds = 1, np.int64(1), 1 + 2**32, jax.random.key(1), jax.random.PRNGKey(1), None
    a, same_as_a, b, c, same_as_c, d = (quick(0.25, seed).compressibility for seed in seeds)
    assert (a, c) == (same_as_a, same_as_c)
    assert len({a, b, c, d}) == 4


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"packing_fractions": [0.5, 0.95]}, ValueError, "0.95 is impossible"),
        ({"packing_fractions": 1}, ValueError, "at most 0.9069"),
        ({"packing_fractions": [50]}, ValueError, "not a percentage"),
        ({"packing_fractions": 0.9}, ValueError, "too dense to place 224 disks"),
        ({"packing_fractions": 0}, ValueError, "positive"),
        ({"packing_fractions": 1e-9}, ValueError, "too low"),
        ({"packing_fractions": pd.Series([0.3, None])}, ValueError, "missing values"),
        ({"packing_fractions": []}, ValueError, "at least one"),
        ({"packing_fractions": "0.5"}, TypeError, "real numbers"),
        ({"packing_fractions": [[0.1], [0.2, 0.3]]}, TypeError, "real numbers"),
        ({"replicas": 2}, ValueError, "replicas must be .* at least 8"),
        ({"cycles": 100.5}, ValueError, "cycles must be a whole number"),
        ({"seed": "a"}, TypeError, "seed must be"),
    ],
)
def test_refusals_come_before_any_work(arguments, error, cause, monkeypatch):
    monkeypatch.setattr(mj, "warmup", None)
    with pytest.raises(error, match=cause):
        hard_disks.equation_of_state(**{"packing_fractions": 0.5} | arguments)


@pytest.mark.slow
def test_the_command_prints_the_table_and_writes_the_pictures(tmp_path, capsys):
    command.main(["--out", str(tmp_path), "--replicas=32", "--cycles=16", "--max-cycles=1"])
    printed = capsys.readouterr().out
    assert "49.17" in printed
    assert "not equilibrated" in printed
    assert len(list(tmp_path.glob("*.png"))) == 2
