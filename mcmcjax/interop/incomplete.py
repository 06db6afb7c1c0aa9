"""The log odds of the regularised incomplete beta and gamma functions, which hold both tails.

JAX's own functions underflow in the tails, where a truncated density divides by them, and its
`betainc` has no derivative in the two shapes. These continued fractions can be differentiated in
every argument, in forward mode.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from mcmcjax.core.arrays import Array

_MOST_TERMS = 5000
# A whole-number shape ends the fraction early, but not its derivative in that shape.
_FASTEST_DECAY = 0.01


@jax.jit
def logit_betainc(a: Array, b: Array, x: Array) -> Array:
    a, b, x = _reals(a, b, x)
    is_lower = x < (a + 1) / (a + b + 2)
    p, q, z = jnp.where(is_lower, a, b), jnp.where(is_lower, b, a), jnp.where(is_lower, x, 1 - x)

    def odd(m: Any) -> Array:
        return -(p + m) / (p + 2 * m) * (p + q + m) / (p + 2 * m + 1) * z

    # The odd and even terms of the usual fraction differ greatly in size, so they go in pairs.
    def term(m: Array) -> tuple[Array, Array]:
        even = m / (p + 2 * m - 1) * (q - m) / (p + 2 * m) * z
        return -odd(m - 1) * even, 1 + even + odd(m)

    log_power = a * jnp.log(x) + b * jnp.log1p(-x) + gammaln(a + b) - gammaln(a) - gammaln(b)
    tail = log_power + jnp.log(_continued_fraction(1 + odd(0), term) / p)
    return _log_odds(jnp.where(z == 0, -jnp.inf, tail), is_lower, (a > 0) & (b > 0))


@jax.jit
def logit_gammainc(a: Array, x: Array) -> Array:
    a, x = _reals(a, x)
    is_lower = x < a + 1

    def term(n: Any) -> tuple[Array, Array]:
        return (
            jnp.where(is_lower, jnp.where(n % 2, -(a + n // 2), n // 2) * x, n * (a - n)),
            jnp.where(is_lower, a + n, x + 2 * n + 1 - a),
        )

    fraction = _continued_fraction(term(0)[1], term)
    tail = a * jnp.log(x) - x - gammaln(a) + jnp.log(fraction)
    return _log_odds(jnp.where((x == 0) | (x == jnp.inf), -jnp.inf, tail), is_lower, a > 0)


def _reals(*values: Array) -> list[Array]:
    dtype = jnp.result_type(float)
    return list(jnp.broadcast_arrays(*(jnp.asarray(value, dtype) for value in values)))


def _log_odds(tail: Array, is_lower: Array, is_valid: Array) -> Array:
    odds = tail - jnp.log(-jnp.expm1(tail))
    return jnp.where(is_valid, jnp.where(is_lower, odds, -odds), jnp.nan)


def _continued_fraction(first: Array, term: Callable[[Array], tuple[Array, Array]]) -> Array:
    """1 / (first + a₁ / (b₁ + a₂ / (b₂ + …))) by Steed's method, or NaN if it does not converge."""
    epsilon = jnp.finfo(first.dtype).eps

    def is_unconverged(state: tuple[Array, ...]) -> Array:
        *_, total, bound = state
        return bound > epsilon * jnp.abs(total)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        n, quotient, change, total, bound = state
        numerator, denominator = term(n)
        following = 1 / (denominator + numerator * quotient)
        decay = -numerator * quotient * following
        bound *= jnp.maximum(jnp.abs(decay), _FASTEST_DECAY)
        return n + 1, following, change * decay, total + change * decay, bound

    inverse = 1 / first
    start: tuple[Any, ...] = jnp.ones((), first.dtype), inverse, inverse, inverse, abs(inverse)
    state = jax.lax.while_loop(
        lambda s: is_unconverged(s).any() & (s[0] < _MOST_TERMS), step, start
    )
    return jnp.where(is_unconverged(state), jnp.nan, state[3])
