"""Elementwise functions whose unused entries cannot spoil a gradient.

The branch that a `where` discards gets a cotangent of zero, and zero times an infinite or undefined
slope is NaN. Taking such a slope as zero leaves every value, and every gradient that was finite,
as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from mcmcjax.core.arrays import Array


def with_finite_slopes(function: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise function that is differentiated in forward mode, one argument at a time."""

    def guarded(*arguments: Any) -> Array:
        # Python numbers stay so, because a whole power is cheaper than a general one.
        places = [i for i, value in enumerate(arguments) if not isinstance(value, int | float)]
        numbers = [None if i in places else value for i, value in enumerate(arguments)]

        def of_arrays(*arrays: Array) -> Array:
            given = dict(zip(places, arrays, strict=True))
            return function(*(given.get(i, number) for i, number in enumerate(numbers)))

        if not places:
            return of_arrays()
        custom = jax.custom_jvp(of_arrays)
        custom.defjvp(functools.partial(_jvp, of_arrays), symbolic_zeros=True)
        return custom(*(arguments[i] for i in places))

    return guarded


def _jvp(function: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, changes = None, []
    for i, tangent in enumerate(tangents):
        if isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0:
            continue
        along = functools.partial(_with_argument, function, primals, i)
        value, slope = jax.jvp(along, (primals[i],), (jnp.ones_like(primals[i]),))
        changes.append((jnp.where(jnp.isfinite(slope), slope, 0) * tangent).astype(value.dtype))
    if value is None:
        value = function(*primals)
        return value, jnp.zeros_like(value)
    return value, functools.reduce(jnp.add, changes)


def _with_argument(function: Callable[..., Array], arguments: Any, i: int, value: Array) -> Array:
    return function(*arguments[:i], value, *arguments[i + 1 :])
