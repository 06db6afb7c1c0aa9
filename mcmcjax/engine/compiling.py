"""`jax.jit` with the compiler's settings that suit long loops of elementwise arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from mcmcjax.core import precision
from mcmcjax.core.arrays import is_traced
from mcmcjax.tracing.cache import per_model

_CPU_OPTIONS = {
    # XLA stops at 256 bits, which halves the speed of random numbers, exp and log with AVX-512.
    "xla_cpu_prefer_vector_width": 512,
    # A library call for a short sum costs more than the sum.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


def is_nested(*arguments: Any) -> bool:
    """Whether a call is being traced by the caller's own transformation."""
    return is_traced(jax.lax.stop_gradient(0.0), arguments)


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator. Inside the caller's own `jit`, the caller's settings hold."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        plain = per_model(function, **options)
        for_cpu = per_model(function, **options, compiler_options=_CPU_OPTIONS)

        def chosen(*arguments: Any) -> Any:
            return plain if is_nested(arguments) or precision.platform() != "cpu" else for_cpu

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            return chosen(arguments)(*arguments, **keywords)

        call.lower = lambda *arguments, **keywords: chosen().lower(*arguments, **keywords)  # type: ignore[attr-defined]
        return call

    return decorate
