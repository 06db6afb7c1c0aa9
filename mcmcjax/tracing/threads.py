"""Work on another thread, and the user's Python code on the thread that waits for that work.

XLA calls back on threads of its own. There an exception loses its type, Ctrl-C never arrives, the
smallest floats are flushed to zero, and many a compiled likelihood is unsafe to call.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any

import jax
import numpy as np

from mcmcjax.core.machine import count_cores

type Job[T] = Callable[[bool], T]  # its argument is the `probes` of `serving`


def in_thread[T](task: Callable[[], T]) -> Future[T]:
    """Start a task with JAX's present settings, of which each thread has its own."""
    settings: list[Any] = [jax.enable_x64, jax.default_matmul_precision, jax.default_device]
    contexts = [setting(setting.value) for setting in settings]

    def run() -> T:
        with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
            for context in contexts:
                stack.enter_context(context)
            return task()

    return _threads().submit(run)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_cores() + 2, thread_name_prefix="mcmcjax")


class PythonCode:
    """A function that compiled programs call back, with a count of the `points` evaluated.

    `sources` are the user's callables that it runs.
    """

    def __init__(self, has_gradient: bool, sources: tuple[Any, ...]) -> None:
        self.has_gradient, self.sources, self.points = has_gradient, sources, 0
        self._relay: _Relay | None = None
        self._lock = threading.Lock()

    def run_job[T](self, job: Job[T]) -> T | None:
        """Run a job on the thread in `serving`, if there is one. None once that has failed."""
        relay = self._relay
        return job(False) if relay is None else relay.ask(job)

    @contextlib.contextmanager
    def relayed_by(self, relay: _Relay) -> Iterator[None]:
        with self._lock:
            self._relay = relay
            try:
                yield
            finally:
                self._relay = None


class _Relay:
    """Jobs from a program's threads, and their results."""

    def __init__(self) -> None:
        self.jobs, self.results = SimpleQueue[Any](), SimpleQueue[Any]()
        self._is_open, self._turn = True, threading.Lock()

    def ask(self, job: Job[Any]) -> Any:
        with self._turn:
            if not self._is_open:
                return None
            self.jobs.put(job)
            return self.results.get()

    def close(self) -> None:
        self._is_open = False
        self.results.put(None)


def serving[T](functions: Sequence[PythonCode], task: Callable[[], T], probes: bool = False) -> T:
    """Run compiled code to its end, while this thread evaluates the functions that it calls.

    With `probes`, the points are those of a check, which may lie where no chain would go.
    """
    if not functions:
        return task()
    relay = _Relay()
    with contextlib.ExitStack() as stack:
        for function in functions:
            stack.enter_context(function.relayed_by(relay))
        running = in_thread(lambda: jax.block_until_ready(task()))
        try:
            running.add_done_callback(lambda _: relay.jobs.put(None))
            for job in iter(relay.jobs.get, None):
                relay.results.put(job(probes))
        finally:
            # After an error, the program runs to its end without calling the functions again.
            relay.close()
            wait([running])
    return running.result()
