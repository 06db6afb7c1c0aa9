"""One block of transitions: the single program behind every stage of a run."""

from typing import Any, NamedTuple

import jax
import numpy as np

from mcmcjax.adaptation.adapter import Adapter
from mcmcjax.adaptation.window import count_chains
from mcmcjax.core.arrays import Array, PyTree, like
from mcmcjax.core.kernel import Kernel
from mcmcjax.core.noise import Noise
from mcmcjax.core.target import Target


class Carry(NamedTuple):
    """All that changes from one transition to the next."""

    kernel: Any
    adapter: Adapter
    states: Any
    clock: Array


@jax.jit
def initial_states(kernel: Kernel, target: Target, positions: PyTree) -> Any:
    """The state of each chain at its position."""
    return jax.vmap(lambda position: kernel.init(target, position))(positions)


@jax.jit
def transition(seed: Array, target: Target, carry: Carry, normals: Any = None) -> tuple[Carry, Any]:
    """Move every chain once, and let the adapter learn from it. `normals` may be drawn already."""
    kernel, adapter, states, clock = carry
    shared = kernel.share(Noise(seed, clock).shared_uniform())

    def move(chain: Array, drawn: Any, own: PyTree, state: Any) -> tuple[Any, Any]:
        noise = Noise(seed, clock, chain, drawn)
        return adapter.personalise(shared, own).advance(noise, target, state)

    chains = jax.lax.iota(np.uint32, count_chains(states))
    moved, infos = jax.vmap(move)(chains, normals, adapter.per_chain(), states)
    check_same_state(kernel, states, moved)
    adapter, kernel = adapter.update(kernel, infos)
    return like(Carry(kernel, adapter, moved, clock + np.uint32(1)), carry), infos


def empty_rows(
    seed: Array, target: Target, carry: Carry, capacity: int, zeros: Any, normals: Any = None
) -> tuple[Any, Any]:
    """Room for the states and infos of `capacity` transitions, made with the function `zeros`."""
    moved, infos = transition.eval_shape(seed, target, carry, normals)
    return jax.tree.map(lambda v: zeros((capacity, *v.shape), v.dtype), (moved.states, infos))


@jax.jit
def block(
    seed: Array,
    target: Target,
    carry: Carry,
    rows: tuple[Any, Any],
    steps: Array,
    stride: Array | None = None,
    normals: Array | None = None,
) -> tuple[Carry, tuple[Any, Any]]:
    """Run `steps` transitions, and write each, or the last of each `stride`, into `rows`.

    The count is traced, so one program serves windows of any length.
    """

    def body(step: Array, loop: tuple[Carry, Any]) -> tuple[Carry, Any]:
        drawn = None if normals is None else jax.lax.dynamic_index_in_dim(normals, step, 0, False)
        carry, infos = transition(seed, target, loop[0], drawn)
        row = step if stride is None else step // stride
        return carry, jax.tree.map(
            lambda column, value: jax.lax.dynamic_update_index_in_dim(column, value, row, 0),
            loop[1],
            (carry.states, infos),
        )

    return jax.lax.fori_loop(np.uint32(0), steps, body, (carry, rows))


def check_same_state(kernel: Kernel, before: Any, after: Any) -> None:
    """Refuse a kernel whose `step` returns another kind of state than it was given."""
    old, new = (jax.tree.map(lambda leaf: leaf.shape[1:], states) for states in (before, after))
    if jax.tree.structure(before) != jax.tree.structure(after) or repr(old) != repr(new):
        raise TypeError(
            f"{type(kernel).__name__}.step must return a state like the one that it was given. "
            f"It turned shapes {old} into {new}."
        )
