"""Other measures, settings and observables against exact answers, within 4.5 standard errors."""

import json
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest
from test_scaling import Autoregression, TwoDensityWalk, agrees

import mcmcjax as mj
from benchmarks.study_kernels import (
    InverseProblem,
    Lifted,
    LogNormalNoise,
    Oscillator,
    Persistent,
    brute_force_time,
    langevin_arrival,
)
from mcmcjax.scaling import __main__ as command
from mcmcjax.scaling import compare, curve, load, study, sweep, theory, transient
from mcmcjax.scaling.theory import gaussian
from mcmcjax.targets import Gaussian

D = 16
EFFORT = {"chains": 64, "steps": 256, "seed": 0}
FIRST_RELEASE = pathlib.Path(__file__).parent / "scaling_files" / "0.1.0"
slow = pytest.mark.slow


def finds(found, **expected):
    figures = {f"optimal_{name}": value for name, value in found.optimal.items()} | vars(found)
    return all(agrees(figures[name], v, found.errors[name]) for name, v in expected.items())


def test_momentum_is_measured_by_its_autocorrelation_where_the_jump_misleads():
    kernel = Oscillator(roughness=1.0)
    best, found = kernel.best("step_size", (0.1, 1.5)), study(kernel, dims=[D], **EFFORT)
    assert found.measure == "autocorrelation"
    assert finds(found, optimal_acceptance=best.rate, steps_per_draw=best.exact_time())
    assert "so the jump is not used" in repr(found)
    jumped = study(kernel, dims=[D], efficiency="jump", **EFFORT)
    assert not finds(jumped, optimal_acceptance=best.rate)


@slow
@pytest.mark.parametrize("kernel", [Persistent(), Lifted()], ids=["persistent", "lifted"])
def test_the_default_study_agrees_with_brute_force(kernel):
    found = study(kernel, dims=[D], seed=0)
    tuned = kernel.replace(step_size=float(found.optimal_step_size[0]))
    _, time, error = brute_force_time(tuned, Gaussian(D), 256, 2048, lags=400, seed=0)
    assert found.measure == "autocorrelation"
    assert agrees(found.steps_per_draw, time, np.hypot(error, found.errors["steps_per_draw"]))


def test_a_time_far_longer_than_the_run_is_extrapolated_and_says_so():
    options = {"step_sizes": 0.01, "efficiency": "autocorrelation"}
    measured = curve(Autoregression(), Gaussian(D), **options, **EFFORT)
    assert agrees(measured.efficiency, np.tan(0.01 / 2) ** 2, measured.efficiency_error)
    assert measured.efficiency_error < 0.1 * measured.efficiency
    assert "shorter than the correlation" in repr(measured)


def test_another_setting_and_observable_of_a_kernel_that_never_rejects():
    best = Oscillator().best("persistence", (0.01, 0.99), power=2)
    found = study(Oscillator(), dims=[D], tune="persistence", observable=jnp.square, **EFFORT)
    assert finds(found, optimal_persistence=best.persistence, steps_per_draw=best.exact_time(2))
    assert mj.plot.setting(found).get_xlabel() == "persistence"


@slow
def test_two_settings_at_once_find_the_best_noise_of_a_pseudo_marginal_walk():
    d, variance = 256, "log_estimate.variance"
    options = {"chains": 1024, "steps": 32, "efficiency": "jump", "seed": 0}
    kernel = mj.PseudoMarginal(LogNormalNoise(1.0))
    found = study(kernel, dims=[d], tune=(variance, "step_size"), **options)
    limit = theory.pseudo_marginal()
    assert finds(found, optimal_acceptance=limit.optimal_acceptance)
    assert finds(found, **{f"optimal_{variance}": theory.best_noise_variance()})


@slow
def test_a_whole_number_is_tuned():
    kernel, counts = mj.HMC(0.3, num_steps=1), np.arange(1, 9)
    found = study(kernel, dims=[D], tune="num_steps", observable=jnp.square, **EFFORT)
    # Hardly a trajectory is rejected, and x² is forgotten by the square of the turn's cosine.
    kept = np.cos(counts * 2 * np.arcsin(0.15)) ** 2
    assert found.optimal["num_steps"] == counts[np.argmin(counts * (1 + kept) / (1 - kept))]


@slow
def test_the_cost_on_a_flat_top_is_not_the_luckiest_of_a_noisy_grid():
    options = {"dims": [4], "observable": "square", **EFFORT}
    with pytest.warns(mj.SamplingWarning, match="where the range ends"):
        found = study(
            Oscillator(), tune={"step_size": (1.4, 1.7), "persistence": (0.1, 0.3)}, **options
        )
    # The least τ of x² is 1, at a quarter turn.
    assert found.steps_per_draw > 1 - 4.5 * found.errors["steps_per_draw"]


@slow
def test_an_observable_that_changes_only_by_round_off_is_refused():
    with pytest.raises(mj.scaling.NoPeak, match="never change"):
        study(Autoregression(np.pi), dims=[D], tune=None, observable="log_density", **EFFORT)


def test_a_peak_at_the_edge_of_the_range_is_no_optimum():
    with pytest.warns(mj.SamplingWarning, match="step_size = 0.2, where the range ends"):
        found = study(mj.RandomWalk(), dims=[D], tune={"step_size": (0, 0.2)}, **EFFORT)
    assert np.isnan([found.optimal_step_size, found.optimal_acceptance]).all()
    assert "has no optimum" in repr(found)


@slow
def test_a_kernel_that_does_not_keep_its_target_is_named():
    with pytest.warns(mj.SamplingWarning, match="does not keep the target"):
        study(Autoregression(0.5), InverseProblem, [D], tune=None, **EFFORT)


@slow
def test_a_population_is_studied():
    d, limit = 32, theory.side_move()
    found = study(mj.Ensemble("side"), dims=[d], seed=0)
    error = found.errors["optimal_acceptance"] + 0.1 / d
    assert agrees(found.optimal_acceptance, limit.optimal_acceptance, error)
    assert found.predictions["step_size_exponent"] == 0


@slow
def test_a_slow_tail_seen_in_a_small_dimension_is_kept_in_a_large_one():
    found = study(mj.RandomWalk(), mj.targets.Student, [32, 4096], seed=0)
    limits = found.predictions["steps_per_draw"]
    small, large = found.steps_per_draw / limits
    error = np.hypot(*found.errors["steps_per_draw"] / limits)
    jumped = found.limit.steps_per_draw(found.limit.optimal_ell, 4096) / limits[-1]
    assert abs(large - small) < 3 * error < small - jumped


@slow
def test_the_automatic_sampler_is_studied_as_it_tunes_itself():
    found = study(None, dims=[D], **EFFORT)
    assert found.kernel == "HarmonicHMC"
    assert found.gradients_per_draw < 1 / gaussian.optimum(gaussian.mala, D).efficiency - 1


@slow
def test_an_accelerators_static_loops_give_the_same_time(monkeypatch):
    options = {"dims": [D], "tune": None, **EFFORT}
    in_turn = study(Oscillator(), **options)
    monkeypatch.setattr(sweep, "platform", lambda: "gpu")
    assert study(Oscillator(), **options).steps_per_draw == pytest.approx(
        in_turn.steps_per_draw, 1e-3
    )


def test_compare_shares_random_numbers_and_keeps_names_as_text(tmp_path):
    names = r"$\one$", "../two"
    found = compare(dict.fromkeys(names, mj.RandomWalk()), Gaussian, [D], **EFFORT)
    assert found[names[0]].to_dict() == found[names[1]].to_dict()
    assert finds(
        found[names[0]], steps_per_draw=1 / gaussian.optimum(gaussian.random_walk, D).efficiency
    )
    assert all(seconds > 0 for seconds in found.seconds_per_draw.values())
    found.save(tmp_path / "compared.json")
    loaded = load(tmp_path / "compared.json")
    assert loaded.to_dict() == found.to_dict()
    assert repr(loaded) == repr(found)
    axes = mj.plot.comparison(loaded, path=tmp_path / "compared.png")
    assert [text.get_text() for text in axes[2].get_legend().get_texts()] == list(names)


@slow
def test_compare_uses_one_measure_for_all():
    found = compare({"walk": mj.RandomWalk(), "own": (Oscillator(), None)}, dims=[D], **EFFORT)
    assert {each.measure for each in found.studies.values()} == {"autocorrelation"}
    assert finds(found["own"], steps_per_draw=Oscillator().exact_time())


def test_steps_to_arrive_are_those_of_the_radius_alone(tmp_path):
    found = transient(mj.MALA(0.7), dims=[D], tune=None, chains=256, seed=0)
    assert finds(found, steps_to_arrive=langevin_arrival(0.7, D, 2**16, seed=0))
    found.save(tmp_path / "transient.json")
    assert repr(load(tmp_path / "transient.json")) == repr(found)


@slow
def test_mala_from_the_mode_needs_smaller_steps():
    found, limit = transient(mj.MALA(), dims=[256, 4096], seed=0), theory.mala_from_the_mode()
    # The terms that the limit drops are of the order 1/√d.
    slack = 256**-0.5 / 4.5
    assert agrees(found.exponent, 0.5, found.errors["exponent"] + slack)
    assert agrees(found.step_size_exponent, -0.25, found.errors["step_size_exponent"] + slack / 2)
    assert found.steps_to_arrive[-1] == pytest.approx(limit.steps(limit.optimal_ell, 4096), 0.1)


@pytest.mark.parametrize(
    ("limit", "ell", "acceptance", "digits"),
    [
        (theory.pseudo_marginal, 2.562, 0.0700, 3),
        (lambda: theory.multiple_try(tries=1), 2.381, 0.2338, 3),
        (lambda: theory.multiple_try(tries=2), 2.64, 0.32, 2),
        (lambda: theory.multiple_try(tries=5), 3.12, 0.41, 2),
        (theory.stretch_move, 2.14, 0.418, 2),
        (theory.side_move, 1.72, 0.439, 2),
        (lambda: theory.within_gibbs(share=0.25), 2 * 2.3812, 0.2338, 3),
    ],
)
def test_the_limits_of_the_walks_relatives(limit, ell, acceptance, digits):
    limit = limit()
    found = limit.optimal_ell, limit.optimal_acceptance
    assert found == pytest.approx((ell, acceptance), abs=0.5 * 10**-digits)
    assert limit.price(limit.optimal_acceptance) == pytest.approx(1, abs=1e-4)


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return all(holds(*pair) for pair in zip(whole, part, strict=True))
    return whole == part


@pytest.mark.parametrize("name", ["study", "curve", "autocorrelation", "swaps"])
def test_a_file_of_the_first_release_opens_whole(name):
    found = load(path := FIRST_RELEASE / f"{name}.json")
    assert type(found).__name__.lower() == name
    assert holds(found.to_dict(), json.loads(path.read_text()))
    assert "±" in repr(found)
    if name in ("study", "curve"):
        limit = theory.hmc() if name == "study" else theory.random_walk()
        assert found.limit.price(0.9) == pytest.approx(limit.price(0.9), 0.02)
        assert mj.plot.efficiency(found).lines


@pytest.mark.parametrize("text", ["", "[1]", '{"a": 1}', '{"curves": []}', '{"lags": "x"}'])
def test_another_file_is_refused(text, tmp_path):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match="not a whole result"):
        load(tmp_path / "other.json")


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: study(mj.MALA(), tune="stepsize"), TypeError, "one of .*'step_size'"),
        (lambda: study(mj.Ensemble(), tune="moves"), TypeError, "no numeric field named moves"),
        (lambda: study(mj.MALA(), tune=0.5), TypeError, "tune must name"),
        (
            lambda: study(mj.HMC(), tune=["step_size", "jitter", "persistence"]),
            ValueError,
            "most 2",
        ),
        (lambda: study(mj.MALA(), tune={"step_size": (2, 1)}), ValueError, "low < high"),
        (lambda: study(mj.HMC(), tune={"persistence": (2, 3)}), ValueError, "no range of values"),
        (lambda: study(mj.HMC(num_steps=2), tune="trajectory_length"), ValueError, "not both"),
        (lambda: study(None, tune="jitter"), ValueError, "tunes itself"),
        (lambda: study(mj.MALA(), lambda d: jnp.sum), TypeError, "exact draws"),
        (lambda: study(mj.MALA(), lambda x: -x.sum()), TypeError, r"Product\(log_f\)"),
        (lambda: study(mj.MALA(), observable="x**2"), TypeError, "observable must be"),
        (lambda: study(mj.MALA(), dims=D, observable=jnp.log), ValueError, "must be finite"),
        (lambda: study(mj.Ensemble(), dims=[10**4]), ValueError, "exceed the limit"),
        (lambda: curve(mj.MultipleTry(), Gaussian(D), tune="tries"), ValueError, "one real field"),
        (lambda: compare([mj.MALA()]), TypeError, "kernels by name"),
        (lambda: compare({"a": mj.MALA(), "b": mj.MALA}), TypeError, "must be an instance"),
        (lambda: transient(mj.MALA(), dims=D, start=1), ValueError, "not cold"),
        (lambda: transient(mj.MALA(), dims=D, start=[1, 2]), ValueError, "start must be"),
        (lambda: transient(mj.MALA(), share=1), ValueError, "share must be"),
    ],
)
def test_a_wrong_call_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@slow
def test_the_command_takes_a_kernel_by_its_import_path(tmp_path, capsys):
    path = f"{TwoDensityWalk.__module__}:TwoDensityWalk(step_size=0.5)"
    command.main([path, "--dims", "4", "--target", "Student(30)", "--out", str(tmp_path)])
    assert "d = 4" in capsys.readouterr().err
    assert load(tmp_path / "TwoDensityWalk.json").dims == [4]
    assert (tmp_path / "scaling.png").exists()


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("nowhere:Kernel", "Cannot import"),
        ("HMC(print(1))", "plain numbers"),
        ("math:pi", "mj.Kernel"),
    ],
)
def test_the_command_names_a_wrong_path(path, cause, tmp_path, capsys):
    with pytest.raises(SystemExit):
        command.main([path, "--out", str(tmp_path)])
    assert cause in capsys.readouterr().err
