"""A fit that is saved after the fact, and goes on once it is loaded with its target."""

import errno
import json
import os
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from conftest import assert_same, normal, normal_data

import mcmcjax as mj

pytestmark = pytest.mark.filterwarnings("ignore::mcmcjax.SamplingWarning")
TARGET = mj.Target(normal, normal_data())
slow = pytest.mark.slow


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def fit():
    return mj.sample(TARGET, [0, 0], seed=1)


def test_a_loaded_fit_goes_on_as_the_saved_one_and_writes_nothing(fit, tmp_path):
    fit.save(tmp_path)
    before, loaded = contents(tmp_path), mj.load(tmp_path, target=TARGET)
    assert str(loaded.summary()) == str(fit.summary()) and loaded.cost == fit.cost
    longer = loaded.extend(draws=50)
    assert_same(longer.draws, fit.extend(draws=50).draws)
    assert_same(loaded.predict(lambda key, x, data: x + data["sd"]), fit.draws + 1)
    assert contents(tmp_path) == before
    assert_same(mj.sample(TARGET, [0, 0], store=tmp_path).draws, fit.draws)
    longer.save(tmp_path.with_name("longer"))
    assert_same(mj.load(tmp_path.with_name("longer")).draws, longer.draws)


def test_nothing_is_overwritten_and_a_failure_frees_the_path(fit, tmp_path, monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", no_space)
        with pytest.raises(mj.StoreError, match="No space"):
            fit.save(tmp_path / "run")
    fit.save(tmp_path / "run")
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for path in tmp_path / "run", tmp_path / "notes.txt", tmp_path:
        with pytest.raises(mj.StoreError, match="holds"):
            fit.save(path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("is_whole", [True, False])
def test_another_target_is_refused(fit, is_whole, tmp_path):
    (fit if is_whole else pickle.loads(pickle.dumps(fit))).save(tmp_path)
    for other in mj.Target(normal, normal_data(mean=0.1)), lambda x: x.sum(), lambda p: p["x"]:
        with pytest.raises(ValueError, match="Pass what was sampled"):
            mj.load(tmp_path, target=other)


def test_a_store_of_another_release_predicts_but_does_not_go_on(fit, tmp_path):
    fit.save(tmp_path)
    identity = json.loads((tmp_path / "mcmcjax.json").read_text())
    identity["run"]["release"] = "mcmcjax 0.1.0"
    (tmp_path / "mcmcjax.json").write_text(json.dumps(identity))
    loaded = mj.load(tmp_path, target=TARGET)
    assert_same(loaded.predict(lambda key, x, data: x + data["sd"]), fit.draws + 1)
    with pytest.raises(ValueError, match=r"written by mcmcjax 0\.1\.0"):
        loaded.extend(draws=1)


class Point(NamedTuple):
    second: float
    first: float


def at_a_point(p):
    return -(p.first**2) / 2 - (p.second - 3) ** 2


@slow
@pytest.mark.parametrize(
    ("call", "again"),
    [
        ({"kernel": mj.MALA(target_acceptance=0.6), "thin": 2, "keep": "moments"}, []),
        ({"kernel": mj.Gibbs({"first": mj.HMC(), "second": mj.RandomWalk(0.5)})}, []),
        ({"observe": lambda p: p.first + p.second, "dtype": "float32"}, ["observe"]),
    ],
)
def test_other_calls_go_on(call, again, tmp_path):
    fit = mj.sample(at_a_point, Point(0, 0), draws=100, seed=1, store=tmp_path, **call)
    with pytest.raises(ValueError, match="init="):
        mj.load(tmp_path, at_a_point)
    for name in again:
        with pytest.raises(ValueError, match=f"needs its {name}="):
            mj.load(tmp_path, at_a_point, init=Point(1, 1)).extend(draws=10)
    loaded = mj.load(tmp_path, at_a_point, init=Point(1, 1), **{name: call[name] for name in again})
    assert_same(loaded.extend(draws=10).moments, fit.extend(draws=10).moments)


@slow
def test_an_imported_mixture_goes_on_and_predicts(tmp_path):
    from test_summation import Y, mixture

    fit = mj.sample(mj.from_numpyro(mixture, Y), seed=0)
    fit.save(tmp_path)
    loaded = mj.load(tmp_path, mj.from_numpyro(mixture, Y.copy()))
    assert_same(loaded.extend(draws=20).draws, fit.extend(draws=20).draws)
    assert_same(loaded.predict(seed=1), fit.predict(seed=1))
    with pytest.raises(ValueError, match="differs in model"):
        mj.load(tmp_path, mj.from_numpyro(mixture, Y + 1))
