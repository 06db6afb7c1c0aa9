"""A function as it is now: its traced program, and the values of everything that it captured.

JAX knows a function by the object, and goes on running the old program after a global has changed.
A `Program` is traced afresh and known by its content. The arrays that it captured are arguments of
the compiled code, so new values of the same shape compile nothing.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from mcmcjax.core.arrays import PyTree, is_traced, rebuild
from mcmcjax.core.module import Module
from mcmcjax.tracing.cache import per_model
from mcmcjax.tracing.callbacks import CALLBACKS, in_full_precision, python_code
from mcmcjax.tracing.fingerprint import Fingerprint, digest, fingerprint
from mcmcjax.tracing.jaxprs import equations, forms, is_jax_file, nested, rewritten, variables
from mcmcjax.tracing.threads import PythonCode, serving

# JAX keys its caches on this context, so a new value retraces the user's jitted functions too.
_attempt = jax.make_user_context()
_attempts = itertools.count()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Code:
    """A jaxpr that takes a program's inputs, its captured arrays and its arguments, in order."""

    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    fingerprint: Fingerprint
    result: Any  # the structure of the outputs


class Program(Module):
    """A traced function, to be called with arguments of the shapes that it was traced for."""

    code: Code
    inputs: tuple[Any, ...]
    captured: tuple[Any, ...]

    @classmethod
    def of(cls, function: Callable[..., PyTree], inputs: PyTree, *arguments: PyTree) -> Self:
        """The program of `function(inputs, *arguments)`, which keeps the inputs that it reads."""
        jaxpr, result = _trace(function, inputs, *arguments)
        given = jax.tree.leaves(inputs)
        read = {*variables(jaxpr.outvars)}.union(*(variables(e.invars) for e in jaxpr.eqns))
        own = {v: leaf for v, leaf in zip(jaxpr.invars, given, strict=False) if v in read}
        invars = [*own, *jaxpr.constvars, *jaxpr.invars[len(given) :]]
        opened = rewritten(jaxpr.replace(constvars=[], invars=invars), _self_contained)
        code = Code(opened, fingerprint(opened), jax.tree.structure(result))
        return cls(code, tuple(map(_as_array, own.values())), tuple(map(_private, jaxpr.consts)))

    def __call__(self, *arguments: PyTree) -> PyTree:
        jaxpr = self.code.jaxpr
        outputs = jax.core.eval_jaxpr(jaxpr, (), *self.flat(*arguments))
        return self.code.result.unflatten(outputs)

    def each(self, argument: PyTree) -> PyTree:
        """The results for a batch along the leading axis, compiled."""
        functions = () if is_traced(self, argument) else self.python_functions()
        return serving(functions, lambda: _each(self, argument), probes=True)

    @property
    def size(self) -> int:
        """How many numbers it computes from its arguments, as a bound on its memory."""
        jaxpr = self.code.jaxpr
        return _footprint(jaxpr, set(jaxpr.invars[len(self.constants) :]))

    @property
    def constants(self) -> tuple[Any, ...]:
        return *self.inputs, *self.captured

    def flat(self, *arguments: PyTree) -> list[Any]:
        """The values of the jaxpr's inputs, in the dtypes that it was traced for."""
        values = [*self.constants, *jax.tree.leaves(arguments)]
        pairs = list(zip(values, forms(self.code.jaxpr.invars), strict=True))
        for value, aval in pairs:
            if np.shape(value) != aval.shape:
                raise ValueError(f"Expected an array of shape {aval.shape}, got {np.shape(value)}.")
        return [
            value if is_traced(value) and value.dtype == a.dtype else jnp.asarray(value, a.dtype)
            for value, a in pairs
        ]

    def with_constants(self, constants: list[Any]) -> Self:
        return rebuild(self, constants)

    def digest(self) -> str:
        """A hash of the code and of what it captured, which is the same in every process."""
        return digest((self.code.fingerprint.digest, self.captured))

    def has_callback(self) -> bool:
        """Whether Python code computes a part of the result while the program runs."""
        return any(equation.primitive.name in CALLBACKS for equation in equations(self.code.jaxpr))

    def python_functions(self) -> tuple[PythonCode, ...]:
        """The results of `from_function` that it calls."""
        found = filter(None, map(python_code, equations(self.code.jaxpr)))
        return tuple(dict.fromkeys(found))

    def has_custom_derivative(self) -> bool:
        """Whether a rule from outside JAX gives a derivative. It is code that no jaxpr shows."""
        return any(
            equation.primitive.name == "custom_vjp_call"
            or not all(
                is_jax_file(equation.params[part].debug_info.func_filename)
                for part in ("call_jaxpr", "jvp_jaxpr_fun")
            )
            for equation in equations(self.code.jaxpr)
            if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        )


@per_model
def _each(program: Program, argument: PyTree) -> PyTree:
    return jax.vmap(program)(argument)


def _trace(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Jaxpr, PyTree]:
    """Trace afresh, bypassing every cache that could hold old values of what the function reads."""

    def attempt() -> tuple[Jaxpr, PyTree, bool]:
        with _attempt(next(_attempts)):
            trace = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)
            jaxpr, result = trace(*arguments)
        return jaxpr, result, _forget_conversions(jaxpr)

    jaxpr, result, may_be_stale = attempt()
    return attempt()[:2] if may_be_stale else (jaxpr, result)


def _forget_conversions(jaxpr: Jaxpr) -> bool:
    """Make JAX convert the jaxpr's NumPy arrays anew, and say whether that might change them.

    While any program holds JAX's form of a NumPy array, JAX hands that form out again: rounded to
    float32 even in float64, and blind to changes in place. Its entry in that cache ends with a weak
    reference's callback, and calling that leaves every compiled function as it is.
    """
    may_be_stale, is_x64 = False, jax.enable_x64.value
    for each in nested(jaxpr):
        literals = (v.val for e in each.eqns for v in e.invars if isinstance(v, Literal))
        for array in itertools.chain(each.consts, literals):
            if not isinstance(array, np.ndarray):
                continue
            for reference in weakref.getweakrefs(array):
                if type(reference) is weakref.ref and reference.__callback__ is not None:
                    reference.__callback__(reference)
                    may_be_stale |= array.itemsize == 4 or (array.itemsize == 8 and not is_x64)
    return may_be_stale


def _self_contained(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with its own copies of arrays, and with callbacks that work in its precision."""

    def with_copies(equation: Any) -> Any:
        if not any(isinstance(getattr(v, "val", None), np.ndarray) for v in equation.invars):
            return equation
        atoms = [
            Literal(_copy(v.val), v.aval) if isinstance(v, Literal) else v for v in equation.invars
        ]
        return equation.replace(invars=atoms)

    updated = [in_full_precision(with_copies(equation)) for equation in jaxpr.eqns]
    return jaxpr.replace(eqns=updated, consts=list(map(_copy, jaxpr.consts)))


def _copy(value: Any) -> Any:
    """A copy of JAX's form of a NumPy array, which may be a view of one that the user changes."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _as_array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value)


def _private(value: Any) -> Any:
    return np.array(value) if isinstance(value, np.ndarray) else value


def _footprint(jaxpr: Jaxpr, dependent: set[Any] | None) -> int:
    """The total size of the values that depend on some variables, or with None of all values."""
    total = 0
    for equation in jaxpr.eqns:
        if dependent is not None:
            if dependent.isdisjoint(variables(equation.invars)):
                continue
            dependent.update(equation.outvars)
        inner = sum(_footprint(j, None) for j in jaxprs_in_params(equation.params))
        own = sum(getattr(v.aval, "size", 0) for v in equation.outvars)
        total += max(own, inner * equation.params.get("length", 1))
    return total
