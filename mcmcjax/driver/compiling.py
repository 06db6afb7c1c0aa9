"""`jax.jit` with the compiler's settings that suit long loops of elementwise arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from mcmcjax.core.arrays import is_traced

_OPTIONS = {
    # XLA stops at 256 bits, which halves the speed of random numbers, exp and log with AVX-512.
    "xla_cpu_prefer_vector_width": 512,
    # It would also hand sums to a library, with their terms, where exp and log are slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


def compiled(*static_argnames: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator. Inside the caller's own `jit`, the caller's settings hold."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        nested = jax.jit(function, static_argnames=static_argnames)
        outermost = jax.jit(function, static_argnames=static_argnames, compiler_options=_OPTIONS)

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            is_nested = is_traced(jax.lax.stop_gradient(0.0), arguments)
            return (nested if is_nested else outermost)(*arguments, **keywords)

        return call

    return decorate
