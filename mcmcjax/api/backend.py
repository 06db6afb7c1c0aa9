"""Where the engine's functions run for `sample`: on which devices, cores and compiled programs."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from mcmcjax.api.host_noise import MOST_COORDINATES, host_noise
from mcmcjax.api.model import Model
from mcmcjax.api.slices import Slices
from mcmcjax.core import precision
from mcmcjax.core.arrays import PyTree, count_chains, count_values, is_continuous, rebuild, take
from mcmcjax.core.euclidean import EuclideanKernel
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.machine import count_cores, fetch, one_blas_thread, working_memory
from mcmcjax.engine import blocks
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.chains import Chains, evaluator, initial_states
from mcmcjax.engine.run import Run, with_adapter
from mcmcjax.engine.sharding import Sharding
from mcmcjax.tracing.cache import per_model

# With fewer chains on a CPU, NumPy does all but the transitions in less time than compiling takes.
_LEAST_CHAINS_ON_A_DEVICE = 2048
# A core gets a slice of its own if that has this many numbers to compute in each evaluation.
_LEAST_WORK_FOR_A_CORE, _LEAST_CHAINS_FOR_A_CORE = 1 << 16, 2
_USUAL_ROWS, _MOST_ROWS = 64, 512  # of a tuning block
_MOST_SAMPLING_ROWS, _USUAL_STEPS = 1 << 15, 16
# By whether it runs on a CPU: the numbers that a block may record, and those that it may compute,
# which take well under a second, so that Ctrl-C and checkpoints need not wait.
_VALUES_PER_BLOCK = {True: 1 << 20, False: 1 << 23}
_WORK_PER_BLOCK = {True: 1 << 28, False: 1 << 34}
# From this many numbers in the states, a second program for sampling is worth compiling.
_SAMPLING_BLOCKS_FROM = 1 << 18
_QUICK_OPTIONS: dict[str | None, dict[str, Any]] = {
    "cpu": {"xla_backend_optimization_level": 0},
    "gpu": {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False},
}


class Backend:
    """Runs blocks of transitions, and `call`s the rest of the engine in NumPy or compiled.

    It counts the evaluations that it makes outside blocks, and the seconds that it compiles for.
    """

    def __init__(
        self, model: Model, kernel: Kernel, positions: PyTree, devices: Sequence[Any], tunes: bool
    ) -> None:
        self.model, self.evaluations, self.compile_seconds = model, 0, 0.0
        self.devices, self.on_cpu, self._tunes = devices, precision.platform() == "cpu", tunes
        chains, position = count_chains(positions), take(positions, 0)
        self.uses_numpy = self.on_cpu and len(devices) == 1 and chains < _LEAST_CHAINS_ON_A_DEVICE
        at_once = kernel.evaluations_at_once(model.target, position)

        # A sweep evaluates the density again for each discrete entry.
        sweep = 1 + sum(u.size for u in jax.tree.leaves(position) if not is_continuous(u))
        threads = min(
            count_cores() if self.on_cpu and len(devices) == 1 and not kernel.couples_chains else 1,
            chains * at_once * sweep * model.work // _LEAST_WORK_FOR_A_CORE,
            chains // _LEAST_CHAINS_FOR_A_CORE,
        )
        self._slices = Slices(chains, math.ceil(chains / max(threads, 1)))

        # CPU devices and threads all draw on the same memory.
        sharers = len(self._slices.firsts) * (len(devices) if self.on_cpu else 1)
        room = working_memory(devices[0]) // sharers // (model.footprint * model.dtype.itemsize)
        # XLA gives each of the several evaluations in a composite kernel its own memory.
        room = max(room // (1 if at_once == 1 else 4), 1)
        groups = math.ceil(math.ceil(self._slices.width / len(devices)) / max(room // at_once, 1))
        self.sharding = (
            Sharding.over(devices, groups) if len(devices) > 1 else Sharding(None, groups)
        )
        target = model.traced.replace(at_once=room if at_once > room else None)
        self.target, self.recorded = self.put((target, model.recorded))
        self._compilations: dict[Any, Future[Any]] = {}
        self._blanks: dict[Any, Rows] = {}
        self._spent_rows: dict[Any, list[Rows]] = {}

    def put[T](self, tree: T) -> T:
        """Arrays that every process holds, on all of the devices."""
        return (
            jax.device_put(tree, self.devices[0])
            if len(self.devices) == 1
            else self.sharding.place(tree)
        )

    def adopt(self, model: Run, leaves: list[np.ndarray]) -> Run:
        """A run like `model` with other leaves, where the engine expects them."""
        run = rebuild(model, leaves)
        return run if self.uses_numpy else self.put(run) if len(self.devices) == 1 else run.placed()

    def call[T](self, function: Callable[..., T], *arguments: Any, often: bool = False) -> T:
        """A function that is written against `namespace`. Its results stay where the chains are.

        Unless it runs `often`, it is compiled for a short compile time.
        """
        if not self.uses_numpy:
            return self._compiled(self._jitted(function, often), *arguments)(*arguments)
        with contextlib.nullcontext() if often else one_blas_thread():
            return function(*arguments)

    def call_in_float64[T](self, function: Callable[..., T], *arguments: Any) -> T:
        with jax.enable_x64(self.devices[0].platform != "tpu"):
            return self.call(function, *arguments, often=True)

    def get[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """`call`, with the results on the host."""
        return function(*arguments) if self.uses_numpy else fetch(self.call(function, *arguments))

    def fetch[T](self, results: T) -> T:
        """The results of `call`, on the host."""
        return results if self.uses_numpy else fetch(results)

    def prepare(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Compile on another thread what is about to be called."""
        if not self.uses_numpy:
            self._compilation(self._jitted(function, False), arguments, {})

    def evaluator(self, chains: Chains) -> Callable[[PyTree], Any]:
        """A function from a few positions to their states, for use inside `call`."""
        if self.uses_numpy:
            return functools.partial(self.evaluate, chains)
        return evaluator(chains, self.target)

    def evaluate(self, chains: Chains, positions: PyTree, exact: bool = False) -> Any:
        """The states at a few positions, on the host."""
        count, size = count_chains(positions), chains.size
        parts = []
        for first in range(0, count, size):
            states = self.states_at(
                chains, take(positions, (first + np.arange(size)) % count), exact
            )
            parts.append(self.get(take, states, np.arange(min(size, count - first))))
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def states_at(self, chains: Chains, positions: PyTree, exact: bool = True) -> Any:
        """The states at one position for each chain.

        A tuning block can evaluate them, which saves compiling the density twice. It gives -inf
        wherever a chain cannot stand, so with `exact` another program then finds the cause.
        """
        self.evaluations += count_chains(positions)
        positions = jax.tree.map(
            lambda u: u.astype(self.model.dtype) if is_continuous(u) else u, positions
        )
        kernel, blank = chains.kernel, None
        if self.uses_numpy and self._tunes and isinstance(kernel, EuclideanKernel):
            blank = kernel.unevaluated(self.model.target, positions)
        if blank is not None:
            still = chains._replace(states=blank)
            still = with_adapter(still) if chains.states is None else still
            kernel = still.kernel.replace(
                covariance=jax.tree.map(np.zeros_like, still.kernel.covariance)
            )
            states = self.launch(still._replace(kernel=kernel), 0, 1)()[0].states
            if not exact or np.isfinite(states.log_density).all():
                return states
        arguments = chains._replace(states=None), self.target, self.sharding.place(positions, 0)
        return self._local(self._compiled(initial_states, *arguments)(*arguments))

    def blank_rows(self, chains: Chains) -> Rows:
        """States and infos with the dtypes and shapes of a block, for no transition."""
        if (key := jax.tree.structure(chains)) not in self._blanks:
            has_noise, part = self._has_host_noise(chains), self._split(chains, None)[0][0]
            with self._compiling():
                dtype = self.model.dtype if self._tunes else np.float32
                drawn = blocks.noise_form(part, dtype) if has_noise or not self._tunes else None
                blank = blocks.blank_rows(part, self.target, drawn)
            self._blanks[key] = jax.tree.map(
                lambda v: np.zeros((0, chains.size, *v.shape[2:]), v.dtype), blank
            )
        return self._blanks[key]

    def samples_in_tuning_blocks(self, chains: Chains) -> bool:
        return (
            self.uses_numpy and self._tunes and count_values(chains.states) < _SAMPLING_BLOCKS_FROM
        )

    def tuning_rows(self, chains: Chains) -> int:
        rows = _VALUES_PER_BLOCK[self.on_cpu] // count_values(chains.states)
        # Small states get more rows, to outlast the host's fixed cost of a block.
        return int(max(np.clip(rows, 1, _USUAL_ROWS), min(rows // 16, _MOST_ROWS)))

    def sampling_rows(self, chains: Chains) -> int:
        """The most rows of a sampling block. They do not depend on the tuning, which would recompile."""
        observed = chains.size * self.recorded.size if self.recorded and not self.uses_numpy else 0
        rows = _VALUES_PER_BLOCK[self.on_cpu] // max(count_values(chains.states.position), observed)
        steps = chains.kernel.static_evaluations() or _USUAL_STEPS
        return max(min(rows, _MOST_SAMPLING_ROWS, self.brief_steps(chains, steps)), 1)

    def brief_steps(self, chains: Chains, evaluations: float) -> int:
        """How many transitions of so many evaluations take well under a second."""
        return max(
            int(_WORK_PER_BLOCK[self.on_cpu] // (evaluations * chains.size * self.model.work)), 1
        )

    def launch(
        self, chains: Chains, clock: int, steps: int, length: int | None = None, fuses: bool = False
    ) -> Callable[[], tuple[Chains, Rows]]:
        """Start a tuning block, or a sampling block of some `length`. Calling the result waits."""
        drawn, key = None, jax.tree.structure(chains)
        if length is None and self._has_host_noise(chains):
            shape = self.tuning_rows(chains), *chains.states.x.shape
            drawn = host_noise(chains.seed, clock, steps, shape, self.model.dtype)
        is_split = len(self._slices.firsts) > 1
        parts = self._split(chains, drawn)
        count, keywords = np.uint32(steps), {}
        if length is None:
            program, rows = (
                blocks.tuning_block,
                self._spent_rows.pop(key, None) or self._new_rows(chains),
            )
            calls = [
                (part, self.target, own, count, noise)
                for (part, noise), own in zip(parts, rows, strict=True)
            ]
        else:
            program, keywords = blocks.sampling_block, {"length": length, "fuses": fuses}
            calls = [(part, self.target, count) for part, _ in parts]
        self._compiled(program, *calls[0], **keywords)
        run = _in_this_context(lambda call: jax.block_until_ready(program(*call, **keywords)))
        started: Any = (
            [_threads().submit(run, call) for call in calls]
            if is_split
            else program(*calls[0], **keywords)
        )

        def wait() -> tuple[Chains, Rows]:
            ends, rows = zip(
                *([task.result() for task in started] if is_split else [started]), strict=True
            )
            if self.uses_numpy:
                ends = jax.tree.map(np.asarray, ends)
                rows = jax.tree.map(lambda leaf: np.asarray(leaf)[:steps], rows)
            elif length is None:
                self._spent_rows[key] = list(rows)
            if not is_split:
                return ends[0], rows[0]
            return self.call(Slices.join, self._slices, ends, often=True), self.call(
                Slices.join_rows, self._slices, rows, often=True
            )

        return wait

    def _split(self, chains: Chains, drawn: Any) -> list[tuple[Chains, Any]]:
        is_split = len(self._slices.firsts) > 1
        return (
            self.call(Slices.split, self._slices, chains, drawn, often=True)
            if is_split
            else [(chains, drawn)]
        )

    def _new_rows(self, chains: Chains) -> list[Rows]:
        def zeros(blank: np.ndarray) -> np.ndarray:
            return np.zeros(
                (self.tuning_rows(chains), self._slices.width, *blank.shape[2:]), blank.dtype
            )

        return [
            self.sharding.place(jax.tree.map(zeros, self.blank_rows(chains)), 1)
            for _ in self._slices.firsts
        ]

    def _has_host_noise(self, chains: Chains) -> bool:
        size = chains.kernel.normals_per_step(chains.states)
        return bool(
            self.uses_numpy and self._tunes and size and size * chains.size <= MOST_COORDINATES
        )

    def _jitted(self, function: Callable[..., Any], often: bool) -> Any:
        return _jitted(function, None if often else self.devices[0].platform)

    def _local[T](self, tree: T) -> T:
        return fetch(tree) if self.uses_numpy else tree

    def _compiled(self, jitted: Any, *arguments: Any, **keywords: Any) -> Any:
        """The jitted function, once it is compiled for such arguments."""
        with self._compiling():
            self._compilation(jitted, arguments, keywords).result()
        return jitted

    def _compilation(self, jitted: Any, arguments: Any, keywords: dict[str, Any]) -> Future[Any]:
        leaves, structure = jax.tree.flatten(arguments)
        key = jitted, structure, tuple(map(np.shape, leaves)), *keywords.values()
        if key not in self._compilations:
            task = _in_this_context(lambda: jitted.lower(*arguments, **keywords).compile())
            self._compilations[key] = _threads().submit(task)
        return self._compilations[key]

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - start


def _in_this_context[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """The function with JAX's present settings, of which each thread has its own."""
    x64, matmul, device = (
        v.value for v in (jax.enable_x64, jax.default_matmul_precision, jax.default_device)
    )

    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        with (
            jax.enable_x64(x64),
            jax.default_matmul_precision(matmul),
            jax.default_device(device),
            np.errstate(all="ignore"),
        ):
            return function(*arguments, **keywords)

    return call


@functools.cache
def _jitted(function: Callable[..., Any], quickly_for: str | None) -> Any:
    return per_model(function, compiler_options=_QUICK_OPTIONS.get(quickly_for))


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_cores() + 2, thread_name_prefix="mcmcjax")
