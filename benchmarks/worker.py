"""A separate process to measure in, so that a run starts cold and can be stopped."""

import multiprocessing
import traceback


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
