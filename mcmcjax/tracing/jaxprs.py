"""Walking and rewriting jaxprs, with the loops, branches and calls inside them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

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


def rewritten(jaxpr: Jaxpr, rewrite: Callable[[Jaxpr], Jaxpr]) -> Jaxpr:
    """The jaxpr after `rewrite`, which is first applied to those inside it.

    A jaxpr that is used in several places stays one object, by which JAX caches its derivatives.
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
