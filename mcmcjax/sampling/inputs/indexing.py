"""Indices beyond the end of an array. JAX clamps them in silence, which gives another posterior."""

from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from mcmcjax.core.arrays import PyTree, rebuild
from mcmcjax.core.constraint import Integer
from mcmcjax.core.target import Target


@jax.jit
def call(target: Target, position: PyTree) -> Any:
    """The density under `jit`, so that it is traced once for all who look at its program."""
    return target(position)


def check_indices(target: Target, position: PyTree, jaxpr: Any) -> None:
    """Refuse an index out of range that counts, at a start or at the bounds of its integers.

    Indices inside loops and branches are not looked at, nor those with a `mode` of their own.
    """
    if not _has_indexing(jaxpr):
        return
    for point in _with_extremes(target, position):
        for index, size in jax.device_get(_highest_indices(target, point)):
            # Padding that a mask removes again is harmless.
            if index >= size and len({_density(target, point, v) for v in (None, 2, 3)}) > 1:
                raise ValueError(
                    f"The log density indexes an axis of length {size} with {index}. Indices count "
                    "from 0: subtract 1 from codes that start at 1, take a categorical column's "
                    "`.cat.codes`, and mind that integer(lo, hi) includes hi."
                )


def _with_extremes(target: Target, position: PyTree) -> list[PyTree]:
    parameters = target.parameters(position)
    if not any(isinstance(constraint, Integer) for _, constraint, _ in parameters):
        return [position]

    def at(bound: str) -> PyTree:
        values = (
            (getattr(c, bound, None) if isinstance(c, Integer) else None, u)
            for _, c, u in parameters
        )
        return rebuild(
            position, (u if value is None else np.full_like(u, value) for value, u in values)
        )

    return [position, at("lower"), at("upper")]


def _is_indexing(equation: Any) -> bool:
    if equation.primitive.name == "gather":
        return equation.params["mode"] == GatherScatterMode.PROMISE_IN_BOUNDS
    return equation.primitive.name == "dynamic_slice"


def _has_indexing(jaxpr: Any) -> bool:
    inner = (e.params["jaxpr"].jaxpr for e in jaxpr.eqns if e.primitive.name == "jit")
    return any(map(_is_indexing, jaxpr.eqns)) or any(map(_has_indexing, inner))


@jax.jit
def _highest_indices(target: Target, position: PyTree) -> list[tuple[Any, int]]:
    """Only the arithmetic of the indices is left to compile."""
    found: list[tuple[Any, int]] = []
    _interpret(call.trace(target, position).jaxpr, jax.tree.leaves((target, position)), found, None)
    return found


def _density(target: Target, position: PyTree, stand_in: int | None) -> bytes:
    """The density if whatever lies beyond an array's end had a given value, if one is given."""
    program = call.trace(target, position).jaxpr
    evaluate = jax.jit(lambda leaves: _interpret(program, leaves, [], stand_in))
    return np.asarray(evaluate(jax.tree.leaves((target, position)))).tobytes()


def _interpret(program: Any, arguments: list[Any], found: list[Any], stand_in: int | None) -> Any:
    values = dict(zip(program.jaxpr.constvars, program.consts, strict=True))
    values.update(zip(program.jaxpr.invars, arguments, strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, jax.extend.core.Literal) else values[variable]

    for equation in program.jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        if equation.primitive.name == "jit":
            outputs = _interpret(equation.params["jaxpr"], inputs, found, stand_in)
        elif _is_indexing(equation):
            outputs = [_index(equation, inputs, found, stand_in)]
        else:
            primitive = equation.primitive
            outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, program.jaxpr.outvars))


def _index(equation: Any, inputs: list[Any], found: list[Any], stand_in: int | None) -> Any:
    (array, *indices), settings = inputs, equation.params
    if equation.primitive.name == "gather":
        axes = settings["dimension_numbers"].start_index_map
        indices = list(jnp.moveaxis(indices[0], -1, 0))
    else:
        axes = range(array.ndim)
    beyond = False
    for axis, index in zip(axes, indices, strict=True):
        if settings["slice_sizes"][axis] == 1:
            found.append((jnp.max(index, initial=0), array.shape[axis]))
            beyond |= found[-1][0] >= array.shape[axis]
    if equation.primitive.name == "gather" and stand_in is not None:
        settings = {**settings, "mode": GatherScatterMode.FILL_OR_DROP, "fill_value": stand_in}
        return equation.primitive.bind(*inputs, **settings)
    result = equation.primitive.bind(*inputs, **settings)
    return result if stand_in is None else jnp.where(beyond, stand_in, result).astype(result.dtype)
