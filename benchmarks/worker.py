"""A separate process to measure in, so that a run starts cold and can be stopped.

nutpie has no build for Python 3.15, so it runs in an environment of its own, without mcmcjax:

    python3.14 -m venv build/nutpie
    build/nutpie/bin/pip install nutpie pymc jax flatbuffers
    export NUTPIE_PYTHON=$PWD/build/nutpie/bin/python
"""

import contextlib
import importlib.metadata
import multiprocessing
import os
import pickle
import pkgutil
import queue
import shutil
import subprocess
import threading
import traceback
import weakref
from pathlib import Path

_NUTPIE_HELP = __doc__.partition("\n\n")[2]


class Worker:
    """Calls functions in one process, which is started afresh after a time-out or a crash."""

    def __init__(self):
        self._process = self._pipe = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop(patience=5)

    def call(self, function, arguments, timeout):
        """The dict that `function(**arguments)` returns, or one whose outcome says why not."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, other_end = context.Pipe()
            self._process = context.Process(target=_serve, args=[other_end], daemon=True)
            self._process.start()
            other_end.close()
        self._pipe.send((function, arguments))
        try:
            if self._pipe.poll(timeout):
                return self._pipe.recv()
            result = {"outcome": "timeout", "message": f"No result in {timeout:.0f} s."}
        except EOFError, ConnectionError:
            self._process.join()
            result = {"outcome": "crashed", "message": f"Exit code {self._process.exitcode}."}
        self._stop(patience=0)
        return result

    def _stop(self, patience):
        if self._process is not None:
            self._pipe.close()
            self._process.join(patience)
            self._process.kill()
            self._process.join()
            self._process = None


def in_fresh_process(function, arguments, timeout):
    with Worker() as worker:
        return worker.call(function, arguments, timeout)


class NutpieProcess:
    """Calls functions under nutpie's Python, in a process that ends with this object."""

    def __init__(self):
        python = shutil.which(os.environ.get("NUTPIE_PYTHON", ""))
        if python is None:
            raise SystemExit(f"NUTPIE_PYTHON does not name a Python. {_NUTPIE_HELP}")
        self._process = subprocess.Popen(
            [os.path.abspath(python), "-E", "-m", "benchmarks.worker"],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        weakref.finalize(self, self._process.communicate)

    def call(self, name, *arguments):
        """The result of the function that is named as "module:function"."""
        pickle.dump((name, arguments), self._process.stdin)
        self._process.stdin.flush()
        result, failure = pickle.load(self._process.stdout)
        if failure:
            raise RuntimeError(f"Under NUTPIE_PYTHON: {failure}")
        return result


def nutpie_version(*packages):
    """Stops with the commands that set nutpie up, unless its Python has it and `packages`."""
    wanted = "nutpie", "jax", *packages
    found = NutpieProcess().call("benchmarks.worker:versions", wanted)
    if missing := [name for name in wanted if name not in found]:
        raise SystemExit(f"NUTPIE_PYTHON lacks {', '.join(missing)}. {_NUTPIE_HELP}")
    # A gradient from another compiler would not be the same gradient to time.
    if unlike := [f"{k}=={v}" for k, v in versions(wanted).items() if found[k] != v]:
        raise SystemExit(f"For a fair comparison, NUTPIE_PYTHON needs {' '.join(unlike)}.")
    return found["nutpie"]


def versions(packages):
    """Of those that are installed."""
    found = {name: next(importlib.metadata.distributions(name=name), None) for name in packages}
    return {name: package.version for name, package in found.items() if package}


def _serve_another_python():
    # What a library prints must not get among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # A forked child closes sys.stdin, and would wait for ever on a thread that is reading it.
    questions, requests = os.fdopen(os.dup(0), "rb"), queue.SimpleQueue()

    def listen():
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(questions))
        # A run that has timed out must not go on taking cores from the next one.
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        name, arguments = requests.get()
        try:
            answer = pkgutil.resolve_name(name)(*arguments), None
        except Exception:
            answer = None, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


def _serve(pipe):
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(function(**arguments))
        except Exception:
            pipe.send({"outcome": "crashed", "message": traceback.format_exc()})


if __name__ == "__main__":
    _serve_another_python()
