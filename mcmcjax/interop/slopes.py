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

from mcmcjax.core.arrays import Array, is_continuous


def with_finite_slopes(
    function: Callable[..., Array], is_costly: bool = False
) -> Callable[..., Array]:
    """An elementwise function that is differentiated in forward mode.

    With `is_costly`, all partial derivatives come from one pass. An infinite one then spoils the
    others at that entry, so they count as zero too.
    """
    slopes = _slopes_together if is_costly else _slopes_apart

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
        custom.defjvp(functools.partial(_jvp, slopes, of_arrays), symbolic_zeros=True)
        return custom(*(arguments[i] for i in places))

    return guarded


def _jvp(
    slopes: Callable[..., Any], function: Callable[..., Array], primals: Any, tangents: Any
) -> tuple[Array, Array]:
    moving = [
        i
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero) and is_continuous(tangent)
    ]
    if not moving:
        return (value := function(*primals)), jnp.zeros_like(value)

    def of_some(values: dict[int, Array]) -> Array:
        return function(*(values.get(i, primal) for i, primal in enumerate(primals)))

    value, found = slopes(of_some, {i: jnp.asarray(primals[i]) for i in moving})
    changes = (
        jnp.where(jnp.isfinite(slope), slope, 0) * tangents[i]
        for i, slope in zip(moving, found, strict=True)
    )
    return value, functools.reduce(jnp.add, changes).astype(value.dtype)


def _slopes_apart(function: Callable[..., Array], at: dict[int, Array]) -> tuple[Array, Any]:
    pairs = [jax.jvp(function, ({i: x},), ({i: jnp.ones_like(x)},)) for i, x in at.items()]
    return pairs[0][0], [slope for _, slope in pairs]


def _slopes_together(function: Callable[..., Array], at: dict[int, Array]) -> tuple[Array, Any]:
    def along(chosen: Array) -> tuple[Array, Array]:
        return jax.jvp(
            function, (at,), ({i: jnp.full_like(x, chosen == i) for i, x in at.items()},)
        )

    return jax.vmap(along, out_axes=(None, 0))(jnp.array(list(at)))
