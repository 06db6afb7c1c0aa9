"""Gibbs sampling: each block of parameters has a kernel of its own."""

import functools
import operator
from collections.abc import Mapping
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
from mcmcjax.core.kernel import Fault, Kernel, State, check_kernel, evaluations, is_divergent
from mcmcjax.core.layout import covers, named_leaves
from mcmcjax.core.module import Module
from mcmcjax.core.noise import Noise, seed_of
from mcmcjax.core.target import Density, LogDensity, Target
from mcmcjax.kernels.conditional import Conditional
from mcmcjax.kernels.enumerate import Enumerate
from mcmcjax.kernels.independence import Independence
from mcmcjax.kernels.metropolis_hastings import MetropolisHastings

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


class Gibbs(Kernel):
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

    def with_kernels(self, kernels: Any) -> Self:
        """The same blocks, each with a new kernel."""
        pairs = zip(self.blocks, kernels, strict=True)
        return self.replace(blocks=tuple(block.replace(kernel=kernel) for block, kernel in pairs))

    def with_static_loops(self, static: bool = True) -> Self:
        return self.with_kernels(block.kernel.with_static_loops(static) for block in self.blocks)

    def memory(self, dimension: int) -> float:
        # Blocks that depend on each other take a few sweeps, however good their kernels are.
        share = max(dimension // len(self.blocks), 1)
        return max(2.0, *(min(block.kernel.memory(share), 100.0) for block in self.blocks))

    def evaluations_at_once(self, target: Density, position: PyTree) -> int:
        return max(
            block.kernel.evaluations_at_once(
                Conditioned(target, position, block.names), block_of(position, block.names)
            )
            for block in self.blocks
        )

    def init(self, target: LogDensity, position: PyTree, key: Array | None = None) -> GibbsState:
        position = jax.tree.map(jnp.asarray, position, is_leaf=is_number_list)
        states = {}
        for index, block in enumerate(self.blocks):
            conditioned = Conditioned(Target.of(target), position, block.names)
            noise = Noise.of(key, index)
            state = block.kernel.init_with_noise(
                noise, conditioned, block_of(position, block.names)
            )
            position, states[block.label] = with_block(position, block.names, state.position), state
        self._check_coverage(position)
        return GibbsState(position, 1.0 * jnp.asarray(target(position)), states)

    def resume(self, target: LogDensity, position: PyTree, state: GibbsState) -> GibbsState:
        return GibbsState(position, like(target(position), state.log_density), state.blocks)

    def share(self, uniform: Array) -> Self:
        kernel = self.with_kernels(block.kernel.share(uniform) for block in self.blocks)
        if self.order == "fixed":
            return kernel
        word = (uniform * 2**24).astype(np.uint32)
        return kernel.replace(permutation=self._shuffle(Noise(jnp.stack([word, word]))))

    def step(
        self, key: Array, target: LogDensity, state: GibbsState
    ) -> tuple[GibbsState, GibbsInfo]:
        seed, count = seed_of(key), len(self.blocks)
        updates = [
            functools.partial(_update, block, Noise(seed, np.uint32(index)), Target.of(target))
            for index, block in enumerate(self.blocks)
        ]

        def in_fixed_order(state: GibbsState) -> tuple[GibbsState, dict[str, Any]]:
            infos: dict[str, Any] = {}
            for update in updates:
                state, infos = update(state, infos)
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
        return state, _overall(infos)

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
    check_kernel(kernel)
    if hasattr(kernel, "ladder"):
        raise TypeError("Tempering cannot be a block. Write mj.Tempering(kernel=mj.Gibbs(...)).")
    if not isinstance(names, tuple):
        return Block(str(names), kernel, str(names))
    return Block(tuple(map(str, names)), kernel, ",".join(map(str, names)))


def _update(
    block: Block, noise: Noise, target: Any, state: GibbsState, infos: dict[str, Any]
) -> tuple[GibbsState, dict[str, Any]]:
    conditioned = Conditioned(target, state.position, block.names)
    own = block.kernel.resume(
        conditioned, block_of(state.position, block.names), state.blocks[block.label]
    )
    keeps_the_density = isinstance(block.kernel, _KEEP_THE_DENSITY)
    if keeps_the_density:
        replace = own._replace if isinstance(own, State) else own.replace
        own = replace(log_density=like(state.log_density, own.log_density))
    own, info = block.kernel.step_with_noise(noise, conditioned, own)

    position = with_block(state.position, block.names, own.position)
    log_density = own.log_density if keeps_the_density else target(position)
    moved = GibbsState(position, log_density, {**state.blocks, block.label: own})
    return like(moved, state), {**infos, block.label: info}


def _overall(infos: dict[str, Any]) -> GibbsInfo:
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


class _Blockwise(Adapter):
    """An adapter for each block, pooled over chains as if the block were alone."""

    parts: tuple[Adapter, ...]

    def begin(self, kernel: Any, phase: Any) -> tuple[Self, Any]:
        return self._each(kernel, lambda part, block: part.begin(block.kernel, phase))

    def per_chain(self) -> PyTree:
        return tuple(part.per_chain() for part in self.parts)

    def for_chain(self, kernel: Any, own: PyTree) -> Any:
        each = zip(self.parts, kernel.blocks, own, strict=True)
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

    def _each(self, kernel: Gibbs, rule: Any) -> tuple[Self, Any]:
        parts, kernels = zip(*map(rule, self.parts, kernel.blocks), strict=True)
        return self.replace(parts=parts), kernel.with_kernels(kernels)


@adapter_for.register
def _gibbs_adapter(kernel: Gibbs, states: GibbsState) -> tuple[Adapter, Kernel]:
    pairs = (adapter_for(block.kernel, states.blocks[block.label]) for block in kernel.blocks)
    parts, kernels = zip(*pairs, strict=True)
    return _Blockwise(parts), kernel.with_kernels(kernels)
