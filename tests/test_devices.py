"""What leaves the device, and where the chains are held."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from conftest import assert_normal, normal, normal_data

import mcmcjax as mj
from mcmcjax.api.settings import default_chains
from mcmcjax.core import precision

DATA = normal_data(mean=100, sd=np.geomspace(0.1, 10, 7), dimension=7)


@pytest.mark.parametrize("options", [{}, {"draws": 21, "thin": 3}, {"keep": "moments"}], ids=str)
def test_little_but_the_kept_draws_reaches_the_host(options, monkeypatch):
    sizes, device_get = [], jax.device_get

    def counting(tree):
        sizes.extend(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", counting)
    with jax.transfer_guard_device_to_host("disallow"):
        fit = mj.sample(normal, np.zeros(7), data=DATA, chains=2048, seed=1, **options)
    kept = sum(leaf.nbytes for leaf in jax.tree.leaves((fit.draws, fit.stats)))
    assert kept <= sum(sizes) < kept + 200_000
    z = (fit.moments.mean - 100) / fit.summary()["mcse"]
    assert np.abs(z).max() < 5


def test_an_accelerators_chains_follow_the_cost_and_the_devices(monkeypatch):
    monkeypatch.setattr(precision, "platform", lambda: "gpu")
    assert [default_chains(footprint, 1) for footprint in (500, 10**5, 10**8)] == [2048, 256, 16]
    assert [default_chains(10**5, devices) for devices in (3, 4, 64)] == [768, 1024, 2048]


def on_eight_devices():
    programs, compile_ = [], jax.stages.Lowered.compile
    jax.stages.Lowered.compile = lambda *a: programs.append(compile_(*a)) or programs[-1]
    fit = mj.sample(normal, np.zeros(7), data=DATA, chains=2048, seed=1)
    assert_normal(fit.draws, 100, DATA["sd"])

    target, key = mj.Target(normal, DATA), jax.random.key(0)
    starts = np.random.default_rng(0).normal(size=(2048, 7))
    kernel, states = mj.warmup(key, None, target, starts, 100, devices=8)
    end, draws, _ = mj.run(key, kernel, target, states, 20)
    assert_normal(draws, 100, DATA["sd"])
    for leaf in jax.tree.leaves((fit._sampler.run.chains.states, states, end, draws)):
        assert len(leaf.addressable_shards[0].data) == 256
    drawing = jax.jit(lambda states: mj.run(key, kernel, target, states, 20, devices=8))
    assert not re.search(
        "all-gather|all-reduce|all-to-all|collective-permute",
        drawing.lower(states).compile().as_text(),
    )
    for program in programs:
        # Only one number for each chain is ever gathered, for a median.
        gathered = re.findall(r"\[([\d,]*)\]\S* all-gather", text := program.as_text())
        assert not [shape for shape in gathered if "7" in shape.split(",")], (text[:60], gathered)


@pytest.mark.slow
def test_no_state_is_gathered_on_eight_devices():
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "JAX_NUM_CPU_DEVICES": "8",
        "JAX_PLATFORMS": "cpu",
    }
    script = "import test_devices; test_devices.on_eight_devices()"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, check=True, timeout=300
    )
