"""Python callbacks in float64, while JAX's global precision is float32.

XLA runs a callback on a thread of its own, which does not see `jax.enable_x64`, so JAX would round
its arguments and refuse its results. Numbers of 64 bits therefore travel as pairs of 32-bit words.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from mcmcjax.tracing.jaxprs import bind, forms, replaced_by
from mcmcjax.tracing.threads import PythonCode

CALLBACKS = ("pure_callback", "io_callback")
_WORD = np.dtype("uint32")


def in_full_precision(equation: JaxprEqn) -> JaxprEqn:
    """A callback rewritten so that its 64-bit numbers survive. Other equations are unchanged."""
    if equation.primitive.name not in CALLBACKS:
        return equation
    if equation.params.get("vmap_method", "") is None:  # the chains are mapped with `vmap`
        equation = equation.replace(params=equation.params | {"vmap_method": "sequential"})
    inputs, outputs = forms(equation.invars), forms(equation.outvars)
    if not any(_is_wide(aval.dtype) for aval in inputs + outputs):
        return equation
    callback = _OnWords(
        equation.params["callback"], *(tuple(a.dtype for a in side) for side in (inputs, outputs))
    )
    results = tuple(jax.core.ShapedArray(*_form_as_words(aval)) for aval in outputs)

    @jax.jit
    def call(*arguments: jax.Array) -> list[jax.Array]:
        words = [_to_words(a) if _is_wide(a.dtype) else a for a in arguments]
        # Integer words would get a zero derivative in silence. Passing an empty slice of each
        # argument too keeps JAX's error that a callback cannot be differentiated.
        empty = [a.ravel()[:0] for a in arguments]
        answers = bind(equation, [*words, *empty], callback=callback, result_avals=results)
        return [
            _from_words(answer, aval.dtype) if _is_wide(aval.dtype) else answer
            for answer, aval in zip(answers, outputs, strict=True)
        ]

    return replaced_by(equation, call)


def python_code(equation: JaxprEqn) -> PythonCode | None:
    """The result of `from_function` that an equation calls back, if any."""
    called = equation.params.get("callback")
    for name in "callback", "callback_func", "function":  # our wrapper, JAX's, and ours again
        called = getattr(called, name, called)
    return called if isinstance(called, PythonCode) else None


@dataclasses.dataclass(frozen=True)
class _OnWords:
    """The host's side: it unpacks the arguments, calls in float64 and packs the results."""

    callback: Callable[..., Any]
    inputs: tuple[np.dtype, ...]
    outputs: tuple[np.dtype, ...]

    def __call__(self, *arguments: jax.Array) -> list[np.ndarray]:
        with jax.enable_x64(True):
            values = (
                jax.device_put(np.array(a, order="C").view(dtype)[..., 0]) if _is_wide(dtype) else a
                for a, dtype in zip(arguments, self.inputs, strict=False)
            )
            answers = zip(self.callback(*values), self.outputs, strict=True)
            arrays = [np.array(answer, dtype, order="C") for answer, dtype in answers]
        return [a[..., None].view(_WORD) if _is_wide(a.dtype) else a for a in arrays]


def _is_wide(dtype: Any) -> bool:
    return dtype in (np.float64, np.int64, np.uint64, np.complex128)


def _form_as_words(aval: Any) -> tuple[tuple[int, ...], np.dtype]:
    if not _is_wide(aval.dtype):
        return aval.shape, aval.dtype
    return (*aval.shape, aval.dtype.itemsize // _WORD.itemsize), _WORD


def _to_words(value: jax.Array) -> jax.Array:
    return value[..., None].view(_WORD)


def _from_words(words: jax.Array, dtype: np.dtype) -> jax.Array:
    return words.view(dtype)[..., 0]
