"""One block of transitions: the single program behind every stage of a run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import count_chains
from mcmcjax.core.arrays import Array, PyTree, like
from mcmcjax.core.kernel import Fault, Kernel
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import Target


class Carry(NamedTuple):
    """All that changes from one transition to the next."""

    kernel: Any
    adapter: Adapter
    states: Any
    clock: Array


class Tally(NamedTuple):
    """Totals over every transition of a block, whether it was recorded or not."""

    evaluations: Array  # per chain, counting the wait for the slowest
    acceptance: Array  # (chain,)
    faults: Array  # (chain, Fault)


@jax.jit
def initial_states(kernel: Kernel, target: Target, positions: PyTree) -> Any:
    """The state of each chain at its position."""
    return jax.vmap(lambda position: kernel.init(target, position))(positions)


@jax.jit
def transition(seed: Array, target: Target, carry: Carry) -> tuple[Carry, Any]:
    """Move every chain once, and let the adapter learn from it."""
    kernel, adapter, states, clock = carry
    noise = Noise(seed, clock)
    shared = kernel.share(noise.shared_uniform())

    def move(chain: Array, own: PyTree, state: Any) -> tuple[Any, Any]:
        own_kernel = adapter.personalise(shared, own)
        return own_kernel.advance(noise._replace(chain=chain), target, state)

    chains = jax.lax.iota(np.uint32, count_chains(states))
    moved, infos = jax.vmap(move)(chains, adapter.per_chain(), states)
    adapter, kernel = adapter.update(kernel, infos)
    return like(Carry(kernel, adapter, moved, clock + np.uint32(1)), carry), infos


def block(
    seed: Array, target: Target, carry: Carry, steps: Any, stride: Any, capacity: int
) -> tuple[Carry, tuple[Any, Any], Tally]:
    """Run `steps` transitions, and record the last of each `stride` in a row of (states, infos).

    Only `capacity`, the number of rows, is static, so one program serves windows of any length.
    """
    shapes, info_shapes = transition.eval_shape(seed, target, carry)
    rows = jax.tree.map(
        lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), (shapes.states, info_shapes)
    )
    rates = info_shapes.acceptance_rate
    tally = Tally(
        jnp.zeros((), jnp.int32),
        jnp.zeros(rates.shape, rates.dtype),
        jnp.zeros((*rates.shape, len(Fault)), jnp.int32),
    )

    def body(step: Array, loop: tuple[Carry, Any, Tally]) -> tuple[Carry, Any, Tally]:
        carry, rows, tally = loop
        carry, infos = transition(seed, target, carry)
        row = jax.lax.div(step, stride).astype(np.uint32)
        rows = jax.tree.map(
            lambda column, value: jax.lax.dynamic_update_index_in_dim(column, value, row, 0),
            rows,
            (carry.states, infos),
        )
        return carry, rows, like(_count(tally, infos), tally)

    return jax.lax.fori_loop(0, steps, body, (carry, rows, tally))


def _count(tally: Tally, infos: Any) -> Tally:
    n_steps, fault = getattr(infos, "n_steps", None), getattr(infos, "fault", None)
    return Tally(
        tally.evaluations + (1 if n_steps is None else n_steps.max()),
        tally.acceptance + infos.acceptance_rate,
        tally.faults + (0 if fault is None else fault[:, None] == np.int8(list(Fault))),
    )
