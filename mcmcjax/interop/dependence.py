"""Which entries of one input each entry of a function's results can depend on.

The input's entries get positive marks, and each operation passes on the highest mark that can reach
an entry. This reads the program and not its values, so it holds at all parameters. An operation
without a rule here counts as mixing all its inputs, so a dependence is never missed.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from mcmcjax.api.generative import Values
from mcmcjax.core.arrays import Array, PyTree, rebuild
from mcmcjax.interop.evaluation import compiled
from mcmcjax.tracing.jaxprs import CALLS, bind, forms, scan_counts, variables

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor
    ge gt igamma igammac integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg
    nextafter not or polygamma pow regularized_incomplete_beta rem round rsqrt select_n sign sin
    sinh sqrt square stop_gradient sub tan tanh xor zeta""".split()  # noqa: SIM905
)
_REARRANGING = frozenset(
    """broadcast_in_dim concatenate pad reshape rev slice split squeeze stack tile transpose
    unstack""".split()  # noqa: SIM905
)


class Span(NamedTuple):
    """For each axis of the input, the lowest and highest index that reach each entry of a result.

    Both are 0 where none does.
    """

    first: np.ndarray
    last: np.ndarray


class _Value(NamedTuple):
    array: Any
    marks: Any = None  # None if no mark reaches it
    varies: bool = False  # whether it depends on any parameter


def spans(function: Callable[[Values], PyTree], params: Values, name: str) -> PyTree:
    """In place of each leaf of `function(params)`, its `Span` in `params[name]`, or None."""
    shape = np.shape(params[name])
    indices = np.indices(shape or (1,), np.int32)
    sizes = np.array(shape or (1,), np.int32)
    lengths = sizes.reshape(-1, *[1] * len(sizes))
    channels = np.concatenate([indices + 1, lengths - indices]).reshape(-1, *shape)
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(params)

    def propagate(marks: Array) -> list[Any]:
        inputs = [
            _Value(params[key], marks if key == name else None, True) for key in sorted(params)
        ]
        return [value.marks for value in _run(jaxpr, inputs)]

    def span(marks: np.ndarray) -> Span:
        above, below = np.split(marks, 2)
        first = np.where(below > 0, sizes.reshape(-1, *[1] * (marks.ndim - 1)) - below, 0)
        return Span(first, np.maximum(above - 1, 0))

    results = compiled(jax.vmap(propagate), channels)(channels)
    return rebuild(result, (span(m) if m is not None and m.any() else None for m in results))


def _run(jaxpr: Jaxpr, inputs: list[_Value]) -> list[_Value]:
    values = dict(zip(jaxpr.constvars, map(_Value, jaxpr.consts), strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Value:
        return _Value(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        outputs = _equation(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _equation(equation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    name, is_marked = equation.primitive.name, any(v.marks is not None for v in inputs)
    if name in CALLS and any(value.varies for value in inputs):
        return _run(next(iter(jaxprs_in_params(equation.params))), inputs)
    if name == "scan" and is_marked:
        return _scan(equation, inputs)
    arrays = bind(equation, [value.array for value in inputs])
    marks = _marks(equation, inputs) if is_marked else [None] * len(arrays)
    varies = any(value.varies for value in inputs)
    return [
        _Value(array, None if own is None else jnp.broadcast_to(own, array.shape), varies)
        for array, own in zip(arrays, marks, strict=True)
    ]


def _marks(equation: JaxprEqn, inputs: list[_Value]) -> list[Any]:
    """The marks of each output, in a shape that broadcasts to it."""
    name, settings, marks = (
        equation.primitive.name,
        equation.params,
        list(map(_marks_of, inputs)),
    )
    are_indices_fixed = not any(value.varies for value in inputs[1:])
    if name in _ELEMENTWISE:
        return [_highest(marks)]
    if name in _REARRANGING:
        return bind(equation, marks)
    if name.startswith(("reduce_", "arg")) and "axes" in settings:
        return [marks[0].max(settings["axes"], initial=0)]
    if name.startswith("cum"):
        return [marks[0].max(settings["axis"], keepdims=True, initial=0)]
    if name == "dot_general":
        return [_product(marks[0], marks[1], settings["dimension_numbers"])]
    if name == "cholesky":
        return [marks[0].max((-2, -1), keepdims=True)]
    if name == "triangular_solve":
        solved = marks[1].max(-2 if settings["left_side"] else -1, keepdims=True)
        return [jnp.maximum(marks[0].max((-2, -1), keepdims=True), solved)]
    if name == "gather":
        return [_gathered(equation, *inputs)]
    if name == "dynamic_slice" and are_indices_fixed:
        return bind(equation, [marks[0], *(value.array for value in inputs[1:])])
    if name.startswith("scatter") and not inputs[1].varies:
        numbers, mode = settings["dimension_numbers"], settings["mode"]
        return [lax.scatter_max(marks[0], inputs[1].array, marks[2], numbers, mode=mode)]
    if name == "cond":
        branches = [map(_marks_of, _run(branch, inputs[1:])) for branch in settings["branches"]]
        return [_highest([marks[0], *each]) for each in zip(*branches, strict=True)]
    return [_highest([own.max(initial=0) for own in marks])] * len(equation.outvars)


def _product(left: Array, right: Array, numbers: Any) -> Array:
    (over_left, over_right), _ = numbers
    left = left.max(tuple(over_left), keepdims=True, initial=0)
    right = right.max(tuple(over_right), keepdims=True, initial=0)
    return jnp.maximum(
        lax.dot_general(left, jnp.ones_like(right), numbers),
        lax.dot_general(jnp.ones_like(left), right, numbers),
    )


def _gathered(equation: JaxprEqn, operand: _Value, indices: _Value) -> Array:
    numbers, marks = equation.params["dimension_numbers"], _marks_of(operand)
    if indices.varies:
        anywhere = marks.max(tuple(numbers.start_index_map), keepdims=True, initial=0)
        marks = jnp.broadcast_to(anywhere, marks.shape)
    picked = lax.gather(marks, indices.array, numbers, equation.params["slice_sizes"], mode="clip")
    choosing = jnp.expand_dims(_marks_of(indices).max(-1, initial=0), numbers.offset_dims)
    return jnp.maximum(picked, choosing)


def _scan(equation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    body, settings = equation.params["jaxpr"], equation.params
    fixed, carried = scan_counts(equation)
    whole = fixed + carried
    varies, outputs_vary = _varying_in_loop(
        body, [value.varies for value in inputs], fixed, carried
    )

    def typed(values: list[_Value], atoms: list[Any]) -> list[Any]:
        pairs = zip(values, forms(atoms), strict=True)
        return [(jnp.asarray(value.array, form.dtype), _marks_of(value)) for value, form in pairs]

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        pairs = zip([*carry, *row], varies[fixed:], strict=True)
        own = [_Value(array, marks if flag else None, flag) for (array, marks), flag in pairs]
        outputs = typed(_run(body, inputs[:fixed] + own), body.outvars)
        return outputs[:carried], outputs[carried:]

    given = typed(inputs, equation.invars)
    carry, rows = lax.scan(
        step, given[fixed:whole], given[whole:], settings["length"], settings["reverse"]
    )
    pairs = zip(carry + rows, outputs_vary, strict=True)
    return [_Value(array, marks if flag else None, flag) for (array, marks), flag in pairs]


def _varying_in_loop(
    body: Jaxpr, varies: list[bool], fixed: int, carried: int
) -> tuple[list[bool], list[bool]]:
    """Which of a loop's inputs and outputs depend on the parameters in some pass."""
    varying = {variable for variable, flag in zip(body.invars, varies, strict=True) if flag}
    for equation in body.eqns:
        if not varying.isdisjoint(variables(equation.invars)):
            varying.update(equation.outvars)
    outputs = [not varying.isdisjoint(variables([atom])) for atom in body.outvars]
    again = list(varies)
    for index in range(carried):
        again[fixed + index] = outputs[index] = outputs[index] or varies[fixed + index]
    return (varies, outputs) if again == varies else _varying_in_loop(body, again, fixed, carried)


def _marks_of(value: _Value) -> Array:
    return jnp.zeros(np.shape(value.array), np.int32) if value.marks is None else value.marks


def _highest(marks: list[Array]) -> Array:
    return functools.reduce(jnp.maximum, marks)
