"""Stores that lose their power, their writer or their files, and those of other releases."""

import errno
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray
from conftest import assert_same, standard_normal

import mcmcjax as mj
from mcmcjax.store import Checkpoint, Codec, Store, arrays

pytestmark = pytest.mark.filterwarnings("ignore::mcmcjax.SamplingWarning")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc, or forks.")
STORES = Path(__file__).with_name("stores")


def contents(root):
    return {p.relative_to(root): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def opened(root):
    return xarray.open_datatree(root, engine="zarr").load()


class Disk:
    """What a power cut would leave, noted at each sync. Unsynced files come back empty."""

    def __init__(self, top):
        self.top, self.step, self.cuts = top, 0, []
        self._synced = {}
        self._held = []  # open descriptors, which keep the system from reusing an inode's number

    def fsync(self, descriptor):
        path = Path(f"/proc/self/fd/{descriptor}")
        self.cut()
        self._held.append(os.dup(descriptor))
        content = self._entries(path) if path.is_dir() else path.read_bytes()
        self._synced[os.fstat(descriptor).st_ino] = content

    def cut(self):
        """Names may reach the disk early: those in no directory, in all, or in the checkpoints'."""
        for early in lambda p: False, lambda p: True, lambda p: p.name == "checkpoints":
            files = dict(self._files(self.top, self.top.stat().st_ino, early))
            files.pop(Path("run/mcmcjax.partial"), None)
            if (self.step, files) not in self.cuts:
                self.cuts.append((self.step, files))

    def close(self):
        for descriptor in self._held:
            os.close(descriptor)

    def _entries(self, path):
        return {entry.name: (entry.inode(), entry.is_dir()) for entry in os.scandir(path)}

    def _files(self, path, inode, early):
        is_early = early(path) and path.is_dir()
        entries = self._entries(path) if is_early else self._synced.get(inode, {})
        for name, (child, is_directory) in entries.items():
            if is_directory:
                yield from self._files(path / name, child, early)
            else:
                yield (path / name).relative_to(self.top), self._synced.get(child, b"")


def checkpoint(step, draws):
    return Checkpoint({"step": step}, {"posterior": {"x": draws}}, None)


def read(root):
    store = Store(root, Codec())
    return store, store.identity() and store.latest(lambda _: None, with_state=True)


@linux_only
def test_a_power_cut_at_any_point_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_MOST_DRAWS_PER_CHUNK", 4)
    first, second = np.random.default_rng(0).normal(size=(2, 2, 6))
    # A chunk fills in two goes, and then a retuning discards the draws.
    history = [first[:, :0], first[:, :3], first, second[:, :0], second[:, :5]]
    (tmp_path / "live").mkdir()
    disk, store = Disk(tmp_path / "live"), Store(tmp_path / "live/run", Codec())
    with monkeypatch.context() as patch, store.locked():
        patch.setattr(os, "fsync", disk.fsync)
        store.create({"release": "any"})
        for step, draws in enumerate(history):
            store.write(checkpoint(step, draws), finished=False)
            disk.step = step + 1
            disk.cut()
    disk.close()

    assert len(disk.cuts) > 4 * len(history)
    for number, (written, files) in enumerate(disk.cuts):
        root = put(tmp_path / str(number), files) / "run"
        with warnings.catch_warnings(action="error"):
            _, found = read(root)
        if found is None:
            assert written == 0
            continue
        step = found.report["step"]
        assert step in (written - 1, written)
        assert_same(found.groups["posterior"]["x"], history[step])
        if (root / "zarr.json").exists() and "posterior" in (tree := opened(root)):
            assert any(np.array_equal(tree["posterior/x"], draws) for draws in history)


def test_the_checkpoint_before_a_retuning_is_not_left_without_its_draws(tmp_path):
    store, draws = Store(tmp_path, Codec()), np.ones((2, 5))
    store.create({"release": "any"})
    for step, length in enumerate([0, 5, 0]):
        store.write(checkpoint(step, draws[:, :length]), finished=False)
    assert not (tmp_path / "posterior").exists()
    (tmp_path / store.checkpoint_name).write_bytes(b"")
    with pytest.warns(UserWarning, match="damaged"):
        assert read(tmp_path)[1].report == {"step": 2}


def test_a_checkpoint_syncs_no_more_as_the_store_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_MOST_DRAWS_PER_CHUNK", 4)
    syncs, counts, store = [], [], Store(tmp_path, Codec())
    monkeypatch.setattr(os, "fsync", syncs.append)
    for length in 4, 6, 400, 402:
        syncs.clear()
        store.write(checkpoint(0, np.ones((2, length, 3))), finished=False)
        counts.append(len(syncs))
    assert 0 < counts[1] == counts[3] < counts[2]


def test_zeros_replace_the_draws_that_a_dead_writer_left(tmp_path):
    store = Store(tmp_path, Codec())
    store.create({"release": "any"})
    store.write(checkpoint(0, np.zeros((2, 1))), finished=False)
    (tmp_path / "posterior/x/c/0/0").write_bytes(np.ones((2, 1024)).tobytes())
    store.write(checkpoint(1, np.zeros((2, 2))), finished=False)
    assert_same(read(tmp_path)[1].groups["posterior"]["x"], np.zeros((2, 2)))


FORKING = """
import multiprocessing, os, sys, time
from mcmcjax.store import Codec, Store

def linger(ready):
    print(os.getpid(), flush=True)
    ready.set()
    time.sleep(60)

with Store(sys.argv[1], Codec()).locked():
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    context.Process(target=linger, args=[ready]).start()
    ready.wait()
    time.sleep(60)
"""


@linux_only
def test_a_forked_child_does_not_keep_the_lock_of_a_dead_run(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command, store = [sys.executable, "-c", FORKING, tmp_path], Store(tmp_path, Codec())
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        child = int(process.stdout.readline())
        try:
            with pytest.raises(mj.StoreError, match="another run"), store.locked():
                pass
            process.kill()
            process.wait()
            with store.locked():
                assert Path(f"/proc/{child}").exists()
        finally:
            process.kill()
            os.kill(child, signal.SIGKILL)


@linux_only
def test_a_file_system_without_locks_is_refused(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(mj.StoreError, match="without locks"), Store(tmp_path, Codec()).locked():
        pass


def call(store, **options):
    options = {"kernel": mj.RandomWalk(), "warmup": 0, "draws": 20, **options}
    return mj.sample(standard_normal, [0, 0], store=store, **options)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A finished fit, and its store's files."""
    root = tmp_path_factory.mktemp("whole")
    return call(root, seed=1, chains=2), contents(root)


DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "list": lambda path: path.write_text("[]"),
    "object": lambda path: path.write_text('{"attributes": 1}'),
    "missing": Path.unlink,
}
each_damage = pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)


@each_damage
def test_zarr_metadata_and_coordinates_are_named_and_repaired(whole, tmp_path, damage):
    fit, files = whole
    put(tmp_path, files)
    for name in files:
        if name.name == "zarr.json" or name.parts[1:2] in [("chain",), ("draw",), ("x_dim_0",)]:
            damage(tmp_path / name)
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match="damaged.*posterior/x/zarr.json"):
        assert_same(mj.load(tmp_path).draws, fit.draws)
    assert contents(tmp_path) == before
    assert_same(call(tmp_path).draws, fit.draws)
    assert contents(tmp_path) == files


def test_metadata_that_misdescribes_the_draws_is_not_believed(whole, tmp_path):
    fit, files = whole
    for path in put(tmp_path, files).rglob("zarr.json"):
        path.write_bytes(path.read_bytes().replace(b"little", b"big"))
    assert_same(mj.load(tmp_path).draws, fit.draws)
    longer = call(tmp_path)
    (tmp_path / "posterior/chain/c/0").write_bytes(b"")
    longer = longer.extend(draws=5)
    posterior = opened(tmp_path)["posterior"]
    np.testing.assert_array_equal(posterior["x"], longer.draws)
    assert (posterior["chain"].values.tolist(), posterior["draw"][-1]) == ([0, 1], 24)


def edit_run(path, **changes):
    content = json.loads(path.read_text())
    run = {key: value for key, value in (content["run"] | changes).items() if value is not ...}
    path.write_text(json.dumps(content | {"run": run}))


@pytest.mark.parametrize(
    "damage",
    [
        *DAMAGES.values(),
        lambda path: path.write_text('{"format": 1, "run": {}}'),
        lambda path: path.write_text('{"format": "1", "run": []}'),
    ],
)
def test_a_damaged_identity_is_named(whole, tmp_path, damage):
    damage(put(tmp_path, whole[1]) / "mcmcjax.json")
    before = contents(tmp_path)
    for use in mj.load, call, lambda path: call(path, seed=1, chains=2):
        with pytest.raises(mj.StoreError, match=r"damaged: mcmcjax\.json"):
            use(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("changes", [{"model": ...}, {"seed": [-1, 2]}, {"chains": "2"}])
def test_an_identity_with_a_bad_field_resumes_nothing(whole, tmp_path, changes):
    edit_run(put(tmp_path, whole[1]) / "mcmcjax.json", **changes)
    with pytest.raises(mj.StoreError, match=r"damaged: mcmcjax\.json"):
        call(tmp_path)


def with_member(section, text):
    def damage(path):
        with np.load(io.BytesIO(path.read_bytes())) as archive:
            np.savez(path, **{**archive, section: np.frombuffer(text, "u1")})

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        *DAMAGES.values(),
        *itertools.starmap(with_member, itertools.product(["report", "index"], [b"[]", b"{}"])),
        with_member("index", b'{"dict": []}'),
    ],
)
def test_a_damaged_checkpoint_is_named(whole, tmp_path, damage):
    fit, files = whole
    paths = sorted(put(tmp_path, files).glob("checkpoints/*"), key=lambda path: int(path.stem))
    damage(paths[-1])
    with pytest.warns(UserWarning, match=f"damaged.*{paths[-1].name}"):
        assert mj.load(tmp_path).problems[0].kind == "unfinished"
        assert_same(call(tmp_path).draws, fit.draws)
    np.testing.assert_array_equal(opened(tmp_path)["posterior/x"], fit.draws)


def test_a_store_without_a_whole_checkpoint_is_not_begun_again(whole, tmp_path):
    shutil.rmtree(put(tmp_path, whole[1]) / "checkpoints")
    before = contents(tmp_path)
    for use in mj.load, call:
        with pytest.raises(mj.StoreError, match=r"damaged.*checkpoints/\d+\.npz"):
            use(tmp_path)
    assert contents(tmp_path) == before


def test_a_state_of_the_wrong_form_is_named(whole, tmp_path):
    state = b'{"dict": [["dtype", "float64"], ["run", {"dict": []}]]}'
    for path in put(tmp_path, whole[1]).glob("checkpoints/*"):
        with_member("state", state)(path)
    with pytest.raises(mj.StoreError, match=r"damaged: checkpoints/\d+\.npz"):
        call(tmp_path)


def test_a_fit_does_not_extend_another_run_in_its_place(tmp_path):
    fit = call(tmp_path / "run", seed=1, chains=2)
    shutil.rmtree(tmp_path / "run")
    call(tmp_path / "run", seed=2, chains=2)
    with pytest.raises(mj.StoreError, match="no longer holds"):
        fit.extend(draws=5)


def test_another_release_is_named_and_its_store_is_left_alone(tmp_path):
    shutil.copytree(STORES / "format1_unfinished", tmp_path, dirs_exist_ok=True)
    edit_run(tmp_path / "mcmcjax.json", release="mcmcjax 0.1.0, JAX 0.10.2")
    (tmp_path / "mcmcjax.lock").unlink()
    before = contents(tmp_path)
    with pytest.raises(mj.StoreError, match=r"by mcmcjax 0\.1\.0, JAX 0\.10\.2.*Resum.*mj\.load"):
        call(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("error")
def test_each_kind_of_store_of_the_first_release_opens():
    unfinished = mj.load(STORES / "format1_unfinished")
    assert (unfinished.draws.shape, unfinished.problems[0].kind) == ((2, 128), "unfinished")
    np.testing.assert_allclose(unfinished.stats["lp"], -(unfinished.draws**2) / 2)

    moments = mj.load(STORES / "format1_moments")
    assert moments.draws is None
    np.testing.assert_allclose(moments.moments.variance["b"], [1.08576004, 0.96375187])

    tempering = mj.load(STORES / "format1_tempering")
    assert tempering.draws["a/b"][1]["a"].shape == (2, 20, 2)
    assert tempering.log_evidence == pytest.approx(3.8552935)
