"""How a function of one chain is mapped over all: across devices, and in groups on each."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mcmcjax.core.arrays import PyTree, count_chains, is_traced, take

AXIS = "chains"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sharding:
    """`mesh` shares the chains among devices. Each works through its share in `groups`."""

    mesh: Mesh | None = None
    groups: int = 1

    @classmethod
    def over(cls, devices: Sequence[Any], groups: int = 1) -> Self:
        return cls(Mesh(np.array(devices), (AXIS,)), groups)

    def map(self, function: Callable[..., Any], shared: PyTree, *arguments: PyTree) -> Any:
        """`function(shared, *arguments)` for each chain, for any count of chains."""
        count = count_chains(arguments)

        def mapped(shared: PyTree, *arguments: PyTree) -> Any:
            each = jax.vmap(functools.partial(function, shared))
            return (
                each(*arguments) if self.groups == 1 else _in_groups(each, self.groups, *arguments)
            )

        if self.mesh is not None:
            # Each device then runs its own loops, with no collective inside a trajectory.
            spec = PartitionSpec(AXIS)
            specs = PartitionSpec(), *[spec] * len(arguments)
            mapped = jax.shard_map(
                mapped, mesh=self.mesh, in_specs=specs, out_specs=spec, check_vma=False
            )
        spare = -count % (self.groups * (1 if self.mesh is None else self.mesh.size))
        if not spare:
            return mapped(shared, *arguments)
        padded = jax.tree.map(
            lambda leaf: jnp.concatenate([leaf, jnp.repeat(leaf[-1:], spare, 0)]), arguments
        )
        return take(mapped(shared, *padded), slice(count))

    def place[T](self, tree: T, axis: int | None = None) -> T:
        """Share an axis of chains among the devices. With None, each device gets the whole tree.

        JAX shares only an axis that the devices divide evenly, so any other is copied to each too.
        """
        if self.mesh is None:
            return tree

        def placed(leaf: Any) -> jax.Array:
            assert self.mesh is not None
            spec: list[str | None] = [None] * np.ndim(leaf)
            if axis is not None and leaf.shape[axis] % self.mesh.size == 0:
                spec[axis] = AXIS
            sharding = NamedSharding(self.mesh, PartitionSpec(*spec))
            if is_traced(leaf):
                return jax.lax.with_sharding_constraint(leaf, sharding)
            if isinstance(leaf, jax.Array):
                return jax.device_put(leaf, sharding)
            # Each process holds all of it, and `device_put` would compare their copies.
            return jax.make_array_from_callback(
                np.shape(leaf), sharding, np.asarray(leaf).__getitem__
            )

        return jax.tree.map(placed, tree)


def _in_groups(mapped: Callable[..., Any], groups: int, *arguments: PyTree) -> Any:
    grouped = jax.tree.map(lambda v: v.reshape(groups, len(v) // groups, *v.shape[1:]), arguments)
    results = jax.lax.map(lambda group: mapped(*group), grouped)
    return jax.tree.map(lambda v: v.reshape(groups * v.shape[1], *v.shape[2:]), results)
