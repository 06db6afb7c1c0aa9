"""Captured JAX arrays of int32, as `jnp.array` makes them, whose arithmetic wraps around."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from mcmcjax.core.arrays import PyTree
from mcmcjax.core.target import Target
from mcmcjax.tracing import casts
from mcmcjax.tracing.cache import per_model
from mcmcjax.tracing.entries import name_of
from mcmcjax.tracing.jaxprs import bind, forms
from mcmcjax.tracing.program import Program

_LARGE = 1 << 15  # whose square nears the end of int32
_WIDER = {np.dtype("int32"): np.dtype("int64"), np.dtype("float32"): np.dtype("float64")}
_NEEDS_ITS_DTYPES = re.compile("bitcast|shift|random|threefry|callback")


def check_overflow(program: Program, target: Target, positions: PyTree) -> None:
    """Refuse large captured integers if 64 bits would give another density. It needs x64."""
    large = [
        a
        for a in program.captured
        if a.dtype == np.int32 and np.abs(np.asarray(a)).max(initial=0) > _LARGE
    ]
    if large:
        as_traced, widened = jax.device_get(_both_ways(program, positions))
        if np.nanstd(as_traced - widened) > casts.TOLERATED_CHANGE * max(np.nanstd(widened), 1):
            raise ValueError(
                f"Arithmetic on {name_of(target, large[0])} overflows or rounds, since `jnp.array` "
                "has made it int32. Keep it a NumPy array, or pass it in `data`."
            )


@per_model
def _both_ways(program: Program, positions: PyTree) -> tuple[jax.Array, jax.Array]:
    def both(position: PyTree) -> tuple[jax.Array, jax.Array]:
        return program(position), _in_64_bits(program.code.jaxpr, program.flat(position))[0]

    return jax.lax.map(both, positions)


def _in_64_bits(jaxpr: Jaxpr, arguments: list[Any]) -> list[Any]:
    """Evaluate with 64 bits in place of 32, except inside loops and branches."""
    values = dict(zip(jaxpr.constvars + jaxpr.invars, [*jaxpr.consts, *arguments], strict=True))

    def read(atom: Any) -> Any:
        value = atom.val if isinstance(atom, Literal) else values[atom]
        return jnp.asarray(value, _WIDER[atom.aval.dtype]) if atom.aval.dtype in _WIDER else value

    for equation in jaxpr.eqns:
        inputs, inner = list(map(read, equation.invars)), list(jaxprs_in_params(equation.params))
        if equation.primitive.name == "jit":
            outputs = _in_64_bits(inner[0], inputs)
        elif inner or _NEEDS_ITS_DTYPES.search(equation.primitive.name):
            pairs = zip(inputs, forms(equation.invars), strict=True)
            outputs = bind(
                equation, [v.astype(a.dtype) if a.dtype in _WIDER else v for v, a in pairs]
            )
        else:
            dtypes = {
                k: _WIDER.get(v, v) for k, v in equation.params.items() if isinstance(v, np.dtype)
            }
            outputs = bind(equation, inputs, **dtypes)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))
