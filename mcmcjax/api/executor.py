"""How the engine's model-free functions run: in NumPy, or compiled where the chains are."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from mcmcjax.core.machine import fetch, one_blas_thread
from mcmcjax.tracing.cache import per_model
from mcmcjax.tracing.threads import in_thread

_QUICK_OPTIONS: dict[str | None, dict[str, Any]] = {
    "cpu": {"xla_backend_optimization_level": 0},
    "gpu": {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False},
}


class Executor:
    """Calls functions that are written against `namespace`, and times the compiling."""

    def __init__(self, devices: Sequence[Any], uses_numpy: bool) -> None:
        self.devices, self.uses_numpy, self.compile_seconds = devices, uses_numpy, 0.0
        self._compilations: dict[Any, Future[Any]] = {}

    def call[T](self, function: Callable[..., T], *arguments: Any, often: bool = False) -> T:
        """The results stay on the device. Unless it runs `often`, it is hardly optimised."""
        if not self.uses_numpy:
            jitted = _jitted(function, None if often else self.devices[0].platform)
            return self.compiled(jitted, *arguments)(*arguments)
        with contextlib.nullcontext() if often else one_blas_thread():
            return function(*arguments)

    def call_in_float64[T](self, function: Callable[..., T], *arguments: Any) -> T:
        with jax.enable_x64(self.devices[0].platform != "tpu"):
            return self.call(function, *arguments, often=True)

    def get(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`call`, with the results on the host."""
        return function(*arguments) if self.uses_numpy else fetch(self.call(function, *arguments))

    def fetch[T](self, results: T) -> T:
        """The results of `call`, on the host."""
        return results if self.uses_numpy else fetch(results)

    def prepare(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Compile on another thread what is about to be called."""
        if not self.uses_numpy:
            self._compilation(_jitted(function, self.devices[0].platform), arguments, {})

    def compiled(self, jitted: Any, *arguments: Any, **keywords: Any) -> Any:
        """The jitted function, once it is compiled for such arguments."""
        with self.compiling():
            self._compilation(jitted, arguments, keywords).result()
        return jitted

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - start

    def _compilation(self, jitted: Any, arguments: Any, keywords: dict[str, Any]) -> Future[Any]:
        leaves, structure = jax.tree.flatten(arguments)
        key = jitted, structure, tuple(map(np.shape, leaves)), *keywords.values()
        if key not in self._compilations:
            self._compilations[key] = in_thread(
                lambda: jitted.lower(*arguments, **keywords).compile()
            )
        return self._compilations[key]


@functools.cache
def _jitted(function: Callable[..., Any], quickly_for: str | None) -> Any:
    return per_model(function, compiler_options=_QUICK_OPTIONS.get(quickly_for))
