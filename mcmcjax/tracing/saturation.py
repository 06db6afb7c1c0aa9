"""A density in which nothing overflows or underflows, to tell those from a true boundary."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from mcmcjax.core.arrays import is_continuous
from mcmcjax.tracing.fingerprint import fingerprint
from mcmcjax.tracing.jaxprs import bind, equations, replaced_by, rewritten
from mcmcjax.tracing.program import Program

# In exact arithmetic these are finite for finite inputs, and not zero unless an input is.
_NEVER_ZERO = ("exp", "exp2", "logistic", "erfc", "cosh")
_PRODUCTS = ("pow", "reduce_prod", "cumprod", "expm1", "sinh")


def saturated(program: Program) -> Program | None:
    """The program with its exponentials and products clipped to the float range, if it has any."""
    if not any(map(_can_saturate, equations(program.code.jaxpr))):
        return None
    jaxpr = rewritten(program.code.jaxpr, _with_saturation)
    return program.replace(
        code=dataclasses.replace(program.code, jaxpr=jaxpr, fingerprint=fingerprint(jaxpr))
    )


def _can_saturate(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _NEVER_ZERO + _PRODUCTS and is_continuous(
        equation.outvars[0].aval
    )


def _with_saturation(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr.replace(eqns=[_saturating(e) if _can_saturate(e) else e for e in jaxpr.eqns])


def _saturating(equation: JaxprEqn) -> JaxprEqn:
    @jax.jit
    def call(*inputs: jax.Array) -> jax.Array:
        (result,), first = bind(equation, list(inputs)), inputs[0]
        limits, is_regular = jnp.finfo(result.dtype), jnp.isfinite(first)
        if equation.primitive.name not in _NEVER_ZERO:
            is_regular &= first != 0
        is_regular = is_regular if is_regular.shape == result.shape else is_regular.all()
        size = jnp.clip(jnp.abs(result), limits.tiny, limits.max)
        return jnp.where(is_regular, jnp.copysign(size, result), result)

    return replaced_by(equation, call)
