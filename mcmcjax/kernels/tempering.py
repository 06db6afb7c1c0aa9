"""Non-reversible parallel tempering."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation import adapter_for
from mcmcjax.adaptation.ladder import REFERENCE_WIDTH, Ladder, geometric_ladder
from mcmcjax.core.arguments import whole_number
from mcmcjax.core.arrays import (
    Array,
    PyTree,
    cast_floats,
    is_continuous,
    like,
    map_at_most,
    namespace,
    take,
)
from mcmcjax.core.data import is_number_list
from mcmcjax.core.kernel import Kernel, check_exact_density, check_kernel, evaluations, is_divergent
from mcmcjax.core.layout import Layout, covers, named_leaves
from mcmcjax.core.noise import Noise, seed_of
from mcmcjax.core.target import Density, LogDensity, Target
from mcmcjax.core.tempered import BroadNormal, Tempered, reference_density
from mcmcjax.kernels.automatic import AUTOMATIC_ACCEPTANCE, declared, kernel_for
from mcmcjax.kernels.blockwise import Block
from mcmcjax.kernels.conditional import Conditional
from mcmcjax.kernels.enumerate import Enumerate
from mcmcjax.kernels.gibbs import Gibbs
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.random_walk import RandomWalk


class TemperingState(NamedTuple):
    """The replica at β = 1, then all of them along an axis of rungs, from β = 1 to 0."""

    position: PyTree
    log_density: Array
    replicas: Any
    log_targets: Array
    from_reference: Array  # whether a replica was at β = 0 more lately than at β = 1
    parity: Array


class Swaps(NamedTuple):
    """What one transition shows about each pair of neighbouring rungs."""

    rate: Array  # the chance of a swap, whether or not it was this pair's turn
    log_up: Array  # half the log ratio of the colder to the hotter density, at the hotter replica
    log_down: Array  # half the log of the inverse ratio, at the colder replica
    round_trip: Array  # whether a replica from the reference has just reached the target


class TemperingInfo(NamedTuple):
    """The transition at β = 1, then the infos of all rungs, and what happened between them."""

    acceptance_rate: Array
    n_steps: Array
    rungs: Any
    swaps: Swaps
    accepted: Array | None
    fault: Array | None
    blocks: dict[str, Any] | None

    @property
    def diverging(self) -> Array:
        return is_divergent(self)


class Tempering(Kernel):
    """Run replicas on the densities π^β·reference^(1 − β), and swap neighbours.

    Even and odd pairs take turns, so that replicas travel the ladder without diffusing, and the
    warm-up spaces the rungs for equal swap rates (Syed et al. 2022). The draws are those at β = 1.

    kernel: the move at each rung, tuned for each. None for short HMC, with enumeration if needed.
    reference: `params -> log density` of a proper distribution that covers every mode, such as the
        prior. None for a normal that the warm-up makes 50 times as wide as the chains' spread.
    rungs: how many values of β. None for 3 + 5√d, from 8 to 64.
    """

    kernel: Any = None
    reference: Any = None
    rungs: int | None = None
    ladder: Any = None  # β of each rung. Once it is set, `kernel` has a leading axis of rungs.

    def __post_init__(self) -> None:
        if self.kernel is not None:
            check_kernel(self.kernel)
            check_exact_density("Tempering", self.kernel)
        if isinstance(self.kernel, Tempering):
            raise TypeError("Tempering cannot be nested.")
        if self.kernel is not None and self.kernel.couples_chains:
            raise TypeError("Tempering takes a kernel of one chain, and not a Population.")
        if not (isinstance(self.reference, BroadNormal | None) or callable(self.reference)):
            raise TypeError(
                f"reference must be a function of the parameters, got {self.reference!r}."
            )
        if self.rungs is not None:
            self._set("rungs", whole_number("rungs", self.rungs, minimum=2))

    def memory(self, dimension: int) -> float:
        # Swaps keep the replica at β = 1 changing. Round trips are counted apart.
        return 4.0 + (0.0 if self.kernel is None else self.kernel.memory(dimension))

    def evaluations_at_once(self, target: Density, position: PyTree) -> int:
        tempering = self.completed(position)
        return len(tempering.ladder) * take(tempering.kernel, 0).evaluations_at_once(
            target, position
        )

    def completed(self, position: PyTree) -> Self:
        """The kernel with its defaults for a position, and a copy of `kernel` for each rung."""
        if self.ladder is not None:
            return self
        size = Layout.of(position).size
        real = sum(leaf.size for leaf in jax.tree.leaves(position) if is_continuous(leaf))
        # A discrete entry is far less out of place in the reference than a real one.
        rungs = self.rungs or int(np.clip(3 + 5 * (real + (size - real) / 16) ** 0.5, 8, 64))
        reference = self.reference
        if reference is None:
            reference = BroadNormal(np.zeros(size), np.full(size, REFERENCE_WIDTH))
        kernel = jax.tree.map(
            lambda leaf: namespace(leaf).broadcast_to(leaf, (rungs, *np.shape(leaf))),
            self.rung_kernel(position),
        )
        reference = reference if isinstance(reference, BroadNormal) else Target.of(reference)
        return type(self)(kernel, reference, rungs, geometric_ladder(rungs))

    def rung_kernel(self, position: PyTree) -> Kernel:
        """The kernel that each rung starts with."""
        if self.kernel is None:
            return kernel_for(position, HMC(target_acceptance=AUTOMATIC_ACCEPTANCE, max_steps=5))
        return _with_hot_moves(self.kernel, position)

    def init(
        self, target: LogDensity, position: PyTree, key: Array | None = None
    ) -> TemperingState:
        position = jax.tree.map(jnp.asarray, position, is_leaf=is_number_list)
        if self.kernel is None:
            position = declared(Target.of(target), position)
        tempering = self.completed(position)
        rungs = len(tempering.ladder)
        replica = take(tempering.kernel, 0).init_with_noise(Noise.of(key), target, position)
        log_target = 1.0 * jnp.asarray(target(replica.position))
        replicas, log_targets = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (rungs, *leaf.shape)), (replica, log_target)
        )
        never = jnp.zeros(rungs, bool)
        return TemperingState(replica.position, log_target, replicas, log_targets, never, never[0])

    def share(self, uniform: Array) -> Self:
        if self.ladder is None:
            return self if self.kernel is None else self.replace(kernel=self.kernel.share(uniform))
        each = jax.vmap(lambda kernel: kernel.share(uniform), axis_size=self.rungs)
        return self.replace(kernel=each(self.kernel))

    def step(
        self, key: Array, target: LogDensity, state: TemperingState
    ) -> tuple[TemperingState, TemperingInfo]:
        tempering = cast_floats(self.completed(state.position), state.log_density.dtype)
        density, seed, rungs = Target.of(target), seed_of(key), len(tempering.ladder)
        source, swaps = tempering._swap(Noise(seed, np.uint32(rungs)), density, state)

        def explore(rung: Array, kernel: Kernel, beta: Array, replica: Any) -> tuple[Any, ...]:
            tempered = Tempered(density, tempering.reference, beta, rungs)
            resumed = kernel.resume(tempered, replica.position, replica)
            moved, info = kernel.step_with_noise(Noise(seed, rung), tempered, resumed)
            return moved, info, density(moved.position)

        replicas, infos, log_targets = map_at_most(
            density.most_at_once(),
            explore,
            np.arange(rungs, dtype=np.uint32),
            tempering.kernel,
            tempering.ladder,
            take(state.replicas, source),
        )
        from_reference = jnp.asarray(state.from_reference)[source].at[0].set(False).at[-1].set(True)
        position, cold = take(replicas.position, 0), take(infos, 0)
        moved = TemperingState(
            position, log_targets[0], replicas, log_targets, from_reference, ~state.parity
        )
        return like(moved, state), TemperingInfo(
            acceptance_rate=cold.acceptance_rate,
            **{field: getattr(cold, field, None) for field in ("accepted", "fault", "blocks")},
            n_steps=jnp.int32(rungs * (jnp.max(evaluations(infos)) + 2)),
            rungs=infos,
            swaps=swaps,
        )

    def _swap(self, noise: Noise, target: Any, state: TemperingState) -> tuple[Array, Swaps]:
        """For each rung, the rung whose replica it takes."""
        log_references = jax.vmap(lambda u: reference_density(self.reference, target, u))(
            state.replicas.position
        )
        excess = state.log_targets - log_references
        excess = jnp.where(jnp.isnan(excess), -jnp.inf, excess).astype(state.log_density.dtype)
        gap = self.ladder[:-1] - self.ladder[1:]
        log_up, log_down = gap * excess[1:], -gap * excess[:-1]
        log_ratio = jnp.nan_to_num(log_up + log_down, nan=-jnp.inf, neginf=-jnp.inf)

        has_turn = np.arange(len(gap)) % 2 == state.parity
        swapped = has_turn & (jnp.log(noise.uniforms(len(gap), gap.dtype)) < log_ratio)
        shifts = jnp.pad(swapped, (0, 1)).astype(int) - jnp.pad(swapped, (1, 0))
        round_trip = swapped[0] & state.from_reference[1]
        swaps = Swaps(jnp.exp(jnp.minimum(log_ratio, 0.0)), log_up / 2, log_down / 2, round_trip)
        return np.arange(len(shifts)) + shifts, swaps


def _with_hot_moves(kernel: Kernel, position: PyTree) -> Kernel:
    """Add a local move for each `Conditional`, whose draws do not reach a hot rung's tails."""
    if not isinstance(kernel, Gibbs):
        return kernel
    drawn = [n for b in kernel.blocks if isinstance(b.kernel, Conditional) for n in b.each_name]
    local = (
        Block(name, RandomWalk() if is_continuous(leaf) else Enumerate(), f"{name}:local")
        for name, leaf in named_leaves(position).items()
        if leaf.size and any(covers(key, name) for key in drawn)
    )
    return kernel.replace(blocks=(*kernel.blocks, *local))


@adapter_for.register
def _tempering_adapter(kernel: Tempering, states: TemperingState) -> tuple[Ladder, Kernel]:
    return Ladder.start(kernel.completed(take(states.position, 0)), states)
