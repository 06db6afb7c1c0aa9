"""Random numbers addressed by seed, transition and chain.

A number depends on its address alone, so draws do not depend on how a run is cut into blocks.
The generator is JAX's own, Threefry-2x32 at its full 20 rounds (Salmon et al. 2011). It is
written out here because one straight-line hash compiles in a fraction of the time that splitting
a key for each chain does, and compiling is most of a small run.
"""

import math
import numbers
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mcmcjax.core.arrays import Array

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)
_GOLDEN_RATIO = np.uint32(0x9E3779B9)
_IMPLEMENTATION = "threefry2x32"
# XLA would otherwise compile, and compute, the whole hash again for each use of its result.
_once = lax.optimization_barrier


def threefry(seed: Array, high: Array, low: Array) -> tuple[Array, Array]:
    """Two random 32-bit words for each counter (high, low)."""
    keys = (seed[0], seed[1], seed[0] ^ seed[1] ^ _KEY_PARITY)
    a, b = jnp.broadcast_arrays(high + keys[0], low + keys[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = lax.add(a, b)
            left = lax.shift_left(b, np.uint32(bits))
            right = lax.shift_right_logical(b, np.uint32(32 - bits))
            b = lax.bitwise_xor(lax.bitwise_or(left, right), a)
        a = lax.add(a, keys[group % 3])
        b = lax.add(b, lax.add(keys[(group + 1) % 3], np.uint32(group)))
    return a, b


def box_muller(high: Array, low: Array) -> Array:
    """Two independent normals from two random words, as the parts of one complex number.

    They have the resolution of float32 and reach out to 6.6. XLA computes a complex number in one
    loop, where two real results would each repeat the hash.
    """
    uniform = ((high >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31
    radius = jnp.sqrt(-2 * jnp.log(uniform))
    angle = ((low >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5 - 2**22) * (math.pi / 2**23)
    # Within ±π/2 Taylor's series is exact to float32, in half the time of the general routines.
    cosine = sinc = jnp.ones_like(angle)
    for power in range(12, 0, -2):
        cosine = 1 - angle**2 * cosine * (1 / (power * (power - 1)))
        sinc = 1 - angle**2 * sinc * (1 / (power * (power + 1)))
    return lax.complex(jnp.where(low & 1, radius, -radius) * cosine, radius * angle * sinc)


@jax.custom_batching.custom_vmap
def _normal_pairs(seed: Array, high: Array, low: Array) -> Array:
    return _once(box_muller(*threefry(seed, high, low)))


@_normal_pairs.def_vmap
def _for_all_chains(size: int, batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
    """One flat loop, since a short last axis would leave the processor's vector units idle."""
    if batched == [False, False, True]:
        seed, high, low = arguments
        return _normal_pairs(seed, high, _once(low.ravel())).reshape(low.shape), True
    axes = [0 if is_batched else None for is_batched in batched]
    return jax.vmap(_normal_pairs.fun, axes)(*arguments), True


def seed_of(key: Array) -> Array:
    """The two words of a JAX key, typed or raw."""
    if isinstance(key, numbers.Number | None):
        raise TypeError(f"Expected a JAX key, such as jax.random.key(0), got {key!r}.")
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError("Expected one JAX key, got a batch of them.")
    return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


class Noise(NamedTuple):
    """The randomness of one chain in one transition. Call one of `key` and `normals`, once."""

    seed: Array
    transition: Any = np.uint32(0)
    chain: Any = np.uint32(0)
    drawn: tuple[Array, Array] | None = None  # the result of `draw`, if that was called in advance

    @classmethod
    def of(cls, key: Array | None, chain: int = 0) -> Self:
        """With None, a fixed seed."""
        return cls(np.zeros(2, np.uint32) if key is None else seed_of(key), chain=np.uint32(chain))

    def key(self) -> Array:
        """A JAX key, for kernels that draw their own numbers."""
        words = _once(jnp.stack(threefry(self.seed, self.transition, self.chain)))
        return jax.random.wrap_key_data(words, impl=_IMPLEMENTATION)

    def stream(self, number: Any) -> Self:
        """Independent noise at the same address, for a part of a kernel or a pass of a loop."""
        mixed = lax.add(lax.mul(self.seed[0], _GOLDEN_RATIO), _KEY_PARITY) + jnp.uint32(number)
        return self._replace(seed=jnp.stack([self.seed[1], mixed]), drawn=None)

    def uniforms(self, count: int, dtype: Any) -> Array:
        """`count` numbers in the open interval (0, 1), symmetric about one half."""
        high, low = threefry(self.seed, self.transition, self._counters(count))
        if dtype == jnp.float64:
            bits = high.astype(jnp.uint64) << 20 | low >> 12
            return _once((bits.astype(dtype) + 0.5) * 2.0**-52)
        return _once(((high >> 9).astype(jnp.float32) + 0.5) * 2.0**-23)

    def normals(self, like: Array) -> tuple[Array, Array]:
        """Standard normals shaped like a vector, and the log of a uniform for the accept test."""
        z, pair = (v.astype(like.dtype) for v in self.drawn or self.draw(like.size))
        # Half the squared length of two normals is exponential, which saves a second hash.
        return z, -(pair[0] ** 2 + pair[1] ** 2) / 2

    def draw(self, size: int) -> tuple[Array, Array]:
        """`size` standard normals, and two more."""
        pairs = _normal_pairs(self.seed, self.transition, self._counters((size + 3) // 2))
        z = jnp.concatenate([pairs[1:].real, pairs[1:].imag])[:size]
        return z, jnp.stack([pairs[0].real, pairs[0].imag])

    def _counters(self, count: int) -> Array:
        return self.chain * np.uint32(count) + lax.iota(np.uint32, count)

    def shared_uniform(self) -> Array:
        """A number in [0, 1) common to all chains, evenly spread over successive transitions."""
        turns = (self.seed[0] + self.seed[1] + self.transition) * _GOLDEN_RATIO
        return (turns >> 8).astype(jnp.float32) * 2.0**-24
