"""Walking and rewriting jaxprs, with the loops, branches and calls inside them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

# Primitives that only call the jaxpr inside them.
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
_JAX = str(Path(jax.__file__).parent / "_")[:-1]


def nested(jaxpr: Jaxpr) -> list[Jaxpr]:
    """The jaxpr, and once each all those inside it."""
    found, seen = [jaxpr], {id(jaxpr)}
    for each in found:
        for inner in (inner for e in each.eqns if e.params for inner in jaxprs_in_params(e.params)):
            if id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations at every depth."""
    return (equation for each in nested(jaxpr) for equation in each.eqns)


def variables(atoms: list[Any]) -> list[Var]:
    """The inputs or outputs that are not literals."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def forms(atoms: Sequence[Any]) -> list[jax.core.ShapedArray]:
    """The shape and dtype of each of some inputs or outputs."""
    return [atom.aval for atom in atoms]


def scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """How many inputs of a `scan` are constants, and how many after those are its carry."""

    def count_whole(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        # A value that is scanned over has one more axis outside the body than inside it.
        return sum(a.ndim == b.ndim for a, b in zip(forms(outside), forms(inside), strict=True))

    body = equation.params["jaxpr"]
    carried = count_whole(equation.outvars, body.outvars)
    return count_whole(equation.invars, body.invars) - carried, carried


def replaced_by(equation: JaxprEqn, jitted: Callable[..., Any]) -> JaxprEqn:
    """An equation with the same inputs and outputs that calls a jitted function instead."""
    (call,) = jax.make_jaxpr(jitted)(*forms(equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def rewritten(jaxpr: Jaxpr, rewrite: Callable[[Jaxpr], Jaxpr]) -> Jaxpr:
    """The jaxpr after `rewrite`, which is first applied to those inside it.

    A jaxpr that is used in several places stays one object, since JAX caches by identity.
    """
    done: dict[int, Jaxpr] = {}

    def within(value: Any) -> Any:
        if isinstance(value, Jaxpr):
            if id(value) not in done:
                done[id(value)] = rewrite(value.replace(eqns=list(map(updated, value.eqns))))
            return done[id(value)]
        if isinstance(value, tuple) and any(isinstance(item, Jaxpr) for item in value):
            return getattr(value, "_make", tuple)(map(within, value))
        return value

    def updated(equation: JaxprEqn) -> JaxprEqn:
        if not any(True for _ in jaxprs_in_params(equation.params)):
            return equation
        return equation.replace(params={name: within(v) for name, v in equation.params.items()})

    return within(jaxpr)


def bind(equation: JaxprEqn, inputs: list[Any], **changes: Any) -> list[Any]:
    """The outputs of an equation for some inputs, with some of its parameters changed."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changes))
    return outputs if primitive.multiple_results else [outputs]


def call_stack(equation: JaxprEqn) -> list[CodeType]:
    """The functions that made an equation, innermost first, out to the enclosing jaxpr."""
    traceback = equation.source_info.traceback
    return traceback.raw_frames()[0] if traceback else []


def is_jax_file(name: str | None) -> bool:
    return name is not None and name.startswith(_JAX)


def jax_calls(stack: list[CodeType]) -> list[CodeType]:
    """The inner part of a call stack, which lies in JAX itself."""
    return list(itertools.takewhile(lambda code: is_jax_file(code.co_filename), stack))
