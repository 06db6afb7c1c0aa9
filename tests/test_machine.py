"""Cores and memory are the container's and the chosen device's."""

import os
from types import SimpleNamespace

import jax
import psutil
import pytest

from mcmcjax.core import machine

MB = 1 << 20
UNLIMITED = "9223372036854771712"


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Lay out a process's control groups, on a host with 64 cores."""
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(machine, "_PROCESS", tmp_path / "proc")

    def arrange(cgroup, mounts, files):
        lines = ["1 0 0:1 / / rw - ext4 /dev/root rw"]
        for top, place, system in mounts:
            escaped = str(tmp_path / place).replace(" ", r"\040")
            lines.append(f"2 1 0:2 {top} {escaped} rw shared:9 - {system}")
        files = {"proc/cgroup": cgroup, "proc/mountinfo": "\n".join(lines), **files}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return arrange


VERSION_2 = [("/", "c groups", "cgroup2 cgroup2 rw")]


@pytest.mark.parametrize("limited", ["", "job/", "job/step/"])
def test_version_2_limits_hold_at_any_level(container, limited):
    files = {}
    for group in "", "job/", "job/step/":
        files[f"c groups/{group}cpu.max"] = "250000 100000" if group == limited else "max 100000"
        files[f"c groups/{group}memory.max"] = 400 * MB if group == limited else "max"
    files |= {"c groups/other/cpu.max": "1000 100000", "c groups/other/memory.max": MB}
    container("0::/job/step", VERSION_2, files)
    assert (machine.count_cores(), machine.host_memory()) == (3, 400 * MB)
    assert 0 < machine.working_memory(jax.devices("cpu")[0]) <= 100 * MB


@pytest.mark.parametrize(("top", "below"), [("/", "box/7/"), ("/box/7", "")])
def test_version_1_limits_hold_wherever_the_mount_begins(container, top, below):
    container(
        "4:memory:/box/7/inner\n3:cpuset:/\n2:cpu,cpuacct:/box/7/inner\n0::/",
        [(top, "cpu", "cgroup cgroup rw,cpu,cpuacct"), (top, "memory", "cgroup cgroup rw,memory")],
        {
            f"cpu/{below}cpu.cfs_quota_us": 50000,
            f"cpu/{below}cpu.cfs_period_us": 100000,
            f"cpu/{below}inner/cpu.cfs_quota_us": -1,
            f"cpu/{below}inner/cpu.cfs_period_us": 100000,
            f"memory/{below}memory.limit_in_bytes": 300 * MB,
            f"memory/{below}inner/memory.limit_in_bytes": UNLIMITED,
        },
    )
    assert (machine.count_cores(), machine.host_memory()) == (1, 300 * MB)


def test_the_limit_of_a_hidden_ancestor_holds(container):
    stat = f"cache 0\nhierarchical_memory_limit {200 * MB}"
    files = {"memory/memory.limit_in_bytes": UNLIMITED, "memory/memory.stat": stat}
    container("4:memory:/pod/7", [("/pod/7", "memory", "cgroup cgroup rw,memory")], files)
    assert machine.host_memory() == 200 * MB


def test_the_address_space_and_the_affinity_are_limits_too(container):
    limits = f"Max data size  unlimited  unlimited\nMax address space  {500 * MB}  unlimited"
    container("0::/", VERSION_2, {"proc/limits": limits, "c groups/cpu.max": "9000000 100000"})
    assert (machine.count_cores(), machine.host_memory()) == (64, 500 * MB)


def test_without_control_groups_the_host_counts(container):
    assert (machine.count_cores(), machine.host_memory()) == (64, psutil.virtual_memory().total)


def gpu(stats):
    return SimpleNamespace(platform="gpu", memory_stats=lambda: stats)


def test_working_memory_is_that_of_the_chosen_device(monkeypatch):
    def not_addressable():
        raise jax.errors.JaxRuntimeError("MemoryStats is only supported for addressable devices.")

    monkeypatch.setattr(jax, "local_devices", lambda backend: [gpu({"bytes_limit": 900 * MB})])
    assert machine.working_memory(gpu({"bytes_limit": 300 * MB})) == 100 * MB
    remote = SimpleNamespace(platform="gpu", memory_stats=not_addressable)
    assert machine.working_memory(remote) == 300 * MB


@pytest.mark.parametrize("stats", [None, {}, {"bytes_limit": 0}])
def test_a_device_that_reports_no_limit_has_room_to_work(stats):
    assert machine.working_memory(gpu(stats)) >= 100 * MB
