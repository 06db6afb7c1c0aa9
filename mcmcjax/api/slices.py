"""Chains cut into equal slices for the cores of a CPU, and joined again."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mcmcjax.core.arrays import PyTree, is_continuous, namespace, take
from mcmcjax.engine.blocks import Rows
from mcmcjax.engine.chains import Chains, is_per_chain


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Slices:
    """JAX sees all cores as one device, which runs a loop of small operations on one of them.

    So each thread takes `width` of the chains, and their tuning is pooled after every block.
    """

    chains: int
    width: int

    @property
    def firsts(self) -> list[int]:
        """The last slice repeats some chains of the one before, so that all share one program."""
        return [min(c, self.chains - self.width) for c in range(0, self.chains, self.width)]

    def split(self, chains: Chains, drawn: Any) -> list[tuple[Chains, Any]]:
        def one(first: int) -> tuple[Chains, Any]:
            own = slice(first, first + self.width)
            adapter = jax.tree.map(
                lambda node: take(node, (..., own)) if is_per_chain(node) else node,
                chains.adapter,
                is_leaf=is_per_chain,
            )
            part = chains._replace(
                adapter=adapter, states=take(chains.states, own), first=np.uint32(first)
            )
            return part, take(drawn, np.s_[:, own])

        return list(map(one, self.firsts))

    def join(self, parts: Sequence[Chains], rows: Sequence[Rows]) -> tuple[Chains, Rows]:
        def pool(first: Any, *others: Any) -> Any:
            if is_per_chain(first):
                return self._joined([first, *others], -1)
            if not is_continuous(first):
                return first
            xp = namespace(first)
            values = xp.stack([first, *others])
            return xp.where((values == first).all(), first, values.mean(0))

        tuning = (part._replace(states=None, first=None) for part in parts)
        pooled = jax.tree.map(pool, *tuning, is_leaf=is_per_chain)
        states = self._joined([part.states for part in parts], 0)
        return pooled._replace(states=states), self._joined(rows, 1)

    def _joined(self, parts: Sequence[PyTree], axis: int) -> PyTree:
        xp, repeated = namespace(parts), len(parts) * self.width - self.chains

        def join(*leaves: Any) -> Any:
            return xp.concatenate([*leaves[:-1], xp.split(leaves[-1], [repeated], axis)[1]], axis)

        return jax.tree.map(join, *parts)
