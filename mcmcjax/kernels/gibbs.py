"""Gibbs sampling: each block of parameters has a kernel of its own."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.core.arrays import Array, PyTree
from mcmcjax.core.conditioned import Names
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.layout import covers, named_leaves
from mcmcjax.core.noise import Noise, seed_of
from mcmcjax.core.target import LogDensity, Target
from mcmcjax.kernels.blockwise import (
    Block,
    Blockwise,
    GibbsInfo,
    GibbsState,
    check_part,
    overall,
    update,
)


class Gibbs(Blockwise):
    """Update the blocks in turn, each given the rest (Geman and Geman 1984).

    blocks: `{name or tuple of names: kernel}`. The kernel of one name sees its value, and that of
        a tuple a dict. Blocks may overlap, and every parameter must be in one.
    order: "fixed" as given, or "random" for a new permutation in each transition.
    """

    blocks: Any
    order: str
    permutation: Array | None  # of one transition, set by `share`

    # A generated `__init__` would sort the dict, whose keys mix names and tuples.
    def __init__(self, blocks: Any, order: str = "fixed", permutation: Array | None = None) -> None:
        self.blocks, self.order, self.permutation = blocks, order, permutation
        if self.order not in ("fixed", "random"):
            raise ValueError(f'order must be "fixed" or "random", got {self.order!r}.')
        if isinstance(self.blocks, Mapping):
            self.blocks = tuple(_block(*item) for item in self.blocks.items())
        is_valid = isinstance(self.blocks, tuple) and all(isinstance(b, Block) for b in self.blocks)
        if not (is_valid and self.blocks):
            raise TypeError('Gibbs takes a dict such as {"z": mj.Enumerate(), "mu": mj.HMC()}.')
        if len({block.label for block in self.blocks}) < len(self.blocks):
            raise ValueError("Two blocks of Gibbs have the same names.")

    def __getitem__(self, names: Names) -> Kernel:
        """The kernel of a block, such as the tuned `fit.kernel["mu"]`."""
        return {block.names: block.kernel for block in self.blocks}[names]

    @property
    def parts(self) -> tuple[Block, ...]:
        return self.blocks

    def with_kernels(self, kernels: Iterable[Kernel]) -> Self:
        pairs = zip(self.blocks, kernels, strict=True)
        return self.replace(blocks=tuple(block.replace(kernel=kernel) for block, kernel in pairs))

    def memory(self, dimension: int) -> float:
        return super().memory(max(dimension // len(self.blocks), 1))

    def init(self, target: LogDensity, position: PyTree, key: Array | None = None) -> GibbsState:
        state = super().init(target, position, key)
        self._check_coverage(state.position)
        return state

    def share(self, uniform: Array) -> Self:
        kernel = super().share(uniform)
        if self.order == "fixed":
            return kernel
        word = (uniform * 2**24).astype(np.uint32)
        return kernel.replace(permutation=self._shuffle(Noise(jnp.stack([word, word]))))

    def step(
        self, key: Array, target: LogDensity, state: GibbsState
    ) -> tuple[GibbsState, GibbsInfo]:
        seed, count = seed_of(key), len(self.blocks)
        updates = [
            functools.partial(update, block, Noise(seed, np.uint32(index)), Target.of(target))
            for index, block in enumerate(self.blocks)
        ]

        def in_fixed_order(state: GibbsState) -> tuple[GibbsState, dict[str, Any]]:
            infos: dict[str, Any] = {}
            for turn in updates:
                state, infos = turn(state, infos)
            return state, infos

        if self.order == "fixed":
            state, infos = in_fixed_order(state)
        else:
            order = self.permutation
            order = self._shuffle(Noise(seed, np.uint32(count))) if order is None else order
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(in_fixed_order, state)[1])
            state, infos = jax.lax.fori_loop(
                0, count, lambda i, loop: jax.lax.switch(order[i], updates, *loop), (state, blank)
            )
        return state, overall(infos)

    def _shuffle(self, noise: Noise) -> Array:
        return noise.uniforms(len(self.blocks), np.float32).argsort()

    def _check_coverage(self, position: PyTree) -> None:
        given = [name for block in self.blocks for name in block.each_name]
        missing = [
            name
            for name, leaf in named_leaves(position).items()
            if leaf.size and not any(covers(key, name) for key in given)
        ]
        if missing:
            raise ValueError(f"No block of Gibbs updates {', '.join(missing)}. Give each a kernel.")


def _block(names: Any, kernel: Any) -> Block:
    check_part("Gibbs", kernel)
    if not isinstance(names, tuple):
        return Block(str(names), kernel, str(names))
    return Block(tuple(map(str, names)), kernel, ",".join(map(str, names)))
