"""Runs that stream to a store, die, and go on."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from conftest import assert_same, normal, normal_data, standard_normal

import mcmcjax as mj
from mcmcjax.api import placement
from mcmcjax.api.progress import Progress

# Most runs here have a fixed length, too short to be judged.
pytestmark = pytest.mark.filterwarnings("ignore::mcmcjax.SamplingWarning")
FIXTURE = Path(__file__).with_name("stores") / "format1"


def fit_normal(**options):
    return mj.sample(normal, [0, 0], **{"data": normal_data(), "seed": 1, **options})


@pytest.fixture(autouse=True)
def short_blocks():
    """So that small runs have many places to stop at."""
    with (
        mock.patch.object(placement, "_MOST_ROWS", 64),
        mock.patch.object(placement, "_MOST_SAMPLING_ROWS", 64),
    ):
        yield


@pytest.fixture
def stop_after(monkeypatch):
    """Press Ctrl-C once the next run has made some blocks."""

    def arrange(blocks):
        count = iter(range(blocks))

        def show(self, step):
            if next(count, None) is None:
                monkeypatch.undo()
                raise KeyboardInterrupt

        monkeypatch.setattr(Progress, "show", show)

    return arrange


def test_a_store_opens_with_load_and_with_xarray(tmp_path):
    fit = fit_normal(store=tmp_path / "run")
    loaded = mj.load(tmp_path / "run")
    assert_same((loaded.draws, loaded.stats), (fit.draws, fit.stats))
    assert_same(fit.draws, fit_normal().draws)
    assert str(loaded.summary()) == str(fit.summary())
    assert (loaded.seed, loaded.cost, loaded.problems) == (1, fit.cost, [])
    tree = xarray.open_datatree(tmp_path / "run", engine="zarr")
    assert tree["posterior"]["x"].dims == ("chain", "draw", "x_dim_0")
    np.testing.assert_array_equal(tree["posterior"]["x"], fit.draws)
    np.testing.assert_array_equal(tree["sample_stats"]["diverging"], fit.stats["diverging"])
    with pytest.raises(ValueError, match="read-only"):
        loaded.extend(draws=1)


def funnel(x):
    return mj.targets.Funnel(6)(x)


CALLS = {
    "automatic": lambda **o: fit_normal(ess=8000, **o),
    "moments": lambda **o: fit_normal(keep="moments", draws=400, warmup=100, thin=2, **o),
    "escalating": lambda **o: mj.sample(
        funnel, np.zeros(6), ess=400, reparameterize=False, **{"seed": 1, **o}
    ),
}


@pytest.mark.parametrize(("name", "blocks"), [("automatic", 2), ("moments", 3), ("escalating", 12)])
def test_a_run_stopped_again_and_again_ends_as_an_unbroken_one(name, blocks, tmp_path, stop_after):
    whole, stops, options = CALLS[name](), 0, {}
    for stops in range(7):
        if stops < 6:
            stop_after(blocks)
        try:
            fit = CALLS[name](store=tmp_path, **options)
            break
        except mj.Interrupted as interrupted:
            assert [problem.kind for problem in interrupted.fit.problems] == ["unfinished"]
            assert mj.load(tmp_path).problems == interrupted.fit.problems
            options = {"seed": None}
    assert stops >= 3
    assert_same((fit.draws, fit.stats, fit.moments), (whole.draws, whole.stats, whole.moments))
    assert_same(mj.load(tmp_path).moments, whole.moments)
    assert fit.tuning.events == whole.tuning.events
    assert isinstance(fit.kernel, mj.HalvingHMC) == (name == "escalating")


def test_ctrl_c_keeps_what_was_drawn(stop_after):
    options = {"kernel": mj.MALA(), "warmup": 0, "draws": 1000}
    stop_after(3)
    with pytest.raises(KeyboardInterrupt) as raised:
        fit_normal(**options)
    fit = raised.value.fit
    assert 0 < fit.draws.shape[1] < 1000
    assert_same(fit.extend(draws=1000 - fit.draws.shape[1]).draws, fit_normal(**options).draws)


SCRIPT = """
import sys, mcmcjax as mj
from mcmcjax.api import placement
from mcmcjax.api import storage
from conftest import normal, normal_data
storage.CHECKPOINT_SECONDS, storage.MOST_SHARE_OF_TIME = 0.0, 100.0
placement._MOST_ROWS = 64
mj.sample(normal, [0, 0], data=normal_data(), seed=1, draws=2000, store=sys.argv[1])
"""


def test_a_killed_run_resumes_and_holds_its_store_until_then(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    for checkpoint in 3, 20:
        with subprocess.Popen([sys.executable, "-c", SCRIPT, tmp_path], env=environment) as process:
            while not any(int(p.stem) >= checkpoint for p in tmp_path.glob("checkpoints/*")):
                assert process.poll() is None
                time.sleep(0.02)
            process.send_signal(signal.SIGSTOP)
            try:
                with pytest.raises(mj.StoreError, match="another run"):
                    fit_normal(draws=2000, store=tmp_path)
            finally:
                process.kill()
        assert mj.load(tmp_path).problems[0].kind == "unfinished"
    assert_same(fit_normal(draws=2000, store=tmp_path).draws, fit_normal(draws=2000).draws)


def test_extend_goes_into_the_store(tmp_path):
    fit = fit_normal(draws=400, store=tmp_path)
    longer = fit.extend(draws=100)
    assert_same(mj.load(tmp_path).draws, longer.draws)
    with pytest.raises(mj.StoreError, match="gone on"):
        fit.extend(draws=50)
    assert fit_normal(draws=400, store=tmp_path).extend(draws=1).draws.shape[1] == 501


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_another_run_is_refused_and_nothing_is_overwritten(tmp_path):
    def log_density(x, data):
        return normal(x, data) + slope * x[0]

    def call(init=(0, 0), **options):
        options = {"data": normal_data(), "seed": 1, "store": tmp_path, **options}
        return mj.sample(log_density, list(init), **options)

    slope = 0.0
    call()
    before = contents(tmp_path)
    for options, cause in [
        ({"data": normal_data(mean=1e-9)}, "data"),
        ({"seed": 2}, "seed"),
        ({"ess": 2000}, "ess"),
        ({"init": (0, 1)}, "starts"),
        ({"kernel": mj.HMC(target_acceptance=0.8)}, "kernel"),
        ({"observe": jnp.abs}, "observe"),
    ]:
        with pytest.raises(mj.StoreError, match=f"differs in {cause}\\."):
            call(**options)
    slope = 0.5
    with pytest.raises(mj.StoreError, match="differs in model"):
        call()
    assert contents(tmp_path) == before


def test_a_path_that_holds_something_else_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    for path in tmp_path, tmp_path / "thesis.tex":
        with pytest.raises(mj.StoreError, match="something other"):
            fit_normal(store=path, chains=4)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    with pytest.raises(mj.StoreError, match="no run"):
        mj.load(tmp_path / "missing")


def test_names_stay_inside_the_store(tmp_path):
    names = ["../up", "a/b", "Sigma", "sigma", "chain", "zarr.json", "..", "σ"]
    fit = mj.sample(
        lambda p: sum(map(standard_normal, p.values())),
        dict.fromkeys(names, 0),
        store=tmp_path / "s",
        seed=1,
    )
    assert_same(mj.load(tmp_path / "s").draws, fit.draws)
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    assert len(xarray.open_datatree(tmp_path / "s", engine="zarr")["posterior"].data_vars) == 8


@pytest.fixture
def stopped(tmp_path, stop_after, monkeypatch):
    """A store with two checkpoints that hold draws."""
    for blocks in 20, 5:
        stop_after(blocks)
        with pytest.raises(KeyboardInterrupt):
            fit_normal(draws=3000, store=tmp_path)
    return tmp_path


def test_a_truncated_checkpoint_falls_back_on_the_one_before(stopped):
    newest = max(stopped.glob("checkpoints/*"), key=lambda path: int(path.stem))
    os.truncate(newest, newest.stat().st_size // 2)
    with pytest.warns(UserWarning, match=f"damaged.*{newest.name}"):
        assert mj.load(stopped).draws.shape[1] > 0
        assert_same(fit_normal(draws=3000, store=stopped).draws, fit_normal(draws=3000).draws)


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 100), Path.unlink])
def test_damaged_draws_are_an_error(stopped, damage):
    damage(stopped / "posterior/x/c/0/0/0")
    with pytest.raises(mj.StoreError, match=r"damaged.*posterior.x"):
        mj.load(stopped)


def test_a_full_disk_is_an_error_that_keeps_the_last_checkpoint(stopped, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = mj.load(stopped).draws
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        with pytest.raises(mj.StoreError, match="No space left") as raised:
            fit_normal(draws=3000, store=stopped)
    assert raised.value.fit.draws.shape[1] >= before.shape[1]
    assert_same(mj.load(stopped).draws, before)
    assert_same(fit_normal(draws=3000, store=stopped).draws, fit_normal(draws=3000).draws)


def test_format_1_still_opens():
    fit = mj.load(FIXTURE)
    assert fit.draws["scale"]["sigma"].shape == (2, 6, 2)
    assert fit.draws["up"].dtype == bool
    assert (fit.seed, fit.problems[0].kind) == (7, "not_converged")
    assert fit.summary().names == ["mu", "scale.sigma[0]", "scale.sigma[1]", "up"]
    # The stored density is that of the stored draws.
    mu, sigma = fit.draws["mu"], fit.draws["scale"]["sigma"]
    expected = -(mu**2) / 2 + (np.log(sigma) - sigma).sum(-1) + fit.draws["up"]
    np.testing.assert_allclose(fit.stats["lp"], expected)


def test_a_later_format_is_refused(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "mcmcjax.json").write_text(json.dumps({"format": 99, "run": {}}))
    with pytest.raises(mj.StoreError, match="format 99"):
        mj.load(tmp_path)
