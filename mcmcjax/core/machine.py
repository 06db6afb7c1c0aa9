"""What the machine has to offer: devices, cores and memory."""

import functools
import numbers
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
import psutil
import threadpoolctl

from mcmcjax.core.arguments import whole_number

_CPU_WORKING_MEMORY = 1 << 31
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
    """The cores that this process may use."""
    affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none
    return len(affinity()) if affinity else psutil.cpu_count()


def map_over_cores[T](function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """`map` for NumPy's work on large arrays, which releases the interpreter's lock."""
    with one_blas_thread():
        if len(items) == 1:
            return [function(items[0])]
        with ThreadPoolExecutor(min(count_cores(), _MOST_NUMPY_THREADS)) as pool:
            return list(pool.map(function, items))


def one_blas_thread() -> AbstractContextManager[Any]:
    """The host's matrices are small, and idle BLAS threads spin on cores that the chains need."""
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def working_memory(device: Any) -> int:
    """The bytes that the chains' evaluations may take up on a device at one time."""
    if device.platform == "cpu":
        return _CPU_WORKING_MEMORY
    return jax.local_devices(backend=device.platform)[0].memory_stats()["bytes_limit"] // 3


def host_memory() -> int:
    return psutil.virtual_memory().total


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
