"""`jax.jit` with the compiler's settings that suit long loops of elementwise arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from mcmcjax.core.arrays import is_traced
from mcmcjax.tracing.cache import per_model

_CPU_OPTIONS = {
    # XLA stops at 256 bits, which halves the speed of random numbers, exp and log with AVX-512.
    "xla_cpu_prefer_vector_width": 512,
    # A library call for a short sum costs more than the sum.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


def compiled(*static_argnames: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator. Inside the caller's own `jit`, the caller's settings hold."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        plain = per_model(function, static_argnames=static_argnames)
        for_cpu = per_model(
            function, static_argnames=static_argnames, compiler_options=_CPU_OPTIONS
        )

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            is_nested = is_traced(jax.lax.stop_gradient(0.0), arguments)
            is_plain = is_nested or jax.default_backend() != "cpu"
            return (plain if is_plain else for_cpu)(*arguments, **keywords)

        return call

    return decorate
