"""How a function of one chain is mapped over all: across devices, and in groups on each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mcmcjax.adaptation.window import count_chains
from mcmcjax.core.arrays import PyTree, take

AXIS = "chains"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Spread:
    """`mesh` shares the chains among devices. Each works through its share in `groups`."""

    mesh: Mesh | None = None
    groups: int = 1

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

    def constrain(self, tree: PyTree, *axes: str | None) -> PyTree:
        """Lay out the leading axes over the devices. With none given, each device gets it all."""
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(
            tree, NamedSharding(self.mesh, PartitionSpec(*axes))
        )


def _in_groups(mapped: Callable[..., Any], groups: int, *arguments: PyTree) -> Any:
    grouped = jax.tree.map(lambda v: v.reshape(groups, len(v) // groups, *v.shape[1:]), arguments)
    results = jax.lax.map(lambda group: mapped(*group), grouped)
    return jax.tree.map(lambda v: v.reshape(groups * v.shape[1], *v.shape[2:]), results)
