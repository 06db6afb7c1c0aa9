"""Measurements against exact answers, within 4.5 of their own standard errors."""

import functools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import mcmcjax as mj
from mcmcjax.scaling import Product, autocorrelation, curve, study, swaps, sweep, theory
from mcmcjax.scaling import __main__ as command
from mcmcjax.scaling.measurement import Measurement
from mcmcjax.scaling.peak import fit_peak
from mcmcjax.scaling.theory import gaussian
from mcmcjax.targets import Gaussian, NarrowGaussian

# Most tests share these shapes, and so their compiled programs.
D = 16
EFFORT = {"chains": 64, "steps": 256, "seed": 0}
SIZES = np.linspace(0.3, 1.0, 6)


def agrees(value, expected, error):
    return np.all(np.abs(value - np.asarray(expected)) < 4.5 * error)


class TwoDensityWalk(mj.Kernel):
    """A random walk as a user would write it, which claims two evaluations a step."""

    step_size: float = 1e-4

    def step(self, key, target, state):
        move, test = jax.random.split(key)
        y = state.position + self.step_size * jax.random.normal(move, state.position.shape)
        proposal = mj.State(y, target(y))
        state, info = mj.accept(test, proposal.log_density - state.log_density, proposal, state)
        return state, info._replace(n_steps=2)


@pytest.mark.parametrize(
    ("kernel", "exact"), [(mj.RandomWalk(), gaussian.random_walk), (mj.MALA(), gaussian.mala)]
)
def test_curve_is_the_exact_one(kernel, exact):
    measured, exact = curve(kernel, Gaussian(D), step_sizes=SIZES, **EFFORT), exact(SIZES, D)
    assert agrees(measured.acceptance, exact.acceptance, measured.acceptance_error)
    assert agrees(measured.efficiency, exact.efficiency, measured.efficiency_error)
    assert measured.acceptance_error.max() < 0.01


def test_hmc_curve_is_the_exact_one_and_counts_gradients():
    sizes = 2 / np.arange(7, 1, -1)
    measured = curve(mj.HMC(trajectory_length=2), Gaussian(D), step_sizes=sizes, **EFFORT)
    exact = gaussian.hmc(sizes, D, trajectory_length=2)
    assert measured.gradients_per_step == pytest.approx(2 / sizes)
    assert agrees(measured.acceptance, exact.acceptance, measured.acceptance_error)
    assert agrees(measured.efficiency, exact.efficiency, measured.efficiency_error)


def test_curve_places_a_timid_run():
    measured = curve(mj.RandomWalk(step_size=0.05), Gaussian(D), seed=0)
    exact, best = gaussian.random_walk(0.05, D), gaussian.optimum(gaussian.random_walk, D)
    least = measured.optimum.steps_per_draw
    error = least.error / least.value + measured.efficiency_error[0] / measured.efficiency[0]
    assert agrees(measured.run.price * exact.efficiency / best.efficiency, 1, error)
    assert f"{measured.run.price:.2f} times the least cost" in repr(measured)

    halfway = measured.locate(acceptance=0.5)
    assert halfway.acceptance == pytest.approx(0.5, abs=0.005)
    rate = gaussian.random_walk(halfway.step_size, D).acceptance
    assert agrees(halfway.acceptance, rate, measured.acceptance_error.max())
    with pytest.raises(ValueError, match="outside the curve"):
        measured.locate(step_size=100)


def test_curve_runs_on_a_fit_with_data_and_constraints():
    def log_normal(params, centre):
        return -((jnp.log(params["rate"]) - centre) ** 2) / 2 - jnp.log(params["rate"])

    constraints, kernel = {"rate": mj.constraints.positive}, mj.RandomWalk(covariance=[1.0])
    fit = mj.sample(
        log_normal, {"rate": 1}, data=3.0, constraints=constraints, kernel=kernel, seed=0
    )
    measured = curve(fit, seed=0)
    exact = gaussian.random_walk(measured.step_sizes, 1)
    assert agrees(measured.acceptance, exact.acceptance, measured.acceptance_error)
    assert measured.run.step_size == pytest.approx(float(fit.kernel.step_size))


class Autoregression(mj.Kernel):
    """Always moves, keeps the standard normal, and has correlation ρ = cos σ."""

    step_size: float = 1.0

    def step(self, key, target, state):
        noise = jax.random.normal(key, state.position.shape)
        y = jnp.cos(self.step_size) * state.position + jnp.sin(self.step_size) * noise
        return mj.State(y, target(y)), mj.Info(acceptance_rate=jnp.ones(()))


def test_spread_of_means_gives_the_correlation_time():
    sizes = np.array([0.01, 0.3, 1.0])
    effort = {"chains": 256, "steps": 300, "seed": 0, "efficiency": "means"}
    measured = curve(Autoregression(), Gaussian(D), step_sizes=sizes, **effort)
    expected = (1 - np.cos(sizes)) / (1 + np.cos(sizes))
    assert agrees(measured.efficiency[1:], expected[1:], measured.efficiency_error[1:])
    assert np.isnan(measured.efficiency[0]), "300 steps cannot measure a time of 40,000"


def test_autocorrelation_is_the_exact_one():
    measured = autocorrelation(Autoregression(0.3), Gaussian(D), steps=40, seed=0)
    assert agrees(measured.correlation, math.cos(0.3) ** measured.lags, measured.error)


@pytest.mark.parametrize("d", [1, 4, 1000])
def test_peak_fit_has_no_bias_to_speak_of(d):
    best = gaussian.optimum(gaussian.random_walk, d)
    exact = gaussian.random_walk(np.linspace(0.2, 7, 35) / d**0.5, d)
    columns = exact.acceptance, exact.efficiency, np.ones(35)
    found = fit_peak(Measurement(exact.step_size, *(np.tile(c, (3, 1)) for c in columns)))
    assert found.acceptance.value == pytest.approx(best.acceptance, abs=3e-4)


def test_a_users_kernel_is_studied_from_a_step_size_far_off():
    dims = [4, D]
    found = study(TwoDensityWalk(), Gaussian, dims, **EFFORT)
    exact = [gaussian.optimum(gaussian.random_walk, d) for d in dims]
    costs = [2 / best.efficiency for best in exact]
    for name, expected in {
        "optimal_acceptance": [best.acceptance for best in exact],
        "optimal_step_size": [best.step_size for best in exact],
        "gradients_per_draw": costs,
        "exponent": math.log(costs[1] / costs[0], 4),
    }.items():
        assert agrees(getattr(found, name), expected, found.errors[name])
    assert found.limit is None


def test_intervals_cover_the_exact_optimum_and_are_not_too_wide():
    best, repeats = gaussian.optimum(gaussian.random_walk, D).acceptance, 40
    studies = [study(mj.RandomWalk(), dims=D, **EFFORT | {"seed": s}) for s in range(repeats)]
    low, high = np.concatenate([found.intervals["optimal_acceptance"] for found in studies]).T
    assert ((low < best) & (best < high)).sum() >= stats.binom.ppf(1e-5, repeats, 0.95)
    scores = [(s.optimal_acceptance[0] - best) / s.errors["optimal_acceptance"][0] for s in studies]
    assert np.square(scores).sum() > stats.chi2.ppf(1e-5, repeats)


@pytest.mark.parametrize(
    ("family", "limit"),
    [
        (lambda: Product(lambda x: jnp.where(abs(x) < 1, 0, -jnp.inf)), math.exp(-2)),
        (lambda: functools.partial(NarrowGaussian, narrowness=10), 0.115),
    ],
    ids=["cube", "narrow"],
)
def test_two_targets_where_the_best_acceptance_is_lower(family, limit):
    d = 64
    found = study(mj.RandomWalk(), family(), [d], seed=0)
    (rate,), (error,) = found.optimal_acceptance, found.errors["optimal_acceptance"]
    assert abs(rate - limit) < 4.5 * error + 0.5 / d < 0.234 - limit
    assert not found.predictions


def test_acceptance_on_a_product_nears_its_limit():
    d, product = 1024, Product(lambda x: x - jnp.exp(x))
    limit = theory.random_walk(product)
    sizes = limit.step_size(limit.ell([0.6, 0.2]), d)
    measured = curve(mj.RandomWalk(), product(d), step_sizes=sizes, chains=256, steps=16, seed=0)
    assert agrees(measured.acceptance, [0.6, 0.2], measured.acceptance_error + 1 / d)


def test_swaps_are_the_exact_ones_and_peak_near_their_limits():
    d = 128
    measured = swaps(None, d, seed=0)
    exact = 2 * stats.f.cdf(np.exp(-measured.spacings), d, d)
    assert agrees(measured.acceptance, exact, measured.acceptance_error)
    for best, limit in (measured.best_by_jump, 0.2338), (measured.best_by_round_trips, 0.3874):
        assert agrees(best.value, limit, best.error + 0.1 / d)


def test_an_accelerators_single_batch_gives_the_same_numbers(monkeypatch):
    measure = functools.partial(curve, mj.RandomWalk(), Gaussian(D), step_sizes=SIZES, **EFFORT)
    in_groups = measure()
    monkeypatch.setattr(sweep, "platform", lambda: "gpu")
    # Round-off may flip a rare accept test, which moves a rate by far less than its error.
    assert measure().acceptance == pytest.approx(in_groups.acceptance, abs=5e-4)


def test_totals_carry_over_from_block_to_block(monkeypatch):
    measure = functools.partial(curve, mj.RandomWalk(), Gaussian(D), step_sizes=SIZES, **EFFORT)
    whole = measure()
    monkeypatch.setattr(sweep, "_LONGEST_BLOCK", 100)
    assert measure().efficiency == pytest.approx(whole.efficiency, rel=1e-5)


def test_input_as_users_write_it_and_a_recorded_seed_repeat_a_study():
    first = study(mj.RandomWalk(), dims=[D], chains=64, steps=256)
    again = study(
        mj.RandomWalk(), dims=np.array([1.0 * D]), chains=64.0, steps=256, seed=first.seed
    )
    assert again.to_dict() == first.to_dict()


class Stuck(mj.Kernel):
    step_size: float = 1.0

    def step(self, key, target, state):
        return state, mj.Info(acceptance_rate=jnp.zeros(()))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: study(mj.MALA), TypeError, "must be an instance"),
        (lambda: study(mj.Kernel()), TypeError, "field named step_size"),
        (lambda: study(mj.MALA(), lambda x: -(x**2)), TypeError, r"Product\(log_f\)"),
        (lambda: study(mj.MALA(), Gaussian(3)), TypeError, "must map a dimension"),
        (lambda: study(mj.MALA(), dims=[4, 4]), ValueError, "different dimensions"),
        (lambda: study(mj.MALA(), dims=[1e9]), ValueError, "exceed the limit"),
        (lambda: study(mj.MALA(), efficiency="ess"), ValueError, "efficiency must be"),
        (lambda: study(Stuck(), dims=[D], **EFFORT), ValueError, "do not move"),
        (lambda: curve(mj.MALA(), lambda x: -x @ x), TypeError, "start in equilibrium"),
        (lambda: curve(mj.MALA(), Gaussian(2), np.ones((9, 2))), ValueError, "all one point"),
        (lambda: curve(mj.MALA(), Gaussian(2), np.ones(2)), ValueError, "at least 8 draws"),
        (lambda: curve(mj.MALA(), Gaussian(2), step_sizes=[0, 1]), ValueError, "step_sizes"),
        (lambda: autocorrelation(mj.MALA(), Gaussian(2), steps=5), ValueError, "a step_size"),
        (lambda: swaps(mj.targets.Student(1, 1), 1), ValueError, "cannot be normalised at β"),
        (lambda: mj.plot.cost([1.0]), TypeError, "takes one or more Study"),
    ],
)
def test_a_wrong_call_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_the_command_prints_saves_and_draws(tmp_path, capsys, monkeypatch):
    from matplotlib import pyplot

    monkeypatch.setattr(command, "KERNELS", [mj.MALA()])
    command.main(["--dims", "4", "--out", str(tmp_path)])
    printed, saved = capsys.readouterr().out, json.loads((tmp_path / "MALA.json").read_text())
    assert "MALA at its best step size" in printed
    best = gaussian.optimum(gaussian.mala, 4).acceptance
    assert agrees(saved["optimal_acceptance"][0], best, saved["errors"]["optimal_acceptance"][0])
    assert saved["exponent"] is None
    for name in "scaling.png", "autocorrelation.png":
        assert pyplot.imread(tmp_path / name).std() > 0
    pyplot.close("all")
