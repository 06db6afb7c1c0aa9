"""The logarithms of the regularised incomplete beta and gamma functions.

JAX's own underflow in the tails, where a truncated density divides by them, and its `betainc` has
no derivative in the two shapes. These are the continued fractions of DLMF 8.17.22, 8.9.1 and
8.9.2, which forward-mode differentiation can follow in every argument.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln, gammaln

from mcmcjax.core.arrays import Array

_MOST_TERMS = 5000
# A whole-number shape ends the fraction early, but not its derivative in that shape.
_FASTEST_DECAY = 0.01


def log_betainc(a: Array, b: Array, x: Array) -> Array:
    return _log_beta_tails(a, b, x)[0]


def log_betaincc(a: Array, b: Array, x: Array) -> Array:
    return _log_beta_tails(a, b, x)[1]


def log_gammainc(a: Array, x: Array) -> Array:
    return _log_gamma_tails(a, x)[0]


def log_gammaincc(a: Array, x: Array) -> Array:
    return _log_gamma_tails(a, x)[1]


@jax.jit
def _log_beta_tails(a: Array, b: Array, x: Array) -> tuple[Array, Array]:
    a, b, x = _reals(a, b, x)
    is_lower = x < (a + 1) / (a + b + 2)
    p, q, z = jnp.where(is_lower, a, b), jnp.where(is_lower, b, a), jnp.where(is_lower, x, 1 - x)

    def term(n: Array) -> tuple[Array, Array]:
        m = n // 2
        product = jnp.where(n % 2, -(p + m) * (p + q + m), m * (q - m))
        return product * z / ((p + n - 1) * (p + n)), jnp.ones_like(z)

    log_power = a * jnp.log(x) + b * jnp.log1p(-x) - betaln(a, b)
    tail = log_power + jnp.log(_continued_fraction(jnp.ones_like(z), term) / p)
    return _both_tails(jnp.where(z == 0, -jnp.inf, tail), is_lower, (a > 0) & (b > 0))


@jax.jit
def _log_gamma_tails(a: Array, x: Array) -> tuple[Array, Array]:
    a, x = _reals(a, x)
    is_lower = x < a + 1

    def term(n: Array) -> tuple[Array, Array]:
        below = jnp.where(n % 2, -(a + n // 2), n // 2) * x
        return (
            jnp.where(is_lower, below, n * (a - n)),
            jnp.where(is_lower, a + n, x + 2 * n + 1 - a),
        )

    fraction = _continued_fraction(jnp.where(is_lower, a, x + 1 - a), term)
    tail = a * jnp.log(x) - x - gammaln(a) + jnp.log(fraction)
    return _both_tails(jnp.where((x == 0) | (x == jnp.inf), -jnp.inf, tail), is_lower, a > 0)


def _reals(*values: Array) -> list[Array]:
    dtype = jnp.result_type(float)
    return list(jnp.broadcast_arrays(*(jnp.asarray(value, dtype) for value in values)))


def _both_tails(tail: Array, is_lower: Array, is_valid: Array) -> tuple[Array, Array]:
    tail = jnp.where(is_valid, tail, jnp.nan)
    rest = jnp.where(tail < -1, jnp.log1p(-jnp.exp(tail)), jnp.log(-jnp.expm1(tail)))
    return jnp.where(is_lower, tail, rest), jnp.where(is_lower, rest, tail)


def _continued_fraction(first: Array, term: Callable[[Array], tuple[Array, Array]]) -> Array:
    """1 / (first + a₁ / (b₁ + a₂ / (b₂ + …))) by Steed's method, or NaN if it does not converge."""
    epsilon = jnp.finfo(first.dtype).eps

    def is_open(state: tuple[Array, ...]) -> Array:
        *_, total, bound = state
        return bound > epsilon * jnp.abs(total)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        n, quotient, change, total, bound = state
        numerator, denominator = term(n)
        following = 1 / (denominator + numerator * quotient)
        decay = -numerator * quotient * following
        bound *= jnp.maximum(jnp.abs(decay), _FASTEST_DECAY)
        return n + 1, following, change * decay, total + change * decay, bound

    start = jnp.ones((), first.dtype), 1 / first, 1 / first, 1 / first, jnp.abs(1 / first)
    state = jax.lax.while_loop(lambda s: is_open(s).any() & (s[0] < _MOST_TERMS), step, start)
    return jnp.where(is_open(state), jnp.nan, state[3])
