"""A column (n, 1) that meets a vector (n,). They broadcast to n × n, which is another model."""

from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from mcmcjax.core.target import Target
from mcmcjax.tracing.entries import name_of
from mcmcjax.tracing.jaxprs import call_stack, equations, forms, jax_calls
from mcmcjax.tracing.program import Program

_ADDS_AN_AXIS = ("rewriting_take", "expand_dims")
_MAKES_COLUMNS = ("reshape", "slice", "gather", "dynamic_slice", "dot_general")
_COMBINES = (
    *("add", "sub", "mul", "div", "pow", "rem", "max", "min", "atan2", "select_n", "and", "or"),
    *("eq", "ne", "lt", "le", "gt", "ge", "igamma", "igammac", "regularized_incomplete_beta"),
)


class _Origin(NamedTuple):
    """The constants that an array depends on, and how it came by its axes."""

    data: frozenset[int] = frozenset()
    is_column: bool = False  # it is like (n, 1), and the user did not add that axis
    is_row: bool = False  # it is a vector that broadcasting has turned into a row


class _OuterProduct(Exception):
    pass


def check_broadcasts(program: Program, target: Target) -> None:
    """Refuse a column and a vector of one length that meet, unless both come from the same data."""
    jaxpr, constants = program.code.jaxpr, program.constants
    origins = [
        _Origin(
            frozenset([i] if i < len(constants) and constants[i].size > 1 else []), _is_column(v)
        )
        for i, v in enumerate(jaxpr.invars)
    ]
    try:
        _follow(jaxpr, origins)
    except _OuterProduct as found:
        size, *sides = found.args
        column, vector = (
            " and ".join(sorted({name_of(target, constants[i]) for i in side.data})[:3])
            or "the parameters"
            for side in sides
        )
        raise ValueError(
            f"In the log density, a column of shape ({size}, 1) from {column} meets a vector of "
            f"shape ({size},) from {vector}, and they broadcast to {size} × {size}. Make the "
            'column a vector, with `column[:, 0]`, or `frame["y"]` for `frame[["y"]]`. If every '
            "pair is meant, write `vector[None, :]`."
        ) from None


def _follow(jaxpr: Jaxpr, given: list[_Origin]) -> list[_Origin]:
    origins = {v: _Origin(frozenset(), _is_column(v)) for v in jaxpr.constvars}
    origins.update(zip(jaxpr.invars, given, strict=True))

    def read(atom: Any) -> _Origin:
        return _Origin() if isinstance(atom, Literal) else origins[atom]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        data = frozenset().union(*(origin.data for origin in inputs))
        outputs = [_result(equation, inputs, v)._replace(data=data) for v in equation.outvars]
        for inner in filter(_has_matrices, jaxprs_in_params(equation.params)):
            results = _follow(inner, _passed(inputs, equation.invars, inner.invars))
            if len(results) == len(outputs) and "scatter" not in equation.primitive.name:
                outputs = _passed(results, inner.outvars, equation.outvars)
        origins.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _has_matrices(jaxpr: Jaxpr) -> bool:
    atoms = (v for equation in equations(jaxpr) for v in (*equation.invars, *equation.outvars))
    return any(len(_shape(atom)) == 2 for atom in atoms)


def _passed(origins: list[_Origin], before: list[Any], after: list[Any]) -> list[_Origin]:
    """Origins across the edge of a call or a loop, whose last arguments are those of its body."""
    passed = [_Origin()] * len(after)
    for i in range(-min(len(before), len(after)), 0):
        is_same = _shape(before[i]) == _shape(after[i])
        passed[i] = origins[i] if is_same else _Origin(origins[i].data, _is_column(after[i]))
    return passed


def _result(equation: JaxprEqn, inputs: list[_Origin], output: Any) -> _Origin:
    name, shape, operands = equation.primitive.name, _shape(output), forms(equation.invars)
    if len(shape) != 2:
        return _Origin()
    if name == "broadcast_in_dim":
        before = operands[0].shape
        if len(before) == 2:
            return inputs[0]
        is_row = len(before) == 1 and equation.params["broadcast_dimensions"] == (1,)
        return _Origin(is_row=is_row and before[0] > 1 and not _is_on_purpose(equation))
    wide = [o for o, v in zip(inputs, operands, strict=True) if v.size > 1]
    columns, rows = [o for o in wide if o.is_column], [o for o in wide if o.is_row]
    if name in _COMBINES and shape[0] == shape[1]:
        for column, row in ((c, r) for c in columns for r in rows if c.data != r.data):
            raise _OuterProduct(shape[0], column, row)
    if _is_column(output):
        is_made = name in _MAKES_COLUMNS and operands[0].shape != shape
        return _Origin(is_column=bool(columns) or is_made)
    is_elementwise = all(v.ndim in (0, 2) for v in operands) and name != "transpose"
    if not (wide and is_elementwise) or name == "dot_general":
        return _Origin()
    return _Origin(is_column=len(columns) == len(wide), is_row=len(rows) == len(wide))


def _shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _is_column(variable: Any) -> bool:
    shape = _shape(variable)
    return len(shape) == 2 and shape[1] == 1 < shape[0]


def _is_on_purpose(equation: JaxprEqn) -> bool:
    """Whether the new axis was asked for, by an index of None, by name or by `vmap`."""
    calls = jax_calls(call_stack(equation))
    return any(
        code.co_name in _ADDS_AN_AXIS or code.co_filename.endswith("batching.py") for code in calls
    ) or any(
        code.co_name.startswith("broadcast_") and code.co_name != "broadcast_arrays"
        for code in calls[-1:]
    )
