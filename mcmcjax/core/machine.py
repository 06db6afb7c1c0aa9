"""What the machine, or the container on it, has to offer: devices, cores and memory."""

import contextlib
import functools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np
import psutil
import threadpoolctl
from jax.experimental import multihost_utils

from mcmcjax.core.arguments import whole_number

_PROCESS = Path("/proc/self")
_MOST_CPU_WORKING_MEMORY = 1 << 31
_MOST_NUMPY_THREADS = 8  # each holds several copies of its share


def chosen_devices(devices: Any) -> list[Any]:
    """The devices that an argument names: all for None, the first few for a count."""
    available = jax.devices()
    if isinstance(devices, numbers.Real):
        if whole_number("devices", devices, minimum=1) > len(available):
            raise ValueError(f"devices is {devices}, but JAX has only {available}.")
        return available[: int(devices)]  # type: ignore[call-overload]
    devices = available if devices is None else devices
    chosen = list(devices) if isinstance(devices, list | tuple) else [devices]
    if not (chosen and all(isinstance(device, jax.Device) for device in chosen)):
        raise TypeError(f"devices must be a count, or some of jax.devices(), got {devices!r}.")
    if len(set(chosen)) < len(chosen):
        raise ValueError("devices holds the same device twice.")
    return chosen


def count_cores() -> int:
    """The cores that this process may use, and that its control groups' quotas keep busy."""
    cores = os.process_cpu_count() or 1
    for group in _control_groups(_PROCESS, "cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdecimal():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def map_over_cores[T](function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """`map` for NumPy's work on large arrays, which releases the interpreter's lock."""
    with one_blas_thread():
        if len(items) == 1:
            return [function(items[0])]
        with ThreadPoolExecutor(min(count_cores(), _MOST_NUMPY_THREADS)) as pool:
            return list(pool.map(function, items))


def one_blas_thread() -> contextlib.AbstractContextManager[Any]:
    """The host's matrices are small, and idle BLAS threads spin on cores that the chains need."""
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def working_memory(device: Any) -> int:
    """The bytes that the chains' evaluations may take up on a device at one time."""
    if device.platform == "cpu":
        # All CPU devices draw on the same memory, which also holds the draws.
        share = host_memory() // 4 // jax.local_device_count("cpu")
        return min(share, _MOST_CPU_WORKING_MEMORY)
    try:
        stats = device.memory_stats()
    except RuntimeError:
        # Only its own process can ask a device, and the devices of one run are alike.
        stats = jax.local_devices(backend=device.platform)[0].memory_stats()
    # Some backends and allocators report no limit, and then a CPU's share is a modest guess.
    return (stats or {}).get("bytes_limit", 0) // 3 or _MOST_CPU_WORKING_MEMORY


def host_memory() -> int:
    """The bytes that this process may hold: the machine's, or less if a limit is set."""
    limits = [psutil.virtual_memory().total]
    # These are the soft limits of `ulimit -v` and `ulimit -d`.
    own = _text(_PROCESS / "limits")
    limits += map(int, re.findall(r"^Max (?:address space|data size) +(\d+)", own, re.MULTILINE))
    for group in _control_groups(_PROCESS, "memory"):
        words = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        # In version 1 this also covers the ancestors that a container cannot see.
        words += re.findall(r"hierarchical_memory_limit (\d+)", _text(group / "memory.stat"))
        limits += (int(word) for word in words if word.isdecimal())
    return min(limits)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


@functools.cache
def _control_groups(process: Path, controller: str) -> list[Path]:
    """The directories of a process's Linux control groups and of their visible ancestors."""
    found: list[Path] = []
    for line in _text(process / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        # Version 2 has one hierarchy, whose line names no controller.
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(name)
        for top, place in _mounts(process, controller if controllers else None):
            below = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
            found += (place / step for step in (below, *below.parents))
    return found


def _mounts(process: Path, controller: str | None) -> Iterator[tuple[str, Path]]:
    """The top group and the mount point of a version 1 controller, or of version 2 for None."""
    for line in _text(process / "mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, options = system.split(" ")[0], system.split(" ")[-1].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            top, place = (
                re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
                for field in mount.split(" ")[3:5]
            )
            yield top, Path(place)


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    """Empty where there is no such file, as on other systems than Linux."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def fetch[T](tree: T) -> T:
    """The tree on the host. Where several processes hold parts of it, all must call this."""

    def whole(leaf: Any) -> Any:
        is_here = (
            not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
        )
        return leaf if is_here else multihost_utils.process_allgather(leaf, tiled=True)

    return jax.device_get(jax.tree.map(whole, tree) if jax.process_count() > 1 else tree)


def as_on_the_first_process(decision: bool) -> bool:
    """The first process's decision, so that all act alike."""
    if jax.process_count() == 1:
        return decision
    return bool(multihost_utils.broadcast_one_to_all(np.array(decision)))
