"""The move of Metropolis, Rosenbluth, Rosenbluth, Teller and Teller (1953), as a kernel.

It describes one replica. The library runs many at once, and tunes the field named `step_size`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

import mcmcjax as mj
from mcmcjax.examples.hard_disks import box


class Sweep(mj.Kernel):
    """One cycle: each disk in turn tries a uniform shift of up to `step_size` on each axis.

    A shift is as likely as its reverse, and all legal configurations weigh the same, so the
    Metropolis rule is to accept unless the disk would overlap another. Testing only the disk that
    moved takes N distances, where calling the target would take N².
    """

    step_size: float = 0.01
    target_acceptance: float = 0.35

    def step(self, key: Any, target: Any, state: mj.State) -> tuple[mj.State, mj.Info]:
        diameter = _diameter_of(target)
        current = box.to_fixed_point(state.position)

        # A disk stays put until its turn, so the whole cycle can be proposed in one draw.
        reach = jnp.minimum(self.step_size, 0.5)  # which already covers the box
        shifts = reach * jax.random.uniform(key, current.shape, jnp.float32, -1, 1)
        proposed = current + box.to_fixed_point(shifts)

        def try_move(centres: Any, move: Any) -> tuple[Any, jax.Array]:
            disk, old, new = move
            centres = _place(centres, disk, new)
            accepted = _count_within(diameter, new, centres) == 1  # only the disk itself
            return _place(centres, disk, jnp.where(accepted, new, old)), accepted

        disks = jnp.arange(len(current), dtype=jnp.uint32)
        centres, accepted = jax.lax.scan(try_move, tuple(current.T), (disks, current, proposed))

        position = box.from_fixed_point(jnp.stack(centres, -1), state.position.dtype)
        return state._replace(position=position), mj.Info(acceptance_rate=accepted.mean())

    def memory(self, dimension: int) -> float:
        # A cycle moves every disk, so the default, which grows with their number, is far too long.
        return 20.0


def _diameter_of(target: Any) -> jax.Array:
    # This kernel never calls the target, so on any other it would be silently wrong.
    if getattr(target, "log_density", None) is not box.log_density or target.constraints:
        raise TypeError("Sweep samples only hard disks: use hard_disks.target(packing_fraction).")
    return target.data


def _place(centres: Any, disk: jax.Array, point: jax.Array) -> Any:
    return tuple(
        jax.lax.dynamic_update_index_in_dim(axis, value, disk, 0)
        for axis, value in zip(centres, point, strict=True)
    )


def _count_within(distance: jax.Array, point: jax.Array, centres: Any) -> jax.Array:
    # On a CPU, XLA fuses a sum of slices into one vectorised loop, and a dot is its fastest total.
    slices = math.gcd(len(centres[0]), box.COLUMNS)
    counts: Any = 0.0
    for x, y in zip(*(jnp.split(axis, slices) for axis in centres), strict=True):
        squared = box.offset(x, point[0]) ** 2 + box.offset(y, point[1]) ** 2
        counts += (squared < box.squared_length(distance)).astype(jnp.float32)
    return counts @ jnp.ones_like(counts)
