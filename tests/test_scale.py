"""Many chains in bounded memory: moments, groups, threads, devices and processes."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import assert_normal, assert_same, normal, normal_data

import mcmcjax as mj
from mcmcjax.api import placement

# Most runs here have a fixed length, too short to be judged.
pytestmark = pytest.mark.filterwarnings("ignore::mcmcjax.SamplingWarning")
UNTUNED = {"kernel": mj.HMC(step_size=0.9), "warmup": 0, "draws": 150, "seed": 1}


def fit_normal(dimension=2, data=None, **options):
    data = normal_data(dimension=dimension) if data is None else data
    return mj.sample(normal, np.zeros(dimension), data=data, **options)


@pytest.mark.parametrize("count", [8, 512])
def test_moments_agree_with_the_draws(count):
    options = {"kernel": mj.MALA(), "draws": 40_000 // count, "chains": count, "seed": 1}
    options |= {"data": normal_data(mean=1e4, sd=2), "dtype": "float32"}
    full, lean = fit_normal(**options), fit_normal(keep="moments", **options)
    assert (lean.draws, lean.stats) == (None, {})
    np.testing.assert_allclose(lean.moments.mean, full.moments.mean, rtol=1e-12)
    np.testing.assert_allclose(lean.moments.variance, full.moments.variance, rtol=1e-9)
    # An ESS from at least 128 batches has a relative error of √(2/128).
    ratio = lean.summary()["ess_bulk"] / full.summary()["ess_bulk"]
    assert np.abs(np.log(ratio)).max() < 5 * (2 / 128) ** 0.5
    assert "q50" not in str(lean.summary())


def test_moments_stop_when_converged_and_see_modes():
    fit = fit_normal(keep="moments", seed=1)
    assert np.abs(fit.moments.mean / fit.summary()["mcse"]).max() < 5
    assert fit.summary()["ess_tail"].min() >= 1000
    options = {"starts": [-20, 20] * 4, "kernel": mj.HMC(), "keep": "moments", "seed": 1}
    with pytest.raises(mj.SamplingError, match="multimodal"):
        mj.sample(lambda x: -((abs(x) - 20) ** 2), **options)


@pytest.mark.parametrize("dimension", [2, 300], ids=["host_noise", "device_noise"])
def test_untuned_draws_do_not_depend_on_how_the_work_is_cut(dimension, monkeypatch):
    options = {**UNTUNED, "kernel": mj.HMC(step_size=0.3), "chains": 31, "draws": 400}
    monkeypatch.setattr(placement, "count_cores", lambda: 1)
    whole = fit_normal(dimension, observe=first, **options)
    monkeypatch.setattr(placement, "_MOST_SAMPLING_ROWS", 7)
    monkeypatch.setattr(placement, "count_cores", lambda: 3)
    monkeypatch.setattr(placement, "_LEAST_WORK_FOR_A_CORE", 1)
    monkeypatch.setattr(placement, "working_memory", lambda device: 8 * 25 * dimension * 8)
    cut = fit_normal(dimension, observe=first, **options)
    np.testing.assert_allclose(cut.draws, whole.draws, atol=1e-9)


def first(x):
    return x[0]


def test_threads_pool_their_tuning(monkeypatch):
    monkeypatch.setattr(placement, "count_cores", lambda: 3)
    monkeypatch.setattr(placement, "_LEAST_WORK_FOR_A_CORE", 1)
    data = normal_data(mean=50, sd=np.array([1e-3, 10]))
    fit = fit_normal(data=data, seed=1)
    assert_normal(fit.draws, data["mean"], data["sd"])
    assert_same(fit_normal(data=data, seed=1).draws, fit.draws)


SCRIPT = """
import sys, jax, numpy as np
path, *distributed = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 1 if distributed else 4)
if distributed:
    address, index = distributed
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
from test_scale import UNTUNED, fit_normal, normal_data
data = normal_data(mean=5, sd=np.array([0.01, 10]))
tuned = fit_normal(data=data, chains=19, store=path + "/store")
untuned = fit_normal(chains=19, **UNTUNED)
np.savez(f"{path}/{jax.process_index()}", tuned=tuned.draws, untuned=untuned.draws)
"""


def run_scripts(path, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SCRIPT, str(path)]
    processes = [subprocess.Popen([*command, *own], env=environment) for own in arguments]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    results = [dict(np.load(path / f"{index}.npz")) for index in range(len(processes))]
    assert_normal(results[0]["tuned"], 5, np.array([0.01, 10]))
    assert_same(mj.load(path / "store").draws, results[0]["tuned"])
    np.testing.assert_allclose(
        results[0]["untuned"], fit_normal(chains=19, **UNTUNED).draws, atol=1e-9
    )
    return results


@pytest.mark.slow
def test_four_devices(tmp_path):
    run_scripts(tmp_path, [])


@pytest.mark.slow
def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    assert_same(*run_scripts(tmp_path, [address, "0"], [address, "1"]))


def walk(key, x):
    return x + jax.random.normal(key, x.shape)


KERNELS = [
    *(
        kind()
        for kind in (mj.RandomWalk, mj.MALA, mj.Barker, mj.NUTS, mj.HalvingHMC, mj.Independence)
    ),
    mj.HarmonicHMC(covariance="low_rank"),
    mj.Gibbs({"x": mj.HMC(), "y": mj.Conditional(lambda key, p: walk(key, 0 * p["y"]))}, "random"),
    mj.Tempering(
        mj.Gibbs(
            {"z": mj.Enumerate(), "x": mj.HMC(), "y": mj.MetropolisHastings(walk)},
        )
    ),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
def test_kernels_and_their_warm_up_lower_for_accelerators(kernel):
    def log_density(p):
        return sum(-jnp.sum((1.0 * leaf) ** 2) for leaf in p.values())

    def program(key, starts):
        tuned, states = mj.warmup(key, kernel, log_density, starts, 100)
        return mj.run(key, tuned, log_density, states, 10)[1]

    starts = {"x": np.zeros((8, 3), np.float32), "y": np.zeros(8, np.float32)}
    if isinstance(kernel, mj.Tempering):
        starts["z"] = np.zeros((8, 10), bool)
    export = jax.export.export(jax.jit(program), platforms=["cuda", "tpu"])
    text = export(jax.random.key(0), starts).mlir_module()
    assert "stablehlo.while" in text
    assert "callback" not in text
    assert "f64" not in text


def wide_model(p, x):
    centre = p["mu"] + 0.1 * p["k"].sum()
    return -jnp.log1p((x - centre) ** 2).mean() - p["mu"] ** 2


@pytest.mark.parametrize(
    "kernel",
    [
        mj.Gibbs({"mu": mj.HMC(), "k": mj.Enumerate()}),
        mj.Tempering(mj.Gibbs({"mu": mj.MALA(), "k": mj.Enumerate()}), rungs=32),
    ],
    ids=["enumeration", "tempering"],
)
def test_the_memory_budget_counts_rungs_and_enumerated_values(kernel, monkeypatch):
    budget, used, compile_ = 20_000_000, [], jax.stages.Lowered.compile
    monkeypatch.setattr(placement, "working_memory", lambda device: budget)

    def measured(*arguments, **keywords):
        used.append((program := compile_(*arguments, **keywords)).memory_analysis())
        return program

    monkeypatch.setattr(jax.stages.Lowered, "compile", measured)
    options = {"constraints": {"k": mj.constraints.integer(0, 40)}, "warmup": 0, "draws": 1}
    x = np.linspace(-1, 1, 20_000)
    mj.sample(wide_model, {"mu": 0, "k": [0, 1]}, data=x, kernel=kernel, seed=1, **options)
    assert 0 < max(each.temp_size_in_bytes for each in used) < budget
