"""What the kernels that are made of several others share: a state, and a turn, for each."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import Window
from mcmcjax.core.arrays import Array, PyTree, like
from mcmcjax.core.conditioned import Conditioned, Names, block_of, with_block
from mcmcjax.core.data import is_number_list
from mcmcjax.core.euclidean import EuclideanKernel
from mcmcjax.core.kernel import (
    Fault,
    Kernel,
    State,
    check_exact_density,
    check_kernel,
    evaluations,
    is_divergent,
)
from mcmcjax.core.module import Module
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import Density, LogDensity, Target
from mcmcjax.kernels.conditional import Conditional
from mcmcjax.kernels.enumerate import Enumerate
from mcmcjax.kernels.independence import Independence
from mcmcjax.kernels.metropolis_hastings import MetropolisHastings

LONGEST_MEMORY = 100.0
# Their states are sure to hold the joint log density, which saves evaluating it between blocks.
_KEEP_THE_DENSITY = (EuclideanKernel, MetropolisHastings, Independence, Conditional, Enumerate)


class Block(Module):
    """A name or a tuple of names, and the kernel that updates them."""

    names: Names
    kernel: Any
    label: str

    @property
    def each_name(self) -> tuple[str, ...]:
        return (self.names,) if isinstance(self.names, str) else self.names

    def split(self, target: Density, position: PyTree) -> tuple[Density, PyTree]:
        """The density and the position that its kernel sees."""
        return Conditioned(target, position, self.names), block_of(position, self.names)

    def merge(self, position: PyTree, own: PyTree) -> PyTree:
        return with_block(position, self.names, own)


class Whole(Block):
    """A block of all the parameters."""

    def split(self, target: Density, position: PyTree) -> tuple[Density, PyTree]:
        return target, position

    def merge(self, position: PyTree, own: PyTree) -> PyTree:
        return own


class GibbsState(NamedTuple):
    """The whole position, and each block's state as its last update left it."""

    position: PyTree
    log_density: Array
    blocks: dict[str, Any]


class GibbsInfo(NamedTuple):
    """The sweep as a whole, and each block's own info by name."""

    acceptance_rate: Array
    accepted: Array
    fault: Array
    n_steps: Array
    blocks: dict[str, Any]

    @property
    def diverging(self) -> Array:
        return is_divergent(self)


class Blockwise(Kernel):
    """A kernel that gives turns to others, each with its own state and tuning."""

    @property
    def parts(self) -> tuple[Block, ...]:
        raise NotImplementedError

    def with_kernels(self, kernels: Iterable[Kernel]) -> Self:
        """The same blocks, each with a new kernel."""
        raise NotImplementedError

    def with_static_loops(self, static: bool = True) -> Self:
        return self.with_kernels(block.kernel.with_static_loops(static) for block in self.parts)

    def memory(self, dimension: int) -> float:
        # Blocks that depend on each other take a few sweeps, however good their kernels are.
        longest = max(block.kernel.memory(dimension) for block in self.parts)
        return max(2.0, min(longest, LONGEST_MEMORY))

    def evaluations_at_once(self, target: Density, position: PyTree) -> int:
        return max(b.kernel.evaluations_at_once(*b.split(target, position)) for b in self.parts)

    def init(self, target: LogDensity, position: PyTree, key: Array | None = None) -> Any:
        position = jax.tree.map(jnp.asarray, position, is_leaf=is_number_list)
        states = {}
        for index, block in enumerate(self.parts):
            own = block.split(Target.of(target), position)
            states[block.label] = block.kernel.init_with_noise(Noise.of(key, index), *own)
            position = block.merge(position, states[block.label].position)
        return GibbsState(position, 1.0 * jnp.asarray(target(position)), states)

    def resume(self, target: LogDensity, position: PyTree, state: Any) -> Any:
        log_density = like(target(position), state.log_density)
        return state._replace(position=position, log_density=log_density)

    def share(self, uniform: Array) -> Self:
        return self.with_kernels(block.kernel.share(uniform) for block in self.parts)


def check_part(whole: str, kernel: Any) -> None:
    """Refuse a kernel that cannot take turns with others."""
    check_kernel(kernel)
    check_exact_density(whole, kernel)
    if hasattr(kernel, "ladder"):
        raise TypeError(f"Tempering cannot be a block. Write mj.Tempering(kernel=mj.{whole}(...)).")
    if kernel.couples_chains:
        raise TypeError(
            f"{type(kernel).__name__} moves all chains together, so it cannot be a part of {whole}."
        )


def update(
    block: Block, noise: Noise, target: Density, state: Any, infos: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The state after one block's turn, and the infos with that block's among them."""
    conditioned, position = block.split(target, state.position)
    own = block.kernel.resume(conditioned, position, state.blocks[block.label])
    keeps_the_density = isinstance(block.kernel, _KEEP_THE_DENSITY)
    if keeps_the_density:
        replace = own._replace if isinstance(own, State) else own.replace
        own = replace(log_density=like(state.log_density, own.log_density))
    own, info = block.kernel.step_with_noise(noise, conditioned, own)

    position = block.merge(state.position, own.position)
    log_density = own.log_density if keeps_the_density else target(position)
    blocks = {**state.blocks, block.label: own}
    moved = state._replace(position=position, log_density=log_density, blocks=blocks)
    return like(moved, state), {**infos, block.label: info}


def overall(infos: dict[str, Any]) -> GibbsInfo:
    """The mean acceptance, the gravest fault and the total work of the blocks."""

    def each(field: str, default: Any) -> jax.Array:
        values = (getattr(info, field, None) for info in infos.values())
        return jnp.stack([default if value is None else value for value in values])

    # A block with a gradient takes a fresh one after the others have moved.
    work = (evaluations(i) + (getattr(i, "momentum", None) is not None) for i in infos.values())
    return GibbsInfo(
        acceptance_rate=each("acceptance_rate", 1.0).mean(),
        accepted=each("accepted", True).all(),
        fault=each("fault", np.int8(Fault.NONE)).max(),
        n_steps=jnp.asarray(sum(work), jnp.int32),
        blocks=infos,
    )


class EachBlock(Adapter):
    """An adapter for each block, pooled over chains as if the block were alone."""

    parts: tuple[Adapter, ...]

    @classmethod
    def start(cls, kernel: Blockwise, states: Any) -> tuple[Self, Kernel]:
        pairs = (adapter_for(block.kernel, states.blocks[block.label]) for block in kernel.parts)
        parts, kernels = zip(*pairs, strict=True)
        return cls(parts), kernel.with_kernels(kernels)

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        return self._each(kernel, lambda part, block: part.begin(block.kernel, phase))

    def per_chain(self) -> PyTree:
        return tuple(part.per_chain() for part in self.parts)

    def for_chain(self, kernel: Any, own: PyTree) -> Any:
        each = zip(self.parts, kernel.parts, own, strict=True)
        return kernel.with_kernels(part.for_chain(block.kernel, o) for part, block, o in each)

    def update(self, kernel: Any, infos: Any) -> tuple[Self, Any]:
        return self._each(kernel, lambda part, b: part.update(b.kernel, infos.blocks[b.label]))

    def refit(self, kernel: Any, window: Window) -> tuple[Self, Any]:
        def refit_block(part: Adapter, block: Block) -> tuple[Adapter, Any]:
            own = window.part(window.states.blocks[block.label], window.infos.blocks[block.label])
            return part.refit(block.kernel, own)

        return self._each(kernel, refit_block)

    def settled(self, tolerance: float) -> Any:
        return functools.reduce(operator.and_, (part.settled(tolerance) for part in self.parts))

    def _each(self, kernel: Blockwise, rule: Any) -> tuple[Self, Any]:
        parts, kernels = zip(*map(rule, self.parts, kernel.parts), strict=True)
        return self.replace(parts=parts), kernel.with_kernels(kernels)


adapter_for.register(Blockwise, EachBlock.start)
